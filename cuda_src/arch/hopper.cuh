// Hopper's own instructions: clusters, mbarriers, the tensor copy engine (TMA) and wgmma.
// Shared memory is named by 32-bit addresses, as the instructions take it.
#pragma once
#include "arch/base.cuh"

#define CK_CLUSTER(blocks) __cluster_dims__(blocks, 1, 1)

// ---- Threads

// Lane 0's value. Passing a value through this tells the compiler that the whole warp holds it.
CK_DEVICE int warp_uniform(int value) { return __shfl_sync(~0u, value, 0); }

// True in one lane of the warp, the same one each time. Every lane must call it.
CK_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Waits for the four warps of this warpgroup, which is the block's `warpgroup`th and not its first.
CK_DEVICE void sync_warpgroup(int warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(warpgroup) : "memory"); }

// Waits for every thread of the cluster. It orders no memory but published barriers, since the fence for that is slow.
CK_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

template <int Registers>
CK_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
CK_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// ---- mbarriers: 8 bytes each. A phase ends when its arrivals and its expected bytes have all come.

CK_DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Shows this thread's new barriers to the copy engine and to the cluster; a block or cluster sync must follow.
CK_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

CK_DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier with this address in block `rank` of the cluster.
CK_DEVICE void barrier_arrive_in(u32 barrier, u32 rank) {
  asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }"
               :
               : "r"(barrier), "r"(rank)
               : "memory");
}

CK_DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's asynchronous copies so far have landed.
CK_DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Starts to copy the first `bytes` of a 16-byte vector to shared memory, and zeros in place of the rest.
CK_DEVICE void copy_start_async(char* target, const char* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(bytes));
}

// Starts to store 16 bytes at `target + offset` in block `rank` of the cluster, and adds them to its barrier's bytes.
CK_DEVICE void store_in(u32 rank, u32 target, u32 offset, const u32* words, u32 barrier) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(target) : "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(rank));
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               :
               : "r"(target + offset), "r"(barrier), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Waits until the current phase's parity differs from `parity`: a new barrier lets 1 through at once.
CK_DEVICE void barrier_wait(u32 barrier, u32 parity) {
#ifdef CK_WATCHDOG  // the tests' build, in which a protocol mistake traps and does not hang the card
  const i64 began = clock64();
  for (u32 done = 0; !done;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    if (!done && clock64() - began > CK_WATCHDOG) asm volatile("trap;");
  }
#else
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               :
               : "r"(barrier), "r"(parity)
               : "memory");
#endif
}

// ---- TMA. Coordinates run from the contiguous axis outward. A load adds its whole box to the barrier's bytes.

struct alignas(64) TensorMap {
  u64 opaque[16];
};

CK_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

#define CK_TMA_LOAD(rank, mode, extra) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes" extra

// Every tiled map has four axes. With Blocks above 1, the box and its bytes go to the cluster's blocks whose
// bits are in `mask`.
template <int Blocks>
CK_DEVICE void tma_load(u32 target, const TensorMap& map, u32 barrier, int c0, int c1, int c2, int c3,
                        u16 mask = (1 << Blocks) - 1) {
  if constexpr (Blocks == 1)
    asm volatile(CK_TMA_LOAD("4d", "", " [%0], [%1, {%3, %4, %5, %6}], [%2];")
                 :
                 : "r"(target), "l"(&map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
                 : "memory");
  else
    asm volatile(CK_TMA_LOAD("4d", "", ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;")
                 :
                 : "r"(target), "l"(&map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "h"(mask)
                 : "memory");
}

// Walks the map's bounding box from `pixel` of `image`, over rows and images, and reads each pixel at `tap` past it.
template <int Rank>
CK_DEVICE void tma_load_im2col(u32 target, const TensorMap& map, u32 barrier, int channel, const int (&pixel)[Rank],
                               int image, const u16 (&tap)[Rank]) {
  if constexpr (Rank == 1)
    asm volatile(CK_TMA_LOAD("3d", ".im2col", " [%0], [%1, {%3, %5, %4}], [%2], {%6};")
                 :
                 : "r"(target), "l"(&map), "r"(barrier), "r"(channel), "r"(image), "r"(pixel[0]), "h"(tap[0])
                 : "memory");
  else if constexpr (Rank == 2)
    asm volatile(CK_TMA_LOAD("4d", ".im2col", " [%0], [%1, {%3, %5, %6, %4}], [%2], {%7, %8};")
                 :
                 : "r"(target), "l"(&map), "r"(barrier), "r"(channel), "r"(image), "r"(pixel[0]), "r"(pixel[1]),
                   "h"(tap[0]), "h"(tap[1])
                 : "memory");
  else
    asm volatile(CK_TMA_LOAD("5d", ".im2col", " [%0], [%1, {%3, %5, %6, %7, %4}], [%2], {%8, %9, %10};")
                 :
                 : "r"(target), "l"(&map), "r"(barrier), "r"(channel), "r"(image), "r"(pixel[0]), "r"(pixel[1]),
                   "r"(pixel[2]), "h"(tap[0]), "h"(tap[1]), "h"(tap[2])
                 : "memory");
}

// Shows this thread's writes to shared memory to the copy engine and the tensor cores.
CK_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts a store, clipped to the tensor, as a group of its own.
CK_DEVICE void tma_store(const TensorMap& map, u32 source, int c0, int c1, int c2, int c3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1]; cp.async.bulk.commit_group;"
      :
      : "l"(&map), "r"(source), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
      : "memory");
}

#define CK_TMA_STORE_IM2COL(rank, corner)                                                   \
  "cp.async.bulk.tensor." rank ".global.shared::cta.im2col_no_offs.bulk_group [%0, " corner \
  "], [%1]; cp.async.bulk.commit_group;"

// The same along the walk of tma_load_im2col, whose bounding box must then lie within the tensor.
template <int Rank>
CK_DEVICE void tma_store_im2col(const TensorMap& map, u32 source, int channel, const int (&pixel)[Rank], int image) {
  if constexpr (Rank == 1)
    asm volatile(CK_TMA_STORE_IM2COL("3d", "{%2, %4, %3}")
                 :
                 : "l"(&map), "r"(source), "r"(channel), "r"(image), "r"(pixel[0])
                 : "memory");
  else if constexpr (Rank == 2)
    asm volatile(CK_TMA_STORE_IM2COL("4d", "{%2, %4, %5, %3}")
                 :
                 : "l"(&map), "r"(source), "r"(channel), "r"(image), "r"(pixel[0]), "r"(pixel[1])
                 : "memory");
  else
    asm volatile(CK_TMA_STORE_IM2COL("5d", "{%2, %4, %5, %6, %3}")
                 :
                 : "l"(&map), "r"(source), "r"(channel), "r"(image), "r"(pixel[0]), "r"(pixel[1]), "r"(pixel[2])
                 : "memory");
}

// Waits until all but the last Pending of this thread's stores have read their source.
template <int Pending>
CK_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// ---- wgmma, issued by four consecutive warps together

CK_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CK_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
CK_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving an access to a wgmma's register across the calls above.
CK_DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
CK_DEVICE void pin_register(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
CK_DEVICE void pin_register(i32& value) { asm volatile("" : "+r"(value)::"memory"); }

// d = a · b, plus d if `accumulate`, for 64 rows, 2 * Registers columns and 32 bytes of K. A and B are the
// element types, with float for TF32, and a and b are matrix descriptors. Value i of warp w lies in row 16 w + lane / 4
// + 8 (i / 2 % 2) and column 8 (i / 4) + 2 (lane % 4) + i % 2. The generated config spells out the instruction and its
// register list: inline assembly cannot loop.
template <class A, class B, bool TransposedA, bool TransposedB, class Sum, int Registers>
CK_DEVICE void wgmma(Sum (&d)[Registers], u64 a, u64 b, bool accumulate) {
  asm volatile(CK_WGMMA : CK_WGMMA_ACCUMULATORS(d) : "r"(int(accumulate)), "l"(b), "l"(a));
}

// The same with a in registers, of b's type.
// Its word i is word lane % 4 + 4 (i / 2) of row 16 w + lane / 4 + 8 (i % 2).
template <class B, bool TransposedB = false, int Registers>
CK_DEVICE void wgmma_from_registers(float (&d)[Registers], const u32 (&a)[4], u64 b, bool accumulate) {
  asm volatile(CK_WGMMA
               : CK_WGMMA_ACCUMULATORS(d)
               : "r"(int(accumulate)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}
