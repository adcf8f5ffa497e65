// Copies a matrix with any strides into panels, a K tile at a time.
#pragma once
#include "operand/copy.cuh"
#include "tile/axes.cuh"

// A thread keeps one position on the contiguous axis, which is K if `k_major`, and makes several passes across it.
template <class Panel, int Threads, class Layout>
struct StridedLoader {
  using Shape = CopyShape<Panel, Layout>;
  static constexpr bool k_major = Layout::k_major;
  static constexpr int table_bytes = 0, run = Shape::run, runs = Shape::along / run, pass = Threads / Shape::along;
  static_assert(Threads / banks % runs == 0);

  struct Cursor {
    const char* source;
    i64 pass_step, k_tile_step;
    int rows_left, k_left;  // from this thread's first element on
    Copies<Panel, Layout, k_major ? pass : Panel::rows, k_major ? Panel::depth : pass> copies;
    const char* from;  // the next copy's source

    // Copies the next K tile, with zeros past the last row and past the end of K.
    CK_DEVICE void fill(char* panel, Piece piece) {
      constexpr int count = decltype(copies)::count;
      const int left = k_major && k_left > 0 ? rows_left : k_left;
      if (piece.index == 0) from = source;
#pragma unroll
      for (int copy = 0; copy < count; ++copy) {
        if (!piece.has(copy, count)) continue;
        if (!copies.idle) copies.start(panel, copy, from, copy * pass < left);
        from += pass_step;
      }
      if (!piece.is_last()) return;
      source += k_tile_step;
      k_left -= Panel::depth;
    }
  };

  const char* base;
  i64 rows, row_step, k_step;
  Axes<i64, Layout::batch_rank, 1> batches;

  CK_DEVICE Cursor start(int batch, int first_row, int first_k, int depth, char*) const {
    constexpr int breadth = k_major ? Panel::rows : Panel::depth;
    const u32 member = threadIdx.x % banks, group = threadIdx.x / banks;
    const int along = (group % runs * run + member % run) * Layout::width;
    const int across = group / runs * (banks / run) + member / run;
    const int row = k_major ? across : along, k = k_major ? along : across;
    const int rows_left = int(rows) - first_row - row;
    return {address(batch, first_row + row, first_k + k),
            pass * (k_major ? row_step : k_step),
            Panel::depth * k_step,
            rows_left,
            rows_left > 0 ? depth - k : 0,
            {Panel::at(row, k), pass > breadth && across >= breadth}};
  }

  CK_DEVICE const char* address(int batch, int row, int k) const {
    return base + batches.offsets(batch)[0] + row * row_step + k * k_step;
  }
};
