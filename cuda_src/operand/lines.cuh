// Tiles of a matrix whose lines do not start on 16 bytes, so that TMA cannot read them. A line is a row of the tile or,
// if it is transposed, one k of all its rows. A warpgroup copies the aligned vectors that each line touches, and the
// consumers pick their elements from those. A line keeps its place in a sector, which cp.async would otherwise fetch
// twice: it starts `lead` bytes into its room. The leads repeat every 16 lines, so they are the same in all tiles.
#pragma once
#include "arch/hopper.cuh"
#include "tile/axes.cuh"

// `first` and `pitch` are the low bits of the matrix's address and of the distance between its lines.
struct Leads {
  u32 first, pitch;

  CK_DEVICE int of(u32 line) const { return (first + line * pitch) % 32; }
};

template <class Element, int Rows, int Depth, bool Transposed>
struct LineTile {
  static constexpr bool transposed = Transposed;
  static constexpr int depth = Depth, size = sizeof(Element), row_bytes = Depth * size, steps = row_bytes / 32;
  static constexpr int lines = Transposed ? Depth : Rows, line_bytes = (Transposed ? Rows : Depth) * size;
  static constexpr int room = line_bytes + 32, bytes = lines * room;
  static_assert(lines % 16 == 0 && line_bytes % 128 == 0);

  // The element `down` and `along` from a lane's own. With those known, a few registers serve all its reads.
  static CK_DEVICE const char* element(const char* tile, Leads leads, int row, int k, int down, int along) {
    const int line = Transposed ? k : row, further = Transposed ? along : down;
    const int own = line * room + leads.of(line + further % (32 / size)) + (Transposed ? row : k) * size;
    return tile + own + (further * room + (Transposed ? down : along) * size);
  }

  // A warp's 16 rows from `top`, by 32 bytes of K, as wgmma_from_registers takes them.
  static CK_DEVICE void read(u32 (&words)[4], const char* tile, Leads leads, int top, int step, int lane) {
    constexpr int terms = 4 / size;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto term = [&](int j) -> u32 {
        const int along = (8 * step + i / 2 * 4) * terms + j;
        return load<Word<size>>(element(tile, leads, top + lane / 4, lane % 4 * terms, i % 2 * 8, along));
      };
      words[i] = terms == 1 ? term(0) : __byte_perm(term(0), term(1), 0x5410);
    }
  }
};

// The matrix must start on 16 bytes, or a vector would reach before it. The rows past its last hold anything.
template <class Tile, int BatchRank>
struct LineLoader {
  const char* x;
  i64 pitch, rows, depth;
  Axes<i64, BatchRank, 1> batches;

  CK_DEVICE const char* matrix(int batch) const { return x + batches.offsets(batch)[0]; }
  CK_DEVICE Leads leads(int batch) const { return {u32(u64(matrix(batch))), u32(pitch)}; }

  // Eight of the 128 threads share every 16th line. They take 128 bytes at a time, and then the lines' last sectors.
  CK_DEVICE void copy(const char* matrix, int row, int k, char* tile, int thread) const {
    const int own_line = thread / 8, copier = thread % 8;
    const int line = (Tile::transposed ? k : row) + own_line, first = Tile::transposed ? row : k;
    const int lines = int(Tile::transposed ? depth : rows) - line;
    const int length = min(int(Tile::transposed ? rows : depth) - first, Tile::line_bytes / Tile::size) * Tile::size;
    const char* const start = matrix + line * pitch + i64(first) * Tile::size;
    const int lead = u32(u64(start)) % 32, end = length > 0 ? lead + length : 0;
    const auto each_vector = [&](auto copy_vector) {
      const auto visit = [&](int own_down, int own_at, int down, int at) {
        const bool exists = (down < lines - own_down) & (at > 0 || own_at + 16 > lead);
        copy_vector(tile + ((own_line + own_down) * Tile::room + own_at) + (down * Tile::room + at),
                    start + (own_down * pitch + own_at - lead) + down * pitch + at, exists, end - own_at - at);
      };
#pragma unroll
      for (int down = 0; down < Tile::lines; down += 16)
#pragma unroll
        for (int at = 0; at < Tile::line_bytes; at += 128) visit(0, 16 * copier, down, at);
#pragma unroll
      for (int down = 0; down < Tile::lines; down += 64)
        if (Tile::lines % 64 == 0 || down + copier / 2 * 16 < Tile::lines)
          visit(copier / 2 * 16, copier % 2 * 16, down, Tile::line_bytes);
    };
    // Only the end of K needs zeros, and only near it can a whole vector reach past the matrix.
    if (k + Tile::depth + 8 <= int(depth))
      each_vector(
          [](char* to, const char* from, bool exists, int left) { copy_async<16>(to, from, exists & (left > 0)); });
    else
      each_vector([](char* to, const char* from, bool exists, int left) {
        copy_start_async(to, from, exists ? min(max(left, 0), 16) : 0);
      });
  }
};
