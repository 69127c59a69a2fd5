// gelu, which follows the widest product in each layer of most transformers.
#pragma once

#include "kernels/softmax.h"

namespace shunter {
namespace {

// Through erfc(|x| / √2), since 1 + erf cancels for negative x.
// Several vectors go stage by stage, because one is a longer chain than a processor looks ahead.
template <int kCount>
SHUNTER_INLINE void gelu_each(float* out, const float* x) {
  const auto stage = [](auto body) __attribute__((always_inline)) {
    SHUNTER_UNROLL
    for (int i = 0; i < kCount; ++i) body(i);
  };
  const auto given = [&](int i) { return load(x + i * kLanes<float>); };
  Vector<float> t[kCount], bell[kCount], series[kCount];
  stage([&](int i) { t[i] = 1.0f / (Math<float>::abs(given(i)) * 0.28284271f + 1.0f); });
  stage([&](int i) { bell[i] = given(i) * -0.5f * given(i); });
  exp_each<float, kCount>(bell, exp_floor<float>());
  stage([&](int i) { series[i] = Math<float>::constant(kErfcSeries[kErfcTerms - 1] / 2); });
  SHUNTER_UNROLL
  for (int term = kErfcTerms - 2; term >= 0; --term) {
    stage([&](int i) { series[i] = series[i] * t[i] + Math<float>::constant(kErfcSeries[term] / 2); });
  }
  stage([&](int i) {
    const Vector<float> tail = bell[i] * t[i] * series[i];
    store(out + i * kLanes<float>, given(i) * (given(i) < 0.0f ? tail : 1.0f - tail));
  });
}

template <class T>
bool gelu(void* out_block, const void* const* inputs, Index count) {
  T* out = static_cast<T*>(out_block);
  const T* x = static_cast<const T*>(inputs[0]);
  if constexpr (Math<T>::kSingle) {
    constexpr int kGroup = 4;
    Index i = 0;
    for (; i + kGroup * kLanes<T> <= count; i += kGroup * kLanes<T>) gelu_each<kGroup>(out + i, x + i);
    map_rest(out + i, x + i, count - i, [](Vector<T> vector) {
      T lanes[kLanes<T>];
      store(lanes, vector);
      gelu_each<1>(lanes, lanes);
      return load(lanes);
    });
  } else {
    for (Index i = 0; i < count; ++i) out[i] = x[i] * (0.5 * __builtin_erfc(-x[i] * 0.7071067811865476));
  }
  return true;
}

}  // namespace
}  // namespace shunter
