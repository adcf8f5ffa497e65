// Brings a matrix with any strides into panels, a round at a time, by asynchronous copies of `width` elements.
#pragma once
#include "operand/copy.cuh"
#include "tile/axes.cuh"

// `terms_adjacent` names the axis with the shorter stride, along which neighbouring threads copy. A thread keeps one
// place on that axis and makes several passes across it. A panel that lies the other way is filled by single elements.
template <class Panel, int Threads, class Layout>
struct StridedLoader {
  using Element = typename Layout::Element;
  static constexpr bool terms_adjacent = Layout::terms_adjacent;
  static constexpr int width = Layout::width, table_bytes = 0;
  static constexpr int places = (terms_adjacent ? Panel::terms : Panel::lines) / width;
  static constexpr int breadth = terms_adjacent ? Panel::lines : Panel::terms, pass = Threads / places;
  static constexpr bool transposes = terms_adjacent != Panel::terms_adjacent;
  static constexpr int copies = (breadth + pass - 1) / pass;
  // Of the places, neighbouring threads take so many. Transposing, eight fill a sector and still fall in different
  // banks.
  static constexpr int run = transposes ? 8 : places < banks ? places : banks;
  static_assert(places % run == 0 && Threads / banks % (places / run) == 0 && (width == 1 || !transposes));

  struct Cursor {
    const char* source;
    i64 pass_step, round_step;
    u32 target;
    int lines_left, terms_left;  // from this thread's first element on
    bool idle;
    const char* from;  // the next copy's source
    Copies<Layout, typename Panel::Element, copies> moving;

    CK_DEVICE char* place(char* panel, int copy) const {
      return Panel::moved(panel, target, terms_adjacent ? copy * pass : 0, terms_adjacent ? 0 : copy * pass);
    }

    CK_DEVICE void land(char* panel) const {
      if (!idle) moving.land([&](int copy) { return place(panel, copy); });
    }

    // Copies the next round, with zeros for whatever lies past the last line or term.
    CK_DEVICE void fill(char* panel, Piece piece) {
      const int left = terms_adjacent && terms_left > 0 ? lines_left : terms_left;
      if (piece.index == 0) from = source;
#pragma unroll
      for (int copy = 0; copy < copies; ++copy) {
        if (!piece.has(copy, copies)) continue;
        if (!idle) moving.start(copy, place(panel, copy), from, copy * pass < left);
        from += pass_step;
      }
      if (!piece.is_last()) return;
      source += round_step;
      terms_left -= Panel::terms;
    }
  };

  const char* base;
  i64 lines, line_step, term_step;
  Axes<i64, Layout::batch_rank, 1> batches;

  CK_DEVICE Cursor start(int batch, int first_line, int first_term, int terms, char*) const {
    const u32 member = threadIdx.x % banks, group = threadIdx.x / banks;
    const int along = (group % (places / run) * run + member % run) * width;
    const int across = group / (places / run) * (banks / run) + member / run;
    const int line = terms_adjacent ? across : along, term = terms_adjacent ? along : across;
    const int lines_left = int(lines) - first_line - line;
    return {base + batches.offsets(batch)[0] + (first_line + line) * line_step + (first_term + term) * term_step,
            pass * (terms_adjacent ? line_step : term_step),
            Panel::terms * term_step,
            Panel::at(line, term),
            lines_left,
            lines_left > 0 ? terms - term : 0,
            pass > breadth && across >= breadth};
  }

  CK_DEVICE Element element(int batch, int line, int term) const {
    return load<Element>(base + batches.offsets(batch)[0] + line * line_step + term * term_step);
  }
};
