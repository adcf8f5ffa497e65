// Takes each thread's Rows × Columns patch of sums through the epilogue to the result. Threads lie Across to a row.
#pragma once
#include "tile/output.cuh"

// A thread whose patch is one vector wide stores it as it is. Wider patches, and rows that take no vectors, would
// scatter a warp's stores; so with StagingBytes (a thread's share of shared memory) the lanes first trade sums, and
// each then stores every `lanes`-th vector of their common run.
template <class Result, class Index, int Rows, int Columns, int Across, int StagingBytes>
struct PatchStore {
  static constexpr int width = Result::width, vectors = Columns / width;
  static constexpr int lanes = !StagingBytes ? 1 : Across < least_warp ? Across : least_warp;
  // The ds of this many rows are read together, before any is written: out may be one of them.
  static constexpr int batch = Rows * Columns <= 16 ? Rows : Columns < 16 ? 16 / Columns : 1;
  static_assert(Rows % batch == 0);

  template <class Sum>
  static CK_DEVICE void write(const Result& result, char* staging, const Sum (&sums)[Rows][Columns], Index layer,
                              Index first_row, Index first_column) {
    const int lane = threadIdx.x % lanes;
    const Index column = first_column - lane * Columns + lane * width;
    char* const run = staging + (threadIdx.x - lane) * StagingBytes;
#pragma unroll
    for (int top = 0; top < Rows; top += batch) {
      typename Result::Row rows[batch];
      typename Result::Values values[batch][vectors];
#pragma unroll
      for (int y = 0; y < batch; ++y) {
        rows[y] = result.row(layer, min(first_row + top + y, Index(result.rows) - 1));
        Vector<Sum, Columns> own;
#pragma unroll
        for (int x = 0; x < Columns; ++x) own[x] = sums[top + y][x];
        if constexpr (lanes > 1) {
          sync_warp();
          store(run + lane * StagingBytes, own);
          sync_warp();
        }
#pragma unroll
        for (int v = 0; v < vectors; ++v) {
          Vector<Sum, width> taken;
          if constexpr (lanes > 1) {
            const u32 at = (v * lanes + lane) * width;
            taken = load<Vector<Sum, width>>(run + at / Columns * StagingBytes + at % Columns * sizeof(Sum));
          } else {
#pragma unroll
            for (int i = 0; i < width; ++i) taken[i] = own[v * width + i];
          }
          values[y][v] = result.finish(taken, rows[y], column + v * lanes * width);
        }
      }
#pragma unroll
      for (int y = 0; y < batch; ++y)
#pragma unroll
        for (int v = 0; v < vectors; ++v)
          if (first_row + top + y < Index(result.rows)) result.write(values[y][v], rows[y], column + v * lanes * width);
    }
  }
};
