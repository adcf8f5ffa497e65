// AMD's wave-wide matrix instructions, on CDNA 2 and later: d += a · b, for M = N = 16. All 64 lanes of a wave make
// each call together. arch/amd_matrix.cuh says where their values lie.
#pragma once
#include "arch/base.cuh"

template <class T>
using Quad __attribute__((vector_size(4 * sizeof(T)))) = T;

template <class T, class Product>
CK_DEVICE void update_quad(T (&d)[4], Product product) {
  const Quad<T> accumulators = product(Quad<T>{d[0], d[1], d[2], d[3]});
#pragma unroll
  for (int i = 0; i < 4; ++i) d[i] = accumulators[i];
}

// K = 16 in float16 or bfloat16, two to a word.
template <bool Bfloat>
CK_DEVICE void mfma_pairs(float (&d)[4], const u32 (&a)[2], const u32 (&b)[2]) {
  update_quad(d, [&](Quad<float> accumulators) {
    if constexpr (Bfloat)
      return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__builtin_bit_cast(Quad<short>, a),
                                                       __builtin_bit_cast(Quad<short>, b), accumulators, 0, 0, 0);
    else
      return __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(Quad<_Float16>, a),
                                                   __builtin_bit_cast(Quad<_Float16>, b), accumulators, 0, 0, 0);
  });
}

// K = 4, in full precision.
CK_DEVICE void mfma(float (&d)[4], float a, float b) {
  update_quad(
      d, [&](Quad<float> accumulators) { return __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, accumulators, 0, 0, 0); });
}

CK_DEVICE void mfma(double (&d)[4], double a, double b) {
  update_quad(
      d, [&](Quad<double> accumulators) { return __builtin_amdgcn_mfma_f64_16x16x4f64(a, b, accumulators, 0, 0, 0); });
}
