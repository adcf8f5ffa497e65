// Copies an operand into the form that TMA and wgmma need: its terms contiguous, in lines that start on 16 bytes.
// A block takes a tile of lines × terms through shared memory, reading along whichever is nearer to contiguous.
//
// Bools become bytes of 0 or 1, which wgmma can take as numbers.
//
// With Boundaries, the lines are the pixels of padded images, each read from the one that it copies.
//
// With `planes`, float32 data becomes TF32: a plane of high parts, and with 2 a plane of low ones. A complex line then
// becomes two real ones, (re, -im) and (im, re), whose products with (re, im) are a complex product's two parts.
#include "generated/config.cuh"
#include "operand/gather.cuh"
#include "tile/tf32.cuh"

using Index = Config::Index;
using Element = Config::Element;
constexpr int threads = 256, tile_lines = Config::tile_lines, tile_terms = Config::tile_terms;
constexpr bool pads = Config::Boundaries::size > 0;
constexpr int width = 16 / sizeof(Element), line_vectors = tile_terms / width;
constexpr int line_words = 4 * line_vectors + (sizeof(Element) + 3) / 4;  // the spare spreads a column over the banks

struct Arguments {
  const char* source;
  char* target;
  i64 tiles, lines, terms;
  i64 source_line_step, source_term_step, target_line_step, plane_step, imaginary_step;
  Axes<Index, Config::tile_rank, 4> tile_axes;  // offsets in the source and the target; the first line and term
  Choose<pads, Gather<Index, Config::Boundaries, 1, Config::row_rank, 1>, i64> padded;
};

// `at` is the tile's place, as tile_axes gives it.
template <class Padded>
CK_DEVICE Element read(const Arguments& arguments, const Padded& padded, Array<Index, 4> at, Index line, Index term) {
  const Index offset = at[0] + line * Index(arguments.source_line_step) + term * Index(arguments.source_term_step);
  if constexpr (pads)
    return padded.template read_x<Element>(offset, padded.rows.offsets(at[2] + line), {}, Element{});
  else
    return load<Element>(arguments.source + offset);
}

CK_DEVICE void write_planes(char* target, Index plane_step, const Vector<float, 4>& values) {
  Vector<float, 4> high, low;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    high[i] = round_to_tf32_keeping_nan(values[i]);
    low[i] = round_to_tf32_keeping_nan(values[i] - high[i]);
  }
  store(target, high);
  if constexpr (Config::planes == 2) store(target + plane_step, low);
}

CK_DEVICE void write(const Arguments& arguments, char* target, const Vector<u32, 4>& words) {
  const auto v = bit_cast<Vector<float, 4>>(words);
  const Index plane_step = arguments.plane_step;
  if constexpr (!Config::planes) {
    store(target, words);
  } else if constexpr (!is_complex<Element>) {
    write_planes(target, plane_step, v);
  } else {
    constexpr float sign = Config::conjugate ? -1 : 1;
    write_planes(target, plane_step, {{{v[0], -sign * v[1], v[2], -sign * v[3]}}});
    write_planes(target + Index(arguments.imaginary_step), plane_step, {{{sign * v[1], v[0], sign * v[3], v[2]}}});
  }
}

CK_KERNEL(threads, 4) pack(CK_ARGUMENTS Arguments arguments) {
  __shared__ Vector<u32, 4> cells[(tile_lines * line_words + 3) / 4];
  char* const shared = reinterpret_cast<char*>(cells);
  for (i64 tile = blockIdx.x; tile < arguments.tiles; tile += gridDim.x) {
    const auto at = arguments.tile_axes.offsets(Index(tile));
    const Index lines = Index(arguments.lines) - at[2], terms = Index(arguments.terms) - at[3];
    constexpr int count = tile_lines * tile_terms / threads;
    const auto place = [](int i) {
      const u32 flat = i * threads + threadIdx.x;
      return Config::transposes ? Array<u32, 2>{{flat % tile_lines, flat / tile_lines}}
                                : Array<u32, 2>{{flat / tile_terms, flat % tile_terms}};
    };
    Element elements[count];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const Index line = place(i)[0], term = place(i)[1];
      elements[i] = ((line < lines) & (term < terms)) ? read(arguments, arguments.padded, at, line, term) : Element{};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < count; ++i)
      store(shared + place(i)[0] * line_words * 4 + place(i)[1] * sizeof(Element), elements[i]);
    __syncthreads();
#pragma unroll
    for (int first = 0; first < tile_lines * line_vectors; first += threads) {
      const Index line = (first + threadIdx.x) / line_vectors, vector = (first + threadIdx.x) % line_vectors;
      Vector<u32, 4> words;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[i] = load<u32>(shared + (line * line_words + 4 * vector + i) * 4);
        if constexpr (is_same<Element, Bool>) words[i] = zeros_and_ones(words[i]);
      }
      if (line < lines && vector * width < terms)
        write(arguments, arguments.target + (at[1] + line * Index(arguments.target_line_step) + 16 * vector), words);
    }
  }
}
