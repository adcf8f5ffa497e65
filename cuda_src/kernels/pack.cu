// Copies an operand into the form that TMA and wgmma need: K-major, with rows that start on 16 bytes.
// A block takes a tile of rows × K through shared memory, reading along whichever is nearer to contiguous. All its
// threads read, meet at a block barrier, and then write vectors along K.
//
// Bools become bytes of 0 or 1, which wgmma can take as numbers.
//
// With Boundaries, the rows are the pixels of padded images, each read from the one that it copies.
//
// With a Slicing (tile/slicing.cuh), each wgmma's step along K becomes 32 bytes of each slice, side by side, and zeros
// fill the last step. A word of two terms gets k and k + 4, the order in which tile/wgmma_loop.cuh reads x. A complex
// row becomes two real ones, (re, -im) and (im, re), whose products with (re, im) are a complex product's two parts.
#include "generated/config.cuh"
#include "operand/gather.cuh"
#include "tile/scaling.cuh"

using Index = Config::Index;
using Element = Config::Element;
constexpr int threads = 256, tile_rows = Config::tile_rows, tile_k = Config::tile_k;
constexpr bool pads = Config::Boundaries::size > 0;
constexpr bool is_sliced = !is_same<Config::Slicing, void>;
// A thread takes a piece of a row at a time, which makes a vector of the target or of each slice.
constexpr int piece_words = 4 * Config::word_terms, width = 4 * piece_words / sizeof(Element),
              row_pieces = tile_k / width;
constexpr int row_words =
    piece_words * row_pieces + (sizeof(Element) + 3) / 4;  // the spare spreads a column over the banks
using Piece = Array<u32, piece_words>;

struct Arguments {
  const char *source, *peaks;
  char* target;
  i64 tiles, rows, depth;
  i64 source_row_step, target_row_step, peak_row_step, imaginary_step;
  Axes<Index, Config::tile_rank, 5> tile_axes;  // offsets in the source, the target and the peaks; the first row and k
  Axes<Index, Config::depth_rank, 1> depth_axes;  // from k to an offset in the source
  Choose<pads, Gather<Config>, i64> padded;
};

// The row and the k of a tile's element, in the order of reading. The sides are powers of two, so a thread's elements
// lie at constant distances from its first.
CK_DEVICE Array<Index, 2> position(u32 flat) {
  return Config::transposes ? Array<Index, 2>{{Index(flat % tile_rows), Index(flat / tile_rows)}}
                            : Array<Index, 2>{{Index(flat / tile_k), Index(flat % tile_k)}};
}

// `at` is the tile's start, as tile_axes gives it. Elements past the operand are zeros.
template <class Padded>
CK_DEVICE Element read(const Arguments& arguments, const Padded& padded, Array<Index, 5> at, Array<Index, 2> first,
                       Array<Index, 2> further) {
  const bool exists = (further[0] < Index(arguments.rows) - at[3] - first[0]) &
                      (further[1] < Index(arguments.depth) - at[4] - first[1]);
  const auto offset = [&](Index row, Index k) {
    return row * Index(arguments.source_row_step) + arguments.depth_axes.offsets(k)[0];
  };
  const Index row = first[0] + further[0], k = at[4] + first[1] + further[1];
  if constexpr (pads) {
    if (!exists) return {};
    return padded.template read_x<Element>(at[0] + offset(row, k), padded.rows.offsets(at[3] + row), {}, Element{});
  } else if constexpr (Config::depth_rank > 1) {
    return load_if<Element>(exists, arguments.source + (at[0] + offset(row, k)));
  } else {
    const char* const start = arguments.source + (at[0] + offset(first[0], at[4] + first[1]));
    const i64 row_step = Index(arguments.source_row_step), k_step = Index(arguments.depth_axes.axes[0].steps[0]);
    return load_if<Element>(exists, start + further[0] * row_step + further[1] * k_step);
  }
}

template <class Slicing>
CK_DEVICE void write_slices(char* target, const Array<float, piece_words>& values, float factor) {
  Vector<u32, 4> vectors[Config::slices];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Array<float, Slicing::terms> terms;
#pragma unroll
    for (int term = 0; term < Slicing::terms; ++term) terms[term] = values[i + 4 * term];
    const auto words = Slicing::slices(terms, factor);
#pragma unroll
    for (int slice = 0; slice < Config::slices; ++slice) vectors[slice][i] = words[slice];
  }
#pragma unroll
  for (int slice = 0; slice < Config::slices; ++slice) store(target + 32 * slice, vectors[slice]);
}

template <class Slicing>
CK_DEVICE void write(const Arguments& arguments, Array<Index, 5> at, Index row, Index piece, const Piece& words) {
  const Index in_row = is_sliced ? piece / 2 * 32 * Config::slices + piece % 2 * 16 : piece * 16;
  char* const target = arguments.target + (at[1] + row * Index(arguments.target_row_step) + in_row);
  if constexpr (is_same<Slicing, void>) {
    store(target, bit_cast<Vector<u32, piece_words>>(words));
  } else {
    auto values = bit_cast<Array<float, piece_words>>(words);
    const Index peak = at[2] + row * Index(arguments.peak_row_step);
    const float factor = Config::is_scaled ? Scale::of(arguments.peaks + peak).factor() : 1;
    if constexpr (is_complex<Element>) {
      constexpr float sign = Config::conjugate ? -1 : 1;
      Array<float, piece_words> exchanged;
#pragma unroll
      for (int i = 0; i < piece_words; i += 2) {
        exchanged[i] = sign * values[i + 1], exchanged[i + 1] = values[i];
        values[i + 1] *= -sign;
      }
      write_slices<Slicing>(target + Index(arguments.imaginary_step), exchanged, factor);
    }
    write_slices<Slicing>(target, values, factor);
  }
}

CK_KERNEL(threads, 4) pack(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  __shared__ Vector<u32, 4> staged[(tile_rows * row_words + 3) / 4];
  char* const shared = reinterpret_cast<char*>(staged);
  for (i64 tile = blockIdx.x; tile < arguments.tiles; tile += gridDim.x) {
    const auto at = arguments.tile_axes.offsets(Index(tile));
    const Index rows = Index(arguments.rows) - at[3], depth = Index(arguments.depth) - at[4];
    constexpr int count = tile_rows * tile_k / threads;
    const auto own = position(threadIdx.x);
    Element elements[count];
#pragma unroll
    for (int i = 0; i < count; ++i) elements[i] = read(arguments, arguments.padded, at, own, position(i * threads));
    __syncthreads();
    const auto offset = [](Array<Index, 2> of) { return int(of[0]) * row_words * 4 + int(of[1] * sizeof(Element)); };
#pragma unroll
    for (int i = 0; i < count; ++i) store(shared + offset(own) + offset(position(i * threads)), elements[i]);
    __syncthreads();
#pragma unroll
    for (int first = 0; first < tile_rows * row_pieces; first += threads) {
      const Index row = (first + threadIdx.x) / row_pieces, piece = (first + threadIdx.x) % row_pieces;
      Piece words;
#pragma unroll
      for (int i = 0; i < piece_words; ++i) {
        words[i] = load<u32>(shared + (row * row_words + piece_words * piece + i) * 4);
        if constexpr (is_same<Element, Bool>) words[i] = zeros_and_ones(words[i]);
      }
      if (row < rows && (is_sliced ? piece & ~1 : piece) * width < depth)
        write<Config::Slicing>(arguments, at, row, piece, words);
    }
  }
}
