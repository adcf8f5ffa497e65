// Where an element of the im2col matrix lies, if it does. Its row (a window) and its k (a tap of a channel) each come
// as an offset in elements and an index on each padded axis, and the element's are the sums of the two. A `Position`
// keeps of either what `locate` needs.
#pragma once
#include "operand/window.cuh"

// Zero padding, tested on all axes by one addition. For each pad, a row needs its tap to lie some way in from the
// window's end, and a tap is some way in. Neither counts past the pad's length, so each pad takes a few bits of a word,
// under a guard bit that stays set where the need is met. The top bit says that k is within the sum.
template <class Index, int Rank>
struct ZeroEdges {
  using Offsets = Array<Index, 1 + Rank>;
  struct alignas(2 * sizeof(Index)) Position {
    Index offset;
    u32 marks;
  };
  static constexpr u32 top = 1u << 31;

  i64 guards;
  struct {
    i64 left, right;
    i64 last_inside;  // the last start of a window that keeps out of the right pad
    i64 last_tap;
    i64 left_unit, right_unit;  // each field's lowest bit
  } axes[Rank ? Rank : 1];

  CK_DEVICE Position of_row(const Offsets& offsets) const {
    u32 marks = Rank ? u32(guards) : 0;
#pragma unroll
    for (int i = 0; i < Rank; ++i) {
      marks -= u32(max(Index(axes[i].left) - offsets[1 + i], Index(0))) * u32(axes[i].left_unit);
      marks -= u32(max(offsets[1 + i] - Index(axes[i].last_inside), Index(0))) * u32(axes[i].right_unit);
    }
    return {offsets[0], marks};
  }

  CK_DEVICE Position of_k(const Offsets& offsets, bool exists) const {
    u32 marks = exists ? top : 0;
#pragma unroll
    for (int i = 0; i < Rank; ++i) {
      marks += u32(min(offsets[1 + i], Index(axes[i].left))) * u32(axes[i].left_unit);
      marks += u32(min(Index(axes[i].last_tap) - offsets[1 + i], Index(axes[i].right))) * u32(axes[i].right_unit);
    }
    return {offsets[0], marks};
  }

  CK_DEVICE bool locate(const Position& row, const Position& k, Index& offset) const {
    offset = row.offset + k.offset;
    return !(~(row.marks + k.marks) & (Rank ? u32(guards) | top : top));
  }
};

// Any boundary and any pad, an axis at a time. The offsets leave out the padded axes.
template <class Index, class Boundaries>
struct FoldedEdges {
  static constexpr int rank = Boundaries::size;
  using Offsets = Array<Index, 1 + rank>;
  struct Position {
    Offsets offsets;
    Index exists;
  };

  struct {
    i64 length, left, step;
  } axes[rank ? rank : 1];

  CK_DEVICE Position of_row(const Offsets& offsets) const { return {offsets, true}; }

  CK_DEVICE Position of_k(Offsets offsets, bool exists) const {
#pragma unroll
    for (int i = 0; i < rank; ++i) offsets[1 + i] -= Index(axes[i].left);
    return {offsets, exists};
  }

  CK_DEVICE bool locate(const Position& row, const Position& k, Index& offset) const {
    offset = row.offsets[0] + k.offsets[0];
    bool exists = k.exists;
#pragma unroll
    for (int i = 0; i < rank; ++i) {
      Index position = row.offsets[1 + i] + k.offsets[1 + i];
      exists &= fold(Boundary(Boundaries::at(i)), position, Index(axes[i].length));
      offset += position * Index(axes[i].step);
    }
    return exists;
  }
};
