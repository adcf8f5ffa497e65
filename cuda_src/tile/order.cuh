// The order in which a persistent grid takes its tiles.
#pragma once
#include "tile/axes.cuh"

struct Work {
  int result_batch, batch;  // the result's counts through the splits too
  int row, column;
  int first_k_tile, k_tiles;
  int end_row = 0;  // of its group, in a grouped GEMM
  int part = -1;    // its place among the partial results, in a last wave that is split
};

// Within a batch, tiles go down bands of rows, so that those in flight together share both operands in L2.
// A cluster's blocks take neighbouring rows. Interleaved, consecutive tiles belong to consecutive batches, which suits
// groups that share cache lines.
template <int TileRows, int TileColumns, int Cluster, bool Interleaved = false>
struct TileOrder {
  i64 tiles, whole_bands;
  Divisor band_height, last_band_height;  // like `tiles`, in clusters
  i64 k_tiles, split_k_tiles;
  Divisor batch_tiles, band_tiles, batches;

  CK_DEVICE Work work(int tile, int rank) const {
    const int index = Interleaved ? batches.quotient(tile) : tile, outer = batch_tiles.quotient(index);
    const int in_batch = index - outer * int(batch_tiles.value);
    const int result_batch = Interleaved ? tile + (outer - index) * int(batches.value) : outer;
    const int band = band_tiles.quotient(in_batch), top = band * int(band_height.value);
    const Divisor height = band < int(whole_bands) ? band_height : last_band_height;
    const int in_band = in_batch - band * int(band_tiles.value), column = height.quotient(in_band);
    const int split = batches.quotient(result_batch), first_k_tile = split * int(split_k_tiles);
    return {result_batch,
            result_batch - split * int(batches.value),
            ((top + in_band - column * int(height.value)) * Cluster + rank) * TileRows,
            column * TileColumns,
            first_k_tile,
            min(int(split_k_tiles), int(k_tiles) - first_k_tile)};
  }
};
