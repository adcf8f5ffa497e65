// The weight gradient of depthwise convolutions and of groups of a few channels.
//
// Tile. K runs over the pixels. A block takes some of dy's channels, and every `splits`-th tile of dy's pixels. That
// tile and the halo tile of x under it pass through a ring of `stages` in shared memory, in either layout. Under a
// dilation a tile's pixels may lie apart, so that they share the same x.
//
// Roles. An item is one channel of dy, one of its group's channels of x, and a set of taps, which is the whole filter
// where that fits. A worker holds the accumulators of Engine::width items, and adds its WorkerTile of each tile's
// pixels. The config includes the engine, which says whether a worker is a thread or a warp, and which taps a thread
// holds. At the end, the partial sums of an item's workers are added in shared memory, in order.
//
// Barriers. One for each tile, or two with a single stage; then those around the partial sums.
//
// Beyond the end of a worker tile or of dy, x meets zeros, which would turn an infinity into NaN. So a block that finds
// a NaN among its accumulators runs its main loop again, with the engine's `add_clipped`, which leaves those terms out.
#include "generated/config.cuh"
#include "tile/ring.cuh"
#include "operand/halo.cuh"
#include "tile/partial_sums.cuh"

using Index = Config::Index;
using Sum = Epilogue::Accumulator;
using XTile = HaloTile<XShape, Index>;
using DyTile = HaloTile<DyShape, Index>;
using Engine = TapEngine<Config, XTile, DyTile, Sum>;
using Accumulators = Array<Sum, Engine::count>;
using Position = XTile::Place;
using WorkerTile = Config::WorkerTile;
using Taps = Config::Taps;  // of a set
using Sets = Config::Sets;  // in a block
using Workers = Config::Workers;
using Strides = Config::Strides;  // within x's tile, like the dilations
using Dilations = Config::Dilations;
constexpr int tile_channels = Config::tile_channels, channels = Config::channels, filters = Config::filters;
constexpr int stages = Config::stages, taps = Taps::at(0) * Taps::at(1) * Taps::at(2);
constexpr int items = tile_channels * channels * Sets::at(0) * Sets::at(1) * Sets::at(2);
constexpr int pixel_threads = items / Engine::width * Engine::lanes;  // that have the same pixels

struct Arguments {
  XTile x;
  DyTile dy;
  i64 k_tiles, splits, groups, filter_taps[3];
  Axes<Index, Config::block_rank, 5> block_axes;  // the first tap on each axis, the first channel of dy, and the split
  Axes<Index, Config::tile_rank, 5> tile_axes;    // the first pixel on each axis, and the image in x and in dy
  Result result;
};

struct Item {
  int dy_channel, channel;  // within the channel tile, and within the group
  Array<int, 3> first_tap;

  CK_DEVICE explicit Item(u32 item) : dy_channel(item % tile_channels), channel(item / tile_channels % channels) {
    first_tap = unravel<Sets>(item / (tile_channels * channels));
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) first_tap[axis] *= Taps::at(axis);
  }
};

CK_DEVICE int first_item() { return threadIdx.x % pixel_threads / Engine::lanes * Engine::width; }

struct Fetch {
  XTile::Fetch x;
  DyTile::Fetch dy;

  CK_DEVICE void start(const Arguments& arguments, const Array<Index, 5>& block, const Array<Index, 5>& at,
                       char* stage) {
    XTile::Corner corner;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      corner[axis] = at[axis] * Config::PixelSteps::at(axis) + block[axis] * Config::TapSteps::at(axis);
    corner[3] = block[3] / filters * channels;
    x = arguments.x.fetch(stage, at[3], corner);
    dy = arguments.dy.fetch(stage + XTile::bytes, at[4], {{at[0], at[1], at[2], block[3]}});
  }

  CK_DEVICE void land(const Arguments& arguments, char* stage) const {
    arguments.x.land(stage, x);
    arguments.dy.land(stage + XTile::bytes, dy);
  }
};

template <bool Clipped>
CK_DEVICE Accumulators main_loop(const Arguments& arguments, const Array<Index, 5>& block) {
  const Item item(first_item());
  const auto worker = unravel<Workers>(threadIdx.x / pixel_threads);
  const int pixel[3] = {worker[0], worker[1] * WorkerTile::at(1), worker[2] * WorkerTile::at(2)};
  const auto under = [&](int axis) {
    return pixel[axis] * Strides::at(axis) + item.first_tap[axis] * Dilations::at(axis);
  };
  const Position x_at{{under(0), under(1), under(2), item.dy_channel / filters * channels + item.channel}};
  const Position dy_at{{pixel[0], pixel[1], pixel[2], item.dy_channel}};
  Ring<stages, Refill::on_acquire, Index> ring{Index(arguments.k_tiles), Index(arguments.splits),
                                               XTile::bytes + DyTile::bytes};
  Accumulators totals{};
  const auto remaining = [&](const Array<Index, 5>& at, int axis) {
    return DyTile::count(axis, Index(arguments.dy.axes[axis].length) - at[axis]) - pixel[axis];
  };
  u32 has_pixels = 0;  // a bit for each tile in the ring, the newest lowest
#pragma unroll 1
  for (Index tile = block[4] - ring.lead(); tile < ring.end; tile += ring.step) {
    has_pixels <<= 1;
    Fetch started{};
    char* const filled = shared_memory() + ring.oldest;
    const auto fetch = [&](Index ahead, u32) {
      const auto at = arguments.tile_axes.offsets(ahead);
      started.start(arguments, block, at, filled);
      has_pixels |= min(remaining(at, 0), min(remaining(at, 1), remaining(at, 2))) > 0;
      if constexpr (stages == 1) started.land(arguments, filled);
    };
    const u32 stage = ring.acquire(tile, fetch);
    if (has_pixels >> (stages - 1) & 1) {
      const char *x = shared_memory() + stage, *dy = x + XTile::bytes;
      if constexpr (Clipped) {
        const auto at = arguments.tile_axes.offsets(tile);
        const int rows = min(remaining(at, 1), Index(WorkerTile::at(1))),
                  columns = min(remaining(at, 2), Index(WorkerTile::at(2)));
        Engine::add_clipped(x, x_at, dy, dy_at, rows, columns, totals);
      } else if constexpr (Config::two_levels) {
        Accumulators accumulators{};
        Engine::add_tile(x, x_at, dy, dy_at, accumulators);
#pragma unroll
        for (int i = 0; i < Engine::count; ++i) accumulate(totals[i], accumulators[i]);
      } else {
        Engine::add_tile(x, x_at, dy, dy_at, totals);
      }
    }
    if (stages > 1 && tile + ring.lead() < ring.end) started.land(arguments, filled);
    ring.release(tile, fetch);
  }
  return totals;
}

CK_DEVICE bool block_has_nan(const Accumulators& accumulators) {
  bool found = false;
#pragma unroll
  for (int i = 0; i < Engine::count; ++i) found |= Engine::is_kept(i) & is_nan(accumulators[i]);
  int& any = *reinterpret_cast<int*>(shared_memory() + Config::flag_offset);
  if (found) any = 1;
  __syncthreads();
  return any;
}

CK_DEVICE void finish(const Arguments& arguments, const Array<Index, 5>& block, const Accumulators& accumulators) {
  constexpr int pitch = taps | 1, partials = Config::threads / pixel_threads * Engine::partials;
  Sum* staged = reinterpret_cast<Sum*>(shared_memory());
  Sum* mine =
      staged + ((threadIdx.x / pixel_threads * Engine::partials + Engine::partial()) * items + first_item()) * pitch;
#pragma unroll
  for (int i = 0; i < Engine::count; ++i) {
    const auto tap = Engine::tap(i);
    if (Engine::is_kept(i))
      mine[Engine::channel(i) * pitch + (tap[0] * Taps::at(1) + tap[1]) * Taps::at(2) + tap[2]] = accumulators[i];
  }
  __syncthreads();
  // A block's taps need not be adjacent rows of the result, so each is a tile of its own.
  constexpr int columns = filters < tile_channels ? filters : tile_channels, groups = tile_channels / columns;
  constexpr int group_taps = items / tile_channels * taps;
  const Index first_group = block[3] / filters;
  const auto item_of = [](u32 tile) { return tile % group_taps / taps * tile_channels + tile / group_taps * columns; };
  const auto origin = [&](u32 tile) {
    const Item item(item_of(tile));
    const auto tap = unravel<Taps>(tile % taps);
    bool exists = true;
    Index row = item.channel;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const Index position = block[axis] + item.first_tap[axis] + tap[axis];
      exists &= position < Index(arguments.filter_taps[axis]);
      row = row * Index(arguments.filter_taps[axis]) + position;
    }
    const Index batch = block[4] * Index(arguments.groups) + first_group + tile / group_taps;
    return Array<Index, 2>{{batch, exists ? row : Index(arguments.result.rows)}};
  };
  const auto totals = [&](u32 tile, u32, u32 column) {
    const Sum* first = staged + (item_of(tile) + column) * pitch + tile % taps;
    return add_partials<Result::Sums, partials, items * pitch * sizeof(Sum)>(reinterpret_cast<const char*>(first));
  };
  const int tiles = min(Index(arguments.groups) - first_group, Index(groups)) * group_taps;
  using Store = PartialsStore<Result, Index, Config::threads, groups * group_taps, 1, columns>;
  Store::write(arguments.result, tiles, block[3] % filters, origin, totals);
}

CK_KERNEL(Config::threads, Config::blocks_per_sm) depthwise_gradient(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  const auto block = arguments.block_axes.offsets(Index(blockIdx.x));
  if (!threadIdx.x) store(shared_memory() + Config::flag_offset, 0);
  Accumulators accumulators = main_loop<false>(arguments, block);
  if (block_has_nan(accumulators)) {
    accumulators = main_loop<true>(arguments, block);
    __syncthreads();
  }
  finish(arguments, block, accumulators);
}
