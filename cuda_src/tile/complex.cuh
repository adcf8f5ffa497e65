// Complex arithmetic and functions, with NumPy's branch cuts, and C's values at infinities and NaN.
#pragma once
#include "tile/numbers.cuh"

#define CK_COMPLEX   \
  template <class T> \
  CK_DEVICE Complex<T>
// For the long functions on which the others build. One copy of each keeps an epilogue that uses many quick to compile.
#define CK_CALLED    \
  template <class T> \
  CK_OUTLINED Complex<T>

constexpr double ln2 = 0.6931471805599453, half_pi = 1.5707963267948966;

template <class T>
CK_DEVICE bool is_infinite(T x) {
  if constexpr (is_complex<T>)
    return is_infinite(x.re) || is_infinite(x.im);
  else if constexpr (is_integer<T>)
    return false;
  else
    return fabs(x) > T(sizeof(T) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023);
}

template <class T>
CK_DEVICE bool is_finite(T x) {
  return !is_infinite(x) && !is_nan(x);
}

CK_COMPLEX operator-(Complex<T> z) { return {-z.re, -z.im}; }
CK_COMPLEX operator+(Complex<T> a, Complex<T> b) { return {a.re + b.re, a.im + b.im}; }
CK_COMPLEX operator-(Complex<T> a, Complex<T> b) { return {a.re - b.re, a.im - b.im}; }
CK_COMPLEX operator*(Complex<T> a, Complex<T> b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
CK_COMPLEX conjugate(Complex<T> z) { return {z.re, -z.im}; }
CK_COMPLEX times_i(Complex<T> z) { return {-z.im, z.re}; }
CK_COMPLEX over_i(Complex<T> z) { return {z.im, -z.re}; }
CK_COMPLEX times(Complex<T> z, T real) { return {z.re * real, z.im * real}; }
CK_COMPLEX plus(Complex<T> z, int real) { return {z.re + real, z.im}; }

template <class T>
CK_DEVICE bool operator==(Complex<T> a, Complex<T> b) {
  return a.re == b.re && a.im == b.im;
}

// Smith's method: scaling by the divisor's larger part keeps its square from overflowing.
CK_COMPLEX operator/(Complex<T> a, Complex<T> b) {
  if (b.re == 0 && b.im == 0) return {a.re / fabs(b.re), a.im / fabs(b.re)};
  if (fabs(b.re) < fabs(b.im)) a = over_i(a), b = over_i(b);
  const T ratio = b.im / b.re, scale = b.re + b.im * ratio;
  return {(a.re + a.im * ratio) / scale, (a.im - a.re * ratio) / scale};
}

// factor · scale, where an exact zero stays zero even if the scale is infinite or NaN.
template <class T>
CK_DEVICE T scaled(T factor, T scale) {
  return factor * (factor == 0 ? copysign(T(1), scale) : scale);
}

// The largest whole x whose exponential is finite.
template <class T>
constexpr T most_exponent = sizeof(T) == 4 ? 88 : 709;

// weight · e^x · z, whose parts may be finite where e^x is not. Two steps lift even the least subnormal past 1.
CK_COMPLEX times_exp(Complex<T> z, T x, T weight = 1) {
  constexpr T step = sizeof(T) == 4 ? 1.6516362549940018e38 : 8.218407461554972e307;  // e^most_exponent
#pragma unroll
  for (int i = 0; i < 2; ++i)
    if (x > most_exponent<T>) x -= most_exponent<T>, z = {z.re * step, z.im * step};
  const T rest = weight * exp(x);
  return {z.re * rest, scaled(z.im, rest)};
}

template <class T>
CK_DEVICE bool has_part_over(Complex<T> z, T size) {
  return fabs(z.re) > size || fabs(z.im) > size;
}

// Chooses how to scale z, so that its magnitude neither overflows nor loses digits as a subnormal.
template <class T>
CK_DEVICE T by_size(Complex<T> z, T if_tiny, T otherwise, T if_huge) {
  return has_part_over(z, T(0x1p100)) ? if_huge : has_part_over(z, T(0x1p-100)) ? otherwise : if_tiny;
}

CK_COMPLEX rint(Complex<T> z) { return {rint(z.re), rint(z.im)}; }

CK_COMPLEX sign(Complex<T> z) {
  if (z.re == 0 && z.im == 0) return {0, 0};
  if (is_infinite(z.re) != is_infinite(z.im))
    return is_infinite(z.re) ? Complex<T>{copysign(T(1), z.re), 0} : Complex<T>{0, copysign(T(1), z.im)};
  const T scale = by_size<T>(z, 0x1p60, 1, 0.25), size = hypot(z.re * scale, z.im * scale);
  return {z.re * scale / size, z.im * scale / size};
}

CK_CALLED exp(Complex<T> z) {
  if (is_infinite(z.re) && !is_finite(z.im)) return z.re < 0 ? Complex<T>{0, 0} : Complex<T>{z.re, z.im - z.im};
  return times_exp<T>({cos(z.im), sin(z.im)}, z.re);
}

template <class T>
CK_DEVICE T log_magnitude(Complex<T> z) {
  // Near 1 the logarithm is small, and rounding the magnitude first would take most of its digits.
  if (has_part_over(z, T(0.5)) && fabs(z.re) < 2 && fabs(z.im) < 2) {
    const T larger = fmax(fabs(z.re), fabs(z.im)), smaller = fmin(fabs(z.re), fabs(z.im));
    return log1p((larger - 1) * (larger + 1) + smaller * smaller) / 2;
  }
  const T scale = by_size<T>(z, 0x1p60, 1, 0.25);
  return log(hypot(z.re * scale, z.im * scale)) + by_size<T>(z, -60 * ln2, 0, 2 * ln2);
}

CK_CALLED log(Complex<T> z) { return {log_magnitude(z), atan2(z.im, z.re)}; }
CK_COMPLEX log2(Complex<T> z) { return times(log(z), T(1 / ln2)); }
CK_COMPLEX log10(Complex<T> z) { return times(log(z), T(0.43429448190325183)); }

CK_COMPLEX expm1(Complex<T> z) {
  if (z.re > 40) return plus(exp(z), -1);
  const T half_sine = sin(z.im / 2);
  return {expm1(z.re) * cos(z.im) - 2 * half_sine * half_sine, scaled(sin(z.im), exp(z.re))};
}

CK_COMPLEX log1p(Complex<T> z) {
  if (!(hypot(z.re, z.im) < T(0.5))) return log(plus(z, 1));
  return {log1p(z.re * (2 + z.re) + z.im * z.im) / 2, atan2(z.im, 1 + z.re)};
}

CK_CALLED sqrt(Complex<T> z) {
  if (z.re == 0 && z.im == 0) return {0, z.im};
  if (is_infinite(z.im)) return {fabs(z.im), z.im};
  const Complex<T> half = times(z, by_size<T>(z, 0x1p59, 0.5, 0.125));
  const T larger = sqrt(fabs(half.re) + hypot(half.re, half.im)) * by_size<T>(z, 0x1p-30, 1, 2);
  const T smaller = fabs(z.im) / (2 * larger);
  return {z.re < 0 ? smaller : larger, copysign(z.re < 0 ? larger : smaller, z.im)};
}

CK_COMPLEX rsqrt(Complex<T> z) { return Complex<T>{1, 0} / sqrt(z); }

// As in NumPy, a small whole exponent multiplies, which keeps the powers of i and of negative reals exact.
CK_COMPLEX power(Complex<T> base, Complex<T> exponent) {
  constexpr Complex<T> zero{0, 0}, one{1, 0};
  if (base == zero && exponent.re > 0) return zero;
  if (exponent.im != 0 || exponent.re != rint(exponent.re) || fabs(exponent.re) >= 100)
    return is_infinite(base) && exponent.re < 0 ? zero : exp(exponent * log(base));
  Complex<T> result = one;
  for (int count = int(fabs(exponent.re)); count; count >>= 1, base = base * base)
    if (count & 1) result = result * base;
  return exponent.re < 0 ? one / result : result;
}

CK_CALLED sinh(Complex<T> z) {
  if (!is_finite(z.im) && (z.re == 0 || is_infinite(z.re))) return {z.re, z.im - z.im};
  const T cosine = cos(z.im), sine = sin(z.im);
  if (fabs(z.re) > most_exponent<T>) return times_exp<T>({z.re < 0 ? -cosine : cosine, sine}, fabs(z.re), 0.5);
  return {sinh(z.re) * cosine, scaled(sine, cosh(z.re))};
}

CK_CALLED cosh(Complex<T> z) {
  if (!is_finite(z.im) && z.re == 0) return {z.im - z.im, 0};
  if (!is_finite(z.im) && is_infinite(z.re)) return {fabs(z.re), z.im - z.im};
  const T cosine = cos(z.im), sine = sin(z.im);
  if (fabs(z.re) > most_exponent<T>) return times_exp<T>({cosine, z.re < 0 ? -sine : sine}, fabs(z.re), 0.5);
  return {cosh(z.re) * cosine, scaled(sine, sinh(z.re))};
}

// From here on the formulas are Kahan's, which lose no digits near the branch points.
CK_CALLED tanh(Complex<T> z) {
  if (!is_finite(z.im)) {
    if (is_infinite(z.re)) return {copysign(T(1), z.re), 0};
    return {scaled(z.re, z.im - z.im), z.im - z.im};
  }
  if (is_nan(z.re)) return {z.re, scaled(z.im, z.re)};
  if (fabs(z.re) > 20) return {copysign(T(1), z.re), 4 * sin(z.im) * cos(z.im) * exp(-2 * fabs(z.re))};
  const T tangent = tan(z.im), secant2 = 1 + tangent * tangent, sine = sinh(z.re), divisor = 1 + secant2 * sine * sine;
  return {secant2 * sine * sqrt(1 + sine * sine) / divisor, tangent / divisor};
}

// Whether 1 is lost beside z. The inverse functions then take their limits, in which nothing overflows.
template <class T>
CK_DEVICE bool is_far(Complex<T> z) {
  return has_part_over(z, T(0x1p32));
}

CK_CALLED asin(Complex<T> z) {
  if (is_far(z)) return {atan2(z.re, fabs(z.im)), copysign(log_magnitude(z) + T(ln2), z.im)};
  if (z.re == 0 && is_nan(z.im)) return z;
  const Complex<T> a = sqrt(plus(-z, 1)), b = sqrt(plus(z, 1));
  return {atan2(z.re, fabs((a * b).re)), copysign(asinh((conjugate(a) * b).im), z.im)};
}

CK_CALLED acosh(Complex<T> z) {
  if (is_far(z)) return {log_magnitude(z) + T(ln2), atan2(z.im, z.re)};
  if (z.re == 0 && is_nan(z.im)) return {z.im, T(half_pi)};
  const Complex<T> a = sqrt(plus(z, -1)), b = sqrt(plus(z, 1));
  return {asinh((conjugate(a) * b).re), 2 * atan2(a.im, b.re)};
}

CK_COMPLEX acos(Complex<T> z) {
  const Complex<T> rotated = acosh(z);
  return {fabs(rotated.im), copysign(rotated.re, -z.im)};
}

CK_CALLED atanh(Complex<T> z) {
  if (is_far(z)) {
    if (is_infinite(z)) return {copysign(T(0), z.re), is_nan(z.im) ? z.im : copysign(T(half_pi), z.im)};
    const T half_size = hypot(z.re / 2, z.im / 2);
    return {z.re / half_size / half_size / 4, copysign(T(half_pi), z.im) - z.im / half_size / half_size / 4};
  }
  if (z.re == 0 && is_nan(z.im)) return z;
  // Beside a pole the quotient overflows, long before its logarithm does.
  const T re = fabs(z.re), distance = hypot(1 - re, z.im);
  const T size = distance < T(0x1p-32) ? (T(ln2) - log(distance)) / 2 : log1p(4 * (re / distance) / distance) / 4;
  return {copysign(size, z.re), atan2(2 * z.im, (1 - re) * (1 + re) - z.im * z.im) / 2};
}

CK_COMPLEX sin(Complex<T> z) { return over_i(sinh(times_i(z))); }
CK_COMPLEX cos(Complex<T> z) { return cosh(times_i(z)); }
CK_COMPLEX tan(Complex<T> z) { return over_i(tanh(times_i(z))); }
CK_COMPLEX asinh(Complex<T> z) { return over_i(asin(times_i(z))); }
CK_COMPLEX atan(Complex<T> z) { return over_i(atanh(times_i(z))); }

#undef CK_COMPLEX
#undef CK_CALLED
