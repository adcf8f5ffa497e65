// How the tiled kernel's loaders move elements from global memory into a panel.
#pragma once
#include "tile/numbers.cuh"

constexpr int banks = 32;  // of shared memory, however many lanes a warp has

// How a K tile is cut into copies of `width` elements. Neighbouring threads copy along the operand's contiguous axis.
template <class Panel, class Layout>
struct CopyShape {
  static constexpr bool transposes = Layout::k_major != Panel::k_major;
  static constexpr int along = (Layout::k_major ? Panel::depth : Panel::rows) / Layout::width;
  // So many threads make neighbouring copies. Transposing, eight fill a sector and still fall in different banks.
  static constexpr int run = transposes ? 8 : along < banks ? along : banks;
  static_assert(along % run == 0 && (Layout::width == 1 || !transposes));
};

// A thread's copies of a K tile, each of `width` elements or of zeros, RowStep rows and KStep elements of K apart.
// Asynchronous copies move whole words and cannot convert, and not every card has them. Other copies are `held` in
// registers until they must land.
template <class Panel, class Layout, int RowStep, int KStep>
struct Copies {
  using From = typename Layout::Element;
  using To = typename Panel::Element;
  using Source = Vector<From, Layout::width>;
  static constexpr int rows = (Panel::rows + RowStep - 1) / RowStep, count = (Panel::depth + KStep - 1) / KStep * rows;
  static_assert(is_same<From, To> || (Layout::held && Layout::width == 1));

  u32 first;  // the first copy's offset in a panel
  bool idle;  // the panel has fewer copies than the block has threads
  Words<Source> held[count];

  CK_DEVICE void start(char* panel, int copy, const char* source, bool exists) {
    if constexpr (Layout::held) {
      held[copy] = {};
      if (exists) held[copy] = load<Words<Source>>(source);
    } else {
      copy_async_or_zero<sizeof(Source)>(target(panel, copy), source, exists);
    }
  }

  CK_DEVICE void land(char* panel) const {
    if (idle) return;
#pragma unroll
    for (int copy = 0; copy < count * Layout::held; ++copy)
      if constexpr (is_same<From, To>)
        store(target(panel, copy), held[copy]);
      else
        store(target(panel, copy), convert<To>(bit_cast<From>(held[copy])));
  }

  CK_DEVICE char* target(char* panel, int copy) const {
    return Panel::moved(panel, first, copy % rows * RowStep, copy / rows * KStep);
  }
};

// A K tile's copies may be issued in several pieces, with products between them.
struct Piece {
  int index, count;

  CK_DEVICE constexpr bool has(int copy, int copies) const { return copy * count / copies == index; }
  CK_DEVICE constexpr bool is_last() const { return index == count - 1; }
};
