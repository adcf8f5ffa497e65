// A warp's products with K running over pixels. Both operands lie in shared memory as 16-byte vectors of channels
// (operand/vector_tile.cuh). The accumulators are Rows × Columns tiles of 16 elements of x by 8 of dy. Each vector may
// lie anywhere from its pixel, whose offsets come from a table: a step's pixels in x, and then the same in dy.
#pragma once
#include "tile/warp_product.cuh"

// Offsets count from the start of shared memory.
template <class Sum, int Rows, int Columns>
struct PixelSums {
  static constexpr u32 absent = 1u << 30;  // in the table: the pixel reads as zeros

  Sum accumulators[Rows][Columns][4];
  u32 x_offsets[Rows], dy_offsets[Columns];  // from a pixel to what this lane reads of a tile
  u32 zeros;                                 // vectors past every other

  // Never true. An exit there keeps the compiler from starting the work of every row at once, which spills.
  CK_DEVICE bool stops_before(u32 row) const {
    constexpr int run = Rows * Columns <= 20 ? Rows : Rows > 8 ? 9 / Columns : Rows / 2;
    return row && row % run == 0 && zeros == row;
  }

  CK_DEVICE const char* at(u32 pixel, u32 offset) const { return shared_memory() + min(pixel + offset, zeros); }
};

// 16-bit floats, transposed by ldmatrix.
template <class Element, class Scheme, int Rows, int Columns>
struct PixelMma : PixelSums<float, Rows, Columns> {
  static constexpr int step = 32;  // pixels

  // The bytes that a lane reads first of a tile's rows and of its columns, and the row that its accumulators 2 half and
  // 2 half + 1 belong to.
  static CK_DEVICE int x_byte(int lane) { return lane / 8 % 2 * 16; }
  static CK_DEVICE int dy_byte(int) { return 0; }
  static CK_DEVICE int row(int lane, int half) { return lane / 4 + 8 * half; }

  CK_DEVICE void add(const u32* table, u32 stage, int lane) {
    const u32 base = shared_address(shared_memory()) + stage, zeros = shared_address(shared_memory()) + this->zeros;
    const u32 in_dy = base + table[step + lane];
    u32 b[Columns][4];
#pragma unroll
    for (int j = 0; j < Columns; ++j) load_matrices<true>(b[j], min(in_dy + this->dy_offsets[j], zeros));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 in_x = base + table[16 * half + lane / 16 * 8 + lane % 8];
#pragma unroll
      for (int i = 0; i < Rows; ++i) {
        u32 a[4];
        load_matrices<true>(a, min(in_x + this->x_offsets[i], zeros));
#pragma unroll
        for (int j = 0; j < Columns; ++j)
          mma_pairs<Element::is_bfloat>(this->accumulators[i][j], a, {b[j][2 * half], b[j][2 * half + 1]});
      }
    }
  }
};

// The same of float32 whose bfloat16 slices follow one another in the tile, so that it has no Element. One load of dy
// serves two column tiles.
template <class Scheme, int Rows, int Columns>
struct PixelMma<void, Scheme, Rows, Columns> : PixelSums<float, Rows, Columns> {
  static constexpr int step = 16;

  static CK_DEVICE int x_byte(int lane) { return lane / 8 % 2 * 16; }
  static CK_DEVICE int dy_byte(int lane) { return lane / 16 * 16; }
  static CK_DEVICE int row(int lane, int half) { return lane / 4 + 8 * half; }

  CK_DEVICE void add(const u32* table, u32 stage, int lane) {
    const u32 base = shared_address(shared_memory()) + stage, zeros = shared_address(shared_memory()) + this->zeros;
    const u32 in_x = base + table[lane / 16 * 8 + lane % 8], in_dy = base + table[step + lane % 16];
    Fragment<Scheme, 2> b[Columns + 1][2];
    u32 words[4];
#pragma unroll
    for (int j = 0; j < Columns; j += 2)
#pragma unroll
      for (int slice = 0; slice < Scheme::slices; ++slice) {
        load_matrices<true>(words, min(in_dy + this->dy_offsets[j], zeros) + 16 * slice);
#pragma unroll
        for (int n = 0; n < 4; ++n) b[j + n / 2][n % 2].slices[slice][0] = words[n];
      }
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      if (this->stops_before(i)) return;
      Fragment<Scheme, 4> a[2];
#pragma unroll
      for (int slice = 0; slice < Scheme::slices; ++slice) {
        load_matrices<true>(words, min(in_x + this->x_offsets[i], zeros) + 16 * slice);
#pragma unroll
        for (int n = 0; n < 4; ++n) a[n / 2].slices[slice][n % 2] = words[n];
      }
#pragma unroll
      for (int j = 0; j < Columns; ++j) multiply_slices(this->accumulators[i][j], a, b[j]);
    }
  }
};

// Wider floats, which ldmatrix cannot transpose. A lane reads two adjacent channels of x, at two adjacent pixels of
// eight. So a load's four K elements are every other pixel, which leaves the banks between them to the next vector.
template <class Element, int Rows, int Columns>
struct PixelPairs : PixelSums<Element, Rows, Columns> {
  static CK_DEVICE int x_byte(int lane) { return lane / 4 * 2 * sizeof(Element); }
  static CK_DEVICE int dy_byte(int lane) { return lane / 4 * sizeof(Element); }
  static CK_DEVICE int row(int lane, int half) { return lane / 4 * 2 + half; }

  static CK_DEVICE Array<u32, 2> pixels(const u32* eight, u32 stage, int lane) {
    const auto pair = load<Vector<u32, 2>>(reinterpret_cast<const char*>(eight + lane % 4 * 2));
    return {{stage + pair[0], stage + pair[1]}};
  }

  template <class T>
  CK_DEVICE Array<T, 4> x_values(const Array<u32, 2>& pixels, int i) const {
    const auto even = load<Vector<T, 2>>(this->at(pixels[0], this->x_offsets[i])),
               odd = load<Vector<T, 2>>(this->at(pixels[1], this->x_offsets[i]));
    return {{even[0], even[1], odd[0], odd[1]}};
  }

  template <class T>
  CK_DEVICE Array<T, 2> dy_values(const Array<u32, 2>& pixels, int j) const {
    return {{load<T>(this->at(pixels[0], this->dy_offsets[j])), load<T>(this->at(pixels[1], this->dy_offsets[j]))}};
  }
};

template <class Scheme, int Rows, int Columns>
struct PixelMma<float, Scheme, Rows, Columns> : PixelPairs<float, Rows, Columns> {
  static constexpr int step = 16;

  CK_DEVICE void add(const u32* table, u32 stage, int lane) {
    Array<u32, 2> in_x[2];
    Fragment<Scheme, 2> b[Columns][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      in_x[half] = this->pixels(table + 8 * half, stage, lane);
      const auto in_dy = this->pixels(table + step + 8 * half, stage, lane);
#pragma unroll
      for (int j = 0; j < Columns; ++j)
        b[j][half] = Fragment<Scheme, 2>::of(this->template dy_values<u32>(in_dy, j).values);
    }
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      if (this->stops_before(i)) return;
      Fragment<Scheme, 4> a[2];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        a[half] = Fragment<Scheme, 4>::of(this->template x_values<u32>(in_x[half], i).values);
#pragma unroll
      for (int j = 0; j < Columns; ++j) multiply_slices(this->accumulators[i][j], a, b[j]);
    }
  }
};

template <class Scheme, int Rows, int Columns>
struct PixelMma<double, Scheme, Rows, Columns> : PixelPairs<double, Rows, Columns> {
  static constexpr int step = 8;

  CK_DEVICE void add(const u32* table, u32 stage, int lane) {
    const auto in_x = this->pixels(table, stage, lane), in_dy = this->pixels(table + step, stage, lane);
    Array<double, 2> b[Columns];
#pragma unroll
    for (int j = 0; j < Columns; ++j) b[j] = this->template dy_values<double>(in_dy, j);
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      const auto a = this->template x_values<double>(in_x, i);
#pragma unroll
      for (int j = 0; j < Columns; ++j) mma<8>(this->accumulators[i][j], a.values, b[j].values);
    }
  }
};
