// Pooling with a group of threads for each window, or for each part of one: for windows too large, or too few, for a
// thread each. The group strides over the window's slots and then meets in a tree of fixed shape in shared memory, so
// the result is repeatable. Parts are written as cells, which another pass reduces.
//
// A slot is one tap of `width` windows side by side. Or, where the last pooled axis is contiguous, it is an aligned
// vector of `line_width` taps, of which those beyond the window's ends are masked.
#include "operand/pooled.cuh"
#include "tile/pool_slide.cuh"

constexpr int threads = 256, last = rank - 1;
constexpr int group = Config::group, groups = threads / group, line_width = Config::line_width;
constexpr int spacing = Config::group_is_adjacent ? 1 : groups;  // between the threads of a group
constexpr int load_width = width * line_width, in_flight = Config::in_flight;
static_assert(width == 1 || line_width == 1);

// Until the very end a winner's place is its tap's number: under a boundary, positions do not rise with the taps.
// Without indices, only the two zeros and the NaNs tell equals apart.
constexpr bool ranks = Config::noted || (Config::op < Op::absmax && is_real_float<Config::Element>);
using Ranked = Reduction<Config, width, ranks>;

struct Slot {
  Site site;  // of its first element
  u32 taps;   // a bit for each element that is one

  CK_DEVICE bool holds(int i) const { return Config::whole_slots ? site.tap.exists : taps >> i & 1; }
};

struct Arguments {
  Pooled grid;
  Step<Config::lane_moves> lane;
  i64 slots, part_slots;
  i64 x_begin, vector_starts;                      // the bytes at which a vector within x can start
  Axes<Index, Config::slot_rank, rank> slot_axes;  // a slot's distance along each axis

  CK_DEVICE Slot slot(const Origin& origin, Index number, bool wanted) const {
    const auto distances = slot_axes.offsets(number);
    Slot found{{origin[in_x], {origin[in_ravel], wanted}}};
    Site& site = found.site;
#pragma unroll
    for (int axis = 0; axis < rank - !Config::whole_slots; ++axis)
      site = grid.moved(site, origin, axis, distances[axis]);
    if constexpr (!Config::whole_slots) {
      const auto& window = grid.windows[last];
      const Index start = origin[starts + last] - Index(window.left);
      const Index skew = (u32(reinterpret_cast<u64>(grid.x + site.offset) / sizeof(In)) + u32(start)) % line_width;
      const Index position = start - skew + distances[last];
      const auto from = [&](Index bound) { return ~0u << min(max(bound - position, Index(0)), Index(line_width)); };
      const u32 within = from(max(start, Index(0))) & ~from(min(start + Index(window.taps), Index(window.length)));
      found.taps = site.tap.exists ? within : 0;
      site = {site.offset + position * Index(sizeof(In)),
              {site.tap.place + position * Index(window.ravel_step), found.taps != 0}};
    }
    return found;
  }

  // Only x's first and last vector can.
  CK_DEVICE bool overhangs(const Slot& slot) const {
    using Unsigned = Word<sizeof(Index)>;
    return Config::ragged && Unsigned(slot.site.offset - Index(x_begin)) >= Unsigned(vector_starts);
  }
};

template <class Found, int Count>
CK_DEVICE void add_slot(Found& found, const Vector<In, Count>& x, const Slot& slot, Index number) {
  if constexpr (line_width == 1) {
    found.add_earlier(x, [&](int) { return Tap<Index>{number, !Config::noted || slot.holds(0)}; });
  } else if constexpr (Config::noted) {
#pragma unroll
    for (int i = line_width - 1; i >= 0; --i)
      found.add_earlier({{x[i]}}, [&](int) { return Tap<Index>{number * line_width + i, slot.holds(i)}; });
  } else {
    const auto line = gathered(0, line_width, [&](int i) {
      const Array<In, Count / line_width> tap{{Config::whole_slots || slot.holds(i) ? x[i] : Found::neutral()}};
      return Pool<Count / line_width>::of(tap, slot.site);
    });
    if constexpr (Found::placed)
      found.add_earlier(line.best, [&](int) { return Tap<Index>{number, true}; });
    else
      found.add_earlier(line);
  }
}

CK_DEVICE Ranked scan(const Arguments& arguments, const Origin& origin, int member) {
  const char* x = arguments.grid.x;
  const Index first = origin[own];
  Index top = first + min(Index(arguments.part_slots), Index(arguments.slots) - first) - 1 - member;
  Slot slots[in_flight];
  Vector<In, load_width> loaded[in_flight];
  const auto fetch = [&] {
#pragma unroll
    for (int s = 0; s < in_flight; ++s) {
      const Slot slot = slots[s] = arguments.slot(origin, top - s * group, top - s * group >= first);
      loaded[s] = load_or_neutral<load_width>(x + slot.site.offset, slot.site.tap.exists & !arguments.overhangs(slot));
    }
  };
  auto chain = Chain<Ranked, Config::levels>::empty();
  // The loop's end lies between the loads and their uses, or the compiler would wait for each before the next.
  for (fetch();; fetch()) {
#pragma unroll
    for (int s = 0; s < in_flight; ++s) {
      if (arguments.overhangs(slots[s]))
#pragma unroll
        for (int i = 0; i < line_width; ++i)
          if (slots[s].holds(i)) loaded[s][i] = load<In>(x + slots[s].site.offset + i * sizeof(In));
      add_slot(chain.pools[0], loaded[s], slots[s], top - s * group);
    }
    chain.settle(in_flight * line_width);
    if ((top -= in_flight * group) < first) return chain.whole();
  }
}

template <class Found>
CK_DEVICE Pool<width> placed(const Arguments& arguments, const Found& found, const Origin& origin) {
  if constexpr (!Found::placed) {
    return bit_cast<Pool<width>>(found);
  } else {
    Choose<Found::placed, Pool<width>, Found> pool{};
    pool.best = found.best;
    if constexpr (Config::noted)
#pragma unroll
      for (int i = 0; i < width; ++i) {
        pool.places[i] = -1;
        if (found.places[i] < 0) continue;
        const Site site = arguments.slot(origin, found.places[i] / line_width, true).site;
        const Index element = found.places[i] % line_width;
        const Index along =
            element * Index(arguments.grid.windows[last].ravel_step) + i * Index(arguments.lane.by[in_ravel]);
        if constexpr (Config::takes_cells)
          pool.places[i] =
              load<Choose<Found::placed, In, Found>>(arguments.grid.x + site.offset + (element + i) * sizeof(In)).note;
        else
          pool.places[i] = site.tap.place + along;
      }
    return pool;
  }
}

CK_KERNEL(threads, 2) pool_block(CK_ARGUMENTS Arguments arguments) {
  __shared__ Ranked pools[threads];
  const Pooled& pooled = arguments.grid;
  const int thread = threadIdx.x, member = thread / spacing % group;
  const auto meet = [] {
    if constexpr (group * spacing <= least_warp)
      sync_warp();
    else
      __syncthreads();
  };
  for (i64 first = i64(blockIdx.x) * groups; first < pooled.items; first += i64(gridDim.x) * groups) {
    const i64 at = first + (Config::group_is_adjacent ? thread / group : thread % groups);
    const Origin origin = pooled.origins.offsets(Index(min(at, pooled.items - 1)));
    Ranked pool = at < pooled.items ? scan(arguments, origin, member) : Ranked::empty();

    // Each entry is written once, so one barrier a level will do.
#pragma unroll
    for (int half = group / 2; half > 0; half /= 2) {
      if (member >= half && member < 2 * half) pools[thread] = pool;
      meet();
      if (member < half) pool.merge(pools[thread + half * spacing]);
    }
    if (member == 0 && at < pooled.items)
      pooled.write(placed(arguments, pool, origin), [&](int i) { return arguments.lane(origin, i); });
    meet();
  }
}
