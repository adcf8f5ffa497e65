// mma.sync and ldmatrix. The last lane to come does the whole warp's work.
#include <cmath>

#include "machine.h"

namespace emulator {
namespace {

template <class Sum, class Factor>
struct Fragments {
  Sum* d;
  const Factor *a, *b;
};

struct Request {
  u32* words;
  const char* row;
};

template <class Brought>
const Brought* meet(const char* call, int tag, Brought own) {
  return meet_in_warp<WARP>(call, tag, own);
}

// Replaces each sum by `add(sum, a, b)`, where a and b give a row's and a column's k-th register.
template <class Lanes, class Add>
void each_sum(const Lanes* lanes, Add add, int rows = 16) {
  for (int row = 0; lanes && row < rows; ++row)
    for (int column = 0; column < 8; ++column) {
      auto& sum = lanes[row % 8 * 4 + column / 2].d[row / 8 * 2 + column % 2];
      sum = add(
          sum, [&](int k) { return lanes[row % 8 * 4 + k % 4].a[k / 4 * 2 + row / 8]; },
          [&](int k) { return lanes[column * 4 + k % 4].b[k / 4]; });
    }
}

struct Values {
  double low, high;
};

}  // namespace

void mma(int depth, double* d, const double* a, const double* b) {
  each_sum(meet("mma.sync", depth, Fragments<double, double>{d, a, b}), [&](double sum, auto row, auto column) {
    for (int k = 0; k < depth; ++k) sum = std::fma(row(k), column(k), sum);
    return sum;
  });
}

void mma(Format format, float* d, const u32* a, const u32* b) {
  Values factors[6];
  for (int i = 0; i < 6; ++i) {
    const u32 word = i < 4 ? a[i] : b[i - 4];
    factors[i] = {value_of(format, word), format == Format::tf32 ? 0 : value_of(format, word >> 16)};
  }
  const Fragments<float, Values> own{d, factors, factors + 4};
  each_sum(meet("mma.sync in float32", int(format), own), [&](double sum, auto row, auto column) {
    for (int k = 0; k < 8; ++k) sum += row(k).low * column(k).low + row(k).high * column(k).high;
    return truncated(sum, format);
  });
}

void mma_8x8(double* d, double a, double b) {
  const auto add = [](double sum, auto row, auto column) {
    for (int k = 0; k < 4; ++k) sum = std::fma(row(k), column(k), sum);
    return sum;
  };
  each_sum(meet("mma.sync of 8 rows", 0, Fragments<double, double>{d, &a, &b}), add, 8);
}

void mma_bytes(bool signed_a, bool signed_b, int* d, const u32* a, const u32* b) {
  const auto byte = [](u32 word, int i, bool is_signed) {
    return is_signed ? int8_t(word >> 8 * i) : u8(word >> 8 * i);
  };
  const Fragments<int, u32> own{d, a, b};
  each_sum(meet("mma.sync in int32", 2 * signed_a + signed_b, own), [&](u32 sum, auto row, auto column) {
    for (int k = 0; k < 32; ++k) sum += byte(row(k / 4), k % 4, signed_a) * byte(column(k / 4), k % 4, signed_b);
    return int(sum);
  });
}

bool any_in_warp(bool condition) {
  if (const auto* lanes = meet("any_in_warp", 0, &condition))
    for (int i = 0; i < 2 * WARP; ++i) *lanes[(i + 1) % WARP] |= *lanes[i % WARP];  // twice around
  return condition;
}

void load_matrices(bool transposed, u32* words, u32 row) {
  if (row % CHUNK) fault("ldmatrix from the misaligned address %u", row);
  const Request own{words, shared_bytes(*self->block, shared_offset(row), CHUNK, "ldmatrix")};
  const Request* lanes = meet("ldmatrix", transposed, own);
  for (int lane = 0; lanes && lane < WARP; ++lane)
    for (int half = 0; half < 8; ++half) {
      const int across = lane % 4 * 2 + half % 2, down = lane / 4;
      const char* source = lanes[half / 2 * 8 + (transposed ? across : down)].row + 2 * (transposed ? down : across);
      memcpy(reinterpret_cast<char*>(lanes[lane].words) + 2 * half, source, 2);
    }
}

}  // namespace emulator
