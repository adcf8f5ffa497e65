// TMA. A load poisons its target when it is issued and fills it when its barrier is waited for.
// A store reads its source when it is waited for.
#include <algorithm>

#include "machine.h"

namespace emulator {
namespace {

constexpr u32 MAP_MARK = 0x70616d74;

// The same fields as ENCODED in tensor_maps.py.
struct Map {
  u64 address, strides[5];
  u32 last_indices[5], mark;
  u16 box[5];
  short lower[3], upper[3];
  u8 steps[3], axes, swizzle_bytes, im2col;

  i64 length(int axis) const { return last_indices[axis] + 1ll; }
};

// A box as rows along the contiguous axis. Of each row, the bytes from `begin` to `end` lie inside the tensor.
struct Box {
  u32 row_bytes, begin, end;
  std::vector<char*> rows;  // where the byte at `begin` is, or null for a row outside the tensor

  u32 bytes() const { return row_bytes * rows.size(); }
};

const Map& decode_map(const void* words, int axes, bool im2col) {
  const Map& map = *static_cast<const Map*>(words);
  if (map.mark != MAP_MARK) fault("this is not a tensor map");
  if (map.address % CHUNK) fault("a tensor map's address must be a multiple of 16");
  if (map.axes != axes || map.im2col != im2col)
    fault("the instruction takes %s map of %d axes, but got %s one of %d", im2col ? "an im2col" : "a tiled", axes,
          map.im2col ? "an im2col" : "a tiled", map.axes);
  if (map.box[0] * map.strides[0] != map.swizzle_bytes) fault("a box narrower than its swizzle is not modelled");
  return map;
}

Box empty_box(const Map& map, i64 start) {
  const i64 itemsize = map.strides[0], width = map.box[0];
  if (start * itemsize % CHUNK)
    fault("misaligned TMA copy: it starts at byte %lld of the inner axis", start * itemsize);
  const i64 begin = std::clamp<i64>(-start, 0, width), end = std::clamp(map.length(0) - start, begin, width);
  return {u32(width * itemsize), u32(begin * itemsize), u32(end * itemsize)};
}

void add_row(Box& box, const Map& map, const i64* index, const char* access) {
  uintptr_t address = map.address + index[0] * map.strides[0] + box.begin;
  bool inside = box.begin < box.end;
  for (int axis = 1; axis < map.axes; ++axis) {
    inside &= index[axis] >= 0 && index[axis] < map.length(axis);
    address += index[axis] * map.strides[axis];
  }
  if (inside) check_global(address, box.end - box.begin, access);
  box.rows.push_back(inside ? reinterpret_cast<char*>(address) : nullptr);
}

Box tiled_box(const Map& map, const int* start, const char* access) {
  Box box = empty_box(map, start[0]);
  for (i64 k = 0; k < map.box[3]; ++k)
    for (i64 j = 0; j < map.box[2]; ++j)
      for (i64 i = 0; i < map.box[1]; ++i) {
        const i64 index[] = {start[0], start[1] + i, start[2] + j, start[3] + k};
        add_row(box, map, index, access);
      }
  return box;
}

Box im2col_box(const Map& map, int channel, const int* start, i64 image, const u16* tap, const char* access) {
  const int rank = map.axes - 2, tap_bits = 16 / rank;
  i64 pixel[3], last[3];
  for (int axis = 0; axis < rank; ++axis) {
    pixel[axis] = start[axis];
    last[axis] = map.length(axis + 1) - 1 + map.upper[axis];
    if (tap[axis] >> tap_bits)
      fault("the tap offset %d does not fit the %d bits of rank %d", tap[axis], tap_bits, rank);
    if (pixel[axis] < map.lower[axis] || pixel[axis] > last[axis])
      fault("the walk starts at %d, outside the bounding box from %d to %lld", start[axis], map.lower[axis],
            last[axis]);
  }
  Box box = empty_box(map, channel);
  for (int row = 0; row < map.box[1]; ++row) {
    i64 index[5] = {channel};
    for (int axis = 0; axis < rank; ++axis) index[axis + 1] = pixel[axis] + tap[axis];
    index[rank + 1] = image;
    add_row(box, map, index, access);

    int axis = 0;
    for (; axis < rank && (pixel[axis] += map.steps[axis]) > last[axis]; ++axis) pixel[axis] = map.lower[axis];
    if (axis == rank) ++image;
  }
  return box;
}

u32 tile_offset(u32 address) {
  const u32 offset = shared_offset(address);
  if (offset % 128) fault("misaligned TMA copy: shared address %#x is not a multiple of 128", offset);
  return offset;
}

// Calls move(chunk in the tile, the same in the tensor, bytes) for all that lies inside the tensor. A swizzle stays
// within its row, so the tile is the same span of bytes whatever its offset.
template <class Byte, class Move>
void for_each_chunk(const Box& box, Byte* tile, u32 offset, Move move) {
  for (u32 row = 0; row < box.rows.size(); ++row)
    for (u32 byte = box.begin; box.rows[row] && byte < box.end; byte += CHUNK)
      move(tile + (swizzled(offset + row * box.row_bytes + byte, box.row_bytes) - offset),
           box.rows[row] + (byte - box.begin), std::min(CHUNK, box.end - byte));
}

void start_load(const Box& box, u32 rank, u32 target, u32 barrier_address) {
  Barrier& barrier = published_barrier(rank, shared_offset(barrier_address), "TMA load");
  const u32 offset = tile_offset(target);
  char* tile = overwritten_shared_bytes(cluster.blocks[rank], offset, box.bytes(), "TMA load");
  memset(tile, POISON, box.bytes());
  barrier.loads.push_back([box, tile, offset, &barrier] {
    memset(tile, 0, box.bytes());
    for_each_chunk(box, tile, offset, [](char* shared, char* global, u32 bytes) { memcpy(shared, global, bytes); });
    count_bytes(barrier, box.bytes());
  });
}

void start_store(const Box& box, u32 source) {
  const u32 offset = tile_offset(source);
  const char* tile = fenced_shared_bytes(*self->block, offset, box.bytes(), "TMA store");
  // TMA may read at any time from now to the wait, so the source must be the same at both ends.
  self->stores.push_back([box, tile, offset, at_issue = std::string(tile, box.bytes())] {
    for_each_chunk(box, tile, offset, [&](const char* shared, char* global, u32 bytes) {
      if (memcmp(shared, &at_issue[shared - tile], bytes)) fault("the source of a TMA store changed before its wait");
      memcpy(global, shared, bytes);
    });
  });
}

}  // namespace

void tma_load(u32 target, const void* map, u32 barrier, const int* start, u32 mask) {
  const Box box = tiled_box(decode_map(map, 4, false), start, "TMA load");
  if (!mask) start_load(box, self->block->rank, target, barrier);
  for (u32 rank = 0; mask >> rank; ++rank)
    if (mask >> rank & 1) start_load(box, rank, target, barrier);
}

void tma_load_im2col(u32 target, const void* map, u32 barrier, int rank, int channel, const int* pixel, int image,
                     const u16* tap) {
  start_load(im2col_box(decode_map(map, rank + 2, true), channel, pixel, image, tap, "TMA load"), self->block->rank,
             target, barrier);
}

void tma_store(const void* map, u32 source, const int* start) {
  if (*std::min_element(start, start + 4) < 0) fault("a TMA store cannot start at a negative coordinate");
  start_store(tiled_box(decode_map(map, 4, false), start, "TMA store"), source);
}

void tma_store_im2col(const void* map, u32 source, int rank, int channel, const int* pixel, int image) {
  const Map& walk = decode_map(map, rank + 2, true);
  for (int axis = 0; axis < rank; ++axis)
    if (walk.lower[axis] < 0 || walk.upper[axis] > 0)
      fault("the bounding box of a TMA store must lie within the tensor");
  const u16 no_tap[3] = {};
  start_store(im2col_box(walk, channel, pixel, image, no_tap, "TMA store"), source);
}

void tma_store_wait(int pending) {
  auto& stores = self->stores;
  if (int(stores.size()) <= pending) return;
  stall();
  const auto end = stores.end() - pending;
  for (auto store = stores.begin(); store != end; ++store) (*store)();
  stores.erase(stores.begin(), end);
}

}  // namespace emulator
