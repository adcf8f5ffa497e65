// float64 convolution on mma.sync from a halo tile: x comes to shared memory once, and every tap reads it there.
//
// Tile. Lines (the result's rows) and terms both run over x's axes, and both are cut into boxes. A block computes one
// box of lines by tile_columns. A round brings one box of terms: of w, and the patch of x that the two boxes reach. An
// element of the im2col matrix then lies at its line's offset plus its term's, and a table in the stage has the terms'.
// A forward pass has pixels for lines and taps of channels for terms, and a weight gradient the opposite.
//
// Roles. Every thread copies, multiplies and stores. A warp takes warp_rows of the lines, and where the lines are too
// few for all warps, one of `slices` of each round's steps. The slices' sums end in place of the stages, and are added
// on their way to the epilogue.
//
// Barriers. One a round, once its copies have landed; past it the other of the two stages may be filled.
#include "arch/mma.cuh"
#include "generated/config.cuh"
#include "operand/box.cuh"

constexpr int rank = XLayout::Boundaries::size, slices = Config::slices;
constexpr int tile_rows = Config::tile_rows, tile_columns = Config::tile_columns;
constexpr int warps_down = tile_rows / Config::warp_rows;
constexpr int threads = 32 * warps_down * slices;
constexpr int down = Config::warp_rows / 16, across = tile_columns / 8, step_terms = 4;
constexpr int totals_pitch = 8 * tile_columns + 16;

using Place = Array<int, rank>;

// A line's offset in the patch and its row, or a term's offsets in the patch and in w's box.
struct alignas(8) Member {
  int x, other;
};

// Shared memory opens with a zero. A term that does not exist reads that, not a neighbour that may be infinite.
constexpr int nowhere = -(1 << 30), lines_at = 16, stages_at = lines_at + tile_rows * sizeof(Member);

template <class Order>
struct Boxes {
  i64 size;
  Counter<rank, Order> boxes, members;
  struct {
    i64 length, x_step, other_step;
    i64 distance;  // between neighbours, on x's axis
  } axes[rank];

  CK_DEVICE Place corner(int box) const {
    Place found = boxes.place(box);
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) found[axis] *= int(members.lengths[axis].value);
    return found;
  }

  // Adds the member's steps to `found`, and says whether it exists.
  CK_DEVICE bool locate(const Place& corner, int member, Member& found) const {
    const Place place = members.place(min(member, int(size) - 1));
    bool exists = member < int(size);
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) {
      exists &= corner[axis] + place[axis] < int(axes[axis].length);
      found.x += place[axis] * int(axes[axis].x_step);
      found.other += place[axis] * int(axes[axis].other_step);
    }
    return exists;
  }
};

struct Arguments {
  i64 rounds, part_rounds;
  i64 steps;  // of a slice, in a round
  i64 stage_bytes, w_at, table_at;
  i64 box_columns, lefts[rank];
  Axes<int, 4, 5> blocks;  // layer, batch, part, box of lines and column
  Axes<i64, Config::batch_rank, 2> batches;
  Boxes<Config::LineOrder> lines;
  Boxes<Config::TermOrder> terms;
  BoxLoader<double, threads, XLayout> x;
  BoxLoader<double, threads, WLayout> w;
  Result result;
};

// Neighbouring threads take neighbouring addresses. Where those go down the rows, each takes several pairs of its row.
CK_DEVICE void write(const Result& result, const Member* lines, const char* totals, int layer, int first_column) {
  constexpr int own = Config::rows_adjacent ? 4 : 1, groups = tile_columns / 2 / own;
#pragma unroll 2
  for (u32 at = threadIdx.x; at < tile_rows * groups; at += threads) {
    const u32 line = Config::rows_adjacent ? at % tile_rows : at / groups;
    const u32 group = Config::rows_adjacent ? at / tile_rows : at % groups;
    const int row = lines[line].other, column = first_column + 2 * own * group;
    if (row < 0) continue;
    const Result::Row starts = result.row(layer, row);
    Result::Values values[own];
#pragma unroll
    for (int pair = 0; pair < own; ++pair) {
      Result::Sums sums;
#pragma unroll
      for (int slice = 0; slice < slices; ++slice) {
        const auto part =
            load<Vector<double, 2>>(totals + (slice * tile_rows + line) * totals_pitch + 16 * (own * group + pair));
#pragma unroll
        for (int i = 0; i < 2; ++i) sums[i] = slice ? sums[i] + part[i] : part[i];
      }
      values[pair] = result.finish(sums, starts, column + 2 * pair);
    }
#pragma unroll
    for (int pair = 0; pair < own; ++pair) result.write(values[pair], starts, column + 2 * pair);
  }
}

CK_KERNEL(threads, Config::blocks) product_boxed(CK_ARGUMENTS Arguments arguments) {
  char* const shared = shared_memory();
  Member* const lines = reinterpret_cast<Member*>(shared + lines_at);
  const auto work = arguments.blocks.offsets(blockIdx.x);
  const auto batch = arguments.batches.offsets(work[1]);
  const int first_round = work[2] * int(arguments.part_rounds), first_column = work[4];
  const int end = min(first_round + int(arguments.part_rounds), int(arguments.rounds)), steps = arguments.steps;
  const Place first_line = arguments.lines.corner(work[3]);

  const auto fill = [&](int round, int stage) {
    Place first_term = arguments.terms.corner(round), corner;
#pragma unroll
    for (int axis = 0; axis < rank; ++axis)
      corner[axis] = first_line[axis] * int(arguments.lines.axes[axis].distance) +
                     first_term[axis] * int(arguments.terms.axes[axis].distance) - int(arguments.lefts[axis]);
    arguments.x.fill(shared + stage, batch[0], corner);
    corner = first_term;
    corner[0] = first_column;
    arguments.w.fill(shared + stage + int(arguments.w_at), batch[1], corner);
    commit_copies();
#pragma unroll 1
    for (int term = threadIdx.x; term < steps * slices * step_terms; term += threads) {
      Member found{stage, stage + int(arguments.w_at)};
      if (!arguments.terms.locate(first_term, term, found)) found = {nowhere, nowhere};
      reinterpret_cast<Member*>(shared + stage + int(arguments.table_at))[term] = found;
    }
  };
  fill(first_round, stages_at);

  int first_row = 0;
#pragma unroll
  for (int axis = 0; axis < rank; ++axis) first_row += first_line[axis] * int(arguments.lines.axes[axis].other_step);
#pragma unroll 1
  for (int line = threadIdx.x; line < tile_rows; line += threads) {
    Member found{0, first_row};
    if (!arguments.lines.locate(first_line, line, found)) found.other = -1;
    lines[line] = found;
  }
  if (threadIdx.x == 0) store(shared, 0.0);
  __syncthreads();

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, slice = warp / warps_down;
  const int row = warp % warps_down * Config::warp_rows + lane / 4;
  int x_at[2 * down], w_at[across];
#pragma unroll
  for (int i = 0; i < 2 * down; ++i) x_at[i] = lines[row + 8 * i].x;
#pragma unroll
  for (int j = 0; j < across; ++j)
    w_at[j] = min(8 * j + lane / 4, int(arguments.box_columns) - 1) * int(arguments.w.axes[0].pitch);
  const auto read = [&](int at) { return *reinterpret_cast<const double*>(shared + max(at, 0)); };

  double sums[down][across][4] = {};
#pragma unroll 1
  for (int round = first_round, stage = stages_at; round < end; ++round) {
    const int other = 2 * stages_at + int(arguments.stage_bytes) - stage;
    wait_for_copies<0>();
    __syncthreads();
    if (round + 1 < end) fill(round + 1, other);
    const Member* terms =
        reinterpret_cast<Member*>(shared + stage + int(arguments.table_at)) + slice * step_terms + lane % 4;
    stage = other;
#pragma unroll 3
    for (int step = 0; step < steps; ++step) {
      const Member term = terms[step * slices * step_terms];
      double w[across][1];
#pragma unroll
      for (int j = 0; j < across; ++j) w[j][0] = read(w_at[j] + term.other);
#pragma unroll
      for (int i = 0; i < down; ++i) {
        const double x[2] = {read(x_at[2 * i] + term.x), read(x_at[2 * i + 1] + term.x)};
#pragma unroll
        for (int j = 0; j < across; ++j) mma<step_terms>(sums[i][j], x, w[j]);
      }
    }
  }

  __syncthreads();
  char* const own = shared + stages_at + (slice * tile_rows + row) * totals_pitch + 16 * (lane % 4);
#pragma unroll
  for (int i = 0; i < 2 * down; ++i)
#pragma unroll
    for (int j = 0; j < across; ++j) {
      const double* const pair = sums[i / 2][j] + i % 2 * 2;
      store(own + 8 * i * totals_pitch + 64 * j, Vector<double, 2>{{{pair[0], pair[1]}}});
    }
  __syncthreads();
  write(arguments.result, lines, shared + stages_at, work[0], first_column);
}
