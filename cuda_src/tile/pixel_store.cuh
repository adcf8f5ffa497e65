// Takes a warp's mma.sync accumulators, for some of a tile's pixels and bundles, through the epilogue to the result.
// They pass through the warp's buffer a chunk at a time, so that lanes can lie along whichever axis is contiguous.
#pragma once
#include "arch/mma.cuh"
#include "operand/vector_tile.cuh"
#include "tile/sink.cuh"

template <class Result, class Index, class Config, int Rank>
struct PixelStore {
  static constexpr int width = Result::width, rows = Config::chunk_rows, columns = Config::chunk_columns;
  static constexpr int bundle_filters = Config::merged * Config::filters, bundle_columns = 8 * Config::column_tiles;
  static constexpr int pitch = 4 * (columns | 8), bytes = Config::pooled ? 0 : rows * pitch;
  static_assert(bundle_filters % width == 0 && 8 % width == 0);

  i64 pixels;
  Extents<Rank> extents;  // both count a stack of rows once
  Divisor tile_rows;
  i64 outputs[Rank];

  // Where a warp's accumulators start.
  struct Origin {
    Array<Index, Rank> pixel;
    Index bundle;
    int filter;
  };

  struct Pixel {
    Array<int, Rank> position;
    bool exists;
  };

  // Where in the tile a row of one of this warp's row tiles lies.
  CK_DEVICE Pixel pixel(u32 tile, u32 row) const {
    constexpr int stack = Config::stacked ? Config::row_tiles : 1;
    const int flat = (Config::stacked ? threadIdx.x / 32 : threadIdx.x / 32 * Config::row_tiles + tile) * 16 + row;
    Pixel found{extents.position(flat), flat < int(pixels)};
    const u32 number = found.position[Rank - 2], spacing = Config::row_spacing;  // stacks of spaced rows interleave
    found.position[Rank - 2] = (number / spacing * stack + (Config::stacked ? tile : 0)) * spacing + number % spacing;
    return found;
  }

  template <int RowTiles, int ColumnTiles>
  CK_DEVICE void write(const Result& result, char* buffer, const float (&accumulators)[RowTiles][ColumnTiles][4],
                       const Origin& origin) const {
    constexpr int across = 8 * ColumnTiles / columns, chunks = 16 * RowTiles / rows * across;
    const u32 lane = opaque(threadIdx.x) % 32;  // or its addresses would hold registers through the main loop
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const int top = chunk / across * (rows / 16), left = chunk % across * columns;
      if (!pixel(top, 0).exists) return;
      sync_warp();
#pragma unroll
      for (int known = 0; known < chunks; ++known) {  // registers cannot be indexed
        if (known != chunk) continue;
#pragma unroll
        for (int i = 0; i < rows * columns / 64; ++i) {
          const int down = i / (columns / 8), tile = i % (columns / 8);
          const float* pair =
              accumulators[known / across * rows / 16 + down / 2][known % across * columns / 8 + tile] + down % 2 * 2;
          // Plain stores would be merged into one copy, behind moves of every register.
          store_if<Space::shared>(true, buffer + at(lane / 4, lane % 4 * 2) + at(8 * down, 8 * tile),
                                  Vector<float, 2>{{{pair[0], pair[1]}}});
        }
      }
      sync_warp();
      if constexpr (Config::pixels_adjacent)
        finish_planes(result, buffer, origin, locate(origin, top, lane % rows), left, lane);
      else
        finish_pixels(result, buffer, origin, top, left, lane);
    }
  }

  // The same by all of the block's warps, which must be done with `buffer`. Then lanes lie along whole rows of the tile.
  // The buffer holds pairs of columns, each by row tile, warp and row.
  template <int Threads, int RowTiles, int ColumnTiles>
  CK_DEVICE void write_planes(const Result& result, char* buffer, const float (&accumulators)[RowTiles][ColumnTiles][4],
                              const Origin& origin) const {
    constexpr int stack = Config::stacked ? RowTiles : 1, stacks = Threads / 2 * RowTiles / stack;
    constexpr int pair_bytes = 8 * (stack * stacks + 4), spacing = Config::row_spacing;
    const u32 thread = opaque(threadIdx.x);
    char* const own = buffer + thread % 4 * pair_bytes + 8 * (thread / 32 * 16 * (RowTiles / stack) + thread % 32 / 4);
#pragma unroll
    for (int i = 0; i < 2 * RowTiles * ColumnTiles; ++i) {
      const int tile = i / 2 % RowTiles, column_tile = i / 2 / RowTiles;
      const float* pair = accumulators[tile][column_tile] + i % 2 * 2;
      store(own + 4 * column_tile * pair_bytes + 8 * (tile * (Config::stacked ? stacks : 16) + i % 2 * 8),
            Vector<float, 2>{{{pair[0], pair[1]}}});
    }
    __syncthreads();
#pragma unroll 1
    for (u32 index = thread; index < stack * u32(pixels); index += Threads) {
      Extents<Rank> whole = extents;
      whole.lengths[Rank - 2] = tile_rows;
      const auto position = whole.position(index);
      const Index row = row_at(origin, position);
      if (row < 0) continue;
      u32 slot = index;
      if constexpr (Config::stacked) {
        const u32 down = position[Rank - 2], width = extents.lengths[Rank - 1].value;
        const u32 number = down / (stack * spacing) * spacing + down % spacing;
        slot = (index - position[Rank - 1] - down * width) / stack + number * width + position[Rank - 1] +
               down / spacing % stack * stacks;
      }
      finish_pixel<ColumnTiles, pair_bytes>(result, buffer + 8 * slot, origin, result.row(0, row));
    }
  }

 private:
  // A batch's ds are read before any is written, as out may be one of them.
  template <int ColumnTiles, int PairBytes>
  static CK_DEVICE void finish_pixel(const Result& result, const char* pairs, const Origin& origin,
                                     const typename Result::Row& starts) {
    constexpr int tiles = Config::column_tiles, most = tiles % 2 == 0 ? 16 : tiles == 3 ? 24 : 8;
    constexpr int batch = bundle_filters < most ? bundle_filters : most;  // of columns
    constexpr int whole = Config::filters % 8 == 0 ? 8 : Config::filters % 4 == 0 ? 4 : Config::filters % 2 ? 1 : width;  // exist together
    const i64 step = result.column_steps[0];
#pragma unroll 1
    for (u32 column = 0; column < 8 * ColumnTiles; column += most, pairs += most / 2 * PairBytes) {
      const Run run = run_from(result, origin, column);
      typename Result::Values values[batch / width];
#pragma unroll
      for (int i = 0; i < batch; i += width)
        values[i / width] = result.finish(bit_cast<typename Result::Sums>(load<Vector<float, width>>(pairs + i / 2 * PairBytes + i % 2 * 4)),
                                          starts, run.first + i);
      char* place = starts[0] + Index(Word<sizeof(Index)>(run.first) * Word<sizeof(Index)>(step));
#pragma unroll
      for (int i = 0; i < batch; ++i, place += step)
        if (i / whole * whole < run.count) store(place, values[i / width][i % width]);
    }
  }

  // The result's row at a position in the tile, or -1 if it has none.
  CK_DEVICE Index row_at(const Origin& origin, const Array<int, Rank>& position, bool exists = true) const {
    Word<sizeof(Index)> found = 0;
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) {
      const Index output = origin.pixel[axis] + position[axis];
      exists &= output < Index(outputs[axis]);
      found = found * Index(outputs[axis]) + output;
    }
    return exists ? Index(found) : -1;
  }

  // Vectors trade places in some rows, so that the reads of eight lanes fall in different banks.
  static CK_DEVICE u32 at(u32 row, u32 column) {
    return row * pitch + (4 * column ^ (Config::pixels_adjacent ? row / 4 : row) % 2 * 16);
  }

  // The result's row for one of a chunk's, or -1 if it has none.
  CK_DEVICE Index locate(const Origin& origin, u32 top, u32 row) const {
    const auto [position, exists] = pixel(top + row / 16, row % 16);
    return row_at(origin, position, exists);
  }

  struct Run {
    Index first;
    int count;
  };

  // The result's columns from one of the warp's to the end of its bundle.
  static CK_DEVICE Run run_from(const Result& result, const Origin& origin, u32 column) {
    const int filter = origin.filter + column % bundle_columns;
    const Index first = (origin.bundle + column / bundle_columns) * bundle_filters + filter;
    return {first, int(min(Index(bundle_filters - filter), Index(result.columns) - first))};
  }

  static CK_DEVICE auto sums_at(const char* buffer, u32 row, u32 column) {
    constexpr int read_width = width < 4 ? width : 4;
    typename Result::Sums sums;
#pragma unroll
    for (int j = 0; j < width; j += read_width) {
      const auto some = load<Vector<float, read_width>>(buffer + at(row, column + j));
#pragma unroll
      for (int k = 0; k < read_width; ++k) sums[j + k] = some[k];
    }
    return sums;
  }

  // A lane keeps to its own row, and steps from plane to plane. Here and below, a batch's ds are read before any is
  // written, as out may be one of them.
  static CK_DEVICE void finish_planes(const Result& result, const char* buffer, const Origin& origin, Index own_row,
                                      u32 left, u32 lane) {
    constexpr int tiles = columns / 8, span = rows / 4;  // a lane's columns of each tile
    constexpr int vectors = ((bundle_filters < span ? bundle_filters : span) + width - 1) / width;
    constexpr int batch = tiles % 2 == 0 && vectors <= 2 ? 2 : tiles == 3 && vectors <= 2 ? 3 : 1;
    constexpr int whole = Config::filters % width ? 1 : width;  // columns that exist together
    const auto starts = result.row(0, max(own_row, Index(0)));
    const i64 step = result.column_steps[0];
#pragma unroll 1
    for (u32 done = 0; done < tiles; done += batch) {
      Run runs[batch];
      typename Result::Values values[batch][vectors];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const u32 column = 8 * (done + i) + lane / rows * span;
        runs[i] = run_from(result, origin, left + column);
#pragma unroll
        for (int j = 0; j < vectors; ++j)
          values[i][j] =
              result.finish(sums_at(buffer, lane % rows, column + j * width), starts, runs[i].first + j * width);
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int count = own_row < 0 ? 0 : runs[i].count;
        char* place = starts[0] + Index(Word<sizeof(Index)>(runs[i].first) * Word<sizeof(Index)>(step));
#pragma unroll
        for (int j = 0; j < vectors * width; ++j, place += step)
          if (j / whole * whole < count) store(place, values[i][j / width][j % width]);
      }
    }
  }

  // Lanes lie along the channels. If each has many rows, it asks the one lane that locates a row.
  CK_DEVICE void finish_pixels(const Result& result, const char* buffer, const Origin& origin, u32 top, u32 left,
                               u32 lane) const {
    constexpr int vectors = columns / width, items = rows * vectors, iterations = (items + 31) / 32;
    constexpr int batch = iterations % 4 == 0 ? 4 : iterations % 3 == 0 ? 3 : iterations % 2 == 0 ? 2 : 1;
    const Index own_row = locate(origin, top, lane % rows);
#pragma unroll 1
    for (u32 done = 0; done < iterations; done += batch) {
      bool exists[batch];
      Index out_columns[batch];
      typename Result::Row out_rows[batch];
      typename Result::Values values[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const u32 item = 32 * (done + i) + lane, column = item % vectors * width;
        const u32 row = items % 32 ? item / vectors % rows : item / vectors;
        const Index out_row =
            iterations > 2 && sizeof(Index) == 4 ? shuffle(int(own_row), row) : locate(origin, top, row);
        const Run run = run_from(result, origin, left + column);
        exists[i] = out_row >= 0 && run.count > 0 && (items % 32 == 0 || item < items);
        out_rows[i] = result.row(0, max(out_row, Index(0)));
        out_columns[i] = run.first;
        values[i] = result.finish(sums_at(buffer, row, column), out_rows[i], run.first);
      }
#pragma unroll
      for (int i = 0; i < batch; ++i)
        if (exists[i]) result.write(values[i], out_rows[i], out_columns[i]);
    }
  }
};
