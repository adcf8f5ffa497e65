// A GEMM with a few columns, down to a matrix by a vector and a dot product, at the speed that x can be read.
//
// Tile. A team of row_lanes × k_lanes threads computes some rows, all columns, and one split of K. A block is one team
// or several.
//
// Roles. Lanes follow x's contiguous axis. For each K tile a thread loads thread_rows × thread_k of x straight into
// registers; w comes through L1. A thread keeps its totals in slots of its own in shared memory.
//
// Barriers. After the first, the k lanes' totals are added in a fixed order: over 32 lanes in two stages, with a
// barrier between. A last one frees the slots.
#include "generated/config.cuh"
#include "operand/thread_tile.cuh"
#include "tile/tile_store.cuh"

using Index = Config::Index;
using Accumulator = Epilogue::Accumulator;
using X = Config::X;
using W = Config::W;

constexpr int threads = Config::threads, row_lanes = Config::row_lanes, k_lanes = Config::k_lanes;
constexpr int thread_rows = Config::thread_rows, thread_k = Config::thread_k, columns = Config::columns;
constexpr int row_width = Config::row_width, k_width = Config::k_width;
constexpr int team_threads = row_lanes * k_lanes, teams = threads / team_threads;
constexpr int tile_rows = row_lanes * thread_rows, tile_k = k_lanes * thread_k;
constexpr int block_totals = teams * tile_rows * columns, last_lanes = k_lanes > 32 ? 16 : k_lanes;
constexpr int banks = 32;  // of shared memory, over which the totals are padded

using Store = TileStore<Result, Index, threads, teams, tile_rows, columns, Config::out_rows_adjacent>;

struct Arguments {
  i64 tiles, depth;
  i64 split_depth;    // whole vectors
  i64 block_k_tiles;  // summed apart from the total, so that rounding errors do not pile up
  const char *x, *w;
  i64 row_step, x_k_step, column_step, w_k_step;
  Axes<Index, Config::tile_rank, 5> tile_axes;  // the result's batch, row, k, and the batch's offset in x and in w
  Result result;
};

// What a thread reads.
struct Reader {
  const char *rows[thread_rows / row_width], *w;
  Index x_k_step, column_step, w_k_step;

  // Adds the thread's Depth elements of K from `first` on. A Ragged K tile leaves out the vectors from `end` on.
  template <int Depth, int Width, bool Ragged>
  CK_DEVICE void multiply(Accumulator (&accumulators)[thread_rows][columns], Index first, Index end) const {
    const auto distance = [](int k) { return dealt<k_lanes, Width>(0, k); };
    const auto present = [&](int k) { return !Ragged || distance(k - k % Width) < end - first; };
    const auto offset = [&](int k, Index step) { return i64(first) * step + i64(distance(k)) * step; };
    const ThreadTile<X, thread_rows, Depth, row_width, Width> x_tile(
        [&](int row, int k) { return rows[row / row_width] + offset(k, x_k_step); }, present);
    const ThreadTile<W, columns, Depth, 1, Config::w_vectors ? Width : 1> w_tile(
        [&](int column, int k) { return w + column * column_step + offset(k, w_k_step); }, present);
    multiply_tiles<Config, Depth>(accumulators, x_tile, w_tile);
  }
};

CK_KERNEL(threads, 1) product_skinny(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  __shared__ Accumulator totals[k_lanes][block_totals + (k_lanes < banks ? banks / k_lanes : 1)];
  const Result& result = arguments.result;
  const int team = teams > 1 ? threadIdx.x / team_threads : 0, lane = threadIdx.x % team_threads;
  const int row_lane = Config::x_k_major ? lane / k_lanes : lane % row_lanes;
  const int k_lane = Config::x_k_major ? lane % k_lanes : lane / row_lanes;

  for (i64 first_tile = i64(blockIdx.x) * teams; first_tile < arguments.tiles; first_tile += i64(gridDim.x) * teams) {
    const int tiles = int(min(i64(teams), arguments.tiles - first_tile));
    const auto origin = [&](int tile) { return arguments.tile_axes.offsets(Index(first_tile) + tile); };
    const auto start = origin(min(team, tiles - 1));  // spare teams, like spare rows, repeat the last one

    Reader reader;
#pragma unroll
    for (int i = 0; i < thread_rows; i += row_width) {
      const Index row = min(start[1] + dealt<row_lanes, row_width>(row_lane, i), Index(result.rows) - row_width);
      reader.rows[i / row_width] = arguments.x + (start[3] + row * Index(arguments.row_step));
    }
    reader.w = arguments.w + start[4];
    reader.column_step = Index(arguments.column_step);
    reader.x_k_step = Config::x_k_dense ? Index(sizeof(X)) : Index(arguments.x_k_step);
    reader.w_k_step = Config::w_k_dense ? Index(sizeof(W)) : Index(arguments.w_k_step);

    const Index end = start[2] + min(Index(arguments.split_depth), Index(arguments.depth) - start[2]);
    const Index vectors_end = end - end % k_width, own = k_lane * k_width;
    Index next = start[2];
    for (bool begun = false; next < end; begun = true) {
      Accumulator accumulators[thread_rows][columns] = {};
#pragma unroll 1
      for (int k_tile = 0; k_tile < int(arguments.block_k_tiles) && next + tile_k <= end; ++k_tile) {
        reader.multiply<thread_k, k_width, false>(accumulators, next + own, end);
        next += tile_k;
      }
      if (next < end && next + tile_k > end) {
        reader.multiply<thread_k, k_width, true>(accumulators, next + own, vectors_end);
        if constexpr (k_width > 1) {
#pragma unroll 1
          for (Index k = vectors_end + k_lane; k < end; k += k_lanes)
            reader.multiply<1, 1, false>(accumulators, k, end);
        }
        next = end;
      }
#pragma unroll
      for (int i = 0; i < thread_rows; ++i)
#pragma unroll
        for (int j = 0; j < columns; ++j) {
          Accumulator& total =
              totals[k_lane][team * Store::size + Store::index(dealt<row_lanes, row_width>(row_lane, i), j)];
          if (begun) accumulate(accumulators[i][j], total);
          total = accumulators[i][j];
        }
    }
    __syncthreads();

    if constexpr (k_lanes > last_lanes) {
#pragma unroll 1
      for (u32 at = threadIdx.x; at < block_totals * last_lanes; at += threads) {
        Accumulator total{};
#pragma unroll 8
        for (int other = 0; other < k_lanes; other += last_lanes)
          accumulate(total, totals[other + at % last_lanes][at / last_lanes]);
        totals[at % last_lanes][at / last_lanes] = total;
      }
      __syncthreads();
    }
    Store::write(result, tiles, 0, origin, [&](int tile, int row, int column) {
      const int at = tile * Store::size + Store::index(row, column);
      Result::Sums total{};
#pragma unroll
      for (int other = 0; other < last_lanes; ++other) accumulate(total[0], totals[other][at]);
      return total;
    });
    __syncthreads();
  }
}
