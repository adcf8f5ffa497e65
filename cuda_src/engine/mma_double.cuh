// The engine of float64 and complex128 on the tensor cores (kernels/product_tiled.cu says what an engine is).
//
// A warp covers its warp_rows × warp_columns with the instruction's blocks of 16 × 8, and a real step is mma_terms
// terms. A complex block has 8 rows, their real sums above their imaginary ones, and a step is 4 terms: it takes
// (re, im) of x times re of w, and (-im, re) times im. Those are the four products of plain arithmetic and no others,
// so a NaN or an infinity goes no further than it does there.
#pragma once
#include "arch/mma.cuh"
#include "tile/numbers.cuh"
#include "tile/panel.cuh"

template <class Shape, class XLayout, class WLayout>
struct MmaDoubleEngine {
  using T = typename Shape::Element;
  static constexpr int mma_terms = Shape::mma_terms, step_terms = is_complex<T> ? 4 : mma_terms;
  static constexpr int steps = Shape::tile_terms / step_terms, quads = step_terms / 4;
  static constexpr int halves = is_complex<T> ? 1 : 2;  // of a block, each 8 rows of x
  static constexpr int down = Shape::warp_rows / (8 * halves), across = Shape::warp_columns / 8;

  // A panel lies as its operand does. Shared memory serves 4 terms of 4 lines at once, or of 2 complex ones.
  // Lines that do not fill 128 bytes cannot be permuted, and are padded.
  template <int Lines, bool TermsAdjacent, bool Padded = !TermsAdjacent && Lines * sizeof(T) % 128 != 0>
  using PanelOf = Panel<T, Lines, Shape::tile_terms, TermsAdjacent,
                        Padded          ? 128
                        : TermsAdjacent ? 4 * sizeof(T)
                                        : 32,
                        Padded ? 32 : 0>;
  using XPanel = PanelOf<Shape::tile_rows, XLayout::terms_adjacent>;
  using WPanel = PanelOf<Shape::tile_columns, WLayout::terms_adjacent>;
  using Totals = TotalsMatrix<T, Shape, is_complex<T> ? 16 : 64>;
  using Run = Vector<T, 16 / sizeof(T)>;
  static constexpr int flip = 0;

  struct Factors {
    T x[down][halves * quads], w[across][quads];
  };
  struct Sums {
    double blocks[down][across][4];
  };

  u32 x_at, w_at, totals_at;

  CK_DEVICE MmaDoubleEngine(u32 warp_row, u32 warp_column, u32 lane)
      : x_at(XPanel::at(warp_row + lane / 4, lane % 4)),
        w_at(WPanel::at(warp_column + lane / 4, lane % 4)),
        totals_at(Totals::at(warp_row + lane / 4, warp_column + lane % 4 * 2)) {}

  CK_DEVICE Factors read(char* ring, u32 x_panel, u32 w_panel, int step) const {
    Factors factors;
#pragma unroll
    for (int quad = 0; quad < quads; ++quad) {
      const int term = step * step_terms + 4 * quad;
#pragma unroll
      for (int j = 0; j < across; ++j) factors.w[j][quad] = element(WPanel::moved(ring, w_panel + w_at, 8 * j, term));
#pragma unroll
      for (int i = 0; i < halves * down; ++i)
        factors.x[i / halves][halves * quad + i % halves] = element(XPanel::moved(ring, x_panel + x_at, 8 * i, term));
    }
    return factors;
  }

  static CK_DEVICE void multiply(Sums& sums, const Factors& factors) {
#pragma unroll
    for (int i = 0; i < down; ++i) multiply_row(sums.blocks[i], factors.x[i], factors.w);
  }

  template <class Visit>
  CK_DEVICE void each_run(const Sums& sums, char* totals, Visit visit) const {
#pragma unroll
    for (int i = 0; i < down; ++i)
#pragma unroll
      for (int j = 0; j < 2 * across; ++j) {
        const auto& block = sums.blocks[i][j / 2];
        const int which = j % 2, column = j / 2 * 8;
        if constexpr (is_complex<T>)
          visit(Totals::moved(totals, totals_at, 8 * i, column + which), Run{{{{block[which], block[2 + which]}}}});
        else
          visit(Totals::moved(totals, totals_at, 16 * i + 8 * which, column),
                Run{{{block[2 * which], block[2 * which + 1]}}});
      }
  }

 private:
  static CK_DEVICE void multiply_row(double (&blocks)[across][4], const T (&x)[halves * quads],
                                     const T (&w)[across][quads]) {
    if constexpr (!is_complex<T>) {
#pragma unroll
      for (int j = 0; j < across; ++j) mma<mma_terms>(blocks[j], x, w[j]);
    } else {
      static_assert(mma_terms == 8);
      const auto [re, im] = x[0];
      const double turned[4] = {re, im, Shape::conjugate_w ? im : negated(im), Shape::conjugate_w ? negated(re) : re};
#pragma unroll
      for (int j = 0; j < across; ++j) mma<8>(blocks[j], turned, {w[j][0].re, w[j][0].im});
    }
  }

  static CK_DEVICE T element(const char* address) { return *reinterpret_cast<const T*>(address); }

  // On the integer units, since float64 arithmetic would take time from the tensor cores.
  static CK_DEVICE double negated(double value) { return bit_cast<double>(bit_cast<u64>(value) ^ 1ull << 63); }
};
