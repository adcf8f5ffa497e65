// The engines of kernels/product_halo.cu, in which four threads share two pixels and each has a run of the channels.
//
// An engine has `blocks` of `block_filters` filters. It can `read` a run as an Operand, and `multiply` two pixels' by
// a block's into its Sums. `join` leaves each thread, of every eight filters, two of each pixel.
#pragma once
#include "arch/mma.cuh"
#include "tile/vocabulary.cuh"

template <class Sum, int Filters>
struct MatrixQuads {
  static constexpr int block_filters = 8, blocks = Filters / 8;
  using Sums = Sum[4];

  static CK_DEVICE void join(Sums (&)[blocks]) {}
};

// float32 is widened. That multiplies as fast as the ordinary cores could at best, and leaves the schedulers free.
template <class Element, int Length, int Filters>
struct DoubleQuads : MatrixQuads<double, Filters> {
  using Operand = Vector<double, Length>;

  static CK_DEVICE Operand read(const char* run) { return convert_each<double>(load<Vector<Element, Length>>(run)); }

  static CK_DEVICE void multiply(double (&sums)[4], const Operand& upper, const Operand& lower, const Operand& taps) {
    double pixels[2 * Length];
#pragma unroll
    for (int i = 0; i < Length; ++i) pixels[2 * i] = upper[i], pixels[2 * i + 1] = lower[i];
    mma<4 * Length>(sums, pixels, taps.values);
  }
};

// The other half of a single element's word is zero.
template <class Element, int Length, int Filters>
struct HalfQuads : MatrixQuads<float, Filters> {
  static constexpr int words = (Length + 1) / 2;
  using Operand = Vector<u32, words>;

  static CK_DEVICE Operand read(const char* run) { return Length == 1 ? Operand{load<u16>(run)} : load<Operand>(run); }

  static CK_DEVICE void multiply(float (&sums)[4], const Operand& upper, const Operand& lower, const Operand& taps) {
    u32 pixels[2 * words];
#pragma unroll
    for (int i = 0; i < words; ++i) pixels[2 * i] = upper[i], pixels[2 * i + 1] = lower[i];
    mma_pairs<Element::is_bfloat>(sums, pixels, taps.values);
  }
};

// For up to four filters, which would leave most of a matrix empty. A thread sums them all, over its own channels.
template <class Element, int Length, int Filters>
struct FmaQuads {
  static constexpr int block_filters = 1, blocks = Filters;
  using Sums = float[4];  // until `join`, only the first of each pixel
  using Operand = Vector<float, Length>;

  static CK_DEVICE Operand read(const char* run) { return load<Operand>(run); }

  static CK_DEVICE void multiply(Sums& sums, const Operand& upper, const Operand& lower, const Operand& taps) {
#pragma unroll
    for (int i = 0; i < Length; ++i) multiply_add(sums[0], upper[i], taps[i]), multiply_add(sums[2], lower[i], taps[i]);
  }

  static CK_DEVICE void join(Sums (&sums)[blocks]) {
    const int lane = threadIdx.x % 32;
    const auto from = [&](int other, float sum) { return bit_cast<float>(shuffle(bit_cast<int>(sum), lane ^ other)); };
    Sums totals;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto of = [&](int filter) { return filter < blocks ? sums[filter][i / 2 * 2] : 0; };
      const float low = of(i % 2), high = of(2 + i % 2);
      const float half = (lane % 2 ? high : low) + from(1, lane % 2 ? low : high);
      totals[i] = half + from(2, half);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[0][i] = totals[i];
  }
};
