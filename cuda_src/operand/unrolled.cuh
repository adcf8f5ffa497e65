// Brings an operand whose lines and terms each run over several axes into panels, a round at a time, by asynchronous
// copies. For a convolution's x that is the im2col matrix, which is never written out.
//
// A thread keeps the sites of its few lines in registers. Those of the terms are in a table of two halves in shared
// memory: every thread decodes one term of the next half when the block starts on this one. So a barrier must come
// between `start` and the first `fill`, and between one `fill` and the next.
#pragma once
#include "operand/copy.cuh"
#include "operand/edges.cuh"
#include "tile/axes.cuh"

// Neighbouring threads copy `width` elements each, along the terms if `terms_adjacent` and otherwise along the lines.
template <class Panel, int Threads, class Layout>
struct UnrolledLoader {
  using Index = typename Layout::Index;
  using Element = typename Layout::Element;
  static constexpr int rank = Layout::Boundaries::size, width = Layout::width, size = sizeof(Element);
  using Edges = Choose<Layout::folds, FoldedEdges<Index, typename Layout::Boundaries>, ZeroEdges<Index, rank>>;
  using Site = typename Edges::Site;
  static constexpr int table_bytes = 2 * Threads * sizeof(Site);

  static constexpr bool terms_adjacent = Layout::terms_adjacent, transposes = terms_adjacent != Panel::terms_adjacent;
  static constexpr int places = (terms_adjacent ? Panel::terms : Panel::lines) / width;
  // Neighbouring threads take so many places. Transposing, eight fill a sector and still fall in different banks.
  static constexpr int run = transposes ? 8 : places < banks ? places : banks;
  // What the block's threads cover with one copy each.
  static constexpr int line_pass = terms_adjacent ? Threads / run : run * width;
  static constexpr int term_pass = terms_adjacent ? run * width : Threads / run;
  static constexpr int own_lines = (Panel::lines + line_pass - 1) / line_pass;
  static constexpr int copies = (Panel::terms + term_pass - 1) / term_pass * own_lines;
  static_assert(Threads % Panel::terms == 0 && places % run == 0 && (width == 1 || !transposes));

  struct Cursor {
    const UnrolledLoader& loader;
    const char* source;
    Site* table;
    int first_term, terms, done, decoded;
    u32 term, target;
    bool idle;
    Site lines[own_lines], site;
    Copies<Layout, typename Panel::Element, copies> moving;

    CK_DEVICE char* place(char* panel, int copy) const {
      return Panel::moved(panel, target, copy % own_lines * line_pass, copy / own_lines * term_pass);
    }

    CK_DEVICE void land(char* panel) const {
      if (!idle) moving.land([&](int copy) { return place(panel, copy); });
    }

    CK_DEVICE void decode() {
      const int at = decoded + threadIdx.x;
      decoded += Threads;
      const auto place = loader.term_axes.offsets(Index(first_term + min(at, terms - 1)));
      table[u32(at) % (2 * Threads)] = loader.edges.term(place, at < terms);
    }

    // Copies the next round, with zeros for padding and for whatever lies past the last term.
    // Between products it goes on past the last round, since a branch would keep the compiler from mixing the two.
    CK_DEVICE void fill(char* panel, Piece piece) {
      const bool stops = piece.count == 1;
      if (stops && done >= terms) return;
      const Site* const sites = table + u32(done) % (2 * Threads) + term;
      if (!idle) {
#pragma unroll
        for (int copy = 0; copy < copies; ++copy) {
          if (!piece.has(copy, copies)) continue;
          if (copy % own_lines == 0) site = sites[copy / own_lines * term_pass];
          Index offset;
          const bool exists = loader.edges.locate(lines[copy % own_lines], site, offset);
          moving.start(copy, place(panel, copy), source + i64(offset) * size, exists);
        }
      }
      if (!piece.is_last()) return;
      // A loop of one turn at most. A condition would be turned into predicates, which cost their issue every round.
#pragma unroll 1
      while (decoded <= done + Threads && (!stops || decoded < terms)) decode();
      done += Panel::terms;
    }
  };

  i64 base, origin, lines;
  Axes<i64, Layout::batch_rank, 1> batches;
  Axes<Index, Layout::line_rank, 1 + rank> line_axes;
  Axes<Index, Layout::term_rank, 1 + rank> term_axes;
  Edges edges;

  // Lines past the last repeat it, since their sums are never stored.
  CK_DEVICE Cursor start(int batch, int first_line, int first_term, int terms, char* table) const {
    const u32 along = threadIdx.x % run * width, across = threadIdx.x / run;
    const u32 line = terms_adjacent ? across : along, term = terms_adjacent ? along : across;
    const bool idle = (line_pass > Panel::lines && line >= Panel::lines) ||  //
                      (term_pass > Panel::terms && term >= Panel::terms);
    // As an integer, or the compiler adds the base again for every copy.
    const auto source = reinterpret_cast<const char*>(base + origin + batches.offsets(batch)[0]);
    Cursor cursor{*this, source, reinterpret_cast<Site*>(table), first_term, terms, 0,
                  0,     term,   Panel::at(line, term),          idle};
    const int last = (int(lines) - 1) & (terms_adjacent ? -1 : -width);
#pragma unroll
    for (int i = 0; i < own_lines; ++i)
      cursor.lines[i] = edges.line(line_axes.offsets(Index(min(first_line + int(line) + i * line_pass, last))));
    cursor.decode();
    return cursor;
  }

  CK_DEVICE Element element(int batch, int line, int term) const {
    const Site site = edges.term(term_axes.offsets(Index(term)), true);
    Index offset;
    if (!edges.locate(edges.line(line_axes.offsets(Index(line))), site, offset)) return {};
    return load<Element>(reinterpret_cast<const char*>(base + origin + batches.offsets(batch)[0]) + i64(offset) * size);
  }
};
