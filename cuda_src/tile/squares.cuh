// Sums of squares for l2, which leave a type's range only if their root does. Nothing here branches on a value.
#pragma once
#include "tile/numbers.cuh"

// An exponent is kept as it lies in a float's top word, biased and shifted, so that integer instructions handle it.
template <class T>
struct Exponent {
  static constexpr bool is_double = is_same<T, double>;
  static constexpr i32 unit = is_double ? 1 << 20 : 1 << 23, bias = is_double ? 1023 : 127, of_one = bias * unit;

  static CK_DEVICE i32 of(T x) { return i32(bit_cast<Word<sizeof(T)>>(x) >> 32 * is_double) & (2 * of_one + unit); }
  static CK_DEVICE T power(i32 exponent) { return bit_cast<T>(Word<sizeof(T)>(exponent) << 32 * is_double); }
  static CK_DEVICE T reciprocal_power(i32 exponent) { return power(2 * of_one - exponent); }
  // The nearest whose power and reciprocal are both normal.
  static CK_DEVICE i32 clamped(i32 exponent) { return min(max(exponent, unit), 2 * of_one - unit); }
};

// `sum` times the square of a power of two, which is near the largest element. Scaling by it rounds nothing that
// matters. An inf or a NaN has the largest exponent, and stays in `sum` as in a plain one.
template <class T>
struct alignas(2 * sizeof(T)) ScaledSquares {
  using E = Exponent<T>;

  T sum;
  i32 exponent;

  static CK_DEVICE ScaledSquares of(T x) {
    const i32 exponent = E::clamped(E::of(x));
    x *= E::reciprocal_power(exponent);
    return {x * x, exponent};
  }

  static CK_DEVICE ScaledSquares of(T re, T im) {
    const i32 exponent = E::clamped(max(E::of(re), E::of(im)));
    re *= E::reciprocal_power(exponent), im *= E::reciprocal_power(exponent);
    return {fma(re, re, im * im), exponent};
  }

  // `sum` for a scale that is no smaller than its own.
  CK_DEVICE T rescaled(i32 larger) const {
    return sum * E::power(E::of_one + 2 * max(exponent - larger, -(E::bias / 2) * E::unit));
  }
};

template <class T>
constexpr bool is_scaled = is_same<T, ScaledSquares<float>> || is_same<T, ScaledSquares<double>>;

template <class T>
CK_DEVICE void accumulate(ScaledSquares<T>& total, ScaledSquares<T> term) {
  const i32 larger = max(total.exponent, term.exponent);
  total = {total.rescaled(larger) + term.rescaled(larger), larger};
}

// A scaled sum is in float's range, so Newton's steps can start from the hardware's estimate. The library's root
// would branch on a zero.
template <class Root>
CK_DEVICE Root root_of(ScaledSquares<Root> squares) {
  const Root sum = squares.sum, reciprocal = rsqrt(float(sum));
  Root root = sum * reciprocal;
#pragma unroll
  for (int step = 0; step < sizeof(Root) / 4; ++step) root = fma(fma(-root, root, sum), reciprocal * Root(0.5), root);
  return (root == root ? root : sum) * Exponent<Root>::power(squares.exponent);  // 0, inf and NaN are their own roots
}

template <class Root, class Sum>
CK_DEVICE Root root_of(Sum sum) {
  if constexpr (is_same<Root, float> && is_same<Sum, double>) {
    using Single = Exponent<float>;
    using Double = Exponent<double>;
    const i32 halved = (Double::of(sum) / Double::unit + 1) / 2 - (Double::bias + 1) / 2;
    const i32 power = min(max(halved, 1 - Single::bias), Single::bias);
    const float scaled = sum * Double::power(Double::of_one - 2 * power * Double::unit);
    return root_of<float>(ScaledSquares<float>{scaled, Single::of_one + power * Single::unit});
  } else {
    return sqrt(convert<Root>(sum));
  }
}
