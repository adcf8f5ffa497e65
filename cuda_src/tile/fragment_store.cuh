// Takes one warp's 16 rows of wgmma accumulators through the epilogue to the result, a chunk of columns at a time.
// A lane holds pairs of registers, one pair in every four, of row lane / 4 and of the row eight below it. A pair is two
// real columns, or one complex one.
#pragma once
#include "tile/sink.cuh"
#include "tile/swizzle.cuh"

enum class StoreBy {
  lanes,  // each lane stores its pairs, which suits any strides
  rows,   // through a buffer, from which the warp stores runs of a row: `store_width` elements a lane, where TMA cannot
  tma,    // through one of two buffers, while the warp works on
  columns,  // through one of two buffers, from which the warpgroup stores runs of a column: for channels-first results
  spans,    // through a buffer of several chunks, for rows that start within a sector
};

// From the tiles' rows to the result's. With Gaps, only the first `used` of each period are rows of the result.
template <bool Gaps>
struct RowMap {
  Divisor period;
  i64 used, count;

  // Returns INT_MAX for the gaps, so that the bounds check drops them.
  CK_DEVICE int row(int tile_row) const {
    if constexpr (!Gaps) return tile_row;
    const int outer = period.quotient(tile_row), inner = tile_row - outer * int(period.value);
    return inner < int(used) ? outer * int(used) + inner : 0x7fffffff;
  }
};

// With `reads_ahead`, a chunk's ds are loaded while the chunk before it is computed, and a tile's first during its
// products. With `ragged`, a tile stops at `end_row`, and the warp that crosses it stores by lanes.
// RowDs lists the ds that have one value for each row, and ColumnDs for each column. They are read once for a tile, the
// latter with the lanes side by side, and a shuffle then brings each pair to the lanes that need it.
// WideDs lists matrices of 16-bit ds. A lane's pair of those would ask L2 for a sliver of a sector, so each lane reads
// four pairs that follow each other, and the four lanes of a row then trade them.
template <class Config, class Result, class Storer, int MTiles, int TileColumns>
struct FragmentStore {
  using Element = typename Result::Element;
  using Inputs = typename Result::Inputs;
  static constexpr auto how = StoreBy(Config::store_by);
  static constexpr int chunk_columns = Config::chunk_columns, row_width = Config::store_width;
  static constexpr int width = Result::width, groups = chunk_columns / (4 * width);
  static constexpr int row_bytes = chunk_columns * sizeof(Element), buffer_bytes = 16 * row_bytes;
  // A span's row has room for a sector before it, and is padded so that the warp's pairs fall in different banks.
  static constexpr int span_bytes = Config::span_columns * sizeof(Element),
                       span_pitch = span_bytes + (sizeof(Element) > 2 ? 32 : 48);
  static constexpr int warp_bytes =
      how == StoreBy::spans ? 16 * span_pitch : (how == StoreBy::columns ? 2 : int(how)) * buffer_bytes;
  static constexpr int column_runs = (TileColumns / width + 31) / 32;
  using Chunk = typename Result::Values[groups][2];

  const Result& result;
  const RowMap<Config::gaps>& row_map;
  const Storer& storer;
  const TensorMap& map;
  char* buffers;
  int& buffer;                         // the next one to fill
  int warp, lane;                      // among the consumers, and in the warp
  int batch, first_row, first_column;  // of the warp's part of the tile
  int end_row;
  Inputs ahead[2 * groups], of_rows[MTiles][2], of_columns[column_runs];

  // The row and the column of a lane's accumulator i, from the warp's first.
  static CK_DEVICE Array<int, 2> position(int lane, int i) {
    return {{lane / 4 + i / width % 2 * 8, (i / width / 2 * 4 + lane % 4) * width + i % width}};
  }

  // A lane's upper or lower row of the result. The last row stands in for one that does not exist.
  CK_DEVICE int nearest_row(int m_tile, int lower) const {
    return min(row_map.row(first_row + 64 * m_tile + 8 * lower + lane / 4), int(result.rows) - 1);
  }

  CK_DEVICE void begin_tile(int tile_batch, int row, int column, int tile_end_row) {
    batch = tile_batch, first_row = row, first_column = column, end_row = tile_end_row;
    if constexpr (Config::reads_ahead) {
      // Each of these reads every d, and the compiler drops what is not used.
      read_ahead(0, 0);
#pragma unroll
      for (int i = 0; i < 2 * MTiles; ++i) of_rows[i / 2][i % 2] = result.read(result_row(i / 2, i % 2), 0);
#pragma unroll
      for (int i = 0; i < column_runs; ++i)
        of_columns[i] = result.read(result_row(0, 0), first_column + (32 * i + lane) * width);
    }
  }

  // Call it for each 64 rows in order.
  template <class Accumulators>
  CK_DEVICE void write(const Accumulators& accumulators, int m_tile) {
    const int top = first_row + 64 * m_tile, row = top + lane / 4;
    const int m_tile_top = top - warp % 4 * 16;
    if ((how == StoreBy::columns ? m_tile_top : top) >= (Config::ragged ? end_row : int(row_map.count))) return;
    const auto target = storer.start(batch, top);
    const typename Result::Row rows[2] = {result_row(m_tile, 0), result_row(m_tile, 1)};
#pragma unroll
    for (int done = 0; done < TileColumns; done += chunk_columns) {
      const int chunk_column = first_column + done, column = chunk_column + lane % 4 * width;
      if constexpr (how == StoreBy::spans)
        if (done && done % Config::span_columns == 0) store_span(done - Config::span_columns, top);
      Inputs inputs[2 * groups];
      if constexpr (Config::reads_ahead) {
#pragma unroll
        for (int i = 0; i < 2 * groups; ++i) inputs[i] = ahead[i];
        const int next = (done + chunk_columns) % TileColumns;
        if (m_tile + !next < MTiles) read_ahead(m_tile + !next, next);
      }
      if (chunk_column >= int(result.columns)) continue;
      trade(inputs, typename Config::WideDs{});
#pragma unroll
      for (int i = 0; i < 2 * groups; i += 2) {
        take_rows(inputs + i, m_tile, typename Config::RowDs{});
        take_columns(inputs + i, done / width + 2 * i, typename Config::ColumnDs{});
      }
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < 2 * groups; ++i) {
        typename Result::Sums pair;
#pragma unroll
        for (int j = 0; j < width; ++j) pair[j] = accumulators[done / 2 + i * width + j];
        chunk[i / 2][i % 2] = Config::reads_ahead ? result.finish(pair, inputs[i])
                                                  : result.finish(pair, rows[i % 2], column + i / 2 * 4 * width);
      }
      if (how == StoreBy::lanes || (Config::ragged && top + 16 > end_row)) {
#pragma unroll
        for (int i = 0; i < 2 * groups; ++i)
          if (row_map.row(row + i % 2 * 8) < (Config::ragged ? end_row : int(result.rows)))
            result.write(chunk[i / 2][i % 2], rows[i % 2], column + i / 2 * 4 * width);
      } else if constexpr (how == StoreBy::tma) {
        send(chunk, chunk_column, target);
      } else if constexpr (how == StoreBy::rows) {
        store_rows(chunk, chunk_column, top);
      } else if constexpr (how == StoreBy::columns) {
        store_columns(chunk, chunk_column, m_tile_top);
      } else if constexpr (how == StoreBy::spans) {
        stage_in_span(chunk, done % Config::span_columns, rows);
      }
    }
    if constexpr (how == StoreBy::spans)
      store_span((TileColumns - 1) / Config::span_columns * Config::span_columns, top);
  }

  // Shared memory must outlive the stores that read it.
  static CK_DEVICE void drain() {
    if constexpr (how == StoreBy::tma)
      if (elect_one()) tma_store_wait<0>();
  }

 private:
  CK_DEVICE typename Result::Row result_row(int m_tile, int lower) const {
    return result.row(batch, nearest_row(m_tile, lower));
  }

  CK_DEVICE void read_ahead(int m_tile, int done) {
    const typename Result::Row rows[2] = {result_row(m_tile, 0), result_row(m_tile, 1)};
#pragma unroll
    for (int i = 0; i < 2 * groups; ++i)
      ahead[i] = result.read(rows[i % 2], first_column + done + (i / 2 * 4 + lane % 4) * width);
    read_wide(rows, first_column + done, typename Config::WideDs{});
  }

  // `inputs` are those of a lane's two rows.
  template <int... D>
  CK_DEVICE void take_rows(Inputs* inputs, int m_tile, Sequence<D...>) const {
    ((field<D>(inputs[0]) = field<D>(of_rows[m_tile][0]), field<D>(inputs[1]) = field<D>(of_rows[m_tile][1])), ...);
  }

  template <int... D>
  CK_DEVICE void take_columns(Inputs* inputs, int first_pair, Sequence<D...>) const {
    ((field<D>(inputs[0]) = field<D>(inputs[1]) =
          shuffled(field<D>(of_columns[first_pair / 32]), first_pair % 32 + lane % 4)),
     ...);
  }

  template <class Word, int Count>
  static CK_DEVICE Vector<Word, Count> shuffled(Vector<Word, Count> words, int from) {
#pragma unroll
    for (int i = 0; i < Count; ++i) words[i] = shuffle(words[i], from);
    return words;
  }

  // These replace the reads of `read_ahead`, which the compiler then drops.
  template <int... D>
  CK_DEVICE void read_wide(const typename Result::Row (&rows)[2], int chunk_column, Sequence<D...>) {
    (read_wide<D>(rows, chunk_column), ...);
  }

  template <int D>
  CK_DEVICE void read_wide(const typename Result::Row (&rows)[2], int chunk_column) {
#pragma unroll
    for (int run = 0; run < groups / 2; ++run) {
      const int column = min(chunk_column + run / 2 * 32 + lane % 4 * 8, int(result.columns) - 8);
      const auto pairs = load<Vector<u32, 4>>(rows[run % 2][1 + D] + 2 * i64(column));
#pragma unroll
      for (int i = 0; i < 4; ++i) field<D>(ahead[run / 2 * 8 + 2 * i + run % 2])[0] = pairs[i];
    }
  }

  template <int... D>
  CK_DEVICE void trade(Inputs (&inputs)[2 * groups], Sequence<D...>) const {
    (trade<D>(inputs), ...);
  }

  // Transposes each 4 × 4 block of lanes and pairs, a bit of the index at a time.
  template <int D>
  CK_DEVICE void trade(Inputs (&inputs)[2 * groups]) const {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2)
#pragma unroll
      for (int i = 0; i < 2 * groups; ++i) {
        if (i / 2 & bit) continue;
        u32 &low = field<D>(inputs[i])[0], &high = field<D>(inputs[i + 2 * bit])[0];
        const bool is_high = lane & bit;
        const u32 received = shuffle(is_high ? low : high, lane ^ bit);
        low = is_high ? received : low, high = is_high ? high : received;
      }
  }

  CK_DEVICE void stage(const Chunk& chunk, char* staged) const {
    constexpr int pair_bytes = sizeof(typename Result::Values);
    const u32 lane_offset = Swizzle<row_bytes>::apply(lane / 4 * row_bytes + lane % 4 * pair_bytes);
    sync_warp();
#pragma unroll
    for (int i = 0; i < 2 * groups; ++i)  // the swizzle is an XOR, and repeats every eight rows
      store(staged + ((lane_offset ^ i / 2 * 4 * pair_bytes) + i % 2 * 8 * row_bytes), chunk[i / 2][i % 2]);
  }

  CK_DEVICE void send(const Chunk& chunk, int column, const typename Storer::Cursor& target) {
    char* const staged = buffers + buffer * buffer_bytes;
    buffer ^= 1;
    if (elect_one()) tma_store_wait<1>();
    stage(chunk, staged);
    fence_async_proxy();
    sync_warp();
    if (elect_one()) storer.store(target, map, column, shared_address(staged));
  }

  // L2 takes whole sectors much faster than parts of them. So each warp takes 32 of the wgmma's rows, a lane for each,
  // and every other vector of their columns.
  CK_DEVICE void store_columns(const Chunk& chunk, int chunk_column, int m_tile_top) {
    constexpr int count = 16 / sizeof(Element);
    char* const staged = buffers + buffer * buffer_bytes;
    buffer ^= 1;
    stage(chunk, staged);
    sync_warpgroup(1 + warp / 4);
    const int in_m_tile = warp % 2 * 32 + lane, row = row_map.row(m_tile_top + in_m_tile);
    if (row >= int(result.rows)) return;
    const char* const source = staged + (in_m_tile / 16 - warp % 4) * warp_bytes;
    const i64 step = result.column_steps[0];
    char* const start = result.row(batch, row)[0];
#pragma unroll
    for (int pair = 0; pair < row_bytes / 32; ++pair) {
      const int vector = 2 * pair + warp / 2 % 2, column = chunk_column + vector * count;
      const auto values =
          load<Vector<Element, count>>(source + Swizzle<row_bytes>::apply(lane % 16 * row_bytes + 16 * vector));
      char* target = start + column * step;
#pragma unroll
      for (int i = 0; i < count; ++i, target += step)
        if (column + i < int(result.columns)) store(target, values[i]);
    }
  }

  CK_DEVICE void store_rows(const Chunk& chunk, int chunk_column, int top) const {
    using Piece = Vector<Element, row_width>;
    constexpr int pieces = chunk_columns / row_width, across = pieces < 32 ? pieces : 32, runs = pieces / across,
                  down = 32 / across;
    stage(chunk, buffers);
    sync_warp();
    Piece values[16 / down][runs];
#pragma unroll
    for (int i = 0; i < 16 / down * runs; ++i) {
      const u32 at = (i / runs * down + lane / across) * pieces + i % runs * across + lane % across;
      values[i / runs][i % runs] = load<Piece>(buffers + Swizzle<row_bytes>::apply(at * sizeof(Piece)));
    }
#pragma unroll
    for (int i = 0; i < 16 / down; ++i) {
      const int row = row_map.row(top + i * down + lane / across), column = chunk_column + lane % across * row_width;
      char* const target = result.row(batch, min(row, int(result.rows) - 1))[0] + i64(column) * sizeof(Element);
#pragma unroll
      for (int run = 0; run < runs; ++run)
        if ((row < int(result.rows)) & (column + run * across * row_width < int(result.columns)))
          store(target + run * across * sizeof(Piece), values[i][run]);
    }
  }

  // A row lies in the buffer as far into a sector as it does in the result.
  CK_DEVICE void stage_in_span(const Chunk& chunk, int in_span, const typename Result::Row (&rows)[2]) const {
    if (!in_span) sync_warp();
#pragma unroll
    for (int i = 0; i < 2 * groups; ++i) {
      const u32 lead = (u32(u64(rows[i % 2][0])) + first_column * sizeof(Element)) % 32;
      char* const staged = buffers + (lane / 4 + i % 2 * 8) * span_pitch + lead +
                           (in_span + (i / 2 * 4 + lane % 4) * width) * sizeof(Element);
      if constexpr (row_width >= width) {
        store(staged, chunk[i / 2][i % 2]);
      } else {
#pragma unroll
        for (int j = 0; j < width; ++j) store(staged + j * sizeof(Element), chunk[i / 2][i % 2][j]);
      }
    }
  }

  // A part of a sector costs L2 as much as several whole ones, and only a span's two ends have such. They go in pieces
  // of `row_width`, and the rest in vectors.
  CK_DEVICE void store_span(int done, int top) const {
    using Piece = Vector<Element, row_width>;
    using Whole = Vector<u32, 4>;
    constexpr int across = span_bytes > 256 ? 32 : 16, down = 32 / across, end_pieces = 64 / sizeof(Piece);
    const int column = first_column + done, in_row = lane % across;
    const int count = min(min(Config::span_columns, TileColumns - done), int(result.columns) - column);
    if (count <= 0) return;
    sync_warp();
#pragma unroll 4
    for (int in_warp = lane / across; in_warp < 16; in_warp += down) {
      const int row = row_map.row(top + in_warp);
      char* const start = result.row(batch, min(row, int(result.rows) - 1))[0] + i64(column) * sizeof(Element);
      const int lead = u32(u64(start)) % 32, end = row < int(result.rows) ? lead + count * sizeof(Element) : 0;
      const int first_whole = lead ? 32 : 0, end_whole = max(end & -32, first_whole);
      const char* const source = buffers + in_warp * span_pitch;
      const int at = first_whole + 16 * in_row;
      store_if(at < end_whole, start + (at - lead), load<Whole>(source + min(at, span_bytes + 16)));
#pragma unroll
      for (int first = 0; first < end_pieces; first += across) {
        const int in_ends = (first + in_row) * sizeof(Piece), at = in_ends < 32 ? in_ends : end_whole + in_ends - 32;
        const bool wanted = (at < end) & (in_ends < 32 ? (lead > 0) & (at >= lead) : in_ends < 64);
        store_if(wanted, start + (at - lead), load<Piece>(source + (wanted ? at : 0)));
      }
    }
  }
};
