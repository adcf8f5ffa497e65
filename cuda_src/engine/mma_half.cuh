// The engine of float16 and bfloat16 on mma.sync (kernels/product_tiled.cu says what an engine is).
//
// A step is 16 terms. One ldmatrix reads 16 lines of them: a block of x's rows, or two of w's columns.
#pragma once
#include "arch/mma.cuh"
#include "tile/numbers.cuh"
#include "tile/panel.cuh"

template <class Shape, class XLayout, class WLayout>
struct MmaHalfEngine {
  using T = typename Shape::Element;
  static constexpr int steps = Shape::tile_terms / 16, down = Shape::warp_rows / 16, across = Shape::warp_columns / 8;

  // A panel lies as its operand does, and ldmatrix transposes it if need be.
  using XPanel = Panel<T, Shape::tile_rows, Shape::tile_terms, XLayout::terms_adjacent, 16>;
  using WPanel = Panel<T, Shape::tile_columns, Shape::tile_terms, WLayout::terms_adjacent, 16>;
  using Totals = TotalsMatrix<float, Shape, 32>;
  using Run = Vector<float, 2>;
  static constexpr int flip = 0;

  struct Factors {
    u32 x[down][4], w[across / 2][4];
  };
  struct Sums {
    float blocks[down][across][4];
  };

  u32 x_at, w_at, totals_at;

  CK_DEVICE MmaHalfEngine(u32 warp_row, u32 warp_column, u32 lane)
      : x_at(matrix_row<XPanel>(warp_row + lane / 8 % 2 * 8, lane / 16 * 8, lane % 8)),
        w_at(matrix_row<WPanel>(warp_column + lane / 16 * 8, lane / 8 % 2 * 8, lane % 8)),
        totals_at(Totals::at(warp_row + lane / 4, warp_column + lane % 4 * 2)) {}

  CK_DEVICE Factors read(char* ring, u32 x_panel, u32 w_panel, int step) const {
    Factors factors;
    read_blocks<WPanel>(factors.w, ring, w_panel + w_at, step);
    read_blocks<XPanel>(factors.x, ring, x_panel + x_at, step);
    return factors;
  }

  static CK_DEVICE void multiply(Sums& sums, const Factors& factors) {
#pragma unroll
    for (int i = 0; i < down; ++i)
#pragma unroll
      for (int j = 0; j < across; ++j) {
        const u32* w = factors.w[j / 2] + j % 2 * 2;
        mma_pairs<T::is_bfloat>(sums.blocks[i][j], factors.x[i], {w[0], w[1]});
      }
  }

  template <class Visit>
  CK_DEVICE void each_run(const Sums& sums, char* totals, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * down; ++i)
#pragma unroll
      for (int j = 0; j < across; ++j) {
        const float* pair = sums.blocks[i / 2][j] + i % 2 * 2;
        visit(Totals::moved(totals, totals_at, 8 * i, 8 * j), Run{{{pair[0], pair[1]}}});
      }
  }

 private:
  // Of the 8 × 8 matrix that starts at this line and term.
  template <class Panel>
  static CK_DEVICE u32 matrix_row(u32 line, u32 term, u32 row) {
    return Panel::terms_adjacent ? Panel::at(line + row, term) : Panel::at(line, term + row);
  }

  template <class Panel, int Count>
  static CK_DEVICE void read_blocks(u32 (&words)[Count][4], char* ring, u32 own, int step) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      load_matrices<!Panel::terms_adjacent>(words[i], shared_address(Panel::moved(ring, own, 16 * i, 16 * step)));
  }
};
