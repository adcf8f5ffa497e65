// What the matrix engine (engine/matrix.cuh) knows of an instruction. One is a struct with:
//
//   X, W, Accumulator    the types of the elements
//   A, B, D              the Layouts of the fragments: x's M × K, w's N × K, and the accumulators' M × N
//   multiply             d += a · b on each lane's Registers, called by all of a warp's lanes together
//
// Its shape and the number of its lanes follow from the layouts. If `loads_matrices`, it also has `load_matrices`.
#pragma once
#include "tile/containers.cuh"

struct Coordinates {
  u32 down, along;
};

// A digit of a lane's number, or of a value's within its lane. Each of its Count units moves so far.
template <int Count, int DownStep, int AlongStep>
struct Digit {
  static constexpr int count = Count, down = DownStep, along = AlongStep;
};
template <int Count, int Step = 1>
using Down = Digit<Count, Step, 0>;
template <int Count, int Step = 1>
using Along = Digit<Count, 0, Step>;

// The lowest digit first.
template <class First, class... Rest>
struct Digits {
  using Lowest = First;
  static constexpr int count = (First::count * ... * Rest::count);
  static constexpr int last_down = (((First::count - 1) * First::down) + ... + ((Rest::count - 1) * Rest::down));

  static CK_DEVICE constexpr Coordinates of(u32 number) {
    Coordinates at{number * First::down, number * First::along};
    if constexpr (sizeof...(Rest) > 0) {
      const Coordinates higher = Digits<Rest...>::of(number / First::count);
      at = {number % First::count * First::down + higher.down, number % First::count * First::along + higher.along};
    }
    return at;
  }
};

// Value i of a lane lies at Lanes::of(lane) + Values::of(i). No bit is set in both.
template <class LaneDigits, class ValueDigits>
struct Layout {
  using Lanes = LaneDigits;
  using Values = ValueDigits;
  static constexpr int lanes = Lanes::count, values = Values::count;
  static constexpr int height = Lanes::last_down + Values::last_down + 1, length = lanes * values / height;
  static constexpr int run = Values::Lowest::along == 1 ? Values::Lowest::count : 1;  // of neighbours in a lane
};

// All but `multiply` of an instruction whose two factors have one type and one layout, and are read by plain loads.
template <class Factor, class Sum, class FactorLayout, class SumLayout>
struct Symmetric {
  using X = Factor;
  using W = Factor;
  using Accumulator = Sum;
  using A = FactorLayout;
  using B = FactorLayout;
  using D = SumLayout;
  static constexpr bool loads_matrices = false;
};

// A lane's values. Those narrower than a word share one, the first in its low bits.
template <class T, class Layout>
using Registers = Choose<(sizeof(T) < 4), u32[(Layout::values * sizeof(T) + 3) / 4], T[Layout::values]>;
