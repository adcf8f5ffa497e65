// The engines of kernels/product_halo.cu, in which four threads share two pixels and each has a run of the channels.
// An engine can `read` a run as an Operand, and `multiply` two pixels' by those of eight filters. That gives a thread
// the Sums of two filters for each pixel.
#pragma once
#include "arch/mma.cuh"
#include "tile/vocabulary.cuh"

// float32 is widened. That multiplies as fast as the ordinary cores could at best, and leaves the schedulers free.
template <class Element, int Length>
struct DoubleQuads {
  using Sums = double[4];
  using Operand = Vector<double, Length>;

  static CK_DEVICE Operand read(const char* run) { return convert_each<double>(load<Vector<Element, Length>>(run)); }

  static CK_DEVICE void multiply(Sums& sums, const Operand& upper, const Operand& lower, const Operand& taps) {
    double pixels[2 * Length];
#pragma unroll
    for (int i = 0; i < Length; ++i) pixels[2 * i] = upper[i], pixels[2 * i + 1] = lower[i];
    mma<4 * Length>(sums, pixels, taps.values);
  }
};

// The other half of a single element's word is zero.
template <class Element, int Length>
struct HalfQuads {
  static constexpr int words = (Length + 1) / 2;
  using Sums = float[4];
  using Operand = Vector<u32, words>;

  static CK_DEVICE Operand read(const char* run) { return Length == 1 ? Operand{load<u16>(run)} : load<Operand>(run); }

  static CK_DEVICE void multiply(Sums& sums, const Operand& upper, const Operand& lower, const Operand& taps) {
    u32 pixels[2 * words];
#pragma unroll
    for (int i = 0; i < words; ++i) pixels[2 * i] = upper[i], pixels[2 * i + 1] = lower[i];
    mma_pairs<Element::is_bfloat>(sums, pixels, taps.values);
  }
};
