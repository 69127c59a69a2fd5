// Products of floats along the rows or columns of a block. Mantissas are multiplied and exponents are added, so no
// partial product overflows or vanishes, in whatever order the factors are taken.
#pragma once

#include <cfenv>

#include "kernels/fold.h"

namespace shunter {
namespace {

// mantissa * 2^exponent. A zero, an infinity or a NaN is its own mantissa, and its exponent does not matter.
template <class T>
struct Scaled {
  using I = IntegerLike<T>;
  static constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  static constexpr I kBias = std::numeric_limits<T>::max_exponent - 1, kField = 2 * kBias + 1;
  static constexpr Index kMostFactors = 64;  // between two normalizations, since each is below 2

  SHUNTER_INLINE void multiply(Vector<T> x) {
    const auto subnormal = (bit_cast<Bits<T>>(x) & kField << kMantissaBits) == 0;
    const Bits<T> bits = bit_cast<Bits<T>>(subnormal ? x * T(I{1} << kMantissaBits) : x);
    const Bits<T> field = bits >> kMantissaBits & kField;
    const Vector<T> from_one = bit_cast<Vector<T>>((bits & ~(kField << kMantissaBits)) | kBias << kMantissaBits);
    mantissa *= ((field + 1) & kField) > 1 ? from_one : x;
    exponent += field - (subnormal ? splat<I>(kBias + kMantissaBits) : splat<I>(kBias));
  }

  // Four vectors. If all are of moderate size, their product is in range and can be taken as one factor.
  SHUNTER_INLINE void multiply_four(const T* x) {
    constexpr I kReach = (kBias + 1) / 8;
    Bits<T> offsets = {};
    SHUNTER_UNROLL
    for (int i = 0; i < 4; ++i)
      offsets |= bit_cast<Bits<T>>(load(x + i * kLanes<T>)) - ((kBias - kReach) << kMantissaBits);
    if (any_lane<T>((offsets & (kField - (2 * kReach - 1)) << kMantissaBits) != 0)) [[unlikely]] {
      for (int i = 0; i < 4; ++i) multiply(load(x + i * kLanes<T>));
    } else {
      multiply((load(x) * load(x + kLanes<T>)) * (load(x + 2 * kLanes<T>) * load(x + 3 * kLanes<T>)));
    }
  }

  SHUNTER_INLINE void normalize() {
    const Vector<T> grown = mantissa;
    mantissa = splat(T{1});
    multiply(grown);
  }

  Vector<T> mantissa = splat(T{1});
  Bits<T> exponent = {};
};

template <class T>
SHUNTER_INLINE void store_product(void* out, Index row, const Scaled<T>& lanes) {
  static_cast<T*>(out)[row] = fold_lanes<T>(lanes.mantissa, times);
  static_cast<IntegerLike<T>*>(out)[kMostProducts + row] = fold_lanes<IntegerLike<T>>(lanes.exponent, plus);
}

// Not inlined, so that its arithmetic stays between the caller's looks at the flags.
template <class T>
[[gnu::noinline]] void plain_product_rows(void* out, const T* x, Index rows, Index row_stride, Index columns) {
  for (Index row = 0; row < rows; ++row) {
    Scaled<T> lanes;
    lanes.multiply(fold_to_vector<T, kProduct>(x + row * row_stride, columns));
    store_product(out, row, lanes);
  }
}

template <class T>
void product_rows(void* out, const void* x_block, Index rows, Index row_stride, Index columns) {
  // Most products stay in range all the way, and the processor's flags tell whether these did.
  constexpr int kOutOfRange = FE_OVERFLOW | FE_UNDERFLOW;
  if (rows * columns >= 1024) {
    if (std::fetestexcept(kOutOfRange)) std::feclearexcept(kOutOfRange);
    plain_product_rows(out, static_cast<const T*>(x_block), rows, row_stride, columns);
    if (!std::fetestexcept(kOutOfRange)) return;
  }
  for (Index row = 0; row < rows; ++row) {
    const T* x = static_cast<const T*>(x_block) + row * row_stride;
    Scaled<T> lanes;
    for (Index i = 0; i < columns; lanes.normalize()) {
      const Index end = smaller(columns, i + Scaled<T>::kMostFactors * kLanes<T>);
      for (; i + 4 * kLanes<T> <= end; i += 4 * kLanes<T>) lanes.multiply_four(x + i);
      for (; i + kLanes<T> <= end; i += kLanes<T>) lanes.multiply(load(x + i));
      if (i < end) lanes.multiply(load_first(x + i, end - i, T{1}));
      i = end;
    }
    store_product(out, row, lanes);
  }
}

template <class T>
void product_columns(void* out, const void* x_block, Index rows, Index row_stride, Index columns) {
  T* mantissas = static_cast<T*>(out);
  IntegerLike<T>* exponents = static_cast<IntegerLike<T>*>(out) + kMostProducts;
  for (Index row = 0; row < rows; ++row) {
    const T* x = static_cast<const T*>(x_block) + row * row_stride;
    const bool normalizes = (rows - 1 - row) % Scaled<T>::kMostFactors == 0;
    for (Index i = 0; i < columns; i += kLanes<T>) {
      Scaled<T> lanes = row ? Scaled<T>{load(mantissas + i), load(exponents + i)} : Scaled<T>{};
      lanes.multiply(i + kLanes<T> <= columns ? load(x + i) : load_first(x + i, columns - i, T{1}));
      if (normalizes) lanes.normalize();
      store(mantissas + i, lanes.mantissa);
      store(exponents + i, lanes.exponent);
    }
  }
}

}  // namespace
}  // namespace shunter
