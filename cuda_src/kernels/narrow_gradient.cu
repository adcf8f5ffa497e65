// The weight gradient of narrow groups and narrow layers, by mma.sync, with K running over the pixels.
//
// Tile. A bundle is a few whole groups, or some of one group's channels and filters. Its accumulators are a matrix of
// (row tap, channel) by (column tap, filter), of which only the parts within a group are kept. A row tap shifts x, and
// a column tap shifts dy. Each pair of them is a tap of the filter, so a few loads meet in many products. A block holds
// several bundles' matrices in registers, and adds every `splits`-th K tile of pixels to them.
//
// Roles. All threads fetch. Warps share out the bundles, the matrix's rows and columns, and slices of a K tile. With
// two stages, half of the warps fetch before their products and half later, so that the tensor cores stay busy.
//
// Barriers. A stage holds the halo tiles of x and dy, and a table before the stages says where each pixel lies in them.
// One barrier for each K tile both hands over a stage and frees the other; a single stage takes two. At the end the
// accumulators overwrite all that, between two barriers, and the slices are added in order.
//
// Beyond the ends of dy, x meets zeros, which would turn an infinity into NaN. So a block that finds a NaN among its
// accumulators runs again for each column tap, with tables that leave out the pixels at which that tap has no dy.
#include "engine/mma_pixels.cuh"
#include "generated/config.cuh"
#include "operand/vector_tile.cuh"
#include "tile/partial_sums.cuh"

using Index = Config::Index;
using Sum = Epilogue::Accumulator;
using XTile = VectorTile<XShape, Index>;
using DyTile = VectorTile<DyShape, Index>;
constexpr int rank = XTile::rank, vector_width = XTile::width, threads = XShape::threads;
constexpr int bundles = XShape::bundles, merged = Config::merged, taps = Config::taps, slices = Config::slices;
constexpr int row_tiles = Config::row_tiles, column_tiles = Config::column_tiles;
using Engine = PixelMma<Choose<XTile::slices == 1, XShape::Element, void>, Scheme, row_tiles, column_tiles>;
using Position = Array<int, rank>;
constexpr int every_tap = -1;  // in place of a column tap

// A bundle's matrix, as it lies in shared memory at the end. The padding puts the vectors in different banks.
constexpr int row_vectors = Config::row_taps * XTile::bundle_vectors, columns = Config::column_warps * column_tiles * 8;
constexpr int vector_sums = vector_width * columns + 4, matrix_sums = row_vectors * vector_sums;

struct Arguments {
  XTile x;
  DyTile dy;
  i64 k_tiles, splits, groups, channels, filters;
  i64 steps, late_step;  // of a K tile, and that before which the later warps fetch
  i64 x_start, dy_start, stage_bytes, lasting_start;
  Axes<Index, 4, 4> block_axes;       // the split, and the first group, channel and filter
  Axes<Index, rank, rank> tile_axes;  // the first pixel
  Extents<rank> pixels, filter_taps, row_taps, column_taps;
  i64 strides[rank], dilations[rank], shifts[rank];  // in x for a pixel and a row tap, and in dy for a column tap
  Result result;
};

// This and `Warp` are worked out where they are used, so that no register holds them through the main loop.
struct Block {
  Index split, group, channel, filter;

  static CK_DEVICE Block of(const Arguments& arguments) {
    return bit_cast<Block>(arguments.block_axes.offsets(Index(opaque(blockIdx.x))));
  }
};

// What follows the stages and the accumulators in shared memory.
struct Lasting {
  Vector<u32, 4> zeros[XTile::slices];
  u32 has_nan;
  struct {
    u16 row, column;
  } taps_of[taps];  // each of the filter's
};

CK_DEVICE Lasting& lasting(const Arguments& arguments) {
  return *reinterpret_cast<Lasting*>(shared_memory() + u32(arguments.lasting_start));
}

// On each axis the row taps count the filter's first taps, and the column taps count runs of so many, backward.
CK_DEVICE void write_lasting(const Arguments& arguments) {
  if (threadIdx.x < XTile::slices) lasting(arguments).zeros[threadIdx.x] = {};
  if (!threadIdx.x) lasting(arguments).has_nan = 0;
#pragma unroll 1
  for (int tap = threadIdx.x; tap < taps; tap += threads) {
    const Position position = arguments.filter_taps.position(tap);
    int row = 0, column = 0;
#pragma unroll
    for (int axis = 1; axis < rank; ++axis) {
      const Divisor& rows = arguments.row_taps.lengths[axis];
      const int run = rows.quotient(position[axis]);
      row = (row - run) * int(rows.value) + position[axis];
      column = (column + 1) * int(arguments.column_taps.lengths[axis].value) - 1 - run;
    }
    lasting(arguments).taps_of[tap] = {u16(row), u16(column)};
  }
}

CK_DEVICE Position scaled(Position position, const i64 (&steps)[rank]) {
#pragma unroll
  for (int axis = 0; axis < rank; ++axis) position[axis] *= int(steps[axis]);
  return position;
}

// From a pixel to a byte of a bundle's rows or columns. Those past the last read the last vector again.
template <int Taps, class Tile>
CK_DEVICE u32 offset_in(const Tile& tile, const Extents<rank>& extents, const i64 (&steps)[rank], int bundle,
                        u32 byte) {
  const u32 vector = min(byte / 16, u32(Taps * Tile::bundle_vectors - 1));
  return (Taps > 1 ? tile.offset(scaled(extents.position(vector / Tile::bundle_vectors), steps)) : 0) +
         16 * Tile::slices * (bundle * Tile::bundle_vectors + vector % Tile::bundle_vectors) + byte % 16;
}

CK_DEVICE void fetch(const Arguments& arguments, const Block& block, Index k_tile, u32 stage) {
  char* const tile = shared_memory() + stage;
  const auto corner = arguments.tile_axes.offsets(k_tile);
  Array<Index, rank> start;
#pragma unroll
  for (int axis = 0; axis < rank; ++axis) start[axis] = corner[axis] * Index(arguments.strides[axis]);
  const Index channel = block.group * Index(arguments.channels) + block.channel;
  const auto fetch_x = [&] { arguments.x.fetch(tile + int(arguments.x_start), channel, start); };
  if (XTile::is_asynchronous) fetch_x();
  arguments.dy.fetch(tile + int(arguments.dy_start), block.group * Index(arguments.filters) + block.filter, corner);
  if (!XTile::is_asynchronous) fetch_x();
  commit_copies();
}

CK_DEVICE void write_table(const Arguments& arguments, Index k_tile, int column_tap) {
  const auto corner = arguments.tile_axes.offsets(k_tile);
  const Position shift = scaled(arguments.column_taps.position(max(column_tap, 0)), arguments.shifts);
#pragma unroll 1
  for (u32 pixel = threadIdx.x; pixel < u32(arguments.steps) * Engine::step; pixel += threads) {
    const Position position = arguments.pixels.position(pixel);
    bool exists = position[0] < int(arguments.pixels.lengths[0].value);
    if (column_tap != every_tap) {
#pragma unroll
      for (int axis = 0; axis < rank; ++axis) {
        const Index in_dy = corner[axis] + position[axis] + shift[axis] - Index(arguments.dy.axes[axis].left);
        exists &= in_dy >= 0 && in_dy < Index(arguments.dy.axes[axis].length);
      }
    }
    u32* const entry = reinterpret_cast<u32*>(shared_memory()) + pixel + pixel / Engine::step * Engine::step;
    entry[0] =
        exists ? u32(arguments.x_start) + arguments.x.offset(scaled(position, arguments.strides)) : Engine::absent;
    entry[Engine::step] = exists ? u32(arguments.dy_start) + arguments.dy.offset(position) : Engine::absent;
  }
}

struct Warp {
  int slice, first_column, first_row, bundle;

  CK_DEVICE Warp(u32 warp = opaque(threadIdx.x) / 32)
      : slice(warp % slices),
        first_column(warp / slices % Config::column_warps * column_tiles * 8),
        first_row(warp / slices / Config::column_warps % Config::row_warps * row_tiles * 16),
        bundle(warp / slices / Config::column_warps / Config::row_warps) {}
};

// Finds what this lane reads of each of its warp's tiles.
CK_DEVICE void aim(const Arguments& arguments, Engine& engine) {
  constexpr int itemsize = 16 / vector_width;
  const Warp warp;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < row_tiles; ++i)
    engine.x_offsets[i] = offset_in<Config::row_taps>(arguments.x, arguments.row_taps, arguments.dilations, warp.bundle,
                                                      (warp.first_row + 16 * i) * itemsize + Engine::x_byte(lane));
#pragma unroll
  for (int j = 0; j < column_tiles; ++j)
    engine.dy_offsets[j] =
        offset_in<Config::column_taps>(arguments.dy, arguments.column_taps, arguments.shifts, warp.bundle,
                                       (warp.first_column + 8 * j) * itemsize + Engine::dy_byte(lane));
}

CK_DEVICE Engine main_loop(const Arguments& arguments, int column_tap) {
  const Block block = Block::of(arguments);
  const Warp warp;
  const int lane = threadIdx.x % 32;
  Engine engine{};
  engine.zeros = arguments.lasting_start;
  constexpr bool has_one_stage = Config::stages == 1;
  const int fetch_step = has_one_stage || threadIdx.x >= threads / 2 ? int(arguments.late_step) : 0;
  const Index splits = arguments.splits, end = arguments.k_tiles;
  u32 stage = 0;
  // The first iteration only fetches, so that `fetch` is compiled once. The second prepares while those copies land.
#pragma unroll 1
  for (Index k_tile = block.split - splits; k_tile < end; k_tile += splits) {
    if (k_tile >= 0) {
      if (column_tap != every_tap) __syncthreads();
      if (k_tile < splits) aim(arguments, engine);
      if (column_tap == every_tap && k_tile < splits) write_lasting(arguments);
      if (column_tap != every_tap || k_tile < splits) write_table(arguments, k_tile, column_tap);
      wait_for_copies<0>();
      __syncthreads();
    }
    const u32 next = has_one_stage ? 0 : u32(arguments.stage_bytes) - stage;
    int step = k_tile < 0 ? int(arguments.steps) : warp.slice;
#pragma unroll 1
    for (int has_fetched = 0; has_fetched < Config::stages; ++has_fetched) {
#pragma unroll 1
      for (const int stop = has_fetched ? int(arguments.steps) : fetch_step; step < stop; step += slices)
        engine.add(reinterpret_cast<const u32*>(shared_memory()) + 2 * Engine::step * step, stage, lane);
      if (has_fetched || k_tile + splits >= end) continue;
      if (has_one_stage) __syncthreads();
      fetch(arguments, block, k_tile + splits, next);
    }
    stage = next;
  }
  return engine;
}

// Leaves each slice's matrices in shared memory, and says whether the block has met a NaN.
CK_DEVICE bool stage_sums(const Arguments& arguments, const Engine& engine) {
  const Warp warp;
  const int lane = threadIdx.x % 32;
  bool has_nan = false;
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 row = warp.first_row + Engine::row(lane, half), vector = row / vector_width;
    const u32 first = opaque((warp.slice * bundles + warp.bundle) * matrix_sums + vector * vector_sums +
                             row % vector_width * columns + warp.first_column + lane % 4 * 2);
#pragma unroll
    for (int i = 0; i < row_tiles; ++i) {
      const int vectors = 16 / vector_width * i;
      if (vector + vectors >= row_vectors) continue;
#pragma unroll
      for (int j = 0; j < column_tiles; ++j) {
        const Vector<Sum, 2> pair{{{engine.accumulators[i][j][2 * half], engine.accumulators[i][j][2 * half + 1]}}};
        has_nan |= is_nan(pair[0]) | is_nan(pair[1]);
        store(shared_memory() + sizeof(Sum) * first + sizeof(Sum) * (vectors * vector_sums + 8 * j), pair);
      }
    }
  }
  if (has_nan) lasting(arguments).has_nan = 1;
  __syncthreads();
  return lasting(arguments).has_nan;
}

// Adds the slices' matrices, and writes the parts that lie within a group.
CK_DEVICE void finish(const Arguments& arguments, int column_tap) {
  const Block block = Block::of(arguments);
  constexpr int channels = XShape::channels / merged, filters = DyShape::channels / merged, width = Result::width;
  constexpr int rows = channels * taps, tap_columns = DyTile::bundle_vectors * vector_width;
  constexpr bool is_aligned = sizeof(Sum) == 4 && (merged == 1 || filters % width == 0);
  using Partial = Choose<is_aligned, Vector<Sum, width>, Array<Sum, width>>;
  // A tile is one row of a group's result.
  const auto taps_of = [&](u32 tile) { return lasting(arguments).taps_of[tile % taps]; };
  const Index first_batch = block.split * Index(arguments.groups) + block.group, first_row = block.channel * taps;
  const auto origin = [&](u32 tile) {
    const bool is_wanted = column_tap == every_tap || column_tap == taps_of(tile).column;
    const Index row = is_wanted ? first_row + Index(tile % rows) : Index(arguments.result.rows);
    return Array<Index, 2>{{first_batch + Index(tile / rows), row}};
  };
  const auto totals = [&](u32 tile, u32, u32 column) {
    const u32 group = tile / rows, channel = group % merged * channels + tile % rows / taps;  // within the bundle
    const auto tap = taps_of(tile);
    const u32 vector = tap.row * XTile::bundle_vectors + channel / vector_width;
    const u32 first = group / merged * matrix_sums + vector * vector_sums + channel % vector_width * columns +
                      tap.column * tap_columns + group % merged * filters + column;
    return add_partials<Result::Sums, slices, sizeof(Sum) * bundles * matrix_sums, Partial>(shared_memory() +
                                                                                            sizeof(Sum) * first);
  };
  const int groups = min(Index(arguments.groups) - block.group, Index(bundles * merged));
  using Store =
      PartialsStore<Result, Index, threads, bundles * merged * rows, 1, (filters + width - 1) / width * width>;
  Store::write(arguments.result, groups * rows, block.filter, origin, totals);
}

CK_KERNEL(threads, Config::blocks_per_sm) narrow_gradient(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int column_tap = every_tap; column_tap < Config::column_taps; ++column_tap) {
    const bool has_nan = stage_sums(arguments, main_loop(arguments, column_tap));
    if (!has_nan || column_tap != every_tap) finish(arguments, column_tap);
    if (!has_nan) return;
    __syncthreads();
  }
}
