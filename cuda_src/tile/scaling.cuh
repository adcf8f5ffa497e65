// Brings the rows of float32 operands into float16's range by powers of two, and takes their sums back.
// A row's peak is its largest finite magnitude (kernels/peaks.cu).
#pragma once
#include "tile/axes.cuh"

// Takes a peak to between 2^15 and 2^16. Both it and its inverse are normal numbers.
struct Scale {
  u32 inverse_bits;

  static CK_DEVICE Scale of(const char* peak) { return {max(load<u32>(peak) & 0x7f800000, 16u << 23) - (15u << 23)}; }

  CK_DEVICE float factor() const { return __uint_as_float((254u << 23) - inverse_bits); }
};

// Each of the two factors has half of the whole exponent, so that only the result can overflow or underflow.
CK_DEVICE float unscaled(float sum, Scale x, Scale w) {
  const u32 both = x.inverse_bits + w.inverse_bits, half = both >> 1 & 0x7f800000;
  return sum * __uint_as_float(half) * __uint_as_float(both - half);
}

// The peaks of a product's operands, by the rows and the columns of its result.
template <int BatchRank>
struct Peaks {
  const char *x, *w;
  Axes<i64, BatchRank, 2> batches;
  Axes<i32, 2, 1> rows;  // an image's pixels share a peak, and so do a channel's taps in a weight gradient

  CK_DEVICE Peaks at(int batch) const {
    const auto offsets = batches.offsets(batch);
    return {x + offsets[0], w + offsets[1], batches, rows};
  }

  CK_DEVICE Scale of_row(int row) const { return Scale::of(x + i64(rows.offsets(row)[0]) * sizeof(float)); }
  CK_DEVICE Scale of_column(int column) const { return Scale::of(w + i64(column) * sizeof(float)); }
};
