// Several one-channel filters or sliding pools of the same shape, from one load, with pointwise work before and after.
//
// Tile. A block marches down a strip of one plane, `slices` rows in each step. A thread owns one column of the strip
// and its halo. The filters are a network of passes, in which equal ones are shared. All warps take part in each phase:
//
// Through: a thread visits its column in each plane that a window reaches, and the neighbouring columns too for a
//   dense filter. It loads a visit ahead, runs the prologue, and only then pads. A visit feeds each pass that holds it.
// Along: each result is joined to the sums that it reaches down the column, which roll through the registers.
// Across: a thread filters a run of columns for each filter, from one buffer in shared memory to the other.
// Finish: neighbouring threads take neighbouring columns through the sink, and store or reduce them.
//
// One long signal is wrapped: its strip's rows are its successive pieces. Under a stride or a dilation the bank is
// direct: each tap is a visit, and the later phases only copy.
//
// Barriers. One follows each phase that fills a buffer, and also frees the other buffer.
#include "generated/config.cuh"
#include "operand/window.cuh"

using Index = Config::Index;
using Value = Config::Value;
constexpr int threads = Config::threads, slices = Config::slices, pitch = Config::pitch, size = sizeof(Value);
constexpr int loads = Config::LoadPaddings::size, sources = Config::SourcePaddings::size;
constexpr int paddings = Config::HasFill::size, bodies = Config::bodies;
// The most that any pass may reach.
constexpr int above = Config::above, below = Config::below, left = Config::left, right = Config::right;
constexpr int lead = (above + below + slices - 1) / slices * slices;  // rows, which only start sums
constexpr bool is_wrapped = Config::is_wrapped, is_direct = Config::is_direct;
enum { on_planes, on_rows, on_columns };
CK_DEVICE constexpr bool is_visited(int axis) { return Config::Visited::at(axis); }
constexpr bool has_visits = !is_same<Config::Visited, Sequence<false, false, false>>;

struct Axis {
  i64 length, outputs, tile;  // `tile` outputs go to a block
  i64 stride, dilation;
  Reach visited;
  i64 boundaries[paddings], steps[loads], result_steps[Result::arrays];
  i64 partial_step, index_step;
};

struct Filter {
  Reach visits[3], line;
  const char* w;
  i64 taps, taps_at;
  Axes<Index, 4, 2> tap_axes;  // give a tap's offsets in w and in shared memory
};

struct Arguments {
  const char* inputs[loads];
  Axis axes[3];
  // The sink's batch; the first plane, row and column; the first partial result and index; the offsets in the inputs.
  Axes<Index, Config::tile_rank, 6 + loads> tile_axes;
  Filter filters[Config::filters];
  Number<Value> fills[sources], counts[bodies];
  Prologue::Numbers numbers;
  char* partials;
  Result result;
};

using Visit = Array<int, 3>;  // a tap's displacement along each axis

// Pass `At` of its phase reads result `From` of the phase before, or else, if it is dense, that source at each visit.
// Its taps have a row for each visit. `Centre` is the byte where that of its own place starts.
template <int At, int From, int Which, bool IsDense, int Centre, class TapSteps, class Line>
struct Pass : Line {
  static constexpr int at = At, from = From;
  static constexpr bool is_dense = IsDense;

  static CK_DEVICE bool holds(const Arguments& arguments, Visit visit) {
    const auto along = [&](int axis) {
      return !is_visited(axis) || arguments.filters[Which].visits[axis].has(visit[axis]);
    };
    return along(on_planes) && along(on_rows) && along(on_columns);
  }

  template <int Shift, int Outputs, int Room, int Inputs>
  static CK_DEVICE void run(const Arguments& arguments, Value (&sums)[Room], const Value (&line)[Inputs], Visit visit) {
    const char* taps = shared_memory() + Centre;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) taps += visit[axis] * TapSteps::at(axis);
    Line::template apply<Shift, Outputs>(sums, line, arguments.filters[Which].line, taps);
  }
};

template <class Indices, class... Passes, class Function>
CK_DEVICE void for_each(Fields<Indices, Passes...>, Function function) {
  (function(Passes{}), ...);
}

// Shared memory: the taps, the two buffers, the partial results of a step's rows, and each padding's row positions.
CK_DEVICE char* buffered(int line, int slice, int column) {
  return shared_memory() + Config::buffers_at + (line * slices + slice) * pitch + column * size;
}
CK_DEVICE char* row_position(int padding, int row) {
  return shared_memory() + Config::positions_at +
         ((row / slices * paddings + padding) * slices + row % slices) * sizeof(Index);
}

CK_DEVICE void fetch_taps(const Arguments& arguments) {
#pragma unroll 1
  for (int which = threadIdx.x / least_warp; which < Config::filters; which += threads / least_warp) {
    const Filter& filter = arguments.filters[which];
#pragma unroll 1
    for (int tap = threadIdx.x % least_warp; tap < int(filter.taps); tap += least_warp) {
      const auto offsets = filter.tap_axes.offsets(tap);
      store(shared_memory() + int(filter.taps_at + offsets[1]), convert<Value>(load<Config::W>(filter.w + offsets[0])));
    }
  }
}

CK_DEVICE bool folded(const Arguments& arguments, int axis, int padding, Index& position) {
  const Index length = arguments.axes[axis].length;
  if (Word<sizeof(Index)>(position) < Word<sizeof(Index)>(length)) return true;
  return fold(Boundary(arguments.axes[axis].boundaries[padding]), position, length);
}

CK_DEVICE Index position_of(const Arguments& arguments, int axis, Index output, int displacement) {
  const Axis& along = arguments.axes[axis];
  return is_direct ? output * Index(along.stride) + displacement * Index(along.dilation) : output + displacement;
}

// What a thread has loaded for one visit.
template <class Elements>
struct Fetched;

template <int... Load, class... Element>
struct Fetched<Fields<Sequence<Load...>, Element...>> {
  using Positions = Vector<Index, slices>;

  Array<Index, loads> offsets;
  Index plane, top, column;  // the block's plane and first row, and the thread's column
  Tuple<Array<Words<Element>, slices>...> lines;
  Visit visit;
  Index planes[paddings], columns[paddings];  // of the visit, within the input
  bool has_plane[paddings], has_column[paddings];

  CK_DEVICE void locate(const Arguments& arguments, bool is_new_plane, bool is_new_column) {
#pragma unroll
    for (int padding = 0; padding < paddings; ++padding) {
      const auto find = [&](int axis, Index output, Index& position) {
        return folded(arguments, axis, padding, position = position_of(arguments, axis, output, visit[axis]));
      };
      if (is_new_plane) has_plane[padding] = find(on_planes, plane, planes[padding]);
      if (is_new_column) has_column[padding] = find(on_columns, column, columns[padding]);
    }
  }

  // Of the input that the step for the rows from `first` on takes in this slice. A wrapped signal lies along the rows.
  CK_DEVICE Index row(const Arguments& arguments, int first, int slice) const {
    const Index count = top + first + slice;
    const Index output = is_wrapped ? count * Index(arguments.axes[on_columns].tile) + column : count + below;
    return position_of(arguments, on_rows, output, visit[on_rows]);
  }

  CK_DEVICE void fetch(const Arguments& arguments, int first) {
    locate(arguments, is_visited(on_planes), is_visited(on_columns));
    Positions rows[paddings];
#pragma unroll
    for (int padding = 0; padding < paddings; ++padding) {
      if constexpr (is_wrapped || is_direct) {
#pragma unroll
        for (int slice = 0; slice < slices; ++slice)
          folded(arguments, on_rows, padding, rows[padding][slice] = row(arguments, first, slice));
      } else {
        rows[padding] = load<Positions>(row_position(padding, 0) + (first + lead) * paddings * int(sizeof(Index)));
      }
    }
    lines = {{line<Load, Element>(arguments, rows)}...};
  }

  CK_DEVICE void prepare(const Arguments& arguments, int first, Value (&values)[sources][slices]) const {
    const Axis& rows = arguments.axes[on_rows];
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
      const auto made = bit_cast<Array<Value, sources>>(
          Prologue::apply({}, arguments.numbers, bit_cast<Element>(field<Load>(lines)[slice])...));
      const bool is_past = Word<sizeof(Index)>(row(arguments, first, slice)) >= Word<sizeof(Index)>(rows.length);
#pragma unroll
      for (int source = 0; source < sources; ++source) {
        const int padding = Config::SourcePaddings::at(source);
        const bool holds_fill = !has_plane[padding] | !has_column[padding] |
                                (is_past & (Boundary(rows.boundaries[padding]) == Boundary::constant));
        values[source][slice] =
            Config::HasFill::at(padding) && holds_fill ? arguments.fills[source].value() : made[source];
      }
    }
  }

 private:
  template <int Which, class T>
  CK_DEVICE Array<Words<T>, slices> line(const Arguments& arguments, const Positions* rows) const {
    constexpr int padding = Config::LoadPaddings::at(Which);
    const auto step = [&](int axis) { return Index(arguments.axes[axis].steps[Which]); };
    const Index start = offsets[Which] + planes[padding] * step(on_planes) + columns[padding] * step(on_columns);
    Array<Words<T>, slices> found;
#pragma unroll
    for (int slice = 0; slice < slices; ++slice)
      found[slice] = load<Words<T>>(arguments.inputs[Which] + (start + rows[padding][slice] * step(on_rows)));
    return found;
  }
};

using Inputs = Fetched<Config::Elements>;
// sums[pass][i] belongs to the row that lies i after the step's first.
using Rolling = Value[Config::alongs][slices + below + above];

// Goes on to the next visit in C order, and says whether that is the first again.
CK_DEVICE bool advance(const Arguments& arguments, Visit& visit) {
  const auto carries = [&](int axis) {
    const Reach& reach = arguments.axes[axis].visited;
    const bool is_last = !is_visited(axis) || visit[axis] == int(reach.right);
    if (is_visited(axis)) visit[axis] = is_last ? -int(reach.left) : visit[axis] + 1;
    return is_last;
  };
  return carries(on_columns) && carries(on_rows) && carries(on_planes);
}

// The first two phases of the step that completes the rows from `first` on.
CK_DEVICE void through_and_along(const Arguments& arguments, Inputs& inputs, int first, Rolling& sums) {
  Value lines[Config::throughs][slices];
  for_each(Config::Through{}, [&](auto pass) CK_INLINED {
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) lines[pass.at][slice] = pass.empty();
  });
  const auto roll = [&](auto pass, const auto& line, Visit visit) CK_INLINED {
    using Along = decltype(pass);
    Along::template run<-below, slices + below + Along::most_left>(arguments, sums[pass.at], line, visit);
  };
  bool is_last;
#pragma unroll 1
  do {
    const Visit visit = inputs.visit;
    Value values[sources][slices];
    inputs.prepare(arguments, first, values);
    is_last = advance(arguments, inputs.visit);
    if constexpr (has_visits) inputs.fetch(arguments, first + is_last * slices);
    for_each(Config::Through{}, [&](auto pass) CK_INLINED {
      using Through = decltype(pass);
      if (pass.holds(arguments, visit))
        Through::template run<0, slices>(arguments, lines[pass.at], values[pass.from], visit);
    });
    for_each(Config::Along{}, [&](auto pass) CK_INLINED {
      if constexpr (decltype(pass)::is_dense)
        if (pass.holds(arguments, visit)) roll(pass, values[pass.from], visit);
    });
  } while (!is_last);

  for_each(Config::Along{}, [&](auto pass) CK_INLINED {
    if constexpr (!decltype(pass)::is_dense) roll(pass, lines[pass.from], {});
    constexpr int kept = below + decltype(pass)::most_left;
#pragma unroll
    for (int i = 0; i < slices + kept; ++i) {
      if (i < slices) store(buffered(pass.at, i, threadIdx.x), sums[pass.at][i]);
      sums[pass.at][i] = i < kept ? sums[pass.at][i + slices] : pass.empty();
    }
  });
  // With one visit the loads come last, and reuse its registers.
  if constexpr (!has_visits) inputs.fetch(arguments, first + slices);
}

// Neighbouring lanes take different rows, which the odd pitch puts in different banks.
CK_DEVICE void across(const Arguments& arguments, int columns) {
  constexpr int width = 16 / size, count = (left + slices + right + width - 1) / width;
  const int slice = threadIdx.x % slices, column = threadIdx.x - slice;
  if (column >= columns) return;
  for_each(Config::Across{}, [&](auto pass) CK_INLINED {
    using Across = decltype(pass);
    Value line[count * width], sums[slices];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const auto piece = load<Vector<Value, width>>(buffered(pass.from, slice, column + i * width));
#pragma unroll
      for (int j = 0; j < width; ++j) line[i * width + j] = piece[j];
    }
#pragma unroll
    for (int i = 0; i < slices; ++i) sums[i] = pass.empty();
    Across::template run<left, slices>(arguments, sums, line, {});
    if constexpr (Across::op == Op::mean) {
#pragma unroll
      for (int i = 0; i < slices; ++i) sums[i] = divided(sums[i], arguments.counts[pass.at].value());
    }
    store(buffered(Config::alongs + pass.at, slice, column), bit_cast<Vector<Value, slices>>(sums));
  });
}

// Gives `take` the sink's values in the thread's column, which has `rows` outputs from `corner` on.
template <class Take>
CK_DEVICE void finish(const Arguments& arguments, const Result::Row& corner, int first, int rows, Take take) {
  constexpr int group = Result::arrays - Result::results <= 2 ? slices : 2;  // whose ds are read together
#pragma unroll
  for (int done = 0; done < slices; done += group) {
    Result::Row places[group];
    Result::Inputs ds[group];
#pragma unroll
    for (int i = 0; i < group; ++i) {
#pragma unroll
      for (int array = 0; array < Result::arrays; ++array) {
        const int row = array < Result::results ? first + done + i : min(first + done + i, rows - 1);
        places[i][array] = corner[array] + row * Index(arguments.axes[on_rows].result_steps[array]);
      }
      ds[i] = arguments.result.read(places[i], 0);
    }
#pragma unroll
    for (int i = 0; i < group; ++i) {
      Array<Value, bodies> sums;
#pragma unroll
      for (int body = 0; body < bodies; ++body)
        sums[body] = load<Value>(buffered(Config::alongs + body, done + i, threadIdx.x));
      take(done + i, arguments.result.finish({{bit_cast<Epilogue::Accumulator>(sums)}}, ds[i]), places[i]);
    }
  }
}

// A block's partial results: one for each thread if the rows are reduced, or else `sharers` for each row if the columns
// are, or else one for each output.
template <class Reduction>
struct Reducer {
  using Partial = typename Reduction::Partial;
  static constexpr int sharers = Config::sharers;
  static constexpr bool joins_columns = Config::reduces_columns && !Config::reduces_rows;

  const Arguments& arguments;
  Index place, index;
  Partial total = none();

  static CK_DEVICE Partial none() { return Reduction::start(Reduction::padding(), nothing); }

  static CK_DEVICE char* shared(int slice, int column) {
    return shared_memory() + Config::partials_at + (slice * (threads + sharers) + column) * sizeof(Partial);
  }

  CK_DEVICE void put(int row, int column, Partial partial) const {
    const auto step = [&](int axis) { return Index(arguments.axes[axis].partial_step); };
    store(arguments.partials + i64(place + row * step(on_rows) + column * step(on_columns)) * sizeof(Partial), partial);
  }

  CK_DEVICE void step(const Result::Row& corner, int first, int own_rows, int rows, int columns) {
    const auto step = [&](int axis) { return Index(arguments.axes[axis].index_step); };
    if (first < own_rows)
      finish(arguments, corner, first, own_rows, [&](int slice, const auto& values, const Result::Row&) CK_INLINED {
        const int row = first + slice;
        const Partial next =
            Reduction::start(values[0], index + row * step(on_rows) + Index(threadIdx.x) * step(on_columns));
        if constexpr (Config::reduces_rows)
          total = row < own_rows ? Reduction::join(total, next) : total;
        else if constexpr (joins_columns)
          store(shared(slice, threadIdx.x), next);
        else if (row < own_rows)
          put(row, threadIdx.x, next);
      });
    if constexpr (joins_columns) {
      __syncthreads();
      const int slice = threadIdx.x / sharers, sharer = threadIdx.x % sharers;
      if (slice >= slices || first + slice >= rows) return;
      Partial joined = none();
#pragma unroll 8
      for (int column = sharer; column < columns; column += sharers)
        joined = Reduction::join(joined, load<Partial>(shared(slice, column)));
      put(first + slice, sharer, joined);
    }
  }

  CK_DEVICE void end(bool has_column) const {
    if (Config::reduces_rows && has_column) put(0, threadIdx.x, total);
  }
};

template <>
struct Reducer<void> {
  const Arguments& arguments;
  Index place, index;

  CK_DEVICE void step(const Result::Row& corner, int first, int own_rows, int, int) const {
    if (first < own_rows)
      finish(arguments, corner, first, own_rows, [&](int slice, const auto& values, const Result::Row& at) CK_INLINED {
        Result::write_if(first + slice < own_rows, values, at);
      });
  }

  CK_DEVICE void end(bool) const {}
};

CK_KERNEL(threads, Config::blocks_per_sm) filter_bank(CK_ARGUMENTS Arguments arguments) {
  wait_for_earlier_kernels();
  const auto tile = arguments.tile_axes.offsets(Index(blockIdx.x));
  const Axis &vertical = arguments.axes[on_rows], &horizontal = arguments.axes[on_columns];
  const int thread = threadIdx.x;
  const Index top = tile[2], column = tile[3] + thread;
  const int rows = min(Index(vertical.tile), Index(vertical.outputs) - top);
  const int columns = min(Index(horizontal.tile), Index(horizontal.outputs) - tile[3]);
  int own_rows = thread < columns ? rows : 0;
  if (is_wrapped && own_rows && (top + rows - 1) * Index(horizontal.tile) + column >= Index(horizontal.outputs))
    --own_rows;

  fetch_taps(arguments);
  if constexpr (!is_wrapped && !is_direct) {
#pragma unroll 1
    for (int row = thread; row < lead + rows + 2 * slices; row += threads)
#pragma unroll
      for (int padding = 0; padding < paddings; ++padding) {
        Index position = top + min(max(row - lead + below, -above), rows - 1 + below);  // spare rows repeat a near one
        folded(arguments, on_rows, padding, position);
        store(row_position(padding, row), position);
      }
  }
  __syncthreads();

  Inputs inputs{{}, tile[1], top, column - left};
#pragma unroll
  for (int i = 0; i < loads; ++i) inputs.offsets[i] = tile[6 + i];
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    inputs.visit[axis] = is_visited(axis) ? -int(arguments.axes[axis].visited.left) : 0;
  inputs.locate(arguments, true, true);
  inputs.fetch(arguments, -lead);
  Result::Row corner = arguments.result.row(tile[0], 0);
#pragma unroll
  for (int i = 0; i < Result::arrays; ++i)
    corner[i] += i64(top) * vertical.result_steps[i] + i64(column) * horizontal.result_steps[i];
  Rolling sums;
  for_each(Config::Along{}, [&](auto pass) CK_INLINED {
#pragma unroll
    for (int i = 0; i < slices + below + above; ++i) sums[pass.at][i] = pass.empty();
  });
  Reducer<Reduction> reducer{arguments, tile[4], tile[5]};
#pragma unroll 1
  for (int first = -lead; first < rows; first += slices) {
    if (thread < left + columns + right) through_and_along(arguments, inputs, first, sums);
    if (first < 0) continue;
    __syncthreads();
    across(arguments, columns);
    __syncthreads();
    reducer.step(corner, first, own_rows, rows, columns);
  }
  reducer.end(thread < columns);
}
