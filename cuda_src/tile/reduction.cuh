// The pooling operations, each defined once, on Width neighbouring windows at a time.
//
// A reduction grows by taking in what comes earlier in the window. "At least as good, or NaN" then needs one
// comparison, and still leaves the first among equals, the first NaN, and an -inf that is all that the window holds.
// Nothing here branches on a tap, since the compiler would sink the tap's load into the branch and wait for it there.
//
// `Rule` has the op, x's Element type, the Partial type that is compared or summed, the Accumulator type in which a
// sum is finished, and the flags. A reduction goes to memory as cells, which a later pass takes in place of elements.
#pragma once
#include "tile/squares.cuh"
#include "tile/vocabulary.cuh"

enum class Op { max, min, absmax, sum, mean, sumsq, l2 };

template <class Index>
struct Tap {
  Index place;  // what a winner reports
  bool exists;  // it is an element, or a copy of one
};

// A cell with a winner's place, or with the number of NaNs that a mean has skipped.
template <class Value, class Note>
struct alignas(2 * sizeof(Choose<(sizeof(Value) > sizeof(Note)), Value, Note>)) Noted {
  Value value;
  Note note;
};

template <class Rule>
using CellOf = Choose<Rule::noted, Noted<typename Rule::Partial, typename Rule::Note>, typename Rule::Partial>;
template <class Rule>
using InputOf = Choose<Rule::takes_cells, CellOf<Rule>, typename Rule::Element>;

// With Ranks, a winner's place is the one that its tap gives, even if it is a cell or no indices are asked for.
template <class Rule, int Width, bool Ranks>
struct Extreme {
  using Key = typename Rule::Partial;
  using Place = Choose<Ranks, typename Rule::Index, typename Rule::Note>;
  using Cell = CellOf<Rule>;
  using In = InputOf<Rule>;
  static constexpr bool rounds = false, placed = Rule::noted || Ranks;

  Vector<Key, Width> best;
  Array<Place, Width> places;  // -1 for none

  // What stands for a tap that does not exist.
  static CK_DEVICE In neutral() {
    if constexpr (Rule::takes_cells)
      return cell(worst<Key>(), -1);
    else
      return worst<In>();
  }

  static CK_DEVICE Extreme empty() {
    Extreme none;
#pragma unroll
    for (int i = 0; i < Width; ++i) none.best[i] = worst<Key>(), none.places[i] = -1;
    return none;
  }

  // `tap(i)` is the Tap of x[i], which must be neutral if it does not exist.
  template <class Taps>
  static CK_DEVICE Extreme of(const Array<In, Width>& x, Taps tap) {
    Extreme one;
#pragma unroll
    for (int i = 0; i < Width; ++i)
      one.best[i] = key(x[i]), one.places[i] = exists(x[i], tap(i)) ? place(x[i], tap(i)) : -1;
    return one;
  }

  static CK_DEVICE Extreme of(const Array<Cell, Width>& cells) {
    Extreme kept{};
#pragma unroll
    for (int i = 0; i < Width; ++i)
      if constexpr (Rule::noted)
        kept.best[i] = cells[i].value, kept.places[i] = cells[i].note;
      else
        kept.best[i] = cells[i];
    return kept;
  }

  template <class Taps>
  CK_DEVICE void add_earlier(const Array<In, Width>& x, Taps tap) {
    Vector<Key, Width> keys;
#pragma unroll
    for (int i = 0; i < Width; ++i) keys[i] = key(x[i]);
    take(keys, [&](int i) { return Tap<Place>{place(x[i], tap(i)), exists(x[i], tap(i))}; });
  }

  CK_DEVICE void add_earlier(const Extreme& other) {
    take(other.best, [&](int i) { return Tap<Place>{other.places[i], !placed || other.places[i] >= 0}; });
  }

  // The two may interleave. Where the order of equals shows, places must rise with the taps.
  CK_DEVICE void merge(const Extreme& other) {
    if constexpr (!placed) add_earlier(other);
#pragma unroll
    for (int i = 0; i < Width * placed; ++i) {
      const bool earlier = Word<sizeof(Place)>(other.places[i]) < Word<sizeof(Place)>(places[i]);
      const bool takes = earlier ? displaces(other.best[i], best[i]) : !displaces(best[i], other.best[i]);
      if (takes & (other.places[i] >= 0)) best[i] = other.best[i], places[i] = other.places[i];
    }
  }

  CK_DEVICE Cell cell(int i) const { return cell(best[i], places[i]); }
  CK_DEVICE Key value(int i, typename Rule::Index) const { return best[i]; }
  CK_DEVICE i64 index(int i) const { return Rule::skip_nan && is_nan(best[i]) ? -1 : places[i]; }

 private:
  static constexpr Op op = Rule::op;

  template <class T>
  static CK_DEVICE T worst() {
    if constexpr (Rule::skip_nan)
      return convert<T>(__uint_as_float(0x7fc00000));
    else if constexpr (op == Op::absmax || (is_same<T, Bool> && op == Op::max))
      return T{};
    else if constexpr (is_same<T, E5M2>)
      return {op == Op::max ? 0xfc : 0x7c};  // convert would saturate
    else
      return convert<T>(__uint_as_float(op == Op::max ? 0xff800000 : 0x7f800000));
  }

  static CK_DEVICE Cell cell(Key key, Place place) {
    if constexpr (Rule::noted)
      return {key, place};
    else
      return key;
  }

  static CK_DEVICE Key key(In x) {
    if constexpr (Rule::takes_cells && Rule::noted) {
      return x.value;
    } else if constexpr (is_same<In, Bool>) {
      return {widen(x)};
    } else if constexpr (Rule::takes_cells || op != Op::absmax) {
      return x;
    } else if constexpr (is_complex<In>) {
      return is_nan(x) ? Key(x.re + x.im) : hypotenuse(Key(x.re), Key(x.im));  // hypot alone prefers inf to NaN
    } else if constexpr (is_integer<In>) {
      return IntegerRange<In>::is_signed && i64(x) < 0 ? Key(0 - u64(x)) : Key(x);
    } else {
      using Bits = Word<sizeof(In)>;
      return bit_cast<Key>(Bits(bit_cast<Bits>(x) & Bits(~Bits(0)) >> 1));
    }
  }

  template <class Index>
  static CK_DEVICE bool exists(const In& x, Tap<Index> tap) {
    if constexpr (Rule::takes_cells && Rule::noted) return tap.exists & (x.note >= 0);
    return tap.exists;
  }

  template <class Index>
  static CK_DEVICE Place place(const In& x, Tap<Index> tap) {
    if constexpr (Rule::takes_cells && Rule::noted && !Ranks) return x.note;
    return tap.place;
  }

  static CK_DEVICE bool displaces(Key earlier, Key later) {
    const auto a = widen(earlier), b = widen(later);
    if constexpr (Rule::skip_nan) return (a == a) & !(op == Op::min ? a > b : a < b);
    return (op == Op::min ? a <= b : a >= b) | (a != a);
  }

  template <class Taps>
  CK_DEVICE void take(const Vector<Key, Width>& keys, Taps tap) {
#if CK_HAS_PAIRS
    if constexpr (is_16_bit_float<Key> && Width % 2 == 0 && !Rule::skip_nan)
      take_pairs(keys, tap);
    else
#endif
      take_singly(keys, tap);
  }

  template <class Taps>
  CK_DEVICE void take_singly(const Vector<Key, Width>& keys, Taps tap) {
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      const bool takes = tap(i).exists & displaces(keys[i], best[i]);
      best[i] = takes ? keys[i] : best[i];
      places[i] = takes ? tap(i).place : places[i];
    }
  }

#if CK_HAS_PAIRS
  // Two elements an instruction: one at a time, a 3 × 3 window of float16 would be bound by arithmetic.
  template <class Taps>
  CK_DEVICE void take_pairs(const Vector<Key, Width>& keys, Taps tap) {
    using Pairs = Vector<u32, Width / 2>;
    Pairs found = bit_cast<Pairs>(keys), kept = bit_cast<Pairs>(best);
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) {
      const u32 a = found[i], b = kept[i];
      const auto low = tap(2 * i), high = tap(2 * i + 1);
      const u32 as_good = op == Op::min ? at_least_pair<Key::is_bfloat>(b, a) : at_least_pair<Key::is_bfloat>(a, b);
      const u32 exist = (low.exists ? 0xffffu : 0) | (high.exists ? 0xffff0000u : 0);
      const u32 takes = (as_good | ~at_least_pair<Key::is_bfloat>(a, a)) & exist;
      kept[i] = (a & takes) | (b & ~takes);
      if (takes & 0xffff) places[2 * i] = low.place;
      if (takes >> 16) places[2 * i + 1] = high.place;
    }
    best = bit_cast<Vector<Key, Width>>(kept);
  }
#endif
};

// A reciprocal, which neighbours can share, and one step of refinement. That rounds as a division would, without the
// division's branch.
template <class Sum, class Index>
CK_DEVICE Sum divided(Sum sum, Index count) {
  if constexpr (is_complex<Sum>) {
    return {divided(sum.re, count), divided(sum.im, count)};
  } else {
    const Sum divisor = count, reciprocal = is_same<Sum, float> ? fast_reciprocal(divisor) : 1 / divisor;
    const Sum rough = sum * reciprocal, refined = fma(fma(-rough, divisor, sum), reciprocal, rough);
    return refined == refined ? refined : rough;
  }
}

template <class Rule, int Width>
struct Total {
  using Sum = typename Rule::Partial;
  using Cell = CellOf<Rule>;
  using In = InputOf<Rule>;
  static constexpr bool rounds = is_scaled<Sum> || !is_integer<Sum>, placed = false;

  Array<Sum, Width> sums;
  Array<typename Rule::Note, Width> skipped;

  static CK_DEVICE In neutral() { return {}; }
  static CK_DEVICE Total empty() { return {}; }

  template <class Taps>
  static CK_DEVICE Total of(const Array<In, Width>& x, Taps) {
    if constexpr (Rule::takes_cells) {
      return of(x);
    } else {
      Total one;
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        one.skipped[i] = Rule::skip_nan && is_nan(x[i]);
        one.sums[i] = term(one.skipped[i] ? In{} : x[i]);
      }
      return one;
    }
  }

  static CK_DEVICE Total of(const Array<Cell, Width>& cells) {
    Total kept{};
#pragma unroll
    for (int i = 0; i < Width; ++i)
      if constexpr (Rule::noted)
        kept.sums[i] = cells[i].value, kept.skipped[i] = cells[i].note;
      else
        kept.sums[i] = cells[i];
    return kept;
  }

  template <class Taps>
  CK_DEVICE void add_earlier(Array<In, Width> x, Taps tap) {
#pragma unroll
    for (int i = 0; i < Width; ++i) x[i] = tap(i).exists ? x[i] : In{};
    merge(of(x, tap));
  }

  CK_DEVICE void add_earlier(const Total& other) { merge(other); }

  CK_DEVICE void merge(const Total& other) {
#pragma unroll
    for (int i = 0; i < Width; ++i) accumulate(sums[i], other.sums[i]), skipped[i] += other.skipped[i];
  }

  CK_DEVICE Cell cell(int i) const {
    if constexpr (Rule::noted)
      return {sums[i], skipped[i]};
    else
      return sums[i];
  }

  // `counted` is the number of taps in a mean's divisor, NaNs among them.
  CK_DEVICE auto value(int i, typename Rule::Index counted) const {
    using Accumulator = typename Rule::Accumulator;
    if constexpr (Rule::noted) counted -= skipped[i];
    if constexpr (Rule::op == Op::l2)
      return root_of<Accumulator>(sums[i]);
    else if constexpr (Rule::op == Op::mean)
      return divided(convert<Accumulator>(sums[i]), counted);
    else
      return convert<Accumulator>(sums[i]);
  }

 private:
  static CK_DEVICE Sum term(In x) {
    if constexpr (Rule::op == Op::sum || Rule::op == Op::mean) {
      return convert<Sum>(x);
    } else if constexpr (is_scaled<Sum> && is_complex<In>) {
      return Sum::of(x.re, x.im);
    } else if constexpr (is_scaled<Sum>) {
      return Sum::of(widen(x));
    } else if constexpr (is_complex<In>) {
      return fma(Sum(x.re), Sum(x.re), Sum(x.im) * Sum(x.im));
    } else if constexpr (is_integer<Sum>) {
      return Sum(Word<sizeof(Sum)>(x) * Word<sizeof(Sum)>(x));
    } else {
      return convert<Sum>(x) * convert<Sum>(x);
    }
  }
};

template <class Rule, int Width, bool Ranks = false>
using Reduction = Choose<(Rule::op <= Op::absmax), Extreme<Rule, Width, Ranks>, Total<Rule, Width>>;

template <class Pool>
CK_DEVICE Pool joined(const Pool& earlier, Pool later) {
  later.add_earlier(earlier);
  return later;
}

// A long reduction by one thread. A floating sum goes through Levels of blocks, so that its errors do not pile up.
template <class Pool, int Levels>
struct Chain {
  static constexpr int block = 64, levels = Pool::rounds ? Levels : 1;

  Pool pools[levels];  // taps go into the first
  int counts[levels];

  static CK_DEVICE Chain empty() {
    Chain none;
#pragma unroll
    for (int level = 0; level < levels; ++level) none.pools[level] = Pool::empty(), none.counts[level] = 0;
    return none;
  }

  // Follows each run of at most a block of taps.
  CK_DEVICE void settle(int taps) {
    if constexpr (levels > 1) counts[0] += taps;
#pragma unroll
    for (int level = 0; level < levels - 1; ++level)
      if (counts[level] >= block) {
        pools[level + 1].merge(pools[level]), ++counts[level + 1];
        pools[level] = Pool::empty(), counts[level] = 0;
      }
  }

  CK_DEVICE Pool whole() const {
    Pool all = pools[0];
#pragma unroll
    for (int level = 1; level < levels; ++level) all.merge(pools[level]);
    return all;
  }
};
