// A box of planes, rows, columns and channels, brought to shared memory with the boundary applied. It keeps the order
// that the array has in global memory. ckarray/_plan/depthwise_gradient/box.py chooses its Shape and fills its words.
//
// The copying threads form a grid over the box and step over it together, so a copy costs an address and a predicate.
#pragma once
#include "operand/window.cuh"
#include "tile/vocabulary.cuh"

template <class Lengths>
CK_DEVICE Array<int, 3> unravel(u32 flat) {
  return {{int(flat / (Lengths::at(1) * Lengths::at(2))), int(flat / Lengths::at(2) % Lengths::at(1)),
           int(flat % Lengths::at(2))}};
}

template <class Shape, class Index>
struct Box {
  using Element = typename Shape::Element;
  using Place = Array<int, 4>;  // within the box
  using Corner = Array<Index, 4>;
  using Offset = Word<sizeof(Index)>;  // wraps outside the array, where it is not used
  static constexpr int bytes = Shape::bytes, shift = Shape::shift, read_width = Shape::read_width;
  static constexpr bool channels_first = Shape::Order::at(0) == 3;
  static constexpr int copy_bytes = Shape::copy_width * sizeof(Element);
  static constexpr bool is_asynchronous = copy_bytes >= 4;
  using Passing = Array<u32, is_asynchronous ? 1 : Shape::copies>;  // narrower copies wait in registers

  const char* base;
  struct {
    i64 length, left, step;
  } axes[4];

  static CK_DEVICE constexpr int pitch(int axis) { return Shape::Pitches::at(axis); }

  static CK_DEVICE constexpr int offset(int plane, int row, int column) {
    return plane * pitch(0) + row * pitch(1) + column * pitch(2);
  }

  // With Shape::swizzle, a pixel's 16-byte cells trade places so that eight columns put any cell in different banks.
  // Padding would do the same, but then an asynchronous copy fetches many sectors twice.
  static CK_DEVICE int offset(const Place& at) {
    const int turn = u32(at[2]) / (8 / Shape::swizzle) % Shape::swizzle;
    return offset(at[0], at[1], at[2]) + (at[3] * pitch(3) ^ turn * 16);
  }

  // A run of columns. `line` is a multiple of read_width columns into the box.
  template <class To, int Count>
  static CK_DEVICE void read(const char* line, To (&values)[Count]) {
    constexpr int width = Shape::read_width, lead = Shape::shift % width;
#pragma unroll
    for (int first = -lead; first < Count; first += width) {
      const auto vector = load<Vector<Element, width>>(line + offset(0, 0, Shape::shift + first));
#pragma unroll
      for (int i = 0; i < width; ++i)
        if (first + i >= 0 && first + i < Count) values[first + i] = convert<To>(vector[i]);
    }
  }

  template <class Sum>
  static CK_DEVICE auto read_one(const char* box, const Place& at) {
    return convert<FactorOf<Element, Sum>>(load<Element>(box + offset(at) + Shape::shift * pitch(2)));
  }

  // Starts to fill `box`. `corner` counts from the start of each axis's left padding.
  CK_DEVICE void fetch(char* box, Index image, const Corner& corner, Passing& passing) const {
    if (threadIdx.x >= Shape::copiers) return;
    walk<0>({{}, Offset(image)}, corner, [&](const Copy& copy) {
      const char* source = base + Index(copy.source) + copy.beyond;
      if constexpr (!is_asynchronous)
        passing[copy.number] = (copy.is_wanted & copy.exists) ? load<Word<copy_bytes>>(source) : 0;
      else if (copy.is_wanted)
        copy_async_or_zero<copy_bytes>(box + offset(copy.at), source, copy.exists);
    });
  }

  // Ends the copies that pass through registers.
  CK_DEVICE void land(char* box, const Passing& passing) const {
    if constexpr (!is_asynchronous)
      if (threadIdx.x < Shape::copiers)
        walk<0>({}, {}, [&](const Copy& copy) {
          if (copy.is_wanted) store(box + offset(copy.at), Word<copy_bytes>(passing[copy.number]));
        });
  }

 private:
  struct Copy {
    Place at;
    Offset source;
    int beyond = 0;  // a further offset that is known at compile time, so that several copies share one address
    int number = 0;
    bool is_wanted = true, exists = true;  // it is in the box; it is not padding
  };

  static CK_DEVICE constexpr int width(int axis) { return axis == Shape::Order::at(3) ? Shape::copy_width : 1; }

  // Where this thread's first copy lies.
  static CK_DEVICE int own(int axis) {
    return threadIdx.x / Shape::CopierSteps::at(axis) % Shape::Copiers::at(axis) * width(axis);
  }

  // Visits this thread's copies along the axis at `Level` of the memory's order, and along those within it.
  template <int Level, class Visit>
  CK_DEVICE void walk(const Copy& outer, const Corner& corner, Visit visit) const {
    if constexpr (Level == 4) {
      visit(outer);
    } else {
      constexpr int axis = Shape::Order::at(Level), extent = Shape::Extents::at(axis), gap = Shape::Gaps::at(axis);
      constexpr int reach = Shape::Copiers::at(axis) * width(axis), rounds = (extent + reach - 1) / reach;
      constexpr auto boundary = Boundary(Shape::Boundaries::at(axis));
      const Index length = axes[axis].length, first = corner[axis] - Index(axes[axis].left) + own(axis) * Index(gap);
#pragma unroll
      for (int round = 0; round < rounds; ++round) {
        Copy copy = outer;
        Index position = first + round * reach * Index(gap);
        copy.at[axis] = own(axis) + round * reach;
        copy.number = copy.number * rounds + round;
        copy.is_wanted &= (round + 1) * reach <= extent || copy.at[axis] < extent;
        copy.exists &=
            boundary == Boundary::constant ? Offset(position) < Offset(length) : fold(boundary, position, length);
        if constexpr (Level >= Shape::dense_from)
          copy.source += Offset(first) * pitch(axis), copy.beyond += round * reach * pitch(axis);
        else
          copy.source += Offset(position) * Offset(axes[axis].step);
        walk<Level + 1>(copy, corner, visit);
      }
    }
  }
};
