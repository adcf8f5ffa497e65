// Stands in for cuda_src/arch/mma.cuh, which says what each name means.
#pragma once
#include "arch/base.cuh"

template <int K>
CK_DEVICE void mma(double (&d)[4], const double (&a)[K / 2], const double (&b)[K / 4]) {
  static_assert(K == 4 || K == 8);
  emulator::mma(K, d, a, b);
}

CK_DEVICE void mma_8x8(double (&d)[2], double a, double b) { emulator::mma_8x8(d, a, b); }

template <bool SignedA, bool SignedB>
CK_DEVICE void mma_bytes(i32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  emulator::mma_bytes(SignedA, SignedB, d, a, b);
}

CK_DEVICE void mma_tf32(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  emulator::mma(emulator::Format::tf32, d, a, b);
}

template <bool Bfloat>
CK_DEVICE void mma_pairs(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  emulator::mma(Bfloat ? emulator::Format::bfloat : emulator::Format::half, d, a, b);
}

CK_DEVICE u32 opaque(u32 value) { return value; }

CK_DEVICE void prefetch_to_l2(const char* address) { (void)*static_cast<const volatile char*>(address); }

using emulator::any_in_warp;

template <u32 Choices>
CK_DEVICE u32 permute_bytes(u32 low, u32 high) {
  u32 word = __byte_perm(low, high, Choices);
  for (int i = 0; i < 4; ++i)
    if (Choices >> 4 * i & 8) word = word >> 8 * i & 0x80 ? word | 0xffu << 8 * i : word & ~(0xffu << 8 * i);
  return word;
}

template <bool Transposed>
CK_DEVICE void load_matrices(u32 (&words)[4], u32 row) {
  emulator::load_matrices(Transposed, words, row);
}

CK_DEVICE u32 truncate_to_finite_bfloats(float low, float high) {
  const auto cut = [](float x) { return x != x ? 0x7fff : (__float_as_uint(x) >> 16) - (__builtin_isinf(x) != 0); };
  return cut(low) | cut(high) << 16;
}

template <bool Finite>
CK_DEVICE u32 round_to_halves(float low, float high) {
  const auto round = [](float x) -> u32 { return float_to_half(Finite && fabs(x) > 65504 ? copysign(65504.f, x) : x); };
  return round(low) | round(high) << 16;
}

CK_DEVICE u32 keep_nonzero(u32 pair, float low, float high) {
  const auto kept = [](u32 half, float x) -> u32 {
    const u32 least = (__float_as_uint(x) & 0x7fff0000) != 0, size = half & 0x7fff;
    return (half & 0x8000) | (size > 0x7c00 ? least : max(size, least));
  };
  return kept(pair, low) | kept(pair >> 16, high) << 16;
}

// Only for sums that a double holds exactly.
CK_DEVICE float fma_toward_zero(float a, float b, float c) {
  const double exact = double(a) * b + c;
  const float nearest = exact;
  return __uint_as_float(exact != exact ? 0x7fffffff : __float_as_uint(nearest) - (fabs(nearest) > fabs(exact)));
}

template <bool Bfloat>
CK_DEVICE void mma_pairs(float (&d)[4], const u32 (&a)[2], const u32 (&b)[1]) {
  mma_pairs<Bfloat>(d, {a[0], a[1], 0, 0}, {b[0], 0});
}
