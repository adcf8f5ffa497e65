// The weight gradient of narrow groups and narrow layers, by mma.sync, with the pixels as the terms of the sum.
//
// Tile. A bundle is a few whole groups, or a slab of one group's channels and filters. Its sums are a matrix of
// (tap, channel) by filter, of which only the blocks within a group are kept. A block holds several bundles' sums in
// registers, and adds every `parts`-th box of pixels to them. It is one part of a split sum.
//
// Roles. All threads fetch. Warps share out the bundles, the matrix's rows and columns, and slices of a box's pixels.
//
// Barriers. A stage holds a box of x with its halo, the box of dy, and a table of where each pixel's x lies. One
// barrier a box both hands over a stage and frees the oldest; a single stage takes two. At the end the sums take the
// stages' place, between two barriers, and the slices are added in order.
#include "engine/mma_pixels.cuh"
#include "generated/config.cuh"
#include "operand/cells.cuh"
#include "tile/repair.cuh"

using Index = Config::Index;
using XTile = CellTile<XShape, Index>;
using DyTile = CellTile<DyShape, Index>;
constexpr int rank = XTile::rank, cell = XTile::cell, threads = XShape::threads;
constexpr int bundles = XShape::bundles, merged = Config::merged, taps = Config::taps, slices = Config::slices;
constexpr int row_tiles = Config::row_tiles, column_tiles = Config::column_tiles;
using Engine = PixelSums<XShape::Element, row_tiles, column_tiles, DyShape::pitch>;
using Given = Gather<Index, Config::Boundaries, Config::batch_rank, Config::row_rank, Config::term_rank>;
using Place = Array<Index, rank>;

// A bundle's matrix, as it lies in shared memory at the end. The padding puts the cells in different banks.
constexpr int row_cells = taps * XTile::bundle_cells, columns = Config::column_warps * column_tiles * 8;
constexpr int cell_floats = cell * columns + 4, matrix_floats = row_cells * cell_floats;

struct Arguments {
  XTile x;
  DyTile dy;
  i64 boxes, parts, groups, channels, filters;
  i64 stages, dy_start, table_start, stage_bytes;  // one stage or two
  Axes<Index, Config::block_rank, 4> block_axes;   // the part, and the first group, channel and filter
  Axes<Index, Config::box_rank, rank> box_axes;    // the first pixel
  Box<rank> filter;
  i64 strides[rank], dilations[rank];
  Choose<is_same<XShape::Element, float>, Repair<float, Index, Given, false>, i64> repair;
  Result result;

  CK_DEVICE bool holds(const Place& corner, const Array<int, rank>& place) const {
    bool inside = place[0] < int(dy.box.extents[0].value);
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) inside &= corner[axis] + place[axis] < Index(dy.axes[axis].length);
    return inside;
  }

  CK_DEVICE u32 x_offset(Array<int, rank> place, const i64 (&steps)[rank]) const {
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) place[axis] *= int(steps[axis]);
    return x.offset(place);
  }
};

struct Work {
  Index part, group, channel, filter;
};

CK_DEVICE void fetch(const Arguments& arguments, const Work& work, Index box, u32 stage, int steps) {
  char* const tile = shared_memory() + stage;
  const Place corner = arguments.box_axes.offsets(box);
  Place start;
#pragma unroll
  for (int axis = 0; axis < rank; ++axis) start[axis] = corner[axis] * Index(arguments.strides[axis]);
  const auto fetch_x = [&] { arguments.x.fetch(tile, work.group * Index(arguments.channels) + work.channel, start); };
  if (XTile::is_asynchronous) fetch_x();
  arguments.dy.fetch(tile + int(arguments.dy_start), work.group * Index(arguments.filters) + work.filter, corner);
  if (!XTile::is_asynchronous) fetch_x();
#pragma unroll 1
  for (int pixel = threadIdx.x; pixel < steps * Engine::step; pixel += threads) {
    const auto place = arguments.dy.box.place(pixel);
    const u32 found = arguments.holds(corner, place) ? arguments.x_offset(place, arguments.strides) : Engine::absent;
    store(tile + int(arguments.table_start) + 4 * pixel, stage + found);
  }
}

// A part's pixels as the terms of a `Repair`, which run over the images fastest.
template <class Add>
CK_DEVICE void each_term(const Arguments& arguments, Index part, Add add) {
#pragma unroll 1
  for (Index box = part; box < Index(arguments.boxes); box += Index(arguments.parts)) {
    const Place corner = arguments.box_axes.offsets(box);
#pragma unroll 1
    for (int pixel = 0; pixel < int(arguments.dy.pixels); ++pixel) {
      const auto place = arguments.dy.box.place(pixel);
      Index term = 0;
#pragma unroll
      for (int i = 1; i <= rank; ++i)
        term = term * Index(arguments.dy.axes[i % rank].length) + corner[i % rank] + place[i % rank];
      if (arguments.holds(corner, place) && !add(term)) return;
    }
  }
}

// Adds the slices' matrices, and writes their blocks that lie within a group.
template <class Mender>
CK_DEVICE void finish(const Arguments& arguments, const Mender& repair, const Work& work) {
  constexpr int channels = XShape::channels / merged, filters = DyShape::channels / merged, width = Result::width;
  constexpr int vectors = (filters + width - 1) / width;
  const Result& result = arguments.result;
#pragma unroll 2
  for (int at = threadIdx.x; at < bundles * merged * channels * taps * vectors; at += threads) {
    const int vector = at % vectors, tap = at / vectors % taps, channel = at / vectors / taps % channels;
    const int own = at / vectors / taps / channels, in_bundle = own % merged * channels + channel;
    const Index group = work.group + own, row = (work.channel + channel) * taps + tap;
    const Index column = work.filter + vector * width;
    if (group >= Index(arguments.groups) || row >= Index(result.rows) || column >= Index(arguments.filters)) continue;
    const int first = own / merged * matrix_floats + (tap * XTile::bundle_cells + in_bundle / cell) * cell_floats +
                      in_bundle % cell * columns + own % merged * filters + vector * width;
    Result::Sums sums{};
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
      using Terms = Choose<merged == 1 || filters % width == 0, Vector<float, width>, Array<float, width>>;
      const Terms terms =
          *reinterpret_cast<const Terms*>(shared_memory() + 4 * (first + slice * bundles * matrix_floats));
#pragma unroll
      for (int i = 0; i < width; ++i) sums[i] += vector * width + i < filters ? terms[i] : 0;
    }
    if constexpr (!is_same<Mender, i64>)
      repair.apply(
          sums, group, [&](int i) { return Array<Index, 2>{{row, column + i}}; },
          [&] { return [&](auto add) { each_term(arguments, work.part, add); }; });
    const Result::Row line = result.row(work.part * Index(arguments.groups) + group, row);
    result.write(result.finish(sums, line, column), line, column);
  }
}

CK_KERNEL(threads, Config::resident) narrow_gradient(CK_ARGUMENTS Arguments arguments) {
  const Work work = bit_cast<Work>(arguments.block_axes.offsets(Index(blockIdx.x)));
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, slice = warp % slices;
  const int first_column = warp / slices % Config::column_warps * column_tiles * 8;
  const int first_cell = warp / slices / Config::column_warps % Config::row_warps * row_tiles * (16 / cell);
  const int bundle = warp / slices / Config::column_warps / Config::row_warps;
  const int steps = (int(arguments.dy.pixels) + Engine::step - 1) / Engine::step;
  const u32 stage_bytes = arguments.stage_bytes, zeros = u32(arguments.stages) * stage_bytes;
  const u32 dy = u32(arguments.dy_start) + 16 * bundle * DyTile::bundle_cells + first_column * sizeof(DyShape::Element);

  Engine engine{};
#pragma unroll
  for (int i = 0; i < row_tiles; ++i) {
    const u32 own = min(first_cell + i * (16 / cell) + Engine::cell(lane), row_cells - 1);
    engine.cells[i] = arguments.x_offset(arguments.filter.place(own / XTile::bundle_cells), arguments.dilations) +
                      16 * (bundle * XTile::bundle_cells + own % XTile::bundle_cells) + Engine::in_cell(lane);
  }
  // dy is zero from the end of the box to the end of its last step.
  const int dy_end = int(arguments.dy_start) + int(arguments.dy.pixels) * DyShape::pitch;
#pragma unroll 1
  for (int at = dy_end + 16 * threadIdx.x; at < int(arguments.table_start); at += 16 * threads) {
    store(shared_memory() + at, Vector<u32, 4>{});
    store(shared_memory() + zeros - stage_bytes + at, Vector<u32, 4>{});
  }
  if (threadIdx.x == 0) store(shared_memory() + zeros, Vector<u32, 4>{});

  const Index parts = arguments.parts, lead = Index(arguments.stages - 1) * parts;
  u32 stage = 0;
#pragma unroll 1
  for (Index box = work.part; box < Index(arguments.boxes) + lead; box += parts) {
    wait_for_copies<0>();
    __syncthreads();
    if (box < Index(arguments.boxes)) fetch(arguments, work, box, stage, steps);
    commit_copies();
    if (!lead) {
      wait_for_copies<0>();
      __syncthreads();
    }
    stage = stage + stage_bytes == zeros ? 0 : stage + stage_bytes;
    if (box < lead) continue;
    const u32* const table = reinterpret_cast<const u32*>(shared_memory() + stage + u32(arguments.table_start));
#pragma unroll 1
    for (int pixel = slice * Engine::step; pixel < steps * Engine::step; pixel += slices * Engine::step)
      engine.add(table + pixel, stage + dy + pixel * DyShape::pitch, zeros, lane);
  }

  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * row_tiles; ++i) {
    const int row = i / 2 * 16 + Engine::row(lane, i % 2), own = first_cell + row / cell;
    const int first = (slice * bundles + bundle) * matrix_floats + own * cell_floats + row % cell * columns;
#pragma unroll
    for (int j = 0; j < column_tiles; ++j) {
      const Vector<float, 2> pair{{{engine.sums[i / 2][j][i % 2 * 2], engine.sums[i / 2][j][i % 2 * 2 + 1]}}};
      if (own < row_cells) store(shared_memory() + 4 * (first + first_column + 8 * j + lane % 4 * 2), pair);
    }
  }
  __syncthreads();
  finish(arguments, arguments.repair, work);
}
