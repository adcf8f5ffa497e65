// AMD's MFMA, for 16 × 16 accumulators. Elements are found as AMD's matrix instruction calculator finds them, from a
// row and a column to a lane and a register. The kernels' layouts go the other way, and share nothing with these.
#include <cmath>

#include "machine.h"

namespace emulator {
namespace {

constexpr int WAVE = 64, SIDE = 16;

template <class Sum, class Factor>
struct Registers {
  Sum* d;
  const Factor *a, *b;
};

template <int K, class Sum, class Factor, class Add>
void multiply_in_wave(const char* call, int tag, Registers<Sum, Factor> own, Add add) {
  const auto* lanes = meet_in_warp<WAVE>(call, tag, own);
  constexpr int held = K * SIDE / WAVE;             // consecutive values of k in a lane
  constexpr int height = sizeof(Sum) == 8 ? 1 : 4;  // consecutive rows in a lane
  for (int i = 0; lanes && i < SIDE; ++i)
    for (int j = 0; j < SIDE; ++j) {
      Sum& sum = lanes[i / height % 4 * SIDE + j].d[i / (4 * height) * height + i % height];
      for (int first = 0; first < K; first += held)
        sum = add(sum, lanes[first / held * SIDE + i].a, lanes[first / held * SIDE + j].b);
    }
}

template <class T>
void multiply_wide(T* d, const T* a, const T* b) {
  const auto add = [](T sum, const T* a, const T* b) { return std::fma(*a, *b, sum); };
  multiply_in_wave<4>("MFMA", sizeof(T), Registers<T, T>{d, a, b}, add);
}

}  // namespace

void mfma(float* d, const float* a, const float* b) { multiply_wide(d, a, b); }
void mfma(double* d, const double* a, const double* b) { multiply_wide(d, a, b); }

// How the card rounds these sums is not published; here it is once for every four terms.
void mfma(float* d, const u16* a, const u16* b, Format format) {
  double factors[8];
  for (int k = 0; k < 4; ++k) factors[k] = widen(format, a[k]), factors[4 + k] = widen(format, b[k]);
  const auto add = [](double sum, const double* a, const double* b) {
    for (int k = 0; k < 4; ++k) sum += a[k] * b[k];
    return float(sum);
  };
  multiply_in_wave<16>("MFMA in 16 bits", int(format), Registers<float, double>{d, factors, factors + 4}, add);
}

}  // namespace emulator
