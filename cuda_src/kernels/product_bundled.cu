// Convolutions of narrow groups, and of few channels, on mma.sync: x is read once, and the filters stay on chip.
//
// Tile. A bundle is one group, or several neighbours under one block-diagonal filter. A block keeps the filters of a
// slab of bundles, or some of one wide bundle's, in shared memory, and takes box after box of output pixels. A box's
// input lies in a tile of cells (operand/cells.cuh). A step multiplies two cells of each pixel, which may belong to
// different taps; a table says how far each lies from the start of the pixel's window.
//
// Roles. Every thread loads. A warp takes 16 × row_tiles pixels of the box and all of the slab's filters. If its
// row tiles are `stacked`, one below the other, a step covers all rows of the filter, and each line of 16 input pixels
// is read once for them all. Shared memory's bandwidth is what limits this kernel.
//
// Barriers. One a box shows the tile that has landed. With two stages it also frees the other one; with a single stage
// a second barrier does that, and blocks that share a processor hide each other's loads.
#include "generated/config.cuh"
#include "operand/cells.cuh"
#include "tile/pixel_store.cuh"
#include "tile/repair.cuh"
#include "tile/warp_product.cuh"

using Index = Config::Index;
using Element = TileShape::Element;
using Tile = CellTile<TileShape, Index>;
using Given = Gather<Index, Config::Boundaries, Config::batch_rank, Config::row_rank, Config::term_rank>;
using Store = PixelStore<Result, Index, Config, Tile::rank>;
constexpr int rank = Tile::rank, threads = TileShape::threads, bundles = TileShape::bundles, stages = Config::stages;
constexpr int row_tiles = Config::row_tiles, column_tiles = Config::column_tiles, slab_tiles = bundles * column_tiles;
constexpr int channels = Config::channels, filters = Config::filters, merged = Config::merged;
constexpr int tap_rows = Config::tap_rows, row_stride = Config::row_stride;  // 1 unless stacked
constexpr int cell_pixels = 16 / TileShape::cell_bytes;
constexpr int lines = (row_tiles - 1) * row_stride + tap_rows;

// Shared memory: the warps' store buffers, the filters by step, tap row, column tile and lane, the table, the stages.
constexpr int filters_at = threads / 32 * Store::bytes, step_bytes = tap_rows * slab_tiles * 32 * 8;

struct Arguments {
  const char* w;
  i64 group_step, filter_step, channel_step;
  i64 boxes, box_step, groups, depth, taps, steps, table_at, tiles_at, tile_bytes;
  Divisor slabs, shares;                         // a wide bundle's filters go to that many slabs
  Axes<Index, Config::box_rank, rank> box_axes;  // a box's first output
  Box<rank> tap_box;  // has `taps` places: one for a pair of pixels, and one for all stacked rows
  struct {
    i64 stride, taps, tap_step, w_step;
  } windows[rank];
  Tile tile;
  Store store;
  Repair<float, Index, Given, false, Element> repair;
  Result result;
};

// The cell of the slab's filters with this number: by step, tap row, column tile, filter and half of the step.
CK_DEVICE Vector<u32, 4> filter_cell(const Arguments& arguments, Index first_bundle, int first_filter, u32 at) {
  const u32 tile = at / 16 % slab_tiles, cell = at / (step_bytes / 16) * 2 + at % 2;
  const u32 filter = first_filter + tile % column_tiles * 8 + at / 2 % 8;
  const Index group = (first_bundle + tile / column_tiles) * merged + filter / filters;
  auto place = arguments.tap_box.place(cell / Tile::bundle_cells);
  place[rank - 2] += at / (16 * slab_tiles) % tap_rows;
  place[rank - 1] *= cell_pixels;
  const bool exists = place[0] == 0 && filter < merged * filters && group < Index(arguments.groups);
  const u32 first_channel = cell % Tile::bundle_cells * Tile::cell - filter / filters * channels;
  i64 offset = group * arguments.group_step + filter % filters * arguments.filter_step;
#pragma unroll
  for (int axis = 1; axis < rank; ++axis) offset += place[axis] * arguments.windows[axis].w_step;
  Vector<Element, cell_pixels * Tile::cell> found{};
#pragma unroll
  for (int i = 0; i < cell_pixels * Tile::cell; ++i) {
    const u32 column = i / Tile::cell, channel = first_channel + i % Tile::cell;
    const auto& last = arguments.windows[rank - 1];
    if (exists && channel < channels && (!column || place[rank - 1] + 1 < int(last.taps)))
      found[i] = load<Element>(arguments.w + (offset + column * last.w_step + channel * arguments.channel_step));
  }
  return bit_cast<Vector<u32, 4>>(found);
}

CK_DEVICE void prepare(const Arguments& arguments, Index first_bundle, int first_filter) {
  char* const shared = shared_memory();
  constexpr int batch = 3;  // cells in flight
  const int cells = int(arguments.steps) * (step_bytes / 16);
#pragma unroll 1
  for (int first = threadIdx.x; first < cells; first += batch * threads) {
    Vector<u32, 4> found[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) found[i] = filter_cell(arguments, first_bundle, first_filter, first + i * threads);
#pragma unroll
    for (int i = 0; i < 4 * batch; ++i)  // a lane finds its words of both halves together
      if (const int at = first + i / 4 * threads; at < cells)
        store(shared + filters_at + at / 2 * 32 + i % 4 * 8 + at % 2 * 4, found[i / 4][i % 4]);
  }
  // The table runs one step past the last, which the main loop reads ahead.
#pragma unroll 1
  for (int cell = threadIdx.x; cell < 2 * int(arguments.steps) + 2; cell += threads) {
    auto place = arguments.tap_box.place(min(cell / Tile::bundle_cells, int(arguments.taps) - 1));
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) place[axis] *= int(arguments.windows[axis].tap_step);
    store(shared + arguments.table_at + 4 * cell, u32(arguments.tile.offset(place) + cell % Tile::bundle_cells * 16));
  }
}

// `starts` are the shared addresses of this lane's pixel in each line.
CK_DEVICE void multiply(const Arguments& arguments, float (&sums)[row_tiles][slab_tiles][4], const u32 (&starts)[lines],
                        u32 stage, int lane) {
  const char* table = shared_memory() + u32(arguments.table_at) + lane / 16 * 4;
  const char* weights = shared_memory() + filters_at + lane * 8;
  u32 next = load<u32>(table);
#pragma unroll Config::unrolled
  for (int step = 0; step < int(arguments.steps); ++step, weights += step_bytes) {
    const u32 distance = stage + next;
    next = load<u32>(table += 8);
#pragma unroll
    for (int bundle = 0; bundle < bundles; ++bundle) {
      Fragment<Element, 4> x[lines];
#pragma unroll
      for (int tap = 0; tap < tap_rows; ++tap) {
        const int first = bundle * column_tiles;
        Fragment<Element, 2> w[column_tiles];
#pragma unroll
        for (int j = 0; j < column_tiles; ++j)
          w[j] = fragment_of<Element>(load<Vector<u32, 2>>(weights + (tap * slab_tiles + first + j) * 256).values);
#pragma unroll
        for (int i = 0; i < row_tiles; ++i) {
          const int line = i * row_stride + tap;
          if (tap < row_stride || i == row_tiles - 1) {
            u32 words[4];
            load_matrices<false>(words, starts[line] + distance + bundle * Tile::bundle_cells * 16);
            x[line] = fragment_of<Element>(words);
          }
#pragma unroll
          for (int j = 0; j < column_tiles; ++j) multiply_add(sums[i][first + j], x[line], w[j]);
        }
      }
    }
  }
}

CK_KERNEL(threads, Config::resident) product_bundled(CK_ARGUMENTS Arguments arguments) {
  const int first_box = arguments.slabs.quotient(int(blockIdx.x));
  const int slab = blockIdx.x - first_box * int(arguments.slabs.value), set = arguments.shares.quotient(slab);
  const Index first_bundle = Index(set) * bundles;
  const int first_filter = (slab - set * int(arguments.shares.value)) * 8 * column_tiles;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  char* const tiles = shared_memory() + u32(arguments.tiles_at);

  const auto fetch = [&](Index box, u32 stage) {
    if (box >= Index(arguments.boxes)) return;
    auto start = arguments.box_axes.offsets(box);
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) start[axis] *= Index(arguments.windows[axis].stride);
    arguments.tile.fetch(tiles + stage, first_bundle * (merged * channels), start);
    commit_copies();
  };
  if constexpr (Tile::is_asynchronous) fetch(first_box, 0);
  prepare(arguments, first_bundle, first_filter);

  const bool busy = arguments.store.pixel(0, 0).exists;
  u32 starts[lines];
#pragma unroll
  for (int line = 0; line < lines; ++line) {
    auto [place, exists] = arguments.store.pixel(Config::stacked ? 0 : line, lane % 16);
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) place[axis] *= exists ? int(arguments.windows[axis].stride) : 0;
    place[rank - 2] += Config::stacked ? line : 0;
    starts[line] = shared_address(tiles) + arguments.tile.offset(place);
  }

  // The zeros of a block-diagonal filter, of a last odd cell and of a split float32 all turn an infinity into NaN.
  const auto mend = [&](float sum, Index row, Index column) {
    Array<float, 1> sums{{sum}};
    const auto place = [&](int) { return Array<Index, 2>{{row, column % filters}}; };
    const auto terms = [&] { return Array<Index, 2>{{0, Index(arguments.depth)}}; };
    arguments.repair.apply(sums, column / filters, place, terms);
    return sums[0];
  };

  u32 stage = 0;
#pragma unroll 1
  for (Index box = first_box; box < Index(arguments.boxes); box += Index(arguments.box_step)) {
    const u32 other = stages == 1 ? 0 : u32(arguments.tile_bytes) - stage;
    if constexpr (!Tile::is_asynchronous) fetch(box, stage);
    wait_for_copies<0>();
    __syncthreads();
    if constexpr (Tile::is_asynchronous && stages == 2) fetch(box + Index(arguments.box_step), other);
    float sums[row_tiles][slab_tiles][4] = {};
    if (busy) multiply(arguments, sums, starts, stage, lane);
    if constexpr (stages == 1) __syncthreads();
    if constexpr (Tile::is_asynchronous && stages == 1) fetch(box + Index(arguments.box_step), other);
    arguments.store.write(arguments.result, shared_memory() + warp * Store::bytes, sums,
                          {arguments.box_axes.offsets(box), first_bundle, first_filter}, mend);
    stage = other;
  }
}
