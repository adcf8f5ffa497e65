// Where an element of the im2col matrix lies, if it does. Its line (a window) and its term (a tap of a channel) each
// come as an offset in elements and a position on each padded axis, and the element's are the sums of the two. A `Site`
// keeps of either what `locate` needs.
#pragma once
#include "operand/window.cuh"

// Zero padding, tested on all axes by one addition. For each pad a line needs its term to lie some way in from the
// window's end, and a term is some way in. Neither counts past the pad's length, so each pad takes a few bits of a
// word, under a guard bit that stays set where the need is met. The top bit says that the term exists.
template <class Index, int Rank>
struct ZeroEdges {
  using Place = Array<Index, 1 + Rank>;
  struct alignas(2 * sizeof(Index)) Site {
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

  CK_DEVICE Site line(const Place& place) const {
    u32 marks = Rank ? u32(guards) : 0;
#pragma unroll
    for (int i = 0; i < Rank; ++i) {
      marks -= u32(max(Index(axes[i].left) - place[1 + i], Index(0))) * u32(axes[i].left_unit);
      marks -= u32(max(place[1 + i] - Index(axes[i].last_inside), Index(0))) * u32(axes[i].right_unit);
    }
    return {place[0], marks};
  }

  CK_DEVICE Site term(const Place& place, bool exists) const {
    u32 marks = exists ? top : 0;
#pragma unroll
    for (int i = 0; i < Rank; ++i) {
      marks += u32(min(place[1 + i], Index(axes[i].left))) * u32(axes[i].left_unit);
      marks += u32(min(Index(axes[i].last_tap) - place[1 + i], Index(axes[i].right))) * u32(axes[i].right_unit);
    }
    return {place[0], marks};
  }

  CK_DEVICE bool locate(const Site& line, const Site& term, Index& offset) const {
    offset = line.offset + term.offset;
    return !(~(line.marks + term.marks) & (Rank ? u32(guards) | top : top));
  }
};

// Any boundary and any pad, an axis at a time. The offsets leave out the padded axes.
template <class Index, class Boundaries>
struct FoldedEdges {
  static constexpr int rank = Boundaries::size;
  using Place = Array<Index, 1 + rank>;
  struct Site {
    Place place;
    Index exists;
  };

  struct {
    i64 length, left, step;
  } axes[rank ? rank : 1];

  CK_DEVICE Site line(const Place& place) const { return {place, true}; }

  CK_DEVICE Site term(Place place, bool exists) const {
#pragma unroll
    for (int i = 0; i < rank; ++i) place[1 + i] -= Index(axes[i].left);
    return {place, exists};
  }

  CK_DEVICE bool locate(const Site& line, const Site& term, Index& offset) const {
    offset = line.place[0] + term.place[0];
    bool exists = term.exists;
#pragma unroll
    for (int i = 0; i < rank; ++i) {
      Index position = line.place[1 + i] + term.place[1 + i];
      exists &= fold(Boundary(Boundaries::at(i)), position, Index(axes[i].length));
      offset += position * Index(axes[i].step);
    }
    return exists;
  }
};
