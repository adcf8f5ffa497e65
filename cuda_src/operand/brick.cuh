// The brick: planes × rows × columns of the input with their border, in shared memory as they lie in global memory.
// A pixel is a slab of interleaved channels, or one element; then each channel of a group is a sheet of its own.
// Only a pixel's size is compiled in, so a brick can have any extents. Along an axis with a gap it holds one residue,
// every gap-th position, on which a dilated filter is a dense one. ckarray/_plan/narrow/brick.py fills its words.
//
// Where a line is one run of memory, it is copied `in_cells`: by the aligned 16-byte cells that it touches, whatever
// its own alignment. The pitches equal x's steps modulo 16, so every line keeps that alignment in the brick.
#pragma once
#include "operand/window.cuh"
#include "tile/axes.cuh"

template <class Shape, class Index>
struct Brick {
  static constexpr int pixel = Shape::pixel_bytes, piece = Shape::piece_bytes, sheets = Shape::sheets;
  static constexpr int idle = 1 << 20;  // past the end of any line

  const char* x;
  i64 lowest, cell_starts;  // a cell lies within x if its offset is at most `cell_starts` above `lowest`
  i64 sheet_step, sheet_pitch;
  struct {
    i64 length, left, reach, step, extent, pitch;  // nothing from `reach` on is needed
    Divisor copiers;                               // the threads along the axis while copying
  } axes[3];

  // Where the brick's first pixel lies, and what of it is needed.
  struct Cut {
    Index offset;  // of the image and the slab, in x
    Array<Index, 3> first;
    Array<int, 3> extents;
    Array<int, 3> copier;  // this thread's place along each axis
    int origin;            // in shared memory
  };

  static CK_DEVICE constexpr int gap(int axis) { return Shape::Gaps::at(axis); }

  // The positions of a residue among the next `length`.
  static CK_DEVICE Index count(int axis, Index length) {
    return gap(axis) == 1 ? length : Word<sizeof(Index)>(max(length, Index(0)) + gap(axis) - 1) / gap(axis);
  }

  // `start` counts from the start of each axis's left padding.
  CK_DEVICE Cut cut(Index offset, Array<Index, 3> start) const {
    Cut cut{offset};
    u32 address = u32(u64(x)) + u32(offset);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      cut.first[axis] = start[axis] - Index(axes[axis].left);
      cut.extents[axis] = min(Index(axes[axis].extent), count(axis, Index(axes[axis].reach) - cut.first[axis]));
      address += u32(cut.first[axis]) * u32(axes[axis].step);
    }
    const int line = axes[2].copiers.quotient(int(threadIdx.x)), plane = axes[1].copiers.quotient(line);
    const bool copies = plane < int(axes[0].copiers.value);
    cut.copier = {{plane, line - plane * int(axes[1].copiers.value),
                   copies ? int(threadIdx.x) - line * int(axes[2].copiers.value) : idle}};
    cut.origin = Shape::in_cells ? address % 16 : 0;
    return cut;
  }

  // Starts the copies, by all of the block's threads. Only the first `slab_bytes` of each pixel exist.
  CK_DEVICE void fetch(char* shared, const Cut& cut, int slab_bytes) const {
    if constexpr (Shape::in_cells) {
      const int begin = data_begin(cut), end = data_end(cut);
#pragma unroll 1
      for (int at = cut.copier[2] * 16; at < cut.extents[2] * pixel + 15; at += 16 * int(axes[2].copiers.value))
        each_line(cut, [&](int line, Index offset, bool exists) {
          const int from = at - line % 16u;
          offset += cut.first[2] * pixel + from;
          if (from >= end || from + 16 <= begin) return;
          if (!exists || Word<sizeof(Index)>(offset - Index(lowest)) <= Word<sizeof(Index)>(cell_starts))
            copy_async_or_zero<16>(shared + line + from, x + offset, exists);
          else
#pragma unroll 1
            for (int i = max(begin - from, 0); i < min(end - from, 16); ++i) shared[line + from + i] = x[offset + i];
        });
    } else {
#pragma unroll 1
      for (u32 at = cut.copier[2] * piece; at < cut.extents[2] * pixel; at += piece * int(axes[2].copiers.value)) {
        if (at % pixel >= slab_bytes) continue;
        Index column = cut.first[2] + Index(at / pixel) * gap(2);
        const bool column_exists = place(2, column);
        const Index across = column * Index(axes[2].step) + Index(at % pixel);
        each_line(cut, [&](int line, Index offset, bool exists) {
          const char* source = x + (offset + across);
          if constexpr (piece >= 4)
            copy_async_or_zero<piece>(shared + line + at, source, exists & column_exists);
          else
            store(shared + line + at, exists && column_exists ? load<Word<piece>>(source) : Word<piece>());
        });
      }
    }
    commit_copies();
  }

  // Waits for the brick and ends with a barrier. Cells bring a line's neighbours into its padding, which is cleared.
  CK_DEVICE void land(char* shared, const Cut& cut) const {
    wait_for_copies<0>();
    __syncthreads();
    if constexpr (Shape::in_cells && Boundary(Shape::Boundaries::at(2)) == Boundary::constant) {
      constexpr int grain = Shape::grain_bytes;
      const int begin = data_begin(cut), data = data_end(cut) - begin, padding = cut.extents[2] * pixel - data;
      if (!padding) return;
#pragma unroll 1
      for (int at = cut.copier[2] * grain; at < padding; at += grain * int(axes[2].copiers.value))
        each_line(cut, [&](int line, Index, bool) {
          store(shared + line + (at < begin ? at : at + data), Vector<u8, grain>{});
        });
      __syncthreads();
    }
  }

 private:
  CK_DEVICE bool place(int axis, Index& position) const {
    const Boundary boundary = Boundary(Shape::Boundaries::at(axis));
    Index folded = position;
    const bool exists = fold(boundary, folded, Index(axes[axis].length));
    if (boundary != Boundary::constant) position = folded;  // else offsets can advance by a constant
    return exists;
  }

  CK_DEVICE int bytes_before(const Cut& cut, Index column) const {
    return int(min(max(column - cut.first[2], Index(0)), Index(cut.extents[2]))) * pixel;
  }
  CK_DEVICE int data_begin(const Cut& cut) const { return bytes_before(cut, 0); }
  CK_DEVICE int data_end(const Cut& cut) const { return bytes_before(cut, Index(axes[2].length)); }

  // Visits this thread's lines: each one's place in shared memory, its offset in x, and whether it holds data.
  template <class Visit>
  CK_DEVICE void each_line(const Cut& cut, Visit visit) const {
    constexpr bool one_line = Shape::one_line;
#pragma unroll 1
    for (int sheet = 0; sheet < Shape::sheets; ++sheet) {
      const int top = cut.origin + sheet * int(sheet_pitch);
      const Index offset = cut.offset + sheet * Index(sheet_step);
      if constexpr (one_line) {
        visit(top, offset, true);
      } else {
#pragma unroll 1
        for (int plane = cut.copier[0]; plane < cut.extents[0]; plane += int(axes[0].copiers.value)) {
          Index deep = cut.first[0] + plane * gap(0);
          const bool plane_exists = place(0, deep);
          int line = top + plane * int(axes[0].pitch) + cut.copier[1] * int(axes[1].pitch);
#pragma unroll 1
          for (Index row = cut.first[1] + cut.copier[1] * gap(1); row < cut.first[1] + cut.extents[1] * gap(1);
               row += Index(axes[1].copiers.value) * gap(1), line += int(axes[1].copiers.value) * int(axes[1].pitch)) {
            Index down = row;
            const bool exists = place(1, down) & plane_exists;
            visit(line, offset + deep * Index(axes[0].step) + down * Index(axes[1].step), exists);
          }
        }
      }
    }
  }
};
