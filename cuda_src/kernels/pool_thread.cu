// Pooling with a thread for each window, or for `width` windows side by side where an axis that is not pooled is
// contiguous: channels-last data then moves in 16-byte loads and stores. Threads follow x's order in memory, so windows
// that overlap meet in the caches. Small windows are compiled in, which puts all of a thread's loads in flight at once.
#include "operand/pooled.cuh"

constexpr int threads = 256, last = rank - 1;
using Taps = Config::Taps;  // 0 for an axis that is not compiled in
using Sums = Chain<Pool<width>, Config::levels>;

struct Arguments {
  Pooled grid;
  Step<Config::lane_moves> lane;
};

CK_DEVICE Pool<width> scan(const Pooled& pooled, const Origin& origin) {
  Sums chain = Sums::empty();
  const auto& window = pooled.windows[last];
  constexpr int known = Taps::at(last), unrolled = known ? known : 8;
  pooled.each_site<last, Taps>(origin, Site::of(origin), [&](const Site& line) {
    int tap = known ? known : int(window.taps);
    do {
      const int count = known || Sums::levels == 1 ? tap : min(tap, Sums::block);
#pragma unroll unrolled
      for (int i = 1; i <= count; ++i) {
        const Site site = pooled.moved(line, origin, last, (tap - i) * Index(window.dilation.value));
        chain.pools[0].add_earlier(pooled.read(site), site);
      }
      chain.settle(count);
      tap -= count;
    } while (tap > 0);
  });
  return chain.whole();
}

CK_KERNEL(threads, 2) pool_thread(CK_ARGUMENTS Arguments arguments) {
  const Pooled& pooled = arguments.grid;
  for (i64 at = i64(blockIdx.x) * threads + threadIdx.x; at < pooled.items; at += i64(gridDim.x) * threads) {
    const Origin origin = pooled.origins.offsets(Index(at));
    Pool<width> pool = scan(pooled, origin);
    spread_places<width>(pool, [&](int i) { return i * Index(arguments.lane.by[in_ravel]); });
    pooled.write(pool, [&](int i) { return arguments.lane(origin, i); });
  }
}
