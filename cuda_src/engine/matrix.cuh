// The engine of matrix instructions, NVIDIA's or AMD's (kernels/product_tiled.cu says what an engine is).
//
// A warp covers its warp_rows × warp_columns with blocks of the instruction's shape, and a step is the instruction's
// terms. Every address follows from the instruction's layouts (arch/matrix.cuh).
#pragma once
#include "arch/matrix.cuh"
#include "tile/panel.cuh"

// Reads a warp's Blocks fragments of one operand from a panel, which lies as the operand does.
template <class Instruction, class T, class Fragment, int Blocks, int Lines, int Terms, bool TermsAdjacent>
struct FragmentReader {
  static constexpr int size = sizeof(T), words = Fragment::values * size / 4;
  // ldmatrix reads four words of each lane at once, and transposes 16-bit elements.
  static constexpr bool by_matrices =
      Instruction::loads_matrices && (TermsAdjacent || size == 2) && Blocks * words % 4 == 0;

  // The bytes of a panel's row that are wanted by the lanes that shared memory serves together.
  using Nearest = typename Fragment::Lanes::Lowest;
  static constexpr int wanted = TermsAdjacent   ? Nearest::count * Nearest::along * size
                                : Nearest::down ? Nearest::count * size
                                : by_matrices   ? 16
                                                : 32;
  using Panel = ::Panel<T, Lines, Terms, TermsAdjacent, (wanted < 16 ? 16 : wanted)>;
  using Fragments = Registers<T, Fragment>[Blocks];

  u32 own;

  CK_DEVICE FragmentReader(u32 first_line, u32 lane) {
    Spot spot = Fragment::Lanes::of(lane);
    if constexpr (by_matrices) {
      spot = of_word(lane / 8);
      (TermsAdjacent ? spot.down : spot.along) += lane % 8;
    }
    own = Panel::at(first_line + spot.down, spot.along);
  }

  CK_DEVICE void read(Fragments& fragments, char* ring, u32 panel, int step) const {
    const auto address = [&](Spot spot) {
      return Panel::moved(ring, panel + own, spot.down, step * Fragment::length + spot.along);
    };
    if constexpr (by_matrices) {
#pragma unroll
      for (int first = 0; first < Blocks * words; first += 4) {
        u32 found[4];
        Instruction::template load_matrices<!TermsAdjacent>(found, address(of_word(first)));
#pragma unroll
        for (int i = 0; i < 4; ++i) memcpy(&fragments[(first + i) / words][(first + i) % words], &found[i], 4);
      }
    } else {
      constexpr int run = TermsAdjacent ? Fragment::run : 1;
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
        Vector<T, run> runs[Fragment::values / run];
#pragma unroll
        for (int i = 0; i < Fragment::values; i += run) {
          const char* const from = address(of_value(block, i));
          if constexpr (size < 4)
            runs[i / run] = load<Vector<T, run>>(from);
          else
            fragments[block][i] = *reinterpret_cast<const T*>(from);
        }
        if constexpr (size < 4) memcpy(fragments[block], runs, sizeof(runs));
      }
    }
  }

 private:
  static CK_DEVICE constexpr Spot of_value(u32 block, u32 value) {
    const Spot spot = Fragment::Values::of(value);
    return {block * Fragment::height + spot.down, spot.along};
  }

  static CK_DEVICE constexpr Spot of_word(u32 word) { return of_value(word / words, word % words * 4 / size); }
};

template <class Shape, class XLayout, class WLayout, class Instruction>
struct MatrixEngine {
  using Sum = typename Instruction::Sum;
  using D = typename Instruction::D;
  static constexpr int lanes = D::lanes, steps = Shape::tile_terms / Instruction::A::length;
  static constexpr int down = Shape::warp_rows / D::height, across = Shape::warp_columns / D::length;

  using XReader = FragmentReader<Instruction, typename Instruction::X, typename Instruction::A, down, Shape::tile_rows,
                                 Shape::tile_terms, XLayout::terms_adjacent>;
  using WReader = FragmentReader<Instruction, typename Instruction::W, typename Instruction::B, across,
                                 Shape::tile_columns, Shape::tile_terms, WLayout::terms_adjacent>;
  using XPanel = typename XReader::Panel;
  using WPanel = typename WReader::Panel;

  static constexpr int run_bytes = D::run * sizeof(Sum), run = run_bytes > 16 ? 1 : D::run, flip = 0;
  using Run = Vector<Sum, run>;
  using Totals = TotalsMatrix<Sum, Shape, (run_bytes > 16 ? 16 : D::length * sizeof(Sum) < 64 ? 32 : 64)>;

  struct Factors {
    typename XReader::Fragments x;
    typename WReader::Fragments w;
  };
  struct Sums {
    Sum blocks[down][across][D::values];
  };
  static constexpr int own_sums = down * across * D::values;

  XReader x;
  WReader w;
  Spot first;  // of this lane's sums

  CK_DEVICE MatrixEngine(u32 warp_row, u32 warp_column, u32 lane)
      : x(warp_row, lane),
        w(warp_column, lane),
        first{warp_row + D::Lanes::of(lane).down, warp_column + D::Lanes::of(lane).along} {}

  CK_DEVICE Factors read(char* ring, u32 x_panel, u32 w_panel, int step) const {
    Factors factors;
    w.read(factors.w, ring, w_panel, step);
    x.read(factors.x, ring, x_panel, step);
    return factors;
  }

  static CK_DEVICE void multiply(Sums& sums, const Factors& factors) {
#pragma unroll
    for (int i = 0; i < down; ++i)
#pragma unroll
      for (int j = 0; j < across; ++j) Instruction::multiply(sums.blocks[i][j], factors.x[i], factors.w[j]);
  }

  template <class Visit>
  CK_DEVICE void each_run(const Sums& sums, char* totals, Visit visit) const {
    const u32 own = Totals::at(first.down, first.along);
#pragma unroll
    for (int sum = 0; sum < own_sums; sum += run) {
      const int block = sum / D::values;
      Run found;
#pragma unroll
      for (int i = 0; i < run; ++i) found[i] = sums.blocks[block / across][block % across][sum % D::values + i];
      visit(Totals::moved(totals, own, from_first(sum).down, from_first(sum).along), found);
    }
  }

  // Where in the tile one of this lane's sums lies.
  CK_DEVICE Spot spot(u32 sum) const {
    return {first.down + from_first(sum).down, first.along + from_first(sum).along};
  }

 private:
  static CK_DEVICE constexpr Spot from_first(u32 sum) {
    const Spot spot = D::Values::of(sum % D::values);
    return {sum / D::values / across * D::height + spot.down, sum / D::values % across * D::length + spot.along};
  }
};
