// Windows over images whose channels are contiguous. The lanes run along the channels.
#pragma once

#include "kernels/copy.h"
#include "kernels/fold.h"

namespace shunter {
namespace {

// For rows of a few vectors, where memcpy would spend most of its time on choosing a method.
void copy_short_rows(Matrix to, Matrix from, Index rows, Index bytes) {
  constexpr Index kStep = kLanes<char>;
  for (Index row = 0; row < rows; ++row, to.data += to.row_stride, from.data += from.row_stride) {
    if (kStep == 1 || bytes < kStep) {
      __builtin_memcpy(to.data, from.data, bytes);
      continue;
    }
    Index at = 0;
    for (; at + 4 * kStep <= bytes; at += 4 * kStep) {
      SHUNTER_UNROLL
      for (int i = 0; i < 4; ++i) store(to.data + at + i * kStep, load(from.data + at + i * kStep));
    }
    for (; at < bytes; at += kStep) {
      const Index start = smaller(at, bytes - kStep);
      store(to.data + start, load(from.data + start));
    }
  }
}

// Several windows at once, so that each weight is loaded once for all of them.
template <class T, WindowFold kHow, int kWindows, int kVectors, bool kIsPartial>
SHUNTER_INLINE void window_tile(const WindowRun& p, Index window, Index channel) {
  constexpr T kLowest = std::is_floating_point_v<T> ? -kInfinity<T> : std::numeric_limits<T>::lowest();
  const Index lanes = p.channels - channel;
  const auto read = [&](const char* start, int v) __attribute__((always_inline)) {
    const T* from = reinterpret_cast<const T*>(start) + channel + v * kLanes<T>;
    return kIsPartial ? load_first(from, lanes, T{}) : load(from);
  };
  Vector<T> totals[kWindows][kVectors];
  SHUNTER_UNROLL
  for (int i = 0; i < kWindows * kVectors; ++i) {
    totals[i / kVectors][i % kVectors] = splat(kHow == kLargestTap ? kLowest : T{});
  }
  for (const Tap* next = p.taps; next < p.taps + p.tap_count; ++next) {
    const Tap tap = *next;
    SHUNTER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vector<T> weight = kHow == kWeightedTaps ? read(tap.weights, v) : Vector<T>{};
      SHUNTER_UNROLL
      for (int w = 0; w < kWindows; ++w) {
        const Vector<T> x = read(tap.values + (window + w) * p.stride, v);
        Vector<T>& total = totals[w][v];
        total = kHow == kWeightedTaps ? total + x * weight : kHow == kSumOfTaps ? total + x : maximum(total, x);
      }
    }
  }
  SHUNTER_UNROLL
  for (int i = 0; i < kWindows * kVectors; ++i) {
    T* out = static_cast<T*>(p.out) + (window + i / kVectors) * p.channels + channel + i % kVectors * kLanes<T>;
    if constexpr (kIsPartial) {
      store_first(out, totals[i / kVectors][i % kVectors], lanes);
    } else {
      store(out, totals[i / kVectors][i % kVectors]);
    }
  }
}

template <class T, WindowFold kHow, int kWindows>
SHUNTER_INLINE void window_channels(const WindowRun& p, Index window) {
  constexpr int kVectors = kWindows == 1 ? 4 : 2;
  Index channel = 0;
  for (; channel + kVectors * kLanes<T> <= p.channels; channel += kVectors * kLanes<T>) {
    window_tile<T, kHow, kWindows, kVectors, false>(p, window, channel);
  }
  for (; channel + kLanes<T> <= p.channels; channel += kLanes<T>) {
    window_tile<T, kHow, kWindows, 1, false>(p, window, channel);
  }
  if constexpr (kLanes<T> != 1) {
    if (channel < p.channels) window_tile<T, kHow, kWindows, 1, true>(p, window, channel);
  }
}

template <class T, WindowFold kHow>
void fold_windows(const WindowRun& p) {
  constexpr int kTogether = 4;
  Index window = 0;
  for (; window + kTogether <= p.windows; window += kTogether) window_channels<T, kHow, kTogether>(p, window);
  for (; window < p.windows; ++window) window_channels<T, kHow, 1>(p, window);
}

}  // namespace
}  // namespace shunter
