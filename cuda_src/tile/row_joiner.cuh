// A reducer for kernels/product_reduced.cu: each thread joins its own columns of its rows, and a row's sharers meet
// once, at the end, in a fixed order. An index costs more to follow than its value. So a thread only finds its best
// chunk, keeps that one's values in shared memory, and searches them at the end.
//
// A reducer can `take` a chunk's values, of which the first `left` columns exist, and at last `finish`, which calls
// found(i, result) in one of the threads that share row i. Its Destination can `put` such a result.
#pragma once
#include "tile/reduction.cuh"

template <class Config, class Engine, class Reduction>
struct RowJoiner {
  using Index = typename Config::Index;
  using Partial = typename Reduction::Partial;
  using Element = typename Reduction::Element;
  using Values = Vector<Element, 4>;
  static constexpr int rows = Engine::rows, groups = Engine::groups, sharers = Engine::sharers;
  static constexpr int best_bytes = Config::is_indexed ? rows * groups * sizeof(Values) : 0;
  static constexpr int thread_bytes = best_bytes + (sharers > 1 ? rows * sizeof(Partial) : 0);
  static constexpr bool leaps = false;
  static constexpr int run_chunks = 256;  // a long sum has two levels, so that its errors do not pile up

  using Destination = ReducedResults<Reduction, typename Config::Out, Config::is_indexed>;

  char* shared;
  Partial runs[rows], totals[rows];
  int chunks = 0;

  static CK_DEVICE Partial empty() { return Reduction::start(Reduction::padding(), nothing); }

  CK_DEVICE RowJoiner(char* shared) : shared(shared) {
#pragma unroll
    for (int i = 0; i < rows; ++i) runs[i] = totals[i] = empty();
  }

  CK_DEVICE void take(Values (&values)[rows][groups], Index first_column, int left) {
    const int own = threadIdx.x % sharers * 4;
    if (left < Engine::chunk_columns) {
      keep_accesses_apart();  // or every chunk would make these selections
#pragma unroll
      for (int j = 0; j < 4 * groups; ++j)
#pragma unroll
        for (int i = 0; i < rows; ++i) {
          Element& value = values[i][j / 4][j % 4];
          const bool exists = own + column_of(j) < left;
          if constexpr (Config::is_indexed)
            value = exists ? value : Reduction::padding();  // if it wins here, it loses at the end to a lower position
          else if (exists)
            runs[i] = Reduction::join(runs[i], Reduction::start(value, 0));
        }
      if (!Config::is_indexed) return;
    }
#pragma unroll
    for (int i = 0; i < rows; ++i)
      if constexpr (Config::is_indexed) {
        const Partial found = Reduction::start(extreme_of(values[i]), first_column + own);
        if (Reduction::displaces(runs[i], found)) continue;
        runs[i] = found;
#pragma unroll
        for (int group = 0; group < groups; ++group) store(best_run(i, group), values[i][group]);
      } else {
        runs[i] = Reduction::join(runs[i], joined(values[i]));
      }
    if (Config::rounds && ++chunks % run_chunks == 0) {
#pragma unroll
      for (int i = 0; i < rows; ++i) totals[i] = Reduction::join(totals[i], runs[i]), runs[i] = empty();
    }
  }

  template <class Found>
  CK_DEVICE void finish(Found found) {
#pragma unroll
    for (int i = 0; i < rows; ++i) {
      Partial all = Config::rounds ? Reduction::join(totals[i], runs[i]) : runs[i];
      if constexpr (Config::is_indexed) {
        Values best[groups];
#pragma unroll
        for (int group = 0; group < groups; ++group) best[group] = load<Values>(best_run(i, group));
        all = joined(best), all.integer += runs[i].integer;
      }
      if constexpr (sharers > 1) {
        char* const own = shared + best_bytes * Config::threads + (i * Config::threads + threadIdx.x) * sizeof(Partial);
        store(own, all);
        sync_warp();
        if (threadIdx.x % sharers) continue;
#pragma unroll
        for (int other = 1; other < sharers; ++other)
          all = join_in_any_order<Reduction, Config::is_indexed>(all, load<Partial>(own + other * sizeof(Partial)));
      }
      found(i, all);
    }
  }

 private:
  CK_DEVICE char* best_run(int i, int group) const {
    return shared + ((i * groups + group) * Config::threads + threadIdx.x) * sizeof(Values);
  }

  // Of a row's values in a chunk. Its index counts from the thread's first column.
  static CK_DEVICE Partial joined(const Values (&values)[groups]) {
    const auto start = [&](int j) { return Reduction::start(values[j / 4][j % 4], column_of(j)); };
    Partial all;
#pragma unroll
    for (int j = 0; j < 4 * groups; j += 4) {
      const Partial four =
          Reduction::join(Reduction::join(start(j), start(j + 1)), Reduction::join(start(j + 2), start(j + 3)));
      all = j ? Reduction::join(all, four) : four;
    }
    return all;
  }

  // It compares as the extreme does, but may be the other zero or another NaN.
  static CK_DEVICE Element extreme_of(const Values (&values)[groups]) {
    using Wide = decltype(+widen(Element{}));
    const auto better = [](Wide a, Wide b) -> Wide {
      if constexpr (is_integer<Wide>)
        return Config::is_min ? min(a, b) : max(a, b);
      else
        return Config::is_min ? fmin(a, b) : fmax(a, b);
    };
    Wide best;
    bool has_nan = false;
#pragma unroll
    for (int j = 0; j < 4 * groups; j += 2) {
      const Wide a = widen(values[j / 4][j % 4]), b = widen(values[j / 4][j % 4 + 1]);
      best = j ? better(best, better(a, b)) : better(a, b);
      has_nan |= a != a || b != b;
    }
    return convert<Element>(has_nan ? convert<Wide>(__uint_as_float(0x7fc00000)) : best);
  }

  // Of a thread's value j, from its first.
  static CK_DEVICE constexpr int column_of(int j) { return j / 4 * 4 * sharers + j % 4; }
};
