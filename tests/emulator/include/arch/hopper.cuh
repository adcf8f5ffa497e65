// Stands in for cuda_src/arch/hopper.cuh, which says what each name means.
#pragma once
#include "arch/base.cuh"

static_assert(CK_HAS_PAIRS, "this target is not a Hopper");

// It stands between the entry point's `void` and its name, so it ends that declaration and begins it again.
#define CK_CLUSTER(blocks)                     \
  never_defined();                             \
  template <>                                  \
  constexpr int declared_cluster<> = (blocks); \
  void

// ---- Threads

using emulator::elect_one;
using emulator::sync_cluster;
using emulator::sync_warpgroup;
using emulator::warp_uniform;

template <int Registers>
CK_DEVICE void shrink_registers() {
  emulator::set_registers(Registers);
}

template <int Registers>
CK_DEVICE void grow_registers() {
  emulator::set_registers(Registers);
}

// ---- mbarriers

using emulator::barrier_arrive_after_copies;
using emulator::barrier_arrive_in;
using emulator::barrier_init;
using emulator::barrier_wait;
using emulator::publish_barriers;
using emulator::store_in;

CK_DEVICE void barrier_arrive(u32 barrier) { emulator::barrier_arrive(barrier, 0); }
CK_DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) { emulator::barrier_arrive(barrier, bytes); }

CK_DEVICE void copy_start_async(char* target, const char* source, int bytes) {
  emulator::copy_start_async(shared_address(target), source, bytes);
}

// ---- TMA

struct alignas(64) TensorMap {
  u64 opaque[16];
};

CK_DEVICE void prefetch_map(const TensorMap&) {}

template <int Blocks>
CK_DEVICE void tma_load(u32 target, const TensorMap& map, u32 barrier, int c0, int c1, int c2, int c3,
                        u16 mask = (1 << Blocks) - 1) {
  const int start[] = {c0, c1, c2, c3};
  emulator::tma_load(target, &map, barrier, start, Blocks > 1 ? mask : 0);
}

template <int Rank>
CK_DEVICE void tma_load_im2col(u32 target, const TensorMap& map, u32 barrier, int channel, const int (&pixel)[Rank],
                               int image, const u16 (&tap)[Rank]) {
  emulator::tma_load_im2col(target, &map, barrier, Rank, channel, pixel, image, tap);
}

using emulator::fence_async_proxy;

CK_DEVICE void tma_store(const TensorMap& map, u32 source, int c0, int c1, int c2, int c3) {
  const int start[] = {c0, c1, c2, c3};
  emulator::tma_store(&map, source, start);
}

template <int Rank>
CK_DEVICE void tma_store_im2col(const TensorMap& map, u32 source, int channel, const int (&pixel)[Rank], int image) {
  emulator::tma_store_im2col(&map, source, Rank, channel, pixel, image);
}

template <int Pending>
CK_DEVICE void tma_store_wait() {
  emulator::tma_store_wait(Pending);
}

// ---- wgmma

using emulator::wgmma_commit;
using emulator::wgmma_fence;

template <int Pending>
CK_DEVICE void wgmma_wait() {
  emulator::wgmma_wait(Pending);
}

CK_DEVICE void pin_register(float&) {}
CK_DEVICE void pin_register(u32&) {}
CK_DEVICE void pin_register(i32&) {}

template <class T>
constexpr emulator::Format format_of() {
  using emulator::Format;
  if constexpr (__is_same(T, float))
    return Format::tf32;
  else if constexpr (__is_same(T, i8))
    return Format::int8;
  else if constexpr (!__is_class(T))
    return Format::uint8;
  else if constexpr (sizeof(T) == 2)
    return T::is_bfloat ? Format::bfloat : Format::half;
  else
    return T::mantissa == 3 ? Format::e4m3 : Format::e5m2;
}

template <class A, class B, bool TransposedA, bool TransposedB, class Sum, int Registers>
CK_DEVICE void wgmma(Sum (&d)[Registers], u64 a, u64 b, bool accumulate) {
  static_assert(Registers % 4 == 0 && Registers <= 128, "wgmma has a multiple of 8 columns, up to 256");
  static_assert(sizeof(A) == 2 || !(TransposedA || TransposedB), "only 16-bit operands may be transposed");
  emulator::wgmma({format_of<A>(), format_of<B>(), TransposedA, TransposedB, accumulate, 2 * Registers, a, b}, d,
                  nullptr);
}

template <class B, bool TransposedB = false, int Registers>
CK_DEVICE void wgmma_from_registers(float (&d)[Registers], const u32 (&a)[4], u64 b, bool accumulate) {
  emulator::wgmma({format_of<B>(), format_of<B>(), false, TransposedB, accumulate, 2 * Registers, 0, b}, d, a);
}
