// Copies an operand into the form that TMA and wgmma need: K-major, with rows that start on 16 bytes.
// A block takes a tile of rows × K through shared memory, reading along whichever is nearer to contiguous. All its
// threads read, meet at a block barrier, and then write vectors along K.
//
// Bools become bytes of 0 or 1, which wgmma can take as numbers.
//
// With Boundaries, the rows are the pixels of padded images, each read from the one that it copies.
//
// With a Slicing, each float32 becomes its slices (tile/slicing.cuh), `slice_step` apart. A complex row then becomes
// two real ones, (re, -im) and (im, re), whose products with (re, im) are a complex product's two parts.
#include "generated/config.cuh"
#include "operand/gather.cuh"

using Index = Config::Index;
using Element = Config::Element;
constexpr int threads = 256, tile_rows = Config::tile_rows, tile_k = Config::tile_k;
constexpr bool pads = Config::Boundaries::size > 0;
constexpr int width = 16 / sizeof(Element), row_vectors = tile_k / width;
constexpr int row_words = 4 * row_vectors + (sizeof(Element) + 3) / 4;  // the spare spreads a column over the banks

struct Arguments {
  const char* source;
  char* target;
  i64 tiles, rows, depth;
  i64 source_row_step, source_k_step, target_row_step, slice_step, imaginary_step;
  Axes<Index, Config::tile_rank, 4> tile_axes;  // offsets in the source and the target; the first row and k
  Choose<pads, Gather<Config>, i64> padded;
};

// `at` is the tile's start, as tile_axes gives it.
template <class Padded>
CK_DEVICE Element read(const Arguments& arguments, const Padded& padded, Array<Index, 4> at, Index row, Index k) {
  const Index offset = at[0] + row * Index(arguments.source_row_step) + k * Index(arguments.source_k_step);
  if constexpr (pads)
    return padded.template read_x<Element>(offset, padded.rows.offsets(at[2] + row), {}, Element{});
  else
    return load<Element>(arguments.source + offset);
}

template <class Slicing>
CK_DEVICE void write_slices(char* target, Index slice_step, const Vector<float, 4>& values) {
  Vector<float, 4> vectors[Config::slices];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto slices = Slicing::template slices<Config::slices, true>(values[i]);
#pragma unroll
    for (int slice = 0; slice < Config::slices; ++slice) vectors[slice][i] = slices[slice];
  }
#pragma unroll
  for (int slice = 0; slice < Config::slices; ++slice) store(target + slice * slice_step, vectors[slice]);
}

template <class Slicing>
CK_DEVICE void write(const Arguments& arguments, char* target, const Vector<u32, 4>& words) {
  const auto v = bit_cast<Vector<float, 4>>(words);
  const Index slice_step = arguments.slice_step;
  if constexpr (is_same<Slicing, void>) {
    store(target, words);
  } else if constexpr (!is_complex<Element>) {
    write_slices<Slicing>(target, slice_step, v);
  } else {
    constexpr float sign = Config::conjugate ? -1 : 1;
    write_slices<Slicing>(target, slice_step, {{{v[0], -sign * v[1], v[2], -sign * v[3]}}});
    write_slices<Slicing>(target + Index(arguments.imaginary_step), slice_step,
                          {{{sign * v[1], v[0], sign * v[3], v[2]}}});
  }
}

CK_KERNEL(threads, 4) pack(CK_ARGUMENTS Arguments arguments) {
  __shared__ Vector<u32, 4> staged[(tile_rows * row_words + 3) / 4];
  char* const shared = reinterpret_cast<char*>(staged);
  for (i64 tile = blockIdx.x; tile < arguments.tiles; tile += gridDim.x) {
    const auto at = arguments.tile_axes.offsets(Index(tile));
    const Index rows = Index(arguments.rows) - at[2], depth = Index(arguments.depth) - at[3];
    constexpr int count = tile_rows * tile_k / threads;
    const auto position = [](int i) {
      const u32 flat = i * threads + threadIdx.x;
      return Config::transposes ? Array<u32, 2>{{flat % tile_rows, flat / tile_rows}}
                                : Array<u32, 2>{{flat / tile_k, flat % tile_k}};
    };
    Element elements[count];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const Index row = position(i)[0], k = position(i)[1];
      elements[i] = ((row < rows) & (k < depth)) ? read(arguments, arguments.padded, at, row, k) : Element{};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < count; ++i)
      store(shared + position(i)[0] * row_words * 4 + position(i)[1] * sizeof(Element), elements[i]);
    __syncthreads();
#pragma unroll
    for (int first = 0; first < tile_rows * row_vectors; first += threads) {
      const Index row = (first + threadIdx.x) / row_vectors, vector = (first + threadIdx.x) % row_vectors;
      Vector<u32, 4> words;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[i] = load<u32>(shared + (row * row_words + 4 * vector + i) * 4);
        if constexpr (is_same<Element, Bool>) words[i] = zeros_and_ones(words[i]);
      }
      if (row < rows && vector * width < depth)
        write<Config::Slicing>(
            arguments, arguments.target + (at[1] + row * Index(arguments.target_row_step) + 16 * vector), words);
    }
  }
}
