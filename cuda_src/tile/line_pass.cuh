// A filter, a sliding sum or a sliding extreme along a line of values that a thread holds in registers.
#pragma once
#include "tile/reduction.cuh"

enum class Op { copy, weigh, sum, mean, max, min };

// How far a window reaches on each side of its output.
struct Reach {
  i64 left, right;

  CK_DEVICE bool has(int displacement) const { return displacement >= -int(left) && displacement <= int(right); }
};

// It serves each reach from Least to Most on either side. Taps are counted from MostLeft before the output.
template <class T, Op How, int LeastLeft, int LeastRight, int MostLeft, int MostRight>
struct LinePass {
  using Best = Extreme<Types<T, T, T, i32, false>, How == Op::min>;
  static constexpr Op op = How;
  static constexpr bool compares = How == Op::max || How == Op::min;
  static constexpr int most_left = MostLeft, most_taps = MostLeft + 1 + MostRight, width = 16 / sizeof(T);
  static constexpr int tap_vectors = (most_taps + width - 1) / width;

  static CK_DEVICE T empty() { return compares ? Best::padding() : T{}; }

  static CK_DEVICE T join(T earlier, T later) {
    if constexpr (How == Op::copy)
      return later;
    else if constexpr (compares && is_integer<T>)
      return How == Op::min ? min(earlier, later) : max(earlier, later);
    else if constexpr (compares)
      return Best::join(earlier, later);
    else
      return accumulate(earlier, later), earlier;
  }

  // Joins to each of `sums` what its window holds of `line`, in order. Output i lies at line[i + Shift].
  // A spare tap is skipped by a uniform branch. As a zero it would spread a NaN.
  template <int Shift, int Outputs, int Room, int Inputs>
  static CK_DEVICE void apply(T (&sums)[Room], const T (&line)[Inputs], Reach reach, const char* tap_row) {
    Vector<T, width> taps[tap_vectors];
    if constexpr (How == Op::weigh) {
#pragma unroll
      for (int i = 0; i < tap_vectors; ++i) taps[i] = load<Vector<T, width>>(tap_row + 16 * i);
    }
    const auto apply_tap = [&](int displacement) CK_INLINED {
      const int tap = displacement + MostLeft, offset = Shift + displacement;
#pragma unroll
      for (int i = 0; i < (Inputs < Outputs ? Inputs : Outputs); ++i) {  // over the fewer, which compiles faster
        const int output = Inputs < Outputs ? i - offset : i, input = output + offset;
        if (output < 0 || output >= Outputs || input < 0 || input >= Inputs) continue;
        if constexpr (How == Op::weigh)
          multiply_add(sums[output], line[input], taps[tap / width][tap % width]);
        else
          sums[output] = join(sums[output], line[input]);
      }
      settle(sums);
    };
#pragma unroll
    for (int back = MostLeft; back > LeastLeft; --back)
      if (back <= int(reach.left)) apply_tap(-back);
    if constexpr (scans) {
      join_scanned<Shift, Outputs>(sums, line);
    } else {
#pragma unroll
      for (int displacement = -LeastLeft; displacement <= LeastRight; ++displacement) apply_tap(displacement);
    }
#pragma unroll
    for (int ahead = LeastRight + 1; ahead <= MostRight; ++ahead) {
      if (ahead > int(reach.right)) break;
      apply_tap(ahead);
    }
  }

 private:
  static constexpr int least_taps = LeastLeft + 1 + LeastRight;
  static constexpr bool scans = How != Op::weigh && least_taps > 3;

  // The taps that every reach has, from scans within blocks of that length (van Herk). Nothing is subtracted.
  template <int Shift, int Outputs, int Room, int Inputs>
  static CK_DEVICE void join_scanned(T (&sums)[Room], const T (&line)[Inputs]) {
    constexpr int origin = Shift > LeastLeft ? Shift - LeastLeft : 0;  // of the blocks
    T heads[Inputs], tails[Inputs];
    const auto starts = [](int input) { return input == Inputs || (input - origin) % least_taps == 0; };
#pragma unroll
    for (int i = origin, j = Inputs - 1; i < Inputs; ++i, --j) {
      heads[i] = starts(i) ? line[i] : join(heads[i - 1], line[i]);
      tails[j] = starts(j + 1) ? line[j] : join(line[j], tails[j + 1]);
    }
#pragma unroll
    for (int output = 0; output < Outputs; ++output) {
      const int from = output + Shift - LeastLeft, to = output + Shift + LeastRight;
      const int first = from < 0 ? 0 : from, last = to < Inputs ? to : Inputs - 1;
      if (first > last) continue;
      const bool straddles = (first - origin) / least_taps != (last - origin) / least_taps;
      const T window = straddles ? join(tails[first], heads[last]) : starts(last + 1) ? tails[first] : heads[last];
      sums[output] = join(sums[output], window);
    }
  }
};
