// A box of pixels × a slab of channels, brought to shared memory from any layout with the boundary applied. There a
// pixel's channels are adjacent, in the 16-byte cells that ldmatrix reads. ckarray/_plan/cells.py lays it out.
//
// A slab is Shape::bundles runs of Shape::channels channels, each padded with zeros to whole cells. The box's axes are
// the images, then the windows'. Columns are sorted by their residue of the stride, so that those which neighbouring
// outputs read through one tap are neighbours too. Or, with a stride of 2, two small pixels share each cell.
#pragma once
#include "operand/window.cuh"
#include "tile/axes.cuh"

// From a flat count to a place in a box.
template <int Rank>
struct Box {
  Divisor extents[Rank];

  CK_DEVICE Array<int, Rank> place(int flat) const {
    Array<int, Rank> found;
#pragma unroll
    for (int axis = Rank - 1; axis >= 0; --axis) {
      const int outer = axis ? extents[axis].quotient(flat) : 0;
      found[axis] = flat - outer * int(extents[axis].value);
      flat = outer;
    }
    return found;
  }
};

template <class Shape, class Index>
struct CellTile {
  using Element = typename Shape::Element;
  static constexpr int rank = Shape::Boundaries::size, cell = Shape::cell_bytes / sizeof(Element);
  static constexpr int bundle_cells = (Shape::channels + cell - 1) / cell, cells = Shape::bundles * bundle_cells;
  static constexpr bool is_asynchronous = Shape::copy_width > 0 || Shape::scatters;  // if not, `fetch` waits for memory

  const char* x;
  i64 channels, channel_step, pixels, residue_step, strips, strip_rows;
  Box<rank> box, strip_box;  // a strip is a few rows of one column
  struct {
    i64 length, left, step, shared_step;
  } axes[rank];

  // Of a pixel in the tile. Offsets add, if one of the two columns is a multiple of the stride.
  CK_DEVICE u32 offset(const Array<int, rank>& place) const {
    const u32 column = place[rank - 1];
    u32 found = column / Shape::stride * Shape::pitch + column % Shape::stride * u32(residue_step);
#pragma unroll
    for (int axis = 0; axis < rank - 1; ++axis) found += place[axis] * u32(axes[axis].shared_step);
    return found;
  }

  // Starts to fill `tile`, by all of the block's threads. `start` counts from the start of each axis's left padding.
  // Channels past the last, and images past the last, are zeros.
  CK_DEVICE void fetch(char* tile, Index first_channel, Array<Index, rank> start) const {
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) start[axis] -= Index(axes[axis].left);
    const int channels_left = min(Index(channels) - first_channel, Index(Shape::bundles * Shape::channels));
    const char* const slab = x + first_channel * Index(channel_step);
    if constexpr (Shape::copy_width > 0)
      copy(tile, slab, channels_left, start);
    else if constexpr (Shape::scatters)
      scatter(tile, slab, channels_left, start);
    else
      gather(tile, slab, channels_left, start);
  }

 private:
  struct Pixel {
    Index source;
    u32 target;
    bool exists;
  };

  // Moves a pixel of the input along one axis, from position 0. The offset of one that does not exist may wrap.
  CK_DEVICE Pixel moved(Pixel from, int axis, Index position) const {
    using Unsigned = Word<sizeof(Index)>;
    const Boundary boundary = Boundary(Shape::Boundaries::at(axis));
    Index folded = position;
    from.exists &= fold(boundary, folded, Index(axes[axis].length));
    from.source =
        from.source + Unsigned(boundary == Boundary::constant ? position : folded) * Unsigned(axes[axis].step);
    return from;
  }

  CK_DEVICE Pixel pixel(const Array<int, rank>& place, const Array<Index, rank>& start, int skipped_axis = -1) const {
    Pixel found{0, offset(place), true};
#pragma unroll
    for (int axis = 0; axis < rank; ++axis)
      if (axis != skipped_axis) found = moved(found, axis, start[axis] + place[axis]);
    return found;
  }

  // Lanes threads share each strip. Going down a strip takes far less arithmetic than finding a pixel anew.
  template <int Lanes, class Visit>
  CK_DEVICE void each_pixel(const Array<Index, rank>& start, Visit visit) const {
    constexpr int down = rank - 2, at_once = Shape::threads / Lanes;
    if (threadIdx.x >= at_once * Lanes) return;
#pragma unroll 1
    for (int strip = threadIdx.x / Lanes; strip < int(strips); strip += at_once) {
      auto place = strip_box.place(strip);
      const int top = place[down] *= int(strip_rows), end = min(top + int(strip_rows), int(box.extents[down].value));
      Pixel column = pixel(place, start, down);
#pragma unroll 1
      for (Index row = start[down] + top; row < start[down] + end; ++row, column.target += u32(axes[down].shared_step))
        visit(moved(column, down, row));
    }
  }

  // Neighbouring threads take neighbouring channels.
  CK_DEVICE void copy(char* tile, const char* slab, int channels_left, const Array<Index, rank>& start) const {
    constexpr int bytes = Shape::copy_width * sizeof(Element), lanes = cell * cells / Shape::copy_width;
    static_assert(lanes <= Shape::threads && Shape::channels % Shape::copy_width == 0);
    const int lane = threadIdx.x % lanes, in_bundle = lane * Shape::copy_width % (bundle_cells * cell);
    const int channel = lane * Shape::copy_width / (bundle_cells * cell) * Shape::channels + in_bundle;
    const bool exists = in_bundle < Shape::channels && channel < channels_left;
    const char* const source = slab + channel * sizeof(Element);
    each_pixel<lanes>(start, [&](Pixel at) {
      copy_async_or_zero<bytes>(tile + lane * bytes + at.target, source + at.source, exists & at.exists);
    });
  }

  // Neighbouring threads take neighbouring pixels, and copy an element at a time.
  CK_DEVICE void scatter(char* tile, const char* slab, int channels_left, const Array<Index, rank>& start) const {
    each_pixel<1>(start, [&](Pixel at) {
      const char* source = slab + at.source;
#pragma unroll
      for (int i = 0; i < cells * cell; ++i) {
        const int in_bundle = i % (bundle_cells * cell),
                  channel = i / (bundle_cells * cell) * Shape::channels + in_bundle;
        const bool exists = at.exists && in_bundle < Shape::channels && channel < channels_left;
        copy_async_or_zero<sizeof(Element)>(tile + at.target + i * sizeof(Element), source, exists);
        if (in_bundle < Shape::channels) source += channel_step;
      }
    });
  }

  // Neighbouring threads take neighbouring pixels, and each reads about four cells before it stores any. A pixel that
  // does not exist reads the first one, which is cheaper than a condition on each load.
  CK_DEVICE void gather(char* tile, const char* slab, int channels_left, const Array<Index, rank>& start) const {
    constexpr int together = cells < 6 ? cells : 4, batch = together > 2 ? 1 : 4 / together;
    using Bits = Word<sizeof(Element)>;
#pragma unroll 1
    for (int first = threadIdx.x; first < int(pixels); first += batch * Shape::threads) {
      Pixel at[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) at[i] = pixel(box.place(min(first + i * Shape::threads, int(pixels) - 1)), start);
#pragma unroll
      for (int done = 0; done < cells; done += together) {
        Vector<Bits, cell> values[batch][together];
#pragma unroll
        for (int i = 0; i < batch * together * cell; ++i) {
          const int own = i / (together * cell), place = done + i / cell % together;
          const int in_bundle = place % bundle_cells * cell + i % cell;
          const int channel = place / bundle_cells * Shape::channels + in_bundle;
          const bool exists =
              place < cells && in_bundle < Shape::channels && (!Shape::ragged || channel < channels_left);
          const char* const source = slab + (at[own].exists ? at[own].source : 0);
          values[own][i / cell % together][i % cell] =
              exists ? load<Bits>(source + i64(Index(channel_step)) * channel) : Bits(0);
        }
#pragma unroll
        for (int i = 0; i < batch * together; ++i) {
          const int own = i / together, place = done + i % together;
          auto words = bit_cast<Words<Vector<Bits, cell>>>(values[own][i % together]);
          for (auto& word : words.values) word = at[own].exists ? word : 0;
          if (place < cells && first + own * Shape::threads < int(pixels))
            store(tile + at[own].target + sizeof(words) * place, words);
        }
      }
    }
  }
};
