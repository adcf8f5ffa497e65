// Depthwise convolution and groups of a few channels, and their strided adjoints, on the ordinary cores of any card.
//
// Tile. A block brings a brick of the input (operand/brick.cuh) and the taps of its slab of groups to shared memory,
// and overlaps those loads with other blocks' arithmetic. Its threads then take the tile's patches in turn. A patch is
// rows × columns outputs in one plane, for one of the slab's `lanes` vectors of whole groups. Consecutive threads lie
// along the lanes and then across; where channels are planar a slab is one group. In a tile of one line, a patch's
// rows are further stretches of that line.
//
// Barriers. Those that land the brick.
#include "generated/config.cuh"
#include "operand/brick.cuh"

using Index = Config::Index;
using Sum = Epilogue::Accumulator;
using Tap = FactorOf<Config::W, Sum>;
using Input = Brick<BrickShape, Index>;
constexpr int lanes = Config::lanes, rows = Config::rows, columns = Config::columns, filters = Config::filters;
constexpr int channels = Config::channels / BrickShape::sheets;  // of a group, in a pixel
constexpr int outputs = Config::groups * filters;
using Pixel = Vector<Config::X, Config::groups * channels>;
using Weights = Vector<Tap, outputs>;  // of one tap and one channel of each group
using Sums = Sum[rows][columns][outputs];

// An adjoint sees its input spread out, with gaps that no tap is multiplied by.
template <int Axis>
struct Along {
  static constexpr int taps = Config::Taps::at(Axis), stride = Config::Strides::at(Axis);
  static constexpr int dilation = Config::Dilations::at(Axis), spread = Config::Spreads::at(Axis);

  static CK_DEVICE constexpr u32 spot(int output, int tap) {
    return output * stride + tap * dilation + Config::Phases::at(Axis);
  }
  static CK_DEVICE constexpr bool meets(int output, int tap) { return spot(output, tap) % spread == 0; }
  static CK_DEVICE constexpr int input(int output, int tap) { return spot(output, tap) / spread; }
  // The first input of a tile or a patch, which starts on a multiple of the spread.
  template <class T>
  static CK_DEVICE T start(T output) {
    return Word<sizeof(T)>(output) / spread * stride;
  }
};
using Deep = Along<0>;
using Down = Along<1>;
using Across = Along<2>;
constexpr int row_terms = Across::taps * channels, term_bytes = Config::term_bytes;

struct Arguments {
  const char* w;
  i64 vectors, vector_taps, patches;
  i64 outputs[3];
  i64 row_pitch;                            // between a patch's lines in the brick
  Divisor across, down;                     // patches of a tile
  Axes<Index, Config::tile_rank, 7> tiles;  // offsets in x and w; the first vector, layer, plane, row and column
  Axes<Index, Config::tap_rank, 2> taps;    // a slab's: offsets in w and in shared memory
  i64 steps[3][Result::arrays];             // of the result and ds: by plane, by row, and by column or planar filter
  Input brick;
  Result result;
};

// Adds the rows of the filter that are unrolled together. Each line is read once, and feeds every sum that it reaches.
CK_DEVICE void add_rows(const char* window, int pitch, const char* taps, Sums& sums) {
  constexpr int tap_rows = Config::unrolled_rows, span = Across::input(columns - 1, Across::taps - 1) + 1;
#pragma unroll
  for (int line = 0; line <= Down::input(rows - 1, tap_rows - 1); ++line) {
    Vector<FactorOf<Config::X, Sum>, Config::groups * channels> pixels[span];
#pragma unroll
    for (int i = 0; i < span; ++i)
      pixels[i] = convert_each<FactorOf<Config::X, Sum>>(load<Pixel>(window + line * pitch + i * Input::pixel));
#pragma unroll
    for (int y = 0; y < rows; ++y) {
      const int distance = line * Down::spread - int(Down::spot(y, 0)), tap_row = distance / Down::dilation;
      if (distance < 0 || distance % Down::dilation || tap_row >= tap_rows) continue;
#pragma unroll
      for (int term = 0; term < row_terms; ++term) {
        const Weights weights = load<Weights>(taps + (tap_row * row_terms + term) * term_bytes);
#pragma unroll
        for (int x = 0; x < columns; ++x) {
          if (!Across::meets(x, term / channels)) continue;
#pragma unroll
          for (int k = 0; k < outputs; ++k)
            multiply_add(sums[y][x][k],
                         pixels[Across::input(x, term / channels)][k / filters * channels + term % channels],
                         weights[k]);
        }
      }
    }
  }
}

// The result's vectors run along the channels, or else across. `at` is the patch's first plane, row and column.
CK_DEVICE void write_patch(const Arguments& arguments, const Sums& sums, Index layer, Index vector,
                           Array<Index, 3> at) {
  constexpr bool planar = Config::planar;
  constexpr int width = Result::width, parts = planar ? filters : columns, vectors = planar ? columns / width : 1;
  const Result& result = arguments.result;
  Result::Row corner = result.row(layer, 0);
#pragma unroll
  for (int i = 0; i < Result::arrays; ++i)
    corner[i] += at[0] * Index(arguments.steps[0][i]) + at[1] * Index(arguments.steps[1][i]) +
                 (planar ? 0 : at[2]) * Index(arguments.steps[2][i]);

  const Index rows_left = Input::count(1, Index(arguments.outputs[1]) - at[1]);
  const Index columns_left = Input::count(2, Index(arguments.outputs[2]) - at[2]);
  const auto row_step = [&](int array) { return Index(arguments.steps[1][array]) * Input::gap(1); };
  const auto part_step = [&](int array) { return Index(arguments.steps[2][array]) * Input::gap(2); };
  const auto column = [&](int y, int x) {
    return BrickShape::one_line ? y * int(arguments.across.value) * columns + x : x;
  };
  const auto row = [&](Index y, Index part) {
    Result::Row found = corner;
#pragma unroll
    for (int i = 0; i < Result::arrays; ++i) {
      if (Config::VariesDown::at(i)) found[i] += y * row_step(i);
      if (Config::VariesByPart::at(i)) found[i] += part * part_step(i);
    }
    return found;
  };
  const auto place = [&](int y, int v) { return planar ? at[2] + column(y, v * width) : vector * outputs; };

  Result::Values values[rows][parts][vectors];  // all ds are read before anything is written: out may be one of them
#pragma unroll
  for (int y = 0; y < rows; ++y)
#pragma unroll
    for (int part = 0; part < parts; ++part)
#pragma unroll
      for (int v = 0; v < vectors; ++v) {
        Result::Sums taken;
#pragma unroll
        for (int i = 0; i < width; ++i) taken[i] = planar ? sums[y][v * width + i][part] : sums[y][part][i];
        const Index within = planar ? part : min(Index(column(y, part)), columns_left - 1);
        values[y][part][v] = result.finish(taken, row(min(Index(y), rows_left - 1), within), place(y, v));
      }

  // A vector goes in pieces of 16 bytes, or by elements if the result's are apart.
  using Piece = Words<Vector<Result::Element, Config::piece_width>>;
  constexpr int pieces = width / Config::piece_width;
  const Index step = Config::dense_out ? Index(sizeof(Result::Element)) : Index(result.column_steps[0]);
  char* line = corner[0] + place(0, 0) * step;
#pragma unroll
  for (int y = 0; y < rows; ++y) {
    const Index room = BrickShape::one_line ? columns_left - column(y, 0) : y < rows_left ? columns_left : 0;
#pragma unroll
    for (int part = 0; part < parts; ++part)
#pragma unroll
      for (int v = 0; v < vectors; ++v)
#pragma unroll
        for (int i = 0; i < pieces; ++i)
          store_if((planar ? v * width : part) < room,
                   line + part * part_step(0) + (v * width + i * Config::piece_width) * step,
                   bit_cast<Array<Piece, pieces>>(values[y][part][v])[i]);
    line += BrickShape::one_line ? column(1, 0) * (planar ? step : part_step(0)) : row_step(0);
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
  arguments.brick.fetch(brick, cut, vectors * sizeof(Pixel));
  fetch_taps(arguments, taps, tile[1], vectors * int(arguments.vector_taps));
  arguments.brick.land(brick, cut);

  const int pitch = arguments.row_pitch;
#pragma unroll 1
  for (u32 item = threadIdx.x; item < u32(arguments.patches) * lanes; item += blockDim.x) {
    const int lane = item % lanes, patch = item / lanes;
    const int band = arguments.across.quotient(patch), z = arguments.down.quotient(band);
    const int y = (band - z * int(arguments.down.value)) * rows;
    const int x = (patch - band * int(arguments.across.value)) * columns;
    const Array<Index, 3> at{{tile[4] + z * Input::gap(0), tile[5] + y * Input::gap(1), tile[6] + x * Input::gap(2)}};
    if (lane >= vectors || at[0] >= Index(arguments.outputs[0]) || at[1] >= Index(arguments.outputs[1]) ||
        at[2] >= Index(arguments.outputs[2]))
      continue;

    const char* window =
        brick + cut.origin + Down::start(y) * pitch + Across::start(x) * Input::pixel + lane * int(sizeof(Pixel));
    Sums sums = {};
#pragma unroll 1
    for (u32 pass = 0; pass < BrickShape::sheets * Deep::taps * Down::taps; pass += Config::unrolled_rows) {
      const int sheet = pass / (Deep::taps * Down::taps), tap = pass / Down::taps % Deep::taps;
      const int line = Config::unrolled_rows < Down::taps ? pass % Down::taps * Down::dilation : 0;
      if (Deep::meets(z, tap))
        add_rows(window + sheet * int(arguments.brick.sheet_pitch) +
                     Deep::input(z, tap) * int(arguments.brick.axes[0].pitch) + line * pitch,
                 pitch, taps + pass * row_terms * term_bytes + lane * int(sizeof(Weights)), sums);
    }
    write_patch(arguments, sums, tile[3], tile[2] + lane, at);
  }
}
