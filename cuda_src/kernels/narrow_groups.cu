// Depthwise convolution and groups of a few channels, and their strided adjoints.
//
// Tile. A block brings a brick of the input (operand/brick.cuh) and the taps of its slab of groups to shared memory,
// and overlaps those loads with other blocks' arithmetic. Its threads then take the tile's patches in turn. A patch is
// rows × columns outputs in one plane, for one of the slab's `lanes` vectors of whole groups. Consecutive threads lie
// along the lanes and then across; where channels are planar a slab is one group. In a tile of one line, a patch's
// rows are further stretches of that line. engine/patch.cuh sums a patch on any card, and engine/banded_patch.cuh on
// the tensor cores.
//
// Barriers. Those that land the brick.
#include "generated/config.cuh"
#include "operand/brick.cuh"

using Index = Config::Index;
using Sum = Epilogue::Accumulator;
using Input = Brick<BrickShape, Index>;
using Engine = Patch<Config, Input, Sum>;
using Tap = Engine::Tap;
using Sums = Engine::Sums;
using Deep = Along<Config, 0>;
using Down = Along<Config, 1>;
using Across = Along<Config, 2>;
constexpr int lanes = Config::lanes, rows = Config::rows, columns = Config::columns, outputs = Engine::outputs;

struct Arguments {
  const char* w;
  i64 vectors, vector_taps, patches, items;
  i64 outputs[3];
  i64 row_pitch;                            // between a patch's lines in the brick
  Divisor across, down;                     // patches of a tile
  Axes<Index, Config::tile_rank, 7> tiles;  // offsets in x and w; the first vector, layer, plane, row and column
  Axes<Index, Config::tap_rank, 2> taps;    // a slab's: offsets in w and in shared memory
  i64 steps[3][Result::arrays];             // of the result and ds: by plane, by row, and by column or planar filter
  Input brick;
  Result result;
};

// Where a thread's sums lie in the result.
struct Place {
  Array<Index, 3> at;  // the plane, the row and the column of the first
  Index rows_left, columns_left;
  int stretch;  // between the rows of a patch, in a tile of one line

  CK_DEVICE int column(int y, int x) const { return (BrickShape::one_line ? y * stretch : 0) + Engine::column(x); }
  CK_DEVICE Index room(int y) const {
    return BrickShape::one_line ? columns_left - y * stretch : y < rows_left ? columns_left : 0;
  }
  CK_DEVICE bool exists(int y, int x) const { return Engine::column(x) < room(y); }
};

// The result's vectors run along the channels, and its parts are the columns. If it is planar they are the filters.
CK_DEVICE void write_patch(const Arguments& arguments, const Sums& sums, Index layer, Index vector,
                           const Place& place) {
  constexpr bool planar = Config::planar;
  constexpr int width = Result::width, parts = planar ? outputs : columns, vectors = planar ? columns / width : 1;
  const Result& result = arguments.result;
  const auto row_step = [&](int array) { return Index(arguments.steps[1][array]) * Input::gap(1); };
  const auto part_step = [&](int array) { return Index(arguments.steps[2][array]) * Input::gap(2); };
  const Index first = planar ? place.at[2] : vector * outputs;
  Result::Row corner = result.row(layer, 0);
#pragma unroll
  for (int i = 0; i < Result::arrays; ++i)
#pragma unroll
    for (int axis = 0; axis < 3 - planar; ++axis) corner[i] += place.at[axis] * Index(arguments.steps[axis][i]);

  Result::Values values[rows][parts][vectors];  // all ds are read before anything is written: out may be one of them
#pragma unroll
  for (int y = 0; y < rows; ++y)
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      const Index down = min(Index(y), place.rows_left - 1);
      const Index across = planar ? part : min(Index(place.column(y, part)), place.columns_left - 1);
      Result::Row row = corner;
#pragma unroll
      for (int i = 1; i < Result::arrays; ++i)
        row[i] += Config::VariesDown::at(i) * down * row_step(i) + Config::VariesByPart::at(i) * across * part_step(i);
#pragma unroll
      for (int v = 0; v < vectors; ++v) {
        Result::Sums taken;
#pragma unroll
        for (int i = 0; i < width; ++i) taken[i] = planar ? sums[y][v * width + i][part] : sums[y][part][i];
        values[y][part][v] = result.finish(taken, row, first + planar * place.column(y, v * width));
      }
    }

  // A vector goes in pieces of 16 bytes, or by elements if the result's are apart.
  using Piece = Words<Vector<Result::Element, Config::piece_width>>;
  constexpr int pieces = width / Config::piece_width;
  const Index step = Config::dense_out ? Index(sizeof(Result::Element)) : Index(result.column_steps[0]);
  char* line = corner[0] + first * step;
#pragma unroll
  for (int y = 0; y < rows; ++y) {
#pragma unroll
    for (int part = 0; part < parts; ++part)
#pragma unroll
      for (int v = 0; v < vectors; ++v)
#pragma unroll
        for (int i = 0; i < pieces; ++i)
          store_if(place.exists(y, planar ? v * width : part),
                   line + part * part_step(0) + (Engine::column(v * width) + i * Config::piece_width) * step,
                   bit_cast<Array<Piece, pieces>>(values[y][part][v])[i]);
    line += BrickShape::one_line ? place.stretch * (planar ? step : part_step(0)) : row_step(0);
  }
}

// The slab's taps, by term and then by lane.
CK_DEVICE void fetch_taps(const Arguments& arguments, char* taps, Index offset, int count) {
  constexpr int in_flight = Config::taps_in_flight;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += in_flight * blockDim.x) {
    Config::W found[in_flight];
    int places[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const auto place = arguments.taps.offsets(first + i * blockDim.x < count ? first + i * blockDim.x : first);
      found[i] = load<Config::W>(arguments.w + (offset + place[0])), places[i] = place[1];
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i)
      store(taps + places[i], Config::conjugate_w ? conjugate(convert<Tap>(found[i])) : convert<Tap>(found[i]));
  }
}

CK_KERNEL(Config::most_threads, 1) narrow_groups(CK_ARGUMENTS Arguments arguments) {
  char *const taps = shared_memory(), *const brick = taps + Config::taps_bytes;
  const auto tile = arguments.tiles.offsets(Index(blockIdx.x));
  const int vectors = lanes == 1 ? 1 : min(Index(lanes), Index(arguments.vectors) - tile[2]);
  const auto cut = arguments.brick.cut(tile[0], {{Deep::start(tile[4]), Down::start(tile[5]), Across::start(tile[6])}});
  arguments.brick.fetch(brick, cut, vectors * sizeof(Engine::Pixel));
  fetch_taps(arguments, taps, tile[1], vectors * int(arguments.vector_taps));
  arguments.brick.land(brick, cut);

  const int pitch = arguments.row_pitch, patches = arguments.patches;
#pragma unroll 1
  for (u32 flat = threadIdx.x; flat < u32(arguments.items); flat += blockDim.x) {
    const auto item = Engine::item(flat);
    const int patch = Engine::is_collective ? min(item.patch, patches - 1) : item.patch;
    const int band = arguments.across.quotient(patch), z = arguments.down.quotient(band);
    const int y = (band - z * int(arguments.down.value)) * rows;
    const int x = (patch - band * int(arguments.across.value)) * Config::breadth + item.column;
    const Array<Index, 3> at{{tile[4] + z * Input::gap(0), tile[5] + y * Input::gap(1), tile[6] + x * Input::gap(2)}};
    const bool has_outputs = patch == item.patch && at[0] < Index(arguments.outputs[0]) &&
                             at[1] < Index(arguments.outputs[1]) && at[2] < Index(arguments.outputs[2]);
    if (item.lane >= vectors || !(has_outputs || Engine::is_collective)) continue;

    const char* const window = brick + cut.origin + Down::start(y) * pitch + Across::start(x) * Input::pixel +
                               item.lane * int(sizeof(Engine::Pixel));
    const auto each_pass = [&](auto visit) {
#pragma unroll 1
      for (u32 row = 0; row < Input::sheets * Deep::taps * Down::taps; row += Config::unrolled_rows) {
        const int sheet = row / (Deep::taps * Down::taps), tap = row / Down::taps % Deep::taps;
        const int line = Config::unrolled_rows < Down::taps ? row % Down::taps * Down::dilation : 0;
        if (Deep::meets(z, tap))
          visit(window + sheet * int(arguments.brick.sheet_pitch) +
                    Deep::input(z, tap) * int(arguments.brick.axes[0].pitch) + line * pitch,
                taps + row * Engine::row_terms * Config::term_bytes + item.lane * outputs * int(sizeof(Tap)));
      }
    };
    Sums sums = {};
    each_pass([&](const char* lines, const char* weights) { Engine::add_rows(lines, pitch, weights, sums); });
    if (!has_outputs) continue;
    const Place place{at, Input::count(1, Index(arguments.outputs[1]) - at[1]),
                      Input::count(2, Index(arguments.outputs[2]) - at[2]),
                      int(arguments.across.value) * Config::breadth};
    Engine::repair(sums, pitch, each_pass, [&](int y, int x) { return place.exists(y, x); });
    write_patch(arguments, sums, tile[3], tile[2] + item.lane, place);
  }
}
