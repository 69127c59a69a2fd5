// argmax and argmin: the place of the first best value, or of the first NaN.
#pragma once

#include "kernels/fold.h"

namespace shunter {
namespace {

// Whether a later value takes the place of the best so far.
template <Fold kFold, class T>
SHUNTER_INLINE bool beats(T later, T best) {
  return !(kFold == kMax ? later <= best : later >= best) & (best == best);
}

// Only the best piece is read twice.
template <class T, Fold kFold>
Index best_in_row(const void* row, Index length) {
  constexpr Index kPiece = 32 * kLanes<T>;
  const T* x = static_cast<const T*>(row);
  T best = x[0];
  Index at = 0;
  for (Index start = 0; start < length && best == best; start += kPiece) {
    const T extreme =
        fold_lanes<T>(fold_to_vector<T, kFold>(x + start, smaller(kPiece, length - start)), Folder<kFold>{});
    const bool is_better = beats<kFold>(extreme, best);
    at = is_better ? start : at;
    best = is_better ? extreme : best;
  }
  for (; at + kLanes<T> <= length; at += kLanes<T>) {
    const Vector<T> values = load(x + at);
    if (any_lane<T>((values == best) | (values != values))) break;
  }
  // Another program may be writing x, so the value need not be there any more.
  while (at < length - 1 && x[at] != best && x[at] == x[at]) ++at;
  return smaller(at, length - 1);
}

template <class T, Fold kFold>
void best_in_columns(const ColumnBests& block) {
  using Place = IntegerLike<T>;
  T* values = static_cast<T*>(block.values);
  Place* places = static_cast<Place*>(block.places);
  const Index columns = block.columns;
  for (Index row = 0; row < block.rows; ++row) {
    const T* x = static_cast<const T*>(block.x) + row * block.row_stride;
    const Place place = static_cast<Place>(block.first_row + row);
    if (place == 0) {
      for (Index i = 0; i < columns; ++i) values[i] = x[i], places[i] = 0;
      continue;
    }
    SHUNTER_INDEPENDENT
    for (Index i = 0; i < columns; ++i) {
      // Written with masks, or else compilers take masked stores, which are slow on AMD.
      const Place wins = -static_cast<Place>(beats<kFold>(x[i], values[i]));
      places[i] = (place & wins) | (places[i] & ~wins);
      values[i] = bit_cast<T>((bit_cast<Place>(x[i]) & wins) | (bit_cast<Place>(values[i]) & ~wins));
    }
  }
}

template <class T>
constexpr void add_bests(NumericKernels& kernels) {
  kernels.best_in_row[0] = best_in_row<T, kMin>;
  kernels.best_in_row[1] = best_in_row<T, kMax>;
  kernels.best_in_columns[0] = best_in_columns<T, kMin>;
  kernels.best_in_columns[1] = best_in_columns<T, kMax>;
}

}  // namespace
}  // namespace shunter
