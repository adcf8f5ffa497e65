// Reads a product's operands one element at a time, whatever their dtype, strides and boundaries.
#pragma once
#include "operand/window.cuh"
#include "tile/axes.cuh"
#include "tile/numbers.cuh"

template <class Config>
struct Gather {
  using Index = typename Config::Index;
  using Boundaries = typename Config::Boundaries;
  static constexpr int rank = Boundaries::size;  // 0 for a GEMM
  using Row = Array<Index, 1 + rank>;            // an offset in x, then where the window starts on each axis
  using Term = Array<Index, 2 + rank>;           // an offset in x, one in w, then the tap's distance on each axis

  const char *x, *w;
  i64 column_step;
  Axes<Index, Config::batch_rank, 2> batches;
  Axes<Index, Config::row_rank, 1 + rank> rows;
  Axes<Index, Config::k_rank, 2 + rank> k_axes;
  struct {
    i64 length, left, step;
  } windows[rank ? rank : 1];

  template <class T, class Factor>
  CK_DEVICE Factor read_x(Index batch_offset, const Row& row, const Term& term, Factor fill) const {
    Index offset = batch_offset + row[0] + term[0];
    bool exists = true;
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) {
      Index position = row[1 + axis] + term[2 + axis] - Index(windows[axis].left);
      exists &= fold(Boundary(Boundaries::at(axis)), position, Index(windows[axis].length));
      offset += position * Index(windows[axis].step);
    }
    return exists ? convert<Factor>(load<T>(x + offset)) : fill;
  }

  template <class T>
  CK_DEVICE T read_w(Index batch_offset, Index column, const Term& term) const {
    return load<T>(w + (batch_offset + column * Index(column_step) + term[1]));
  }
};
