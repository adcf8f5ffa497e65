// For a stencil whose operands were exchanged: its taps are the caller's data, and must skip the padding. That matters
// only where a NaN or an inf met a zero there. So a sum that read padding and came out as NaN is taken again, from
// global memory and over the input alone. There is one channel, and no dilation.
#pragma once
#include "tile/filters.cuh"

template <class Config, class Element, class Accumulator>
struct ClippedSums {
  using Index = typename Config::Index;
  using Place = Array<Index, 3>;  // a plane, a row and a column
  static constexpr int rows = Config::thread_rows, columns = Config::thread_columns;

  const char *x, *w;
  i64 filter_step;
  struct {
    i64 length, left, taps, outputs, x_step, w_step;
  } axes[3];

  // `corner` is the thread's first output. The offsets are those of its image in x and of its bank in w.
  CK_DEVICE void mend(Accumulator (&sums)[rows][columns], Index image, Index bank, int filter,
                      const Place& corner) const {
    bool has_nan = false;
#pragma unroll
    for (int i = 0; i < rows * columns; ++i) has_nan |= is_nan(sums[i / columns][i % columns]);
    if (!has_nan) return;
#pragma unroll 1
    for (int at = 0; at < rows * columns; ++at) {
      const Place output{{corner[0], corner[1] + at / columns, corner[2] + at % columns}};
      Place counts;
      const char *input = x + image, *tap = w + (bank + filter * Index(filter_step));
      bool is_clipped = false, is_wanted = false;
#pragma unroll
      for (int i = 0; i < rows * columns; ++i) is_wanted |= i == at && is_nan(sums[i / columns][i % columns]);
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        const auto& window = axes[axis];
        const Index start = output[axis] * Config::Strides::at(axis) - Index(window.left);
        const Index skipped = max(-start, Index(0));
        counts[axis] = min(Index(window.taps), Index(window.length) - start) - skipped;
        input += (start + skipped) * window.x_step, tap += skipped * window.w_step;
        is_clipped |= counts[axis] < Index(window.taps);
        is_wanted &= output[axis] < Index(window.outputs);
      }
      if (!is_clipped || !is_wanted) continue;
      const Accumulator sum = add_up(input, tap, counts);
#pragma unroll
      for (int i = 0; i < rows * columns; ++i)
        if (i == at) sums[i / columns][i % columns] = sum;
    }
  }

 private:
  // In blocks, so that rounding errors do not pile up, and no further than the first block that holds a NaN.
  CK_DEVICE Accumulator add_up(const char* input, const char* tap, const Place& counts) const {
    constexpr int block = 64;
    Accumulator total{};
#pragma unroll 1
    for (Index plane = 0; plane < counts[0]; ++plane)
#pragma unroll 1
      for (Index row = 0; row < counts[1]; ++row)
#pragma unroll 1
        for (Index first = 0; first < counts[2]; first += block) {
          const char* from_x = input + (plane * axes[0].x_step + row * axes[1].x_step + first * axes[2].x_step);
          const char* from_w = tap + (plane * axes[0].w_step + row * axes[1].w_step + first * axes[2].w_step);
          Accumulator sum{};
#pragma unroll 4
          for (int left = min(counts[2] - first, Index(block)); left > 0; --left) {
            multiply_add(sum, convert<FactorOf<Element, Accumulator>>(load<Element>(from_x)),
                         TapRows<Config, Accumulator>::fetch(from_w));
            from_x += axes[2].x_step, from_w += axes[2].w_step;
          }
          accumulate(total, sum);
          if (is_nan(total)) return total;
        }
    return total;
  }
};
