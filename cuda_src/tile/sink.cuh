// The sink, in which every product and pooling kernel ends. It takes the accumulators of Width neighbouring elements,
// runs the epilogue on them and on the ds, and stores the results. An element may have several accumulators and several
// results, which then come as a Tuple. It is named by its flat batch (below any split), flat row and column.
#pragma once
#include "tile/axes.cuh"
#include "tile/vocabulary.cuh"

// How an array runs along the columns. `vectors` promises whole, aligned vectors of the sink's width.
enum class Columns { broadcast, vectors, strided };

template <class T, Columns How, bool ByRow>
struct Strided {
  using Element = T;
  static constexpr Columns columns = How;
  static constexpr bool by_row = ByRow;  // if not, the compiler can see that rows share their reads
};

// Results and Ds are Tuples of Strided.
template <class Epilogue, class Index, int Width, int BatchRank, int RowRank, class Results, class Ds>
struct Sink;

template <class Epilogue, class Index, int Width, int BatchRank, int RowRank, int... R, class... Results, int... D,
          class... Ds>
struct Sink<Epilogue, Index, Width, BatchRank, RowRank, Fields<Sequence<R...>, Results...>,
            Fields<Sequence<D...>, Ds...>> {
  static constexpr int results = sizeof...(Results), arrays = results + sizeof...(Ds);  // the results first
  static constexpr int width = Width;
  using Element = OneOrTuple<typename Results::Element...>;
  using Sums = Array<typename Epilogue::Accumulator, Width>;
  using Values = OneOrTuple<Vector<typename Results::Element, Width>...>;
  using Row = Array<char*, arrays>;
  // What a d holds under one vector. It stays in whole words, since taking them apart would wait for the load.
  template <class Of>
  using Input = Words<Vector<typename Of::Element, Width>>;
  using Inputs = Tuple<Input<Ds>...>;

  i64 rows, columns;
  char* bases[arrays];
  i64 column_steps[arrays];
  Axes<Index, BatchRank, arrays> batch_axes;
  Axes<Index, RowRank, arrays> row_axes;
  typename Epilogue::Numbers numbers;

  CK_DEVICE Row row(Index batch, Index row) const {
    const auto of_batch = batch_axes.offsets(batch), of_row = row_axes.offsets(row);
    using ByRow = Sequence<Results::by_row..., Ds::by_row...>;
    Row found;
#pragma unroll
    for (int i = 0; i < arrays; ++i) found[i] = bases[i] + (of_batch[i] + (ByRow::at(i) ? of_row[i] : 0));
    return found;
  }

  // The ds under Width elements from `column` on. Columns past the last get arbitrary values.
  CK_DEVICE Inputs read(const Row& row, Index column) const {
    return {{read_one<Ds>(row[results + D], Index(column_steps[results + D]), column)}...};
  }

  CK_DEVICE Values finish(const Sums& sums, const Inputs& inputs) const {
    return apply(sums, bit_cast<Vector<typename Ds::Element, Width>>(field<D>(inputs))...);
  }

  CK_DEVICE Values finish(const Sums& sums, const Row& row, Index column) const {
    if constexpr (sizeof...(Ds) > most_inlined_ds)
      return finish_in_one_copy(sums, row, column);
    else
      return finish(sums, read(row, column));
  }

  // Columns past the last are dropped.
  CK_DEVICE void write(const Values& values, const Row& row, Index column) const {
    (write_one<Results, R>(item<R>(values), row, column), ...);
  }

  // The place of a row's element, or of one so many columns further on.
  CK_DEVICE Row moved(Row row, Index column) const {
    ((row[R] += i64(column) * step_of<Results>(R)), ...);
    ((row[results + D] += i64(column) * step_of<Ds>(results + D)), ...);
    return row;
  }

  // With no branch, for `vectors` or a width of 1, and a `place` that is an element's and not a row's.
  static CK_DEVICE void write_if(bool wanted, const Values& values, const Row& place) {
    (store_if(wanted, place[R], item<R>(values)), ...);
  }

  // All three steps, for a kernel that has no other reads to put between them.
  CK_DEVICE void put(const Sums& sums, const Row& row, Index column) const {
    write(finish(sums, row, column), row, column);
  }

  // Calls `visit` for every 64 bytes that `count` columns of a row will read of those ds that are whole matrices.
  template <class Visit>
  CK_DEVICE void each_sector_pair(Index batch, Index at_row, Index column, int count, Visit visit) const {
    if (arrays == results || at_row >= Index(rows)) return;
    const Row starts = row(batch, at_row);
    const Index end = min(column + count, Index(columns));
    constexpr int sizes[] = {
        0 * R..., (Ds::columns == Columns::broadcast || !Ds::by_row ? 0 : int(sizeof(typename Ds::Element)))...};
#pragma unroll
    for (int i = results; i < arrays; ++i)
      if (sizes[i] && column_steps[i] == sizes[i]) {
#pragma unroll 1
        for (Index at = column * sizes[i]; at < end * sizes[i]; at += 64) visit(starts[i] + at);
      }
  }

 private:
  static constexpr int most_inlined_ds = 8;  // the reads of more, repeated for each vector, take seconds to compile

  template <class Of>
  CK_DEVICE Index step_of(int array) const {
    return Of::columns == Columns::vectors ? sizeof(typename Of::Element) : Index(column_steps[array]);
  }

  CK_OUTLINED Values finish_in_one_copy(Sums sums, const Row& row, Index column) const {
    return finish(sums, read(row, column));
  }

  template <class Of>
  CK_DEVICE Input<Of> read_one(const char* row, Index step, Index column) const {
    using T = typename Of::Element;
    if constexpr (Of::columns == Columns::vectors) {
      return load<Input<Of>>(row + min(column, Index(columns) - Width) * Index(sizeof(T)));
    } else {
      Vector<T, Width> found{};
#pragma unroll
      for (int i = 0; i < Width; ++i)
        if constexpr (Of::columns == Columns::broadcast)
          found[i] = load<T>(row);
        else if (column + i < Index(columns))
          found[i] = load<T>(row + (column + i) * step);
      return bit_cast<Input<Of>>(found);
    }
  }

  template <class Of, int At>
  CK_DEVICE void write_one(const Vector<typename Of::Element, Width>& values, const Row& row, Index column) const {
    if constexpr (Of::columns == Columns::vectors) {
      if (column < Index(columns)) store(row[At] + i64(column) * sizeof(typename Of::Element), values);
    } else {
#pragma unroll
      for (int i = 0; i < Width; ++i)
        if (column + i < Index(columns)) store(row[At] + (column + i) * Index(column_steps[At]), values[i]);
    }
  }

  template <class... Read>
  CK_DEVICE Values apply(const Sums& sums, const Read&... ds) const {
    Array<typename Epilogue::Value, Width> values;
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] = Epilogue::apply(sums[i], numbers, ds[i]...);
    if constexpr (results == 1)
      return convert_each<Element>(values);
    else
      return {{convert_each<typename Results::Element>(each_field<R>(values))}...};
  }

  template <int At>
  static CK_DEVICE auto each_field(const Array<typename Epilogue::Value, Width>& values) {
    Array<decltype(item<At>(values[0])), Width> found;
#pragma unroll
    for (int i = 0; i < Width; ++i) found[i] = item<At>(values[i]);
    return found;
  }
};
