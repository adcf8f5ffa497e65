// The order in which a persistent grid takes its tiles.
#pragma once
#include "tile/axes.cuh"

struct Work {
  int layer, batch;  // of the result, and of the operands
  int row, column;
  int first_round, rounds;  // a round is one stage's worth of the sum
};

// Within a layer, tiles go down bands of rows, so that those in flight together share both operands in L2.
// A cluster's blocks take neighbouring rows. Interleaved, the batches take turns, which suits groups that share cache
// lines.
template <int TileRows, int TileColumns, int Cluster, bool Interleaved = false>
struct TileOrder {
  i64 tiles;  // like the heights below, in clusters
  i64 height, band_height;
  i64 k_tiles, split_k_tiles;
  Divisor layer_tiles, band_tiles, batches;

  CK_DEVICE Work work(int tile, int rank) const {
    const int turn = Interleaved ? batches.quotient(tile) : tile, outer = layer_tiles.quotient(turn);
    const int in_layer = turn - outer * int(layer_tiles.value);
    const int layer = Interleaved ? tile + (outer - turn) * int(batches.value) : outer;
    const int band = band_tiles.quotient(in_layer), top = band * int(band_height);
    const u32 in_band = in_layer - band * int(band_tiles.value), rows = min(int(band_height), int(height) - top);
    const int split = batches.quotient(layer), first_round = split * int(split_k_tiles);
    return {layer,
            layer - split * int(batches.value),
            ((top + int(in_band % rows)) * Cluster + rank) * TileRows,
            int(in_band / rows) * TileColumns,
            first_round,
            min(int(split_k_tiles), int(k_tiles) - first_round)};
  }
};
