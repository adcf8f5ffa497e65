// A GEMM with a few columns, down to a matrix by a vector and a dot product, at the speed that x can be read.
//
// A team of row_lanes × term_lanes threads computes a tile: some rows, all columns, and one part of the sum. A block
// is one team or several. Lanes follow x's contiguous axis, and in each round a thread loads its thread_rows ×
// thread_terms patch of x straight into registers; w comes through L1. A thread keeps its totals in slots of its own in
// shared memory. After a block barrier the term lanes' totals are added in a fixed order (over 32 lanes in two stages,
// with a barrier between), and a last barrier frees the slots.
#include "generated/config.cuh"
#include "operand/patch.cuh"
#include "tile/stack_store.cuh"

using Index = Config::Index;
using Sum = Epilogue::Accumulator;
using X = Config::X;
using W = Config::W;

constexpr int threads = Config::threads, row_lanes = Config::row_lanes, term_lanes = Config::term_lanes;
constexpr int thread_rows = Config::thread_rows, thread_terms = Config::thread_terms, columns = Config::columns;
constexpr int row_width = Config::row_width, term_width = Config::term_width;
constexpr int team_threads = row_lanes * term_lanes, teams = threads / team_threads;
constexpr int tile_rows = row_lanes * thread_rows, round_terms = term_lanes * thread_terms;
constexpr int block_sums = teams * tile_rows * columns, last_lanes = term_lanes > 32 ? 16 : term_lanes;
constexpr int banks = 32;  // of shared memory, over which the totals are padded

using Store = StackStore<Result, Index, threads, teams, tile_rows, columns, Config::out_rows_adjacent>;

struct Arguments {
  i64 tiles, depth;
  i64 part_terms;    // of each part of a split sum: whole pieces
  i64 block_rounds;  // summed apart from the total, so that rounding errors do not pile up
  const char *x, *w;
  i64 row_step, x_term_step, column_step, w_term_step;
  Axes<Index, Config::tile_rank, 5> tile_axes;  // layer, row, term, and the batch's offset in x and in w
  Result result;
};

// What a thread reads.
struct Lines {
  const char *rows[thread_rows / row_width], *w;
  Index x_term_step, column_step, w_term_step;

  // Adds the thread's Terms terms from `first` on. A Ragged round leaves out the pieces from `end` on.
  template <int Terms, int Width, bool Ragged>
  CK_DEVICE void multiply(Sum (&sums)[thread_rows][columns], Index first, Index end) const {
    const auto distance = [](int term) { return dealt<term_lanes, Width>(0, term); };
    const auto present = [&](int term) { return !Ragged || distance(term - term % Width) < end - first; };
    const auto offset = [&](int term, Index step) { return i64(first) * step + i64(distance(term)) * step; };
    const Patch<X, thread_rows, Terms, row_width, Width> x_patch(
        [&](int row, int term) { return rows[row / row_width] + offset(term, x_term_step); }, present);
    const Patch<W, columns, Terms, 1, Config::w_vectors ? Width : 1> w_patch(
        [&](int column, int term) { return w + column * column_step + offset(term, w_term_step); }, present);
    multiply_patches<Terms>(sums, x_patch, w_patch);
  }
};

CK_KERNEL(threads, 1) product_skinny(CK_ARGUMENTS Arguments arguments) {
  __shared__ Sum totals[term_lanes][block_sums + (term_lanes < banks ? banks / term_lanes : 1)];
  const Result& result = arguments.result;
  const int team = teams > 1 ? threadIdx.x / team_threads : 0, lane = threadIdx.x % team_threads;
  const int row_lane = Config::x_rows_adjacent ? lane % row_lanes : lane / term_lanes;
  const int term_lane = Config::x_rows_adjacent ? lane / row_lanes : lane % term_lanes;

  for (i64 first_tile = i64(blockIdx.x) * teams; first_tile < arguments.tiles; first_tile += i64(gridDim.x) * teams) {
    const int tiles = int(min(i64(teams), arguments.tiles - first_tile));
    const auto origin = [&](int tile) { return arguments.tile_axes.offsets(Index(first_tile) + tile); };
    const auto place = origin(min(team, tiles - 1));  // spare teams, like spare rows, repeat the last one

    Lines lines;
#pragma unroll
    for (int i = 0; i < thread_rows; i += row_width) {
      const Index row = min(place[1] + dealt<row_lanes, row_width>(row_lane, i), Index(result.rows) - row_width);
      lines.rows[i / row_width] = arguments.x + (place[3] + row * Index(arguments.row_step));
    }
    lines.w = arguments.w + place[4];
    lines.column_step = Index(arguments.column_step);
    lines.x_term_step = Config::x_terms_dense ? Index(sizeof(X)) : Index(arguments.x_term_step);
    lines.w_term_step = Config::w_terms_dense ? Index(sizeof(W)) : Index(arguments.w_term_step);

    const Index end = place[2] + min(Index(arguments.part_terms), Index(arguments.depth) - place[2]);
    const Index pieces_end = end - end % term_width, own = term_lane * term_width;
    Index next = place[2];
    for (bool begun = false; next < end; begun = true) {
      Sum sums[thread_rows][columns] = {};
#pragma unroll 1
      for (int round = 0; round < int(arguments.block_rounds) && next + round_terms <= end; ++round) {
        lines.multiply<thread_terms, term_width, false>(sums, next + own, end);
        next += round_terms;
      }
      if (next < end && next + round_terms > end) {
        lines.multiply<thread_terms, term_width, true>(sums, next + own, pieces_end);
        if constexpr (term_width > 1)
#pragma unroll 1
          for (Index term = pieces_end + term_lane; term < end; term += term_lanes)
            lines.multiply<1, 1, false>(sums, term, end);
        next = end;
      }
#pragma unroll
      for (int i = 0; i < thread_rows; ++i)
#pragma unroll
        for (int j = 0; j < columns; ++j) {
          Sum& total =
              totals[term_lane][team * Store::size + Store::place(dealt<row_lanes, row_width>(row_lane, i), j)];
          if (begun) accumulate(sums[i][j], total);
          total = sums[i][j];
        }
    }
    __syncthreads();

    if constexpr (term_lanes > last_lanes) {
#pragma unroll 1
      for (u32 at = threadIdx.x; at < block_sums * last_lanes; at += threads) {
        Sum total{};
#pragma unroll 8
        for (int other = 0; other < term_lanes; other += last_lanes)
          accumulate(total, totals[other + at % last_lanes][at / last_lanes]);
        totals[at % last_lanes][at / last_lanes] = total;
      }
      __syncthreads();
    }
    Store::write(result, tiles, origin, [&](int tile, int within) {
      Result::Sums total{};
#pragma unroll
      for (int other = 0; other < last_lanes; ++other) accumulate(total[0], totals[other][tile * Store::size + within]);
      return total;
    });
    __syncthreads();
  }
}
