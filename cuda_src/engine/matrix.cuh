// The engine of matrix instructions, NVIDIA's or AMD's (kernels/product_tiled.cu says what an engine is).
//
// A warp covers its warp_rows × warp_columns with blocks of the instruction's shape, and a step is the instruction's
// K. Every address follows from the instruction's layouts (arch/matrix.cuh).
#pragma once
#include "arch/matrix.cuh"
#include "tile/panel.cuh"

// Reads a warp's Blocks fragments of one operand from a panel, which lies as the operand does.
template <class Instruction, class T, class Fragment, int Blocks, int Rows, int Depth, bool KMajor>
struct FragmentReader {
  static constexpr int size = sizeof(T), words = Fragment::values * size / 4;
  // ldmatrix reads four words of each lane at once, and transposes 16-bit elements.
  static constexpr bool by_matrices = Instruction::loads_matrices && (KMajor || size == 2) && Blocks * words % 4 == 0;

  // The bytes of a panel's row that are wanted by the lanes that shared memory serves together.
  using Nearest = typename Fragment::Lanes::Lowest;
  static constexpr int wanted = KMajor          ? Nearest::count * Nearest::along * size
                                : Nearest::down ? Nearest::count * size
                                : by_matrices   ? 16
                                                : 32;
  using Panel = ::Panel<T, Rows, Depth, KMajor, (wanted < 16 ? 16 : wanted)>;
  using Fragments = Registers<T, Fragment>[Blocks];

  u32 own;

  CK_DEVICE FragmentReader(u32 first_row, u32 lane) {
    Coordinates at = Fragment::Lanes::of(lane);
    if constexpr (by_matrices) {
      at = of_word(lane / 8);
      (KMajor ? at.down : at.along) += lane % 8;
    }
    own = Panel::at(first_row + at.down, at.along);
  }

  CK_DEVICE void read(Fragments& fragments, char* ring, u32 panel, int step) const {
    const auto address = [&](Coordinates at) {
      return Panel::moved(ring, panel + own, at.down, step * Fragment::length + at.along);
    };
    if constexpr (by_matrices) {
#pragma unroll
      for (int first = 0; first < Blocks * words; first += 4) {
        u32 found[4];
        Instruction::template load_matrices<!KMajor>(found, address(of_word(first)));
#pragma unroll
        for (int i = 0; i < 4; ++i) memcpy(&fragments[(first + i) / words][(first + i) % words], &found[i], 4);
      }
    } else {
      constexpr int run = KMajor ? Fragment::run : 1;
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
  static CK_DEVICE constexpr Coordinates of_value(u32 block, u32 value) {
    const Coordinates at = Fragment::Values::of(value);
    return {block * Fragment::height + at.down, at.along};
  }

  static CK_DEVICE constexpr Coordinates of_word(u32 word) { return of_value(word / words, word % words * 4 / size); }
};

template <class Shape, class XLayout, class WLayout, class Instruction>
struct MatrixEngine {
  using Accumulator = typename Instruction::Accumulator;
  using D = typename Instruction::D;
  static constexpr int lanes = D::lanes, steps = Shape::tile_k / Instruction::A::length;
  static constexpr int down = Shape::warp_rows / D::height, across = Shape::warp_columns / D::length;

  using XReader = FragmentReader<Instruction, typename Instruction::X, typename Instruction::A, down, Shape::tile_rows,
                                 Shape::tile_k, XLayout::k_major>;
  using WReader = FragmentReader<Instruction, typename Instruction::W, typename Instruction::B, across,
                                 Shape::tile_columns, Shape::tile_k, WLayout::k_major>;
  using XPanel = typename XReader::Panel;
  using WPanel = typename WReader::Panel;

  static constexpr int run_bytes = D::run * sizeof(Accumulator), run = run_bytes > 16 ? 1 : D::run, flip = 0;
  using Run = Vector<Accumulator, run>;
  using Totals = TotalsMatrix<Accumulator, Shape,
                              (run_bytes > 16                         ? 16
                               : D::length * sizeof(Accumulator) < 64 ? 32
                                                                      : 64)>;

  struct Fragments {
    typename XReader::Fragments x;
    typename WReader::Fragments w;
  };
  struct Accumulators {
    Accumulator blocks[down][across][D::values];
  };
  static constexpr int own_accumulators = down * across * D::values;

  XReader x;
  WReader w;
  Coordinates first;  // of this lane's accumulators

  CK_DEVICE MatrixEngine(u32 warp_row, u32 warp_column, u32 lane)
      : x(warp_row, lane),
        w(warp_column, lane),
        first{warp_row + D::Lanes::of(lane).down, warp_column + D::Lanes::of(lane).along} {}

  CK_DEVICE Fragments read(char* ring, u32 x_panel, u32 w_panel, int step) const {
    Fragments fragments;
    w.read(fragments.w, ring, w_panel, step);
    x.read(fragments.x, ring, x_panel, step);
    return fragments;
  }

  static CK_DEVICE void multiply(Accumulators& accumulators, const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < down; ++i)
#pragma unroll
      for (int j = 0; j < across; ++j) Instruction::multiply(accumulators.blocks[i][j], fragments.x[i], fragments.w[j]);
  }

  template <class Visit>
  CK_DEVICE void each_run(const Accumulators& accumulators, char* totals, Visit visit) const {
    const u32 own = Totals::at(first.down, first.along);
#pragma unroll
    for (int index = 0; index < own_accumulators; index += run) {
      const int block = index / D::values;
      Run found;
#pragma unroll
      for (int i = 0; i < run; ++i)
        found[i] = accumulators.blocks[block / across][block % across][index % D::values + i];
      visit(Totals::moved(totals, own, from_first(index).down, from_first(index).along), found);
    }
  }

 private:
  static CK_DEVICE constexpr Coordinates from_first(u32 index) {
    const Coordinates at = D::Values::of(index % D::values);
    return {index / D::values / across * D::height + at.down, index / D::values % across * D::length + at.along};
  }
};
