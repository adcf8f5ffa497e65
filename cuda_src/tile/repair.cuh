// Recomputes, in plain arithmetic and from the operands as the caller gave them, the sums that came out non-finite.
// A fast route may turn an infinity into NaN, or overflow where plain arithmetic does not; this makes either right.
#pragma once
#include "operand/gather.cuh"
#include "tile/vocabulary.cuh"

// `probe`, or NaN if a sum is not finite.
CK_DEVICE float poison(float sum, float probe) { return fma(sum, 0.f, probe); }
CK_DEVICE float poison(Complex<float> sum, float probe) { return poison(sum.re, poison(sum.im, probe)); }

template <class Sum, int Count>
CK_DEVICE float poison(const Array<Sum, Count>& sums, float probe) {
#pragma unroll
  for (int i = 0; i < Count; ++i) probe = poison(sums[i], probe);
  return probe;
}

template <class Sum, class Index, class Operands, bool ConjugateW, class Element = Sum>
struct Repair {
  i64 rows, columns;
  Operands operands;

  // `place(i)` gives the row and the column of sum i, and `terms()` the first term and the end. Where the terms are
  // no one run, it gives instead a function that passes each to its argument, until that returns false.
  template <int Count, class Place, class Terms>
  CK_DEVICE void apply(Array<Sum, Count>& sums, Index batch, Place place, Terms terms) const {
    if (poison(sums, 0) == 0) return;
    // Registers cannot be indexed, so the sums file past the first place.
#pragma unroll 1
    for (int i = 0; i < Count; ++i) {
      Sum sum = sums[0];
      const Array<Index, 2> at = place(i);
      if (poison(sum, 0) != 0 && at[0] < Index(rows) && at[1] < Index(columns)) sum = recomputed(batch, at, terms());
#pragma unroll
      for (int j = 1; j < Count; ++j) sums[j - 1] = sums[j];
      sums[Count - 1] = sum;
    }
  }

 private:
  CK_DEVICE Sum recomputed(Index batch, Array<Index, 2> at, Array<Index, 2> terms) const {
    return recomputed(batch, at, [&](auto add) {
#pragma unroll 1
      for (Index next = terms[0]; next < terms[1] && add(next);) ++next;
    });
  }

  template <class EachTerm>
  CK_DEVICE Sum recomputed(Index batch, Array<Index, 2> at, EachTerm each_term) const {
    const auto offsets = operands.batches.offsets(batch);
    const auto row = operands.rows.offsets(at[0]);
    Sum sum{};
    each_term([&](Index next) {
      const auto term = operands.terms.offsets(next);
      const Sum w = convert<Sum>(operands.template read_w<Element>(offsets[1], at[1], term));
      multiply_add(sum, operands.template read_x<Element>(offsets[0], row, term, Sum{}), ConjugateW ? conjugate(w) : w);
      return !is_nan(sum);
    });
    return sum;
  }
};
