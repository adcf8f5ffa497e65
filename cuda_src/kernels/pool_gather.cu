// The gradient of a pooling, as a gather. A thread owns a small patch of dx, `width` channels deep. It visits each
// output whose window may reach the patch, in a fixed order, and reads its dy and its index once for the whole patch.
// In the Grid, x is dx and out is dy. A small window's geometry is compiled in, and the patch is then whole strides
// long, so that which output meets which element is known and every load can be in flight at once.
#include "operand/pool_grid.cuh"

constexpr int threads = 256, width = Config::width, last = rank - 1;
using Patch = Config::Patch;
using Sum = Config::Partial;
constexpr int elements = Config::elements, longest = Config::longest_side;

// The position along an axis of the patch's element At, which counts in C order.
template <int Axis, int At>
constexpr int along = At / (Axis < last ? Patch::at(last) : 1) / (Axis + 1 < last ? Patch::at(1) : 1) % Patch::at(Axis);

struct Arguments {
  Grid grid;
  Step<Config::lane_moves> lane;
  Step<Config::output_moves> output[rank];
};

struct Gatherer {
  const Arguments& arguments;
  const Origin corner;  // its starts are the patch's position in x
  Array<Sum, width> sums[elements];
  int reads[rank][longest];  // how many taps of the present output meet each position of the patch

  // From the image's start to an element, in dx's bytes or in x.ravel().
  template <bool Ravelled, int At, int... Axis>
  CK_DEVICE Index distance(Sequence<Axis...>) const {
    const auto& windows = arguments.grid.windows;
    return (
        ((corner[starts + Axis] + along<Axis, At>)*Index(Ravelled ? windows[Axis].ravel_step : windows[Axis].step)) +
        ...);
  }

  template <int At, int... Axis>
  CK_DEVICE void add_to(const Array<Sum, width>& shares, const Array<Index, width>& winners, Sequence<Axis...> axes) {
    const int times = (reads[Axis][along<Axis, At>] * ...);
    if (!times) return;
    const Index place = distance<true, At>(axes);
#pragma unroll
    for (int i = 0; i < width; ++i)
      if constexpr (Config::copies && !Config::noted)
        multiply_add(sums[At][i], shares[i], Config::Factor(times));
      else if (!Config::noted || winners[i] == place)
        accumulate(sums[At][i], shares[i]);
  }

  template <bool Whole, class T>
  CK_DEVICE Vector<T, width> read(const char* array, const Origin& origin, int coordinate) const {
    Vector<T, width> found;
    if constexpr (Whole) found = load<Vector<T, width>>(array + origin[coordinate]);
#pragma unroll
    for (int i = 0; i < width * !Whole; ++i) found[i] = load<T>(array + arguments.lane(origin, i)[coordinate]);
    return found;
  }

  template <int... At>
  CK_DEVICE void add(const Origin& origin, bool exists, Sequence<At...>) {
    const Grid& grid = arguments.grid;
    const auto dy = read<Config::out_holds_vectors, Config::Element>(grid.out, origin, in_out);
    Vector<i64, width> indices{};
    if constexpr (Config::noted) indices = read<Config::indices_hold_vectors, i64>(grid.indices, origin, in_indices);
    Array<Sum, width> shares;
    Array<Index, width> winners;
#pragma unroll
    for (int i = 0; i < width; ++i) {
      shares[i] = convert<Sum>(dy[i]);
      if constexpr (Config::op == Op::mean) shares[i] = divided(shares[i], grid.counted(origin));
      if (!Config::noted && !exists) shares[i] = Sum{};
      const bool fits = exists & (indices[i] == Index(indices[i]));
      winners[i] = fits ? Index(indices[i]) - arguments.lane(corner, i)[in_ravel] : -1;
    }
    (add_to<At>(shares, winners, CountTo<rank>()), ...);
  }

  template <int Axis>
  CK_DEVICE void visit(const Origin& origin, bool exists) {
    if constexpr (Axis == rank)
      add(origin, exists, CountTo<elements>());
    else if constexpr (Config::compiled)
      visit_known<Axis>(origin, exists);
    else
      visit_any<Axis>(origin);
  }

  template <int Axis>
  CK_DEVICE void visit_known(const Origin& origin, bool exists) {
    constexpr int stride = Config::Strides::at(Axis), dilation = Config::Dilations::at(Axis);
    constexpr int span = Config::Spans::at(Axis), left = Config::Lefts::at(Axis), side = Patch::at(Axis);
    constexpr int most = (side - 1 + left) / stride, least = most - (most * stride - left + span - 1) / stride;
    const Index first = Word<sizeof(Index)>(corner[starts + Axis]) / stride,
                outputs = arguments.grid.windows[Axis].outputs;
#pragma unroll
    for (int next = least; next <= most; ++next) {
#pragma unroll
      for (int i = 0; i < side; ++i) {
        const int tap = i + left - next * stride;
        reads[Axis][i] = tap >= 0 && tap < span && tap % dilation == 0;
      }
      const bool inside = Word<sizeof(Index)>(first + next) < Word<sizeof(Index)>(outputs);
      visit<Axis + 1>(arguments.output[Axis](origin, inside ? first + next : 0), exists & inside);
    }
  }

  template <int Axis>
  CK_DEVICE void visit_any(const Origin& origin) {
    constexpr bool copies = Config::Boundaries::at(Axis) > int(Boundary::constant);
    constexpr int side = Patch::at(Axis);
    const auto& window = arguments.grid.windows[Axis];
    const Index position = corner[starts + Axis], length = window.length, left = window.left, outputs = window.outputs;
    const Index stride = window.stride.value, dilation = window.dilation.value,
                span = (Index(window.taps) - 1) * dilation + 1;
    const auto starting_before = [&](Index end) {
      return min(window.stride.quotient(max(end + left, Index(0)) + stride - 1), outputs);
    };
    const Index begin = starting_before(position - span + 1), end = starting_before(position + side);
    // The windows on either pad may hold copies of a patch that is near an end.
    const Index pad = max(left, Index(window.right));
    const bool copied = copies && (position <= pad || position + side >= length - pad);
    const Index left_end = copied ? starting_before(0) : 0,
                right_begin = copied ? starting_before(length - span + 1) : outputs;
    const auto wanted = [&](Index output) {
      if (copies && (output < left_end || output >= right_begin)) return output;
      return output >= end ? right_begin : min(max(output, begin), right_begin);
    };
    for (Index output = wanted(0); output < outputs; output = wanted(output + 1)) {
      const Index start = output * stride - left;
      const bool on_copies = copied && (start < 0 || start + span > length);
      int any = 0;
#pragma unroll
      for (int i = 0; i < side; ++i) {
        const Index tap = position + i - start;
        const bool between =
            Config::Dilations::at(Axis) && window.dilation.quotient(max(tap, Index(0))) * dilation != tap;
        any |= reads[Axis][i] = tap >= 0 && tap < span && !between && !on_copies;
      }
      for (Index tap = 0; on_copies && tap < span; tap += dilation) {
        Index source = start + tap;
        const bool exists = arguments.grid.find(Axis, source);
#pragma unroll
        for (int i = 0; i < side; ++i) any |= reads[Axis][i] += exists && source == position + i;
      }
      if (any) visit<Axis + 1>(arguments.output[Axis](origin, output), true);
    }
  }

  // A vector runs along the channels, or else along the patch's last axis.
  template <int At, int... Axis>
  CK_DEVICE void write_one(Sequence<Axis...> axes) const {
    Array<Sum, Config::store_run * width> values;
#pragma unroll
    for (int i = 0; i < Config::store_run * width; ++i) values[i] = sums[At + i / width][i % width];
    if (((corner[starts + Axis] + along<Axis, At> < Index(arguments.grid.windows[Axis].length)) & ...))
      store(arguments.grid.x + (corner[in_x] + distance<false, At>(axes)), convert_each<Config::Out>(values));
  }

  template <int... Run>
  CK_DEVICE void write(Sequence<Run...>) const {
    (write_one<Run * Config::store_run>(CountTo<rank>()), ...);
  }
};

CK_KERNEL(threads, 1) pool_gather(CK_ARGUMENTS Arguments arguments) {
  for (i64 at = i64(blockIdx.x) * threads + threadIdx.x; at < arguments.grid.items; at += i64(gridDim.x) * threads) {
    Gatherer gatherer{arguments, arguments.grid.origins.offsets(Index(at))};
    gatherer.visit<0>(gatherer.corner, true);
    gatherer.write(CountTo<elements / Config::store_run>());
  }
}
