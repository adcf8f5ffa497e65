// A separable filter of one channel in one pass over memory. Its lengths and boundaries are arguments.
//
// Tile. A block marches along the outermost filtered axis, `slices` cross-sections in each step. A cross-section is
// `rows` × `columns` inputs with their halo; an image's has one row. The axes are filtered from the outermost in, which
// is SciPy's order, and all warps take part in each phase of a step:
//
// Along: a thread owns `points` places of the cross-section, loads their elements a step ahead, and adds each to the
//   sums that it reaches, which roll through the registers. Loads are of single elements, so alignment does not matter.
// Down, across: a thread filters a run of rows, or of columns, from one buffer in shared memory to the other.
// Store: neighbouring threads write neighbouring columns.
//
// Barriers. One follows each phase that fills a buffer. The buffers alternate, so it also frees the other one.
#include "generated/config.cuh"
#include "operand/window.cuh"
#include "tile/filters.cuh"

using Index = Config::Index;
using Element = Config::Element;
using Accumulator = Epilogue::Accumulator;
using Input = Config::Input;
using Taps = TapRows<Config, Accumulator>;
using Tap = Taps::Tap;

constexpr int threads = Config::threads, slices = Config::slices, points = Config::points, columns = Config::columns;
constexpr int point_rows = threads / columns, rows = points * point_rows, interleaved = Config::interleaved;
constexpr int size = sizeof(Accumulator), pitch = Config::pitch;
// A kernel serves each length from `least` to `most` taps. An axis that is not filtered has 0.
CK_DEVICE constexpr int least(int axis) { return Config::LeastTaps::at(axis); }
CK_DEVICE constexpr int most(int axis) { return Config::MostTaps::at(axis); }
constexpr bool goes_down = Config::goes_down, goes_across = Config::goes_across;

struct Axis {
  i64 length, left, outputs, tile;  // `tile` outputs go to a block
  i64 step, boundary;
  const char* w;
  i64 taps, w_step;
  i64 result_steps[Result::arrays];
};

struct Arguments {
  const char* x;
  Axis axes[3];
  Axes<Index, Config::tile_rank, 6> tile_axes;  // offsets in x and w; the first batch, slice, row and column
  Divisor tile_rows;
  Number<Input> fill;
  Result result;
};

// One axis of a block's tile.
template <int Which>
struct Span {
  static constexpr int channels = Which == 2 ? interleaved : 1;
  const Axis& axis;
  Index first;  // output

  CK_DEVICE int outputs() const { return min(Index(axis.tile), Index(axis.outputs) - first); }
  CK_DEVICE int inputs() const { return outputs() + (int(axis.taps) - 1) * channels; }

  CK_DEVICE bool holds_fill(int input) const {
    const Word<sizeof(Index)> position = first - Index(axis.left) + input, length = axis.length;
    return Config::has_fill && Boundary(axis.boundary) == Boundary::constant && position >= length;
  }

  // The same for `slices` inputs from this one on, as bits.
  CK_DEVICE u32 fill_bits(int input) const {
    static_assert(slices < 32);
    if (!Config::has_fill || Boundary(axis.boundary) != Boundary::constant) return 0;
    const Index position = first - Index(axis.left) + input;
    const auto bits_before = [](Index end) { return (1u << int(min(max(end, Index(0)), Index(slices)))) - 1; };
    return bits_before(-position) | ~bits_before(Index(axis.length) - position);
  }

  // Of an element that may be read: the input's own, if it is needed and is no constant padding.
  CK_DEVICE Index offset(int input) const {
    Index position = first - Index(axis.left) + min(max(input, 0), inputs() - 1);
    fold_pixels<channels>(Boundary(axis.boundary), position, Index(axis.length));
    return position * Index(axis.step);
  }
};

// Shared memory: each axis's taps, the two buffers, and the offset in x of each slice that the block reads.
CK_DEVICE constexpr int taps_at(int axis) { return Config::TapsAt::at(axis); }
constexpr int buffers_at = Config::buffers_at, offsets_at = buffers_at + 2 * Config::buffer_bytes;

// The first axis's are reversed, so that they count back from a window's last element.
CK_DEVICE void fetch_taps(const Axis (&axes)[3], Index offset) {
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    if (const int tap = threadIdx.x, count = axes[axis].taps; most(axis) && tap < count)
      store(shared_memory() + taps_at(axis) + (axis ? tap : count - 1 - tap) * sizeof(Tap),
            Taps::fetch(axes[axis].w + (offset + tap * Index(axes[axis].w_step))));
}

// A spare tap is skipped by a uniform branch. As a zero it would cost as much as a tap, and would spread a NaN.
template <int Which, int Height, int Width, class At>
CK_DEVICE void apply_taps(int count, Accumulator (&sums)[Height][Width], At input) {
  Tap taps[most(Which) ? most(Which) : 1];
  Taps::read(shared_memory() + taps_at(Which), taps);
#pragma unroll
  for (int tap = 0; tap < most(Which); ++tap) {
    if (tap >= least(Which) && tap >= count) break;
#pragma unroll
    for (int y = 0; y < Height; ++y)
#pragma unroll
      for (int x = 0; x < Width; ++x) multiply_add(sums[y][x], input(y, x, tap), taps[tap]);
    settle(sums);
  }
}

// What an axis hands to the next, at a place that may be the padding of a later one.
template <int Which, class Between = Epilogue>
CK_DEVICE Accumulator handed_on(const Arguments& arguments, Accumulator sum, bool is_padding) {
  if (Which == 0 ? !goes_down && !goes_across : !goes_across) return sum;
  if constexpr (Config::repeats_epilogue) sum = convert<Accumulator>(Between::apply(sum, arguments.result.numbers));
  return Config::pads_anew && is_padding ? convert<Accumulator>(arguments.fill.value()) : sum;
}

// sums[p][i] belongs to the window that ends i slices after the step's first.
using Rolling = Accumulator[points][slices + Config::MostTaps::at(0) - 1];

CK_DEVICE void along(int count, const Input (&inputs)[points][slices], Rolling& sums) {
  Tap taps[most(0)];
  Taps::read(shared_memory() + taps_at(0), taps);
#pragma unroll
  for (int back = most(0) - 1; back >= 0; --back) {
    if (back >= least(0) && back >= count) continue;
#pragma unroll
    for (int p = 0; p < points; ++p)
#pragma unroll
      for (int slice = 0; slice < slices; ++slice) multiply_add(sums[p][slice + back], inputs[p][slice], taps[back]);
    settle(sums);
  }
}

CK_DEVICE void down(const Arguments& arguments, Span<1> span, Span<2> across, const char* from, char* to) {
  constexpr int run = Config::run, width = Config::down_width, lanes = columns / width;
  using Line = Vector<Accumulator, width>;
  const int column = threadIdx.x % lanes * width;
  if (column >= across.inputs()) return;
#pragma unroll 1
  for (u32 item = threadIdx.x / lanes; int(item / slices * run) < span.outputs(); item += threads / lanes) {
    const int start = (item % slices * rows + item / slices * run) * pitch + column * size;
    Line lines[run + most(1) - 1];
#pragma unroll
    for (int y = 0; y < run + most(1) - 1; ++y) lines[y] = load<Line>(from + start + y * pitch);
    Accumulator sums[run][width] = {};
    apply_taps<1>(span.axis.taps, sums, [&](int y, int x, int tap) { return lines[y + tap][x]; });
#pragma unroll
    for (int y = 0; y < run; ++y) {
      Line line;
#pragma unroll
      for (int x = 0; x < width; ++x) line[x] = handed_on<1>(arguments, sums[y][x], across.holds_fill(column + x));
      store(to + start + y * pitch, line);
    }
  }
}

// Neighbouring lanes take different rows, which the odd pitch puts in different banks.
CK_DEVICE void across(const Arguments& arguments, Span<2> span, const char* from, char* to) {
  constexpr int run = Config::run, width = 16 / size;
  constexpr int count = (run + (most(2) - 1) * interleaved + width - 1) / width;
  using Piece = Vector<Accumulator, width>;
#pragma unroll 1
  for (int item = threadIdx.x;; item += threads) {
    const u32 outer = rows > 1 ? arguments.tile_rows.quotient(item) : item;
    const int row = rows > 1 ? item - outer * int(arguments.tile_rows.value) : 0, column = outer / slices * run;
    if (column >= span.outputs()) break;
    const int start = (outer % slices * rows + row) * pitch + column * size;
    Piece pieces[count];
#pragma unroll
    for (int i = 0; i < count; ++i) pieces[i] = load<Piece>(from + start + i * 16);
    Accumulator sums[1][run] = {};
    apply_taps<2>(span.axis.taps, sums, [&](int, int x, int tap) {
      return pieces[(x + tap * interleaved) / width][(x + tap * interleaved) % width];
    });
    store(to + start, bit_cast<Vector<Accumulator, run>>(sums));
  }
}

// Where the results are `count` outputs further along, and where the ds are, but no further than `last`.
CK_DEVICE Result::Row moved(Result::Row places, const Axis& axis, Index count, Index last) {
#pragma unroll
  for (int i = 0; i < Result::arrays; ++i)
    places[i] += i64(i < Result::results ? count : min(count, last)) * Index(axis.result_steps[i]);
  return places;
}

// The thread's own places from `corner` on, of which so many slices and rows lie in the result.
CK_DEVICE void write(const Arguments& arguments, const char* from, const Result::Row& corner, int slices_left,
                     int rows_left) {
  // The ds of a group are read before any of it is written, since out may be one of them.
  constexpr int count = points * slices, group = Result::arrays <= 2 ? count : slices < 4 ? slices : 4;
#pragma unroll
  for (int done = 0; done < count; done += group) {
    Result::Row targets[group];
    Result::Values values[group];
#pragma unroll
    for (int i = 0; i < group; ++i) {
      const int slice = (done + i) % slices, row = (done + i) / slices * point_rows;
      targets[i] = slice ? moved(corner, arguments.axes[0], slice, slices_left - 1) : corner;
      if (row) targets[i] = moved(targets[i], arguments.axes[1], row, rows_left - 1);
      values[i] = arguments.result.finish({{load<Accumulator>(from + (slice * rows + row) * pitch)}}, targets[i], 0);
    }
#pragma unroll
    for (int i = 0; i < group; ++i)
      Result::write_if((done + i) % slices < slices_left && (done + i) / slices * point_rows < rows_left, values[i],
                       targets[i]);
  }
}

CK_KERNEL(threads, Config::blocks_per_sm) separable(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  char* const shared = shared_memory();
  const auto tile = arguments.tile_axes.offsets(Index(blockIdx.x));
  const Span<0> march{arguments.axes[0], tile[3]};
  const Span<1> vertical{arguments.axes[1], rows > 1 ? tile[4] : 0};
  const Span<2> horizontal{arguments.axes[2], tile[5]};
  // The steps that only start sums come first, and so many of their slices come before the first that is needed.
  const int reach = int(march.axis.taps) - 1, early = u32(-reach) % slices, outputs = march.outputs();
  fetch_taps(arguments.axes, tile[1]);
#pragma unroll 1
  for (int slice = threadIdx.x; slice < early + march.inputs() + 2 * slices; slice += threads)
    store(shared + offsets_at + slice * sizeof(Index), march.offset(slice - early));

  const int column = threadIdx.x % columns, top = rows > 1 ? threadIdx.x / columns : 0;
  const int own = top * pitch + column * size, rows_left = rows > 1 ? vertical.outputs() - top : 1;
  const bool reads = rows > 1 || column < horizontal.inputs(), writes = column < horizontal.outputs() && rows_left > 0;
  Index offsets[points];
  bool is_padding[points];
#pragma unroll
  for (int p = 0; p < points; ++p) {
    const int row = top + p * point_rows;
    offsets[p] = tile[0] + horizontal.offset(column) + (rows > 1 ? vertical.offset(row) : 0);
    is_padding[p] = horizontal.holds_fill(column) || (rows > 1 && vertical.holds_fill(row));
  }
  __syncthreads();

  Words<Element> fetched[points][slices];
  const auto fetch = [&](int first) {
    const auto of_slices = load<Vector<Index, slices>>(shared + offsets_at + first * sizeof(Index));
#pragma unroll
    for (int slice = 0; slice < slices; ++slice)
#pragma unroll
      for (int p = 0; p < points; ++p)
        fetched[p][slice] = load<Words<Element>>(arguments.x + (offsets[p] + of_slices[slice]));
  };
  fetch(0);
  Rolling sums = {};
  int filling = buffers_at;
  // Publishes the buffer that was being filled, and returns it.
  const auto publish = [&] {
    const char* const filled = shared + filling;
    if constexpr (goes_down || goes_across) __syncthreads(), filling = 2 * buffers_at + Config::buffer_bytes - filling;
    return filled;
  };
#pragma unroll 1
  for (int first = -reach - early; first < outputs; first += slices) {  // of the outputs that the step completes
    if (reads) {
      Input inputs[points][slices];
      const u32 fill_bits = march.fill_bits(first + reach);
#pragma unroll
      for (int p = 0; p < points; ++p)
#pragma unroll
        for (int slice = 0; slice < slices; ++slice) {
          const bool is_beside = !Config::pads_anew && is_padding[p];
          // A volume's points share one test for each slice, which takes fewer registers than the bits.
          const bool holds_fill = rows > 1 ? march.holds_fill(first + reach + slice) || is_beside
                                           : (is_beside ? ~0u : fill_bits) >> slice & 1;
          inputs[p][slice] = holds_fill ? arguments.fill.value() : convert<Input>(bit_cast<Element>(fetched[p][slice]));
        }
      along(reach + 1, inputs, sums);
      fetch(first + reach + early + slices);
#pragma unroll
      for (int p = 0; p < points; ++p)
#pragma unroll
        for (int i = 0; i < slices + most(0) - 1; ++i) {
          if (i < slices)
            store(shared + filling + own + (i * rows + p * point_rows) * pitch,
                  handed_on<0>(arguments, sums[p][i], is_padding[p]));
          sums[p][i] = i < most(0) - 1 ? sums[p][i + slices] : Accumulator{};
        }
    }
    if (first < 0) continue;
    const char* filled = publish();
    if constexpr (goes_down) down(arguments, vertical, horizontal, filled, shared + filling), filled = publish();
    if constexpr (goes_across) across(arguments, horizontal, filled, shared + filling), filled = publish();
    if (!writes) continue;
    Result::Row corner = arguments.result.row(tile[2], 0);
    const Index place[] = {march.first + first, vertical.first + top, horizontal.first + column};
#pragma unroll
    for (int axis = 0; axis < 3; axis += rows > 1 ? 1 : 2)
      corner = moved(corner, arguments.axes[axis], place[axis], place[axis]);
    write(arguments, filled + own, corner, outputs - first, rows_left);
  }
}
