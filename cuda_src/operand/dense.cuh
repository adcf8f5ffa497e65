// Moves tiles of a matrix, or of a convolution's filters, by TMA.
// The map's axes are the terms and the lines (exchanged if the tile is transposed), then two for taps and batches.
#pragma once
#include "tile/axes.cuh"
#include "tile/swizzle.cuh"

// Each of the Sharers blocks of a cluster loads its slice of the tile into them all.
// A load takes Slides taps, each of which may have several Planes. They go to consecutive tiles.
template <class Tile, int BatchRank, int TapRank, int Sharers, int Slides = 1, int Planes = 1>
struct DenseLoader {
  static constexpr int slice_lines = Tile::lines / Sharers;
  static_assert(Planes == 1 || !Tile::transposed);
  static_assert(slice_lines % (Tile::transposed ? Tile::box_lines : 8) == 0);

  Axes<i32, BatchRank, 2> batches;
  i64 first_tap;  // the taps may go backward along their axis of the map, and skip
  Axes<i32, TapRank, 1> taps;

  struct Cursor {
    int slice, line, tap;
    Array<i32, 2> outer;
  };

  CK_DEVICE Cursor start(int batch, int line, int tap, int rank) const {
    const int slice = Sharers > 1 ? rank * slice_lines : 0;
    Cursor cursor{slice, line + slice, tap * Slides * Planes, batches.offsets(batch)};
    cursor.outer[0] += int(first_tap);
    return cursor;
  }

  CK_DEVICE void next_tap(Cursor& cursor) const { cursor.tap += Slides * Planes; }

  CK_DEVICE void load(const Cursor& at, const TensorMap& map, int channel, u32 tile, u32 barrier) const {
#pragma unroll
    for (int slide = 0; slide < Slides; ++slide) {
      const u32 target = tile + slide * Planes * Tile::bytes + at.slice * Tile::line_bytes;
      const int tap = at.outer[0] + taps.offsets(at.tap + slide * Planes)[0];
      if constexpr (Tile::transposed) {
#pragma unroll
        for (int line = 0; line < slice_lines; line += Tile::box_lines)
          tma_load<Sharers>(target + line * Tile::line_bytes, map, barrier, at.line + line, channel, tap, at.outer[1]);
      } else {
#pragma unroll
        for (int plane = 0; plane < Planes; ++plane)
          tma_load<Sharers>(target + plane * Tile::bytes, map, barrier, channel, at.line, tap + plane, at.outer[1]);
      }
    }
  }
};

template <int LayerRank>
struct DenseStorer {
  Axes<i32, LayerRank, 2> layers;

  struct Cursor {
    int row;
    Array<i32, 2> outer;
  };

  CK_DEVICE Cursor start(int layer, int row) const { return {row, layers.offsets(layer)}; }

  CK_DEVICE void store(const Cursor& at, const TensorMap& map, int column, u32 source) const {
    tma_store(map, source, column, at.row, at.outer[0], at.outer[1]);
  }
};
