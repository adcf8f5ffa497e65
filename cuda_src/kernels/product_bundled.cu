// Convolutions of narrow groups, and of few channels, on mma.sync: x is read once, and the filters stay on chip.
//
// Tile. A bundle is one group, or several neighbours under one block-diagonal filter. A block keeps the filters of its
// channel tile (a few bundles, or some of one wide bundle's filters) in shared memory, and takes tile after tile of
// output pixels, whose input is a halo tile (operand/vector_tile.cuh). A K step multiplies two vectors of each pixel,
// which may belong to different taps; a table says how far each lies from the start of the pixel's window.
//
// Roles. Every thread loads. A warp takes 16 × row_tiles pixels of the tile and all of the block's filters. If its
// row tiles are `stacked`, one below the other, a K step covers all rows of the filter, and each row of 16 input pixels
// is read once for them all. Shared memory's bandwidth is what limits this kernel.
//
// Barriers. One for each tile shows the stage that has landed. With two stages it also frees the other one; with a
// single stage a second barrier does that, and blocks that share an SM hide each other's loads.
#include "generated/config.cuh"
#include "tile/ring.cuh"
#include "operand/vector_tile.cuh"
#include "tile/pixel_store.cuh"
#include "tile/structural_zeros.cuh"
#include "tile/warp_product.cuh"

using Index = Config::Index;
using Element = XShape::Element;
using XTile = VectorTile<XShape, Index>;
using Store = PixelStore<Result, Index, Config, XTile::rank>;
constexpr int rank = XTile::rank, threads = XShape::threads, bundles = XShape::bundles, stages = Config::stages;
constexpr int row_tiles = Config::row_tiles, column_tiles = Config::column_tiles, block_tiles = bundles * column_tiles;
constexpr int channels = Config::channels, filters = Config::filters, merged = Config::merged;
constexpr int tap_rows = Config::tap_rows, row_stride = Config::row_stride;  // 1 unless stacked
constexpr int vector_pixels = 16 / XShape::vector_bytes;
constexpr int x_rows = (row_tiles - 1) * row_stride + tap_rows;

// Shared memory: the warps' store buffers, the filters by step, tap row, column tile and lane, the table, the stages.
constexpr int filters_start = threads / 32 * Store::bytes, step_bytes = tap_rows * block_tiles * 32 * 8;

struct Arguments {
  const char* w;
  i64 group_step, filter_step, channel_step;
  i64 tiles, tile_step, groups, taps, k_steps, table_start, stages_start, stage_bytes;
  Divisor channel_tiles, filter_tiles;  // a wide bundle's filters go to several channel tiles
  Axes<Index, rank, rank> tile_axes;    // a tile's first output
  Extents<rank> tap_extents;            // `taps` in all: a pair of pixels is one, and so are all stacked rows
  struct {
    i64 stride, taps, tap_step, w_step;
  } windows[rank];
  XTile x;
  Store store;
  Result result;
};

// The vector of the block's filters with this number: by step, tap row, column tile, filter and half of the step.
// A weight of zero becomes -0, which tells it from a structural zero.
CK_DEVICE Vector<u32, 4> filter_vector(const Arguments& arguments, Index first_bundle, int first_filter, u32 at) {
  const u32 tile = at / 16 % block_tiles, vector = at / (step_bytes / 16) * 2 + at % 2;
  const u32 filter = first_filter + tile % column_tiles * 8 + at / 2 % 8;
  const Index group = (first_bundle + tile / column_tiles) * merged + filter / filters;
  auto position = arguments.tap_extents.position(vector / XTile::bundle_vectors);
  position[rank - 2] += at / (16 * block_tiles) % tap_rows;
  position[rank - 1] *= vector_pixels;
  const bool exists = position[0] == 0 && filter < merged * filters && group < Index(arguments.groups);
  const u32 first_channel = vector % XTile::bundle_vectors * XTile::width - filter / filters * channels;
  using Offset = Word<sizeof(Index)>;  // that of a weight which does not exist may wrap
  Offset offset = group * Offset(arguments.group_step) + filter % filters * Offset(arguments.filter_step);
#pragma unroll
  for (int axis = 1; axis < rank; ++axis) offset += position[axis] * Offset(arguments.windows[axis].w_step);
  const char* const first = arguments.w + Index(offset) + i32(first_channel) * arguments.channel_step;
  using Bits = Word<sizeof(Element)>;
  constexpr int run = Config::w_width, whole = channels % XTile::width ? run : XTile::width;  // exist together
  const auto& last = arguments.windows[rank - 1];
  Vector<Vector<Bits, run>, vector_pixels * XTile::width / run> found{};
#pragma unroll
  for (int i = 0; i < vector_pixels * XTile::width; i += run) {
    const u32 column = i / XTile::width, channel = i % XTile::width;
    const char* const source = first + column * last.w_step + channel * arguments.channel_step;
    const bool wanted = exists && first_channel + channel / whole * whole < channels &&
                        (!column || position[rank - 1] + 1 < int(last.taps));
    found[i / run] = load_if<Vector<Bits, run>>(wanted, source);
    for (Bits& weight : found[i / run].values)
      if (Config::has_structural_zeros && wanted && !weight) weight = Bits(WordOf<Element>::signs);
  }
  return bit_cast<Vector<u32, 4>>(found);
}

CK_DEVICE void prepare(const Arguments& arguments, Index first_bundle, int first_filter) {
  char* const shared = shared_memory();
  constexpr int batch = 3;  // vectors in flight
  const int vectors = int(arguments.k_steps) * (step_bytes / 16);
#pragma unroll 1
  for (int first = threadIdx.x; first < vectors; first += batch * threads) {
    Vector<u32, 4> found[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i)
      found[i] = filter_vector(arguments, first_bundle, first_filter, first + i * threads);
#pragma unroll
    for (int i = 0; i < 4 * batch; ++i)  // a lane finds its words of both halves together
      if (const int at = first + i / 4 * threads; at < vectors)
        store(shared + filters_start + at / 2 * 32 + i % 4 * 8 + at % 2 * 4, found[i / 4][i % 4]);
  }
  // The table runs one step past the last, which the main loop reads ahead.
#pragma unroll 1
  for (int vector = threadIdx.x; vector < 2 * int(arguments.k_steps) + 2; vector += threads) {
    auto position = arguments.tap_extents.position(min(vector / XTile::bundle_vectors, int(arguments.taps) - 1));
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) position[axis] *= int(arguments.windows[axis].tap_step);
    store(shared + arguments.table_start + 4 * vector,
          u32(arguments.x.offset(position) + vector % XTile::bundle_vectors * 16));
  }
}

// In bfloat16 an instruction's operand is two slices in a run of registers, so a slice needs a copy for each operand
// that it is part of. The compiler would make those anew for every product, if it could tell that they are equal.
struct Copies : Scheme {
  static constexpr int slices = 6;
  using XSlices = Sequence<0, 1, 2, 3, 2, 3>;  // the last two instructions have the same x
  using WSlices = Sequence<0, 1, 2, 3, 4, 5>;
};

template <class Order, int Count>
CK_DEVICE Fragment<Copies, Count> copied(const Fragment<Scheme, Count>& from, u32 zero) {
  static_assert(Order::size == Copies::slices && Scheme::XSlices::at(2) == Scheme::XSlices::at(4) &&
                Scheme::XSlices::at(3) == Scheme::XSlices::at(5));
  Fragment<Copies, Count> found;
  int made[Scheme::slices] = {};
#pragma unroll
  for (int n = 0; n < Copies::slices; ++n) {
    const int earlier = made[Order::at(n)]++;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const u32 word = from.slices[Order::at(n)][i];
      found.slices[n][i] = earlier == 0 ? word : earlier == 1 ? word ^ zero : word | zero;
    }
  }
  return found;
}

// `starts` are the shared addresses of this lane's pixel in each row of x.
template <class Pass>
CK_DEVICE void multiply(const Arguments& arguments, float (&accumulators)[row_tiles][block_tiles][4],
                        const u32 (&starts)[x_rows], u32 stage, int lane) {
  using Slices = Choose<Pass::counts, Unsliced, Scheme>;
  constexpr int unrolled = Pass::is_plain ? Config::unrolled : 1;
  const char* table = shared_memory() + u32(arguments.table_start) + lane / 16 * 4;
  const char* weights = shared_memory() + filters_start + lane * 8;
  const u32 zero = arguments.taps >> 32;  // which the compiler cannot know
  u32 next = load<u32>(table);
#pragma unroll unrolled
  for (int step = 0; step < int(arguments.k_steps); ++step, weights += step_bytes) {
    const u32 distance = stage + next;
    next = load<u32>(table += 8);
#pragma unroll
    for (int bundle = 0; bundle < bundles; ++bundle) {
      Fragment<Slices, 4> x[x_rows];
#pragma unroll
      for (int tap = 0; tap < tap_rows; ++tap) {
        // The exit is never taken. It keeps the compiler from starting every load at once, which spills.
        if (!Pass::is_plain && int(arguments.taps) == -(bundle * tap_rows + tap)) return;
        const int first = bundle * column_tiles;
        Fragment<Slices, 2> w[column_tiles];
#pragma unroll
        for (int j = 0; j < column_tiles; ++j) {
          const auto words = load<Vector<u32, 2>>(weights + (tap * block_tiles + first + j) * 256);
          w[j] = Fragment<Slices, 2>::of({Pass::w(words[0], words[0]), Pass::w(words[1], words[1])});
        }
#pragma unroll
        for (int i = 0; i < row_tiles; ++i) {
          const int x_row = i * row_stride + tap;
          if (tap < row_stride || i == row_tiles - 1) {
            u32 words[4];
            load_matrices<false>(words, starts[x_row] + distance + bundle * XTile::bundle_vectors * 16);
            x[x_row] =
                Fragment<Slices, 4>::of({Pass::x(words[0]), Pass::x(words[1]), Pass::x(words[2]), Pass::x(words[3])});
          }
#pragma unroll
          for (int j = 0; j < column_tiles; ++j)
            if constexpr (Slices::is_sliced && Scheme::slices == 3)
              multiply_slices<Copies, 1>(accumulators[i][first + j], {copied<Scheme::XSlices>(x[x_row], zero)},
                                         {copied<Scheme::WSlices>(w[j], zero)});
            else if constexpr (Slices::is_sliced)
              multiply_slices<Slices, 1>(accumulators[i][first + j], {x[x_row]}, {w[j]});
            else
              Pass::multiply(accumulators[i][first + j], x[x_row].words, w[j].words);
        }
      }
    }
  }
}

CK_DEVICE bool has_nan(const float (&accumulators)[row_tiles][block_tiles][4]) {
  bool found = false;
#pragma unroll
  for (int i = 0; i < 4 * row_tiles * block_tiles; ++i)
    found |= is_nan(accumulators[i / 4 / block_tiles][i / 4 % block_tiles][i % 4]);
  return found;
}

CK_KERNEL(threads, Config::blocks_per_sm) product_bundled(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  const int first_tile = arguments.channel_tiles.quotient(int(blockIdx.x));
  const int channel_tile = blockIdx.x - first_tile * int(arguments.channel_tiles.value),
            set = arguments.filter_tiles.quotient(channel_tile);
  const Index first_bundle = Index(set) * bundles;
  const int first_filter = (channel_tile - set * int(arguments.filter_tiles.value)) * 8 * column_tiles;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  char* const first_stage = shared_memory() + u32(arguments.stages_start);

  constexpr Refill refill = XTile::is_asynchronous ? Refill::on_release : Refill::on_acquire;
  Ring<stages, refill, Index> ring{Index(arguments.tiles), Index(arguments.tile_step), u32(arguments.stage_bytes)};
  const auto fetch = [&](Index tile, u32 stage) {
    auto start = arguments.tile_axes.offsets(tile);
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) start[axis] *= Index(arguments.windows[axis].stride);
    arguments.x.fetch(first_stage + stage, first_bundle * (merged * channels), start);
  };
  ring.start(first_tile, fetch);
  prepare(arguments, first_bundle, first_filter);

  const bool busy = arguments.store.pixel(0, 0).exists;
  u32 starts[x_rows];
#pragma unroll
  for (int x_row = 0; x_row < x_rows; ++x_row) {
    auto [position, exists] = arguments.store.pixel(Config::stacked ? 0 : x_row, lane % 16);
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) position[axis] *= exists ? int(arguments.windows[axis].stride) : 0;
    position[rank - 2] += Config::stacked ? x_row : 0;
    starts[x_row] = shared_address(first_stage) + arguments.x.offset(position);
  }

#pragma unroll 1
  for (Index tile = first_tile; tile < Index(arguments.tiles); tile += Index(arguments.tile_step)) {
    const u32 stage = ring.acquire(tile, fetch);
    float accumulators[row_tiles][block_tiles][4] = {};
    const auto add_products = [&](auto pass) {
      multiply<decltype(pass)>(arguments, accumulators, starts, stage, lane);
    };
    if (busy) add_products(PlainPass<Element>());
    if constexpr (Config::has_structural_zeros)
      if (any_in_warp(has_nan(accumulators))) sum_without_structural_zeros<Element>(accumulators, add_products);
    ring.release(tile, fetch);
    arguments.store.write(arguments.result, shared_memory() + warp * Store::bytes, accumulators,
                          {arguments.tile_axes.offsets(tile), first_bundle, first_filter});
  }
}
