// Depthwise convolution and groups of a few channels, and their strided adjoints.
//
// Tile. A block brings a halo tile of the input and the taps of its channel tile to shared memory, and overlaps those
// loads with other blocks' arithmetic. A channel tile is `tile_vectors` vectors of whole groups, or one group where the
// channels are planar.
//
// Roles. All threads load, and then loop over the block's thread tiles: rows × columns outputs in one plane, for one
// vector. Consecutive threads lie along the vectors and then across. In a tile of one row, a thread tile's rows are
// further stretches of that row. The Engine is engine/groups_fma.cuh, or engine/groups_mma.cuh on the tensor cores.
//
// Barriers. One after the loads have landed, and a second if the halo tile's padding must then be restored.
#include "generated/config.cuh"
#include "operand/halo.cuh"

using Index = Config::Index;
using Input = HaloTile<HaloShape, Index>;
using Tap = Engine::Tap;
using Accumulators = Engine::Accumulators;
using Deep = Along<Config, 0>;
using Down = Along<Config, 1>;
using Across = Along<Config, 2>;
constexpr int tile_vectors = Config::tile_vectors, rows = Config::rows, columns = Config::columns,
              outputs = Engine::outputs;

struct Arguments {
  const char* w;
  i64 vectors, vector_taps, thread_tiles, items;
  i64 outputs[3];
  i64 row_pitch;                            // between a thread's rows in the halo tile
  Divisor across, down;                     // thread tiles of a block's tile
  Axes<Index, Config::tile_rank, 7> tiles;  // offsets in x and w; the first vector, batch, plane, row and column
  Axes<Index, Config::tap_rank, 2> taps;    // a channel tile's: offsets in w and in shared memory
  i64 steps[3][Result::arrays];             // of the result and ds: by plane, by row, and by column or planar filter
  Input halo;
  Result result;
};

// Where a thread tile lies in the result.
struct Corner {
  Array<Index, 3> at;  // the plane, the row and the column of the first
  Index rows_left, columns_left;
  int stretch;  // between the rows of a thread tile, in a tile of one row

  CK_DEVICE int column(int y, int x) const { return (Config::one_row ? y * stretch : 0) + Engine::column(x); }
  CK_DEVICE Index room(int y) const {
    return Config::one_row ? columns_left - y * stretch : y < rows_left ? columns_left : 0;
  }
  CK_DEVICE bool exists(int y, int x) const { return Engine::column(x) < room(y); }
};

// The result's vectors run along the channels, a run for each column. If it is planar they run along the columns, a run
// for each filter.
CK_DEVICE void write_tile(const Arguments& arguments, const Accumulators& accumulators, Index batch, Index vector,
                          const Corner& corner) {
  constexpr bool planar = Config::planar;
  constexpr int width = Result::width, runs = planar ? outputs : columns, vectors = planar ? columns / width : 1;
  const Result& result = arguments.result;
  const auto row_step = [&](int array) { return Index(arguments.steps[1][array]) * Input::gap(1); };
  const auto run_step = [&](int array) { return Index(arguments.steps[2][array]) * Input::gap(2); };
  const Index first = planar ? corner.at[2] : vector * outputs;
  Result::Row first_row = result.row(batch, 0);
#pragma unroll
  for (int i = 0; i < Result::arrays; ++i)
#pragma unroll
    for (int axis = 0; axis < 3 - planar; ++axis) first_row[i] += corner.at[axis] * Index(arguments.steps[axis][i]);

  Result::Values values[rows][runs][vectors];  // all ds are read before anything is written: out may be one of them
#pragma unroll
  for (int y = 0; y < rows; ++y)
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      const Index down = min(Index(y), corner.rows_left - 1);
      const Index across = planar ? run : min(Index(corner.column(y, run)), corner.columns_left - 1);
      Result::Row row = first_row;
#pragma unroll
      for (int i = 1; i < Result::arrays; ++i)
        row[i] += Config::VariesDown::at(i) * down * row_step(i) + Config::VariesAcross::at(i) * across * run_step(i);
#pragma unroll
      for (int v = 0; v < vectors; ++v) {
        Result::Sums taken;
#pragma unroll
        for (int i = 0; i < width; ++i)
          taken[i] = planar ? accumulators[y][v * width + i][run] : accumulators[y][run][i];
        values[y][run][v] = result.finish(taken, row, first + planar * corner.column(y, v * width));
      }
    }

  // A vector goes in pieces of 16 bytes, or by elements if the result's are apart.
  using Piece = Words<Vector<Result::Element, Config::piece_width>>;
  constexpr int pieces = width / Config::piece_width;
  const Index step = Config::dense_out ? Index(sizeof(Result::Element)) : Index(result.column_steps[0]);
  char* target = first_row[0] + first * step;
#pragma unroll
  for (int y = 0; y < rows; ++y) {
#pragma unroll
    for (int run = 0; run < runs; ++run)
#pragma unroll
      for (int v = 0; v < vectors; ++v)
#pragma unroll
        for (int i = 0; i < pieces; ++i)
          store_if(corner.exists(y, planar ? v * width : run),
                   target + run * run_step(0) + (Engine::column(v * width) + i * Config::piece_width) * step,
                   bit_cast<Array<Piece, pieces>>(values[y][run][v])[i]);
    target += Config::one_row ? corner.stretch * (planar ? step : run_step(0)) : row_step(0);
  }
}

// The channel tile's taps, by k and then by vector.
CK_DEVICE void fetch_taps(const Arguments& arguments, char* taps, Index offset, int count) {
  constexpr int in_flight = Config::taps_in_flight;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += in_flight * blockDim.x) {
    Config::W found[in_flight];
    int targets[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const auto offsets = arguments.taps.offsets(first + i * blockDim.x < count ? first + i * blockDim.x : first);
      found[i] = load<Config::W>(arguments.w + (offset + offsets[0])), targets[i] = offsets[1];
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i)
      store(taps + targets[i], Config::conjugate_w ? conjugate(convert<Tap>(found[i])) : convert<Tap>(found[i]));
  }
}

// On the tensor cores a NaN may come from a structural zero. The branch on `has_outputs` also ends the main loop's
// basic block: without it the assembler orders the products for the check's sake, one accumulator after another.
template <class Engine, class EachPass>
CK_DEVICE void mend(Accumulators& accumulators, bool has_outputs, const Corner& corner, int pitch, EachPass each_pass) {
  if constexpr (Engine::is_collective) {
    const auto exists = [&](int y, int x) { return corner.exists(y, x); };
    Engine::sum_again_if(has_outputs && Engine::has_nan(accumulators, exists), accumulators, pitch, each_pass);
  }
}

CK_KERNEL(Config::most_threads, 1) narrow_groups(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  char *const taps = shared_memory(), *const halo = taps + Config::taps_bytes;
  const auto tile = arguments.tiles.offsets(Index(blockIdx.x));
  const int vectors = tile_vectors == 1 ? 1 : min(Index(tile_vectors), Index(arguments.vectors) - tile[2]);
  const Input::Corner corner{{Config::one_row ? 0 : Deep::start(tile[4]), Config::one_row ? 0 : Down::start(tile[5]),
                              Across::start(tile[6]) * Config::column_elements,
                              HaloShape::channels_first ? 0 : tile[2] * Config::groups * Config::channels}};
  const auto fetch = arguments.halo.fetch(halo, tile[0], corner);
  commit_copies();
  fetch_taps(arguments, taps, tile[1], vectors * int(arguments.vector_taps));
  wait_for_copies<0>();
  __syncthreads();
  arguments.halo.restore_padding(halo, fetch);

  const int pitch = arguments.row_pitch, thread_tiles = arguments.thread_tiles;
#pragma unroll 1
  for (u32 flat = threadIdx.x; flat < u32(arguments.items); flat += blockDim.x) {
    const auto item = Engine::item(flat);
    const int thread_tile = Engine::is_collective ? min(item.tile, thread_tiles - 1) : item.tile;
    const int band = arguments.across.quotient(thread_tile), z = arguments.down.quotient(band);
    const int y = (band - z * int(arguments.down.value)) * rows;
    const int x = (thread_tile - band * int(arguments.across.value)) * Config::breadth + item.column;
    const Array<Index, 3> at{{tile[4] + z * Input::gap(0), tile[5] + y * Input::gap(1), tile[6] + x * Input::gap(2)}};
    const bool has_outputs = thread_tile == item.tile && at[0] < Index(arguments.outputs[0]) &&
                             at[1] < Index(arguments.outputs[1]) && at[2] < Index(arguments.outputs[2]);
    if (item.vector >= vectors || !(has_outputs || Engine::is_collective)) continue;

    const char* const window = halo + fetch.lead + Down::start(y) * pitch + Across::start(x) * Engine::pixel_bytes +
                               item.vector * int(sizeof(Engine::Pixel));
    const auto each_pass = [&](auto visit) {
#pragma unroll 1
      for (u32 row = 0; row < Engine::channel_planes * Deep::taps * Down::taps; row += Config::unrolled_rows) {
        const int channel = row / (Deep::taps * Down::taps), tap = row / Down::taps % Deep::taps;
        const int down = Config::unrolled_rows < Down::taps ? row % Down::taps * Down::dilation : 0;
        if (Deep::meets(z, tap))
          visit(window + channel * int(arguments.halo.axes[3].pitch) +
                    Deep::input(z, tap) * int(arguments.halo.axes[0].pitch) + down * pitch,
                taps + row * Engine::row_depth * Config::k_bytes + item.vector * outputs * int(sizeof(Tap)));
      }
    };
    Accumulators accumulators = {};
    each_pass([&](const char* input, const char* weights) { Engine::add_rows(input, pitch, weights, accumulators); });
    const Corner first{at, Input::count(1, Index(arguments.outputs[1]) - at[1]),
                       Input::count(2, Index(arguments.outputs[2]) - at[2]),
                       int(arguments.across.value) * Config::breadth};
    mend<Engine>(accumulators, has_outputs, first, pitch, each_pass);
    if (has_outputs) write_tile(arguments, accumulators, tile[3], tile[2] + item.vector, first);
  }
}
