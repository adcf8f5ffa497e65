// A persistent product in tiles of 64 x 64, with 16-bit operands and a float32 result.
// Warpgroup 0 fills a ring of stages, and warpgroup 1 multiplies and stores. The blocks of a cluster take tiles that
// lie one above the other, and each loads a share of B for all. `full` counts bytes; `empty` counts blocks.
#include "arch/hopper.cuh"
#include "generated/config.cuh"  // BFLOAT, MN_MAJOR_A, MN_MAJOR_B, SWIZZLE, CLUSTER

struct Element {
  u16 bits;
  static constexpr bool is_bfloat = BFLOAT;
};

struct Arguments {
  TensorMap a, b, result;
  i64 tile_rows, tile_columns, steps;
};

constexpr int STAGES = 2, TILE_K = SWIZZLE / 2;  // a K tile is as long as a row of the swizzle
constexpr int OPERAND_BYTES = 64 * SWIZZLE, STAGE_BYTES = 2 * OPERAND_BYTES, RESULT_BYTES = 64 * 64 * 4;

// An operand is cut along M or N into boxes of 16 rows if it is K-major, and into square ones if not.
template <bool MnMajor, int Blocks>
CK_DEVICE void load_operand(u32 tile, const TensorMap& map, u32 barrier, int origin, int step, int share) {
  constexpr int SIDE = MnMajor ? TILE_K : 16;
  for (int box = share; box < 64 / SIDE; box += Blocks) {
    const int i = origin + box * SIDE, k = step * TILE_K;
    tma_load<Blocks>(tile + box * SIDE * SWIZZLE, map, barrier, MnMajor ? i : k, MnMajor ? k : i, 0, 0);
  }
}

template <bool MnMajor>
CK_DEVICE u64 describe(u32 tile, int k) {
  constexpr u64 MODE = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3, LEADING = TILE_K * SWIZZLE, STRIDE = 8 * SWIZZLE;
  const u32 address = (tile + k * (MnMajor ? SWIZZLE : 2)) & 0x3ffff;
  return address / 16 | LEADING / 16 << 16 | STRIDE / 16 << 32 | MODE << 62;
}

// The result leaves as two boxes of 32 columns, with the 128-byte swizzle.
CK_DEVICE void store_tile(const float (&acc)[32], const TensorMap& map, int row, int column) {
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  char* staging = shared_memory() + warp * RESULT_BYTES / 4;
  for (int i = 0; i < 32; ++i) {
    const int y = lane / 4 + 8 * (i / 2 % 2), x = 8 * (i / 4) + 2 * (lane % 4) + i % 2;
    *reinterpret_cast<float*>(staging + x / 32 * 2048 + y * 128 + (x % 32 * 4 ^ y % 8 * 16)) = acc[i];
  }
  fence_async_proxy();
  sync_warp();
  if (elect_one()) {
    for (int half = 0; half < 2; ++half)
      tma_store(map, shared_address(staging + half * 2048), column + 32 * half, row + 16 * warp, 0, 0);
    tma_store_wait<0>();
  }
  sync_warp();  // the staging is free
}

CK_KERNEL(256, 1) CK_CLUSTER(CLUSTER) product(CK_ARGUMENTS Arguments arguments) {
  const u32 stages = shared_address(shared_memory()) + RESULT_BYTES;
  const u32 full = stages + STAGES * STAGE_BYTES, empty = full + 8 * STAGES;
  const int rank = blockIdx.x % CLUSTER, group = warp_uniform(threadIdx.x / 128), thread = threadIdx.x % 128;
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage) {
      barrier_init(full + 8 * stage, 1);
      barrier_init(empty + 8 * stage, CLUSTER);
    }
    publish_barriers();
  }
  sync_cluster();  // the barriers exist
  if (group == 0)
    shrink_registers<40>();
  else
    grow_registers<232>();

  int iteration = 0;
  const int tiles = arguments.tile_rows * arguments.tile_columns;
  for (int tile = blockIdx.x / CLUSTER; tile < tiles; tile += gridDim.x / CLUSTER) {
    const int row = (tile / arguments.tile_columns * CLUSTER + rank) * 64, column = tile % arguments.tile_columns * 64;
    float acc[32];
    for (int step = 0; step < arguments.steps; ++step, ++iteration) {
      const int stage = iteration % STAGES, parity = iteration / STAGES % 2;
      const u32 a = stages + stage * STAGE_BYTES, b = a + OPERAND_BYTES;
      if (threadIdx.x == 0) {
        barrier_wait(empty + 8 * stage, parity ^ 1);
        barrier_arrive_expecting(full + 8 * stage, STAGE_BYTES);
        load_operand<MN_MAJOR_A, 1>(a, arguments.a, full + 8 * stage, row, step, 0);
        load_operand<MN_MAJOR_B, CLUSTER>(b, arguments.b, full + 8 * stage, column, step, rank);
      } else if (group == 1) {
        barrier_wait(full + 8 * stage, parity);
        wgmma_fence();
        for (int k = 0; k < TILE_K; k += 16)
          wgmma<Element, Element, MN_MAJOR_A, MN_MAJOR_B>(acc, describe<MN_MAJOR_A>(a, k), describe<MN_MAJOR_B>(b, k),
                                                          step + k);
        wgmma_commit();
        wgmma_wait<0>();
        if (thread < CLUSTER) barrier_arrive_in(empty + 8 * stage, thread);
      }
    }
    if (group == 1) store_tile(acc, arguments.result, row, column);
  }
  sync_cluster();  // no peer still signals
}
