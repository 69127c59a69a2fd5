// Softmax and its logarithm over contiguous rows.
//
// The search for the largest value may skip a NaN: its exp makes the sum NaN, and so the whole row.
#pragma once

#include "kernels/math.h"

namespace shunter {
namespace {

constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };

// exp(-88) is nearest to 2^-127, which is made as the bits of 0. Against a constant, GCC's max takes two instructions.
template <class T>
SHUNTER_INLINE Vector<T> exp_floor() {
  const volatile T floor = -88;
  return splat<T>(floor);
}

// exp(x) of several vectors with x <= 0. They go stage by stage, because one exp is a longer chain than a processor
// looks ahead. float32 reduces x in base 2, whose rounding error grows with |x| but not as fast as exp(x) falls.
template <class T, int kCount>
SHUNTER_INLINE void exp_each(Vector<T>* x, Vector<T> floor) {
  using M = Math<T>;
  const auto stage = [](auto body) __attribute__((always_inline)) {
    SHUNTER_UNROLL
    for (int i = 0; i < kCount; ++i) body(i);
  };
  if constexpr (M::kSingle) {
    Vector<T> rounded[kCount], r[kCount];
    stage([&](int i) { x[i] = larger(floor, x[i]); });
    stage([&](int i) { rounded[i] = x[i] * M::kLog2E + M::kRounder; });
    stage([&](int i) { r[i] = x[i] * M::kLog2E - (rounded[i] - M::kRounder); });
    stage([&](int i) { x[i] = r[i] * 1.326472725e-3f + 9.671512786e-3f; });
    stage([&](int i) { x[i] = x[i] * r[i] + 5.550733744e-2f; });
    stage([&](int i) { x[i] = x[i] * r[i] + 2.402224208e-1f; });
    stage([&](int i) { x[i] = x[i] * r[i] + 6.931469776e-1f; });
    stage([&](int i) { x[i] = x[i] * r[i] + 1.0f; });
    stage([&](int i) { x[i] *= M::power_of_two(rounded[i]); });
  } else {
    stage([&](int i) { x[i] = M::exp_nonpositive(x[i]); });
  }
}

template <class T>
SHUNTER_INLINE Vector<T> largest_by_lane(const T* x, Index length) {
  constexpr int kStep = kLanes<T>;
  Vector<T> best = splat(-kInfinity<T>);
  Index i = 0;
  for (; i + 4 * kStep <= length; i += 4 * kStep) {
    best = larger(
        larger(larger(load(x + i), load(x + i + kStep)), larger(load(x + i + 2 * kStep), load(x + i + 3 * kStep))),
        best);
  }
  for (; i + kStep <= length; i += kStep) best = larger(load(x + i), best);
  return i < length ? larger(load_first(x + i, length - i, -kInfinity<T>), best) : best;
}

// Sums exp(x - shift) and, if kKeep, writes the terms. `next` is what will be read after this row.
template <class T, bool kKeep>
SHUNTER_INLINE Vector<T> sum_exps_by_lane(T* out, const T* x, Index length, T shift, const T* next) {
  constexpr int kStep = kLanes<T>, kGroup = 4;
  const Vector<T> floor = exp_floor<T>();
  const auto terms = [&]<int kCount>(Index i) __attribute__((always_inline)) {
    Vector<T> values[kCount];
    SHUNTER_UNROLL
    for (int v = 0; v < kCount; ++v) values[v] = load(x + i + v * kStep) - shift;
    exp_each<T, kCount>(values, floor);
    SHUNTER_UNROLL
    for (int v = 0; v < kCount; ++v) {
      if constexpr (kKeep) store(out + i + v * kStep, values[v]);
      if (v > 0) values[0] += values[v];
    }
    return values[0];
  };
  // Compensated, or the lane that holds the largest term, 1, would swallow the many tiny ones after it.
  Vector<T> sum{}, lost{};
  Index i = 0;
  for (; i + kGroup * kStep <= length; i += kGroup * kStep) {
    SHUNTER_UNROLL
    for (int ahead = 0; ahead < kGroup * kStep; ahead += kCacheLine / sizeof(T)) __builtin_prefetch(next + i + ahead);
    const Vector<T> group = terms.template operator()<kGroup>(i) + lost;
    const Vector<T> grown = sum + group;
    lost = group - (grown - sum);
    sum = grown;
  }
  for (; i + kStep <= length; i += kStep) lost += terms.template operator()<1>(i);
  if (i < length) {
    Vector<T> value = load_first(x + i, length - i, -kInfinity<T>) - shift;
    exp_each<T, 1>(&value, floor);
    if constexpr (kKeep) store_first(out + i, value, length - i);
    lost += value;
  }
  return sum + lost;
}

template <class T>
SHUNTER_INLINE void scale(T* out, Index length, T factor) {
  map_vectors(out, out, length, [=](Vector<T> term) { return term * factor; });
}

template <class T>
SHUNTER_INLINE void subtract_twice(T* out, const T* x, Index length, T largest, T log_sum) {
  map_vectors(out, x, length, [=](Vector<T> value) { return value - largest - log_sum; });
}

// Several rows at once share the work across lanes, which is most of the work when rows are short.
template <class T, bool kLogarithm, int kRows>
SHUNTER_INLINE void softmax_group(T* out, const T* x, Index row_stride, Index length) {
  Vector<T> by_lane[kRows];
  T largest[kLanes<T>], finish[kLanes<T>];
  for (int r = 0; r < kRows; ++r) by_lane[r] = largest_by_lane(x + r * row_stride, length);
  store(largest, fold_each<T, kRows>(by_lane, larger));
  for (int r = 0; r < kRows; ++r) {
    const T* row = x + r * row_stride;
    by_lane[r] = sum_exps_by_lane<T, !kLogarithm>(out + r * length, row, length, largest[r], row + kRows * row_stride);
  }
  const Vector<T> sums = fold_each<T, kRows>(by_lane, plus);
  store(finish, kLogarithm ? Math<T>::log(sums) : T(1) / sums);
  for (int r = 0; r < kRows; ++r) {
    if constexpr (kLogarithm) {
      subtract_twice(out + r * length, x + r * row_stride, length, largest[r], finish[r]);
    } else {
      scale(out + r * length, length, finish[r]);
    }
  }
}

// The same for rows of a few vectors, whose loops would cost more than their work.
template <class T, int kVectors>
[[gnu::noinline]] void softmax_short_rows(T* out, const T* x, Index groups, Index row_stride, Index length) {
  constexpr int kRows = kLanes<T>, kRowsAtOnce = kVectors < 3 && kRows >= 4 ? 4 / kVectors : 1;
  const Index last_lanes = length - (kVectors - 1) * kLanes<T>;
  const Vector<T> floor = exp_floor<T>();
  for (; groups > 0; --groups, x += kRows * row_stride, out += kRows * length) {
    Vector<T> terms[kRows * kVectors], by_lane[kRows];
    T by_row[kRows];
    SHUNTER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      SHUNTER_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const T* from = x + r * row_stride + v * kLanes<T>;
        const Vector<T> value = v + 1 < kVectors ? load(from) : load_first(from, last_lanes, -kInfinity<T>);
        terms[r * kVectors + v] = value;
        by_lane[r] = v == 0 ? value : larger(value, by_lane[r]);
      }
    }
    store(by_row, fold_each<T, kRows>(by_lane, larger));
    _Pragma("GCC unroll 1") for (int r = 0; r < kRows; r += kRowsAtOnce) {
      Vector<T> values[kRowsAtOnce * kVectors];
      SHUNTER_UNROLL
      for (int i = 0; i < kRowsAtOnce * kVectors; ++i) values[i] = terms[r * kVectors + i] - by_row[r + i / kVectors];
      exp_each<T, kRowsAtOnce * kVectors>(values, floor);
      SHUNTER_UNROLL
      for (int i = 0; i < kRowsAtOnce * kVectors; ++i) {
        terms[r * kVectors + i] = values[i];
        by_lane[r + i / kVectors] = i % kVectors == 0 ? values[i] : by_lane[r + i / kVectors] + values[i];
      }
    }
    store(by_row, T(1) / fold_each<T, kRows>(by_lane, plus));
    SHUNTER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      SHUNTER_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        // A whole vector may run into the group's next rows, which are written after it.
        const Index place = r * length + v * kLanes<T>;
        if (v + 1 < kVectors || place + kLanes<T> <= kRows * length) {
          store(out + place, terms[r * kVectors + v] * by_row[r]);
        } else {
          store_first(out + place, terms[r * kVectors + v] * by_row[r], last_lanes);
        }
      }
    }
  }
}

template <class T, bool kLogarithm>
void softmax_rows_of(T* out, const T* x, Index rows, Index row_stride, Index length) {
  constexpr Index kGroupBytes = 8192;  // a group's input and output stay in L1 between the passes
  Index row = 0;
  if constexpr (constexpr int kShortVectors = 4; !kLogarithm && kLanes<T> >= 4) {
    if (length <= kShortVectors * kLanes<T>) {
      with_constant<kShortVectors>((length + kLanes<T> - 1) / kLanes<T>, [&]<int kVectors>() {
        softmax_short_rows<T, kVectors>(out, x, rows / kLanes<T>, row_stride, length);
      });
      row = rows / kLanes<T> * kLanes<T>;
    }
  }
  if (length * Index{sizeof(Vector<T>)} <= kGroupBytes) {
    for (; row + kLanes<T> <= rows; row += kLanes<T>) {
      softmax_group<T, kLogarithm, kLanes<T>>(out + row * length, x + row * row_stride, row_stride, length);
    }
  }
  for (; row < rows; ++row) {
    softmax_group<T, kLogarithm, 1>(out + row * length, x + row * row_stride, row_stride, length);
  }
}

template <class T>
void softmax_rows(void* out, const void* x, Index rows, Index row_stride, Index length, bool logarithm) {
  (logarithm ? softmax_rows_of<T, true> : softmax_rows_of<T, false>)(static_cast<T*>(out), static_cast<const T*>(x),
                                                                     rows, row_stride, length);
}

template <class T>
SoftmaxPart softmax_begin(void* out_block, const void* x_block, Index length, bool logarithm) {
  T* out = static_cast<T*>(out_block);
  const T* x = static_cast<const T*>(x_block);
  const T largest = fold_lanes<T>(largest_by_lane(x, length), larger);
  // A part that is all -inf adds nothing; only a whole row of them is NaN.
  const T shift = largest == -kInfinity<T> ? T{} : largest;
  const Vector<T> sums = logarithm ? sum_exps_by_lane<T, false>(out, x, length, shift, x + length)
                                   : sum_exps_by_lane<T, true>(out, x, length, shift, x + length);
  return {largest, fold_lanes<T>(sums, plus)};
}

template <class T>
void softmax_finish(void* out, const void* x, Index length, SoftmaxPart part, SoftmaxPart row, bool logarithm) {
  if (logarithm) {
    subtract_twice(static_cast<T*>(out), static_cast<const T*>(x), length, static_cast<T>(row.largest),
                   static_cast<T>(__builtin_log(row.sum)));
  } else {
    scale(static_cast<T*>(out), length, static_cast<T>(__builtin_exp(part.largest - row.largest) / row.sum));
  }
}

}  // namespace
}  // namespace shunter
