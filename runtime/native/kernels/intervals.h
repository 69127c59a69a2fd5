// Interval arithmetic on blocks of float32, for steps/bounds.h. Rounding never reverses an order, so the ends are
// computed just as the values are. A NaN at either end stands for a value that is not known, and may be NaN.
#pragma once

#include "kernels/math.h"

namespace shunter {
namespace {

struct Interval {
  float low, high;
};

constexpr float kUnknown = __builtin_nanf("");

// A NaN stays, at one end or the other.
SHUNTER_INLINE Interval sorted_ends(float a, float b) { return {a < b ? a : b, a < b ? b : a}; }
SHUNTER_INLINE float nan_unless_finite(float x) { return x - x; }

// Calls function(a, b) with each element's intervals. A rule of one input is given it twice.
template <auto kFunction, class End = float>
void interval_loop(Intervals out, const Intervals* inputs, Index count) {
  End *low = reinterpret_cast<End*>(out.low), *high = reinterpret_cast<End*>(out.high);
  const auto floats = [](const char* data) { return reinterpret_cast<const float*>(data); };
  const float *a_low = floats(inputs[0].low), *a_high = floats(inputs[0].high);
  const float *b_low = floats(inputs[1].low), *b_high = floats(inputs[1].high);
  SHUNTER_INDEPENDENT
  for (Index i = 0; i < count; ++i) {
    const auto result = kFunction(Interval{a_low[i], a_high[i]}, Interval{b_low[i], b_high[i]});
    low[i] = result.low;
    high[i] = result.high;
  }
}

// For these two, b is one number. A zero inside a would give NaN with an infinite factor, or over zero.
SHUNTER_INLINE Interval times_number(Interval a, Interval b) {
  return sorted_ends(a.low * b.low + nan_unless_finite(b.low), a.high * b.low);
}

SHUNTER_INLINE Interval over_number(Interval a, Interval b) {
  const Interval result = sorted_ends(a.low / b.low, a.high / b.low);
  return {b.low == 0 ? kUnknown : result.low, result.high};
}

// For an op whose extremes are among its results for the inputs' ends.
SHUNTER_INLINE Interval from_corners(float w, float x, float y, float z) {
  const Interval one = sorted_ends(w, x), other = sorted_ends(y, z);
  const float check = nan_unless_finite(w) + nan_unless_finite(x) + nan_unless_finite(y) + nan_unless_finite(z);
  return {sorted_ends(one.low, other.low).low + check, sorted_ends(one.high, other.high).high};
}

SHUNTER_INLINE Interval sum_bounds(Interval a, Interval b) {
  return from_corners(a.low + b.low, a.low + b.high, a.high + b.low, a.high + b.high);
}

SHUNTER_INLINE Interval difference_bounds(Interval a, Interval b) { return sum_bounds(a, {-b.high, -b.low}); }

SHUNTER_INLINE Interval product_bounds(Interval a, Interval b) {
  return from_corners(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high);
}

SHUNTER_INLINE Interval quotient_bounds(Interval a, Interval b) {
  const Interval result = from_corners(a.low / b.low, a.low / b.high, a.high / b.low, a.high / b.high);
  return {((b.low > 0) | (b.high < 0)) ? result.low : kUnknown, result.high};
}

SHUNTER_INLINE Interval magnitude_bounds(Interval a, Interval) {
  const Interval ends = sorted_ends(__builtin_fabsf(a.low), __builtin_fabsf(a.high));
  return {((a.low < 0) & (a.high > 0)) ? 0 : ends.low, ends.high};
}

// For the ends of a function that is monotone but for its error, which is a few units in the last place.
SHUNTER_INLINE Interval with_slack(Interval a, Interval) {
  constexpr float kRelative = 0x1p-16f, kAbsolute = 0x1p-120f;
  const Interval ends = sorted_ends(a.low, a.high);
  return {ends.low * (ends.low > 0 ? 1 - kRelative : 1 + kRelative) - kAbsolute,
          ends.high * (ends.high > 0 ? 1 + kRelative : 1 - kRelative) + kAbsolute};
}

// The inputs are a power's ends, and its base. Powers of positive numbers are monotone.
SHUNTER_INLINE Interval power_with_slack(Interval a, Interval base) {
  const Interval result = with_slack(a, a);
  return {((base.low > 0) & (base.low <= base.high)) ? result.low : kUnknown, result.high};
}

// A condition's low end says that it surely holds, and its high end that it may.
struct Verdict {
  bool low, high;
};

template <bool kOrEqual>
SHUNTER_INLINE Verdict is_above(Interval a, Interval b) {
  const bool is_known = (a.low <= a.high) & (b.low <= b.high);
  const bool surely = kOrEqual ? a.low >= b.high : a.low > b.high, maybe = kOrEqual ? a.high >= b.low : a.high > b.low;
  return {static_cast<bool>(is_known & surely), static_cast<bool>(!is_known | maybe)};
}

// x == x, or x != x, which is how NaN is tested for.
template <bool kEqual>
SHUNTER_INLINE Verdict equals_itself(Interval a, Interval) {
  const bool is_known = a.low <= a.high;
  return {kEqual && is_known, kEqual || !is_known};
}

void choose_intervals(Intervals out, const Intervals* inputs, Index count) {
  const auto floats = [](char* data) { return reinterpret_cast<float*>(data); };
  const auto* surely = reinterpret_cast<const Bool*>(inputs[0].low);
  const auto* maybe = reinterpret_cast<const Bool*>(inputs[0].high);
  const float *a_low = floats(inputs[1].low), *a_high = floats(inputs[1].high);
  const float *b_low = floats(inputs[2].low), *b_high = floats(inputs[2].high);
  float *low = floats(out.low), *high = floats(out.high);
  SHUNTER_INDEPENDENT
  for (Index i = 0; i < count; ++i) {
    const Interval a{a_low[i], a_high[i]}, b{b_low[i], b_high[i]};
    const Interval one{maybe[i] ? a.low : b.low, maybe[i] ? a.high : b.high};
    const Interval other{surely[i] ? a.low : b.low, surely[i] ? a.high : b.high};
    const bool is_known = (one.low <= one.high) & (other.low <= other.high);
    low[i] = is_known ? sorted_ends(one.low, other.low).low : kUnknown;
    high[i] = sorted_ends(one.high, other.high).high;
  }
}

void bound_products(Intervals out, const std::int32_t* dots, const float* units, float query_unit, float margin,
                    Index count) {
  float *low = reinterpret_cast<float*>(out.low), *high = reinterpret_cast<float*>(out.high);
  SHUNTER_INDEPENDENT
  for (Index i = 0; i < count; ++i) {
    const float unit = units[i] * query_unit, dot = static_cast<float>(dots[i]);
    low[i] = (dot - margin) * unit + nan_unless_finite(unit);
    high[i] = (dot + margin) * unit;
  }
}

constexpr IntervalKernels kIntervalKernels{.of_products = bound_products,
                                           .times_number = interval_loop<times_number>,
                                           .over_number = interval_loop<over_number>,
                                           .add = interval_loop<sum_bounds>,
                                           .subtract = interval_loop<difference_bounds>,
                                           .multiply = interval_loop<product_bounds>,
                                           .divide = interval_loop<quotient_bounds>,
                                           .abs = interval_loop<magnitude_bounds>,
                                           .widen = interval_loop<with_slack>,
                                           .widen_power = interval_loop<power_with_slack>,
                                           .greater = interval_loop<is_above<false>, Bool>,
                                           .greater_equal = interval_loop<is_above<true>, Bool>,
                                           .is_number = interval_loop<equals_itself<true>, Bool>,
                                           .is_nan = interval_loop<equals_itself<false>, Bool>,
                                           .where = choose_intervals};

}  // namespace
}  // namespace shunter
