// One mma.sync step of 16 × 8 over 32 bytes of K, in any dtype that has float32 accumulators.
#pragma once
#include "arch/mma.cuh"
#include "tile/numbers.cuh"
#include "tile/slicing.cuh"

// A lane's Count words of an operand: 4 of the 16 rows, or 2 of the 8 columns. They are sliced once for all their uses.
template <class Scheme, int Count>
struct Fragment {
  u32 slices[Scheme::slices][Count];
};

template <class Scheme, int Count>
CK_DEVICE Fragment<Scheme, Count> fragment_of(const u32 (&words)[Count]) {
  Fragment<Scheme, Count> found;
#pragma unroll
  for (int i = 0; i < Count; ++i)
    if constexpr (Scheme::is_sliced) {
      const auto slices = Scheme::Slicing::template slices<Scheme::slices>(__uint_as_float(words[i]));
#pragma unroll
      for (int slice = 0; slice < Scheme::slices; ++slice) found.slices[slice][i] = __float_as_uint(slices[slice]);
    } else {
      found.slices[0][i] = words[i];
    }
  return found;
}

// The slices' products of a few steps start from zero, and the ordinary cores accumulate them.
template <class Scheme, int Steps>
CK_DEVICE void multiply_slices(float (&accumulators)[4], const Fragment<Scheme, 4> (&a)[Steps],
                               const Fragment<Scheme, 2> (&b)[Steps]) {
  float partial[4] = {};
  each_slice_product<Scheme>(Steps, [&](int step, int a_slice, int b_slice, bool) {
    mma_tf32(partial, a[step].slices[a_slice], b[step].slices[b_slice]);
  });
#pragma unroll
  for (int i = 0; i < 4; ++i) accumulators[i] += partial[i];
}

template <class Element, class Scheme>
CK_DEVICE void multiply_fragments(float (&accumulators)[4], const Fragment<Scheme, 4>& a,
                                  const Fragment<Scheme, 2>& b) {
  if constexpr (Scheme::is_sliced)
    multiply_slices<Scheme, 1>(accumulators, {a}, {b});
  else
    mma_pairs<Element::is_bfloat>(accumulators, a.slices[0], b.slices[0]);
}
