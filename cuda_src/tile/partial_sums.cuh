// How both weight gradient kernels end: their warps leave partial sums in shared memory, and a TileStore adds those of
// each element on its way to the result.
#pragma once
#include "tile/tile_store.cuh"

// Adds Count values of type Partial that lie Step bytes apart, in order, and a few at a time so that no chain is long.
template <class Sums, int Count, int Step, class Partial = Sums>
CK_DEVICE Sums add_partials(const char* start) {
  constexpr int chain = Count < 16 ? Count : 16, width = sizeof(Sums) / sizeof(Sums{}[0]);
  Sums totals{};
#pragma unroll 1
  for (int first = 0; first < Count; first += chain) {
    Sums sums{};
#pragma unroll
    for (int i = 0; i < chain; ++i) {
      if (first + i >= Count) continue;
      const Partial partial = *reinterpret_cast<const Partial*>(start + (first + i) * Step);
#pragma unroll
      for (int j = 0; j < width; ++j) accumulate(sums[j], partial[j]);
    }
#pragma unroll
    for (int j = 0; j < width; ++j)
      if constexpr (Count == chain)
        totals[j] = sums[j];
      else
        accumulate(totals[j], sums[j]);
  }
  return totals;
}

// The ending runs once and its code is cold, so it unrolls less than other stores.
template <class Result, class Index, int Threads, int Count, int Rows, int Columns>
using PartialsStore = TileStore<Result, Index, Threads, Count, Rows, Columns, false, false, Result::width == 1 ? 1 : 2>;
