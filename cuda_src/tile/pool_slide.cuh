// Overlapping windows in registers, by block prefixes and suffixes (van Herk, Gil and Werman). Nothing is subtracted,
// so a spike or a NaN leaves no trace beyond its own windows.
#pragma once
#include "tile/reduction.cuh"

// Taps `begin` up to `end` as short chains, which can run side by side and keep a sum's error small.
template <class Read>
CK_DEVICE auto gathered(int begin, int end, Read read) {
  constexpr int chain = 12;
  auto all = read(begin);
#pragma unroll
  for (int first = begin + 1; first < end; first += chain) {
    auto part = read(first);
#pragma unroll
    for (int i = 1; i < chain; ++i)
      if (first + i < end) part = joined(part, read(first + i));
    all = joined(all, part);
  }
  return all;
}

// Each of `windows` is a suffix of the taps before the last window starts, and then a prefix of the rest.
// `shared` is what all of them hold, and `later(i)` is the last tap of window i.
template <int Count, class Pool, class Earlier, class Later>
CK_DEVICE void slide_around(Pool* windows, Earlier earlier, Pool shared, Later later) {
#pragma unroll
  for (int i = Count - 2; i >= 0; --i) windows[i] = i == Count - 2 ? earlier(i) : joined(earlier(i), windows[i + 1]);
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (i) shared = joined(shared, later(i));
    windows[i] = i == Count - 1 ? shared : joined(windows[i], shared);
  }
}

// Window i is `read(i)` to `read(i + Taps - 1)`.
template <int Taps, int First = 0, class Pool, int Count, class Read>
CK_DEVICE void slide(Pool (&windows)[Count], Read read) {
  constexpr int block = Taps < Count - First ? Taps : Count - First;
  slide_around<block>(
      windows + First, [&](int i) { return read(First + i); }, gathered(First + block - 1, First + Taps, read),
      [&](int i) { return read(First + i + Taps - 1); });
  if constexpr (First + block < Count) slide<Taps, First + block>(windows, read);
}
