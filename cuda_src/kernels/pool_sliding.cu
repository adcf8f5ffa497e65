// Sliding windows, an axis at a time within one pass over memory. A block's tile is `rows` × `columns` outputs of a
// `slab` of channels. The block marches down the rows, or through the planes, and each step has two phases:
//
// Across: a thread reduces a `run` of windows along a row, and leaves them as cells in a ring of rows in shared memory.
//   With one channel it reads a halo tile, fetched during the last phase. With more it reads vectors of them from x.
// Down: a thread reduces a `stack` of windows down the ring, `width` side by side, and writes them.
//   A window over planes is finished in its registers.
//
// A barrier stands before each phase. The columns go first because the first among equals is the first in C order.
#include "operand/halo.cuh"
#include "tile/ring.cuh"
#include "operand/pooled.cuh"
#include "tile/pool_slide.cuh"

constexpr int threads = Config::threads, rows = Config::rows, columns = Config::columns, slab = Config::channels;
constexpr int run = Config::run, stack = Config::stack;
constexpr int plane_taps = Config::Taps::at(0), row_taps = Config::Taps::at(1), column_taps = Config::Taps::at(2);
constexpr bool staged = slab == 1, marches_down = Config::marches_down;
constexpr int ring_rows = Config::ring_rows, ring_pitch = Config::ring_pitch;
constexpr int abreast = columns * slab / width;  // threads in a row of the second phase
static_assert((!marches_down || ring_rows % stack == 0) && ring_rows >= rows + row_taps - 1 && ring_pitch % 128 == 0);
static_assert(rows % stack == 0 && columns % run == 0 && rows / stack * abreast <= threads);
using Staging = HaloTile<HaloShape, Index>;

struct Arguments {
  Pooled grid;
  Step<Config::plane_moves> plane;
  Step<Config::row_moves> row;
  Step<Config::column_moves> column;
  Step<Config::channel_moves> channel;
  i64 channels, steps;
  Staging halo;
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
CK_DEVICE u32 ring_offset(u32 cell) {
  const u32 offset = cell * u32(sizeof(Cell));
  return offset ^ (offset >> 3 & 0x70);
}

template <int Width, int Count>
CK_DEVICE void keep(char* row, u32 first, u32 distance, const Pool<Width> (&pools)[Count]) {
  constexpr int together = staged ? Config::store_width : Width;
#pragma unroll
  for (int done = 0; done < Count * Width; done += together) {
    Vector<Cell, together> cells;
#pragma unroll
    for (int i = 0; i < together; ++i) cells[i] = pools[(done + i) / Width].cell((done + i) % Width);
    store(row + ring_offset(first + done / Width * distance), cells);
  }
}

CK_DEVICE void across(const Arguments& arguments, const Origin& origin, Band band, const char* tile, char* ring) {
  constexpr int lanes = staged ? 1 : width, vectors = slab / lanes, runs = columns / run;
  const Pooled& pooled = arguments.grid;
  const Site plane = pooled.moved(Site::of(origin), origin, 0, band.plane);
  const Index columns_left = Index(pooled.windows[2].outputs) - origin[starts + 2];
#pragma unroll 1
  for (u32 item = threadIdx.x; item < u32(band.end - band.top) * runs * vectors; item += threads) {
    const u32 channel = item % vectors * lanes, column = item / vectors % runs * run, row = item / vectors / runs;
    if (Index(column) >= columns_left || origin[own] + Index(channel) >= Index(arguments.channels)) continue;
    Site line = pooled.moved(plane, origin, 1, band.top + row);
    Pool<lanes> found[run];
    if (!line.tap.exists) {
#pragma unroll
      for (int i = 0; i < run; ++i) found[i] = Pool<lanes>::empty();
    } else if constexpr (staged) {
      HaloShape::Stored values[run + column_taps - 1];
      Staging::read<run + column_taps - 1>(tile + row * Staging::pitch(1) + Staging::offset(0, 0, column), values);
      slide<column_taps>(found, [&](int i) {
        Array<In, lanes> x{{bit_cast<In>(values[i])}};
        return Pool<lanes>::of(x, pooled.moved(line, origin, 2, column + i));
      });
    } else {
      line.offset += channel * Index(arguments.channel.by[in_x]);
      slide<column_taps>(found, [&](int i) {
        const Site site = pooled.moved(line, origin, 2, column + i);
        return Pool<lanes>::of(load_or_neutral<lanes>(pooled.x + site.offset, site.tap.exists), site);
      });
#pragma unroll
      for (int i = 0; i < run; ++i)
        spread_places<lanes>(found[i],
                             [&](int lane) { return (channel + lane) * Index(arguments.channel.by[in_ravel]); });
    }
    keep<lanes>(ring + (band.top + row) % ring_rows * ring_pitch, column * slab + channel, slab, found);
  }
}

CK_KERNEL(threads, Config::blocks_per_sm) pool_sliding(CK_ARGUMENTS Arguments arguments) {
  const Pooled& pooled = arguments.grid;
  const Origin origin = pooled.origins.offsets(Index(blockIdx.x));
  const auto left = [&](int axis) { return Index(pooled.windows[axis].outputs) - origin[starts + axis]; };
  const int first_step = marches_down ? -((row_taps + rows - 2) / rows) : 1 - plane_taps;
  const int steps = min(Index(arguments.steps), marches_down ? (left(1) + rows - 1) / rows : left(0));
  const int rows_left = min(left(1), Index(marches_down ? steps * rows : rows));

  char* const ring = shared_memory();
  char* const tile = ring + ring_rows * ring_pitch;
  Ring<1, Refill::on_release, int> stage{steps, 1};
  const auto fetch = [&](int step, u32) {
    if (!staged) return;
    Staging halo = arguments.halo;
    const In neutral = Pool<1>::neutral();
    memcpy(&halo.fill, &neutral, sizeof(In));
    const Band band = Band::of(step);
    halo.fetch(tile, origin[in_x], {{origin[starts] + band.plane, origin[starts + 1] + band.top, origin[starts + 2]}});
  };

  const u32 cell = threadIdx.x % abreast * width, top = threadIdx.x / abreast * stack;
  const Index column = cell / slab, channel = cell % slab;
  const Origin corner = arguments.channel(arguments.column(origin, column), channel);
  const Index lanes_left = staged ? left(2) - column : Index(arguments.channels) - corner[own];
  const bool works = top < rows && column < left(2) && lanes_left > 0;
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
      return Pool<width>::of(
          load<Vector<Cell, width>>(ring + ring_offset(cell) + slot * ring_pitch + i % stack * ring_pitch));
    });
    const Origin start = arguments.row(arguments.plane(corner, marches_down ? 0 : step), first);
#pragma unroll
    for (int i = 0; i < stack; ++i) {
#pragma unroll
      for (int t = plane_taps - 1; t > 0; --t) pending[t][i] = joined(pending[t - 1][i], found[i]);
      pending[0][i] = found[i];
      const Origin at = arguments.row(start, i);
      const auto lane = [&](int l) { return staged ? arguments.column(at, l) : arguments.channel(at, l); };
      if (step >= 0 && first + i < rows_left) pooled.write(pending[plane_taps - 1][i], lane, lanes_left);
    }
  }
}
