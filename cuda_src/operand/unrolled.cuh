// Copies an operand whose rows and whose K each run over several axes into panels, a K tile at a time. For a
// convolution's x that is the im2col matrix, which is never written out.
//
// A thread keeps the positions of its few rows in registers. Those along K are in a table of two halves in shared
// memory: every thread decodes one of the next half when the block starts on this one. So a barrier must come between
// `start` and the first `fill`, and between one `fill` and the next.
#pragma once
#include "operand/copy.cuh"
#include "operand/edges.cuh"
#include "tile/axes.cuh"

template <class Panel, int Threads, class Layout>
struct UnrolledLoader {
  using Index = typename Layout::Index;
  using Element = typename Layout::Element;
  static constexpr bool k_major = Layout::k_major;
  static constexpr int rank = Layout::Boundaries::size, width = Layout::width, size = sizeof(Element);
  using Edges = Choose<Layout::folds, FoldedEdges<Index, typename Layout::Boundaries>, ZeroEdges<Index, rank>>;
  using Position = typename Edges::Position;
  static constexpr int table_bytes = 2 * Threads * sizeof(Position), run = CopyShape<Panel, Layout>::run;
  // What the block's threads cover with one copy each.
  static constexpr int row_pass = k_major ? Threads / run : run * width, k_pass = k_major ? run * width : Threads / run;
  using Own = Copies<Panel, Layout, row_pass, k_pass>;
  static_assert(Threads % Panel::depth == 0);

  struct Cursor {
    const UnrolledLoader& loader;
    const char* source;
    Position* table;
    int first_k, depth, done, decoded;
    u32 k;
    Own copies;
    Position rows[Own::rows], at_k;

    CK_DEVICE void decode() {
      const int at = decoded + threadIdx.x;
      decoded += Threads;
      const auto offsets = loader.k_axes.offsets(Index(first_k + min(at, depth - 1)));
      table[u32(at) % (2 * Threads)] = loader.edges.of_k(offsets, at < depth);
    }

    // Copies the next K tile, with zeros for padding and past the end of K. Pieces go on past the last K tile, since a
    // branch would keep the compiler from mixing them with the products.
    CK_DEVICE void fill(char* panel, Piece piece) {
      const bool stops = piece.count == 1;
      if (stops && done >= depth) return;
      const Position* const positions = table + u32(done) % (2 * Threads) + k;
      if (!copies.idle) {
#pragma unroll
        for (int copy = 0; copy < Own::count; ++copy) {
          if (!piece.has(copy, Own::count)) continue;
          if (copy % Own::rows == 0) at_k = positions[copy / Own::rows * k_pass];
          Index offset;
          const bool exists = loader.edges.locate(rows[copy % Own::rows], at_k, offset);
          copies.start(panel, copy, source + i64(offset) * size, exists);
        }
      }
      if (!piece.is_last()) return;
      // The loop runs once at most. An `if` would be turned into predicates, which are issued for every K tile.
#pragma unroll 1
      while (decoded <= done + Threads && (!stops || decoded < depth)) decode();
      done += Panel::depth;
    }
  };

  i64 base, origin, rows;
  Axes<i64, Layout::batch_rank, 1> batches;
  Axes<Index, Layout::row_rank, 1 + rank> row_axes;
  Axes<Index, Layout::k_rank, 1 + rank> k_axes;
  Edges edges;

  // Rows past the last repeat it, since their accumulators are never stored.
  CK_DEVICE Cursor start(int batch, int first_row, int first_k, int depth, char* table) const {
    const u32 along = threadIdx.x % run * width, across = threadIdx.x / run;
    const u32 row = k_major ? across : along, k = k_major ? along : across;
    const bool idle = (row_pass > Panel::rows && row >= Panel::rows) || (k_pass > Panel::depth && k >= Panel::depth);
    const auto positions = reinterpret_cast<Position*>(table);
    Cursor cursor{*this, source(batch), positions, first_k, depth, 0, 0, k, {Panel::at(row, k), idle}};
    const int last = (int(rows) - 1) & (k_major ? -1 : -width);
#pragma unroll
    for (int i = 0; i < Own::rows; ++i)
      cursor.rows[i] = edges.of_row(row_axes.offsets(Index(min(first_row + int(row) + i * row_pass, last))));
    cursor.decode();
    return cursor;
  }

  // Added as integers, or the compiler adds the base again for every copy.
  CK_DEVICE const char* source(int batch) const {
    return reinterpret_cast<const char*>(base + origin + batches.offsets(batch)[0]);
  }
};
