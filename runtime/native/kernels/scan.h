// Running sums and products along the rows or down the columns of a block. float32 runs in float64, and a float64 sum
// keeps what its additions round away, so the error does not grow with the length.
#pragma once

#include "kernels/simd.h"

namespace shunter {
namespace {

template <class T, Fold kFold>
struct Running {
  using Wide = std::conditional_t<std::is_same_v<T, float>, double, T>;
  static constexpr bool kCompensates = std::is_same_v<T, double> && kFold == kSum;
  static constexpr Wide kNeutral = kFold == kSum ? -Wide{0} : Wide{1};  // adding -0 changes no zero's sign

  // Takes x in, and gives the result at its place.
  SHUNTER_INLINE static T next(Wide& total, Wide& lost, T x) {
    const Wide before = total;
    total = kFold == kSum ? before + x : before * x;
    if constexpr (kCompensates) {
      const Wide added = total - before;
      lost += (before - (total - added)) + (x - added);
      return __builtin_fabs(lost) > 0 ? total + lost : total;  // after an infinity, what is lost is NaN
    }
    return static_cast<T>(total);
  }

  // The totals of `count` lines, followed by what each has lost.
  SHUNTER_INLINE static Wide* totals_of(const ScanBlock& block, Index count) {
    Wide* totals = static_cast<Wide*>(block.totals);
    for (Index i = 0; block.begins && i < count; ++i) {
      totals[i] = kNeutral;
      totals[count + i] = 0;
    }
    return totals;
  }
};

template <class T, int kDistance = 1>
SHUNTER_INLINE Vector<T> running_sum_of_lanes(Vector<T> x) {
  if constexpr (kDistance < kLanes<T>) {
    const auto earlier = [](int lane) { return lane < kDistance ? kLanes<T> + lane : lane - kDistance; };
    return running_sum_of_lanes<T, 2 * kDistance>(x + shuffle<T>(x, splat(-T{0}), earlier, kEachLane<T>));
  }
  return x;
}

// Does the whole vectors of a row, and says how many values that was.
SHUNTER_INLINE Index sum_in_vectors([[maybe_unused]] float* out, [[maybe_unused]] const float* x,
                                    [[maybe_unused]] Index count, [[maybe_unused]] double& total) {
  Index i = 0;
#if SHUNTER_VECTOR_BYTES
  typedef float Narrow __attribute__((vector_size(SHUNTER_VECTOR_BYTES / 2)));
  constexpr auto last = [](int) { return kLanes<double> - 1; };
  Vector<double> before = splat(total);
  for (; i + kLanes<double> <= count; i += kLanes<double>) {
    Narrow values;
    __builtin_memcpy(&values, x + i, sizeof values);
    const Vector<double> sums = running_sum_of_lanes<double>(__builtin_convertvector(values, Vector<double>));
    values = __builtin_convertvector(before + sums, Narrow);
    __builtin_memcpy(out + i, &values, sizeof values);
    before += shuffle<double>(sums, sums, last, kEachLane<double>);
  }
  total = before[0];
#endif
  return i;
}

template <class T, Fold kFold>
void scan_rows(const ScanBlock& block) {
  const Index rows = block.rows, columns = block.columns;
  auto* totals = Running<T, kFold>::totals_of(block, rows);
  for (Index row = 0; row < rows; ++row) {
    T* out = static_cast<T*>(block.out) + row * block.out_stride;
    const T* x = static_cast<const T*>(block.x) + row * block.x_stride;
    auto total = totals[row], lost = totals[rows + row];
    Index i = 0;
    if constexpr (std::is_same_v<T, float> && kFold == kSum) i = sum_in_vectors(out, x, columns, total);
    for (; i < columns; ++i) out[i] = Running<T, kFold>::next(total, lost, x[i]);
    totals[row] = total;
    totals[rows + row] = lost;
  }
}

template <class T, Fold kFold>
void scan_columns(const ScanBlock& block) {
  const Index rows = block.rows, columns = block.columns;
  auto* totals = Running<T, kFold>::totals_of(block, columns);
  for (Index row = 0; row < rows; ++row) {
    T* out = static_cast<T*>(block.out) + row * block.out_stride;
    const T* x = static_cast<const T*>(block.x) + row * block.x_stride;
    SHUNTER_INDEPENDENT
    for (Index i = 0; i < columns; ++i) out[i] = Running<T, kFold>::next(totals[i], totals[columns + i], x[i]);
  }
}

}  // namespace
}  // namespace shunter
