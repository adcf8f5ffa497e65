// Warpgroup products. A product updates its accumulators at the wait that covers it, once every other thread has gone
// as far as it can. The hardware may read the operands at any time until then, so they must not have changed.
#include <algorithm>
#include <tuple>

#include "machine.h"

namespace emulator {
namespace {

constexpr int ROWS = 64, MOST_COLUMNS = 256, STEP_BYTES = 32;

u32 itemsize(Format format) { return format == Format::tf32 ? 4 : format <= Format::bfloat ? 2 : 1; }

struct Descriptor {
  u32 start, leading_bytes, stride_bytes, swizzle_bytes;
};

Descriptor decode_descriptor(u64 bits) {
  constexpr u64 FIELD = 0x3fff, KNOWN = FIELD | FIELD << 16 | FIELD << 32 | 3ull << 62;
  if (bits & ~KNOWN) fault("matrix descriptor %#llx has bits outside its address, offsets and swizzle", bits);
  if (!(bits >> 62)) fault("matrix descriptor %#llx has no swizzle, which is not modelled", bits);
  auto bytes = [&](int shift) { return u32(bits >> shift & FIELD) * CHUNK; };
  return {bytes(0), bytes(16), bytes(32), 256u >> (bits >> 62)};
}

// Element (i, k) of an operand, before the swizzle; i is A's row or B's column. The unit is 8 rows as wide as the
// swizzle. K-major rows run along k, and MN-major rows along i.
u32 element_offset(const Descriptor& matrix, bool mn_major, u32 size, u32 i, u32 k) {
  const u32 width = matrix.swizzle_bytes, row = mn_major ? k : i, byte = (mn_major ? i : k) * size;
  return matrix.start + row / 8 * matrix.stride_bytes + row % 8 * width + byte / width * matrix.leading_bytes +
         byte % width;
}

// Element (i, k) goes to k * length + i.
std::vector<u32> read_operand(u64 descriptor, Format format, bool mn_major, u32 length) {
  const Descriptor matrix = decode_descriptor(descriptor);
  const u32 size = itemsize(format), depth = STEP_BYTES / size, per_chunk = CHUNK / size;
  std::vector<u32> elements(depth * length);
  for (u32 i = 0; i < length; i += mn_major ? per_chunk : 1)
    for (u32 k = 0; k < depth; k += mn_major ? 1 : per_chunk) {
      const u32 offset = swizzled(element_offset(matrix, mn_major, size, i, k), matrix.swizzle_bytes);
      const char* chunk = fenced_shared_bytes(*self->block, offset, CHUNK, "wgmma read");
      for (u32 j = 0; j < per_chunk; ++j)
        memcpy(&elements[k * length + i + j * (mn_major ? 1 : length)], chunk + j * size, size);
    }
  return elements;
}

// With no descriptor, the threads bring it in registers.
std::vector<u32> read_a(const Product& p) {
  if (!p.a) return std::vector<u32>(STEP_BYTES / itemsize(p.format_a) * ROWS);
  return read_operand(p.a, p.format_a, p.transposed_a, ROWS);
}
std::vector<u32> read_b(const Product& p) { return read_operand(p.b, p.format_b, p.transposed_b, p.columns); }

void execute(const IssuedProduct& issued) {
  const Product& product = issued.product;
  if ((product.a && read_a(product) != issued.a) || read_b(product) != issued.b)
    fault("an operand of wgmma changed before its wait");
  static double a[STEP_BYTES * ROWS], b[STEP_BYTES * MOST_COLUMNS];
  std::transform(issued.a.begin(), issued.a.end(), a, [&](u32 bits) { return value_of(product.format_a, bits); });
  std::transform(issued.b.begin(), issued.b.end(), b, [&](u32 bits) { return value_of(product.format_b, bits); });
  const int depth = STEP_BYTES / itemsize(product.format_a);
  for (int row = 0; row < ROWS; ++row) {
    void* const* lanes = issued.accumulators + row / 16 * WARP + row % 8 * 4;
    for (int first = 0; first < product.columns; first += 8) {
      double sums[8] = {};
      for (int k = 0; k < depth; ++k)
#pragma GCC unroll 8
        for (int j = 0; j < 8; ++j) sums[j] += a[k * ROWS + row] * b[k * product.columns + first + j];
#pragma GCC unroll 8
      for (int j = 0; j < 8; ++j) {
        const int index = first / 2 + row / 8 % 2 * 2 + j % 2;
        if (product.format_a >= Format::int8) {
          u32& value = static_cast<u32*>(lanes[j / 2])[index];
          value = u32(int(sums[j])) + (product.accumulate ? value : 0);
        } else {
          float& value = static_cast<float*>(lanes[j / 2])[index];
          value = truncated(product.accumulate ? sums[j] + value : sums[j], product.format_a);
        }
      }
    }
  }
}

auto fields(const Product& p) {
  return std::tie(p.format_a, p.format_b, p.transposed_a, p.transposed_b, p.accumulate, p.columns, p.a, p.b);
}

}  // namespace

void wgmma_fence() { self->wgmma_fenced = true; }

void wgmma(const Product& product, void* accumulators, const u32* a_registers) {
  if (!self->wgmma_fenced) fault("wgmma with no wgmma_fence before it");
  Warpgroup& group = own_warpgroup();
  const size_t index = self->products_issued++ - group.products_done;
  if (index == group.products.size()) group.products.push_back({product, read_a(product), read_b(product)});
  IssuedProduct& issued = group.products[index];
  if (fields(issued.product) != fields(product))
    fault("divergent wgmma: the warpgroup's threads pass different operands");
  const int thread = self->index % WARPGROUP, lane = thread % WARP;
  issued.accumulators[thread] = accumulators;
  const int size = itemsize(product.format_a), per_word = 4 / size;
  for (int i = 0; a_registers && i < 4; ++i)
    for (int j = 0; j < per_word; ++j) {
      const int row = thread / WARP * 16 + lane / 4 + i % 2 * 8, k = (lane % 4 + i / 2 * 4) * per_word + j;
      memcpy(&issued.a[k * ROWS + row], reinterpret_cast<const char*>(a_registers + i) + j * size, size);
    }
}

void wgmma_commit() { self->product_groups.push_back(self->products_issued); }

void wgmma_wait(int pending) {
  Warpgroup& group = own_warpgroup();
  auto& commits = self->product_groups;
  const int finished = std::max(int(commits.size()) - pending, 0);
  const int products = finished ? commits[finished - 1] - group.products_done : 0;
  commits.erase(commits.begin(), commits.begin() + finished);
  if (!gather(group.meeting, "wgmma_wait", products)) return;
  stall();
  for (int i = 0; i < products; ++i) execute(group.products[i]);
  group.products.erase(group.products.begin(), group.products.begin() + products);
  group.products_done += products;
  wake(group.meeting.waiting);
}

}  // namespace emulator
