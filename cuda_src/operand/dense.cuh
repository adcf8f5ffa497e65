// Moves tiles of a matrix, or of a convolution's filters, by TMA.
// The map's axes are K and the rows (exchanged if the tile is transposed), then two for taps and batches.
#pragma once
#include "tile/axes.cuh"
#include "tile/swizzle.cuh"

// Sharers blocks of a cluster, whose ranks are Apart, each load a share of the tile into them all: some of its rows, or
// where the boxes of a transposed tile do not divide among them, a part of each box's K. A load takes StageTaps taps,
// and of each Runs tiles that follow each other along K. All go to consecutive tiles.
template <class Tile, int BatchRank, int TapRank, int Sharers, int Apart, int StageTaps = 1, int Runs = 1>
struct DenseLoader {
  static constexpr bool shares_k = Tile::transposed && Tile::boxes % Sharers;
  static constexpr int share_rows = Tile::held_rows / (shares_k ? 1 : Sharers);
  static_assert(Runs == 1 || !Tile::transposed);
  static_assert((shares_k ? Tile::depth / Sharers : share_rows) % 8 == 0, "a share starts where the swizzle does");

  i64 rows;
  Axes<i32, BatchRank, 2> batches;
  i64 first_tap;  // the taps may go backward along their axis of the map, and skip
  Axes<i32, TapRank, 1> taps;

  struct Cursor {
    int share, row, tap;
    Array<i32, 2> outer;
    u16 sharers;  // a bit for each
  };

  CK_DEVICE Cursor start(int batch, int row, int tap, int rank) const {
    static_assert(Sharers <= 2);
    const int place = rank / Apart % Sharers, share = place * (shares_k ? Tile::depth / Sharers : share_rows);
    const u16 sharers = (1 | 1 << Apart) << (rank - place * Apart);
    Cursor cursor{share, shares_k ? row : row + share, tap * StageTaps, batches.offsets(batch), sharers};
    cursor.outer[0] += int(first_tap);
    return cursor;
  }

  // TMA is slower to make zeros than to load. A box past the last row is never stored, so the first stands in for it.
  CK_DEVICE int inside(int row) const { return row < int(rows) ? row : 0; }

  CK_DEVICE void next_tap(Cursor& cursor) const { cursor.tap += StageTaps; }

  CK_DEVICE void load(const Cursor& at, const TensorMap& map, int channel, u32 tile, u32 barrier) const {
#pragma unroll
    for (int stage_tap = 0; stage_tap < StageTaps; ++stage_tap) {
      const u32 target =
          tile + stage_tap * Runs * Tile::bytes + at.share * (shares_k ? Tile::run_bytes : Tile::row_bytes);
      const int tap = at.outer[0] + taps.offsets(at.tap + stage_tap)[0];
      if constexpr (Tile::transposed) {
#pragma unroll
        for (int row = 0; row < share_rows; row += Tile::box_rows)
          tma_load<Sharers>(target + row * Tile::row_bytes, map, barrier, inside(at.row + row),
                            channel + shares_k * at.share, tap, at.outer[1], at.sharers);
      } else {
#pragma unroll
        for (int run = 0; run < Runs; ++run)
          tma_load<Sharers>(target + run * Tile::bytes, map, barrier, channel + run * Tile::depth, inside(at.row), tap,
                            at.outer[1], at.sharers);
      }
    }
  }
};

template <int BatchRank>
struct DenseStorer {
  Axes<i32, BatchRank, 2> batches;

  struct Cursor {
    int row;
    Array<i32, 2> outer;
  };

  CK_DEVICE Cursor start(int batch, int row) const { return {row, batches.offsets(batch)}; }

  CK_DEVICE void store(const Cursor& at, const TensorMap& map, int column, u32 source) const {
    tma_store(map, source, column, at.row, at.outer[0], at.outer[1]);
  }
};
