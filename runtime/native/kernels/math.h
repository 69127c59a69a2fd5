// Transcendental functions on vectors, good to a few units in the last place.
// Coefficients that are fractions come from Taylor series, and the others are minimax fits.
#pragma once

#include "kernels/simd.h"

namespace shunter {
namespace {

// erfc(x) is exp(-x²) t times this polynomial in t = 1 / (1 + 0.4 x), from its lowest power.
constexpr int kErfcTerms = 9;
constexpr double kErfcSeries[kErfcTerms] = {2.256406338e-1, 2.263342825e-1,  2.026612045e-1,
                                            1.903832356e-1, 8.678572572e-2,  7.784579674e-2,
                                            9.278114503e-2, -1.445500886e-1, 4.211813054e-2};

template <class T>
struct Math {
  using V = Vector<T>;
  using I = IntegerLike<T>;
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissaBits = kSingle ? 23 : 52;
  static constexpr I kBias = kSingle ? 127 : 1023;
  static constexpr I kSignBit = std::numeric_limits<I>::min();
  // Adding this rounds to an integer, and leaves the integer plus the exponent's bias in the low bits.
  static constexpr T kRounder = T(1.5) * T(I{1} << kMantissaBits) + kBias;
  // ln 2 in two parts, the first short enough that its product with an exponent is exact.
  static constexpr T kLn2High = kSingle ? 0x1.62e4p-1 : 0x1.62e42fee00000p-1;
  static constexpr T kLn2Low = kSingle ? 1.4286068203094173e-6 : 1.9082149292705877e-10;
  static constexpr T kLog2E = 1.4426950408889634;

  SHUNTER_INLINE static V constant(double value) { return splat(static_cast<T>(value)); }
  SHUNTER_INLINE static Bits<T> bits(V x) { return bit_cast<Bits<T>>(x); }
  SHUNTER_INLINE static V abs(V x) { return bit_cast<V>(bits(x) & ~kSignBit); }
  SHUNTER_INLINE static V with_sign_of(V magnitude, V x) { return bit_cast<V>(bits(magnitude) | (bits(x) & kSignBit)); }
  // A NaN passes through both.
#if SHUNTER_VECTOR_BYTES == 32 && defined(__AVX2__)  // where GCC would compare and blend
  SHUNTER_INLINE static V at_most(V x, double bound) {
    if constexpr (kSingle) return _mm256_min_ps(constant(bound), x);
    if constexpr (!kSingle) return _mm256_min_pd(constant(bound), x);
  }
  SHUNTER_INLINE static V at_least(V x, double bound) {
    if constexpr (kSingle) return _mm256_max_ps(constant(bound), x);
    if constexpr (!kSingle) return _mm256_max_pd(constant(bound), x);
  }
#else
  SHUNTER_INLINE static V at_most(V x, double bound) { return constant(bound) < x ? constant(bound) : x; }
  SHUNTER_INLINE static V at_least(V x, double bound) { return constant(bound) > x ? constant(bound) : x; }
#endif

  // Of every other coefficient, from the first on.
  template <class... Rest>
  SHUNTER_INLINE static V alternate_terms(V square, double lowest, double = 0, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
      return constant(lowest);
    } else {
      return alternate_terms(square, rest...) * square + constant(lowest);
    }
  }

  // A long one is two chains, of the even and the odd terms, since each step has to wait for the one before it.
  template <class... Rest>
  SHUNTER_INLINE static V polynomial(V x, double lowest, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
      return constant(lowest);
    } else if constexpr (sizeof...(rest) >= 8) {
      const auto higher = [x](double first, auto... others) __attribute__((always_inline)) {
        return alternate_terms(x * x, others...) * x + alternate_terms(x * x, first, others...);
      };
      return higher(rest...) * x + constant(lowest);
    } else {
      return polynomial(x, rest...) * x + constant(lowest);
    }
  }

  SHUNTER_INLINE static V power_of_two(V rounded) { return bit_cast<V>(bits(rounded) << kMantissaBits); }

  // x = n ln 2 + remainder, with `rounded` holding n + kRounder.
  struct Reduced {
    V rounded, remainder;
  };

  SHUNTER_INLINE static Reduced reduce(V x) {
    const V rounded = x * kLog2E + kRounder;
    const V n = rounded - kRounder;
    return {rounded, x - n * kLn2High - n * kLn2Low};
  }

  // (exp(r) - 1) / r for a remainder.
  SHUNTER_INLINE static V exp_slope(V r) {
    if constexpr (kSingle) {
      return polynomial(r, 1, 4.999999815e-1, 1.666654361e-1, 4.166719984e-2, 8.366522017e-3, 1.388252677e-3);
    } else {
      return polynomial(r, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
                        1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
    }
  }

  // For softmax: x <= 0, and what would be subnormal (and slow) is 0.
  SHUNTER_INLINE static V exp_nonpositive(V x) {
    const auto [rounded, r] = reduce(x);
    V near_one;
    if constexpr (kSingle) {
      near_one = polynomial(r, 1, 1, 4.999923142e-1, 1.666711461e-1, 4.189016802e-2, 8.312528857e-3);
    } else {
      near_one = exp_slope(r) * r + T(1);
    }
    return x < constant(kSingle ? -87 : -708) ? V{} : near_one * power_of_two(rounded);
  }

  template <bool kOfBaseTwo>
  SHUNTER_INLINE static V logarithm(V x) {
    constexpr T kSmallestNormal = std::numeric_limits<T>::min();
    const auto subnormal = x < kSmallestNormal;
    // x = m 2^e with m from sqrt(1/2) to sqrt(2); then ln m = 2 atanh((m - 1) / (m + 1)).
    const Bits<T> normal = bits(subnormal ? x * T(I{1} << kMantissaBits) : x);
    const Bits<T> exponent = (normal - bits(constant(0.7071067811865476))) >> kMantissaBits;
    const V m = bit_cast<V>(normal - (exponent << kMantissaBits));
    const V e = bit_cast<V>(exponent + bits(splat(kRounder))) - kRounder - (subnormal ? constant(kMantissaBits) : V{});
    const V s = (m - T(1)) / (m + T(1));
    V series;
    if constexpr (kSingle) {
      series = polynomial(s * s, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9);
    } else {
      series = polynomial(s * s, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19);
    }
    const V finite = kOfBaseTwo ? s * series * kLog2E + e : e * kLn2High + (s * series + e * kLn2Low);
    const V not_positive = x == T(0) ? splat(-kInfinity<T>) : constant(__builtin_nan(""));
    return x > T(0) ? (x < kInfinity<T> ? finite : x) : not_positive;
  }

  SHUNTER_INLINE static V log(V x) { return logarithm<false>(x); }
  SHUNTER_INLINE static V log2(V x) { return logarithm<true>(x); }

  // The second term makes up for what rounding 1 + x has lost.
  SHUNTER_INLINE static V log1p(V x) {
    const V sum = x + T(1), lost = (x - (sum - T(1))) / sum;
    return x == T(0) ? x : log(sum) + (lost == lost ? lost : V{});
  }

  // x * 2^n, for a mantissa x and a whole number n.
  SHUNTER_INLINE static V ldexp(V x, V n) {
    const V bounded = at_least(at_most(n, 3 * kBias / 2), -3 * kBias / 2), half = bounded * T(0.5) + kRounder;
    return x * power_of_two(half) * power_of_two(bounded - (half - kRounder) + kRounder);
  }

  template <class Function>
  SHUNTER_INLINE static V each_lane(V x, Function function) {
    T lanes[kLanes<T>];
    store(lanes, x);
    for (T& lane : lanes) lane = function(lane);
    return load(lanes);
  }

  template <class... Parts>
  SHUNTER_INLINE static V minus_multiples(V x, V n, Parts... parts) {
    ((x -= n * T(parts)), ...);
    return x;
  }

  template <bool kCosine>
  [[gnu::noinline]] static V sine_by_library(V x) {
    return each_lane(x, [](T lane) { return static_cast<T>(kCosine ? __builtin_cos(lane) : __builtin_sin(lane)); });
  }

  // x = n pi/2 + r. All parts of pi/2 but the last are so short that their products with n are exact, until x is large.
  template <bool kCosine>
  SHUNTER_INLINE static V sine(V x) {
    const V rounded = x * T(0.6366197723675814) + kRounder, n = rounded - kRounder;
    const V r = kSingle ? minus_multiples(x, n, 0x1.92p+0, 0x1.ep-12, 0x1.b4p-16, 0x1.44p-24, 0x1.0b4612p-34)
                        : minus_multiples(x, n, 0x1.921fb544p+0, 0x1.0b4611a6p-34, 0x1.3198a2e037073p-69);
    V odd, even;
    if constexpr (kSingle) {
      odd = polynomial(r * r, 1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880);
      even = polynomial(r * r, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800);
    } else {
      odd = polynomial(r * r, 1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800,
                       -1. / 1307674368000, 1. / 355687428096000);
      even = polynomial(r * r, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600,
                        -1. / 87178291200, 1. / 20922789888000);
    }
    const Bits<T> quarter = bits(rounded) - (kBias - kCosine);
    const V result = bit_cast<V>(bits((quarter & 1) != 0 ? even : odd * r) ^ (quarter & 2) << (8 * sizeof(T) - 2));
    const auto is_large = abs(x) > T(kSingle ? 1e5 : 1.6e6);
    if (any_lane<T>(is_large)) [[unlikely]]
      return is_large ? sine_by_library<kCosine>(x) : result;
    return result;
  }

  SHUNTER_INLINE static V sin(V x) { return sine<false>(x); }
  SHUNTER_INLINE static V cos(V x) { return sine<true>(x); }

  // By symmetry the slope is at most 1. Above tan(pi/8), the series takes the angle's distance from pi/4.
  SHUNTER_INLINE static V atan2(V y, V x) {
    constexpr T kPi = 3.141592653589793;
    const auto is_steep = abs(y) > abs(x);
    const V rise = is_steep ? abs(x) : abs(y), run = is_steep ? abs(y) : abs(x);
    const V slope = rise == run ? (run == T(0) ? V{} : constant(1)) : rise / run;
    const auto is_far = slope > T(0.41421356237309503);
    const V t = is_far ? (slope - T(1)) / (slope + T(1)) : slope;
    V series{};
    SHUNTER_UNROLL
    for (int term = kSingle ? 8 : 19; term >= 0; --term) series = constant(1. / (2 * term + 1)) - series * (t * t);
    const V low = series * t + (is_far ? splat(kPi / 4) : V{}), acute = is_steep ? kPi / 2 - low : low;
    return with_sign_of(abs(bits(x) < 0 ? kPi - acute : acute), y);
  }

  SHUNTER_INLINE static V erfc_of_positive(V x) {
    const V t = T(1) / (x * T(0.4) + T(1));
    V series = constant(kErfcSeries[kErfcTerms - 1]);
    SHUNTER_UNROLL
    for (int term = kErfcTerms - 2; term >= 0; --term) series = series * t + constant(kErfcSeries[term]);
    return exp_nonpositive(-x * x) * t * series;
  }

  SHUNTER_INLINE static V erf(V x) {
    if constexpr (kSingle) {
      const V near_zero = x * polynomial(x * x, 1.128379122, -3.761232616e-1, 1.128017984e-1, -2.671130271e-2,
                                         4.917540434e-3, -5.631373599e-4);
      return abs(x) < T(1) ? near_zero : with_sign_of(T(1) - erfc_of_positive(abs(x)), x);
    } else {
      return each_lane(x, [](T lane) { return __builtin_erf(lane); });
    }
  }
};

}  // namespace
}  // namespace shunter
