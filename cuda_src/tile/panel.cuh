// Matrices in shared memory that ordinary loads and stores reach with no bank conflict.
#pragma once
#include "tile/containers.cuh"

// Rows of Length elements. Where a warp reads Grain bytes from each of several rows, the grains in every 128 bytes are
// permuted by the row; Together neighbouring rows share a permutation. A grain of 128 leaves the job to Padding.
template <class T, int Rows, int Length, int Grain, int Together = 1, int Padding = 0>
struct SharedMatrix {
  static constexpr int pitch = Length * sizeof(T) + Padding, bytes = Rows * pitch;
  // Shorter rows are permuted within themselves, and those that share 128 bytes alike.
  static constexpr int span = pitch < 128 ? pitch : 128, grains = Grain < span ? span / Grain : 1;
  static_assert(grains == 1 || (pitch % span == 0 && 128 % span == 0));

  static CK_DEVICE constexpr u32 at(u32 row, u32 column) {
    return row * pitch + (column * u32(sizeof(T)) ^ row / (Together * (128 / span)) % grains * Grain);
  }

  // The address of an element some way on from the one at `base + offset`. Neither move may carry within the bits that
  // the permutation reads or changes. Constant moves cost a few XORs, and immediates for the rest. An offset that takes
  // in the matrix's own, a multiple of 128, keeps a loop over stages from holding each XOR in a register.
  static CK_DEVICE char* moved(char* base, u32 offset, u32 rows, u32 columns) {
    constexpr u32 permuted = (grains - 1) * Grain;
    return base + (offset ^ (at(rows, columns) & permuted)) + (at(rows, columns) & ~permuted);
  }
};

// A tile of totals. Read down its columns, it has a vector of padding a row; and rows under 128 bytes need nothing.
template <class T, class Shape, int Grain, int Together = 1>
using TotalsMatrix = SharedMatrix<T, Shape::tile_rows, Shape::tile_columns,
                                  Shape::rows_adjacent || Shape::tile_columns * sizeof(T) % 128 ? 128 : Grain, Together,
                                  Shape::rows_adjacent ? 16 : 0>;

// One operand's K tile in a stage. The rows of w's panel are the result's columns.
template <class T, int Rows, int Depth, bool KMajor, int Grain, int Padding = 0>
struct Panel {
  using Element = T;
  using Matrix = SharedMatrix<T, KMajor ? Rows : Depth, KMajor ? Depth : Rows, Grain, 1, Padding>;
  static constexpr int rows = Rows, depth = Depth, bytes = Matrix::bytes;
  static constexpr bool k_major = KMajor;

  static CK_DEVICE u32 at(u32 row, u32 k) { return KMajor ? Matrix::at(row, k) : Matrix::at(k, row); }

  static CK_DEVICE char* moved(char* base, u32 offset, u32 rows, u32 depth) {
    return KMajor ? Matrix::moved(base, offset, rows, depth) : Matrix::moved(base, offset, depth, rows);
  }
};
