// The element types, and `convert`: one rounding, halves to even, saturating into integers and float8.
#pragma once
#include "tile/containers.cuh"

// A bool in an array, which is true whenever its byte is not 0. C++ takes the byte of its own bool to be 0 or 1.
struct Bool {
  u8 bits;
  CK_DEVICE operator bool() const { return bits != 0; }
};
struct Half {
  static constexpr bool is_bfloat = false;
  u16 bits;
};
struct BFloat16 {
  static constexpr bool is_bfloat = true;
  u16 bits;
};
struct E4M3 {
  static constexpr int mantissa = 3, bias = 7, largest = 448;
  u8 bits;
};
struct E5M2 {
  static constexpr int mantissa = 2, bias = 15, largest = 57344;
  u8 bits;
};
template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T re, im;
};

template <class T>
constexpr bool is_complex = is_same<T, Complex<float>> || is_same<T, Complex<double>>;
template <class T>
constexpr bool is_16_bit_float = is_same<T, Half> || is_same<T, BFloat16>;
template <class T>
constexpr bool is_float8 = is_same<T, E4M3> || is_same<T, E5M2>;
template <class T>
constexpr bool is_real_float = is_same<T, float> || is_same<T, double> || is_16_bit_float<T> || is_float8<T>;
template <class T>
constexpr bool is_integer = !is_real_float<T> && !is_complex<T>;  // bool and Bool too

template <class T>
struct IntegerRange {
  static constexpr bool is_signed = !is_same<T, bool> && T(-1) < T(1);
  static constexpr u64 highest = is_same<T, bool> ? 1 : ~0ull >> (64 - 8 * sizeof(T) + is_signed);
  static constexpr i64 lowest = is_signed ? -i64(highest) - 1 : 0;
};

// The value in a type that has arithmetic.
template <class T>
CK_DEVICE T widen(T x) {
  return x;
}
CK_DEVICE bool widen(Bool x) { return x; }
CK_DEVICE float widen(Half x) { return half_to_float(x.bits); }
CK_DEVICE float widen(BFloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
CK_DEVICE float widen(E5M2 x) { return half_to_float(u16(x.bits << 8)); }
CK_DEVICE float widen(E4M3 x) {
  const int magnitude = x.bits & 0x7f;
  return half_to_float(u16((x.bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7))) * 256.f;
}

// An inexact float keeps an odd last bit, so that a second, coarser rounding gives what a single one would.
CK_DEVICE float round_to_odd(double x) {
  const float nearest = float(x);
  if (nearest == x || x != x) return nearest;
  return __uint_as_float((__float_as_uint(nearest) - (fabs(double(nearest)) > fabs(x))) | 1);
}
CK_DEVICE float round_to_odd(float x) { return x; }

template <class Integer>
CK_DEVICE float round_to_odd(Integer x) {
  if constexpr (sizeof(Integer) <= 2) return float(x);
  if constexpr (sizeof(Integer) == 8)  // rounding to odd also gets it into a double
    if (fabs(double(x)) >= 0x1p53 && x & 0x7ff) x = (x & ~Integer(0x7ff)) | 0x800;
  return round_to_odd(double(x));
}

// A float's bits without the last Dropped, rounded half to even.
template <int Dropped>
CK_DEVICE u32 round_bits(float x) {
  const u32 bits = __float_as_uint(x);
  return (bits + (1u << (Dropped - 1)) - 1 + (bits >> Dropped & 1)) >> Dropped;
}

template <class To>
CK_DEVICE To narrow(float x) {
  if constexpr (is_same<To, Half>) {
    return {float_to_half(x)};
  } else if constexpr (is_same<To, BFloat16>) {
#if CK_HAS_PAIRS
    return {u16(round_pair<true>(x, 0))};
#else
    return {u16(x != x ? 0x7fff : round_bits<16>(x))};
#endif
  } else {
    const float size = fmin(fabs(x), float(To::largest));
    const bool subnormal = size < 1.f / (1 << (To::bias - 1));
    const u32 bits = subnormal ? u32(rint(size * (1 << (To::bias - 1 + To::mantissa))))
                               : round_bits<23 - To::mantissa>(size) - ((127 - To::bias) << To::mantissa);
    return {u8((__float_as_uint(x) >> 24 & 0x80) | (x != x ? 0x7f : bits))};
  }
}

template <class To, class From>
CK_DEVICE To saturate(From x) {
  using Range = IntegerRange<To>;
  if constexpr (is_integer<From>) {
    if constexpr (IntegerRange<From>::lowest < Range::lowest)
      if (x < From(Range::lowest)) return To(Range::lowest);
    if constexpr (IntegerRange<From>::highest > Range::highest)
      if (x > From(Range::highest)) return To(Range::highest);
    return To(x);
  } else {
    if (x >= From(Range::highest)) return To(Range::highest);
    if (x <= From(Range::lowest)) return To(Range::lowest);
    return x != x ? To(0) : To(rint(x));
  }
}

template <class To, class From>
CK_DEVICE To convert(From x) {
  if constexpr (is_same<To, From>) {
    return x;
  } else if constexpr (is_same<To, Bool>) {
    return {convert<bool>(x)};
  } else if constexpr (is_complex<From> && is_same<To, bool>) {
    return x.re != 0 || x.im != 0;
  } else if constexpr (is_complex<From>) {
    return {decltype(To::re)(x.re), decltype(To::re)(x.im)};
  } else if constexpr (is_complex<To>) {
    return {convert<decltype(To::re)>(x), 0};
  } else if constexpr (is_same<To, bool>) {
    return widen(x) != 0;
  } else if constexpr (is_integer<To>) {
    return saturate<To>(widen(x));
  } else if constexpr (sizeof(To) >= 4) {
    return To(widen(x));
  } else {
    return narrow<To>(round_to_odd(widen(x)));
  }
}

template <class To, class From, int Count>
CK_DEVICE Vector<To, Count> convert_each(const Array<From, Count>& from) {
#if CK_HAS_PAIRS
  if constexpr (is_16_bit_float<To> && is_same<From, float> && Count % 2 == 0) {
    Vector<u32, Count / 2> pairs;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) pairs[i] = round_pair<To::is_bfloat>(from[2 * i], from[2 * i + 1]);
    return bit_cast<Vector<To, Count>>(pairs);
  } else
#endif
      if constexpr (is_same<From, BFloat16> && is_same<To, float> && Count % 2 == 0) {
    // Unpacked by mask, or the compiler would shift a pair's upper half down and then up again.
    const auto pairs = bit_cast<Array<u32, Count / 2>>(from);
    Vector<To, Count> to;
#pragma unroll
    for (int i = 0; i < Count; ++i) to[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    return to;
  } else {
    Vector<To, Count> to;
#pragma unroll
    for (int i = 0; i < Count; ++i) to[i] = convert<To>(from[i]);
    return to;
  }
}

// Four Bools in a word, as bytes of 0 or 1. Adding 0x7f carries any of a byte's low seven bits into its top one.
CK_DEVICE u32 zeros_and_ones(u32 bools) { return (((bools & 0x7f7f7f7f) + 0x7f7f7f7f) | bools) >> 7 & 0x01010101; }

template <class T>
CK_DEVICE bool is_nan(T x) {
  if constexpr (is_complex<T>)
    return x.re != x.re || x.im != x.im;
  else
    return widen(x) != widen(x);
}

// sum += a · b. A real factor stays real, so that an infinity meets no imaginary zero. Integers wrap.
template <class Sum, class A, class B>
CK_DEVICE void multiply_add(Sum& sum, A a, B b) {
  if constexpr (is_integer<Sum>) {
    using Unsigned = Word<sizeof(Sum)>;
    sum = Sum(Unsigned(sum) + Unsigned(a) * Unsigned(b));
  } else if constexpr (!is_complex<Sum>) {
    sum = fma(a, b, sum);
  } else if constexpr (!is_complex<A> && !is_complex<B>) {
    sum.re = fma(a, b, sum.re);
  } else if constexpr (!is_complex<A>) {
    sum = {fma(a, b.re, sum.re), fma(a, b.im, sum.im)};
  } else if constexpr (!is_complex<B>) {
    multiply_add(sum, b, a);
  } else {
    sum = {fma(-a.im, b.im, fma(a.re, b.re, sum.re)), fma(a.im, b.re, fma(a.re, b.im, sum.im))};
  }
}

template <class Sum>
CK_DEVICE void accumulate(Sum& sum, Sum term) {
  if constexpr (is_integer<Sum>)
    sum = Sum(Word<sizeof(Sum)>(sum) + Word<sizeof(Sum)>(term));
  else if constexpr (is_complex<Sum>)
    sum = {sum.re + term.re, sum.im + term.im};
  else
    sum += term;
}
