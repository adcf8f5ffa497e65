// A pooling's arrays and windows, as its kernels address them. ckarray/_plan/pooling/grid.py fills the words.
#pragma once
#include "operand/pool_grid.cuh"

constexpr int width = Config::width;
template <int Width>
using Pool = Reduction<Config, Width>;
using In = InputOf<Config>;
using Cell = CellOf<Config>;

// A tap, placed along the axes so far.
struct Site {
  Index offset;
  Tap<Index> tap;

  static CK_DEVICE Site of(const Origin& origin) { return {origin[in_x], {origin[in_ravel], true}}; }
  CK_DEVICE Tap<Index> operator()(int) const { return tap; }  // for each element of a vector
};

template <int Width>
CK_DEVICE Vector<In, Width> load_or_neutral(const char* address, bool exists) {
  Vector<In, Width> neutral;
#pragma unroll
  for (int i = 0; i < Width; ++i) neutral[i] = Pool<1>::neutral();
  auto words = bit_cast<Words<Vector<In, Width>>>(neutral);
  if (exists) words = load<decltype(words)>(address);
  return bit_cast<Vector<In, Width>>(words);
}

// For a pool whose lanes all took one place from each tap: adds what `offset(lane)` says was left out.
template <int Width, class Offset>
CK_DEVICE void spread_places(Pool<Width>& pool, Offset offset) {
  if constexpr (Pool<Width>::placed && !Config::takes_cells)
#pragma unroll
    for (int i = 0; i < Width; ++i) pool.places[i] += pool.places[i] < 0 ? 0 : offset(i);
}

struct Pooled : Grid {
  CK_DEVICE Site moved(Site site, const Origin& origin, int axis, Index distance) const {
    const auto& window = windows[axis];
    Index position = origin[starts + axis] + distance - Index(window.left);
    const bool exists = find(axis, position);
    return {site.offset + position * Index(window.step),
            {site.tap.place + position * Index(window.ravel_step), site.tap.exists && exists}};
  }

  // A tap on padding reads some element if there is one, which needs no branch.
  CK_DEVICE Vector<In, width> read(const Site& site) const {
    return Config::may_read_anywhere || site.tap.exists ? load<Vector<In, width>>(x + site.offset)
                                                        : Vector<In, width>{};
  }

  // Visits the taps on the axes before End, from the last to the first. Taps that are compiled in are unrolled.
  template <int End, class Taps, int Axis = 0, class Visit>
  CK_DEVICE void each_site(const Origin& origin, const Site& site, Visit visit) const {
    if constexpr (Axis == End) {
      visit(site);
    } else {
      constexpr int known = Taps::at(Axis), unrolled = known ? known : 1;
#pragma unroll unrolled
      for (int tap = (known ? known : int(windows[Axis].taps)) - 1; tap >= 0; --tap)
        each_site<End, Taps, Axis + 1>(origin, moved(site, origin, Axis, tap * Index(windows[Axis].dilation.value)),
                                       visit);
    }
  }

  // `lane(i)` is the origin of the pool's window i, and `count` of them are within the result.
  template <class Found, class Lane>
  CK_DEVICE void write(const Found& pool, Lane lane, Index count = width) const {
    const auto out_offset = [&](int i) { return lane(i)[in_out]; };
    if constexpr (Config::gives_cells) {
      Vector<Cell, width> cells;
#pragma unroll
      for (int i = 0; i < width; ++i) cells[i] = pool.cell(i);
      write_lanes<Config::out_holds_vectors>(out, out_offset, cells, count);
    } else {
      Array<decltype(pool.value(0, 0)), width> values;
#pragma unroll
      for (int i = 0; i < width; ++i) values[i] = pool.value(i, counted(lane(i)));
      write_lanes<Config::out_holds_vectors>(out, out_offset, convert_each<Config::Out>(values), count);
      if constexpr (Found::placed) {
        Vector<i64, width> found;
#pragma unroll
        for (int i = 0; i < width; ++i) found[i] = pool.index(i);
        write_lanes<Config::indices_hold_vectors>(indices, [&](int i) { return lane(i)[in_indices]; }, found, count);
      }
    }
  }
};
