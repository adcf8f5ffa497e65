// One mma.sync step of 16 × 8 over 32 bytes of K, in any dtype that has float32 accumulators.
#pragma once
#include "arch/mma.cuh"
#include "tile/numbers.cuh"
#include "tile/slicing.cuh"

// The Scheme of words that an instruction takes as they are.
struct Unsliced {
  static constexpr bool is_sliced = false;
};

// A lane's Count words of an operand: 4 of the 16 rows, or 2 of the 8 columns. They are sliced once for all their uses.
template <class Scheme, int Count, bool Sliced = Scheme::is_sliced>
struct Fragment {
  u32 words[Count];

  static CK_DEVICE Fragment of(const u32 (&words)[Count]) { return bit_cast<Fragment>(words); }
};

// Where a word of a slice holds two terms, they are a lane's two of one row or column. That fills half an instruction.
template <class Scheme, int Count>
struct Fragment<Scheme, Count, true> {
  static constexpr int terms = Scheme::Slicing::terms, slice_words = Count / terms;
  u32 slices[Scheme::slices][slice_words];

  static CK_DEVICE Fragment of(const u32 (&words)[Count]) {
    Fragment found;
#pragma unroll
    for (int i = 0; i < slice_words; ++i) {
      Array<float, terms> values;
#pragma unroll
      for (int term = 0; term < terms; ++term) values[term] = __uint_as_float(words[i + term * slice_words]);
      const auto slices = Scheme::Slicing::slices(values);
#pragma unroll
      for (int slice = 0; slice < Scheme::slices; ++slice) found.slices[slice][i] = slices[slice];
    }
    return found;
  }
};

// The slices' products of a few steps start from zero, smallest first, and the ordinary cores accumulate them. An
// instruction in bfloat16 takes two: one product of two steps, or else two products of the one step.
template <class Scheme, int Steps>
CK_DEVICE void multiply_slices(float (&accumulators)[4], const Fragment<Scheme, 4> (&a)[Steps],
                               const Fragment<Scheme, 2> (&b)[Steps]) {
  constexpr int terms = Scheme::Slicing::terms;
  const auto x = [&](int n) -> auto& { return a[n % Steps].slices[Scheme::XSlices::at(n / Steps)]; };
  const auto w = [&](int n) -> auto& { return b[n % Steps].slices[Scheme::WSlices::at(n / Steps)]; };
  float partial[4] = {};
#pragma unroll
  for (int n = 0; n < Steps * Scheme::XSlices::size; n += terms)
    if constexpr (terms == 1)
      mma_tf32(partial, x(n), w(n));
    else
      mma_pairs<true>(partial, {x(n)[0], x(n)[1], x(n + 1)[0], x(n + 1)[1]}, {w(n)[0], w(n + 1)[0]});
#pragma unroll
  for (int i = 0; i < 4; ++i) accumulators[i] += partial[i];
}
