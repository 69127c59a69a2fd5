// The functions that are made of one exponential. Each gives exp's argument, and then its result from exp's parts:
// `rounded` holds a power of two, and `slope * r` is exp(r) - 1 for the remainder r.
#pragma once

#include "kernels/math.h"

namespace shunter {
namespace {

template <class T>
struct Exponentials {
  using M = Math<T>;
  using V = Vector<T>;
  static constexpr bool kSingle = M::kSingle;
  static constexpr T kRounder = M::kRounder;

  struct Exp {
    SHUNTER_INLINE static V argument(V x) {
      return M::at_least(M::at_most(x, kSingle ? 89 : 710), kSingle ? -104 : -746);
    }
    SHUNTER_INLINE static V result(V, V rounded, V r, V slope) {
      // Two factors of about 2^(n/2), so that overflow and subnormals come out right.
      const V half = (rounded - kRounder) * T(0.5) + kRounder;
      return (slope * r + T(1)) * M::power_of_two(half) * M::power_of_two(rounded - half + kRounder);
    }
  };

  struct Expm1 {
    SHUNTER_INLINE static V argument(V x) { return M::at_least(M::at_most(x, kSingle ? 89 : 710), -40); }
    SHUNTER_INLINE static V result(V x, V rounded, V r, V slope) {
      const V half_scale = M::power_of_two(rounded - T(1));  // the whole may overflow although the result does not
      const V less_one = (half_scale * (slope * r) + (half_scale - T(0.5))) * T(2);
      return M::abs(x) < T(0x1p-60) ? x : less_one;
    }
  };

  struct Tanh {
    SHUNTER_INLINE static V argument(V x) { return M::at_most(M::abs(x) * T(2), 40); }
    SHUNTER_INLINE static V result(V x, V rounded, V r, V slope) {
      const V scale = M::power_of_two(rounded), less_one = scale * (slope * r) + (scale - T(1));
      return M::with_sign_of(less_one / (less_one + T(2)), x);
    }
  };

  // One power of two is enough: its infinity gives 0, and beside the 1 no subnormal counts.
  struct Sigmoid {
    SHUNTER_INLINE static V argument(V x) { return M::at_least(M::at_most(-x, kSingle ? 88.5 : 709.6), -40); }
    SHUNTER_INLINE static V result(V, V rounded, V r, V slope) {
      return T(1) / ((slope * r + T(1)) * M::power_of_two(rounded) + T(1));
    }
  };

  struct Silu : Sigmoid {
    SHUNTER_INLINE static V result(V x, V rounded, V r, V slope) { return x * Sigmoid::result(x, rounded, r, slope); }
  };

  // (1 + tanh u) / 2 is sigmoid(2u).
  struct GeluTanh : Silu {
    SHUNTER_INLINE static V argument(V x) {
      return Sigmoid::argument(x * T(1.5957691216057308) * (x * x * T(0.044715) + T(1)));
    }
  };
};

// Several vectors go stage by stage, because one is a longer chain than a processor looks ahead.
template <class T, class Function>
bool exponential(void* out_block, const void* const* inputs, Index count) {
  using M = Math<T>;
  constexpr int kGroup = kVectorBytes ? 4 : 1;
  T* out = static_cast<T*>(out_block);
  const T* x = static_cast<const T*>(inputs[0]);
  Index i = 0;
  for (; i + kGroup * kLanes<T> <= count; i += kGroup * kLanes<T>) {
    typename M::Reduced parts[kGroup];
    Vector<T> slopes[kGroup];
    SHUNTER_UNROLL
    for (int v = 0; v < kGroup; ++v) parts[v] = M::reduce(Function::argument(load(x + i + v * kLanes<T>)));
    SHUNTER_UNROLL
    for (int v = 0; v < kGroup; ++v) slopes[v] = M::exp_slope(parts[v].remainder);
    SHUNTER_UNROLL
    for (int v = 0; v < kGroup; ++v) {
      const Index at = i + v * kLanes<T>;
      store(out + at, Function::result(load(x + at), parts[v].rounded, parts[v].remainder, slopes[v]));
    }
  }
  map_rest(out + i, x + i, count - i, [](Vector<T> vector) __attribute__((always_inline)) {
    const auto [rounded, r] = M::reduce(Function::argument(vector));
    return Function::result(vector, rounded, r, M::exp_slope(r));
  });
  return true;
}

}  // namespace
}  // namespace shunter
