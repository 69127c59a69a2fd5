// layer_norm and rms_norm over contiguous rows: as a rule one pass for the moments, and one to write.
#pragma once

#include "kernels/math.h"

namespace shunter {
namespace {

template <class T>
struct Moments {
  T mean, mean_square;
};

// Compensated, so that its error does not grow with the number of terms.
template <class T>
struct CompensatedSum {
  Vector<T> sum{}, lost{};

  SHUNTER_INLINE void add(Vector<T> term) {
    const Vector<T> owed = term + lost, grown = sum + owed;
    lost = Math<T>::abs(grown) < kInfinity<T> ? owed - (grown - sum) : Vector<T>{};
    sum = grown;
  }
};

// The moments of x * unit - pivot. `unit` is a power of two.
template <class T, bool kCentred>
SHUNTER_INLINE Moments<T> moments_of(const T* x, Index length, T unit, T pivot) {
  constexpr int kChains = 4, kStep = kChains * kLanes<T>, kChunk = 32 * kStep;
  CompensatedSum<T> sum, square_sum;
  for (Index i = 0; i < length;) {
    Vector<T> sums[kChains] = {}, squares[kChains] = {};
    const auto add = [&](int chain, Vector<T> value) __attribute__((always_inline)) {
      if constexpr (kCentred) sums[chain] += value;
      squares[chain] += value * value;
    };
    const Index end = smaller(length, i + kChunk);
    for (; i + kStep <= end; i += kStep) {
      SHUNTER_UNROLL
      for (int chain = 0; chain < kChains; ++chain) add(chain, load(x + i + chain * kLanes<T>) * unit - pivot);
    }
    for (; i + kLanes<T> <= end; i += kLanes<T>) add(0, load(x + i) * unit - pivot);
    if (i < end) add(1, load_first(x + i, end - i, pivot / unit) * unit - pivot);
    i = end;
    if constexpr (kCentred) sum.add((sums[0] + sums[1]) + (sums[2] + sums[3]));
    square_sum.add((squares[0] + squares[1]) + (squares[2] + squares[3]));
  }
  const T count = static_cast<T>(length);
  return {kCentred ? fold_lanes<T>(sum.sum, plus) / count : T{}, fold_lanes<T>(square_sum.sum, plus) / count};
}

// A row becomes (x * unit - pivot - mean) * factor. Together, pivot and mean have more digits than one T.
template <class T>
struct Standardizer {
  T unit, pivot, mean, factor;
};

// Below this, the squares of a row's deviations may vanish, and eps is too small to hide that.
template <class T>
constexpr double kTinySquare = sizeof(T) == 4 ? 0x1p-72 : 0x1p-800;

// For a row whose squares overflow or vanish, or whose mean's square would cancel the variance's digits.
template <class T, bool kCentred>
[[gnu::noinline]] Standardizer<T> careful_standardizer(const T* x, Index length, double eps, Moments<T> moments) {
  constexpr int kMostPivots = 3;
  constexpr T kLargest = static_cast<T>(sizeof(T) == 4 ? double{__FLT_MAX__} : __DBL_MAX__);
  T unit = 1, pivot = 0;
  if (moments.mean_square == kInfinity<T>) unit = static_cast<T>(sizeof(T) == 4 ? 0x1p-84 : 0x1p-560);
  if (moments.mean_square + eps < kTinySquare<T>) unit = static_cast<T>(sizeof(T) == 4 ? 0x1p86 : 0x1p600);
  if (unit != 1) moments = moments_of<T, kCentred>(x, length, unit, pivot);
  for (int tries = 0; tries < kMostPivots && 2 * moments.mean * moments.mean > moments.mean_square; ++tries) {
    // A value that x could hold, since the padding of its last vector has to.
    const T unscaled = (pivot + moments.mean) / unit;
    pivot = (unscaled > kLargest ? kLargest : unscaled < -kLargest ? -kLargest : unscaled) * unit;
    moments = moments_of<T, kCentred>(x, length, unit, pivot);
  }
  const double variance = moments.mean_square - moments.mean * moments.mean;
  const double deviation = __builtin_hypot(__builtin_sqrt(variance < 0 ? 0 : variance), __builtin_sqrt(eps) * unit);
  // However small eps is, a constant row gives zeros, and not 0 times infinity.
  return {unit, pivot, moments.mean, eps > 0 && 1 / deviation > kLargest ? kLargest : static_cast<T>(1 / deviation)};
}

template <class T, bool kCentred>
SHUNTER_INLINE Standardizer<T> standardizer_for(const T* x, Index length, double eps) {
  const Moments<T> moments = moments_of<T, kCentred>(x, length, 1, 0);
  const T square_of_mean = moments.mean * moments.mean;
  const bool out_of_range = moments.mean_square == kInfinity<T> || moments.mean_square + eps < kTinySquare<T>;
  if (out_of_range || 2 * square_of_mean > moments.mean_square) {
    return careful_standardizer<T, kCentred>(x, length, eps, moments);
  }
  return {1, 0, moments.mean, static_cast<T>(1 / __builtin_sqrt(moments.mean_square - square_of_mean + eps))};
}

template <class T, bool kCentred>
void normalize_rows(const NormRows& p) {
  // The moments of the next rows are taken while the divisions and roots of the first are under way.
  constexpr Index kRowsAtOnce = 4, kGroupBytes = 8192;
  const T *weight = static_cast<const T*>(p.weight), *bias = static_cast<const T*>(p.bias);
  const Index length = p.length, group = kRowsAtOnce * length * Index{sizeof(T)} <= kGroupBytes ? kRowsAtOnce : 1;
  for (Index first = 0; first < p.rows; first += group) {
    const Index rows = smaller(group, p.rows - first);
    const auto x_row = [&](Index r) { return static_cast<const T*>(p.x) + (first + r) * p.x_stride; };
    Standardizer<T> standardizers[kRowsAtOnce];
    for (Index r = 0; r < rows; ++r) standardizers[r] = standardizer_for<T, kCentred>(x_row(r), length, p.eps);
    for (Index r = 0; r < rows; ++r) {
      const Standardizer<T> s = standardizers[r];
      const T *x = x_row(r), *next = x + group * p.x_stride;
      T* out = static_cast<T*>(p.out) + (first + r) * p.out_stride;
      const auto result = [&](Index i, auto read) __attribute__((always_inline)) {
        const Vector<T> scaled = read(x + i) * s.unit;
        Vector<T> value = (kCentred ? scaled - s.pivot - s.mean : scaled) * s.factor;
        if (weight) value *= read(weight + i);
        return kCentred && bias ? value + read(bias + i) : value;
      };
      Index i = 0;
      for (; i + kLanes<T> <= length; i += kLanes<T>) {
        if constexpr (kVectorBytes >= 32) __builtin_prefetch(next + i);
        store(out + i, result(i, [](const T* from) { return load(from); }));
      }
      if (i < length) {
        store_first(out + i, result(i, [&](const T* from) { return load_first(from, length - i, T{}); }), length - i);
      }
    }
  }
}

template <class T>
void normalize(const NormRows& p) {
  p.centred ? normalize_rows<T, true>(p) : normalize_rows<T, false>(p);
}

}  // namespace
}  // namespace shunter
