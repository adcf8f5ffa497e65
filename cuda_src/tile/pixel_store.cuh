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
  static constexpr int pitch = 4 * (columns | 8), bytes = rows * pitch;
  static_assert(bundle_filters % width == 0 && 8 % width == 0);

  i64 pixels;
  Extents<Rank> extents;  // both count a stack of rows once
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
    found.position[Rank - 2] = found.position[Rank - 2] * stack + (Config::stacked ? tile : 0);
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
          store(buffer + at(lane / 4, lane % 4 * 2) + at(8 * down, 8 * tile), Vector<float, 2>{{{pair[0], pair[1]}}});
        }
      }
      sync_warp();
      finish(result, buffer, origin, top, left, lane);
    }
  }

 private:
  struct Target {
    Index row, column;
    bool exists;
  };

  // Vectors trade places in some rows, so that the reads of eight lanes fall in different banks.
  static CK_DEVICE u32 at(u32 row, u32 column) {
    return row * pitch + (4 * column ^ (Config::pixels_adjacent ? row / 4 : row) % 2 * 16);
  }

  CK_DEVICE Target locate(const Result& result, const Origin& origin, u32 top, u32 row, u32 column) const {
    const auto [in_tile, exists] = pixel(top + row / 16, row % 16);
    Target found{0, 0, exists};
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) {
      const Index output = origin.pixel[axis] + in_tile[axis];
      found.exists &= output < Index(outputs[axis]);
      found.row = found.row * Index(outputs[axis]) + output;
    }
    found.row = found.exists ? found.row : 0;
    const int filter = origin.filter + column % bundle_columns;
    found.column = (origin.bundle + column / bundle_columns) * bundle_filters + filter;
    found.exists &= filter < bundle_filters && found.column < Index(result.columns);
    return found;
  }

  // A batch's ds are read before any is written, as out may be one of them.
  CK_DEVICE void finish(const Result& result, const char* buffer, const Origin& origin, int top, int left,
                        u32 lane) const {
    constexpr int vectors = columns / width, items = rows * vectors, iterations = (items + 31) / 32;
    constexpr int batch = iterations % 4 == 0 ? 4 : iterations % 3 == 0 ? 3 : iterations % 2 == 0 ? 2 : 1;
    constexpr int read_width = width < 4 ? width : 4;
#pragma unroll 1
    for (u32 done = 0; done < iterations; done += batch) {
      Target targets[batch];
      typename Result::Row out_rows[batch];
      typename Result::Values values[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const u32 item = 32 * (done + i) + lane;
        const u32 row = Config::pixels_adjacent ? lane % rows : items % 32 ? item / vectors % rows : item / vectors;
        const u32 column = width * (Config::pixels_adjacent ? item / rows % vectors : item % vectors);
        typename Result::Sums sums;
#pragma unroll
        for (int j = 0; j < width; j += read_width) {
          const auto some = load<Vector<float, read_width>>(buffer + at(row, column + j));
#pragma unroll
          for (int k = 0; k < read_width; ++k) sums[j + k] = some[k];
        }
        targets[i] = locate(result, origin, top, row, left + column);
        targets[i].exists &= items % 32 == 0 || item < items;
        out_rows[i] = result.row(0, targets[i].row);
        values[i] = result.finish(sums, out_rows[i], targets[i].column);
      }
#pragma unroll
      for (int i = 0; i < batch; ++i)
        if (targets[i].exists) result.write(values[i], out_rows[i], targets[i].column);
    }
  }
};
