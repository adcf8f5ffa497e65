// Cuts a float32 into slices that tensor cores can multiply, the leading bits first. ckarray/_plan/schemes.py says
// which struct a product uses, how many slices it takes, and which pairs of them are multiplied.
#pragma once
#include "tile/containers.cuh"

// 11 significant bits in a slice. With two, a · b is within 2^-21 of a[0] · b[0] + a[0] · b[1] + a[1] · b[0].
// An infinity, or a value that rounds to one, then gives NaN, and the kernel recomputes that sum (tile/repair.cuh).
struct Tf32 {
  // Tensor cores truncate. That is close enough for the last of several slices, which is rounded only if Rounded.
  template <int Count, bool Rounded = Count == 1>
  static CK_DEVICE Array<float, Count> slices(float rest) {
    Array<float, Count> found;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      // Rounding can lose a NaN, which an unrounded last slice would carry.
      if (Rounded) rest = rest == rest ? rest : __uint_as_float(0x7fc00000);
      found[i] = Rounded || i < Count - 1 ? round(rest) : rest;
      rest -= found[i];
    }
    return found;
  }

 private:
  static CK_DEVICE float round(float x) { return __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu); }
};

// Calls multiply(step, x's slice, w's slice, is_first) for all of a Scheme's products over `steps` steps along K.
// Every step's small products come first, while the sum is still small enough to keep their bits.
template <class Scheme, class Multiply>
CK_DEVICE void each_slice_product(int steps, Multiply multiply) {
  constexpr int small = Scheme::XSlices::size - 1;
#pragma unroll
  for (int step = 0; step < steps; ++step)
#pragma unroll
    for (int i = 0; i != small; ++i) multiply(step, Scheme::XSlices::at(i), Scheme::WSlices::at(i), !step && !i);
#pragma unroll
  for (int step = 0; step < steps; ++step)
    multiply(step, Scheme::XSlices::at(small), Scheme::WSlices::at(small), !step && !small);
}
