// The depthwise weight gradient's arithmetic by multiply-adds. A worker is a thread, with an accumulator for each tap.
#pragma once
#include "operand/halo.cuh"

template <class Config, class XTile, class DyTile, class Sum>
struct TapEngine {
  using Taps = typename Config::Taps;
  using Strides = typename Config::Strides;
  using Dilations = typename Config::Dilations;
  static constexpr int lanes = 1, width = 1, partials = 1, count = Taps::at(0) * Taps::at(1) * Taps::at(2);

  static CK_DEVICE int partial() { return 0; }
  static CK_DEVICE bool is_kept(int) { return true; }
  static CK_DEVICE int channel(int) { return 0; }
  static CK_DEVICE Array<int, 3> tap(int index) { return unravel<Taps>(index); }

  static CK_DEVICE void add_tile(const char* x, Array<int, 4> x_at, const char* dy, Array<int, 4> dy_at,
                                 Array<Sum, count>& accumulators) {
    add_rows<Config::WorkerTile::at(1)>(x + XTile::offset(x_at), dy + DyTile::offset(dy_at), columns, accumulators);
  }

  // Only so many of the thread tile's rows and columns.
  static CK_DEVICE void add_clipped(const char* x, Array<int, 4> x_at, const char* dy, Array<int, 4> dy_at, int height,
                                    int breadth, Array<Sum, count>& accumulators) {
#pragma unroll 1
    for (int y = 0; y < height; ++y, x_at[1] += Strides::at(1), ++dy_at[1])
      add_rows<1>(x + XTile::offset(x_at), dy + DyTile::offset(dy_at), breadth, accumulators);
  }

 private:
  static constexpr int columns = Config::WorkerTile::at(2);

  // Each row of x is read once, for every row of the thread tile that reaches it.
  template <int Rows>
  static CK_DEVICE void add_rows(const char* x, const char* dy, int wanted_columns, Array<Sum, count>& accumulators) {
    constexpr int tap_rows = Taps::at(1), tap_columns = Taps::at(2);
    constexpr int row_stride = Strides::at(1), row_dilation = Dilations::at(1);
    FactorOf<typename DyTile::Element, Sum> gradients[Rows][columns];
#pragma unroll
    for (int plane = 0; plane < Taps::at(0); ++plane)
#pragma unroll
      for (int x_row = 0; x_row <= (Rows - 1) * row_stride + (tap_rows - 1) * row_dilation; ++x_row) {
        constexpr int span = (columns - 1) * Strides::at(2) + (tap_columns - 1) * Dilations::at(2) + 1;
        FactorOf<typename XTile::Element, Sum> inputs[span];
        XTile::template read<span>(x + XTile::offset(plane * Dilations::at(0), x_row, 0), inputs);
#pragma unroll
        for (int y = 0; y < Rows; ++y) {
          const int distance = x_row - y * row_stride, tap_row = distance / row_dilation;
          if (distance < 0 || distance % row_dilation || tap_row >= tap_rows) continue;
          if (!plane && !distance) DyTile::template read<columns>(dy + DyTile::offset(0, y, 0), gradients[y]);
#pragma unroll
          for (int column = 0; column < columns; ++column)
#pragma unroll
            for (int tap = 0; tap < tap_columns; ++tap)
              if (column < wanted_columns)
                multiply_add(accumulators[(plane * tap_rows + tap_row) * tap_columns + tap],
                             inputs[column * Strides::at(2) + tap * Dilations::at(2)],
                             Config::conjugate_dy ? conjugate(gradients[y][column]) : gradients[y][column]);
        }
      }
  }
};
