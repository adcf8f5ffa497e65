// Takes mma.sync accumulators, for a tile's pixels and some bundles, through the epilogue to the result. They pass
// through shared memory, so that lanes can lie along whichever axis is contiguous.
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
  static constexpr int pitch = 4 * (columns | 8), bytes = Config::pixels_adjacent ? 0 : rows * pitch;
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

  // Where channels are adjacent, a warp's sums pass through its own buffer, a chunk at a time.
  template <int RowTiles, int ColumnTiles>
  CK_DEVICE void write_pixels(const Result& result, char* buffer, const float (&accumulators)[RowTiles][ColumnTiles][4],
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
      finish_pixels(result, buffer, origin, top, left, lane);
    }
  }

  // Where pixels are adjacent, all of the block's sums pass together, so that lanes lie along whole rows of the tile.
  // The buffer holds pairs of columns, each by row tile, warp and row. Every warp must be done with what it held.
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
    // Where there are fewer pixels than threads, several teams share out the columns.
    constexpr u32 team =
        stack * stacks * across / plane_pixels < Threads ? stack * stacks * across / plane_pixels : Threads;
#pragma unroll 1
    for (u32 index = thread % team * plane_pixels; index < stack * across * u32(pixels); index += team * plane_pixels) {
      const auto position = tile_extents.position(index);
      const Index row = row_at(origin, position);
      if (row < 0) continue;
      const u32 down = position[Rank - 2], along = position[Rank - 1];
      const u32 above = index - along - down * u32(tile_extents.lengths[Rank - 1].value);  // in other planes
      const u32 slot = above / (stack * across) + Down::set(down) * u32(extents.lengths[Rank - 1].value) +
                       Along::set(along) + Down::member(down) * stacks;
      const char* const pairs = buffer + (8 * slot + Along::member(along) * (pixel_columns / 2 * pair_bytes));
      typename Result::Row starts[plane_pixels];
#pragma unroll
      for (int i = 0; i < plane_pixels; ++i) starts[i] = result.row(0, row + i);
      constexpr u32 count = 8 * ColumnTiles / across, most = Config::plane_columns, unrolled = most < 8 ? 4 : 1;
#pragma unroll unrolled
      for (u32 done = team < Threads ? thread / team * most : 0; done < count; done += Threads / team * most)
        finish_planes<pair_bytes>(result, pairs, origin, starts,
                                  done / pixel_columns * bundle_columns + done % pixel_columns);
    }
  }

 private:
  static constexpr int plane_pixels = Config::plane_pixels;  // that a thread stores at once, if they are aligned

  // Some columns of a thread's pixels. Here and below, a batch's ds are read before any is written, as out may be one.
  template <int PairBytes>
  static CK_DEVICE void finish_planes(const Result& result, const char* pairs, const Origin& origin,
                                      const typename Result::Row (&starts)[plane_pixels], u32 column) {
    constexpr int most = Config::plane_columns, batch = bundle_filters < most ? bundle_filters : most;
    constexpr int whole = (Config::filters | most) & -(Config::filters | most);  // columns that exist together
    // The second pixel's sums follow the first's, unless the two share a row of the product.
    constexpr int together = across > 1 && Config::column_spacing == 1 ? 1 : plane_pixels;
    const Run run = run_from(result, origin, column);
    Vector<typename Result::Element, plane_pixels> values[batch];
#pragma unroll
    for (int i = 0; i < batch; i += width)
#pragma unroll
      for (int pixel = 0; pixel < plane_pixels; ++pixel) {
        const u32 pair = column / 2 + (i + pixel / together * pixel_columns) / 2;
        const auto read = load<Vector<float, 2 * together>>(pairs + pair * PairBytes);
        typename Result::Sums sums;
#pragma unroll
        for (int j = 0; j < width; ++j) sums[j] = read[pixel % together * 2 + (i + j) % 2];
        const auto finished = result.finish(sums, starts[pixel], run.first + i);
#pragma unroll
        for (int j = 0; j < width; ++j) values[i + j][pixel] = finished[j];
      }
    const i64 step = result.column_steps[0];
    char* place = starts[0][0] + Index(Word<sizeof(Index)>(run.first) * Word<sizeof(Index)>(step));
#pragma unroll
    for (int i = 0; i < batch; ++i, place += step)
      if (i / whole * whole < run.count) store(place, values[i]);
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
  static CK_DEVICE u32 at(u32 row, u32 column) { return row * pitch + (4 * column ^ row % 2 * 16); }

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
