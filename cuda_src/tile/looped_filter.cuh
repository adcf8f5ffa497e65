// A stencil's filter whose lengths are arguments, so that one kernel serves a sweep over them: a 1-D filter down the
// columns or across the rows, or a separable one that does both. Its strides and dilations are 1.
//
// The taps are taken in unrolled chunks. In a ragged chunk each tap sits behind a uniform branch, so a spare tap is
// skipped. A padded zero would cost as much as a tap, and would carry a NaN out of its window.
#pragma once
#include "tile/filters.cuh"

template <class Config, class Tile, class Accumulator>
struct LoopedFilter {
  using Index = typename Config::Index;
  using Taps = TapRows<Config, Accumulator>;
  using Tap = typename Taps::Tap;
  using Input = FactorOf<typename Tile::Stored, Accumulator>;
  static constexpr int rows = Config::thread_rows, columns = Config::thread_columns;
  static constexpr bool goes_down = Config::down_chunk > 0, goes_across = Config::across_chunk > 0;
  static constexpr bool separable = goes_down && goes_across;

  TapCopy<Config, Accumulator> copies[1 + separable];  // the filter across comes first
  i64 filter_bytes;                                    // of the taps of one such copy's filter
  i64 down_taps;
  // The halo tile starts on an aligned column. Counted from there, the taps across lie in [first, end).
  i64 first, end;

  CK_DEVICE void fetch(char* taps, Index offset) const {
    copies[0].fetch(taps + int(first) * sizeof(Tap), offset);
    if constexpr (separable) copies[1].fetch(taps + int(filter_bytes), offset);
  }

  CK_DEVICE void apply(char* tile, int window, const char* taps, int filter,
                       Accumulator (&accumulators)[1][rows][columns]) const {
    if constexpr (separable) {
      filter_rows_in_place(tile, taps);
      __syncthreads();
      const int column = threadIdx.x % Config::threads_across * columns;
      window += column * int(sizeof(Accumulator)) - Tile::offset(0, 0, column);
      down<Accumulator>(tile + window, taps + int(filter_bytes), accumulators[0]);
    } else if constexpr (goes_down) {
      down<Input>(tile + window, taps + filter * int(filter_bytes), accumulators[0]);
    } else {
      across(tile + window, taps + filter * int(filter_bytes), accumulators[0]);
    }
  }

 private:
  // A warp filters 8 rows at a time, and writes the results over them. Neighbouring lanes take the same quarter of
  // different rows, which the odd pitch puts in different banks.
  CK_DEVICE void filter_rows_in_place(char* tile, const char* taps) const {
    constexpr int quarter = Config::threads_across * columns / 4;
    const int tile_rows = Config::threads / Config::threads_across * rows + int(down_taps) - 1;
    const int column = threadIdx.x % least_warp / 8 * quarter;
#pragma unroll 1
    for (int top = 0; top < tile_rows; top += Config::threads / 4) {
      const int row = top + threadIdx.x / least_warp * 8 + threadIdx.x % 8;
      Accumulator filtered[1][quarter] = {};
      if (row < tile_rows) across(tile + row * Tile::pitch(1) + Tile::offset(0, 0, column), taps, filtered);
      sync_warp();
      if (row < tile_rows)
        store(tile + row * Tile::pitch(1) + column * sizeof(Accumulator),
              bit_cast<Vector<Accumulator, quarter>>(filtered));
    }
  }

  template <int Rows, int Columns>
  CK_DEVICE void across(const char* window, const char* taps, Accumulator (&accumulators)[Rows][Columns]) const {
    constexpr int chunk = Config::across_chunk, width = Tile::read_width;
    each_chunk<chunk, Config::alignment>(
        int(first), int(end), accumulators, [&](int done, auto& into, auto branch) CK_INLINED {
          const char* const start = window + u32(done) / chunk * Tile::offset(0, 0, chunk);
          Input inputs[Rows][Columns + chunk];
          const auto read = [&](int column) {
            if (column % width) return;
#pragma unroll
            for (int y = 0; y < Rows; ++y) {
              const auto vector =
                  load<Vector<typename Tile::Stored, width>>(start + y * Tile::pitch(1) + Tile::offset(0, 0, column));
#pragma unroll
              for (int i = 0; i < width; ++i) inputs[y][column + i] = convert<Input>(vector[i]);
            }
          };
#pragma unroll
          for (int column = 0; column < Columns; column += width) read(column);
          each_tap<chunk>(
              taps + done * sizeof(Tap), into, branch, [&](int tap) { read(Columns - 1 + tap); },
              [&](int y, int x, int tap) { return inputs[y][x + tap]; });
        });
  }

  template <class Element>
  CK_DEVICE void down(const char* window, const char* taps, Accumulator (&accumulators)[rows][columns]) const {
    constexpr int chunk = Config::down_chunk;
    each_chunk<chunk, 1>(0, int(down_taps), accumulators, [&](int done, auto& into, auto branch) CK_INLINED {
      Element inputs[rows + chunk - 1][columns];
      const auto read = [&](int row) {
        const char* source = window + done * Tile::pitch(1) + row * Tile::pitch(1);
        if constexpr (separable) {
          const auto vector = load<Vector<Element, columns>>(source);
#pragma unroll
          for (int x = 0; x < columns; ++x) inputs[row][x] = vector[x];
        } else {
          Tile::template read<columns, 1>(source, inputs[row]);
        }
      };
#pragma unroll
      for (int row = 0; row < rows; ++row) read(row);
      each_tap<chunk>(
          taps + done * sizeof(Tap), into, branch, [&](int tap) { read(rows - 1 + tap); },
          [&](int y, int x, int tap) { return inputs[y + tap][x]; });
    });
  }

  enum class Branch { apply, skip, leave };

  // The chunks that hold taps [begin, stop), where begin < Alignment <= Chunk.
  template <int Chunk, int Alignment, class Accumulators, class Apply>
  static CK_DEVICE void each_chunk(int begin, int stop, Accumulators& accumulators, Apply apply) {
    int done = 0;
    const auto take = [&](auto branch) CK_INLINED {
      add_apart<Config::sums_in_blocks>(accumulators,
                                        [&](Accumulators& into) CK_INLINED { apply(done, into, branch); });
      done += Chunk;
    };
    const auto leading = [&](int tap) {
      return tap < Alignment - 1 && tap < begin - done ? Branch::skip : Branch::apply;
    };
    const auto ragged = [&](int tap) { return tap && tap >= stop - done ? Branch::leave : leading(tap); };
    // A separable filter is short, and its code has no room in the instruction cache for chunks without branches.
    if constexpr (separable) {
#pragma unroll 1
      do take(ragged);
      while (done < stop);
    } else {
      if (Alignment > 1 && Chunk <= stop) take(leading);
#pragma unroll 1
      while (done + Chunk <= stop) take([](int) { return Branch::apply; });
      if (done < stop) take(ragged);
    }
  }

  // What a tap adds to the window is read one tap ahead, since the compiler moves no load across a branch. So a chunk
  // may read one position past the filter's end, for which the planner leaves room.
  template <int Count, int Rows, int Columns, class Decide, class Read, class At>
  static CK_DEVICE void each_tap(const char* taps, Accumulator (&accumulators)[Rows][Columns], Decide branch, Read read,
                                 At input) {
    constexpr int width = 16 / sizeof(Tap);
    Vector<Tap, width> vectors[Count / width];
    vectors[0] = load<Vector<Tap, width>>(taps);
#pragma unroll
    for (int tap = 0; tap < Count; ++tap) {
      if (branch(tap) == Branch::leave) break;
      if (const int next = tap + 1; next < Count) {
        read(next);
        if (next % width == 0) vectors[next / width] = load<Vector<Tap, width>>(taps + next * sizeof(Tap));
      }
      if (branch(tap) == Branch::skip) continue;
#pragma unroll
      for (int y = 0; y < Rows; ++y)
#pragma unroll
        for (int x = 0; x < Columns; ++x)
          multiply_add(accumulators[y][x], input(y, x, tap), vectors[tap / width][tap % width]);
      settle(accumulators);
    }
  }
};
