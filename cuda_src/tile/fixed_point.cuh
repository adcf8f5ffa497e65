// A floating sum as integers, which add up to the same bits in any order. All its terms share a scale, the largest
// one's exponent, and each is cut into Digits signed digits of `digit_bits` from there down. A digit leaves room in its
// word for the sum of all terms, so nothing carries.
#pragma once
#include "tile/complex.cuh"

template <class Real, int Digits>
struct FixedPoint {
  using Bits = Word<sizeof(Real)>;
  static constexpr int precision = sizeof(Real) == 4 ? 24 : 53, bias = sizeof(Real) == 4 ? 127 : 1023;
  // A scale is a biased exponent, or flags for the infinities, of which NaN sets both. Flags come with every bit of
  // `exponents`, so that an OR and a maximum give the same scale in either order.
  static constexpr u32 exponents = 0xfff, plus_infinity = 0x1000, minus_infinity = 0x2000;

  static CK_DEVICE u32 exponent_of(Real x) { return u32(bit_cast<Bits>(x) >> (precision - 1)) & (2 * bias + 1); }

  static CK_DEVICE u32 scale_of(Real x) {
    const u32 flags = (x < 0 ? 0 : plus_infinity) | (x > 0 ? 0 : minus_infinity);
    return is_finite(x) ? max(exponent_of(x), 1u) : flags | exponents;
  }

  static CK_DEVICE u32 joined(u32 scale, u32 other) { return other > exponents ? scale | other : max(scale, other); }

  static CK_DEVICE void join_atomically(u32* scale, u32 other) {
    if (other > exponents)
      atomicOr(scale, other);
    else
      atomicMax(scale, other);
  }

  // In two's complement. Under a scale with flags it means nothing.
  static CK_DEVICE u64 digit(Real x, int place, u32 scale, int digit_bits) {
    constexpr Bits leading = Bits(1) << (precision - 1);
    const u32 exponent = exponent_of(x);
    const u64 mantissa = (bit_cast<Bits>(x) & (leading - 1)) | (exponent ? leading : 0);
    const int shift = int(max(exponent, 1u)) - int(scale) + (place + 1) * digit_bits - precision;
    const u64 moved = shift >= 0 ? mantissa << min(shift, 63) : mantissa >> min(-shift, 63);
    const u64 size = moved & ((1ull << digit_bits) - 1);
    return x < 0 ? 0 - size : size;
  }

  static CK_DEVICE Real value(const u64* digits, u32 scale, int digit_bits) {
    const auto power_of_two = [](int exponent) { return bit_cast<double>(u64(exponent + 1023) << 52); };
    double fraction = 0;
#pragma unroll
    for (int place = Digits - 1; place >= 0; --place)
      fraction = (fraction + double(i64(digits[place]))) * power_of_two(-digit_bits);
    if (scale <= exponents) return Real(2 * fraction * power_of_two(int(scale) - bias));
    return __uint_as_float(!(scale & minus_infinity) ? 0x7f800000 : scale & plus_infinity ? 0x7fc00000 : 0xff800000);
  }
};
