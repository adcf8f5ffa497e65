// Moves bits between two views of one shape. A thread takes a unit: as many bytes as both are aligned for, up to 16.
#include "generated/config.cuh"

using Index = Config::Index;
using Unit = Vector<u8, Config::unit_bytes>;
constexpr int threads = 256;

struct Arguments {
  const char* source;
  char* target;
  i64 units;
  Axes<Index, Config::rank, 2> axes;  // offsets in the source and the target
};

CK_KERNEL(threads, 1) copy_view(CK_ARGUMENTS Arguments arguments) {
  for (i64 at = i64(blockIdx.x) * threads + threadIdx.x; at < arguments.units; at += i64(gridDim.x) * threads) {
    const auto offsets = arguments.axes.offsets(Index(at));
    store(arguments.target + offsets[1], load<Unit>(arguments.source + offsets[0]));
  }
}
