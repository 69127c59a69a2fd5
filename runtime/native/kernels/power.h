// pow.
#pragma once

#include "kernels/division.h"
#include "kernels/loops.h"
#include "kernels/math.h"

namespace shunter {
namespace {

template <class T>
SHUNTER_INLINE T whole_power(T base, T exponent) {
  std::uint64_t result = 1, factor = static_cast<std::uint64_t>(base);
  for (; exponent != 0; exponent >>= 1, factor *= factor) {
    if (exponent & 1) result *= factor;
  }
  return static_cast<T>(result);
}

// log2 |base|, for a finite base that is not 0.
SHUNTER_INLINE double binary_logarithm(float base) {
  constexpr std::uint64_t kFraction = (std::uint64_t{1} << 52) - 1, kRootOfHalf = 0x3fe6a09e667f3bcd;
  // base = m 2^e with m from sqrt(1/2) to sqrt(2), as in Math::logarithm.
  const std::uint64_t shifted =
      bit_cast<std::uint64_t>(double{absolute(base)}) + (bit_cast<std::uint64_t>(1.0) - kRootOfHalf);
  const double e = bit_cast<double>(shifted >> 52 | bit_cast<std::uint64_t>(0x1p52)) - (0x1p52 + 1023);
  const double m = bit_cast<double>((shifted & kFraction) + kRootOfHalf), s = (m - 1) / (m + 1), t = s * s;
  const double series =
      1 + t * (1. / 3 + t * (1. / 5)) + t * t * t * (1. / 7 + t * (1. / 9) + t * t * (1. / 11 + t * (1. / 13)));
  return s * series * (2 * Math<double>::kLog2E) + e;
}

// With binary_logarithm, a power is within 1e-9 before it is rounded, so exact powers are exact.
SHUNTER_INLINE float power_of_two(double y) {
  constexpr double kRounder = Math<double>::kRounder;
  y = y < 200 ? y : 200, y = y > -200 ? y : -200;
  const double rounded = y + kRounder, r = (y - (rounded - kRounder)) * 0.6931471805599453, q = r * r;
  const double near_one = (1 + r + q * (1. / 2 + r * (1. / 6))) +
                          q * q * (1. / 24 + r * (1. / 120) + q * (1. / 720 + r * (1. / 5040) + q * (1. / 40320)));
  return static_cast<float>(near_one * bit_cast<double>(bit_cast<std::uint64_t>(rounded) << 52));
}

// `out` may be an input. The C library has the last word on zeros, infinities and NaN.
template <class Exponents>
void float_powers(float* out, const float* base, const Exponents& exponent, Index count) {
  constexpr Index kPiece = 128;
  for (Index start = 0; start < count; start += kPiece) {
    const Index size = smaller(kPiece, count - start);
    const auto is_special = [&](Index i) {
      const float x = absolute(base[i]), y = exponent[i];
      const bool is_whole = nearest_whole(y) == y, is_small = absolute(y) < 0x1p22f, is_finite = x < kInfinity<float>;
      return !((x > 0) & is_finite & is_small & ((base[i] > 0) | is_whole));
    };
    // In one loop, the chain of dependent steps is too long for the processor to overlap its turns.
    double logarithms[kPiece];
    float results[kPiece];
    for (Index i = 0; i < size; ++i) logarithms[i] = binary_logarithm(base[start + i]);
    for (Index i = 0; i < size; ++i) results[i] = power_of_two(exponent[start + i] * logarithms[i]);
    int needs_mending = 0, has_special = 0;
    for (Index i = 0; i < size; ++i) {
      const float x = base[start + i], y = exponent[start + i];
      needs_mending |= !((x > 0) & (x < kInfinity<float>) & (absolute(y) < 0x1p22f) & (y != 2));
    }
    for (Index i = 0; needs_mending && i < size; ++i) {
      const float x = base[start + i], y = exponent[start + i];
      const bool is_odd = nearest_whole(y * 0.5f) * 2 != y;
      results[i] = y == 2 ? x * x : ((x < 0) & is_odd) ? -results[i] : results[i];
      has_special |= is_special(start + i);
    }
    for (Index i = 0; has_special && i < size; ++i) {
      if (is_special(start + i)) results[i] = __builtin_powf(base[start + i], exponent[start + i]);
    }
    __builtin_memcpy(out + start, results, size * sizeof(float));
  }
}

// The exponents that are written most. False for any other.
template <class T>
bool simple_powers(T* out, const T* base, T exponent, Index count) {
  const auto each = [&](auto function) {
    SHUNTER_INDEPENDENT
    for (Index i = 0; i < count; ++i) out[i] = function(base[i]);
    return true;
  };
  if (exponent == 3) return each([](T x) { return x * x * x; });
  if (exponent == -1) return each([](T x) { return 1 / x; });
  if (exponent != T(0.5)) return false;
  return each([](T x) { return x == -kInfinity<T> ? -x : absolute(square_root(x)); });
}

template <class T, Numbers kNumbers = Numbers::kNone>
bool power(void* out_block, const void* const* inputs, Index count) {
  T* out = static_cast<T*>(out_block);
  const T* base = input<T>(inputs, 0);
  const Input<T, kNumbers, 1> exponent(inputs);
  if constexpr (kNumbers == Numbers::kAfterFirst) {
    if (simple_powers(out, base, exponent.number, count)) return true;
  }
  int not_squares = 0;
  for (Index i = 0; i < (exponent.kIsNumber ? 1 : count); ++i) not_squares |= exponent[i] != 2;
  if (!not_squares) {
    SHUNTER_INDEPENDENT
    SHUNTER_UNROLL_VECTORS
    for (Index i = 0; i < count; ++i) out[i] = static_cast<T>(base[i] * base[i]);
  } else if constexpr (std::is_same_v<T, float>) {
    if (kVectorBytes) float_powers(out, base, exponent, count);
    for (Index i = 0; !kVectorBytes && i < count; ++i) out[i] = __builtin_powf(base[i], exponent[i]);
  } else if constexpr (std::is_same_v<T, double>) {
    for (Index i = 0; i < count; ++i) out[i] = __builtin_pow(base[i], exponent[i]);
  } else {
    for (Index i = 0; i < count; ++i) {
      if (is_negative(exponent[i])) return false;
      out[i] = whole_power(base[i], exponent[i]);
    }
  }
  return true;
}

}  // namespace
}  // namespace shunter
