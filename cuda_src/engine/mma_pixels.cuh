// A warp's products over pixels: the terms are pixels, and both operands lie in shared memory as 16-byte cells of
// channels (operand/cells.cuh). The sums are Rows × Columns tiles of 16 channels of x by 8 of dy. x's cells may lie
// anywhere from their pixel, whose place comes from a table; dy's cells are adjacent, and its pixels Pitch apart.
#pragma once
#include "tile/warp_product.cuh"

// 16-bit floats, transposed by ldmatrix.
template <class Element, int Rows, int Columns, int Pitch>
struct PixelSums {
  static constexpr int step = 32;          // pixels
  static constexpr u32 absent = 1u << 30;  // in the table: x reads as zeros, so that an inf there meets no term

  float sums[Rows][Columns][4];
  u32 cells[Rows];  // from a pixel to the cell that this lane reads

  // Which of a tile's cells a lane reads, from which byte, and the row that its sums 2 half and 2 half + 1 belong to.
  static CK_DEVICE int cell(int lane) { return lane / 8 % 2; }
  static CK_DEVICE int in_cell(int) { return 0; }
  static CK_DEVICE int row(int lane, int half) { return lane / 4 + 8 * half; }

  // `zeros` is a cell past every other. Places count from the start of shared memory.
  CK_DEVICE void add(const u32* table, u32 dy, u32 zeros, int lane) {
    const u32 base = shared_address(shared_memory());
    u32 b[Columns][4];
#pragma unroll
    for (int j = 0; j < Columns; ++j) load_matrices<true>(b[j], base + dy + lane * Pitch + 16 * j);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 pixel = base + table[16 * half + lane / 16 * 8 + lane % 8];
#pragma unroll
      for (int i = 0; i < Rows; ++i) {
        Fragment<Element, 4> a;
        load_matrices<true>(a.words, min(pixel + cells[i], base + zeros));
#pragma unroll
        for (int j = 0; j < Columns; ++j) multiply_add(sums[i][j], a, {{b[j][2 * half], b[j][2 * half + 1]}});
      }
    }
  }
};

// float32, which ldmatrix cannot transpose. A lane reads two adjacent channels of x. A load's four terms are every
// other pixel, which leaves the banks between them to the next cell.
template <int Rows, int Columns, int Pitch>
struct PixelSums<float, Rows, Columns, Pitch> {
  static constexpr int step = 16;
  static constexpr u32 absent = 0;  // any pixel will do, as non-finite sums are recomputed

  float sums[Rows][Columns][4];
  u32 cells[Rows];

  static CK_DEVICE int cell(int lane) { return lane / 8; }
  static CK_DEVICE int in_cell(int lane) { return lane / 4 % 2 * 8; }
  static CK_DEVICE int row(int lane, int half) { return lane / 4 * 2 + half; }

  CK_DEVICE void add(const u32* table, u32 dy, u32 zeros, int lane) {
    const char* x[2][2];
    Fragment<float, 2> b[Columns][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = 8 * half + lane % 4 * 2;
      const auto pixels = load<Vector<u32, 2>>(reinterpret_cast<const char*>(table + first));
      x[half][0] = shared_memory() + pixels[0], x[half][1] = shared_memory() + pixels[1];
      const char* const terms = shared_memory() + dy + first * Pitch + lane / 4 * 4;
#pragma unroll
      for (int j = 0; j < Columns; ++j)
        b[j][half] = fragment_of<float>({load<u32>(terms + 32 * j), load<u32>(terms + 32 * j + Pitch)});
    }
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      // The exit is never taken. It keeps the compiler from starting every load at once, which spills.
      if (Rows * Columns > 20 && i == Rows / 2 && !zeros) return;
      Fragment<float, 4> a[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto even = load<Vector<u32, 2>>(x[half][0] + cells[i]),
                   odd = load<Vector<u32, 2>>(x[half][1] + cells[i]);
        a[half] = fragment_of<float>({even[0], even[1], odd[0], odd[1]});
      }
#pragma unroll
      for (int j = 0; j < Columns; ++j) multiply_add(sums[i][j], a, b[j]);
    }
  }
};
