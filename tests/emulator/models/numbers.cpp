// Conversions of the 16-bit formats, as the card does them: to nearest even, and every NaN to 0x7fff.
#include <cmath>

#include "machine.h"

namespace emulator {
namespace {

float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }

u32 without_low_bits(u32 bits, int count) { return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count; }

}  // namespace

float widen(Format format, u16 bits) {
  if (format == Format::bfloat) return from_bits(u32(bits) << 16);
  const u32 sign = u32(bits & 0x8000) << 16, rest = bits & 0x7fff;
  if (rest < 0x400) return from_bits(sign | bits_of(rest * 0x1p-24f));
  return from_bits(sign | ((rest << 13) + ((rest < 0x7c00 ? 127 - 15 : 255 - 31) << 23)));
}

u16 narrow(Format format, float value) {
  if (std::isnan(value)) return 0x7fff;
  if (format == Format::bfloat) return without_low_bits(bits_of(value), 16);
  const u32 sign = bits_of(value) >> 16 & 0x8000;
  const float size = std::fabs(value);
  if (size >= 0x1p16f) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | u32(std::rint(size * 0x1p24f));
  return sign | without_low_bits(bits_of(size) - ((127 - 15) << 23), 13);
}

double value_of(Format format, u32 bits) {
  switch (format) {
    case Format::tf32:  // the last 13 bits are ignored, not rounded
      return __builtin_bit_cast(float, bits & ~0x1fffu);
    case Format::e5m2:
      return widen(Format::half, bits << 8);
    case Format::e4m3:
      return (bits & 0x7f) == 0x7f ? NAN : 256 * widen(Format::half, (bits & 0x80) << 8 | (bits & 0x7f) << 7);
    case Format::int8:
      return static_cast<signed char>(bits);
    case Format::uint8:
      return bits;
    default:
      return widen(format, bits);
  }
}

float truncated(double sum, Format format) {
  const int dropped = format >= Format::e4m3 ? 39 : 29;  // float8 sums keep only 13 bits after the first
  return __builtin_bit_cast(double, __builtin_bit_cast(u64, sum) >> dropped << dropped);
}

}  // namespace emulator
