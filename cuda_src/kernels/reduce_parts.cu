// Adds the parts of a split sum in a fixed order, and then runs the epilogue, once. With no parts the sum is 0.
//
// Tile. A block takes `lanes` vectors, each of one row. `sharers` threads take a vector's parts in turn, so that a
// small result in many parts still has its loads in flight together; the first of them adds their sums.
//
// Barriers. Where threads share a vector, one before the first reads the others' sums, and one after.
#include "generated/config.cuh"

using Index = Config::Index;
using Part = Vector<Epilogue::Accumulator, Result::width>;
constexpr int lanes = Config::lanes, sharers = Config::sharers, in_flight = Config::in_flight;
constexpr int threads = lanes * sharers;

struct Arguments {
  const char* parts;  // by part, layer, row and column, with rows padded to whole vectors
  i64 part_count, vectors;
  Axes<Index, Config::vector_rank, 3> vector_axes;  // layer, row and column
  Result result;
};

CK_DEVICE void add(Part& sums, const Part& terms) {
#pragma unroll
  for (int i = 0; i < Result::width; ++i) accumulate(sums[i], terms[i]);
}

CK_KERNEL(threads, 1) reduce_parts(CK_ARGUMENTS Arguments arguments) {
  const Result& result = arguments.result;
  const int sharer = sharers > 1 ? threadIdx.x / lanes : 0;
  for (i64 first = i64(blockIdx.x) * lanes; first < arguments.vectors; first += i64(gridDim.x) * lanes) {
    const i64 at = first + threadIdx.x % lanes;
    const int count = at < arguments.vectors ? int(arguments.part_count) : 0;
    Part sums{};
#pragma unroll 1
    for (int part = sharer; part < count; part += in_flight * sharers) {
      Part terms[in_flight] = {};
#pragma unroll
      for (int i = 0; i < in_flight; ++i)
        if (part + i * sharers < count)
          terms[i] = load<Part>(arguments.parts + ((part + i * sharers) * arguments.vectors + at) * sizeof(Part));
#pragma unroll
      for (int i = 0; i < in_flight; ++i) add(sums, terms[i]);
    }
    if constexpr (sharers > 1) {
      char* own = shared_memory() + threadIdx.x * sizeof(Part);
      store(own, sums);
      __syncthreads();
      if (!sharer)
#pragma unroll 16
        for (int other = 1; other < sharers; ++other) add(sums, load<Part>(own + other * lanes * sizeof(Part)));
      __syncthreads();
    }
    if (sharer || at >= arguments.vectors) continue;
    const auto place = arguments.vector_axes.offsets(Index(at));
    const Result::Row row = result.row(place[0], place[1]);
    result.write(result.finish(sums, row, place[2]), row, place[2]);
  }
}
