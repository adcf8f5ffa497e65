// MFMA as instructions for the matrix engine (arch/matrix.cuh).
#pragma once
#include "arch/matrix.cuh"
#include "arch/mfma.cuh"

using MfmaAccumulators = Layout<Digits<Along<16>, Down<4, 4>>, Digits<Down<4>>>;

// float16 and bfloat16.
template <class T>
struct Mfma : Symmetric<T, float, Layout<Digits<Down<16>, Along<4, 4>>, Digits<Along<4>>>, MfmaAccumulators> {
  static CK_DEVICE void multiply(float (&d)[4], const u32 (&a)[2], const u32 (&b)[2]) {
    mfma_pairs<T::is_bfloat>(d, a, b);
  }
};

template <class T, class AccumulatorLayout>
struct WideMfma : Symmetric<T, T, Layout<Digits<Down<16>, Along<4>>, Digits<Along<1>>>, AccumulatorLayout> {
  static CK_DEVICE void multiply(T (&d)[4], const T (&a)[1], const T (&b)[1]) { mfma(d, a[0], b[0]); }
};

template <>
struct Mfma<float> : WideMfma<float, MfmaAccumulators> {};
template <>
struct Mfma<double> : WideMfma<double, Layout<Digits<Along<16>, Down<4>>, Digits<Down<4, 4>>>> {};
