// A thread tile of the narrow-group kernel on the tensor cores, for large filters over planar 16-bit floats: a row of
// taps is a banded matrix. mma.sync gives four threads an octet of columns, a pair to each, and a warp eight such
// tiles. One instruction takes two neighbouring octets of outputs through two steps, of an octet each, across the
// filter.
#pragma once
#include "arch/mma.cuh"
#include "engine/groups_fma.cuh"
#include "tile/repair.cuh"

template <class Config, class Accumulator, class Plain = FmaEngine<Config, Accumulator>>
struct MmaEngine : Plain {
  using Plain::rows, Plain::columns, Plain::filters, Plain::outputs;
  using typename Plain::Across, typename Plain::Down, typename Plain::Item, typename Plain::Accumulators;
  using Tap = typename Config::W;
  static constexpr bool is_collective = true;
  static constexpr int octets = columns / 2, steps = Across::input(7, Across::taps - 1) / 8 + 1;
  static_assert(Config::planar && octets % 2 == 0 && Across::stride == 1);

  static CK_DEVICE Item item(u32 flat) { return {0, int(flat / 4), int(flat % 4 * 2)}; }
  static CK_DEVICE constexpr int column(int x) { return x / 2 * 8 + x % 2; }

  static CK_DEVICE void add_rows(const char* window, int pitch, const char* taps, Accumulators& accumulators) {
    constexpr int span = octets + steps - 1;
    u32 matrices[Config::unrolled_rows][filters][steps + 1];
    Band bands[steps];
#pragma unroll
    for (int step = 0; step < steps; ++step) bands[step] = band(step);
#pragma unroll
    for (int row = 0; row < Plain::input_rows; ++row) {
      if (row % 4 == 0) sync_warp();  // past the first, it halves the compiler's time for a large filter
      // The first row of outputs is the first to need each row of taps.
      if (const int tap_row = Down::tap(0, row, Config::unrolled_rows); tap_row >= 0)
#pragma unroll
        for (int n = 0; n < filters; ++n)
#pragma unroll
          for (int step = 0; step <= steps; ++step)
            matrices[tap_row][n][step] =
                step < steps ? bands[step].read(taps + tap_row * Across::taps * Config::k_bytes + n * 2) : 0;
      u32 words[span];
#pragma unroll
      for (int i = 0; i < span; ++i) {
        const char* const pair = window + row * pitch + 16 * i;
        words[i] = Config::whole_words ? load<u32>(pair) : joined(pair, pair + 2);
      }
#pragma unroll
      for (int step = 0; step < steps; step += 2)
#pragma unroll
        for (int y = 0; y < rows; ++y) {
          const int tap_row = Down::tap(y, row, Config::unrolled_rows);
          if (tap_row < 0) continue;
          const bool both = step + 1 < steps;
#pragma unroll
          for (int n = 0; n < filters; ++n) {
            const u32 b[2] = {matrices[tap_row][n][step], matrices[tap_row][n][step + 1]};
#pragma unroll
            for (int octet = 0; octet < octets; octet += 2) {
              const u32* const from = words + octet + step;
              const u32 a[4] = {from[0], from[1], both ? from[1] : 0, both ? from[2] : 0};
              const auto sum = [&](int i) -> Accumulator& { return accumulators[y][2 * octet + i][n]; };
              float d[4] = {sum(0), sum(1), sum(2), sum(3)};
              mma_pairs<Tap::is_bfloat>(d, a, b);
#pragma unroll
              for (int i = 0; i < 4; ++i) sum(i) = d[i];
            }
          }
        }
    }
  }

  // The matrices' zeros turn an infinity into NaN, so each sum that is not finite is taken again by multiply-adds.
  template <class EachPass, class Exists>
  static CK_DEVICE void repair(Accumulators& accumulators, int pitch, EachPass each_pass, Exists exists) {
    constexpr int count = rows * columns * outputs;
    const auto sum = [&](int i) -> Accumulator& {
      return accumulators[i / outputs / columns][i / outputs % columns][i % outputs];
    };
    float probe = 0;
#pragma unroll
    for (int i = 0; i < count; ++i)
      if (exists(i / outputs / columns, i / outputs % columns)) probe = poison(sum(i), probe);
    if (probe == 0) return;
    repair_each<count>(sum, [&](int i, Accumulator found) {
      const int y = i / outputs / columns, x = i / outputs % columns, n = i % outputs;
      if (poison(found, 0) == 0 || !exists(y, x)) return found;
      found = 0;
      each_pass([&](const char* window, const char* taps) {
#pragma unroll 1
        for (int k = 0; k < Config::unrolled_rows * Across::taps; ++k) {
          const char* const pixel =
              window + Down::input(y, k / Across::taps) * pitch + Across::input(column(x), k % Across::taps) * 2;
          multiply_add(found, widen(load<Tap>(pixel)), widen(load<Tap>(taps + k * Config::k_bytes + n * 2)));
        }
      });
      return found;
    });
  }

 private:
  static CK_DEVICE u32 joined(const char* low, const char* high) { return load<u16>(low) | u32(load<u16>(high)) << 16; }

  // This thread's word of a step's matrix: for output threadIdx.x % 32 / 4 of an octet, the weights of its pair of
  // inputs.
  struct Band {
    u32 low, high, mask;

    CK_DEVICE u32 read(const char* row) const { return joined(row + low, row + high) & mask; }
  };

  static CK_DEVICE Band band(int step) {
    const int output = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
    const int low = Across::tap(output, 8 * step + 2 * pair), high = Across::tap(output, 8 * step + 2 * pair + 1);
    const u32 mask = (low < 0 ? 0 : 0xffff) | (high < 0 ? 0 : 0xffff0000);
    return {u32(max(low, 0) * Config::k_bytes), u32(max(high, 0) * Config::k_bytes), mask};
  }
};
