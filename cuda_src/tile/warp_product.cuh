// One mma.sync step of 16 × 8 over 32 bytes of K, in any dtype that has float32 accumulators.
#pragma once
#include "arch/mma.cuh"
#include "tile/numbers.cuh"
#include "tile/slicing.cuh"

// A lane's Count words of an operand: 4 of the 16 rows, or 2 of the 8 columns.
template <class Element, int Count>
struct Fragment {
  u32 words[Count];
};

// float32 is split once, however many steps use it.
template <int Count>
struct Fragment<float, Count> {
  u32 high[Count], low[Count];
};

template <class Element, int Count>
CK_DEVICE Fragment<Element, Count> fragment_of(const u32 (&words)[Count]) {
  Fragment<Element, Count> found;
#pragma unroll
  for (int i = 0; i < Count; ++i)
    if constexpr (is_same<Element, float>) {
      const auto slices = Tf32::slices<2>(__uint_as_float(words[i]));
      found.high[i] = __float_as_uint(slices[0]);
      found.low[i] = __float_as_uint(slices[1]);
    } else {
      found.words[i] = words[i];
    }
  return found;
}

// The TF32 products of a few steps start from zero, the small ones first, and the ordinary cores accumulate them.
template <int Steps, int Products = 3>
CK_DEVICE void multiply_add(float (&accumulators)[4], const Fragment<float, 4> (&a)[Steps],
                            const Fragment<float, 2> (&b)[Steps]) {
  float partial[4] = {};
#pragma unroll
  for (int step = 0; step < (Products == 3 ? Steps : 0); ++step) {
    mma_tf32(partial, a[step].low, b[step].high);
    mma_tf32(partial, a[step].high, b[step].low);
  }
#pragma unroll
  for (int step = 0; step < Steps; ++step) mma_tf32(partial, a[step].high, b[step].high);
#pragma unroll
  for (int i = 0; i < 4; ++i) accumulators[i] += partial[i];
}

template <class Element>
CK_DEVICE void multiply_add(float (&accumulators)[4], const Fragment<Element, 4>& a, const Fragment<Element, 2>& b) {
  if constexpr (is_same<Element, float>)
    multiply_add<1>(accumulators, {a}, {b});
  else
    mma_pairs<Element::is_bfloat>(accumulators, a.words, b.words);
}
