// A sliding window along one axis that is too long for a tile. A thread takes a `run` of neighbouring windows, `width`
// side by side. Most of what they share comes as one cell, `middle`, from earlier passes over whole runs of x. The
// thread reads only the two ends, so its work does not depend on the window.
#include "operand/pooled.cuh"
#include "tile/pool_slide.cuh"

constexpr int threads = 256, run = Config::run;

struct Arguments {
  Pooled grid;
  Step<Config::lane_moves> lane;
  Step<Config::window_moves> window;
  const char* middle;
  i64 middle_end;  // the tap after its last; its first is `run`
};

CK_KERNEL(threads, 1) pool_long(CK_ARGUMENTS Arguments arguments) {
  const Pooled& pooled = arguments.grid;
  const Index taps = pooled.windows[0].taps;
  for (i64 at = i64(blockIdx.x) * threads + threadIdx.x; at < pooled.items; at += i64(gridDim.x) * threads) {
    const Origin origin = pooled.origins.offsets(Index(at));
    const auto read = [&](Index distance) {
      const Site site = pooled.moved(Site::of(origin), origin, 0, distance);
      auto one = Pool<width>::of(load_or_neutral<width>(pooled.x + site.offset, site.tap.exists), site);
      spread_places<width>(one, [&](int i) { return i * Index(arguments.lane.by[in_ravel]); });
      return one;
    };
    Pool<width> shared =
        joined(read(run - 1), Pool<width>::of(load<Vector<Cell, width>>(arguments.middle + origin[own])));
#pragma unroll 4
    for (Index tap = arguments.middle_end; tap < taps; ++tap) shared = joined(shared, read(tap));
    Pool<width> found[run];
    slide_around<run>(found, read, shared, [&](int i) { return read(taps - 1 + i); });
#pragma unroll
    for (int i = 0; i < run; ++i)
      if (origin[starts] + i < Index(pooled.windows[0].outputs))
        pooled.write(found[i], [&](int l) { return arguments.lane(arguments.window(origin, i), l); });
  }
}
