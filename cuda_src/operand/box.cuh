// Boxes of an array with Rank axes, and their way to shared memory by asynchronous copies.
#pragma once
#include "operand/window.cuh"
#include "tile/axes.cuh"

// From a flat count to a place on each axis. Order names the axes that it runs over, the slowest first.
template <int Rank, class Order>
struct Counter {
  Divisor lengths[Rank];

  CK_DEVICE Array<int, Rank> place(int flat) const {
    Array<int, Rank> found{};
#pragma unroll
    for (int i = Order::size - 1; i >= 0; --i) {
      const Divisor& length = lengths[Order::at(i)];
      const int outer = i ? length.quotient(flat) : 0;
      found[Order::at(i)] = flat - outer * int(length.value);
      flat = outer;
    }
    return found;
  }
};

// Neighbouring threads copy neighbouring vectors of `width` elements. Finding a place takes several times as long as a
// copy, so a thread goes on from there for `sweep` copies along the axis `swept`. What lies off the array is what the
// axis' boundary says, which is zero for an axis that is no window.
template <class T, int Threads, class Layout>
struct BoxLoader {
  using Index = typename Layout::Index;
  using Order = typename Layout::Order;
  static constexpr int rank = Layout::Boundaries::size, width = Layout::width, swept = Layout::swept;

  i64 base, sweeps;
  i64 extent, leap;              // on the swept axis: the box's, and from one copy to the next
  Counter<rank, Order> counter;  // of sweeps
  struct {
    i64 length, step;  // in elements
    i64 pitch;         // in bytes of shared memory
  } axes[rank];

  CK_DEVICE void fill(char* target, i64 batch_offset, const Array<int, rank>& corner) const {
    // As an integer, or the compiler adds the base again for every copy.
    const auto source = reinterpret_cast<const char*>(base + batch_offset);
#pragma unroll 1
    for (int sweep = threadIdx.x; sweep < int(sweeps); sweep += Threads) {
      Array<int, rank> place = counter.place(sweep);
      place[Order::at(Order::size - 1)] *= width;
      Spot start{0, 0, true};
#pragma unroll
      for (int axis = 0; axis < rank; ++axis)
        if (axis != swept) start = moved(start, axis, corner[axis], place[axis]);
#pragma unroll
      for (int i = 0; i < Layout::sweep; ++i) {
        const int along = place[swept] + i * int(leap);
        const Spot spot = moved(start, swept, corner[swept], along);
        if (i < Layout::sweep - 1 || along < int(extent))
          copy_async_or_zero<width * sizeof(T)>(target + spot.to, source + i64(spot.from) * i64(sizeof(T)),
                                                spot.exists);
      }
    }
  }

 private:
  struct Spot {
    Index from;
    int to;
    bool exists;
  };

  CK_DEVICE Spot moved(Spot spot, int axis, int corner, int place) const {
    const auto boundary = Boundary(Layout::Boundaries::at(axis));
    int position = corner + place;
    if (boundary == Boundary::constant)
      spot.exists &= u32(position) < u32(axes[axis].length);
    else
      fold(boundary, position, int(axes[axis].length));
    return {spot.from + position * Index(axes[axis].step), spot.to + place * int(axes[axis].pitch), spot.exists};
  }
};
