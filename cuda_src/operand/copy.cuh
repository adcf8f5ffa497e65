// How the tiled kernel's loaders move elements from global memory into a panel.
#pragma once
#include "tile/numbers.cuh"

constexpr int banks = 32;  // of shared memory, however many lanes a warp has

// A thread's Count copies of a round, each of `width` elements or of zeros in their place. Asynchronous copies move
// whole words and cannot convert, and not every card has them. Others are `held` in registers until they must land.
template <class Layout, class To, int Count>
struct Copies {
  using From = typename Layout::Element;
  using Source = Vector<From, Layout::width>;
  static_assert(is_same<From, To> || (Layout::held && Layout::width == 1));

  Words<Source> held[Count];

  CK_DEVICE void start(int copy, char* target, const char* source, bool exists) {
    if constexpr (Layout::held) {
      held[copy] = {};
      if (exists) held[copy] = load<Words<Source>>(source);
    } else {
      copy_async_or_zero<sizeof(Source)>(target, source, exists);
    }
  }

  // `target` gives a copy's place again.
  template <class Target>
  CK_DEVICE void land(Target target) const {
#pragma unroll
    for (int copy = 0; copy < Count * Layout::held; ++copy)
      if constexpr (is_same<From, To>)
        store(target(copy), held[copy]);
      else
        store(target(copy), convert<To>(bit_cast<From>(held[copy])));
  }
};

// A round's copies may be made in several pieces, with products between them.
struct Piece {
  int index, count;

  CK_DEVICE constexpr bool has(int copy, int copies) const { return copy * count / copies == index; }
  CK_DEVICE constexpr bool is_last() const { return index == count - 1; }
};
