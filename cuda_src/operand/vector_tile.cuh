// A halo tile of pixels × channels, brought to shared memory from any layout with the boundary applied. There a pixel's
// channels are adjacent, in the 16-byte vectors that ldmatrix reads. ckarray/_plan/vector_tile.py lays it out.
//
// Its channels are Shape::bundles runs of Shape::channels, each padded with zeros to whole vectors. Its other axes are
// the images, then the windows'. Columns are sorted by their residue of the stride, so that those which neighbouring
// outputs read through one tap are neighbours too. Or, with a stride of 2, two small pixels share each vector.
#pragma once
#include "operand/window.cuh"
#include "tile/axes.cuh"

// From a flat index to a position in a tile.
template <int Rank>
struct Extents {
  Divisor lengths[Rank];

  CK_DEVICE Array<int, Rank> position(int flat) const {
    Array<int, Rank> found;
#pragma unroll
    for (int axis = Rank - 1; axis >= 0; --axis) {
      const int outer = axis ? lengths[axis].quotient(flat) : 0;
      found[axis] = flat - outer * int(lengths[axis].value);
      flat = outer;
    }
    return found;
  }
};

template <class Shape, class Index>
struct VectorTile {
  using Element = typename Shape::Element;
  static constexpr int rank = Shape::Boundaries::size, width = Shape::vector_bytes / sizeof(Element);
  static constexpr int bundle_vectors = (Shape::channels + width - 1) / width,
                       vectors = Shape::bundles * bundle_vectors;
  static constexpr bool is_asynchronous = Shape::copy_width > 0 || Shape::scatters;  // if not, `fetch` waits for memory

  const char* x;
  i64 channels, channel_step, pixels, residue_step, strips, strip_rows;
  Extents<rank> extents, strip_extents;  // a strip is a few rows of one column
  struct {
    i64 length, left, step, shared_step;
  } axes[rank];

  // Of a pixel in the tile. Offsets add, if one of the two columns is a multiple of the stride.
  CK_DEVICE u32 offset(const Array<int, rank>& position) const {
    const u32 column = position[rank - 1];
    u32 found = column / Shape::stride * Shape::pitch + column % Shape::stride * u32(residue_step);
#pragma unroll
    for (int axis = 0; axis < rank - 1; ++axis) found += position[axis] * u32(axes[axis].shared_step);
    return found;
  }

  // Starts to fill `tile`, by all of the block's threads. `start` counts from the start of each axis's left padding.
  // Channels past the last, and images past the last, are zeros.
  CK_DEVICE void fetch(char* tile, Index first_channel, Array<Index, rank> start) const {
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) start[axis] -= Index(axes[axis].left);
    const int channels_left = min(Index(channels) - first_channel, Index(Shape::bundles * Shape::channels));
    const char* const base = x + first_channel * Index(channel_step);
    if constexpr (Shape::copy_width > 0)
      copy(tile, base, channels_left, start);
    else if constexpr (Shape::scatters)
      scatter(tile, base, channels_left, start);
    else
      gather(tile, base, channels_left, start);
  }

 private:
  struct Pixel {
    Index source;
    u32 target;
    bool exists;
  };

  // Moves a pixel of the input along one axis, from position 0. The offset of one that does not exist may wrap.
  CK_DEVICE Pixel shifted(Pixel from, int axis, Index position) const {
    using Unsigned = Word<sizeof(Index)>;
    const Boundary boundary = Boundary(Shape::Boundaries::at(axis));
    Index folded = position;
    from.exists &= fold(boundary, folded, Index(axes[axis].length));
    from.source =
        from.source + Unsigned(boundary == Boundary::constant ? position : folded) * Unsigned(axes[axis].step);
    return from;
  }

  CK_DEVICE Pixel pixel(const Array<int, rank>& position, const Array<Index, rank>& start,
                        int skipped_axis = -1) const {
    Pixel found{0, offset(position), true};
#pragma unroll
    for (int axis = 0; axis < rank; ++axis)
      if (axis != skipped_axis) found = shifted(found, axis, start[axis] + position[axis]);
    return found;
  }

  // Lanes threads share each strip. Going down a strip takes far less arithmetic than finding a pixel anew.
  template <int Lanes, class Visit>
  CK_DEVICE void each_pixel(const Array<Index, rank>& start, Visit visit) const {
    constexpr int down = rank - 2, at_once = Shape::threads / Lanes;
    if (threadIdx.x >= at_once * Lanes) return;
#pragma unroll 1
    for (int strip = threadIdx.x / Lanes; strip < int(strips); strip += at_once) {
      auto position = strip_extents.position(strip);
      const int top = position[down] *= int(strip_rows),
                end = min(top + int(strip_rows), int(extents.lengths[down].value));
      Pixel column = pixel(position, start, down);
#pragma unroll 1
      for (Index row = start[down] + top; row < start[down] + end; ++row, column.target += u32(axes[down].shared_step))
        visit(shifted(column, down, row));
    }
  }

  // Neighbouring threads take neighbouring channels.
  CK_DEVICE void copy(char* tile, const char* base, int channels_left, const Array<Index, rank>& start) const {
    constexpr int bytes = Shape::copy_width * sizeof(Element), lanes = width * vectors / Shape::copy_width;
    static_assert(lanes <= Shape::threads && Shape::channels % Shape::copy_width == 0);
    const int lane = threadIdx.x % lanes, in_bundle = lane * Shape::copy_width % (bundle_vectors * width);
    const int channel = lane * Shape::copy_width / (bundle_vectors * width) * Shape::channels + in_bundle;
    const bool exists = in_bundle < Shape::channels && channel < channels_left;
    const char* const source = base + channel * sizeof(Element);
    each_pixel<lanes>(start, [&](Pixel at) {
      copy_async_or_zero<bytes>(tile + lane * bytes + at.target, source + at.source, exists & at.exists);
    });
  }

  // Neighbouring threads take neighbouring pixels, and copy an element at a time.
  CK_DEVICE void scatter(char* tile, const char* base, int channels_left, const Array<Index, rank>& start) const {
    each_pixel<1>(start, [&](Pixel at) {
      const char* source = base + at.source;
#pragma unroll
      for (int i = 0; i < vectors * width; ++i) {
        const int in_bundle = i % (bundle_vectors * width),
                  channel = i / (bundle_vectors * width) * Shape::channels + in_bundle;
        const bool exists = at.exists && in_bundle < Shape::channels && channel < channels_left;
        copy_async_or_zero<sizeof(Element)>(tile + at.target + i * sizeof(Element), source, exists);
        if (in_bundle < Shape::channels) source += channel_step;
      }
    });
  }

  // Neighbouring threads take neighbouring pixels, and each reads about four vectors before it stores any. A pixel that
  // does not exist reads the first one, which is cheaper than a condition on each load.
  CK_DEVICE void gather(char* tile, const char* base, int channels_left, const Array<Index, rank>& start) const {
    constexpr int together = vectors < 6 ? vectors : 4, batch = together > 2 ? 1 : 4 / together;
    using Bits = Word<sizeof(Element)>;
#pragma unroll 1
    for (int index = threadIdx.x; index < int(pixels); index += batch * Shape::threads) {
      Pixel at[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i)
        at[i] = pixel(extents.position(min(index + i * Shape::threads, int(pixels) - 1)), start);
#pragma unroll
      for (int done = 0; done < vectors; done += together) {
        Vector<Bits, width> values[batch][together];
#pragma unroll
        for (int i = 0; i < batch * together * width; ++i) {
          const int which = i / (together * width), vector = done + i / width % together;
          const int in_bundle = vector % bundle_vectors * width + i % width;
          const int channel = vector / bundle_vectors * Shape::channels + in_bundle;
          const bool exists =
              vector < vectors && in_bundle < Shape::channels && (!Shape::ragged || channel < channels_left);
          const char* const source = base + (at[which].exists ? at[which].source : 0);
          values[which][i / width % together][i % width] =
              exists ? load<Bits>(source + i64(Index(channel_step)) * channel) : Bits(0);
        }
#pragma unroll
        for (int i = 0; i < batch * together; ++i) {
          const int which = i / together, vector = done + i % together;
          auto words = bit_cast<Words<Vector<Bits, width>>>(values[which][i % together]);
          for (auto& word : words.values) word = at[which].exists ? word : 0;
          if (vector < vectors && index + which * Shape::threads < int(pixels))
            store(tile + at[which].target + sizeof(words) * vector, words);
        }
      }
    }
  }
};
