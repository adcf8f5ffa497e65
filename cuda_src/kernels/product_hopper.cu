// GEMM and channels-last convolution on Hopper's tensor cores: persistent, warp-specialised, fed by TMA.
//
// Tile. A block computes tile_rows × tile_columns of the result, and takes tile after tile (tile/order.cuh). Each
// iteration of the main loop brings a K tile, tile_k deep, of both operands into one stage of a ring. With a `cluster`
// of two, blocks take neighbouring rows and each loads half of w's tile for both. With two `abreast`, blocks of
// neighbouring columns share x's tile in the same way. With `joined` above 1, a cluster of so many blocks instead
// splits the K of one tile (tile/cluster_join.cuh).
//
// Convolutions. x's tile is part of the im2col matrix or, in a weight gradient, of its transpose (operand/im2col.cuh).
// With `stage_taps`, all the taps of a filter's row read one tile of x, each a few rows further down. The tile's rows
// then run on into each image row's padding, which leaves gaps among the result's rows.
// A launch may hold several products, the residues of a strided backward-data call. A block alternates between their
// tiles, so that they find their common input in L2.
//
// Symmetric products. With `triangle` the tiles cover half of the result, and each is stored twice
// (tile/mirrored_fragments.cuh). The tiles of the last wave may be split along K (tile/last_wave.cuh).
//
// Grouped GEMMs. With `ragged` the tiles come from tile/ragged.cuh. A group's last ones load and multiply rows of the
// next group too, and do not store them.
//
// Roles. One thread of warpgroup 0 is the producer, and runs ahead over tile boundaries. A convolution's loads take
// many instructions to start, so there four warps each have a thread that fills every fourth stage. Warpgroups 1 and 2
// are the consumers. They either share each tile, half of its rows each, which allows the largest tiles; or, with
// ping_pong, take alternate tiles, so that one's epilogue hides behind the other's products.
// With `copies_x`, all of warpgroup 0 copies an x that TMA cannot read (operand/lines.cuh).
//
// Barriers. The ring has a full and an empty barrier for each stage (tile/pipeline.cuh). Ping-pong consumers also enter
// the main loop alternately: a barrier shows only a phase's parity, so neither may wait on the ring while a lap ahead.
//
// Types. `Scheme` (ckarray/_plan/schemes.py) says how the dtype is scaled, sliced and promoted. complex64
// runs as a real product twice as wide and twice as deep: kernels/pack.cu lays each element of w out as a 2 × 2 block,
// so that a pair of accumulators is one complex sum.
#include "generated/config.cuh"
#include "operand/dense.cuh"
#include "operand/im2col.cuh"
#include "operand/lines.cuh"
#include "tile/cluster_join.cuh"
#include "tile/fragment_store.cuh"
#include "tile/last_wave.cuh"
#include "tile/mirrored_fragments.cuh"
#include "tile/pipeline.cuh"
#include "tile/ragged.cuh"
#include "tile/scaling.cuh"
#include "tile/wgmma_loop.cuh"

using Sum = Epilogue::Accumulator;
constexpr int cluster = Config::cluster, joined = Config::joined, tile_k = Config::tile_k,
              reals = is_complex<Sum> ? 2 : 1;
constexpr int abreast = Config::abreast, sharers = cluster * abreast, cluster_blocks = sharers * joined;
constexpr int consumer_rows = Config::tile_rows / (Config::ping_pong ? 1 : 2), m_tiles = consumer_rows / 64;
constexpr int w_runs = Scheme::slices * tile_k / Config::w_run_k;  // the WTiles that a tap's slices fill
static_assert(consumer_rows % 64 == 0, "a wgmma has 64 rows");

using XBoxes = OperandTile<Config::X, Config::tile_rows, tile_k, Config::x_box_rows>;
using XTile = Choose<Config::copies_x, LineTile<Config::X, Config::tile_rows, tile_k, XBoxes::transposed>, XBoxes>;
using WTile = OperandTile<Config::W, Config::tile_columns, Config::w_run_k, Config::w_box_rows>;
using ImageLoader = Choose<XTile::transposed, GradientLoader<Config::rank, XTile>, Im2colLoader<Config::rank>>;
using MatrixLoader = Choose<Config::copies_x, LineLoader<XTile, Config::x_batch_rank>,
                            DenseLoader<XTile, Config::x_batch_rank, 1, abreast, cluster>>;
using XLoader = Choose<(Config::rank > 0), ImageLoader, MatrixLoader>;
using WLoader = DenseLoader<WTile, Config::w_batch_rank, Config::w_tap_rank, cluster, 1, Config::stage_taps, w_runs>;
using Ring = Pipeline<Config::stages, sharers>;
constexpr int tile_warps = Config::ping_pong ? 4 : 8;
using Join = ClusterJoin<joined, tile_warps, m_tiles * Config::tile_columns / 2>;
using Storer = Choose<Config::stores_pixels, PixelStorer<Config::out_rank>, DenseStorer<Config::out_rank>>;
using Store = FragmentStore<Config, Result, Storer, m_tiles, Config::tile_columns / reals>;
using Mirrored = MirroredFragments<Result, Sum, Config::hermitian, Config::complex_rows>;
constexpr int producer_registers = Config::copies_x ? 56 : 40, consumer_registers = 252 - producer_registers / 2;
constexpr auto last_wave_role = LastWaveRole(Config::last_wave);

// Shared memory: the stages, the eight consumer warps' store buffers, the barriers.
constexpr int x_bytes = XTile::bytes + (Config::stage_taps - 1) * Config::tap_rows * XTile::row_bytes;
constexpr int w_bytes = Config::stage_taps * w_runs * WTile::bytes;
constexpr int x_room = (x_bytes + 1023) / 1024 * 1024, stage_bytes = x_room + (w_bytes + 1023) / 1024 * 1024;
constexpr int buffers_at = Config::stages * stage_bytes, ring_at = buffers_at + 8 * Store::warp_bytes;
constexpr int ping_pong_at = ring_at + Ring::barrier_bytes, join_at = ping_pong_at + PingPong::barrier_bytes;
static_assert(join_at + Join::barrier_bytes == Config::shared_bytes, "the planner lays it out otherwise");
static_assert(joined == 1 ||
              (sharers == 1 && Join::bytes <= buffers_at && StoreBy(Config::store_by) != StoreBy::columns));

struct Product {
  TensorMap x_map, w_map, out_map;
  TileOrder<Config::tile_rows, Config::tile_columns * abreast, cluster, Config::interleaved> order;
  i64 first_slot, slots;  // the blocks step through `slots`, and this product's tile 0 is at `first_slot`
  Divisor tap_k_tiles;
  XLoader x;
  WLoader w;
  Storer out;
  RowMap<Config::gaps> row_map;
  Peaks<Config::peak_batch_rank> peaks;  // if the Scheme scales
  Result result;
  Choose<Config::ragged, RaggedOrder<Config::End, int, Config::tile_rows, Config::tile_columns, cluster>, i64> groups;
  LastWave<last_wave_role, cluster * tile_warps * 32> last_wave;
};

struct Arguments {
  Product products[Config::products];
};

CK_DEVICE Work work_of(const Product& product, int slot) {
  constexpr int row_reals = Config::complex_rows ? 2 : 1, ratio = reals / row_reals;
  constexpr int rows = Config::tile_rows * cluster, columns = Config::tile_columns / ratio;
  constexpr int side = rows > columns ? rows : columns;
  Work work = product.last_wave.work(slot, [&](int tile) { return product.order.work(tile, blockIdx.x % cluster); });
  work.column += blockIdx.x / cluster % abreast * Config::tile_columns;
  return Config::triangle ? in_triangle<side, side * ratio>(work, int(product.result.rows) * row_reals) : work;
}

// Calls `visit` for each of this block's tiles.
template <class Visit>
CK_DEVICE void each_tile(const Arguments& arguments, Visit visit) {
  if constexpr (Config::ragged) {
    const Product& product = arguments.products[0];
    const auto visit_tile = [&](const RaggedTile<int>& tile) {
      // An empty sum takes the K tile after the last, for which TMA brings zeros.
      const int k_tiles = product.order.k_tiles, first = tile.is_empty ? k_tiles : 0;
      const Work work{tile.group, tile.group, tile.row, tile.column, first, tile.is_empty ? 1 : k_tiles, tile.end_row};
      visit(product, work);
    };
    each_ragged_tile(product.groups, blockIdx.x / cluster, gridDim.x / cluster, blockIdx.x % cluster, visit_tile);
  } else {
    // The order's outermost axis is the split, and a cluster's blocks take the splits of one tile.
    const int first = blockIdx.x % joined * (gridDim.x / joined) + blockIdx.x / cluster_blocks;
    for (int slot = first; slot < int(arguments.products[0].slots); slot += gridDim.x / sharers)
#pragma unroll 1
      for (int i = 0; i < Config::products; ++i) {
        const Product& product = arguments.products[i];
        const int tile = Config::products > 1 ? slot - int(product.first_slot) : slot;
        if (Config::products == 1 || u32(tile) < u32(product.order.tiles)) visit(product, work_of(product, tile));
      }
  }
}

template <class Loader>
CK_DEVICE int absent_bytes(const Loader& loader, const typename Loader::Cursor& at) {
  if constexpr (Config::rank > 0 && XTile::transposed) return loader.absent_bytes(at);
  return 0;
}

// These are templates so that only the one for x's loader is compiled.
template <class Loader>
CK_DEVICE void produce(const Arguments& arguments, u32 shared, int warp) {
  Ring ring{shared + ring_at};
  const auto is_own_stage = [&] { return Config::producers == 1 || u32(ring.stage) % Config::producers == u32(warp); };
  each_tile(arguments, [&](const Product& product, const Work& work) {
    if (Config::ragged && !elect_one()) return;  // the other lanes only help to find the tiles
    const int rank = blockIdx.x % sharers, tap_k_tiles = product.tap_k_tiles.value;
    const int tap = product.tap_k_tiles.quotient(work.first_k_tile);
    const Loader& x_loader = product.x;
    auto x = x_loader.start(work.batch, work.row, tap, rank);
    auto w = product.w.start(work.batch, work.column, tap, rank);
    int in_tap = work.first_k_tile - tap * tap_k_tiles;
#pragma unroll 1
    for (int k_tile = 0; k_tile < work.k_tiles; ++k_tile, ring.advance()) {
      if (is_own_stage()) {
        const u32 barrier = ring.acquire(x_bytes + w_bytes - absent_bytes(x_loader, x)),
                  stage = shared + ring.stage * stage_bytes;
        x_loader.load(x, product.x_map, in_tap * tile_k, stage, barrier);
        product.w.load(w, product.w_map, in_tap * tile_k * Scheme::slices, stage + x_room, barrier);
      }
      if (++in_tap == tap_k_tiles) {
        in_tap = 0;
        x_loader.next_tap(x);
        product.w.next_tap(w);
      }
    }
  });
  // A block must outlive its peer's last arrival at its barriers.
  if (sharers > 1 && (!Config::ragged || elect_one())) {
#pragma unroll 1
    for (int i = 0; i < Config::stages; ++i, ring.advance())
      if (is_own_stage()) ring.wait_until_empty();
  }
}

template <class Loader>
CK_DEVICE void produce_by_copies(const Arguments& arguments, u32 shared, int warp) {
  Ring ring{shared + ring_at};
  each_tile(arguments, [&](const Product& product, const Work& work) {
    const Loader& x_loader = product.x;
    const char* const matrix = x_loader.matrix(work.batch);
    const auto w = product.w.start(work.batch, work.column, 0, blockIdx.x % cluster);
    const int end = (work.first_k_tile + work.k_tiles) * tile_k;
#pragma unroll 1
    for (int k = work.first_k_tile * tile_k; k < end; k += tile_k, ring.advance()) {
      const u32 barrier = ring.full(ring.stage), stage = ring.stage * stage_bytes;
      ring.wait_until_empty();
      if (warp == 0 && elect_one()) {
        barrier_arrive_expecting(barrier, w_bytes);
        product.w.load(w, product.w_map, k * Scheme::slices, shared + stage + x_room, barrier);
      }
      x_loader.copy(matrix, work.row, k, shared_memory() + stage, threadIdx.x);
      barrier_arrive_after_copies(barrier);
    }
  });
  // A thread must outlive its copies, and a block its peer's last arrival.
#pragma unroll 1
  for (int i = 0; i < Config::stages; ++i, ring.advance()) ring.wait_until_empty();
}

template <class Loader>
CK_DEVICE Leads leads_of(const Loader& loader, int batch) {
  if constexpr (Config::copies_x) return loader.leads(batch);
  return {};
}

template <class MTile>
CK_DEVICE void unscale(MTile (&registers)[m_tiles], const Scale (&row_scales)[m_tiles][2], const Product& product,
                       const Work& work, int lane) {
  const auto peaks = product.peaks.at(work.batch);
#pragma unroll
  for (int i = 0; i < Config::tile_columns / 2; ++i) {
    const int column = work.column / reals + Store::position(lane, i / reals)[1];
    const Scale scale = peaks.of_column(min(column, int(product.result.columns) - 1));
#pragma unroll
    for (int m_tile = 0; m_tile < m_tiles; ++m_tile)
      registers[m_tile][i] = unscaled(registers[m_tile][i], row_scales[m_tile][i / 2 % 2], scale);
  }
}

CK_DEVICE void consume(const Arguments& arguments, u32 shared, int warp) {
  const int consumer = warp / 4, lane = threadIdx.x % 32;
  const int consumer_row = Config::ping_pong ? 0 : consumer * consumer_rows;
  using Loop = MainLoop<Config, Scheme, XTile, WTile, Ring, m_tiles, x_room, stage_bytes>;
  Loop loop{shared, consumer_row, warp % 4, lane};
  Ring ring{shared + ring_at};
  PingPong ping_pong{shared + ping_pong_at, consumer};
  char* const buffers = shared_memory() + buffers_at + warp * Store::warp_bytes;

  int owner = 1, buffer = 0;
  each_tile(arguments, [&](const Product& product, const Work& work) {
    owner ^= 1;
    if (Config::ping_pong && owner != consumer) return ring.skip(work.k_tiles);
    const int result_batch = joined > 1 ? work.batch : work.result_batch;
    // The epilogue's large arrays start for L2 now, so that it will not wait for memory.
    for (int row = threadIdx.x % 128; row < consumer_rows && !Config::complex_rows; row += 128)
      product.result.each_sector_pair(result_batch, product.row_map.row(work.row + consumer_row + row),
                                      work.column / reals, Config::tile_columns / reals,
                                      [](const char* address) { prefetch_to_l2(address); });

    const int first_row = work.row + consumer_row + warp % 4 * 16;
    Store store{product.result, product.row_map, product.out, product.out_map, buffers, buffer, warp, lane};
    store.begin_tile(result_batch, first_row, work.column / reals, work.end_row);

    Scale row_scales[m_tiles][2];
    if constexpr (Scheme::is_scaled) {
      const auto peaks = product.peaks.at(work.batch);
#pragma unroll
      for (int i = 0; i < 2 * m_tiles; ++i) {
        row_scales[i / 2][i % 2] = peaks.of_row(store.nearest_row(i / 2, i % 2));
        loop.x_scales[i / 2][i % 2] = row_scales[i / 2][i % 2].factor();
      }
    }

    loop.x_leads = leads_of(product.x, work.batch);
    Loop::MTile registers[m_tiles];
    const int thread = (blockIdx.x % cluster * tile_warps + warp % tile_warps) * 32 + lane;  // of those with this tile
    if constexpr (last_wave_role == LastWaveRole::adds) {
      product.last_wave.add(registers, work.part, thread);
    } else {
      if constexpr (Config::ping_pong) ping_pong.wait();
      loop.run(registers, ring, work.k_tiles, [&] {
        if constexpr (Config::ping_pong) ping_pong.hand_over(lane);
      });
      if constexpr (Scheme::is_scaled) unscale(registers, row_scales, product, work, lane);
    }

    if constexpr (last_wave_role == LastWaveRole::splits)
      if (work.part >= 0) return product.last_wave.put(registers, work.part, thread);
    if constexpr (joined > 1)
      if (!Join{shared + join_at, int(blockIdx.x % joined)}.join(registers, warp, lane)) return;
#pragma unroll
    for (int m_tile = 0; m_tile < m_tiles; ++m_tile)
      if constexpr (Config::triangle)
        Mirrored{product.result, result_batch, lane}.write(registers[m_tile], first_row + 64 * m_tile, work.column);
      else
        store.write(bit_cast<Array<Sum, Config::tile_columns / 2 / reals>>(registers[m_tile]), m_tile);
  });
  Store::drain();
}

CK_KERNEL(384, 1) CK_CLUSTER(cluster_blocks) product_hopper(CK_ARGUMENTS Arguments arguments) {
  const u32 shared = shared_address(shared_memory());
  const int warp = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    for (const Product& product : arguments.products) {
      if constexpr (!Config::copies_x) prefetch_map(product.x_map);
      prefetch_map(product.w_map);
      if constexpr (StoreBy(Config::store_by) == StoreBy::tma) prefetch_map(product.out_map);
    }
    Ring{shared + ring_at}.init(tile_warps, 1 + 128 * Config::copies_x);
    PingPong{shared + ping_pong_at, 0}.init();
    if constexpr (joined > 1) Join{shared + join_at, int(blockIdx.x % joined)}.init();
    publish_barriers();
  }
  if constexpr (cluster_blocks > 1)
    sync_cluster();
  else
    __syncthreads();
  wait_for_earlier_kernels();

  if (warp < 4) {
    shrink_registers<producer_registers>();
    if constexpr (Config::copies_x)
      produce_by_copies<XLoader>(arguments, shared, warp);
    else if (warp < Config::producers && (Config::ragged || elect_one()))
      produce<XLoader>(arguments, shared, warp);
  } else {
    grow_registers<consumer_registers>();
    consume(arguments, shared, warp - 4);
  }
}
