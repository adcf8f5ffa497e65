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

template <bool Transposed>
CK_DEVICE void load_matrices(u32 (&words)[4], u32 row) {
  emulator::load_matrices(Transposed, words, row);
}
