// A thread's patch of rows × columns outputs for a vector of whole groups, from its window of a brick, by
// multiply-adds.
#pragma once
#include "tile/vocabulary.cuh"

// An adjoint sees its input spread out, with gaps that no tap is multiplied by.
template <class Config, int Axis>
struct Along {
  static constexpr int taps = Config::Taps::at(Axis), stride = Config::Strides::at(Axis);
  static constexpr int dilation = Config::Dilations::at(Axis), spread = Config::Spreads::at(Axis);

  static CK_DEVICE constexpr u32 spot(int output, int tap) {
    return output * stride + tap * dilation + Config::Phases::at(Axis);
  }
  static CK_DEVICE constexpr bool meets(int output, int tap) { return spot(output, tap) % spread == 0; }
  static CK_DEVICE constexpr int input(int output, int tap) { return spot(output, tap) / spread; }

  // The tap through which `output` reads `input`, or else a negative number.
  static CK_DEVICE constexpr int tap(int output, int input, int count = taps) {
    const int distance = input * spread - int(spot(output, 0));
    return distance % dilation || distance / dilation >= count ? -1 : distance / dilation;
  }

  // The first input of a tile or a patch, which starts on a multiple of the spread.
  template <class T>
  static CK_DEVICE T start(T output) {
    return Word<sizeof(T)>(output) / spread * stride;
  }
};

template <class Config, class Input, class Sum>
struct PlainPatch {
  using Down = Along<Config, 1>;
  using Across = Along<Config, 2>;
  static constexpr int rows = Config::rows, columns = Config::columns, filters = Config::filters;
  static constexpr int channels = Config::channels / Input::sheets;  // of a group, in a pixel
  static constexpr int outputs = Config::groups * filters, row_terms = Across::taps * channels;
  static constexpr int lines = Down::input(rows - 1, Config::unrolled_rows - 1) + 1;
  static constexpr bool is_collective = false;  // whether a thread with no outputs must still take part
  using Tap = FactorOf<typename Config::W, Sum>;
  using Pixel = Vector<typename Config::X, Config::groups * channels>;
  using Sums = Sum[rows][columns][outputs];

  struct Item {
    int lane, patch, column;  // the column counts from the patch's first
  };
  static CK_DEVICE Item item(u32 flat) { return {int(flat % Config::lanes), int(flat / Config::lanes), 0}; }

  // From the thread's first column to that of its sum x.
  static CK_DEVICE constexpr int column(int x) { return x; }

  // Adds the rows of the filter that are unrolled together. Each line is read once, and feeds every sum that it
  // reaches.
  static CK_DEVICE void add_rows(const char* window, int pitch, const char* taps, Sums& sums) {
    add_lines(window, pitch, taps, sums, CountTo<lines>());
  }

  // Not a loop: for a tall patch the compiler would keep it, whatever the pragma, and look for the taps as it runs.
  template <int... Line>
  static CK_DEVICE void add_lines(const char* window, int pitch, const char* taps, Sums& sums, Sequence<Line...>) {
    (add_line<Line>(window + Line * pitch, taps, sums), ...);
  }

  template <int Line>
  static CK_DEVICE void add_line(const char* line, const char* taps, Sums& sums) {
    using Factor = FactorOf<typename Config::X, Sum>;
    constexpr int span = Across::input(columns - 1, Across::taps - 1) + 1;
    keep_accesses_apart();
    Vector<Factor, Config::groups * channels> pixels[span];
#pragma unroll
    for (int i = 0; i < span; ++i) pixels[i] = convert_each<Factor>(load<Pixel>(line + i * Input::pixel));
#pragma unroll
    for (int y = 0; y < rows; ++y) {
      const int tap_row = Down::tap(y, Line, Config::unrolled_rows);
      if (tap_row < 0) continue;
#pragma unroll
      for (int term = 0; term < row_terms; ++term) {
        const auto weights = load<Vector<Tap, outputs>>(taps + (tap_row * row_terms + term) * Config::term_bytes);
#pragma unroll
        for (int x = 0; x < columns; ++x) {
          if (!Across::meets(x, term / channels)) continue;
#pragma unroll
          for (int k = 0; k < outputs; ++k)
            multiply_add(sums[y][x][k],
                         pixels[Across::input(x, term / channels)][k / filters * channels + term % channels],
                         weights[k]);
        }
      }
      settle(sums[y]);
    }
  }

  template <class... Unused>
  static CK_DEVICE void repair(const Unused&...) {}
};
