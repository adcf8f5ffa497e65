// A thread tile of the narrow-group kernel on the tensor cores, for large filters over planar 16-bit floats: a row of
// taps is a banded matrix. mma.sync gives four threads an octet of columns, a pair to each, and a warp eight such
// tiles. One instruction takes two neighbouring octets of outputs through two steps, of an octet each, across the
// filter.
#pragma once
#include "arch/mma.cuh"
#include "engine/groups_fma.cuh"
#include "tile/structural_zeros.cuh"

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
    add_tap_rows<PlainPass<Tap>, Config::unrolled_rows>(window, pitch, taps, accumulators);
  }

  template <class Exists>
  static CK_DEVICE bool has_nan(const Accumulators& accumulators, Exists exists) {
    float probe = 0;
#pragma unroll
    for (int i = 0; i < rows * columns * outputs; ++i) {
      const int y = i / outputs / columns, x = i / outputs % columns;
      if (exists(y, x)) probe += accumulators[y][x][i % outputs];
    }
    return is_nan(probe);
  }

  // Sums again without the band's zeros, if any lane of the warp asks. To keep that code short, it loops over a few
  // rows of taps at a time.
  template <class EachPass>
  static CK_DEVICE void sum_again_if(bool wanted, Accumulators& accumulators, int pitch, EachPass each_pass) {
    if (!any_in_warp(wanted)) return;
    constexpr int count = Config::unrolled_rows, parts = (count + 7) / 8, part = (count + parts - 1) / parts;
    sum_without_structural_zeros<Tap>(accumulators, [&](auto pass) {
      each_pass([&](const char* window, const char* taps) {
#pragma unroll 1
        for (int done = 0; done < count; done += part) {
          const int first = min(done, count - part);
          add_tap_rows<decltype(pass), part>(window + first * Down::dilation * pitch, pitch, taps + first * row_bytes,
                                             accumulators, done - first);
        }
      });
    });
  }

 private:
  static constexpr int row_bytes = Across::taps * Config::k_bytes;  // of taps

  // Count rows of taps, of which the first `skipped` become structural zeros.
  template <class Pass, int Count>
  static CK_DEVICE void add_tap_rows(const char* window, int pitch, const char* taps, Accumulators& accumulators,
                                     int skipped = 0) {
    constexpr int span = octets + steps - 1, most_skipped = (Count - Config::unrolled_rows % Count) % Count;
    taps += opaque(0);  // or the address of each tap is worked out before the kernel's loop, and spills
    u32 matrices[Count][filters][steps + 1];
    Band bands[steps];
#pragma unroll
    for (int step = 0; step < steps; ++step) bands[step] = band(step);
#pragma unroll
    for (int row = 0; row <= Down::input(rows - 1, Count - 1); ++row) {
      if (row % 4 == 0) sync_warp();  // past the first, it halves the compiler's time for a large filter
      // The first row of outputs is the first to need each row of taps.
      if (const int tap_row = Down::tap(0, row, Count); tap_row >= 0) {
#pragma unroll
        for (int n = 0; n < filters; ++n)
#pragma unroll
          for (int step = 0; step <= steps; ++step)
            matrices[tap_row][n][step] =
                step < steps ? bands[step].template read<Pass>(taps + tap_row * row_bytes + n * 2,
                                                               tap_row >= most_skipped || tap_row >= skipped)
                             : 0;
      }
      u32 words[span];
#pragma unroll
      for (int i = 0; i < span; ++i) {
        const char* const pair = window + row * pitch + 16 * i;
        words[i] = Pass::x(Config::whole_words ? load<u32>(pair) : joined(pair, pair + 2));
      }
#pragma unroll
      for (int step = 0; step < steps; step += 2)
#pragma unroll
        for (int y = 0; y < rows; ++y) {
          const int tap_row = Down::tap(y, row, Count);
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
              Pass::multiply(d, a, b);
#pragma unroll
              for (int i = 0; i < 4; ++i) sum(i) = d[i];
            }
          }
        }
    }
  }

  static CK_DEVICE u32 joined(const char* low, const char* high) { return load<u16>(low) | u32(load<u16>(high)) << 16; }

  // This thread's word of a step's matrix: for output threadIdx.x % 32 / 4 of an octet, the weights of its pair of
  // inputs.
  struct Band {
    u32 low, high, mask;

    template <class Pass>
    CK_DEVICE u32 read(const char* row, bool is_wanted) const {
      const u32 kept = is_wanted ? mask : 0;
      return Pass::w(joined(row + low, row + high) & kept, kept);
    }
  };

  static CK_DEVICE Band band(int step) {
    const int output = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
    const int low = Across::tap(output, 8 * step + 2 * pair), high = Across::tap(output, 8 * step + 2 * pair + 1);
    const u32 mask = (low < 0 ? 0 : 0xffff) | (high < 0 ? 0 : 0xffff0000);
    return {u32(max(low, 0) * Config::k_bytes), u32(max(high, 0) * Config::k_bytes), mask};
  }
};
