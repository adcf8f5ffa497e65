// Convolutions of narrow groups, and of few channels, on mma.sync: x is read once, and the filters stay on chip.
//
// Tile. A bundle is one group, or several neighbours under one block-diagonal filter. A block keeps the filters of a
// slab of bundles, or some of one wide bundle's, in shared memory, and takes box after box of output pixels. A box's
// input lies in a tile of cells (operand/cells.cuh). A step multiplies two cells of each pixel, which may belong to
// different taps; a table says how far each lies from the start of the pixel's window.
//
// Roles. Every thread loads. A warp takes 16 × row_tiles pixels of the box and all of the slab's filters.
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

// Shared memory: the warps' store buffers, the filters by step, column tile and lane, the table, the stages.
constexpr int filters_at = threads / 32 * Store::bytes, step_bytes = slab_tiles * 32 * 8;

struct Arguments {
  i64 boxes, box_step, groups, depth, taps, steps, table_at, tiles_at, tile_bytes;  // a pair of taps is one
  Divisor slabs, shares;                         // a wide bundle's filters go to that many slabs
  Axes<Index, Config::box_rank, rank> box_axes;  // a box's first output
  Box<rank> tap_box;
  struct {
    i64 stride, dilation;
  } windows[rank];
  Tile tile;
  Store store;
  Repair<float, Index, Given, false, Element> repair;
  Result result;
};

// Word `at` of the slab's filters, as the lanes will hold them.
CK_DEVICE u32 filter_word(const Arguments& arguments, Index first_bundle, int first_filter, u32 at) {
  const Given& given = arguments.repair.operands;
  constexpr int in_word = 4 / sizeof(Element);
  const u32 lane = at / 2 % 32, tile = at / 64 % slab_tiles, cell = at / (64 * slab_tiles) * 2 + at % 2;
  const u32 filter = first_filter + tile % column_tiles * 8 + lane / 4, in_cell = lane % 4 * in_word;
  const Index group = (first_bundle + tile / column_tiles) * merged + filter / filters;
  u32 tap = cell / Tile::bundle_cells;
  bool exists = filter < merged * filters && tap < u32(arguments.taps) && group < Index(arguments.groups);
  if constexpr (Tile::cell * sizeof(Element) < 16) {
    constexpr int pairs = (Config::tap_columns + 1) / 2;
    const u32 column = tap % pairs * 2 + in_cell / Tile::cell;
    exists &= column < Config::tap_columns;
    tap = tap / pairs * Config::tap_columns + column;
  }
  Vector<Element, in_word> word{};
#pragma unroll
  for (int i = 0; i < in_word; ++i) {
    const u32 channel = cell % Tile::bundle_cells * Tile::cell + in_cell % Tile::cell + i - filter / filters * channels;
    if (exists && channel < channels)
      word[i] = given.read_w<Element>(given.batches.offsets(group)[1], filter % filters,
                                      given.terms.offsets(tap * channels + channel));
  }
  return bit_cast<u32>(word);
}

CK_DEVICE void prepare(const Arguments& arguments, Index first_bundle, int first_filter) {
  char* const shared = shared_memory();
  constexpr int batch = 8;  // loads in flight
  const int words = int(arguments.steps) * (step_bytes / 4);
#pragma unroll 1
  for (int first = threadIdx.x; first < words; first += batch * threads) {
    u32 found[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) found[i] = filter_word(arguments, first_bundle, first_filter, first + i * threads);
#pragma unroll
    for (int i = 0; i < batch; ++i)
      if (first + i * threads < words) store(shared + filters_at + 4 * (first + i * threads), found[i]);
  }
  // The table runs one step past the last, which the main loop reads ahead.
#pragma unroll 1
  for (int cell = threadIdx.x; cell < 2 * int(arguments.steps) + 2; cell += threads) {
    auto place = arguments.tap_box.place(min(cell / Tile::bundle_cells, int(arguments.taps) - 1));
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) place[axis] *= int(arguments.windows[axis].dilation);
    store(shared + arguments.table_at + 4 * cell, u32(arguments.tile.offset(place) + cell % Tile::bundle_cells * 16));
  }
}

// `windows` are the shared addresses at which this lane's pixel of each row tile starts.
CK_DEVICE void multiply(const Arguments& arguments, float (&sums)[row_tiles][slab_tiles][4],
                        const u32 (&windows)[row_tiles], u32 stage, int lane) {
  const char* table = shared_memory() + u32(arguments.table_at) + lane / 16 * 4;
  const char* weights = shared_memory() + filters_at + lane * 8;
  u32 next = load<u32>(table);
#pragma unroll Config::unrolled
  for (int step = 0; step < int(arguments.steps); ++step, weights += step_bytes) {
    const u32 distance = stage + next;
    next = load<u32>(table += 8);
#pragma unroll
    for (int bundle = 0; bundle < bundles; ++bundle) {
      Fragment<Element, 2> w[column_tiles];
#pragma unroll
      for (int j = 0; j < column_tiles; ++j)
        w[j] = fragment_of<Element>(load<Vector<u32, 2>>(weights + (bundle * column_tiles + j) * 256).values);
#pragma unroll
      for (int i = 0; i < row_tiles; ++i) {
        u32 words[4];
        load_matrices<false>(words, windows[i] + distance + bundle * Tile::bundle_cells * 16);
        const auto x = fragment_of<Element>(words);
#pragma unroll
        for (int j = 0; j < column_tiles; ++j) multiply_add(sums[i][bundle * column_tiles + j], x, w[j]);
      }
    }
  }
}

CK_KERNEL(threads, Config::resident) product_bundled(CK_ARGUMENTS Arguments arguments) {
  const int first_box = arguments.slabs.quotient(int(blockIdx.x));
  const int slab = blockIdx.x - first_box * int(arguments.slabs.value), set = arguments.shares.quotient(slab);
  const Index first_bundle = Index(set) * bundles;
  const int first_filter = (slab - set * int(arguments.shares.value)) * 8 * column_tiles;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_pixel = warp * row_tiles * 16;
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

  u32 windows[row_tiles];
#pragma unroll
  for (int i = 0; i < row_tiles; ++i) {
    auto place = arguments.store.box.place(min(first_pixel + 16 * i + lane % 16, int(arguments.store.pixels) - 1));
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) place[axis] *= int(arguments.windows[axis].stride);
    windows[i] = shared_address(tiles) + arguments.tile.offset(place);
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
    if (first_pixel < int(arguments.store.pixels)) multiply(arguments, sums, windows, stage, lane);
    if constexpr (stages == 1) __syncthreads();
    if constexpr (Tile::is_asynchronous && stages == 1) fetch(box + Index(arguments.box_step), other);
    arguments.store.write(arguments.result, shared_memory() + warp * Store::bytes, sums,
                          {arguments.box_axes.offsets(box), first_pixel, first_bundle, first_filter}, mend);
    stage = other;
  }
}
