// Sliding windows, an axis at a time within one pass over memory. A block's tile is `rows` × `columns` outputs of
// `channels` channels. The block marches down the rows, or through the planes, and each step has two phases:
//
// Across: a thread reduces a `run` of windows along a row, and leaves their partial results in a ring in shared memory.
//   With one channel it reads a halo tile, fetched during the last phase. With more it reads vectors of them from x.
// Down: a thread reduces a `stack` of windows down the ring, `width` side by side, and writes them.
//   A window over planes is finished in its registers.
//
// A barrier stands before each phase. The columns go first because the first among equals is the first in C order.
#include "operand/halo.cuh"
#include "operand/pool_grid.cuh"
#include "tile/ring.cuh"

constexpr int threads = Config::threads, rows = Config::rows, columns = Config::columns, channels = Config::channels;
constexpr int run = Config::run, stack = Config::stack;
constexpr int plane_taps = Config::Taps::at(0), row_taps = Config::Taps::at(1), column_taps = Config::Taps::at(2);
constexpr bool has_halo = channels == 1, marches_down = Config::marches_down;
constexpr int ring_rows = Config::ring_rows, ring_pitch = Config::ring_pitch;
constexpr int row_threads = columns * channels / width;  // threads in a row of the second phase
static_assert((!marches_down || ring_rows % stack == 0) && ring_rows >= rows + row_taps - 1 && ring_pitch % 128 == 0);
static_assert(rows % stack == 0 && columns % run == 0 && rows / stack * row_threads <= threads);
using Halo = HaloTile<HaloShape, Index>;

struct Arguments {
  Grid grid;
  Step<Config::plane_mask> plane;
  Step<Config::row_mask> row;
  Step<Config::column_mask> column;
  Step<Config::channel_mask> channel;
  i64 steps;
  Halo halo;
};

// A step's input, counted from the tile's origin.
struct Band {
  int plane, top, end;

  static CK_DEVICE Band of(int step) {
    if constexpr (marches_down) return {0, max(step * rows + row_taps - 1, 0), (step + 1) * rows + row_taps - 1};
    return {step + plane_taps - 1, 0, rows + row_taps - 1};
  }
};

// The 16-byte pieces of each 128 change places, so that neither phase meets in a bank.
CK_DEVICE u32 ring_offset(u32 element) {
  const u32 offset = element * u32(sizeof(Partial));
  return offset ^ (offset >> 3 & 0x70);
}

template <int Width, int Count>
CK_DEVICE void keep(char* row, u32 first, u32 distance, const Pool<Width> (&pools)[Count]) {
  constexpr int together = has_halo ? Config::store_width : Width;
#pragma unroll
  for (int done = 0; done < Count * Width; done += together) {
    Vector<Partial, together> partials;
#pragma unroll
    for (int i = 0; i < together; ++i) partials[i] = pools[(done + i) / Width][(done + i) % Width];
    store(row + ring_offset(first + done / Width * distance), partials);
  }
}

CK_DEVICE void across(const Arguments& arguments, const Origin& origin, Band band, const char* tile, char* ring) {
  constexpr int lanes = has_halo ? 1 : width, vectors = channels / lanes, runs = columns / run;
  const Grid& grid = arguments.grid;
  const Tap plane = grid.moved({origin[in_x]}, origin, 0, band.plane);
  const Index columns_left = Index(grid.windows[2].outputs) - origin[starts + 2];
#pragma unroll 1
  for (u32 item = threadIdx.x; item < u32(band.end - band.top) * runs * vectors; item += threads) {
    const u32 channel = item % vectors * lanes, column = item / vectors % runs * run, row = item / vectors / runs;
    if (Index(column) >= columns_left ||
        (!has_halo && origin[sink_column] + Index(channel) >= Index(grid.sink.columns)))
      continue;
    Tap tap = grid.moved(plane, origin, 1, band.top + row);
    Pool<lanes> found[run];
    if (!tap.exists) {
#pragma unroll
      for (int i = 0; i < run; ++i) found[i] = Pool<lanes>::empty();
    } else if constexpr (has_halo) {
      HaloShape::Stored values[run + column_taps - 1];
      Halo::read<run + column_taps - 1>(tile + row * Halo::pitch(1) + Halo::offset(0, 0, column), values);
      slide<column_taps>(found, [&](int i) {
        Array<In, lanes> x{{bit_cast<In>(values[i])}};
        return Pool<lanes>::of(x, grid.moved(tap, origin, 2, column + i));
      });
    } else {
      tap.offset += channel * Index(arguments.channel.by[in_x]);
      slide<column_taps>(found, [&](int i) { return grid.read<lanes>(grid.moved(tap, origin, 2, column + i)); });
    }
    keep<lanes>(ring + (band.top + row) % ring_rows * ring_pitch, column * channels + channel, channels, found);
  }
}

CK_KERNEL(threads, Config::blocks_per_sm) pool_sliding(CK_ARGUMENTS Arguments arguments) {
  const Grid& grid = arguments.grid;
  const Origin origin = grid.origins.offsets(Index(blockIdx.x));
  const auto left = [&](int axis) { return Index(grid.windows[axis].outputs) - origin[starts + axis]; };
  const int first_step = marches_down ? -((row_taps + rows - 2) / rows) : 1 - plane_taps;
  const int steps = min(Index(arguments.steps), marches_down ? (left(1) + rows - 1) / rows : left(0));
  const int rows_left = min(left(1), Index(marches_down ? steps * rows : rows));

  char* const ring = shared_memory();
  char* const tile = ring + ring_rows * ring_pitch;
  Ring<1, Refill::on_release, int> stage{steps, 1};
  const auto fetch = [&](int step, u32) {
    if (!has_halo) return;
    Halo halo = arguments.halo;
    const In padding = Reduction::padding();
    memcpy(&halo.fill, &padding, sizeof(In));
    const Band band = Band::of(step);
    halo.fetch(tile, origin[in_x], {{origin[starts] + band.plane, origin[starts + 1] + band.top, origin[starts + 2]}});
  };

  const u32 element = threadIdx.x % row_threads * width, top = threadIdx.x / row_threads * stack;
  const Index column = element / channels, channel = element % channels;
  const Origin corner = arguments.channel(arguments.column(origin, column), channel);
  const bool works = top < rows && column < left(2) && (has_halo || corner[sink_column] < Index(grid.sink.columns));
  Pool<width> pending[plane_taps][stack] = {};  // [t]: the last t + 1 planes

  stage.start(first_step, fetch);
#pragma unroll 1
  for (int step = first_step; step < steps; ++step) {
    stage.acquire(step, fetch);
    Band band = Band::of(step);
    band.end = min(band.end, rows_left + row_taps - 1);
    across(arguments, origin, band, tile, ring);
    stage.release(step, fetch);

    const int first = top + (marches_down ? step * rows : 0);
    if (!works || first < 0 || first >= rows_left) continue;
    Pool<width> found[stack];
    const u32 first_slot = u32(first) % ring_rows;
    slide<row_taps>(found, [&](int i) {
      u32 slot = first_slot + i / stack * stack;
      if (marches_down) slot = min(slot, slot - ring_rows);
      return load<Pool<width>>(ring + ring_offset(element) + slot * ring_pitch + i % stack * ring_pitch);
    });
    const Origin start = arguments.row(arguments.plane(corner, marches_down ? 0 : step), first);
#pragma unroll
    for (int i = 0; i < stack; ++i) {
#pragma unroll
      for (int t = plane_taps - 1; t > 0; --t) pending[t][i] = joined(pending[t - 1][i], found[i]);
      pending[0][i] = found[i];
      const Origin at = arguments.row(start, i);
      const auto lane = [&](int l) { return has_halo ? arguments.column(at, l) : arguments.channel(at, l); };
      if (step >= 0 && first + i < rows_left) grid.write(pending[plane_taps - 1][i], lane);
    }
  }
}
