// The first elements of each row's sort, of values that the sink computes and does not store.
// A part is every `parts`-th column of a row, and the least that are found there are stored. If a row has several
// parts, a further launch takes their findings as its row. Either a thread sorts a part by insertion, with no barriers;
// or, where the card has threads to spare, a block `ranks` it in shared memory, with a barrier on each side of the
// count.
#include "generated/config.cuh"
#include "tile/least.cuh"

using Index = Config::Index;
using Value = Config::Value;
constexpr int threads = Config::threads, in_flight = Config::in_flight, count = Config::count;

struct Arguments {
  char *values, *positions;  // (rows, count, parts)
  i64 owners;
  Divisor parts;
  Result result;
};

// An epilogue's second value stands in for the column.
template <class Values>
CK_DEVICE Config::Integer position_of(const Values& values, Index column) {
  if constexpr (Result::results > 1)
    return item<1>(values)[0];
  else
    return column;
}

CK_DEVICE void put(const Arguments& arguments, Index row, Index part, int rank, Value value, Config::Integer position) {
  const i64 place = (i64(row) * count + rank) * Index(arguments.parts.value) + part;
  store(arguments.values + place * sizeof(Value), value);
  if constexpr (Config::has_positions)
    store(arguments.positions + place * sizeof(Config::Position), Config::Position(position));
}

// A thread has one value, whose rank is the count of those that precede it.
CK_DEVICE void select_by_rank(const Arguments& arguments) {
  using Candidate = Least<Value, Config::Integer, 1>;
  __shared__ Candidate candidates[threads];
  const Result& result = arguments.result;
  const Index parts = arguments.parts.value, columns = result.columns;
  const int thread = threadIdx.x;
  for (i64 owner = blockIdx.x; owner < arguments.owners; owner += gridDim.x) {
    const Index row = arguments.parts.quotient(Index(owner)), part = Index(owner) - row * parts;
    const Index column = part + thread * parts;
    Candidate own;
    own.clear();
    if (column < columns) {
      const auto found = result.finish({}, result.read(result.row(0, row), column));
      own.values[0] = item<0>(found)[0], own.positions[0] = position_of(found, column);
    }
    candidates[thread] = own;
    __syncthreads();
    const int length = arguments.parts.quotient(columns - part + parts - 1);
    int rank = 0, taken = 0;
#pragma unroll 8
    for (int other = 0; other < length; ++other) {
      const Candidate theirs = candidates[other];
      const bool exists = theirs.positions[0] != Candidate::none;
      taken += exists;
      rank += exists & own.precedes(theirs.values[0], theirs.positions[0], 0);
    }
    if (own.positions[0] != Candidate::none && rank < count)
      put(arguments, row, part, rank, own.values[0], own.positions[0]);
    if (thread >= taken && thread < count) put(arguments, row, part, thread, Candidate::greatest(), Candidate::none);
    __syncthreads();
  }
}

CK_DEVICE void select_by_insertion(const Arguments& arguments) {
  const Result& result = arguments.result;
  const Index parts = arguments.parts.value, columns = result.columns;
  for (i64 owner = i64(blockIdx.x) * threads + threadIdx.x; owner < arguments.owners;
       owner += i64(gridDim.x) * threads) {
    const Index row = arguments.parts.quotient(Index(owner)), part = Index(owner) - row * parts;
    const Result::Row start = result.row(0, row);
    Least<Value, Config::Integer, count> least;
    least.clear();
    for (Index first = part; first < columns; first += in_flight * parts) {
      Result::Inputs inputs[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; ++i) inputs[i] = result.read(start, min(first + i * parts, columns - 1));
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const Index column = first + i * parts;
        const auto found = result.finish({}, inputs[i]);
        if (column < columns) least.take(item<0>(found)[0], position_of(found, column));
      }
    }
#pragma unroll
    for (int i = 0; i < count; ++i) put(arguments, row, part, i, least.values[i], least.positions[i]);
  }
}

CK_KERNEL(threads, 1) select_least(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  if constexpr (Config::ranks)
    select_by_rank(arguments);
  else
    select_by_insertion(arguments);
}
