// The geometry that pooling and its gradient share. ckarray/_plan/pooling/grid.py fills the words.
#pragma once
#include "generated/config.cuh"
#include "operand/window.cuh"
#include "tile/axes.cuh"
#include "tile/reduction.cuh"

using Index = Config::Index;
constexpr int rank = Config::Boundaries::size;

// An origin is what follows an output's position linearly: byte offsets, a place in x.ravel(), a number of the
// kernel's own, and where the output's windows start in the padded axes. The pooled axes move the starts, and not
// the offset or the place in x. Tallies are the windows whose share of a mean's divisor varies, in any of the passes.
enum {
  in_x,
  in_out,
  in_indices,
  in_ravel,
  own,
  starts,
  tallies = starts + rank,
  coordinates = tallies + Config::tallies
};
using Origin = Array<Index, coordinates>;

// A step along one axis. Moving has a bit for each coordinate that it may change.
template <int Moving>
struct Step {
  i64 by[coordinates];

  CK_DEVICE Origin operator()(Origin origin, Index count) const {
#pragma unroll
    for (int i = 0; i < coordinates; ++i)
      if (Moving >> i & 1) origin[i] += count * Index(by[i]);
    return origin;
  }
};

template <bool Whole, class T, int Width, class Offset>
CK_DEVICE void write_lanes(char* array, Offset offset, const Vector<T, Width>& values, Index count) {
  if constexpr (Whole) {
    if (count > 0) store(array + offset(0), values);
  } else {
#pragma unroll
    for (int i = 0; i < Width; ++i)
      if (i < count) store(array + offset(i), values[i]);
  }
}

struct Grid {
  char *x, *out, *indices;
  i64 items;  // what threads or blocks are dealt
  Axes<Index, Config::item_rank, coordinates> origins;
  struct {
    i64 length, taps, outputs, left, right, step, ravel_step;
    Divisor stride, dilation;
  } windows[rank];
  i64 certain_taps;  // the factor of a mean's divisor that does not vary
  struct {
    i64 taps, begin, end;  // a tap counts from `begin` up to `end` of the padded axis
    Divisor dilation;
  } tallied[Config::tallies ? Config::tallies : 1];

  // Moves `position` to the element that it copies, and says whether there is one.
  CK_DEVICE bool find(int axis, Index& position) const {
    const Boundary boundary = Boundary(Config::Boundaries::at(axis));
    const bool padded = boundary <= Boundary::constant || position < Index(windows[axis].length + windows[axis].right);
    return fold(boundary, position, Index(windows[axis].length)) && padded;
  }

  CK_DEVICE Index counted(const Origin& origin) const {
    Index product = certain_taps;
#pragma unroll
    for (int i = 0; i < Config::tallies; ++i) {
      const auto& tally = tallied[i];
      const auto taps_before = [&](Index position) {
        const Index distance = max(position - origin[tallies + i], Index(0));
        const Index taps =
            Config::dilated ? tally.dilation.quotient(distance + Index(tally.dilation.value - 1)) : distance;
        return min(taps, Index(tally.taps));
      };
      product *= taps_before(tally.end) - taps_before(tally.begin);
    }
    return product;
  }
};
