// Folds along rows whose values are narrower than their total, without a pass that converts them first.
#pragma once

#include "kernels/cast.h"
#include "kernels/fold.h"

namespace shunter {
namespace {

SHUNTER_INLINE Vector<float> load_as_wider(const Half* x) { return load_halves(x); }

SHUNTER_INLINE Vector<double> load_as_wider(const float* x) {
#if SHUNTER_VECTOR_BYTES == 64 && defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(x));
#elif SHUNTER_VECTOR_BYTES == 32 && defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(x));
#else
  double lanes[kLanes<double>];
  for (int i = 0; i < kLanes<double>; ++i) lanes[i] = x[i];
  return load(lanes);
#endif
}

template <class T, Fold kFold, class From>
T sum_of_floats(const From* x, Index length) {
  constexpr Folder<kFold> fold;
  constexpr int kChains = 8;
  Vector<T> chains[kChains] = {};
  Index i = 0;
  for (; i + kChains * kLanes<T> <= length; i += kChains * kLanes<T>) {
    SHUNTER_UNROLL
    for (int c = 0; c < kChains; ++c) chains[c] += fold.term(load_as_wider(x + i + c * kLanes<T>));
  }
  Vector<T> lanes =
      ((chains[0] + chains[1]) + (chains[2] + chains[3])) + ((chains[4] + chains[5]) + (chains[6] + chains[7]));
  for (; i + kLanes<T> <= length; i += kLanes<T>) lanes += fold.term(load_as_wider(x + i));
  T total = fold_lanes<T>(lanes, plus);
  for (; i < length; ++i) total += fold.term(convert<T>(x[i]));
  return total;
}

// It adds in the narrowest integer that so many terms cannot overflow.
template <class From, class Part, Index kMostTerms>
Index sum_of_integers(const From* x, Index length) {
  Index total = 0;
  for (Index start = 0; start < length; start += kMostTerms) {
    Part part = 0;
    for (Index i = start, end = smaller(length, start + kMostTerms); i < end; ++i) part += x[i];
    total += part;
  }
  return total;
}

Index count_true(const Bool* bools, Index length) {
  using Byte = std::uint8_t;
  const Byte* x = reinterpret_cast<const Byte*>(bools);
  Index total = 0, i = 0;
  while (kVectorBytes && i + kLanes<Byte> <= length) {
    Vector<Byte> counts = {};
    const Index end = smaller(length, i + 255 * kLanes<Byte>);
    SHUNTER_UNROLL_VECTORS
    for (; i + kLanes<Byte> <= end; i += kLanes<Byte>) {
      const Vector<Byte> bytes = load(x + i), one = splat(Byte{1});
      counts += bytes < one ? bytes : one;
    }
    Byte lanes[kLanes<Byte>];
    store(lanes, counts);
    total += sum_of_integers<Byte, std::int32_t, kLanes<Byte>>(lanes, kLanes<Byte>);
  }
  for (; i < length; ++i) total += x[i] != 0;
  return total;
}

template <Fold kFold, class From>
std::int32_t extreme_byte(const From* x, Index length) {
  using Byte = std::conditional_t<std::is_signed_v<From>, std::int8_t, std::uint8_t>;
  Byte best = x[0];
  SHUNTER_UNROLL_VECTORS
  for (Index i = 0; i < length; ++i) {
    const Byte next = x[i];
    best = kFold == kMax ? (next > best ? next : best) : (next < best ? next : best);
  }
  return convert<std::int32_t>(static_cast<From>(best));
}

template <class T, class From, T (*kOfRow)(const From*, Index)>
void each_row(void* out, const void* x, Index rows, Index row_stride, Index columns) {
  for (Index row = 0; row < rows; ++row) {
    static_cast<T*>(out)[row] = kOfRow(static_cast<const From*>(x) + row * row_stride, columns);
  }
}

template <class From>
constexpr void add_extreme_bytes(FoldKernel* kernels) {
  kernels[kMax] = each_row<std::int32_t, From, extreme_byte<kMax, From>>;
  kernels[kMin] = each_row<std::int32_t, From, extreme_byte<kMin, From>>;
}

template <class T>
constexpr void add_widening_folds(NumericKernels& kernels) {
  using std::int32_t, std::int8_t, std::uint8_t;
  auto& of = kernels.fold_rows_of;
  if constexpr (std::is_same_v<T, float>) of[kFloat16][kSum] = each_row<T, Half, sum_of_floats<T, kSum, Half>>;
  if constexpr (std::is_same_v<T, double>) {
    of[kFloat32][kSumOfSquares] = each_row<T, float, sum_of_floats<T, kSumOfSquares, float>>;
  }
  if constexpr (std::is_same_v<T, int32_t>) {
    add_extreme_bytes<Bool>(of[kBool]);
    add_extreme_bytes<int8_t>(of[kInt8]);
    add_extreme_bytes<uint8_t>(of[kUint8]);
  }
  if constexpr (std::is_same_v<T, Index>) {
    of[kBool][kSum] = each_row<T, Bool, count_true>;
    of[kInt8][kSum] = each_row<T, int8_t, sum_of_integers<int8_t, int32_t, 1 << 20>>;
    of[kUint8][kSum] = each_row<T, uint8_t, sum_of_integers<uint8_t, int32_t, 1 << 20>>;
    of[kInt32][kSum] = each_row<T, int32_t, sum_of_integers<int32_t, Index, 1 << 20>>;
  }
}

}  // namespace
}  // namespace shunter
