// Pooling with a group of threads for each window, or for each split of one: for windows too large, or too few, for a
// thread each. The group's threads take the window's loads in turn. A load is one tap of `width` windows side by side.
// Or, where the last pooled axis is contiguous, it is an aligned vector of `tap_width` taps, of which those beyond the
// window's ends are masked. Under a footprint a load is one tap, and those on its holes are not wanted.
//
// Barriers. The group meets in a tree of fixed shape in shared memory, so the result is repeatable. There is one
// barrier for each level, and one before the next window.
#include "operand/pool_grid.cuh"

constexpr int threads = Config::threads, group = Config::group, groups = threads / group;
constexpr int spacing = Config::along_taps ? 1 : groups;  // between the threads of a group
constexpr int tap_width = Config::tap_width, load_width = width * tap_width, in_flight = Config::in_flight;
static_assert(width == 1 || tap_width == 1);

// The threads' taps interleave. Where the first among equals can be told from the others, the tree goes by the winners'
// indices, or if those do not rise with the taps, by the numbers of their loads.
using Ordered = Choose<Config::numbers_loads, Indexed<Reduction, Index>, Reduction>;
using Found = Partials<Ordered, width>;

struct Load {
  Tap first;
  u32 taps, fills;  // if masked, a bit for each element that is a tap in x, and for each that is one on cval
};

struct Arguments {
  Grid grid;  // an origin's extra is its split's first load
  Step<Config::lane_mask> lane;
  i64 loads, split_loads;
  i64 x_begin, vector_starts;                      // the bytes at which a vector within x can start
  Axes<Index, Config::load_rank, rank> load_axes;  // a load's distance along each axis
  const u8* footprint;                             // a bit for each load

  CK_DEVICE Load find(const Origin& origin, Index number, bool wanted) const {
    const auto distances = load_axes.offsets(number);
    if constexpr (Config::has_footprint) wanted = wanted && footprint[number >> 3] >> (number & 7) & 1;
    Tap tap{origin[in_x], 0, wanted};
#pragma unroll
    for (int axis = 0; axis < rank - Config::masked; ++axis) tap = grid.moved(tap, origin, axis, distances[axis]);
    if constexpr (!Config::masked) return {tap};
    const auto& window = grid.windows[last];
    const Index start = origin[starts + last] - Index(window.left);
    const Index skew = (u32(reinterpret_cast<u64>(grid.x + tap.offset) / sizeof(In)) + u32(start)) % tap_width;
    const Index position = start - skew + distances[last];
    const auto from = [&](Index bound) { return ~0u << min(max(bound - position, Index(0)), Index(tap_width)); };
    const u32 within = from(max(start, Index(0))) & ~from(min(start + Index(window.taps), Index(window.length)));
    const u32 taps = tap.is_in_x() ? within : 0;
    const u32 padded = from(start) & ~from(min(start + Index(window.taps), Index(window.length + window.right)));
    const u32 fills = Config::filled && tap.exists ? padded & ~taps : 0;
    return {{tap.offset + position * Index(sizeof(In)), tap.index + position * Index(window.ravel_step), taps != 0},
            taps,
            fills};
  }

  CK_DEVICE Vector<In, load_width> fetch(const Load& load) const {
    const Tap& first = load.first;
    return load_or_pad<load_width>(grid.x + first.offset, first.is_in_x() & !overhangs(load), grid.pad(first.exists));
  }

  // Only x's first and last vector can.
  CK_DEVICE bool overhangs(const Load& load) const {
    using Unsigned = Word<sizeof(Index)>;
    return Config::ragged && Unsigned(load.first.offset - Index(x_begin)) >= Unsigned(vector_starts);
  }
};

template <class Numbered>
CK_DEVICE Numbered reduced(const Grid& grid, const Vector<In, load_width>& x, const Load& load, Index number) {
  auto pool = gathered<tap_width>(0, [&](int tap) {
    const bool holds = !Config::masked || load.taps >> tap & 1, is_fill = Config::masked && load.fills >> tap & 1;
    Vector<In, width> lanes;
#pragma unroll
    for (int i = 0; i < width; ++i) lanes[i] = holds ? x[tap + i] : grid.pad(is_fill);
    return Pool<width>::of(lanes, Config::masked ? Tap{0, tap, holds || is_fill, is_fill}
                                                 : Tap{0, tap, load.first.exists, load.first.is_fill});
  });
  // Until here an index has counted the load's taps.
  if constexpr (Config::adds_ravel) {
#pragma unroll
    for (int i = 0; i < width; ++i) {
      const Index index = load.first.index + Index(pool[i].integer) * Index(grid.windows[last].ravel_step);
      if (pool[i].integer >= 0) pool[i].integer = Tap{0, index}(i);
    }
  }
  Numbered found;
#pragma unroll
  for (int i = 0; i < width; ++i)
    if constexpr (!is_same<Numbered, Pool<width>>)
      found[i] = {pool[i], Tap{0, number}(i)};
    else
      found[i] = pool[i];
  return found;
}

CK_DEVICE Found scan(const Arguments& arguments, const Origin& origin, int member) {
  const char* x = arguments.grid.x;
  const Index first = origin[extra];
  Index top = first + min(Index(arguments.split_loads), Index(arguments.loads) - first) - 1 - member;
  Load loads[in_flight];
  Vector<In, load_width> loaded[in_flight];
  const auto fetch = [&] {
#pragma unroll
    for (int s = 0; s < in_flight; ++s) {
      loads[s] = arguments.find(origin, top - s * group, top - s * group >= first);
      loaded[s] = arguments.fetch(loads[s]);
    }
  };
  Chain<Found, Config::levels> chain;
  // The loop's end lies between the loads and their uses, or the compiler would wait for each before the next.
  for (fetch();; fetch()) {
#pragma unroll
    for (int s = 0; s < in_flight; ++s) {
      if (arguments.overhangs(loads[s])) {
#pragma unroll
        for (int i = 0; i < tap_width; ++i)
          if (loads[s].taps >> i & 1) loaded[s][i] = load<In>(x + loads[s].first.offset + i * sizeof(In));
      }
      chain.add_earlier(reduced<Found>(arguments.grid, loaded[s], loads[s], top - s * group));
    }
    chain.settle(in_flight * tap_width);
    if ((top -= in_flight * group) < first) return chain.whole();
  }
}

template <class Own>
CK_DEVICE Own merged(Own one, const Own& other) {
  if constexpr (!Config::ordered) {
    return joined(one, other);
  } else {
#pragma unroll
    for (int i = 0; i < width; ++i) {
      const bool is_earlier = Word<sizeof(Index)>(other[i].integer) < Word<sizeof(Index)>(one[i].integer);
      using Selection = typename Own::Reduction::Selection;
      const auto a = one[i].value, b = other[i].value;
      const bool takes = is_earlier ? Selection::displaces(b, a) : !Selection::displaces(a, b);
      one[i] = {takes ? b : a, takes ? other[i].integer : one[i].integer};
    }
    return one;
  }
}

template <class Own>
CK_DEVICE Pool<width> unnumbered(const Own& found) {
  Pool<width> pool;
#pragma unroll
  for (int i = 0; i < width; ++i)
    if constexpr (is_same<Own, Pool<width>>)
      pool[i] = found[i];
    else
      pool[i] = found[i].value;
  return pool;
}

CK_KERNEL(threads, 2) pool_block(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  __shared__ Found tree[threads];
  const Grid& grid = arguments.grid;
  const int thread = threadIdx.x, member = thread / spacing % group;
  const auto meet = [] {
    if constexpr (group * spacing <= least_warp)
      sync_warp();
    else
      __syncthreads();
  };
  for (i64 first = i64(blockIdx.x) * groups; first < grid.items; first += i64(gridDim.x) * groups) {
    const i64 at = first + (Config::along_taps ? thread / group : thread % groups);
    const Origin origin = grid.origins.offsets(Index(min(at, grid.items - 1)));
    Found found = at < grid.items ? scan(arguments, origin, member) : Found::empty();

    // Each entry is written once, so one barrier a level will do.
#pragma unroll
    for (int half = group / 2; half > 0; half /= 2) {
      if (member >= half && member < 2 * half) tree[thread] = found;
      meet();
      if (member < half) found = merged(found, tree[thread + half * spacing]);
    }
    if (member == 0 && at < grid.items) grid.write(unnumbered(found), [&](int i) { return arguments.lane(origin, i); });
    meet();
  }
}
