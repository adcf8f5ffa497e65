// mma.sync as instructions for the matrix engine (arch/matrix.cuh).
#pragma once
#include "arch/matrix.cuh"
#include "arch/mma.cuh"
#include "tile/numbers.cuh"
#include "tile/warp_product.cuh"

// 16 × 8 accumulators. Four lanes lie along a row, each with a register's worth of K, Quads times over.
template <class XElement, class WElement, class AccumulatorElement, int Quads>
struct Mma16x8 {
  using X = XElement;
  using W = WElement;
  using Accumulator = AccumulatorElement;
  static constexpr int run = sizeof(X) < 4 ? 4 / sizeof(X) : 1;
  using Lanes = Digits<Along<4, run>, Down<8>>;
  using A = Layout<Lanes, Digits<Along<run>, Down<2, 8>, Along<Quads, 4 * run>>>;
  using B = Layout<Lanes, Digits<Along<run>, Along<Quads, 4 * run>>>;
  using D = Layout<Digits<Along<4, 2>, Down<8>>, Digits<Along<2>, Down<2, 8>>>;
  static constexpr bool loads_matrices = sizeof(X) <= 4;

  template <bool Transposed>
  static CK_DEVICE void load_matrices(u32 (&words)[4], const char* row) {
    ::load_matrices<Transposed>(words, shared_address(row));
  }
};

template <class T>
struct MmaHalf : Mma16x8<T, T, float, 2> {
  static CK_DEVICE void multiply(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    mma_pairs<T::is_bfloat>(d, a, b);
  }
};

// The compiler converts a word of Bools once for all its uses.
template <class X, class W>
struct MmaBytes : Mma16x8<X, W, i32, 2> {
  static CK_DEVICE void multiply(i32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    u32 x[4], w[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = is_same<X, Bool> ? zeros_and_ones(a[i]) : a[i];
#pragma unroll
    for (int i = 0; i < 2; ++i) w[i] = is_same<W, Bool> ? zeros_and_ones(b[i]) : b[i];
    mma_bytes<is_same<X, i8>, is_same<W, i8>>(d, x, w);
  }
};

// K = 16 of float32, in a Scheme's slices. The compiler slices a fragment once for all its uses.
template <class Scheme>
struct MmaSlices : Mma16x8<float, float, float, 4> {
  static CK_DEVICE void multiply(float (&d)[4], const float (&a)[8], const float (&b)[4]) {
    const Fragment<Scheme, 4> x[2] = {sliced<4>(a), sliced<4>(a + 4)};
    const Fragment<Scheme, 2> w[2] = {sliced<2>(b), sliced<2>(b + 2)};
    multiply_slices(d, x, w);
  }

 private:
  template <int Count>
  static CK_DEVICE Fragment<Scheme, Count> sliced(const float* values) {
    u32 words[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) words[i] = __float_as_uint(values[i]);
    return Fragment<Scheme, Count>::of(words);
  }
};

// From sm_90 on.
template <int K>
struct MmaDouble : Mma16x8<double, double, double, K / 4> {
  static CK_DEVICE void multiply(double (&d)[4], const double (&a)[K / 2], const double (&b)[K / 4]) {
    mma<K>(d, a, b);
  }
};

struct MmaDouble8x8 : Symmetric<double, double, Layout<Digits<Along<4>, Down<8>>, Digits<Along<1>>>,
                                Layout<Digits<Along<4, 2>, Down<8>>, Digits<Along<2>>>> {
  static CK_DEVICE void multiply(double (&d)[2], const double (&a)[1], const double (&b)[1]) { mma_8x8(d, a[0], b[0]); }
};
