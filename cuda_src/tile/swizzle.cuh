// Tiles in shared memory as TMA writes them and wgmma reads them.
#pragma once
#include "arch/hopper.cuh"

// Lines of Width bytes (32, 64 or 128), whose 16-byte cells are permuted so that a column touches every bank.
template <int Width>
struct Swizzle {
  static_assert(Width == 32 || Width == 64 || Width == 128);

  // `offset` counts from an address aligned to eight lines.
  static CK_DEVICE u32 apply(u32 offset) { return offset ^ (offset >> 7 & (Width / 16 - 1)) << 4; }

  static CK_DEVICE u64 descriptor(u32 address, u32 leading_bytes) {
    constexpr u64 mode = Width == 128 ? 1 : Width == 64 ? 2 : 3, eight_lines = 8 * Width;
    return (address & 0x3ffff) >> 4 | leading_bytes >> 4 << 16 | eight_lines >> 4 << 32 | mode << 62;
  }
};

// Lines × Terms elements of an operand. A line is a row of x or a column of the result, a term a step of the sum.
// Each line's terms are adjacent. With BoxLines the tile is transposed: it is boxes, in which each term's lines are.
template <class Element, int Lines, int Terms, int BoxLines>
struct OperandTile {
  static constexpr bool transposed = BoxLines > 0;
  static constexpr int lines = Lines, line_bytes = Terms * sizeof(Element), bytes = Lines * line_bytes;
  static constexpr int box_lines = transposed ? BoxLines : Lines;
  static constexpr int run_bytes = transposed ? BoxLines * sizeof(Element) : line_bytes;  // of adjacent elements
  static constexpr int step_terms = 32 / sizeof(Element), steps = Terms / step_terms;     // a step is one wgmma
  static_assert(Lines % box_lines == 0);

  static CK_DEVICE u64 descriptor(u32 address) {
    return Swizzle<run_bytes>::descriptor(address, transposed ? box_lines * line_bytes : 16);
  }

  // Where an element lies.
  static CK_DEVICE u32 offset(u32 line, u32 term) {
    if constexpr (transposed)
      return line / box_lines * box_lines * line_bytes +
             Swizzle<run_bytes>::apply(term * run_bytes + line % box_lines * sizeof(Element));
    else
      return Swizzle<line_bytes>::apply(line * line_bytes + term * sizeof(Element));
  }

  // offset(line + lines, term + terms), given `own` = offset(line, term), where the two additions carry nowhere.
  // The swizzle is an XOR, so known steps cost at most one instruction.
  static CK_DEVICE u32 moved(u32 own, u32 lines, u32 terms) {
    const u32 step = offset(lines, terms), cells = run_bytes - 1;
    return (own ^ (step & cells)) + (step & ~cells);
  }

  // What to add to a descriptor to move it.
  static CK_DEVICE constexpr u32 shift(int line, int step) {
    return (line * line_bytes + step * (transposed ? run_bytes * step_terms : 32)) >> 4;
  }
};
