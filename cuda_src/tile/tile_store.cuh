// Takes a block's Count tiles of totals, each Rows × Columns, from shared memory through the epilogue to the result.
// Neighbouring threads store neighbouring vectors, so `ds` and the result move in whole cache lines, however the
// accumulators lay in registers. A run is a row of a tile, or a column of vectors if the result has its RowsAdjacent.
#pragma once
#include "tile/sink.cuh"

// Threads take turns at the vectors, which suits runs of any length. With LongRuns, a thread instead keeps its position
// in the run and takes neighbouring runs: it then finds half of each address once, and one miss in L1 fetches a column
// of `ds` for several of its rows.
template <class Result, class Index, int Threads, int Count, int Rows, int Columns, bool RowsAdjacent,
          bool LongRuns = false, int MostBatch = 4>
struct TileStore {
  static constexpr int width = Result::width, size = Rows * Columns;
  static constexpr int run = RowsAdjacent ? Rows : Columns / width, runs = size / width / run;
  static constexpr bool by_runs = LongRuns && Threads % run == 0;
  static constexpr int own = (Count * run * runs + Threads - 1) / Threads;
  // The ds of this many vectors are read before any is written, as out may be one of them. More would hide more of
  // memory's latency, but each is a copy of the epilogue to compile.
  static constexpr int batch = own > MostBatch / 2 ? MostBatch : own;
  static_assert(Columns % width == 0 && (!by_runs || (Count == 1 && own * Threads == run * runs && own % batch == 0)));

  // An element's index within its tile, in the order of the stores.
  static CK_DEVICE int index(int row, int column) {
    return RowsAdjacent ? column * Rows + row : row * Columns + column;
  }

  // Of the first `tiles`. `origin(tile)` starts with its batch and first row. `totals(tile, row, column)` is a vector.
  template <class Origin, class Totals>
  static CK_DEVICE void write(const Result& result, int tiles, int first_column, Origin origin, Totals totals) {
    constexpr u32 step = by_runs ? 1 : Threads;
    u32 first = threadIdx.x, end = tiles * run * runs;
    if constexpr (by_runs) {
      const int columns_left = int(result.columns) - first_column, rows_left = int(result.rows) - origin(0)[1];
      first = threadIdx.x / run * own;
      end = min(first + own, RowsAdjacent ? u32(columns_left + width - 1) / width : u32(rows_left));
    }
#pragma unroll 1
    for (; first < end; first += batch * step) {
      typename Result::Row rows[batch];
      typename Result::Values values[batch];
      int columns[batch];
      bool inside[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        // What lies outside is worked out as a copy of something inside, so that no branch separates the reads.
        const u32 wanted = (first + i * step) * width, at = by_runs ? wanted : min(wanted, (end - 1) * width);
        const u32 tile = Count > 1 ? at / size : 0, within = at - tile * size;
        const u32 outer = by_runs ? first + i : within / (run * width);
        const u32 inner = (by_runs ? threadIdx.x * width : within) % (run * width);
        const u32 row = RowsAdjacent ? inner / width : outer, column = RowsAdjacent ? outer * width : inner;
        const auto start = origin(tile);
        inside[i] = wanted == at && start[1] + Index(row) < Index(result.rows);
        columns[i] = first_column + column;
        rows[i] = result.row(start[0], min(start[1] + Index(row), Index(result.rows) - 1));
        values[i] = result.finish(totals(tile, row, column), rows[i], columns[i]);
      }
#pragma unroll
      for (int i = 0; i < batch; ++i)
        if (inside[i]) result.write(values[i], rows[i], columns[i]);
    }
  }
};
