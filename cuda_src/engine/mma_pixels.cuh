// A warp's products with K running over pixels. Both operands lie in shared memory as 16-byte vectors of channels
// (operand/vector_tile.cuh). The accumulators are Rows × Columns tiles of 16 channels of x by 8 of dy. x's vectors may
// lie anywhere from their pixel, whose offset comes from a table; dy's are adjacent, and its pixels Pitch apart.
#pragma once
#include "tile/warp_product.cuh"

// 16-bit floats, transposed by ldmatrix.
template <class Element, class Scheme, int Rows, int Columns, int Pitch>
struct PixelMma {
  static constexpr int step = 32;          // pixels
  static constexpr u32 absent = 1u << 30;  // in the table: x reads as zeros, so that an inf there meets no product

  float accumulators[Rows][Columns][4];
  u32 vector_offsets[Rows];  // from a pixel to the vector that this lane reads

  // Which of a tile's vectors a lane reads, from which byte, and the row that its accumulators 2 half and 2 half + 1
  // belong to.
  static CK_DEVICE int vector(int lane) { return lane / 8 % 2; }
  static CK_DEVICE int in_vector(int) { return 0; }
  static CK_DEVICE int row(int lane, int half) { return lane / 4 + 8 * half; }

  // `zeros` is a vector past every other. Offsets count from the start of shared memory.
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
        u32 a[4];
        load_matrices<true>(a, min(pixel + vector_offsets[i], base + zeros));
#pragma unroll
        for (int j = 0; j < Columns; ++j)
          mma_pairs<Element::is_bfloat>(accumulators[i][j], a, {b[j][2 * half], b[j][2 * half + 1]});
      }
    }
  }
};

// float32, which ldmatrix cannot transpose. A lane reads two adjacent channels of x. A load's four K elements are every
// other pixel, which leaves the banks between them to the next vector.
template <class Scheme, int Rows, int Columns, int Pitch>
struct PixelMma<float, Scheme, Rows, Columns, Pitch> {
  static constexpr int step = 16;
  static constexpr u32 absent = 1u << 30;

  float accumulators[Rows][Columns][4];
  u32 vector_offsets[Rows];

  static CK_DEVICE int vector(int lane) { return lane / 8; }
  static CK_DEVICE int in_vector(int lane) { return lane / 4 % 2 * 8; }
  static CK_DEVICE int row(int lane, int half) { return lane / 4 * 2 + half; }

  CK_DEVICE void add(const u32* table, u32 dy, u32 zeros, int lane) {
    Vector<u32, 2> pixels[2];
    Fragment<Scheme, 2> b[Columns][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = 8 * half + lane % 4 * 2;
      pixels[half] = load<Vector<u32, 2>>(reinterpret_cast<const char*>(table + first));
      const char* const gradients = shared_memory() + dy + first * Pitch + lane / 4 * 4;
#pragma unroll
      for (int j = 0; j < Columns; ++j)
        b[j][half] = Fragment<Scheme, 2>::of({load<u32>(gradients + 32 * j), load<u32>(gradients + 32 * j + Pitch)});
    }
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      // The exit is never taken. It keeps the compiler from starting every load at once, which spills.
      if (Rows * Columns > 20 && i == Rows / 2 && !zeros) return;
      Fragment<Scheme, 4> a[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto even = load<Vector<u32, 2>>(shared_memory() + min(pixels[half][0] + vector_offsets[i], zeros)),
                   odd = load<Vector<u32, 2>>(shared_memory() + min(pixels[half][1] + vector_offsets[i], zeros));
        a[half] = Fragment<Scheme, 4>::of({even[0], even[1], odd[0], odd[1]});
      }
#pragma unroll
      for (int j = 0; j < Columns; ++j) multiply_slices(accumulators[i][j], a, b[j]);
    }
  }
};
