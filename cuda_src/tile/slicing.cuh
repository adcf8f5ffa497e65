// Cuts a float32 into slices that tensor cores can multiply, the leading bits first. ckarray/_plan/schemes.py says
// which struct a product uses, how many slices it takes, and which pairs of them are multiplied.
#pragma once
#include "arch/mma.cuh"
#include "tile/containers.cuh"

// A struct's `slices` turns `terms` values into a word of each slice, with the first value in the low bits.
// Only a scheme that scales uses the factor.
//
// No finite value has a slice that overflows. An infinity lands in the last slice, which meets only the other factor's
// first, and that is zero only if the factor is. So the products give plain arithmetic's infinities and NaNs.

// All 24 bits, 8 in a slice. Truncation leaves each slice the value's sign, so the products of an infinity's earlier
// slices, which hold the largest bfloat16, can overflow only toward the infinity that is due.
struct ThreeBfloats {
  static constexpr int terms = 2;

  static CK_DEVICE Array<u32, 3> slices(Array<float, 2> rest, float = 1) {
    Array<u32, 3> found;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      found[i] = truncate_to_finite_bfloats(rest[0], rest[1]);
      rest[0] -= __uint_as_float(found[i] << 16);
      rest[1] -= __uint_as_float(found[i] & 0xffff0000);
    }
    found[2] = __byte_perm(__float_as_uint(rest[0]), __float_as_uint(rest[1]), 0x7632);
    return found;
  }
};

// 22 bits of a value that `factor` brings into float16's range (tile/scaling.cuh). No product can then overflow a
// float32, so the slices may differ in sign, and are rounded to nearest.
struct TwoHalves {
  static constexpr int terms = 2;

  static CK_DEVICE Array<u32, 2> slices(Array<float, 2> values, float factor) {
    const float low = values[0] * factor, high = values[1] * factor;
    const u32 first = keep_nonzero(round_to_halves<true>(low, high), values[0], values[1]);
    return {{first, round_to_halves<false>(low - half_to_float(first), high - half_to_float(first >> 16))}};
  }
};

// 11 bits. Tensor cores drop the other 13, so adding half of the last place first rounds to nearest.
struct OneTf32 {
  static constexpr int terms = 1;

  static CK_DEVICE Array<u32, 1> slices(Array<float, 1> value, float = 1) {
    const float power_of_two = __uint_as_float(__float_as_uint(value[0]) & 0xff800000);
    return {{__float_as_uint(fma_toward_zero(power_of_two, 0x1p-11f, value[0]))}};
  }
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
