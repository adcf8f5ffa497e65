// Turns a flat index into offsets. Index is i32 where every index and offset of a launch fits, and i64 otherwise.
// Like all kernel arguments these structs are made of 8-byte words; ckarray/_plan/arguments.py fills them.
#pragma once
#include "tile/containers.cuh"

// Divides a 32-bit index by a multiplication and a shift.
struct Divisor {
  i64 value;
  u32 multiplier, shift;

  CK_DEVICE i32 quotient(i32 dividend) const { return (__umulhi(u32(dividend), multiplier) + u32(dividend)) >> shift; }
  CK_DEVICE i64 quotient(i64 dividend) const { return u64(dividend) / u64(value); }
};

// Rank nested axes, the slowest first. A step along one moves each of Count offsets.
template <class Index, int Rank, int Count>
struct Axes {
  struct Axis {
    Divisor length;
    i64 steps[Count];
  } axes[Rank];

  CK_DEVICE Array<Index, Count> offsets(Index flat) const {
    Array<Index, Count> found{};
#pragma unroll
    for (int axis = Rank - 1; axis >= 0; --axis) {
      const Index outer = axis ? axes[axis].length.quotient(flat) : 0;
      const Index position = flat - outer * Index(axes[axis].length.value);
#pragma unroll
      for (int i = 0; i < Count; ++i) found[i] += position * Index(axes[axis].steps[i]);
      flat = outer;
    }
    return found;
  }
};

// From a flat count to a position among three lengths that are compiled in.
template <class Lengths>
CK_DEVICE Array<int, 3> unravel(u32 flat) {
  return {{int(flat / (Lengths::at(1) * Lengths::at(2))), int(flat / Lengths::at(2) % Lengths::at(1)),
           int(flat % Lengths::at(2))}};
}
