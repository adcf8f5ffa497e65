// The depthwise weight gradient's arithmetic on the tensor cores, for 16-bit floats. A worker is a warp, with `width`
// channels. Both matrices of a channel's product are shifted copies of its pixels, so the product's elements are taps.
//
// The worker tile is walked `across` one axis in steps of 8 positions of x, and `along` the other 4 at a time. For the
// K elements of lane (g, c) in a step, with j = g % 2:
//   rows g and g + 8 of a hold x at 2 c + j across, under the taps g - j and g - j + 1 along;
//   column g of b holds dy at 2 c + 1 - g across, or zero outside the worker tile.
// So element (row, n) of the product is the tap j + n - 1 across, summed over the positions of x whose parity is j.
// That gives 8 × 7 taps, each in two partial sums. The other elements are dropped, and may come from beyond x's tile.
#pragma once
#include "operand/halo.cuh"
#include "tile/structural_zeros.cuh"

// Count pixels of Width channels, along a tile's rows if its channels come first, and else down its columns. They stay
// in whole words, from which at most one instruction takes a pair.
template <class From, int Width, int Count>
struct PixelRun {
  static constexpr int run = From::channels_first ? From::read_width : Width;  // elements in a load
  static constexpr int lead = From::shift % run, run_words = (run + 1) / 2;
  static constexpr int loads = From::channels_first ? (lead + Count + run - 1) / run : Count;
  static_assert(!From::channels_first || run > 1);
  u32 words[loads * run_words];

  CK_DEVICE void read(const char* start) {
#pragma unroll
    for (int i = 0; i < loads; ++i) {
      const int offset = From::channels_first ? (From::shift - lead + i * run) * 2 : i * From::pitch(1);
      const auto loaded = load<Words<Vector<u16, run>>>(start + offset);
#pragma unroll
      for (int word = 0; word < run_words; ++word) words[i * run_words + word] = loaded[word];
    }
  }

  CK_DEVICE u32 pair(int first, int second, int channel) const {
    constexpr int step = From::channels_first ? 1 : 2 * run_words;
    const int low = lead + first * step + channel, high = lead + second * step + channel;
    if (low % 2 == 0 && high == low + 1) return words[low / 2];
    return __byte_perm(words[low / 2], words[high / 2], (low % 2 ? 0x32 : 0x10) | (high % 2 ? 0x7600 : 0x5400));
  }
};

template <class Config, class XTile, class DyTile, class Sum>
struct TapEngine {
  using Taps = typename Config::Taps;
  using Element = typename XTile::Element;
  static constexpr int along = XTile::channels_first ? 2 : 1, across = 3 - along;
  static constexpr int lanes = 32, width = XTile::channels_first ? 1 : 8, partials = 2, count = 4 * width;
  static constexpr int x_width = (width + Config::filters - 1) / Config::filters;
  static_assert(Taps::at(0) == 1 && Taps::at(along) <= 8 && Taps::at(across) <= 7);

  static CK_DEVICE int partial() { return threadIdx.x / 4 % 2; }
  static CK_DEVICE bool is_kept(int index) {
    return tap(index)[along] < Taps::at(along) && u32(tap(index)[across]) < Taps::at(across);
  }
  static CK_DEVICE int channel(int index) { return index / 4; }
  static CK_DEVICE Array<int, 3> tap(int index) {
    Array<int, 3> found{};
    found[along] = threadIdx.x % 32 / 8 * 2 + index % 4 / 2;
    found[across] = partial() + threadIdx.x % 4 * 2 + index % 2 - 1;
    return found;
  }

  static CK_DEVICE void add_tile(const char* x, Array<int, 4> x_at, const char* dy, Array<int, 4> dy_at,
                                 Array<Sum, count>& accumulators) {
    add_products<PlainPass<Element>>(x, x_at, dy, dy_at, {}, accumulators);
  }

  // Only so many of the worker tile's rows and columns: the zeros of dy beyond them are structural.
  static CK_DEVICE void add_clipped(const char* x, Array<int, 4> x_at, const char* dy, Array<int, 4> dy_at, int rows,
                                    int columns, Array<Sum, count>& accumulators) {
    Array<Sum, count> sums;
    sum_without_structural_zeros<Element>(
        sums, [&](auto pass) { add_products<decltype(pass)>(x, x_at, dy, dy_at, {{1, rows, columns}}, sums); });
#pragma unroll
    for (int i = 0; i < count; ++i) accumulators[i] += sums[i];
  }

 private:
  template <class Pass>
  static CK_DEVICE void add_products(const char* x, Array<int, 4> x_at, const char* dy, Array<int, 4> dy_at,
                                     Array<int, 3> extents, Array<Sum, count>& accumulators) {
    constexpr int length = Config::WorkerTile::at(along), breadth = Config::WorkerTile::at(across);
    constexpr int stride = Config::Strides::at(along), dilation = Config::Dilations::at(along);
    constexpr int x_breadth = breadth + Taps::at(across) - 1;
    const int pair = threadIdx.x % 4 * 2, x_first = pair + partial(), dy_first = pair + 1 - int(threadIdx.x % 32 / 4);
    x_at[along] += min(tap(0)[along], (Taps::at(along) - 1) / 2 * 2) * dilation;
    x_at[across] += x_first, dy_at[across] += dy_first;
    x += XTile::offset(x_at), dy += DyTile::offset(dy_at);
    const auto add_step = [&](int step) {
      PixelRun<XTile, x_width, (length - 1) * stride + dilation + 1> inputs = {};
      PixelRun<DyTile, width, length> gradients = {};
      if (step + 8 <= x_breadth || step + x_first < x_breadth) inputs.read(x + step * XTile::pitch(across));
      if ((step && step + 8 <= breadth) || u32(step + dy_first) < breadth)
        gradients.read(dy + step * DyTile::pitch(across));
#pragma unroll
      for (u32& word : inputs.words) word = Pass::x(word);
      const u32 kept = u32(step + dy_first) < u32(extents[across]) ? ~0u : 0;
#pragma unroll
      for (int first = 0; first < length; first += 4)
#pragma unroll
        for (int k = 0; k < width; ++k) {
          u32 a[4], b[2];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int at = (first + i / 2 * 2) * stride + i % 2 * dilation;
            a[i] = inputs.pair(at, at + stride, k / Config::filters);
          }
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const int at = first + 2 * i;
            b[i] = Pass::w(gradients.pair(at, at + 1, k), kept & (at + 1 < extents[along] ? ~0u
                                                                  : at < extents[along]   ? 0xffff
                                                                                          : 0));
          }
          Pass::multiply(reinterpret_cast<float (&)[4]>(accumulators[4 * k]), a, b);
        }
    };
    if constexpr (Pass::is_plain) {
#pragma unroll
      for (int step = 0; step < x_breadth; step += 8) add_step(step);
    } else {
#pragma unroll 1
      for (int step = 0; step < x_breadth; step += 8) add_step(step);
    }
  }
};
