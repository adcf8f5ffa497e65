// How the tiled kernel's loaders move elements from global memory into a panel.
#pragma once
#include "tile/numbers.cuh"

constexpr int banks = 32;  // of shared memory, however many lanes a warp has

// Width elements, or zeros in their place. Asynchronous copies move whole words, and cannot convert.
template <class From, class To, int Width>
CK_DEVICE void copy_or_zero(char* target, const char* source, bool exists) {
  if constexpr (is_same<From, To> && Width * sizeof(From) >= 4) {
    copy_async_or_zero<Width * sizeof(From)>(target, source, exists);
  } else {
    static_assert(Width == 1);
    store(target, convert<To>(exists ? load<From>(source) : From{}));
  }
}

// A round's copies may be made in several pieces, with products between them.
struct Piece {
  int index, count;

  CK_DEVICE constexpr bool has(int copy, int copies) const { return copy * count / copies == index; }
  CK_DEVICE constexpr bool is_last() const { return index == count - 1; }
};
