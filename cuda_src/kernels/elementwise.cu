// Pointwise work with no main loop: the sink reads the arrays, runs the epilogue and stores its results.
// A block takes `in_flight` runs of one vector for each thread, and starts all their reads before it uses any. Where an
// array is transposed a run is a patch, `patch_vectors` wide, so that a warp uses whole sectors along either axis.
// There are no barriers.
#include "generated/config.cuh"

using Index = Config::Index;
constexpr int threads = Config::threads, in_flight = Config::in_flight, patch_vectors = Config::patch_vectors;

struct Arguments {
  i64 tiles, vectors;
  Divisor row_vectors, row_tiles;
  Result result;
};

// One that does not exist is moved to one that does.
struct Place {
  Index row, vector;
  bool exists;
};

CK_DEVICE Place place_of(const Arguments& arguments, Index tile, int run) {
  const Index thread = threadIdx.x, row_vectors = arguments.row_vectors.value;
  if constexpr (patch_vectors < threads) {
    const Index band = arguments.row_tiles.quotient(tile), rows = arguments.result.rows;
    const Index patch = (tile - band * Index(arguments.row_tiles.value)) * in_flight + run;
    const Index row = band * (threads / patch_vectors) + thread / patch_vectors;
    const Index vector = patch * patch_vectors + thread % patch_vectors;
    return {min(row, rows - 1), min(vector, row_vectors - 1), row < rows && vector < row_vectors};
  } else {
    const Index wanted = tile * (threads * in_flight) + thread + run * threads, end = arguments.vectors;
    const Index vector = min(wanted, end - 1), row = Config::has_rows ? arguments.row_vectors.quotient(vector) : 0;
    return {row, vector - row * row_vectors, wanted < end};
  }
}

CK_KERNEL(threads, 1) elementwise(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  const Result& result = arguments.result;
  for (i64 tile = blockIdx.x; tile < arguments.tiles; tile += gridDim.x) {
    Result::Row rows[in_flight];
    Index columns[in_flight];
    Result::Inputs inputs[in_flight];
    bool exists[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const Place place = place_of(arguments, Index(tile), i);
      rows[i] = result.row(0, place.row);
      columns[i] = place.vector * Result::width;
      exists[i] = place.exists;
      inputs[i] = result.read(rows[i], columns[i]);
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i)
      if (exists[i]) result.write(result.finish({}, inputs[i]), rows[i], columns[i]);
  }
}
