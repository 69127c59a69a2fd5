// Batches of products that are too small for gemm.h: both operands are read in place, and one call does many.
#pragma once

#include "kernels/copy.h"

namespace shunter {
namespace {

constexpr int kMostSmallRows = SHUNTER_TILE_ROWS < 6 ? SHUNTER_TILE_ROWS : 6;

// `read(row, v)` gives vector v of a row of b, and `write(r, v, sums)` takes the results, in the order of memory.
template <class T, int kRows, int kVectors, class Read, class Write>
SHUNTER_INLINE void small_tile(Matrix a, Matrix b, Index depth, Read read, Write write) {
  Vector<T> sums[kRows][kVectors];
  SHUNTER_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vector<T>{};
  _Pragma("GCC unroll 1") for (Index k = 0; k < depth; ++k, a.data += a.column_stride, b.data += b.row_stride) {
    Vector<T> from_b[kVectors];
    SHUNTER_UNROLL
    for (int v = 0; v < kVectors; ++v) from_b[v] = read(element<T>(b, 0, 0), v);
    SHUNTER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector<T> from_a = splat(*element<T>(a, r, 0));
      SHUNTER_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] += from_a * from_b[v];
    }
  }
  SHUNTER_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) write(i / kVectors, i % kVectors, sums[i / kVectors][i % kVectors]);
}

// Calls tile(a, b, c) at each kRows rows of each product. A last tile moves up to fit, and so repeats some rows.
template <class T, int kRows, class Tile>
SHUNTER_INLINE void for_each_small_tile(const SmallProducts& p, Tile tile) {
  Matrix a = p.a, b = p.b;
  T* c = static_cast<T*>(p.c);
  for (Index left = p.count; left > 0; --left, a.data += p.a_step, b.data += p.b_step, c += p.rows * p.columns) {
    for (Index next = 0; next < p.rows; next += kRows) {
      const Index row = smaller(next, p.rows - kRows);
      tile(corner(a, row, 0), b, c + row * p.columns);
    }
  }
}

// Rows of at most one vector. A whole vector is stored wherever the rows after it will overwrite its other lanes.
template <class T, int kRows>
[[gnu::noinline]] void multiply_narrow(const SmallProducts p) {
  const T* const end = static_cast<T*>(p.c) + p.count * p.rows * p.columns;
  for_each_small_tile<T, kRows>(p, [&](Matrix a, Matrix b, T* c) __attribute__((always_inline)) {
    const bool has_room = end - c >= (kRows - 1) * p.columns + kLanes<T>;
    T last_rows[kRows * kLanes<T>];
    T* const out = has_room ? c : last_rows;
    small_tile<T, kRows, 1>(
        a, b, p.depth,
        [&](const T* row, int) __attribute__((always_inline)) { return load_first(row, p.columns, T{}); },
        [&](int r, int, Vector<T> sums) __attribute__((always_inline)) { store(out + r * p.columns, sums); });
    if (!has_room) __builtin_memcpy(c, last_rows, kRows * p.columns * sizeof(T));
  });
}

// Longer rows, two vectors at a time. The last vectors move left to fit.
template <class T, int kRows>
[[gnu::noinline]] void multiply_wide(const SmallProducts p) {
  const Index second = smaller(kLanes<T>, p.columns - kLanes<T>), width = second + kLanes<T>;
  for_each_small_tile<T, kRows>(p, [&](Matrix a, Matrix b, T* c) __attribute__((always_inline)) {
    for (Index next = 0; next < p.columns; next += width) {
      const Index column = smaller(next, p.columns - width);
      small_tile<T, kRows, 2>(
          a, corner(b, 0, column), p.depth,
          [&](const T* row, int v) __attribute__((always_inline)) { return load(row + v * second); },
          [&](int r, int v, Vector<T> sums)
              __attribute__((always_inline)) { store(c + r * p.columns + column + v * second, sums); });
    }
  });
}

template <class T>
void multiply_small(const SmallProducts& p) {
  // The lowest tiles that take no more passes than the highest would.
  const Index tiles = (p.rows + kMostSmallRows - 1) / kMostSmallRows;
  with_constant<kMostSmallRows>((p.rows + tiles - 1) / tiles, [&]<int kRows>() {
    p.columns <= kLanes<T> ? multiply_narrow<T, kRows>(p) : multiply_wide<T, kRows>(p);
  });
}

// Dot products that lie `apart` products from each other, side by side.
template <class T, int kCount>
SHUNTER_INLINE void dots_at_once(const SmallProducts& p, Index first, Index apart) {
  static_assert(kDotChains == 4);
  for (Index row = 0; row < p.rows; ++row) {
    const T *x[kCount], *y[kCount];
    SHUNTER_UNROLL
    for (int i = 0; i < kCount; ++i) {
      x[i] = reinterpret_cast<const T*>(corner(p.a, row, 0).data + (first + i * apart) * p.a_step);
      y[i] = reinterpret_cast<const T*>(p.b.data + (first + i * apart) * p.b_step);
    }
    Vector<T> sums[kCount][kDotChains] = {};
    Index whole = 0;
    for (; whole + kDotChains * kLanes<T> <= p.depth; whole += kDotChains * kLanes<T>) {
      SHUNTER_UNROLL
      for (int j = 0; j < kCount * kDotChains; ++j) {
        const Index i = j / kDotChains, k = whole + j % kDotChains * kLanes<T>;
        sums[i][j % kDotChains] += load(x[i] + k) * load(y[i] + k);
      }
    }
    SHUNTER_UNROLL
    for (int i = 0; i < kCount; ++i) {
      Vector<T> total = (sums[i][0] + sums[i][1]) + (sums[i][2] + sums[i][3]);
      Index k = whole;
      for (; k + kLanes<T> <= p.depth; k += kLanes<T>) total += load(x[i] + k) * load(y[i] + k);
      if (k < p.depth) total += load_first(x[i] + k, p.depth - k, T{}) * load_first(y[i] + k, p.depth - k, T{});
      static_cast<T*>(p.c)[(first + i * apart) * p.rows + row] = fold_lanes<T>(total, plus);
    }
  }
}

// For one column, where both operands are contiguous along k. Four long streams are read faster than two.
template <class T>
void multiply_vectors(const SmallProducts& given) {
  const SmallProducts p = given;
  for (Index first = 0; first < p.count / 2; ++first) dots_at_once<T, 2>(p, first, p.count / 2);
  if (p.count % 2) dots_at_once<T, 1>(p, p.count - 1, 0);
}

}  // namespace
}  // namespace shunter
