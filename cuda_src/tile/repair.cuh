// Recomputes by multiply-adds the sums that came out non-finite. Slices (tile/slicing.cuh) and the zeros of a banded or
// block-diagonal filter turn an infinity into NaN, and slices may overflow where plain arithmetic does not.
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

// `accumulator(i)` is a reference to each of Count accumulators, which becomes repaired(i, its value).
template <int Count, class Accumulator, class Repaired>
CK_DEVICE void repair_each(Accumulator accumulator, Repaired repaired) {
  // Registers cannot be indexed, so the accumulators rotate through the first one.
#pragma unroll 1
  for (int i = 0; i < Count; ++i) {
    const auto sum = repaired(i, accumulator(0));
#pragma unroll
    for (int j = 1; j < Count; ++j) accumulator(j - 1) = accumulator(j);
    accumulator(Count - 1) = sum;
  }
}

// Reads the operands as the caller gave them.
template <class Sum, class Index, class Operands, bool ConjugateW, class Element = Sum>
struct Repair {
  i64 rows, columns;
  Operands operands;

  // `position(i)` gives the row and the column of sum i, and `terms()` the first k and the end. Where those are no one
  // run, it gives instead a function that passes each k to its argument, until that returns false.
  template <int Count, class Position, class Terms>
  CK_DEVICE void apply(Array<Sum, Count>& sums, Index batch, Position position, Terms terms) const {
    if (poison(sums, 0) == 0) return;
    const auto repaired = [&](int i, Sum sum) {
      const Array<Index, 2> at = position(i);
      if (poison(sum, 0) != 0 && at[0] < Index(rows) && at[1] < Index(columns)) sum = recomputed(batch, at, terms());
      return sum;
    };
    repair_each<Count>([&](int i) -> Sum& { return sums[i]; }, repaired);
  }

 private:
  CK_DEVICE Sum recomputed(Index batch, Array<Index, 2> at, Array<Index, 2> terms) const {
    return recomputed(batch, at, [&](auto add) {
#pragma unroll 1
      for (Index k = terms[0]; k < terms[1] && add(k);) ++k;
    });
  }

  template <class EachTerm>
  CK_DEVICE Sum recomputed(Index batch, Array<Index, 2> at, EachTerm each_term) const {
    const auto offsets = operands.batches.offsets(batch);
    const auto row = operands.rows.offsets(at[0]);
    Sum sum{};
    each_term([&](Index k) {
      const auto term = operands.k_axes.offsets(k);
      const Sum w = convert<Sum>(operands.template read_w<Element>(offsets[1], at[1], term));
      multiply_add(sum, operands.template read_x<Element>(offsets[0], row, term, Sum{}), ConjugateW ? conjugate(w) : w);
      return !is_nan(sum);
    });
    return sum;
  }
};
