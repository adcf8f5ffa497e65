// Convolutions and strided adjoints from a halo tile in x's own order, with the channels summed in stages.
//
// Tile. A block takes a tile of pixels and `filters` of one group. A stage has a halo tile of some `channels`, and
// their taps. One stage is copied while the one before is multiplied. An adjoint's block takes planes of one residue,
// since the threads of a warp must meet the same taps.
//
// Roles. Four threads share a thread tile of rows × columns outputs (engine/quads.cuh), and take a pixel of its upper
// half together with one of its lower half. In each pass over a stage a thread has a run of channels: neighbours, or
// every fourth if they are planar. In a tile of one row, a thread tile's rows are further stretches of that row.
//
// Barriers. One for each stage, once it has landed. A planar result has one on either side of its way through shared
// memory, in the stages' place.
#include "generated/config.cuh"
#include "operand/halo.cuh"
#include "operand/spread_window.cuh"

using Index = Config::Index;
using Element = HaloShape::Element;
using Input = HaloTile<HaloShape, Index>;
using Deep = Along<Config, 0>;
using Down = Along<Config, 1>;
using Across = Along<Config, 2>;
constexpr int rows = Config::rows, half = rows / 2, columns = Config::columns, run = Config::run;
constexpr int passes = (Config::channels + 4 * run - 1) / (4 * run), octets = Config::filters / 8;
constexpr int run_bytes = run * sizeof(Element);
using Position = Word<sizeof(Index)>;  // wraps left of x
using Tile = Array<Index, 8>;
using Accumulators = Engine::Sums[half][columns][octets];

struct Arguments {
  const char* w;
  i64 filters, thread_tiles;
  i64 stages, stage_bytes, x_step, w_step;  // from a stage to the next
  i64 repeat_step;                          // in w, between the copies of one thread
  i64 outputs[3];
  // In the halo tile, between a thread's rows and its halves. If the compiler knew where those overlap, it would read
  // once and then copy registers for every matrix.
  i64 row_pitch, half_pitch;
  Divisor across, down;  // thread tiles of a block's tile
  // Offsets in x and w; the first channel of the result, batch, plane, row and column; the first filter of the group.
  Axes<Index, Config::tile_rank, 8> tiles;
  Axes<Index, Config::tap_rank, 4> taps;  // a stage's copies: offsets in w and in shared memory, filter and channel
  i64 steps[3][Result::arrays];           // of the result and ds: by plane, by row, and by column or planar filter
  Input halo;
  Result result;
};

// The last pass may reach past a stage's channels. Both factors are zeros there.
CK_DEVICE bool is_channel(int channel) { return Config::channels % (4 * run) == 0 || channel < Config::channels; }

// By tap, by pass, by filter and by thread. Filters past the last are zeros. Finding a copy takes far longer than
// making it, so a thread repeats each at fixed steps.
CK_DEVICE void fetch_taps(const Arguments& arguments, char* taps, Index offset, Index filters) {
  constexpr int bytes = Config::tap_copy_bytes, repeats = Config::tap_repeats;
  using Steps = Config::RepeatSteps;  // in shared memory, in filters and in channels
#pragma unroll 1
  for (int copy = threadIdx.x; copy < Config::tap_copies / repeats; copy += blockDim.x) {
    const auto at = arguments.taps.offsets(Index(copy));
    const char* source = arguments.w + (offset + at[0]);
    u16 held[repeats];  // copies too narrow to be asynchronous
#pragma unroll
    for (int i = 0; i < repeats; ++i, source += arguments.repeat_step) {
      const bool exists =
          (!Config::ragged || at[2] + i * Steps::at(1) < filters) && is_channel(at[3] + i * Steps::at(2));
      if constexpr (bytes < 4)
        held[i] = load_if<u16>(exists, source);
      else
        copy_async_or_zero<bytes>(taps + at[1] + i * Steps::at(0), source, exists);
    }
#pragma unroll
    for (int i = 0; i < repeats * (bytes < 4); ++i) store(taps + at[1] + i * Steps::at(0), held[i]);
  }
}

// The filter of a column of the blocks of eight. A thread's pairs of columns in several blocks make up one vector.
CK_DEVICE constexpr int filter_of(int block, int column) {
  constexpr int width = Config::planar || Result::width < 2 ? 2 : Result::width, blocks = width / 2;
  return block / blocks * blocks * 8 + block % blocks * 2 + column / 2 * width + column % 2;
}

// What a thread reads for a pixel or a channel that does not exist.
CK_DEVICE char* zeros() { return shared_memory() + Config::taps_bytes - 16; }

// Where a thread reads in one pass.
struct Pass {
  const char *window, *taps;
  int half_pitch, row_pitch, channel_pitch, channel;
  Position column, length;  // the window's first in x, and x's, in the halo tile's units

  // Clearing the neighbours that a realigned tile has for padding would take another barrier, so they are skipped here.
  CK_DEVICE Engine::Operand pixel(bool is_lower, int y, int x) const {
    const int row = is_lower * half_pitch + y * row_pitch;
    const char* const first = window + row + x * Config::pixel_bytes;
    const Position at = column + x * Config::column_elements + Config::one_row * u32(row) / u32(sizeof(Element));
    const bool exists = is_channel(channel) && (!Input::has_stray_padding || at < length);
    if constexpr (!Config::planar || run == 1) return Engine::read(exists ? first : zeros());
    Vector<u32, sizeof(Engine::Operand) / 4> pairs{};  // of 16-bit floats
#pragma unroll
    for (int i = 0; i < run; ++i) {
      const u32 found = load<u16>(first + is_channel(channel + 4 * i) * 4 * i * channel_pitch);
      pairs[i / 2] |= (is_channel(channel + 4 * i) ? found : 0) << i % 2 * 16;
    }
    return exists ? bit_cast<Engine::Operand>(pairs) : Engine::Operand{};
  }

  CK_DEVICE Engine::Operand weights(int down, int across, int block) const {
    const int tap = (down * Across::taps + across) * Config::tap_pitch;
    return Engine::read(taps + tap + filter_of(block, 0) * 4 * run_bytes);
  }
};

// Each pixel of this column of the input is read once for a half, and feeds every accumulator that it reaches there.
template <int Column>
CK_DEVICE void add_column(const Pass& pass, Accumulators& accumulators) {
  constexpr int height = Down::input(half - 1, Down::taps - 1) + 1;
  Engine::Operand upper[height], lower[height];
#pragma unroll
  for (int y = 0; y < height; ++y) upper[y] = pass.pixel(false, y, Column), lower[y] = pass.pixel(true, y, Column);
#pragma unroll
  for (int x = 0; x < columns; ++x) {
    const int across = Across::tap(x, Column);
    if (across < 0) continue;
#pragma unroll
    for (int down = 0; down < Down::taps; ++down)
#pragma unroll
      for (int block = 0; block < octets; ++block) {
        const auto weights = pass.weights(down, across, block);
#pragma unroll
        for (int y = 0; y < half; ++y)
          if (Down::meets(y, down))
            Engine::multiply(accumulators[y][x][block], upper[Down::input(y, down)], lower[Down::input(y, down)],
                             weights);
      }
  }
}

template <int... Column>
CK_DEVICE void add_columns(const Pass& pass, Accumulators& accumulators, Sequence<Column...>) {
  (add_column<Column>(pass, accumulators), ...);
}

CK_DEVICE void add_stage(const Arguments& arguments, const char* window, const char* taps, int residue, Index column,
                         Accumulators& accumulators) {
  const int channel_pitch = Config::planar ? arguments.halo.axes[3].pitch : sizeof(Element);
  // A single column's taps share no reads. Unrolled, their reads would all move to the front, and spill.
  constexpr int looped_taps = columns == 1 ? Across::taps : 1;
  const int own = filter_of(0, threadIdx.x / 4 % 8) * 4 + threadIdx.x % 4;
#pragma unroll 1
  for (int tap = 0; tap < Deep::taps; ++tap) {
    if (!Deep::meets(residue, tap)) continue;
    const char* const plane = window + Deep::input(residue, tap) * int(arguments.halo.axes[0].pitch);
    const char* const weights = taps + tap * Down::taps * Across::taps * Config::tap_pitch + own * run_bytes;
#pragma unroll 1
    for (int pass = 0; pass < passes; ++pass) {
      const int channel = pass * 4 * run + threadIdx.x % 4 * (Config::planar ? 1 : run);
      const char* const first = plane + (is_channel(channel) ? channel : 0) * channel_pitch;
#pragma unroll 1
      for (int across = 0; across < looped_taps; ++across)
        add_columns({first + across * Across::dilation * Config::pixel_bytes,
                     weights + pass * Config::filters * 4 * run_bytes + across * Config::tap_pitch,
                     int(arguments.half_pitch), int(opaque(arguments.row_pitch)), channel_pitch, channel,
                     Position(column + across * Across::dilation * Config::column_elements),
                     Position(arguments.halo.axes[2].length)},
                    accumulators, CountTo<Across::input(columns - 1, Across::taps - looped_taps) + 1>());
    }
  }
}

// Where a pixel of the block's tile lies in the result.
struct Corner {
  Result::Row row;
  Index rows_left, columns_left;  // with no column, the pixel does not exist
};

CK_DEVICE Corner corner_of(const Arguments& arguments, const Tile& tile, int plane, int y, int x) {
  const Index at[3] = {tile[4] + plane * Deep::spread * Input::gap(0), tile[5] + y * Input::gap(1),
                       tile[6] + x * Input::gap(2)};
  const auto left = [&](int axis) { return Input::count(axis, Index(arguments.outputs[axis]) - at[axis]); };
  Result::Row row = arguments.result.row(tile[3], 0);
#pragma unroll
  for (int i = 0; i < Result::arrays; ++i)
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      row[i] += (Config::planar && axis == 2 ? tile[2] : at[axis]) * Index(arguments.steps[axis][i]);
  return {arguments.result.moved(row, Config::planar ? at[2] : tile[2]), left(1),
          left(0) > 0 && left(1) > 0 ? left(2) : 0};
}

// In outputs, within the block's tile.
CK_DEVICE Array<int, 3> thread_tile_start(const Arguments& arguments, int thread_tile) {
  const int band = arguments.across.quotient(thread_tile), plane = arguments.down.quotient(band);
  return {{plane, (band - plane * int(arguments.down.value)) * rows,
           (thread_tile - band * int(arguments.across.value)) * columns}};
}

// `each` visits Count vectors: whether one exists, its place and its sums. One that does not is read at `first`.
// All ds are read before anything is written, so that no read waits for a store.
template <int Count, class Each>
CK_DEVICE void put_all(const Result& result, const Result::Row& first, Each each) {
  Result::Values values[Count];
  each([&](int i, bool exists, const Result::Row& place, const Result::Sums& sums)
           CK_INLINED { values[i] = result.finish(sums, exists ? place : first, 0); });
  each([&](int i, bool exists, const Result::Row& place, const Result::Sums&)
           CK_INLINED { Result::write_if(exists, values[i], place); });
}

// Each thread writes its own sums, as vectors of filters.
CK_DEVICE void write_pixels(const Arguments& arguments, const Tile& tile, const Accumulators& accumulators,
                            int thread_tile, Index filters) {
  constexpr int width = Result::width, vectors = (2 * octets + width - 1) / width;
  const auto start = thread_tile_start(arguments, thread_tile);
  const Corner corner = corner_of(arguments, tile, start[0], start[1], start[2]);
  const int own = threadIdx.x % 4 * (width < 2 ? 2 : width);
  if (thread_tile >= int(arguments.thread_tiles) || corner.columns_left <= 0 || own >= filters) return;
  const Result::Row first = arguments.result.moved(corner.row, own);
  put_all<rows * columns * vectors>(arguments.result, first, [&](auto visit) CK_INLINED {
#pragma unroll
    for (int index = 0; index < rows * columns * vectors; ++index) {
      const int y = index / vectors / columns, x = index / vectors % columns, sum = index % vectors * width;
      const int down = Config::one_row ? 0 : y, filter = filter_of(sum / 2, 0) + sum % 2;
      const int across = Config::one_row ? y * int(arguments.across.value) * columns + x : x;
      Result::Row place = arguments.result.moved(first, filter);
#pragma unroll
      for (int i = 0; i < Result::arrays; ++i)
        place[i] +=
            down * Input::gap(1) * Index(arguments.steps[1][i]) + across * Input::gap(2) * Index(arguments.steps[2][i]);
      Result::Sums sums;
#pragma unroll
      for (int i = 0; i < width; ++i) sums[i] = accumulators[y % half][x][(sum + i) / 2][y / half * 2 + (sum + i) % 2];
      visit(index,
            down < corner.rows_left && across < corner.columns_left && (!Config::ragged || own + filter < filters),
            place, sums);
    }
  });
}

// A warp's sums are short runs of several planes, and memory takes each run as slowly as a whole line. So they pass
// through shared memory, by filter and then by pixel, and a thread writes all filters of a vector of pixels.
CK_DEVICE void write_planes(const Arguments& arguments, const Tile& tile, const Accumulators& accumulators,
                            int thread_tile, Index filters) {
  using Total = Epilogue::Accumulator;
  constexpr int width = Result::width;
  const auto total = [](int filter, int pixel) {
    return shared_memory() + filter * Config::totals_pitch + pixel * int(sizeof(Total));
  };
  const int breadth = int(arguments.across.value) * columns, own = threadIdx.x % 4 * 2;
  const int first = thread_tile * columns + arguments.across.quotient(thread_tile) * (rows - 1) * breadth;
  __syncthreads();
  if (thread_tile < int(arguments.thread_tiles)) {
#pragma unroll
    for (int index = 0; index < rows * 2 * octets; ++index) {
      const int y = index / (2 * octets), block = index / 2 % octets, filter = own + 8 * block + index % 2;
#pragma unroll
      for (int x = 0; x < columns; ++x)
        store(total(filter, first + y * breadth + x),
              Total(accumulators[y % half][x][block][y / half * 2 + index % 2]));
    }
  }
  __syncthreads();

#pragma unroll 1
  for (int pixel = threadIdx.x * width; pixel < int(arguments.thread_tiles) * rows * columns;
       pixel += blockDim.x * width) {
    const int line = Config::one_row ? 0 : arguments.across.quotient(pixel / columns);
    const int plane = arguments.down.quotient(line / rows);
    const Corner corner =
        corner_of(arguments, tile, plane, line - plane * int(arguments.down.value) * rows, pixel - line * breadth);
    if (corner.columns_left <= 0) continue;
    put_all<Config::filters>(arguments.result, corner.row, [&](auto visit) CK_INLINED {
      Result::Row place = corner.row;
#pragma unroll
      for (int filter = 0; filter < Config::filters; ++filter) {
        visit(filter, filter < filters, place, load<Vector<Total, width>>(total(filter, pixel)));
#pragma unroll
        for (int i = 0; i < Result::arrays; ++i) place[i] += arguments.steps[2][i];
      }
    });
  }
}

CK_KERNEL(Config::most_threads, 1) product_halo(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  const Tile tile = arguments.tiles.offsets(Index(blockIdx.x));
  const Input::Corner corner{{Config::one_row ? 0 : Deep::start(tile[4]), Config::one_row ? 0 : Down::start(tile[5]),
                              Across::start(tile[6]) * Config::column_elements, 0}};
  const Index filters = Config::ragged ? Index(arguments.filters) - tile[7] : Config::filters;
  const auto buffer = [&](int stage) { return shared_memory() + stage % 2 * int(arguments.stage_bytes); };

  const int thread_tile = threadIdx.x / 4;
  const auto start = thread_tile_start(arguments, min(thread_tile, int(arguments.thread_tiles) - 1));
  const bool multiplies = any_in_warp(thread_tile < int(arguments.thread_tiles) &&
                                      corner_of(arguments, tile, start[0], start[1], start[2]).columns_left > 0);
  const int window = Config::taps_bytes + start[0] * Deep::stride * int(arguments.halo.axes[0].pitch) +
                     Down::start(start[1]) * int(arguments.row_pitch) + Across::start(start[2]) * Config::pixel_bytes;
  const Index column =
      corner[2] + Across::start(start[2]) * Config::column_elements - Index(arguments.halo.axes[2].left);

  if (threadIdx.x == 0) store(zeros(), Vector<u32, 4>{});
  Accumulators accumulators = {};
  int lead = 0;
#pragma unroll 1
  for (int next = 0; next <= int(arguments.stages); ++next) {
    const int landed_lead = lead;
    if (next > 0) {
      wait_for_copies<0>();
      __syncthreads();
    }
    if (next < int(arguments.stages)) {
      lead = arguments.halo.fetch(buffer(next) + Config::taps_bytes, tile[0] + next * Index(arguments.x_step), corner)
                 .lead;
      fetch_taps(arguments, buffer(next), tile[1] + next * Index(arguments.w_step), filters);
      commit_copies();
    }
    if (next > 0 && multiplies)
      add_stage(arguments, buffer(next - 1) + window + landed_lead, buffer(next - 1), tile[4] % Deep::spread, column,
                accumulators);
  }
  // The compiler would otherwise find the outputs before the loop, and spill them.
  if constexpr (Config::planar)
    write_planes(arguments, tile, accumulators, opaque(thread_tile), filters);
  else
    write_pixels(arguments, tile, accumulators, opaque(thread_tile), filters);
}
