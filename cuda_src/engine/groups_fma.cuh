// A thread tile of the narrow-group kernel by multiply-adds: rows × columns outputs for a vector of whole groups.
#pragma once
#include "operand/spread_window.cuh"
#include "tile/vocabulary.cuh"

template <class Config, class Accumulator>
struct FmaEngine {
  using Down = Along<Config, 1>;
  using Across = Along<Config, 2>;
  static constexpr int rows = Config::rows, columns = Config::columns, filters = Config::filters;
  static constexpr int channel_planes = Config::planar ? Config::channels : 1;
  static constexpr int channels = Config::channels / channel_planes;  // of a group, in a pixel
  static constexpr int outputs = Config::groups * filters, row_depth = Across::taps * channels;
  static constexpr int input_rows = Down::input(rows - 1, Config::unrolled_rows - 1) + 1;
  static constexpr bool is_collective = false;  // whether a warp works together, even its threads with no outputs
  using Tap = FactorOf<typename Config::W, Accumulator>;
  using Pixel = Vector<typename Config::X, Config::groups * channels>;
  static constexpr int pixel_bytes = Config::tile_vectors * sizeof(Pixel);  // in the halo tile
  using Accumulators = Accumulator[rows][columns][outputs];

  struct Item {
    int vector, tile, column;  // within the channel tile, the block's tile and the thread tile
  };
  static CK_DEVICE Item item(u32 flat) {
    return {int(flat % Config::tile_vectors), int(flat / Config::tile_vectors), 0};
  }

  // From the thread's first column to that of its accumulator x.
  static CK_DEVICE constexpr int column(int x) { return x; }

  // Adds the rows of the filter that are unrolled together. Each row of the input is read once, and feeds every
  // accumulator that it reaches.
  static CK_DEVICE void add_rows(const char* window, int pitch, const char* taps, Accumulators& accumulators) {
    add_input_rows(window, pitch, taps, accumulators, CountTo<input_rows>());
  }

  // Not a loop: for a tall tile the compiler would keep it, whatever the pragma, and look for the taps as it runs.
  template <int... Row>
  static CK_DEVICE void add_input_rows(const char* window, int pitch, const char* taps, Accumulators& accumulators,
                                       Sequence<Row...>) {
    (add_input_row<Row>(window + Row * pitch, taps, accumulators), ...);
  }

  template <int Row>
  static CK_DEVICE void add_input_row(const char* row, const char* taps, Accumulators& accumulators) {
    using Factor = FactorOf<typename Config::X, Accumulator>;
    constexpr int span = Across::input(columns - 1, Across::taps - 1) + 1;
    keep_accesses_apart();
    Vector<Factor, Config::groups * channels> pixels[span];
#pragma unroll
    for (int i = 0; i < span; ++i) pixels[i] = convert_each<Factor>(load<Pixel>(row + i * pixel_bytes));
#pragma unroll
    for (int y = 0; y < rows; ++y) {
      const int tap_row = Down::tap(y, Row, Config::unrolled_rows);
      if (tap_row < 0) continue;
#pragma unroll
      for (int k = 0; k < row_depth; ++k) {
        const auto weights = load<Vector<Tap, outputs>>(taps + (tap_row * row_depth + k) * Config::k_bytes);
#pragma unroll
        for (int x = 0; x < columns; ++x) {
          if (!Across::meets(x, k / channels)) continue;
#pragma unroll
          for (int n = 0; n < outputs; ++n)
            multiply_add(accumulators[y][x][n],
                         pixels[Across::input(x, k / channels)][n / filters * channels + k % channels], weights[n]);
        }
      }
      settle(accumulators[y]);
    }
  }
};
