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
// Barriers. One for each stage, once it has landed, and a second if its padding must then be restored.
#include "generated/config.cuh"
#include "operand/halo.cuh"
#include "operand/spread_window.cuh"
#include "tile/rotation.cuh"

using Index = Config::Index;
using Element = HaloShape::Element;
using Input = HaloTile<HaloShape, Index>;
using Deep = Along<Config, 0>;
using Down = Along<Config, 1>;
using Across = Along<Config, 2>;
constexpr int rows = Config::rows, half = rows / 2, columns = Config::columns, run = Config::run;
constexpr int passes = (Config::channels + 4 * run - 1) / (4 * run), octets = (Config::filters + 7) / 8;
constexpr int run_bytes = run * sizeof(Element);
using Unit = Choose<sizeof(Element) == 2, u16, Element>;  // of an engine's Bits
using Accumulators = Engine::Sums[half][columns][Engine::blocks];

struct Arguments {
  const char* w;
  i64 filters, thread_tiles;
  i64 stages, stage_bytes, x_step, w_step;  // from a stage to the next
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

// By tap, by pass, by filter and by thread. Filters past the last are zeros.
CK_DEVICE void fetch_taps(const Arguments& arguments, char* taps, Index offset, Index filters) {
  constexpr int bytes = Config::tap_copy_bytes, in_flight = bytes < 4 ? 6 : 1;  // those pass through registers
#pragma unroll 1
  for (int first = threadIdx.x; first < Config::tap_copies; first += in_flight * blockDim.x) {
    u16 held[in_flight];
    int targets[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const int copy = first + i * blockDim.x;
      const auto at = arguments.taps.offsets(Index(copy < Config::tap_copies ? copy : first));
      const bool exists = (!Config::ragged || at[2] < filters) && is_channel(at[3]);
      if constexpr (bytes < 4)
        held[i] = load_if<u16>(exists, arguments.w + (offset + at[0])), targets[i] = at[1];
      else
        copy_async_or_zero<bytes>(taps + at[1], arguments.w + (offset + at[0]), exists);
    }
#pragma unroll
    for (int i = 0; i < in_flight * (bytes < 4); ++i) store(taps + targets[i], held[i]);
  }
}

// Where a thread reads in one pass.
struct Pass {
  const char *window, *taps;
  int half_pitch, row_pitch, channel_pitch, channel;

  CK_DEVICE Engine::Operand pixel(bool is_lower, int y, int x) const {
    const char* const first = window + is_lower * half_pitch + y * row_pitch + x * Config::pixel_bytes;
    if constexpr (!Config::planar) {
      const auto found = Engine::read(first);
      return is_channel(channel) ? found : Engine::Operand{};
    }
    Engine::Bits found{};
#pragma unroll
    for (int i = 0; i < run; ++i)
      if (is_channel(channel + 4 * i)) found[i] = load<Unit>(first + 4 * i * channel_pitch);
    return Engine::gather(found);
  }

  CK_DEVICE Engine::Operand weights(int down, int across, int block) const {
    const int tap = (down * Across::taps + across) * Config::tap_pitch;
    return Engine::read(taps + tap + block * Engine::block_filters * 4 * run_bytes);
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
      for (int block = 0; block < Engine::blocks; ++block) {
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

CK_DEVICE void add_stage(const Arguments& arguments, const char* window, const char* taps, int residue,
                         Accumulators& accumulators) {
  const int channel_pitch = Config::planar ? arguments.halo.axes[3].pitch : sizeof(Element);
  // A single column's taps share no reads. Unrolled, their reads would all move to the front, and spill.
  constexpr int looped_taps = columns == 1 ? Across::taps : 1;
  const int own = threadIdx.x % (4 * Engine::block_filters);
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
                     int(arguments.half_pitch), int(opaque(arguments.row_pitch)), channel_pitch, channel},
                    accumulators, CountTo<Across::input(columns - 1, Across::taps - looped_taps) + 1>());
    }
  }
}

// The result's vectors run along the filters, or if it is planar along the columns. The first output must exist.
CK_DEVICE void write_tile(const Arguments& arguments, const Accumulators& accumulators, Index batch, Index channel,
                          const Array<Index, 3>& at, Index filters_left) {
  constexpr bool planar = Config::planar, is_whole = !Config::ragged && Config::filters % 2 == 0;
  constexpr int width = Result::width;
  const Result& result = arguments.result;
  const Index rows_left = Input::count(1, Index(arguments.outputs[1]) - at[1]);
  const Index columns_left = Input::count(2, Index(arguments.outputs[2]) - at[2]);
  Result::Row first = result.row(batch, 0);
#pragma unroll
  for (int i = 0; i < Result::arrays; ++i)
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      first[i] += (planar && axis == 2 ? channel : at[axis]) * Index(arguments.steps[axis][i]);
  first = result.moved(first, planar ? at[2] : channel);

  Result::Values values[rows][columns][2 * octets];
  const auto each_vector = [&](auto visit) CK_INLINED {
#pragma unroll
    for (int y = 0; y < rows; ++y)
#pragma unroll
      for (int x = 0; x < columns; x += planar ? width : 1)
#pragma unroll
        for (int f = 0; f < 2 * octets; f += planar ? 1 : width) {
          const int down = Config::one_row ? 0 : y, filter = f / 2 * 8 + f % 2;
          const int across = Config::one_row ? y * int(arguments.across.value) * columns + x : x;
          const bool exists = down < rows_left && across < columns_left && (is_whole || filter < filters_left);
          Result::Row place = result.moved(first, planar ? across : filter);
#pragma unroll
          for (int i = 0; i < Result::arrays; ++i)
            place[i] += down * Input::gap(1) * Index(arguments.steps[1][i]) +
                        (planar ? filter : across * Input::gap(2)) * Index(arguments.steps[2][i]);
          visit(exists, place, y, x, f);
        }
  };
  // All ds are read before anything is written, so that no read waits for a store.
  each_vector([&](bool exists, const Result::Row& place, int y, int x, int f) CK_INLINED {
    Result::Sums sums;
#pragma unroll
    for (int i = 0; i < width; ++i)
      sums[i] = accumulators[y % half][x + planar * i][f / 2][y / half * 2 + f % 2 + !planar * i];
    values[y][x][f] = result.finish(sums, exists ? place : first, 0);
  });
  each_vector([&](bool exists, const Result::Row& place, int y, int x, int f)
                  CK_INLINED { Result::write_if(exists, values[y][x][f], place); });
}

CK_KERNEL(Config::most_threads, 1) product_halo(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  const auto tile = arguments.tiles.offsets(Index(blockIdx.x));
  const Input::Corner corner{{Config::one_row ? 0 : Deep::start(tile[4]), Config::one_row ? 0 : Down::start(tile[5]),
                              Across::start(tile[6]) * Config::column_elements, 0}};
  const Index filters = Config::ragged ? Index(arguments.filters) - tile[7] : Config::filters;
  const auto buffer = [&](int stage) { return shared_memory() + stage % 2 * int(arguments.stage_bytes); };

  const int quad = rotated_thread() / 4, thread_tile = min(quad, int(arguments.thread_tiles) - 1);
  const int band = arguments.across.quotient(thread_tile), plane = arguments.down.quotient(band);
  const int z = plane * Deep::spread, y = (band - plane * int(arguments.down.value)) * rows;
  const int x = (thread_tile - band * int(arguments.across.value)) * columns;
  const Array<Index, 3> at{{tile[4] + z * Input::gap(0), tile[5] + y * Input::gap(1), tile[6] + x * Input::gap(2)}};
  const bool has_outputs = thread_tile == quad && at[0] < Index(arguments.outputs[0]) &&
                           at[1] < Index(arguments.outputs[1]) && at[2] < Index(arguments.outputs[2]);
  const bool multiplies = any_in_warp(has_outputs);
  const int window = Config::taps_bytes + Deep::start(z) * int(arguments.halo.axes[0].pitch) +
                     Down::start(y) * int(arguments.row_pitch) + Across::start(x) * Config::pixel_bytes;

  Accumulators accumulators = {};
  Input::Fetch fetch{};
#pragma unroll 1
  for (int next = 0; next <= int(arguments.stages); ++next) {
    const int lead = fetch.lead;
    if (next > 0) {
      wait_for_copies<0>();
      __syncthreads();
      arguments.halo.restore_padding(buffer(next - 1) + Config::taps_bytes, fetch);
    }
    if (next < int(arguments.stages)) {
      fetch = arguments.halo.fetch(buffer(next) + Config::taps_bytes, tile[0] + next * Index(arguments.x_step), corner);
      fetch_taps(arguments, buffer(next), tile[1] + next * Index(arguments.w_step), filters);
      commit_copies();
    }
    if (next > 0 && multiplies)
      add_stage(arguments, buffer(next - 1) + window + lead, buffer(next - 1), tile[4] % Deep::spread, accumulators);
  }
#pragma unroll
  for (int i = 0; i < half * columns; ++i) Engine::join(accumulators[i / columns][i % columns]);
  const int filter = threadIdx.x % 4 * 2;
  if (has_outputs && filter < filters)
    write_tile(arguments, accumulators, tile[3], tile[2] + filter, at, filters - filter);
}
