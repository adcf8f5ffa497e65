// A halo tile of pixels × channels, brought to shared memory from any layout with the boundary applied. There a pixel's
// channels are adjacent, in the 16-byte vectors that ldmatrix reads. ckarray/_plan/vector_tile.py lays it out.
//
// Its channels are Shape::bundles runs of Shape::channels, each padded with zeros to whole vectors. Its other axes are
// the images, then the windows'. A vector may hold a few channels of several neighbouring pixels. Vectors are sorted by
// their column's residue of the stride, so that those which neighbouring outputs read through one tap are neighbours
// too. With a spacing, so many such rows are interleaved. float32 may be sliced as it enters, and then each vector's
// slices follow one another.
#pragma once
#include "operand/window.cuh"
#include "tile/axes.cuh"
#include "tile/slicing.cuh"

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
  using Bits = Word<sizeof(Element)>;
  static constexpr int rank = Shape::Boundaries::size, width = Shape::width, slices = Shape::slices;
  static constexpr int bundle_vectors = (Shape::channels + width - 1) / width,
                       vectors = Shape::bundles * bundle_vectors;
  static constexpr bool is_asynchronous = Shape::copy_width > 0;  // if not, `fetch` waits for memory

  const char* x;
  i64 channels, channel_step, pixels, residue_step, skew, strip_rows, probes, probe_columns, probe_reach;
  // Threads share out cells: a few rows of one column if they copy, and otherwise a load's pixels.
  Divisor cells;
  Extents<rank> extents, cell_extents, probe_extents;
  struct {
    i64 length, left, step, shared_step;
  } axes[rank];

  // Lanes read rows a period apart, where a step alone could not carry the banks' order on from one to the next.
  CK_DEVICE u32 row_offset(u32 row) const {
    return row * u32(axes[rank - 2].shared_step) + (Shape::period > 1 ? row / Shape::period * u32(skew) : 0);
  }

  // Of a pixel in the tile. Offsets add, if one of the two starts a stride and a period, or is within a spacing of
  // that.
  CK_DEVICE u32 offset(const Array<int, rank>& position) const {
    constexpr u32 spacing = Shape::spacing, residues = Shape::stride / Shape::vector_pixels;
    const u32 column = u32(position[rank - 1]) / spacing, phase = u32(position[rank - 1]) % spacing;
    u32 found = (column / Shape::stride * spacing + phase) * Shape::pitch +
                column / Shape::vector_pixels % residues * u32(residue_step) +
                column % Shape::vector_pixels * (16 / Shape::vector_pixels);
#pragma unroll
    for (int axis = 0; axis < rank - 2; ++axis) found += position[axis] * u32(axes[axis].shared_step);
    return found + row_offset(position[rank - 2]);
  }

  // Starts to fill `tile`, by all of the block's threads. `start` counts from the start of each axis's left padding.
  // Channels past the last, and images past the last, are zeros.
  CK_DEVICE void fetch(char* tile, Index first_channel, Array<Index, rank> start) const {
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) start[axis] -= Index(axes[axis].left);
    const int channels_left = min(Index(channels) - first_channel, Index(Shape::bundles * Shape::channels));
    const char* const base = x + first_channel * Index(channel_step);
    if constexpr (Shape::copy_width > 0) {
      copy(tile, base, channels_left, start);
    } else {
#pragma unroll 1
      for (u32 first = opaque(threadIdx.x); first < parts * u32(cells.value); first += Shape::batch * Shape::threads)
        gather<Shape::batch>(tile, base, channels_left, start, first);
    }
  }

  // Starts to bring a tile into L2, so that memory is busy while the block works on the one before. Each probe costs L2
  // a whole line, so the halo is left to the tiles around, and a shared line to the first channels in it.
  CK_DEVICE void prefetch(Index first_channel, const Array<Index, rank>& start) const {
    constexpr u32 count = (Shape::bundles * Shape::channels + Shape::probe_channels - 1) / Shape::probe_channels;
#pragma unroll 1
    for (u32 index = opaque(threadIdx.x); index < count * u32(probes); index += Shape::threads) {
      auto position = probe_extents.position(index / count);
      position[rank - 1] *= int(probe_columns);
      const Index channel = first_channel + Index(index % count * Shape::probe_channels);
      bool exists = channel < Index(channels);
      Word<sizeof(Index)> source = channel * Word<sizeof(Index)>(channel_step);
#pragma unroll
      for (int axis = 0; axis < rank; ++axis) {
        const Word<sizeof(Index)> wanted = start[axis] + position[axis];
        exists &= wanted < Word<sizeof(Index)>(axes[axis].length);
        source += wanted * Word<sizeof(Index)>(axes[axis].step);
      }
      const char* const address = x + Index(source);
      if (exists && (!Shape::is_dense || reinterpret_cast<u64>(address) % 128 < u32(probe_reach)))
        prefetch_to_l2(address);
    }
  }

  // Elements as the tile holds them: the words of each slice.
  template <int Count>
  static CK_DEVICE auto sliced(const Array<Bits, Count>& elements) {
    if constexpr (is_same<typename Shape::Slicing, void>) {
      return bit_cast<Array<Vector<u32, sizeof(elements) / 4>, 1>>(elements);
    } else {
      constexpr int terms = Shape::Slicing::terms;
      const auto values = bit_cast<Array<Array<float, terms>, Count / terms>>(elements);
      Array<Vector<u32, Count / terms>, slices> found;
#pragma unroll
      for (int i = 0; i < Count / terms; ++i) {
        const auto words = Shape::Slicing::slices(values[i]);
#pragma unroll
        for (int slice = 0; slice < slices; ++slice) found[slice][i] = words[slice];
      }
      return found;
    }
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
  CK_DEVICE void each_pixel(u32 thread, const Array<Index, rank>& start, Visit visit) const {
    constexpr int down = rank - 2, at_once = Shape::threads / Lanes;
    if (thread >= at_once * Lanes) return;
#pragma unroll 1
    for (int strip = thread / Lanes; strip < int(cells.value); strip += at_once) {
      auto position = cell_extents.position(strip);
      const int top = position[down] * int(strip_rows),
                end = min(top + int(strip_rows), int(extents.lengths[down].value));
      position[down] = 0;
      const Pixel column = pixel(position, start, down);
#pragma unroll 1
      for (int row = top; row < end; ++row) {
        Pixel at = shifted(column, down, start[down] + row);
        at.target += row_offset(row);
        visit(at);
      }
    }
  }

  // Neighbouring threads take neighbouring channels.
  CK_DEVICE void copy(char* tile, const char* base, int channels_left, const Array<Index, rank>& start) const {
    constexpr int bytes = Shape::copy_width * sizeof(Element), lanes = width * vectors / Shape::copy_width;
    static_assert(lanes <= Shape::threads && Shape::channels % Shape::copy_width == 0);
    const u32 thread = opaque(threadIdx.x);  // or what follows would hold registers through the main loop
    const int lane = thread % lanes, in_bundle = lane * Shape::copy_width % (bundle_vectors * width);
    const int channel = lane * Shape::copy_width / (bundle_vectors * width) * Shape::channels + in_bundle;
    const bool exists = in_bundle < Shape::channels && channel < channels_left;
    const char* const source = base + channel * sizeof(Element);
    char* const target = tile + (lane * Shape::copy_width / width * 16 + lane * bytes % (16 / Shape::vector_pixels));
    each_pixel<lanes>(thread, start, [&](Pixel at) {
      copy_async_or_zero<bytes>(target + at.target, source + at.source, exists & at.exists);
    });
  }

  // What a thread gathers at once: Shape::part_vectors of each pixel of a cell.
  static constexpr int parts = vectors / Shape::part_vectors, load_pixels = Shape::load_pixels;
  struct Part {
    u32 first_vector, choice;  // the last picks the first pixel's halves from two words
    const char* source;
    bool is_read;
    struct {
      u32 target;
      bool exists, in_tile;
    } pixels[load_pixels];
  };

  // Neighbouring threads go along the channels if those are adjacent in memory, and otherwise along the pixels.
  CK_DEVICE Part part(u32 index, const char* base, const Array<Index, rank>& start) const {
    u32 number = parts > 1 ? cells.quotient(int(index)) : 0, cell = index - number * u32(cells.value);
    if constexpr (Shape::is_dense) number = index % parts, cell = index / parts;
    // The pixels that eight lanes store are `parts` apart, which puts them in different banks.
    if (Shape::is_dense && (parts == 2 || parts == 4) && (cell | 7) < u32(cells.value))
      cell = cell / 8 * 8 + cell * parts % 8 + cell % 8 * parts / 8;
    auto position = cell_extents.position(cell);
    Part found{parts > 1 ? number * Shape::part_vectors : 0};
    if constexpr (load_pixels == 1) {
      const Pixel at = pixel(position, start);
      found.source = base + at.source, found.is_read = at.exists;
      found.pixels[0] = {at.target, at.exists, true};
    } else {
      // Two pixels are an aligned word. Every other four lanes store theirs in reverse, for the banks' sake.
      const int even = 2 * position[rank - 1], reversed = Shape::stride % 2 ? index / 4 % 2 : 0;
      position[rank - 1] = 0;
      const Pixel row = pixel(position, start, rank - 1);
      const Index source = row.source + 2 * Word<sizeof(Index)>(start[rank - 1] + even);
      const int is_odd = (u32(reinterpret_cast<u64>(base)) + u32(source)) / 2 % 2;
      found.source = base + (source - 2 * is_odd), found.choice = reversed ? 0x7632 : 0x5410;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Array<int, rank> along{};
        const int column = along[rank - 1] = even - is_odd + (i ^ reversed);
        const bool exists = row.exists & shifted(row, rank - 1, start[rank - 1] + column).exists;
        found.pixels[i] = {row.target + offset(along), exists, u32(column) < u32(extents.lengths[rank - 1].value)};
        found.is_read |= exists;
      }
    }
    return found;
  }

  using Load = Words<Vector<Bits, Shape::load_width * load_pixels>>;
  using Loads = Array<Load, width / Shape::load_width>;

  CK_DEVICE Loads read(const Part& part, u32 vector, int channels_left) const {
    const u32 in_bundle = vector % bundle_vectors * width,
              channel = vector / bundle_vectors * Shape::channels + in_bundle;
    const Index step = Shape::is_dense ? sizeof(Element) : Index(channel_step);
    const char* const source = part.source + i64(step) * int(channel);
    Loads found;
#pragma unroll
    for (int i = 0; i < width; i += Shape::load_width) {
      const bool exists = (i < Shape::channels - (bundle_vectors - 1) * width || in_bundle + i < Shape::channels) &
                          (!Shape::ragged || int(channel + i) < channels_left);
      // Only a constant may skip a load. Behind a branch, each would be waited for before the next.
      found[i / Shape::load_width] =
          i < Shape::channels ? load_if<Load>(part.is_read & exists, source + i64(step) * i) : Load{};
    }
    return found;
  }

  static CK_DEVICE void write(char* tile, const Part& part, u32 vector, const Loads& loads) {
#pragma unroll
    for (int i = 0; i < load_pixels; ++i) {
      const auto& at = part.pixels[i];
      Array<Bits, width> elements;
      if constexpr (load_pixels == 1) {
        elements = bit_cast<Array<Bits, width>>(loads);
      } else {
        Array<u32, width / 2> words;
#pragma unroll
        for (int j = 0; j < width / 2; ++j)
          words[j] = at.exists ? __byte_perm(loads[2 * j][0], loads[2 * j + 1][0], part.choice ^ i * 0x2222) : 0;
        elements = bit_cast<Array<Bits, width>>(words);
      }
      const auto words = sliced(elements);
#pragma unroll
      for (int slice = 0; slice < slices; ++slice)
        if (at.in_tile) store(tile + (at.target + 16 * (vector * slices + slice)), words[slice]);
    }
  }

  // Through registers. A thread starts the loads of up to Batch parts before it waits for any. Nested calls tell the
  // compiler, as an array would not, that no value outlives its batch.
  template <int Batch>
  CK_DEVICE void gather(char* tile, const char* base, int channels_left, const Array<Index, rank>& start,
                        u32 index) const {
    const Part at = part(index, base, start);
    Loads loads[Shape::part_vectors];
#pragma unroll
    for (int i = 0; i < Shape::part_vectors; ++i) loads[i] = read(at, at.first_vector + i, channels_left);
    if constexpr (Batch > 1)
      if ((index += Shape::threads) < parts * u32(cells.value))
        gather<Batch - 1>(tile, base, channels_left, start, index);
    if (at.pixels[0].target == ~0u) return;  // never; or the compiler would start on these loads before the later ones
#pragma unroll
    for (int i = 0; i < Shape::part_vectors; ++i) write(tile, at, at.first_vector + i, loads[i]);
  }
};
