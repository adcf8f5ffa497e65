// Takes a block's tile of sums from shared memory through the epilogue to the result. Neighbouring threads take
// neighbouring addresses, so `ds` and the result move in whole lines, however the sums lay in registers.
#pragma once
#include "tile/output.cuh"

// The sum of column c lies at c ^ Flip, where Flip is 0 or 1.
template <class Result, class Sum, class Totals, int Flip, int Rows, int Columns, int Threads>
struct TotalsStore {
  static constexpr int across = Columns / Result::width, down = Threads / across;
  static constexpr int own_vectors = Rows / down;
  // The ds of this many vectors are read before any is written, as out may be one of them. More would hide more of
  // memory's latency, but each is a copy of the epilogue to compile.
  static constexpr int batch = own_vectors < 4 ? own_vectors : 4;
  static_assert(Threads % across == 0 && Rows % down == 0 && own_vectors % batch == 0);

  // For a result whose columns are adjacent. A thread's rows are neighbours, so that one miss in L1 fetches a column of
  // `ds` for several of them.
  static CK_DEVICE void write_across(const Result& result, const char* totals, int layer, int first_row,
                                     int first_column) {
    const int place = threadIdx.x % across * Result::width, column = first_column + place;
    const int top = threadIdx.x / across * own_vectors, rows = min(top + own_vectors, int(result.rows) - first_row);
    if (column >= int(result.columns)) return;
#pragma unroll 1
    for (int row = top; row < rows; row += batch) {
      typename Result::Row lines[batch];
      typename Result::Values values[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        lines[i] = result.row(layer, first_row + min(row + i, rows - 1));
        values[i] = result.finish(read(totals, row + i, place), lines[i], column);
      }
#pragma unroll
      for (int i = 0; i < batch; ++i)
        if (row + i < rows) result.write(values[i], lines[i], column);
    }
  }

  // For a result whose rows are adjacent.
  static CK_DEVICE void write_down(const Result& result, const char* totals, int layer, int first_row,
                                   int first_column) {
    constexpr int threads_down = Threads < Rows ? Threads : Rows, own = across / (Threads / threads_down);
    constexpr int together = own < batch ? own : batch;
    const int left = threadIdx.x / threads_down * own * Result::width;
    const int right = min(left + own * Result::width, int(result.columns) - first_column);
    const int rows = min(Rows, int(result.rows) - first_row);
#pragma unroll 1
    for (int row = threadIdx.x % threads_down; row < rows; row += threads_down) {
      const typename Result::Row line = result.row(layer, first_row + row);
#pragma unroll 1
      for (int place = left; place < right; place += together * Result::width) {
        typename Result::Values values[together];
#pragma unroll
        for (int i = 0, at = place; i < together; ++i, at += Result::width)
          values[i] = result.finish(read(totals, row, at), line, first_column + at);
#pragma unroll
        for (int i = 0; i < together; ++i) result.write(values[i], line, first_column + place + i * Result::width);
      }
    }
  }

 private:
  static CK_DEVICE typename Result::Sums read(const char* totals, int row, int place) {
    constexpr int within = Result::width > 1 ? Flip : 0;
    const auto lying = load<Vector<Sum, Result::width>>(totals + Totals::at(row, place ^ (Flip - within)));
    typename Result::Sums sums;
#pragma unroll
    for (int i = 0; i < Result::width; ++i) sums[i] = lying[i ^ within];
    return sums;
  }
};
