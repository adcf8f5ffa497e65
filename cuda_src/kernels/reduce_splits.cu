// Joins the partial results of split-K in a fixed order, and gives them to the sink. With no splits the sum is 0.
// The partial results of integers may be of another type than the sum, and those of slices are shifted into place.
//
// Tile. A block takes `lanes` vectors, each of one row. `sharers` threads take a vector's splits in turn, so that a
// small result in many splits still has its loads in flight together; the first of them joins what they found.
//
// Barriers. Where threads share a vector, one before the first reads the others' partial results, and one after.
#include "generated/config.cuh"
#include "tile/partials.cuh"

using Index = Config::Index;
using Found = Partials<Reduction, Result::width>;
using Stored = Vector<Reduction::Element, Result::width>;
constexpr int lanes = Config::lanes, sharers = Config::sharers, in_flight = Config::in_flight;
constexpr int threads = lanes * sharers;

struct Arguments {
  const char* partials;  // by split, batch, row and column, with rows padded to whole vectors
  i64 splits, vectors;
  Divisor splits_per_shift;
  i64 shifts[Config::shifts];
  Axes<Index, Config::vector_rank, 3> vector_axes;  // batch, row and column
  Result result;
};

template <class Sums>
CK_DEVICE Sums placed(const Arguments& arguments, const Stored& stored, int split) {
  Sums sums = Sums::of(stored, [](int) { return 0; });
  if constexpr (Config::shifts > 1) {
    // Splits past the last are zeros, which any shift leaves so.
    const int shift = arguments.shifts[min(arguments.splits_per_shift.quotient(split), Config::shifts - 1)];
#pragma unroll
    for (int i = 0; i < Result::width; ++i) sums[i] = bit_cast<i64>(bit_cast<u64>(sums[i]) << shift);
  }
  return sums;
}

CK_KERNEL(threads, 1) reduce_splits(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  const int sharer = sharers > 1 ? threadIdx.x / lanes : 0;
  for (i64 first = i64(blockIdx.x) * lanes; first < arguments.vectors; first += i64(gridDim.x) * lanes) {
    const i64 at = first + threadIdx.x % lanes;
    const int count = at < arguments.vectors ? int(arguments.splits) : 0;
    Found found = Found::empty();
#pragma unroll 1
    for (int split = sharer; split < count; split += in_flight * sharers) {
      Stored loaded[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        loaded[i] = {};
        if (split + i * sharers < count)
          loaded[i] =
              load<Stored>(arguments.partials + ((split + i * sharers) * arguments.vectors + at) * sizeof(Stored));
      }
#pragma unroll
      for (int i = 0; i < in_flight; ++i)
        found = joined(found, placed<Found>(arguments, loaded[i], split + i * sharers));
    }
    if constexpr (sharers > 1) {
      char* slot = shared_memory() + threadIdx.x * sizeof(Found);
      store(slot, found);
      __syncthreads();
      if (!sharer) {
#pragma unroll 16
        for (int other = 1; other < sharers; ++other)
          found = joined(found, load<Found>(slot + other * lanes * sizeof(Found)));
      }
      __syncthreads();
    }
    if (sharer || at >= arguments.vectors) continue;
    Result::Sums accumulators;
#pragma unroll
    for (int i = 0; i < Result::width; ++i) accumulators[i] = Reduction::finish(found[i], count);
    const auto position = arguments.vector_axes.offsets(Index(at));
    arguments.result.put(accumulators, arguments.result.row(position[0], position[1]), position[2]);
  }
}
