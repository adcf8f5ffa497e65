// Takes a warp's mma.sync accumulators, for some of a tile's pixels and bundles, through the epilogue to the result.
// They pass through the warp's buffer a chunk at a time, so that lanes can lie along whichever axis is contiguous.
#pragma once
#include "arch/mma.cuh"
#include "operand/vector_tile.cuh"
#include "tile/sink.cuh"

// The positions along an axis, in sets of Count that lie Spacing apart.
template <u32 Count, u32 Spacing>
struct Interleaving {
  static CK_DEVICE u32 position(u32 set, u32 member) {
    return (set / Spacing * Count + member) * Spacing + set % Spacing;
  }
  static CK_DEVICE u32 set(u32 position) { return position / (Count * Spacing) * Spacing + position % Spacing; }
  static CK_DEVICE u32 member(u32 position) { return position / Spacing % Count; }
};

template <class Result, class Index, class Config, int Rank>
struct PixelStore {
  static constexpr int width = Result::width, rows = Config::chunk_rows, columns = Config::chunk_columns;
  static constexpr int bundle_filters = Config::merged * Config::filters, bundle_columns = 8 * Config::column_tiles;
  static constexpr int across = Config::across, pixel_columns = bundle_columns / across;  // a bundle's are by pixel
  static constexpr int pitch = 4 * (columns | 8), bytes = Config::pooled ? 0 : rows * pitch;
  static_assert(bundle_filters % width == 0 && pixel_columns % width == 0);

  static constexpr int stack = Config::stacked ? Config::row_tiles : 1;
  using Down = Interleaving<stack, Config::row_spacing>;
  using Along = Interleaving<across, Config::column_spacing>;

  i64 pixels;
  Extents<Rank> extents;  // both count a stack of rows once, and so the pixels across a row of the product
  Extents<Rank> tile_extents;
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

  // Where in the tile a row of one of this warp's row tiles starts.
  CK_DEVICE Pixel pixel(u32 tile, u32 row) const {
    const int flat = (Config::stacked ? threadIdx.x / 32 : threadIdx.x / 32 * Config::row_tiles + tile) * 16 + row;
    Pixel found{extents.position(flat), flat < int(pixels)};
    found.position[Rank - 2] = Down::position(found.position[Rank - 2], Config::stacked ? tile : 0);
    found.position[Rank - 1] = Along::position(found.position[Rank - 1], 0);
    return found;
  }

  template <int RowTiles, int ColumnTiles>
  CK_DEVICE void write(const Result& result, char* buffer, const float (&accumulators)[RowTiles][ColumnTiles][4],
                       const Origin& origin) const {
    constexpr int wide = 8 * ColumnTiles / columns, chunks = 16 * RowTiles / rows * wide;
    const u32 lane = opaque(threadIdx.x) % 32;  // or its addresses would hold registers through the main loop
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const int top = chunk / wide * (rows / 16), left = chunk % wide * columns;
      if (!pixel(top, 0).exists) return;
      sync_warp();
#pragma unroll
      for (int known = 0; known < chunks; ++known) {  // registers cannot be indexed
        if (known != chunk) continue;
#pragma unroll
        for (int i = 0; i < rows * columns / 64; ++i) {
          const int down = i / (columns / 8), tile = i % (columns / 8);
          const float* pair =
              accumulators[known / wide * rows / 16 + down / 2][known % wide * columns / 8 + tile] + down % 2 * 2;
          // Plain stores would be merged into one copy, behind moves of every register.
          store_if<Space::shared>(true, buffer + at(lane / 4, lane % 4 * 2) + at(8 * down, 8 * tile),
                                  Vector<float, 2>{{{pair[0], pair[1]}}});
        }
      }
      sync_warp();
      if constexpr (Config::pixels_adjacent)
        finish_planes(result, buffer, origin, locate(origin, top, lane % rows).row, left, lane);
      else
        finish_pixels(result, buffer, origin, top, left, lane);
    }
  }

  // The same by all of the block's warps, which must be done with `buffer`. Then lanes lie along whole rows of the
  // tile. The buffer holds pairs of columns, each by row tile, warp and row.
  template <int Threads, int RowTiles, int ColumnTiles>
  CK_DEVICE void write_planes(const Result& result, char* buffer, const float (&accumulators)[RowTiles][ColumnTiles][4],
                              const Origin& origin) const {
    constexpr int stacks = Threads / 2 * RowTiles / stack, pair_bytes = 8 * (stack * stacks + 4);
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
    for (u32 index = thread; index < stack * across * u32(pixels); index += Threads) {
      const auto position = tile_extents.position(index);
      const Index row = row_at(origin, position);
      if (row < 0) continue;
      const u32 down = position[Rank - 2], along = position[Rank - 1];
      const u32 above = index - along - down * u32(tile_extents.lengths[Rank - 1].value);  // in other planes
      const u32 slot = above / (stack * across) + Down::set(down) * u32(extents.lengths[Rank - 1].value) +
                       Along::set(along) + Down::member(down) * stacks;
      const char* const pairs = buffer + (8 * slot + Along::member(along) * (pixel_columns / 2 * pair_bytes));
      finish_pixel<ColumnTiles, pair_bytes>(result, pairs, origin, result.row(0, row));
    }
  }

 private:
  // A batch's ds are read before any is written, as out may be one of them.
  template <int ColumnTiles, int PairBytes>
  static CK_DEVICE void finish_pixel(const Result& result, const char* pairs, const Origin& origin,
                                     const typename Result::Row& starts) {
    constexpr int most = Config::plane_columns, batch = bundle_filters < most ? bundle_filters : most;
    constexpr int whole = (Config::filters | most) & -(Config::filters | most);  // columns that exist together
    const i64 step = result.column_steps[0];
#pragma unroll 1
    for (u32 done = 0; done < 8 * ColumnTiles / across; done += most) {
      const u32 column = done / pixel_columns * bundle_columns + done % pixel_columns;
      const char* const first = pairs + column / 2 * PairBytes;
      const Run run = run_from(result, origin, column);
      typename Result::Values values[batch / width];
#pragma unroll
      for (int i = 0; i < batch; i += width)
        values[i / width] = result.finish(
            bit_cast<typename Result::Sums>(load<Vector<float, width>>(first + i / 2 * PairBytes + i % 2 * 4)), starts,
            run.first + i);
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

  struct Place {
    Index row;  // -1 if there is none
    int room;   // the outputs from it to the end of its row of pixels
  };

  // Where in the result one of a chunk's rows starts.
  CK_DEVICE Place locate(const Origin& origin, u32 top, u32 row) const {
    const auto [position, exists] = pixel(top + row / 16, row % 16);
    const Index room = Index(outputs[Rank - 1]) - origin.pixel[Rank - 1] - position[Rank - 1];
    return {row_at(origin, position, exists), int(min(room, Index(across * Config::column_spacing)))};
  }

  struct Run {
    Index first;
    int count;
  };

  // The result's columns from one of the warp's to the end of its bundle.
  static CK_DEVICE Run run_from(const Result& result, const Origin& origin, u32 column) {
    const int filter = origin.filter + column % pixel_columns;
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
    const Place own = locate(origin, top, lane % rows);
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
        const Place place = iterations > 2 && sizeof(Index) == 4
                                ? Place{shuffle(int(own.row), row), across > 1 ? shuffle(own.room, row) : 1}
                                : locate(origin, top, row);
        const int further = Along::position(0, (left + column) / pixel_columns % across);
        const Index out_row = across == 1 || (place.row >= 0 && further < place.room) ? place.row + further : -1;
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
