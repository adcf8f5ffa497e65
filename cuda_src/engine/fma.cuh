// The engine of ordinary multiply-adds, for any card (kernels/product_tiled.cu says what an engine is).
//
// Each 32 threads lie 4 down by 8 across their warp_rows × warp_columns, or fewer across few columns. A step is one
// element of K: a thread reads 16-byte vectors of neighbouring rows from both panels, and adds their outer product.
#pragma once
#include "tile/panel.cuh"
#include "tile/vocabulary.cuh"

template <class Shape>
struct FmaEngine {
  using T = typename Shape::Accumulator;
  static constexpr int lanes = 32;  // they exchange nothing, so a wider wave is simply two such groups
  static constexpr int width = 16 / sizeof(T), steps = Shape::tile_k;
  static constexpr int across = Shape::warp_columns < 8 * width ? Shape::warp_columns / width : 8,
                       down = lanes / across;
  static constexpr int rows = Shape::warp_rows / down, columns = Shape::warp_columns / across;  // of a thread
  static_assert(rows % width == 0 && columns % width == 0);

  // Whatever an operand's layout, a panel's rows are adjacent. The padding serves the copies that transpose.
  using XPanel = Panel<T, Shape::tile_rows, Shape::tile_k, false, 128, 16>;
  using WPanel = Panel<T, Shape::tile_columns, Shape::tile_k, false, 128, 16>;
  using Totals = TotalsMatrix<T, Shape, 64, width>;
  using Run = Vector<T, width>;
  // Vectors fix their elements' register banks. In order, each accumulator would share a bank with its w, and wait.
  static constexpr int flip = sizeof(T) == 4;

  struct Fragments {
    Run x[rows / width], w[columns / width];
  };
  struct Accumulators {
    Run runs[rows][columns / width];
  };

  u32 row, column;

  // Shared memory serves 16 lanes' vectors at once, not 8, where lanes 1 or 2 apart ask for the same one.
  CK_DEVICE FmaEngine(u32 warp_row, u32 warp_column, u32 lane)
      : row(warp_row + (lane / (2 * across) * 2 + lane % 2) * width), column(warp_column + lane / 2 % across * width) {}

  CK_DEVICE Fragments read(char* ring, u32 x_panel, u32 w_panel, int step) const {
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < rows / width; ++i)
      fragments.x[i] = load<Run>(XPanel::moved(ring, x_panel + XPanel::at(row, 0), down * width * i, step));
#pragma unroll
    for (int j = 0; j < columns / width; ++j)
      fragments.w[j] = load<Run>(WPanel::moved(ring, w_panel + WPanel::at(column, 0), across * width * j, step));
    return fragments;
  }

  static CK_DEVICE void multiply(Accumulators& accumulators, const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < rows; ++i)
#pragma unroll
      for (int index = 0; index < columns; ++index) {
        const int j = i % 2 ? columns - 1 - index : index;  // back and forth, so that one factor is always reused
        const T w = fragments.w[j / width][j % width];
        multiply_add(accumulators.runs[i][j / width][j % width ^ flip], fragments.x[i / width][i % width],
                     Shape::conjugate_w ? conjugate(w) : w);
      }
#pragma unroll
    for (int i = 0; i < rows * columns / width; ++i) settle(accumulators.runs[i % rows][i / rows].values);
  }

  template <class Visit>
  CK_DEVICE void each_run(const Accumulators& accumulators, char* totals, Visit visit) const {
    const u32 own = Totals::at(row, column);
#pragma unroll
    for (int i = 0; i < rows; ++i)
#pragma unroll
      for (int j = 0; j < columns / width; ++j)
        visit(Totals::moved(totals, own, i / width * down * width + i % width, across * width * j),
              accumulators.runs[i][j]);
  }
};
