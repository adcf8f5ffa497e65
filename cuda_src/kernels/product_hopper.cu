// GEMM and channels-last convolution on Hopper's tensor cores: persistent, warp-specialised, fed by TMA.
//
// Tile. A block computes tile_rows × tile_columns of the result, and takes tile after tile (tile/order.cuh). A round
// brings tile_terms steps of the sum for both operands into one stage of a ring. In a cluster of two, the blocks take
// neighbouring rows and each loads half of w's tile for both.
//
// Convolutions. x's tile is part of the im2col matrix or, in a weight gradient, of its transpose (operand/im2col.cuh).
// With `slides`, a round takes all the taps of a filter's row from one tile of x, each a few lines further down. The
// lines then run on into each row's padding, which leaves gaps among the result's rows.
// A launch may hold several products, the residues of a strided backward-data call. A block takes a tile of each in
// turn, so that they find their common input in L2.
//
// Roles. One thread of warpgroup 0 is the producer, and runs ahead over tile boundaries. A convolution's rounds take
// many instructions to start, so there several warps each have a thread for stages of their own. Warpgroups 1 and 2 are
// the consumers. They either share each tile, half of its rows each, which allows the largest tiles; or, with
// ping_pong, take alternate tiles, so that one's epilogue hides behind the other's products.
//
// Barriers. The ring has a full and an empty barrier for each stage (tile/pipeline.cuh). Ping-pong consumers also take
// turns at the main loop: a barrier shows only a phase's parity, so neither may wait on the ring while a lap ahead.
//
// Types. 16-bit floats and 8-bit integers are summed by the tensor cores, float8 and float32 a round at a time
// (tile/wgmma_rounds.cuh). complex64 runs as a real product twice as wide and twice as deep: kernels/pack.cu lays each
// element of w out as a 2 × 2 block, so that a pair of accumulators is one complex sum.
#include "generated/config.cuh"
#include "operand/dense.cuh"
#include "operand/im2col.cuh"
#include "tile/fragment_store.cuh"
#include "tile/order.cuh"
#include "tile/pipeline.cuh"
#include "tile/repair.cuh"
#include "tile/wgmma_rounds.cuh"

using Sum = Epilogue::Accumulator;
constexpr int cluster = Config::cluster, tile_terms = Config::tile_terms, reals = is_complex<Sum> ? 2 : 1;
constexpr int consumer_rows = Config::tile_rows / (Config::ping_pong ? 1 : 2), slabs = consumer_rows / 64;
static_assert(consumer_rows % 64 == 0, "a wgmma has 64 rows");

using XTile = OperandTile<Config::X, Config::tile_rows, tile_terms, Config::x_box_lines>;
using WTile = OperandTile<Config::W, Config::tile_columns, tile_terms, Config::w_box_lines>;
using ImageLoader = Choose<XTile::transposed, GradientLoader<Config::rank, XTile>, Im2colLoader<Config::rank>>;
using XLoader = Choose<(Config::rank > 0), ImageLoader, DenseLoader<XTile, Config::x_batch_rank, 1, 1>>;
using WLoader = DenseLoader<WTile, Config::w_batch_rank, Config::w_tap_rank, cluster, Config::slides, Config::w_planes>;
using Ring = Pipeline<Config::stages, cluster>;
using Storer = Choose<Config::stores_pixels, PixelStorer<Config::out_rank>, DenseStorer<Config::out_rank>>;
using Store = FragmentStore<Result, Storer, Config::gaps, slabs, Config::tile_columns / reals, Config::chunk_columns,
                            StoreBy(Config::store_by), Config::store_width, Config::reads_ahead>;
using Given = Gather<Config::Index, Config::Boundaries, Config::batch_rank, Config::row_rank, Config::term_rank>;

// Shared memory: the stages, the eight consumer warps' store buffers, the barriers.
constexpr int x_bytes = XTile::bytes + (Config::slides - 1) * Config::slide_lines * XTile::line_bytes;
constexpr int w_bytes = Config::slides * Config::w_planes * WTile::bytes, round_bytes = x_bytes + w_bytes;
constexpr int x_room = (x_bytes + 1023) / 1024 * 1024, stage_bytes = x_room + (w_bytes + 1023) / 1024 * 1024;
constexpr int buffers_at = Config::stages * stage_bytes, ring_at = buffers_at + 8 * Store::warp_bytes;
constexpr int turns_at = ring_at + Ring::barrier_bytes;
static_assert(turns_at + Turns::barrier_bytes == Config::shared_bytes, "the planner lays it out otherwise");

struct Product {
  TensorMap x_map, w_map, out_map;
  TileOrder<Config::tile_rows, Config::tile_columns, cluster, Config::interleaved> order;
  i64 first_turn, turns;  // where its own tiles start among the launch's turns, and the number of those
  Divisor tap_rounds;
  i64 channels;
  XLoader x;
  WLoader w;
  Storer out;
  Lines<Config::gaps> lines;
  Choose<is_same<Config::X, float>, Repair<Sum, Config::Index, Given, Config::conjugate_w>, i64> repair;
  Result result;
};

struct Arguments {
  Product products[Config::products];
};

// Calls `visit` for each of this block's tiles.
template <class Visit>
CK_DEVICE void each_tile(const Arguments& arguments, Visit visit) {
  for (int turn = blockIdx.x / cluster; turn < int(arguments.products[0].turns); turn += gridDim.x / cluster)
#pragma unroll 1
    for (int i = 0; i < Config::products; ++i) {
      const Product& product = arguments.products[i];
      const int tile = Config::products > 1 ? turn - int(product.first_turn) : turn;
      if (Config::products == 1 || u32(tile) < u32(product.order.tiles))
        visit(product, product.order.work(tile, blockIdx.x % cluster));
    }
}

template <class Loader>
CK_DEVICE int absent_bytes(const Loader& loader, const typename Loader::Cursor& at) {
  if constexpr (Config::rank > 0 && XTile::transposed) return loader.absent_bytes(at);
  return 0;
}

CK_DEVICE void produce(const Arguments& arguments, u32 shared, int warp) {
  Ring ring{shared + ring_at};
  each_tile(arguments, [&](const Product& product, const Work& work) {
    const int rank = blockIdx.x % cluster, tap_rounds = product.tap_rounds.value;
    const int tap = product.tap_rounds.quotient(work.first_round);
    auto x = product.x.start(work.batch, work.row, tap, rank);
    auto w = product.w.start(work.batch, work.column, tap, rank);
    int in_tap = work.first_round - tap * tap_rounds;
#pragma unroll 1
    for (int round = 0; round < work.rounds; ++round, ring.advance()) {
      if (Config::producers == 1 || u32(ring.stage) % Config::producers == u32(warp)) {
        const u32 barrier = ring.acquire(round_bytes - absent_bytes(product.x, x)),
                  stage = shared + ring.stage * stage_bytes;
        product.x.load(x, product.x_map, in_tap * tile_terms, stage, barrier);
        product.w.load(w, product.w_map, in_tap * tile_terms, stage + x_room, barrier);
      }
      if (++in_tap == tap_rounds) {
        in_tap = 0;
        product.x.next_tap(x);
        product.w.next_tap(w);
      }
    }
  });
}

template <class Mender, class Sums>
CK_DEVICE void repair(const Product& product, const Mender& mender, Sums& sums, Work work, int row, int lane) {
  if constexpr (is_same<Config::X, float>) {
    using Pair = Array<Config::Index, 2>;
    const auto place = [&](int i) {
      const auto at = Store::place(lane, i);
      return Pair{{product.lines.row(row + at[0]), work.column / reals + at[1]}};
    };
    const auto term = [&](int round) {
      const int tap = product.tap_rounds.quotient(round), in_tap = round - tap * int(product.tap_rounds.value);
      return Config::Index(tap * product.channels + in_tap * (tile_terms / reals));
    };
    mender.apply(sums, work.batch, place,
                 [&] { return Pair{{term(work.first_round), term(work.first_round + work.rounds)}}; });
  }
}

CK_DEVICE void consume(const Arguments& arguments, u32 shared, int warp) {
  const int consumer = warp / 4, lane = threadIdx.x % 32;
  const int own_row = Config::ping_pong ? 0 : consumer * consumer_rows;
  using Loop = Rounds<Config, XTile, WTile, Ring, slabs, x_room, stage_bytes>;
  const Loop loop{shared, own_row, warp % 4, lane};
  Ring ring{shared + ring_at};
  Turns turns{shared + turns_at, consumer};
  char* const buffers = shared_memory() + buffers_at + warp * Store::warp_bytes;

  int owner = 1, buffer = 0;
  each_tile(arguments, [&](const Product& product, const Work& work) {
    owner ^= 1;
    if (Config::ping_pong && owner != consumer) return ring.skip(work.rounds);
    // The epilogue's large arrays start for L2 now, so that it will not wait for memory.
    for (int row = threadIdx.x % 128; row < consumer_rows; row += 128)
      product.result.each_sector_pair(work.layer, product.lines.row(work.row + own_row + row), work.column / reals,
                                      Config::tile_columns / reals,
                                      [](const char* address) { prefetch_to_l2(address); });

    const int first_row = work.row + own_row + warp % 4 * 16;
    Store store{product.result, product.lines, product.out, product.out_map, buffers, buffer, warp, lane};
    store.begin_tile(work.layer, first_row, work.column / reals);

    Loop::Slab registers[slabs];
    if constexpr (Config::ping_pong) turns.take();
    loop.run(registers, ring, work.rounds, [&] {
      if constexpr (Config::ping_pong) turns.pass(lane);
    });

#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) {
      auto sums = bit_cast<Array<Sum, Config::tile_columns / 2 / reals>>(registers[slab]);
      repair(product, product.repair, sums, work, first_row + 64 * slab, lane);
      store.write(sums, slab);
    }
  });
  Store::drain();
}

CK_KERNEL(384, 1) CK_CLUSTER(cluster) product_hopper(CK_ARGUMENTS Arguments arguments) {
  const u32 shared = shared_address(shared_memory());
  const int warp = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    for (const Product& product : arguments.products) {
      prefetch_map(product.x_map);
      prefetch_map(product.w_map);
      if constexpr (StoreBy(Config::store_by) == StoreBy::tma) prefetch_map(product.out_map);
    }
    Ring{shared + ring_at}.init(Config::ping_pong ? 4 : 8);
    Turns{shared + turns_at, 0}.init();
    publish_barriers();
  }
  if constexpr (cluster > 1)
    sync_cluster();
  else
    __syncthreads();

  if (warp < 4) {
    shrink_registers<40>();
    if (warp < Config::producers && elect_one()) produce(arguments, shared, warp);
  } else {
    grow_registers<232>();
    consume(arguments, shared, warp - 4);
  }
  // A block must outlive its peer's last arrival at its barriers.
  if constexpr (cluster > 1) sync_cluster();
}
