// Convolutions of narrow groups, and of few channels, on mma.sync: x is read once, and the filters stay on chip.
//
// Tile. A bundle is one group, or several neighbours under one block-diagonal filter. A block keeps the filters of its
// channel tile (a few bundles, or some of one wide bundle's filters) in shared memory, and takes tile after tile of
// output pixels, whose input is a halo tile (operand/vector_tile.cuh). A K step multiplies two vectors of each pixel,
// which may belong to different taps; a table says how far each lies from the start of the pixel's window. A row of
// the product may be several outputs `across`, which share their input under a banded filter.
//
// Roles. Every thread loads. A warp takes 16 × row_tiles rows of the product and all of the block's filters. If its
// row tiles are `stacked`, one below the other, a K step covers all rows of the filter, and each row of 16 input pixels
// is read once for them all. float32 is sliced on its way to shared memory, so the main loop only reads and multiplies.
//
// Barriers. One for each tile shows the stage that has landed. With two stages it also frees the other one; with a
// single stage a second barrier does that, and blocks that share an SM hide each other's loads. A tile that must come
// through registers waits in L2. A channels-first result passes through the stage, between two more barriers.
#include "generated/config.cuh"
#include "tile/ring.cuh"
#include "operand/vector_tile.cuh"
#include "tile/pixel_store.cuh"
#include "tile/structural_zeros.cuh"

using Index = Config::Index;
using Element = XShape::Element;
using XTile = VectorTile<XShape, Index>;
using Store = PixelStore<Result, Index, Config, XTile::rank>;
constexpr int rank = XTile::rank, threads = XShape::threads, bundles = XShape::bundles, stages = Config::stages;
constexpr int row_tiles = Config::row_tiles, column_tiles = Config::column_tiles, block_tiles = bundles * column_tiles;
constexpr int channels = Config::channels, filters = Config::filters, merged = Config::merged;
constexpr int tap_rows = Config::tap_rows, row_stride = Config::row_stride;  // 1 unless stacked
constexpr int slices = XTile::slices, vector_pixels = XShape::vector_pixels, vector_bytes = 16 * slices;
constexpr int x_rows = (row_tiles - 1) * row_stride + tap_rows;
using Operand = Config::Operand;  // what the instruction multiplies

// Shared memory: the warps' store buffers; the filters by step, tap row, column tile, slice and lane; the table; the
// stages. The padding puts neighbouring steps in other banks.
constexpr int filters_start = threads / 32 * Store::bytes, tile_bytes = slices * 32 * 8;
constexpr int step_bytes = tap_rows * block_tiles * tile_bytes + 8;

struct Arguments {
  const char* w;
  i64 group_step, filter_step, channel_step;
  i64 tiles, tile_step, groups, k_vectors, k_steps, table_start, stages_start, stage_bytes;
  Divisor channel_tiles, filter_tiles;  // a wide bundle's filters go to several channel tiles
  Divisor half_steps;
  Axes<Index, rank, rank> tile_axes;  // a tile's first output
  Extents<rank> tap_extents;          // a vector's pixels are one tap, and so are all stacked rows
  struct {
    i64 stride, taps, tap_step, w_step;
  } windows[rank];
  XTile x;
  Store store;
  Result result;
};

// A K vector of one filter, as its loads return it. Nothing reads them until `marked`, so that none is waited for.
struct FilterVector {
  using Bits = XTile::Bits;
  static constexpr int count = vector_pixels * XTile::width, run = Config::w_width;
  Array<Words<Vector<Bits, run>>, count / run> loads;
  bool exists[count / run];

  // A weight of zero becomes -0, which tells it from a structural zero. So does a float32 too small to have a slice.
  CK_DEVICE auto marked() const {
    constexpr u32 signs = WordOf<Element>::signs, sizes = sizeof(Operand) < sizeof(Element) ? 0x7fff0000 : ~signs;
    constexpr int in_word = 4 / sizeof(Element);
    auto words = bit_cast<Array<u32, count / in_word>>(loads);
#pragma unroll
    for (int i = 0; i < count / in_word * Config::has_structural_zeros; ++i) {
      const u32 kept = (exists[i * in_word / run] ? signs & 0xffff : 0) |
                       (exists[((i + 1) * in_word - 1) / run] ? signs & 0xffff0000 : 0);
      words[i] |= kept & ~((words[i] & sizes) + ~signs);
    }
    return bit_cast<Array<Bits, count>>(words);
  }
};

CK_DEVICE FilterVector filter_vector(const Arguments& arguments, Index first_bundle, int first_filter, u32 column,
                                     u32 tap_row, u32 vector) {
  const u32 tile = column / 8 % block_tiles;
  const u32 in_bundle = column % (8 * column_tiles), filter = first_filter + in_bundle % Store::pixel_columns;
  const auto& last = arguments.windows[rank - 1];
  const Index group = (first_bundle + tile / column_tiles) * merged + filter / filters;
  auto position = arguments.tap_extents.position(vector / XTile::bundle_vectors);
  position[rank - 2] += tap_row;
  position[rank - 1] = position[rank - 1] * vector_pixels - in_bundle / Store::pixel_columns * u32(last.stride);
  const bool exists = position[0] == 0 && filter < merged * filters && group < Index(arguments.groups);
  const u32 first_channel = vector % XTile::bundle_vectors * XTile::width - filter / filters * channels;
  using Offset = Word<sizeof(Index)>;  // that of a weight which does not exist may wrap
  Offset offset = group * Offset(arguments.group_step) + filter % filters * Offset(arguments.filter_step);
#pragma unroll
  for (int axis = 1; axis < rank; ++axis) offset += position[axis] * Offset(arguments.windows[axis].w_step);
  const char* const first = arguments.w + Index(offset) + i32(first_channel) * arguments.channel_step;
  constexpr int run = Config::w_width, whole = channels % XTile::width ? run : XTile::width;  // exist together
  FilterVector found;
#pragma unroll
  for (int i = 0; i < found.count; i += run) {
    const u32 pixel = i / XTile::width, channel = i % XTile::width;
    const char* const source = first + pixel * last.w_step + channel * arguments.channel_step;
    const bool wanted =
        exists && first_channel + channel / whole * whole < channels && position[rank - 1] + pixel < u32(last.taps);
    found.loads[i / run] = load_if<Words<Vector<XTile::Bits, run>>>(found.exists[i / run] = wanted, source);
  }
  return found;
}

// Neighbouring threads take neighbouring vectors of one filter, which are near in memory in either layout.
// Blocks that share the filters start at different `turn`s, so that each finds the later batches in L2.
CK_DEVICE void prepare(const Arguments& arguments, Index first_bundle, int first_filter, u32 turn) {
  char* const shared = shared_memory();
  const int half_steps = arguments.half_steps.value;
  const int vectors = half_steps * tap_rows * block_tiles * 8;
  constexpr int batch = 3;  // in flight
  const u32 batches = (vectors + batch * threads - 1) / (batch * threads);
  turn = turn % 16 * batches / 16;
#pragma unroll 1
  for (u32 done = 0; done < batches; ++done) {
    const u32 number = done + turn;
    const int first = (number < batches ? number : number - batches) * (batch * threads) + threadIdx.x;
    if (first >= vectors) continue;
    FilterVector found[batch];
    u32 targets[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int at = min(first + i * threads, vectors - 1);
      const u32 row = arguments.half_steps.quotient(at), vector = at - row * half_steps;
      const u32 column = row / tap_rows, tap_row = row % tap_rows;
      found[i] = filter_vector(arguments, first_bundle, first_filter, column, tap_row, vector);
      targets[i] = filters_start + vector / 2 * step_bytes + (tap_row * block_tiles + column / 8) * tile_bytes +
                   column % 8 * 32 + vector % 2 * 4;
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const auto words = XTile::sliced(found[i].marked());
#pragma unroll
      for (int j = 0; j < 4 * slices; ++j)  // a lane finds its words of both halves together
        store_if<Space::shared>(first + i * threads < vectors, shared + targets[i] + j / 4 * 256 + j % 4 * 8,
                                words[j / 4][j % 4]);
    }
  }
  // The table runs one step past the last, which the main loop reads ahead.
#pragma unroll 1
  for (int at = threadIdx.x; at < half_steps + 2; at += threads) {
    const u32 vector = min(at, int(arguments.k_vectors) - 1);
    auto position = arguments.tap_extents.position(vector / XTile::bundle_vectors);
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) position[axis] *= int(arguments.windows[axis].tap_step);
    store(shared + arguments.table_start + 4 * at,
          u32(arguments.x.offset(position) + vector % XTile::bundle_vectors * vector_bytes));
  }
}

using Accumulators = float[row_tiles][block_tiles][4];

// The shared addresses of this lane's pixel in each row of x that its warp reads.
struct Rows {
  u32 starts[Config::stacked ? 1 : row_tiles];

  CK_DEVICE u32 at(const XTile& x, int row, u32 distance) const {
    return Config::stacked ? starts[0] + distance + x.row_offset(row * Config::row_spacing) : starts[row] + distance;
  }
};

// A K step's operands and their product. In a half step there is one vector, and an instruction takes two products of
// its slices: the upper lanes then read x's first slice, which is the second factor of each pair.
template <class Pass, bool IsHalf = false>
struct Step {
  static constexpr int count = Pass::counts ? 1 : slices, products = Scheme::XSlices::size;
  using X = u32[count][4];
  using W = u32[count][2];

  static CK_DEVICE void read(X& x, u32 address) {
#pragma unroll
    for (int slice = IsHalf; slice < count; ++slice) {
      const u32 place = Pass::counts ? slices - 1 : slice;  // an infinity is in the last
      load_matrices<false>(x[slice], address + (IsHalf && threadIdx.x % 32 >= 16 ? 0 : 16 * place));
#pragma unroll
      for (u32& word : x[slice]) word = Pass::x(word);
    }
  }

  static CK_DEVICE void read(W& w, const char* address) {
#pragma unroll
    for (int slice = 0; slice < count; ++slice) {
      const auto words = load<Vector<u32, 2>>(address + 256 * slice);
#pragma unroll
      for (int i = 0; i < 2; ++i) w[slice][i] = Pass::w(words[i], words[i]);
    }
  }

  // The slices' products start from zero, smallest first, and the ordinary cores accumulate them.
  static CK_DEVICE void multiply(float (&sums)[4], const X& x, const W& w) {
    if constexpr (Pass::counts || !Scheme::is_sliced) {
      Pass::multiply(sums, x[0], w[0]);
    } else {
      static_assert(!IsHalf || !(Scheme::XSlices::at(1) | Scheme::XSlices::at(3) | Scheme::XSlices::at(5)));
      float partial[4] = {};
#pragma unroll
      for (int n = 0; n < products; n += 1 + IsHalf) {
        const auto& a = x[Scheme::XSlices::at(n)];
        const auto& b = w[Scheme::WSlices::at(n)];
        if constexpr (IsHalf)
          mma_pairs<true>(partial, a, {b[0], w[Scheme::WSlices::at(n + 1)][0]});
        else if constexpr (sizeof(Operand) == 2)
          mma_pairs<true>(partial, a, b);
        else
          mma_tf32(partial, a, b);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += partial[i];
    }
  }
};

// Each operand is read once. Either all of w stays in registers while the rows of x pass, or the rows of x do.
template <class Pass, bool IsHalf = false>
CK_DEVICE void add_step(const Arguments& arguments, Accumulators& accumulators, const Rows& rows, u32 distance,
                        const char* weights) {
  using Its = Step<Pass, IsHalf>;
  constexpr bool holds_w = Config::holds_filters;
  constexpr int run = Pass::is_plain ? Config::products_at_once : 4;
  int done = 0;
#pragma unroll
  for (int bundle = 0; bundle < bundles; ++bundle) {
    typename Its::X x[x_rows];
    typename Its::W w[tap_rows][column_tiles];
#pragma unroll
    for (int outer = 0; outer < (holds_w ? x_rows : tap_rows); ++outer) {
#pragma unroll
      for (int n = 0; n < column_tiles * (holds_w ? tap_rows : row_tiles); ++n) {
        const int tap = holds_w ? n / column_tiles : outer, j = holds_w ? n % column_tiles : n / row_tiles;
        const int i = holds_w ? (outer - tap) / row_stride : n % row_tiles, row = i * row_stride + tap;
        if (holds_w && (i < 0 || i >= row_tiles || row != outer)) continue;
        const int tile = bundle * column_tiles + j;
        if (!i) Its::read(w[tap][j], weights + (tap * block_tiles + tile) * tile_bytes);
        if (!j && (tap < row_stride || i == row_tiles - 1))
          Its::read(x[row], rows.at(arguments.x, row, distance) + bundle * XTile::bundle_vectors * vector_bytes);
        // The exit is never taken. Without it the compiler starts every load and puts off every promotion, and spills.
        if (done && done % run == 0 && int(arguments.k_vectors) == -done) return;
        ++done;
        Its::multiply(accumulators[i][tile], x[row], w[tap][j]);
      }
    }
  }
}

template <class Pass>
CK_DEVICE void multiply(const Arguments& arguments, Accumulators& accumulators, const Rows& rows, u32 stage, int lane) {
  constexpr int unrolled = Pass::is_plain ? Config::unrolled : 1;
  constexpr bool ends_in_half = Config::has_half_step && Pass::is_plain;
  const char* table = shared_memory() + u32(arguments.table_start) + lane / 16 * 4;
  const char* weights = shared_memory() + filters_start + lane * 8;
  u32 next = load<u32>(table);
  const int steps = max(int(arguments.k_steps), 1);  // which spares the compiler a path around the loop
#pragma unroll unrolled
  for (int step = ends_in_half; step < steps; ++step, weights += step_bytes) {
    const u32 distance = stage + next;
    next = load<u32>(table += 8);
    add_step<Pass>(arguments, accumulators, rows, distance, weights);
  }
  if constexpr (ends_in_half) add_step<Pass, true>(arguments, accumulators, rows, stage + next, weights);
}

CK_DEVICE bool has_nan(const Accumulators& accumulators) {
  bool found = false;
#pragma unroll
  for (int i = 0; i < 4 * row_tiles * block_tiles; ++i)
    found |= is_nan(accumulators[i / 4 / block_tiles][i / 4 % block_tiles][i % 4]);
  return found;
}

CK_KERNEL(threads, Config::blocks_per_sm) product_bundled(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  const int first_tile = arguments.channel_tiles.quotient(int(blockIdx.x));
  const int channel_tile = blockIdx.x - first_tile * int(arguments.channel_tiles.value),
            set = arguments.filter_tiles.quotient(channel_tile);
  const Index first_bundle = Index(set) * bundles;
  const int first_filter = (channel_tile - set * int(arguments.filter_tiles.value)) * Store::pixel_columns;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  char* const first_stage = shared_memory() + u32(arguments.stages_start);

  constexpr Refill refill =
      XTile::is_asynchronous && !Config::pixels_adjacent ? Refill::on_release : Refill::on_acquire;
  Ring<stages, refill, Index> ring{Index(arguments.tiles), Index(arguments.tile_step), u32(arguments.stage_bytes)};
  const Index first_channel = first_bundle * (merged * channels);
  const auto start_of = [&](Index tile) {
    auto start = arguments.tile_axes.offsets(tile);
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) start[axis] *= Index(arguments.windows[axis].stride);
    return start;
  };
  const auto fetch = [&](Index tile, u32 stage) {
    arguments.x.fetch(first_stage + stage, first_channel, start_of(tile));
  };
  ring.start(first_tile, fetch);
  if (refill == Refill::on_acquire) arguments.x.prefetch(first_channel, start_of(first_tile));
  prepare(arguments, first_bundle, first_filter, first_tile);

  const bool busy = arguments.store.pixel(0, 0).exists;
  Rows rows;
#pragma unroll
  for (int i = 0; i < (Config::stacked ? 1 : row_tiles); ++i) {
    auto [position, exists] = arguments.store.pixel(i, lane % 16);
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) position[axis] *= exists ? int(arguments.windows[axis].stride) : 0;
    rows.starts[i] = shared_address(first_stage) + arguments.x.offset(position);
  }

#pragma unroll 1
  for (Index tile = first_tile; tile < ring.end; tile += ring.step) {
    const u32 stage = ring.acquire(tile, fetch);
    if (refill == Refill::on_acquire && tile + ring.step < ring.end)
      arguments.x.prefetch(first_channel, start_of(tile + ring.step));
    Accumulators accumulators = {};
    const auto add_products = [&](auto pass) { multiply<decltype(pass)>(arguments, accumulators, rows, stage, lane); };
    if (busy) add_products(PlainPass<Operand>());
    if constexpr (Config::has_structural_zeros)
      if (any_in_warp(has_nan(accumulators))) sum_without_structural_zeros<Operand, true>(accumulators, add_products);
    ring.release(tile, fetch);
    const Store::Origin origin{arguments.tile_axes.offsets(tile), first_bundle, first_filter};
    if constexpr (Config::pixels_adjacent) {
      arguments.store.write_planes<threads>(arguments.result, first_stage, accumulators, origin);
      __syncthreads();
    } else {
      arguments.store.write_pixels(arguments.result, shared_memory() + warp * Store::bytes, accumulators, origin);
    }
  }
}
