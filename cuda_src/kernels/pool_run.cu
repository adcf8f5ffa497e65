// Pooling along a contiguous axis, with a thread for each run of windows on it: channels-first data, or pixels of a few
// channels. For each tap of the other axes a thread loads the aligned vectors that hold its run. Which element meets
// which output is compiled in. A line is a whole number of vectors, so each is all data or all constant padding.
#include "operand/pooled.cuh"

constexpr int threads = 256, last = rank - 1;
constexpr int channels = Config::channels, load_width = Config::load_width, taps = Config::Taps::at(last);
constexpr int pools = Config::run * channels / width;

// Where an output's tap lies among the loaded elements. Outputs count pixel by pixel, with the channels inside.
CK_DEVICE constexpr int source(int output, int tap) {
  return Config::shift + (output / channels * Config::stride + tap * Config::dilation) * channels + output % channels;
}

struct Arguments {
  Pooled grid;
  Step<Config::pixel_moves> pixel;
  Step<Config::channel_moves> channel;
};

CK_KERNEL(threads, 2) pool_run(CK_ARGUMENTS Arguments arguments) {
  const Pooled& pooled = arguments.grid;
  const auto& window = pooled.windows[last];
  constexpr int vectors = source(pools * width - 1, taps - 1) / load_width + 1;
  for (i64 at = i64(blockIdx.x) * threads + threadIdx.x; at < pooled.items; at += i64(gridDim.x) * threads) {
    const Origin origin = pooled.origins.offsets(Index(at));
    const Index start = origin[starts + last] - Index(window.left), first = start * channels - Config::shift;
    Pool<width> found[pools];
#pragma unroll
    for (int p = 0; p < pools; ++p) found[p] = Pool<width>::empty();

    pooled.each_site<last, Config::Taps>(origin, Site::of(origin), [&](const Site& line) {
      const char* address = pooled.x + line.offset + i64(first) * i64(sizeof(In));
      Vector<In, load_width> loaded[vectors];
      bool exists[vectors];
#pragma unroll
      for (int v = 0; v < vectors; ++v) {
        using Unsigned = Word<sizeof(Index)>;
        exists[v] = line.tap.exists & (Unsigned(first + v * load_width) < Unsigned(window.length * channels));
        loaded[v] = load_or_neutral<load_width>(address + v * sizeof(loaded[v]), exists[v]);
      }
#pragma unroll
      for (int p = 0; p < pools; ++p)
#pragma unroll
        for (int tap = taps - 1; tap >= 0; --tap) {
          const auto from = [&](int i) { return source(p * width + i, tap); };
          const Index place = line.tap.place + tap * Config::dilation * Index(window.ravel_step);
          Vector<In, width> x;
#pragma unroll
          for (int i = 0; i < width; ++i) x[i] = loaded[from(i) / load_width][from(i) % load_width];
          found[p].add_earlier(
              x, [&](int i) { return Tap<Index>{place, !Pool<width>::placed || exists[from(i) / load_width]}; });
        }
    });

    const Index inside = (Index(window.outputs) - origin[own]) * channels;
#pragma unroll
    for (int p = 0; p < pools; ++p) {
      const auto lane = [&](int i) {
        return arguments.channel(arguments.pixel(origin, (p * width + i) / channels), (p * width + i) % channels);
      };
      spread_places<width>(found[p], [&](int i) {
        return (lane(i)[starts + last] - Index(window.left)) * Index(window.ravel_step) + lane(i)[in_ravel] -
               origin[in_ravel];
      });
      pooled.write(found[p], lane, inside - p * width);
    }
  }
}
