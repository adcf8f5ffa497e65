// The halo tile: a block's part of the input with its border, brought to shared memory once with the boundary applied.
// Its axes are planes, rows, columns and channels, and it keeps the order that they have in global memory.
// ckarray/_plan/halo/ chooses its Shape and fills its arguments.
//
// Walk. The block's threads form a grid of copiers over the tile, and step over it together. An axis's extent, pitch,
// step and count of copiers are each compiled in, or else 0 in the Shape and read from the arguments.
//
// Layout. Beside its pitches a tile may have a spare vector after each segment of a row, or a swizzle of each pixel's
// vectors. Both keep the threads' reads in different banks.
#pragma once
#include "operand/window.cuh"
#include "tile/axes.cuh"
#include "tile/vocabulary.cuh"

// How vectors meet the ends of a row.
enum class Copying {
  whole,    // no vector straddles one
  trimmed,  // the vectors that lie within the data are copied, and the columns outside them one by one
  // A row takes every aligned vector that it touches, whatever its own alignment, which it keeps in the tile: the
  // pitches equal the steps modulo 16. That brings its neighbours into its padding, until `restore_padding`.
  realigned
};

template <class Shape, class Index>
struct HaloTile {
  using Element = typename Shape::Element;
  using Stored = typename Shape::Stored;
  using Place = Array<int, 4>;     // within the tile
  using Corner = Array<Index, 4>;  // of the tile, counted from the start of each axis's left padding
  static constexpr int bytes = Shape::bytes, shift = Shape::shift, read_width = Shape::read_width;
  static constexpr bool channels_first = Shape::channels_first;
  static constexpr bool is_verbatim = is_same<Element, Stored>;
  // cp.async moves at least 4 bytes. Narrower copies can wait in registers while the block computes.
  static constexpr bool holds = is_verbatim && !Shape::has_fill && Shape::held_copies > 0;
  static constexpr bool has_stray_padding =  // until `restore_padding`
      Shape::copying == Copying::realigned && Boundary(Shape::Boundaries::at(2)) != Boundary::none;

  // This thread's way over one tile.
  struct Walk {
    Corner first;           // the position in x of the tile's first element
    Place ends;             // of what is needed
    Place copier, copiers;  // this thread's position in the grid, and the grid
    bool is_idle;
  };

  struct Fetch {
    Walk walk;
    int lead;  // how far into its memory a realigned tile starts
    u32 held[holds ? Shape::held_copies : 1];
  };

  const char* x;
  i64 lowest, vector_starts;  // a vector lies within x if its offset is at most `vector_starts` above `lowest`
  struct {
    i64 length, left, reach, step, extent, pitch;  // nothing from `reach` on is needed
    Divisor copiers;
  } axes[4];
  Number<Stored> fill;  // zero unless Shape::has_fill

  static CK_DEVICE constexpr int pitch(int axis) { return Shape::Pitches::at(axis); }
  static CK_DEVICE constexpr int gap(int axis) { return Shape::Gaps::at(axis); }

  // An axis with a gap holds one residue: every gap-th position. This counts those among the next `length`.
  static CK_DEVICE Index count(int axis, Index length) {
    return gap(axis) == 1 ? length : Offset(max(length, Index(0)) + gap(axis) - 1) / gap(axis);
  }

  // By the pitches that are compiled in.
  static CK_DEVICE constexpr int offset(int plane, int row, int column) {
    return plane * pitch(0) + row * pitch(1) + column * pitch(2) + u32(column) / Shape::segment * Shape::spare_bytes;
  }

  // The swizzle puts any vector of eight neighbouring pixels in different banks. Padding would do the same, but then
  // an asynchronous copy fetches many sectors twice.
  static CK_DEVICE int offset(const Place& at) {
    const int exchanged = u32(at[2]) / (8 / Shape::swizzle) % Shape::swizzle;
    return offset(at[0], at[1], at[2]) + (at[3] * pitch(3) ^ exchanged * 16);
  }

  // Runs of Run columns, Distance apart. `window` lies a multiple of the segment and of read_width into a row.
  template <int Run, int Distance = 0, class To, int Count>
  static CK_DEVICE void read(const char* window, To (&values)[Count]) {
#pragma unroll
    for (int run = 0; run < Count / Run; ++run) {
      const int start = shift + run * Distance, before = start % read_width;
#pragma unroll
      for (int first = 0; first < Run + read_width - 1; first += read_width) {
        if (first >= before + Run) continue;
        const auto vector = load<Vector<Stored, read_width>>(window + offset(0, 0, start - before + first));
#pragma unroll
        for (int i = 0; i < read_width; ++i)
          if (const int at = first + i - before; at >= 0 && at < Run) values[run * Run + at] = convert<To>(vector[i]);
      }
    }
  }

  // Starts to fill `tile` from the image at that offset in x. All of the block's threads call it.
  CK_DEVICE Fetch fetch(char* tile, Index image, const Corner& corner) const {
    Fetch started{walk_from(corner)};
    if constexpr (Shape::copying == Copying::trimmed) {
      fetch_trimmed(tile, started.walk, {{}, Offset(image)});
    } else if constexpr (Shape::copying == Copying::realigned) {
      u32 address = u32(u64(x)) + u32(image);
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) address += u32(started.walk.first[axis]) * u32(step(axis));
      started.lead = address % 16;
      fetch_realigned(tile, started.walk, {{}, Offset(image), started.lead});
    } else {
      each(Loops(), started.walk, {{}, Offset(image)}, [&](const Copy& copy) {
        if constexpr (holds)
          started.held[copy.number] = (copy.is_wanted & copy.exists) ? load<Narrow>(source(copy)) : 0;
        else if (copy.is_wanted)
          move<width>(target(tile, copy), source(copy), copy.exists);
      });
    }
    return started;
  }

  // Ends the copies that `fetch` left in registers.
  CK_DEVICE void land(char* tile, const Fetch& started) const {
    if constexpr (holds)
      each(Loops(), walk_from({}), {}, [&](const Copy& copy) {
        if (copy.is_wanted) store(target(tile, copy), Narrow(started.held[copy.number]));
      });
  }

  // For a realigned tile that has landed and passed a barrier. If it has padding, this ends with another.
  CK_DEVICE void restore_padding(char* tile, const Fetch& started) const {
    if constexpr (has_stray_padding) {
      const Walk& walk = started.walk;
      const int begin = columns_before(walk, 0), end = columns_before(walk, axes[2].length);
      if (end - begin == walk.ends[2]) return;
      each_edge(walk, {{}, 0, started.lead}, begin, end,
                [&](const Copy& copy) { store(target(tile, copy), padding<Shape::edge_width>()); });
      __syncthreads();
    }
  }

 private:
  using Offset = Word<sizeof(Index)>;   // wraps outside x, where it is not used
  using Loops = typename Shape::Loops;  // the axes, from the outermost loop to the innermost
  static constexpr int width = Shape::copy_width, inner_axis = channels_first ? 2 : 3;
  using Narrow = Word<width * sizeof(Element)>;

  // A vector, or while the walk is on its way there a row or a plane.
  struct Copy {
    Place at;
    Offset source;
    int target;  // by the pitches that are arguments
    // Unrolled copies lie further on by constants, which are kept apart so that the copies share their addresses.
    Place known = {};
    int known_source = 0, number = 0;
    bool is_wanted = true, exists = true;  // it lies in the tile; it is no padding
  };

  static CK_DEVICE constexpr Boundary boundary(int axis) { return Boundary(Shape::Boundaries::at(axis)); }
  CK_DEVICE Index step(int axis) const { return Shape::Steps::at(axis) ? Shape::Steps::at(axis) : axes[axis].step; }

  static CK_DEVICE int columns_before(const Walk& walk, Index position) {
    return int(min(max(position - walk.first[2], Index(0)), Index(walk.ends[2])));
  }

  CK_DEVICE const char* source(const Copy& copy) const { return x + Index(copy.source) + copy.known_source; }

  static CK_DEVICE char* target(char* tile, Copy copy) {
    constexpr int stride = Shape::Copiers::at(2) * Shape::copy_width;
    constexpr bool divides_segment = stride && Shape::segment % (stride ? stride : 1) == 0;
    const bool splits_segment = copy.known[2] % Shape::segment && !divides_segment;
    const bool adds = Shape::swizzle == 1 && !(Shape::spare_bytes && splits_segment);
#pragma unroll
    for (int axis = 0; axis < 4; ++axis) copy.at[axis] += adds ? 0 : copy.known[axis];
    return tile + (copy.target + offset(copy.at)) + (adds ? offset(copy.known) : 0);
  }

  CK_DEVICE Walk walk_from(const Corner& corner) const {
    Walk walk;
#pragma unroll
    for (int axis = 0; axis < 4; ++axis) {
      walk.first[axis] = corner[axis] - (axis < 3 ? Index(axes[axis].left) : 0);
      const Index extent = Shape::Extents::at(axis) ? Shape::Extents::at(axis) : axes[axis].extent;
      const Index needed = count(axis, Index(axes[axis].reach) - walk.first[axis]);
      walk.ends[axis] = Shape::Clipped::at(axis) ? min(needed, extent) : extent;
    }
    take_grid<typename Shape::Copiers>(walk);
    return walk;
  }

  // Consecutive threads lie along the axis that is innermost in memory.
  template <class Copiers>
  CK_DEVICE void take_grid(Walk& walk) const {
    const auto axis_at = [](int level) { return channels_first ? (level + 3) % 4 : level; };
    u32 thread = threadIdx.x;
    walk.is_idle = false;
#pragma unroll
    for (int level = 3; level >= 0; --level) {
      const int axis = axis_at(level), known = Copiers::at(axis);
      const u32 copiers = known ? known : axes[axis].copiers.value;
      bool is_outermost = true;  // of the axes with several copiers, so that it needs no division
#pragma unroll
      for (int other = 0; other < 3; ++other) is_outermost &= other >= level || Copiers::at(axis_at(other)) == 1;
      const u32 outer = is_outermost ? 0 : known ? thread / known : axes[axis].copiers.quotient(int(thread));
      walk.is_idle |= is_outermost && thread >= copiers;
      walk.copier[axis] = thread - outer * copiers, walk.copiers[axis] = copiers;
      thread = outer;
    }
    constexpr int all = Copiers::at(0) * Copiers::at(1) * Copiers::at(2) * Copiers::at(3);
    walk.is_idle &= !all || all != Shape::threads;
  }

  CK_DEVICE void fetch_trimmed(char* tile, Walk walk, const Copy& origin) const {
    Walk inside = walk;
    inside.ends[2] += width - 1;  // the last vector that is needed may go on past the reach
    const int begin = columns_before(walk, 0), data_end = columns_before(inside, axes[2].length);
    const int end = max(begin, int(u32(data_end) / width * width));
    // A thread with one column of vectors checks it here, or the compiler would do so again for each row.
    constexpr bool has_one_column = Shape::Unrolled::at(2) == 1;
    if (has_one_column) walk.is_idle |= u32(walk.copier[2] * width - begin) >= u32(end - begin);
    const auto is_inside = [&](const Copy& copy) {
      return has_one_column || u32(copy.at[2] - begin + copy.known[2]) < u32(end - begin);
    };
    const auto pad = [&](const Copy& copy) { put_if(is_inside(copy), target(tile, copy), padding<width>()); };
    if constexpr (is_asynchronous<width>) {
      each(Sequence<3, 0, 1>(), walk, origin, [&](const Copy& row) {
        if (!row.exists) return each(Sequence<2>(), walk, row, pad);  // one branch for a row, and none for a vector
        each(Sequence<2>(), walk, row, [&](const Copy& copy) {
          copy_async<width * sizeof(Element)>(target(tile, copy), source(copy), is_inside(copy));
        });
      });
    } else {
      move_in_bands(tile, walk, origin, is_inside);
      if constexpr (boundary(0) == Boundary::constant || boundary(1) == Boundary::constant)
        if (!lies_within(walk, 0) || !lies_within(walk, 1))
          each(Sequence<3, 0, 1>(), walk, origin, [&](const Copy& row) {
            if (!row.exists) each(Sequence<2>(), walk, row, pad);
          });
    }
    if (end - begin >= walk.ends[2]) return;
    take_grid<typename Shape::EdgeCopiers>(walk);
    each_edge(walk, origin, begin, end,
              [&](const Copy& copy) { move<1>(target(tile, copy), source(copy), copy.exists); });
  }

  CK_DEVICE bool lies_within(const Walk& walk, int axis) const {
    return walk.first[axis] >= 0 && walk.first[axis] + walk.ends[axis] <= Index(axes[axis].length);
  }

  // Copies through registers, in bands of rows whose loads are all made before the first store. A predicate for each
  // row and column would cost more than the copies. So a thread repeats its last row where a band ends early, and
  // takes a row of x for a row of constant padding, which it then overwrites.
  template <class IsInside>
  CK_DEVICE void move_in_bands(char* tile, const Walk& walk, Copy plane, IsInside is_inside) const {
    using Loaded = Words<Vector<Element, width>>;
    constexpr int rows = Shape::band_copies, across = Shape::Unrolled::at(2), most = Shape::copies_in_flight;
    constexpr int stride = Shape::Copiers::at(1);
    constexpr Boundary rule = boundary(1) == Boundary::constant ? Boundary::nearest : boundary(1);
    plane = reading<0, boundary(0)>(plane, walk.first[0]);
    if (walk.is_idle || !plane.exists) return;
    const int last = walk.ends[1] - 1 - u32(walk.ends[1] - 1 - walk.copier[1]) % stride;
#pragma unroll 1
    for (int top = walk.copier[1]; top < walk.ends[1]; top += rows * stride) {
      Copy band[rows];
#pragma unroll
      for (int y = 0; y < rows; ++y) {
        const int row = y ? min(top + y * stride, last) : top;
        band[y] = reading<1, rule>(plane, walk.first[1] + row);
        band[y].at[1] = row;
      }
#pragma unroll
      for (int first = 0; first < across; first += most) {
        Loaded held[rows][across < most ? across : most];
        const auto each_copy = [&](auto visit) CK_INLINED {
#pragma unroll
          for (int y = 0; y < rows; ++y)
            each(Sequence<2>(), walk, band[y], [&](const Copy& copy) CK_INLINED {
              if (u32(copy.number - first) < most) visit(copy, held[y][copy.number - first]);
            });
        };
        each_copy([&](const Copy& copy, Loaded& found) { found = load_if<Loaded>(is_inside(copy), source(copy)); });
        each_copy([&](const Copy& copy, const Loaded& found) {
          put_if(is_inside(copy), target(tile, copy), converted(bit_cast<Vector<Element, width>>(found)));
        });
      }
    }
  }

  CK_DEVICE void fetch_realigned(char* tile, Walk walk, const Copy& origin) const {
    constexpr int size = sizeof(Element);
    const int begin = columns_before(walk, 0) * size, end = columns_before(walk, axes[2].length) * size;
    walk.ends[2] += width - 1;
    const auto fetch_all = [&](bool checks) CK_INLINED {
      each(Loops(), walk, origin, [&](const Copy& copy) CK_INLINED {
        const int early = u32(copy.target) % 16, first = copy.at[2] * size - early;
        char* const to = tile + (copy.target + first);
        const Index from = copy.source - early;
        const bool has_data = copy.exists & (u32(first + 15 - begin) < u32(end + 15 - begin));
        if (!checks || !has_data || starts_vector(from)) {
          move<width>(to, x + from, has_data);
        } else {
#pragma unroll 1
          for (int i = max(begin - first, 0); i < min(end - first, 16); i += size)
            move<1>(to + i, x + (from + i), true);
        }
      });
    };
    // Only a tile at either end of x must check each vector, which takes half as many instructions again. So must one
    // that holds only padding, since it may lie at any distance from its rows.
    Offset low = origin.source - 15, high = origin.source + 15;
#pragma unroll
    for (int axis = 0; axis < 4; ++axis) {
      const auto within = [&](Index at) { return min(max(at, Index(0)), Index(axes[axis].length) - 1) * step(axis); };
      const Index first = within(walk.first[axis]),
                  last = within(walk.first[axis] + (walk.ends[axis] - 1) * Index(gap(axis)));
      low += min(first, last), high += max(first, last);
    }
    const bool is_inside = begin < end && starts_vector(low) && starts_vector(high);
    is_inside ? fetch_all(false) : fetch_all(true);
  }

  CK_DEVICE bool starts_vector(Offset offset) const { return offset - Offset(lowest) <= Offset(vector_starts); }

  // `copy`, with its source moved along one axis to the position in x of first + known * gap.
  template <int Axis, Boundary Rule>
  CK_DEVICE Copy reading(Copy copy, Index first, int known = 0) const {
    Index position = first + known * Index(gap(Axis)), length = axes[Axis].length;
    // Constant padding leaves the position alone, so that offsets advance by constants.
    if constexpr (Rule == Boundary::constant)
      copy.exists &= Offset(position) < Offset(length);
    else
      fold_pixels<Axis == 2 ? Shape::interleaved : 1>(Rule, position, length);
    if constexpr (Shape::Steps::at(Axis) && Rule <= Boundary::constant)
      copy.source += Offset(first) * Offset(step(Axis)), copy.known_source += known * gap(Axis) * int(step(Axis));
    else
      copy.source += Offset(position) * Offset(step(Axis));
    return copy;
  }

  template <int Axis>
  CK_DEVICE void advance(Copy& copy, int distance) const {
    copy.at[Axis] += distance;
    if constexpr (!pitch(Axis)) copy.target += distance * int(axes[Axis].pitch);
  }

  // Visits this thread's copies, by a loop for each axis of the sequence.
  template <int Axis, int... Inner, class Visit>
  CK_DEVICE void each(Sequence<Axis, Inner...>, const Walk& walk, Copy outer, Visit visit) const {
    constexpr int unrolled = Shape::Unrolled::at(Axis), elements = Axis == inner_axis ? width : 1;
    constexpr Boundary rule = Axis == 2 && Shape::copying != Copying::whole ? Boundary::none : boundary(Axis);
    if (walk.is_idle) return;
    const int start = walk.copier[Axis] * elements, stride = walk.copiers[Axis] * elements, end = walk.ends[Axis];
    const Index first = walk.first[Axis] + start * Index(gap(Axis));
    advance<Axis>(outer, start);
    if constexpr (unrolled > 0) {
      static_assert(unrolled == 1 || pitch(Axis));
#pragma unroll
      for (int i = 0; i < unrolled; ++i) {
        Copy copy = reading<Axis, rule>(outer, first, i * stride);
        copy.known[Axis] = i * stride, copy.number = copy.number * unrolled + i;
        copy.is_wanted &= (!Shape::Clipped::at(Axis) && (i + 1) * stride <= end) || start + i * stride < end;
        each(Sequence<Inner...>(), walk, copy, visit);
      }
    } else if (outer.is_wanted) {
      const Index last = walk.first[Axis] + end * Index(gap(Axis));
#pragma unroll 1
      for (Index at = first; at < last; at += stride * Index(gap(Axis)), advance<Axis>(outer, stride))
        each(Sequence<Inner...>(), walk, reading<Axis, rule>(outer, at), visit);
    }
  }

  template <class Visit>
  CK_DEVICE void each(Sequence<>, const Walk&, const Copy& copy, Visit visit) const {
    visit(copy);
  }

  // Visits the columns before `begin` and from `end` on, in every row.
  template <class Visit>
  CK_DEVICE void each_edge(const Walk& walk, const Copy& origin, int begin, int end, Visit visit) const {
    const int edges = begin + max(walk.ends[2] - end, 0);
#pragma unroll 1
    for (int i = walk.copier[2] * Shape::edge_width; i < edges; i += walk.copiers[2] * Shape::edge_width) {
      const int column = i < begin ? i : i - begin + end;
      Copy copy = reading<2, boundary(2)>(origin, walk.first[2] + column);
      advance<2>(copy, column);
      each(Sequence<3, 0, 1>(), walk, copy, visit);
    }
  }

  template <int Width>
  static constexpr bool is_asynchronous = is_verbatim && Width * sizeof(Element) >= 4;

  template <int Width>
  CK_DEVICE Vector<Stored, Width> padding() const {
    Vector<Stored, Width> values{};
#pragma unroll
    for (int i = 0; i < Width * Shape::has_fill; ++i) values[i] = fill.value();
    return values;
  }

  static CK_DEVICE void put_if(bool wanted, char* to, const Vector<Stored, width>& values) {
    store_if<Space::shared>(wanted, to, bit_cast<Words<Vector<Stored, width>>>(values));
  }

  template <int Width>
  static CK_DEVICE Vector<Stored, Width> converted(const Vector<Element, Width>& found) {
    Vector<Stored, Width> values;
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] = convert<Stored>(found[i]);
    return values;
  }

  template <int Width>
  CK_DEVICE void move(char* to, const char* from, bool exists) const {
    if constexpr (is_asynchronous<Width> && !Shape::has_fill) {
      copy_async_or_zero<Width * sizeof(Element)>(to, from, exists);
    } else if constexpr (is_asynchronous<Width>) {
      exists ? copy_async<Width * sizeof(Element)>(to, from) : store(to, padding<Width>());
    } else {
      store(to, exists ? converted(load<Vector<Element, Width>>(from)) : padding<Width>());
    }
  }
};
