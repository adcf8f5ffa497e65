// The reductions, each written once. ckarray/_problem/reductions.py has a row for each.
//
//   Partial                What is kept of some elements. Its size is a power of two.
//   padding()              An element that changes no result.
//   start(x, index)        The Partial of one element. `index` is its position, or `nothing` or `at_fill`.
//   join(earlier, later)   The Partial of two runs of elements, which are given in their order.
//   finish(partial, count) The sink's accumulator, or a Tuple of them. `count` is what a mean divides by.
//
// Nothing here branches on an element, since the compiler would sink its load into the branch and wait for it there.
#pragma once
#include "tile/squares.cuh"
#include "tile/vocabulary.cuh"

// In place of an index: padding that is no element, and padding that holds cval.
constexpr int nothing = -1, at_fill = -2;

// What a reduction derives from. Elements are compared or summed as Values, and an index or a count is an Integer.
template <class X, class V, class A, class I, bool SkipNan>
struct Types {
  using Element = X;
  using Value = V;
  using Accumulator = A;
  using Integer = I;
  static constexpr bool skip_nan = SkipNan, joins_pairs = false;
};

template <class Value, class Integer>
struct alignas(sizeof(Value) > 4 || sizeof(Integer) > 4 ? 16 : 8) WithInteger {
  Value value;
  Integer integer;
};

// "At least as good, or NaN" needs one comparison. It leaves the first among equals, the first NaN, and an -inf that is
// all that a window holds. A join that is not `wanted` leaves `later` as it is, at no further cost.
template <class T, bool Least>
struct Extreme : T {
  using Element = typename T::Element;
  using Partial = typename T::Value;

  static CK_DEVICE Element padding() {
    if constexpr (T::skip_nan)
      return convert<Element>(__uint_as_float(0x7fc00000));
    else if constexpr (is_same<Element, Bool>)
      return {Least};
    else if constexpr (is_same<Element, E5M2>)
      return {Least ? 0x7c : 0xfc};  // convert would saturate
    else
      return convert<Element>(__uint_as_float(Least ? 0x7f800000 : 0xff800000));
  }

  static CK_DEVICE Partial start(Element x, i64) {
    if constexpr (is_same<Element, Bool>)
      return {widen(x)};
    else
      return x;
  }

  static CK_DEVICE bool displaces(Partial earlier, Partial later) {
    const auto a = widen(earlier), b = widen(later);
    if constexpr (T::skip_nan) return (a == a) & !(Least ? a > b : a < b);
    return (Least ? a <= b : a >= b) | (a != a);
  }

  static CK_DEVICE Partial join(Partial earlier, Partial later, bool wanted = true) {
    return displaces(earlier, later) && wanted ? earlier : later;
  }
  static CK_DEVICE auto finish(Partial best, i64) { return convert<typename T::Accumulator>(best); }

#if CK_HAS_PAIRS
  // Two elements an instruction: one at a time, a 3 × 3 window of float16 would be bound by arithmetic.
  static constexpr bool joins_pairs = sizeof(Partial) == 2 && !T::skip_nan;

  // Of floats, returns 0xffff in each half that was displaced.
  static CK_DEVICE u32 join_pair(const Partial* earlier, Partial* later, bool wanted = true) {
    u32 a, b;
    memcpy(&a, earlier, 4), memcpy(&b, later, 4);
    u32 takes = 0;
    if constexpr (is_integer<Partial>) {
      b = extreme_pair<IntegerRange<Partial>::is_signed, Least>(wanted ? a : b, b);
    } else {
      const u32 as_good = Least ? at_least_pair<Partial::is_bfloat>(b, a) : at_least_pair<Partial::is_bfloat>(a, b);
      takes = (as_good | ~at_least_pair<Partial::is_bfloat>(a, a)) & -u32(wanted);
      b = (a & takes) | (b & ~takes);
    }
    memcpy(later, &b, 4);
    return takes;
  }
#endif
};

template <class T>
using Max = Extreme<T, false>;
template <class T>
using Min = Extreme<T, true>;

template <class T>
struct AbsMax : Max<T> {
  using Element = typename T::Element;
  using Partial = typename T::Value;

  static CK_DEVICE Element padding() { return T::skip_nan ? Max<T>::padding() : Element{}; }

  static CK_DEVICE Partial start(Element x, i64) {
    if constexpr (is_same<Element, Bool>) {
      return {widen(x)};
    } else if constexpr (is_complex<Element>) {
      const Partial re = x.re, im = x.im;
      return is_nan(x) ? re + im : hypotenuse(re, im);  // hypot alone prefers inf to NaN
    } else if constexpr (is_integer<Element>) {
      return IntegerRange<Element>::is_signed && i64(x) < 0 ? Partial(0 - u64(x)) : Partial(x);
    } else {
      using Bits = Word<sizeof(Element)>;
      return bit_cast<Partial>(Bits(bit_cast<Bits>(x) & Bits(~Bits(0)) >> 1));
    }
  }
};

// A reduction that keeps one element, with that element's index, or -1 if there is none.
template <class S, class Integer = typename S::Integer>
struct Indexed : S {
  using Selection = S;
  using Partial = WithInteger<typename Selection::Partial, Integer>;

  static CK_DEVICE Partial start(typename Selection::Element x, Integer index) {
    return {Selection::start(x, index), index};
  }

  static CK_DEVICE bool displaces(Partial earlier, Partial later) {
    return Selection::displaces(earlier.value, later.value) && earlier.integer != nothing;
  }

  static CK_DEVICE Partial join(Partial earlier, Partial later, bool wanted = true) {
    const bool takes = displaces(earlier, later) && wanted;
    return {takes ? earlier.value : later.value, takes ? earlier.integer : later.integer};
  }

  static CK_DEVICE Tuple<typename Selection::Accumulator, i64> finish(Partial best, i64 count) {
    const Integer index = Selection::skip_nan && is_nan(best.value) ? -1 : max(best.integer, Integer(-1));
    return {{Selection::finish(best.value, count)}, {index}};
  }

  static constexpr bool joins_pairs = Selection::joins_pairs && is_16_bit_float<typename Selection::Partial>;

  static CK_DEVICE void join_pair(const Partial* earlier, Partial* later, bool wanted = true) {
    typename Selection::Partial a[] = {earlier[0].value, earlier[1].value}, b[] = {later[0].value, later[1].value};
    const u32 takes = Selection::join_pair(a, b, wanted);  // padding displaces only its own value
    // A byte of each half is tested, since the compiler spends another instruction on a whole half or on its sign.
    const u32 low = earlier[0].integer != nothing ? 0xff00 : 0, high = earlier[1].integer != nothing ? 0xff0000 : 0;
    later[0] = {b[0], takes & low ? earlier[0].integer : later[0].integer};
    later[1] = {b[1], takes & high ? earlier[1].integer : later[1].integer};
  }
};

template <class T>
struct Sum : T {
  using Element = typename T::Element;
  using Partial = typename T::Value;

  static CK_DEVICE Element padding() { return {}; }
  static CK_DEVICE Element term(Element x) { return T::skip_nan && is_nan(x) ? Element{} : x; }
  static CK_DEVICE Partial start(Element x, i64) { return convert<Partial>(term(x)); }
  static CK_DEVICE Partial join(Partial earlier, Partial later) { return accumulate(earlier, later), earlier; }
  static CK_DEVICE auto finish(Partial sum, i64) { return convert<typename T::Accumulator>(sum); }
};

template <class T>
struct SumOfSquares : Sum<T> {
  using Element = typename T::Element;
  using Partial = typename T::Value;

  static CK_DEVICE Partial start(Element element, i64) {
    const Element x = Sum<T>::term(element);
    if constexpr (is_scaled<Partial> && is_complex<Element>)
      return Partial::of(x.re, x.im);
    else if constexpr (is_scaled<Partial>)
      return Partial::of(widen(x));
    else if constexpr (is_complex<Element>)
      return fma(Partial(x.re), Partial(x.re), Partial(x.im) * Partial(x.im));
    else if constexpr (is_integer<Partial>)
      return Partial(Word<sizeof(Partial)>(x) * Word<sizeof(Partial)>(x));
    else
      return convert<Partial>(x) * convert<Partial>(x);
  }
};

template <class T>
struct Norm : SumOfSquares<T> {
  static CK_DEVICE auto finish(typename T::Value sum, i64) { return root_of<typename T::Accumulator>(sum); }
};

template <class T>
CK_DEVICE T reciprocal_of(T x) {
  return is_same<T, float> ? fast_reciprocal(x) : 1 / x;
}

// A reciprocal, which neighbours can share, and one step of refinement. That rounds as a division would, without the
// division's branch.
template <class T, class Count>
CK_DEVICE T divided(T sum, Count count) {
  if constexpr (is_complex<T>) {
    return {divided(sum.re, count), divided(sum.im, count)};
  } else {
    const T divisor = count, reciprocal = reciprocal_of(divisor);
    const T rough = sum * reciprocal, refined = fma(fma(-rough, divisor, sum), reciprocal, rough);
    return refined == refined ? refined : rough;
  }
}

template <class T>
struct Mean : Sum<T> {
  template <class Count>
  static CK_DEVICE auto finish(typename T::Value sum, Count count) {
    return divided(Sum<T>::finish(sum, count), count);
  }
};

// It counts the NaNs that it skips.
template <class T>
struct NanMean : Mean<T> {
  using Partial = WithInteger<typename T::Value, typename T::Integer>;

  static CK_DEVICE Partial start(typename T::Element x, i64 index) { return {Mean<T>::start(x, index), is_nan(x)}; }

  static CK_DEVICE Partial join(Partial earlier, Partial later) {
    return {Mean<T>::join(earlier.value, later.value), earlier.integer + later.integer};
  }

  template <class Count>
  static CK_DEVICE auto finish(Partial sum, Count count) {
    return Mean<T>::finish(sum.value, Count(count - sum.integer));
  }
};

// It counts the elements, where no arithmetic can: under a footprint.
template <class R>
struct Counted : R {
  using Partial = WithInteger<typename R::Partial, typename R::Integer>;

  template <class Index>
  static CK_DEVICE Partial start(typename R::Element x, Index index) {
    return {R::start(x, index), index != nothing && !(R::skip_nan && is_nan(x))};
  }

  static CK_DEVICE Partial join(Partial earlier, Partial later) {
    return {R::join(earlier.value, later.value), earlier.integer + later.integer};
  }

  static CK_DEVICE auto finish(Partial all, i64) { return R::finish(all.value, all.integer); }
};

// For a pass that leaves partial results in memory.
template <class Reduction>
struct Unfinished : Reduction {
  static CK_DEVICE auto finish(typename Reduction::Partial partial, i64) { return partial; }
};

// For a pass whose elements are those partial results.
template <class Reduction>
struct Resumed : Reduction {
  using Element = typename Reduction::Partial;

  static CK_DEVICE Element padding() { return Reduction::start(Reduction::padding(), nothing); }
  static CK_DEVICE Element start(Element partial, i64) { return partial; }
};

// For runs of elements that interleave.
template <class Reduction, bool IsIndexed, class Partial>
CK_DEVICE Partial join_in_any_order(Partial a, Partial b) {
  if constexpr (IsIndexed) {
    const bool swaps = b.integer < a.integer;
    return Reduction::join(swaps ? b : a, swaps ? a : b);
  } else {
    return Reduction::join(a, b);
  }
}

// Contiguous results, or partial ones, with no epilogue. `count` is what a mean divides by.
template <class Reduction, class Out, bool IsIndexed>
struct ReducedResults {
  using Partial = typename Reduction::Partial;

  char *values, *indices;
  i64 count, position_step;

  // The partial's index counts position_steps from `first_position`.
  CK_DEVICE void put(Partial partial, i64 place, i64 first_position) const {
    if constexpr (IsIndexed) partial.integer = first_position + partial.integer * position_step;
    const auto finished = Reduction::finish(partial, count);
    store(values + place * sizeof(Out), convert<Out>(item<0>(finished)));
    if constexpr (IsIndexed && !is_same<Out, Partial>) store(indices + place * sizeof(i64), item<1>(finished));
  }
};
