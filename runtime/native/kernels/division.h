// Rounding to whole numbers, and division that rounds down, with NumPy's results in every special case.
#pragma once

#include "kernels/simd.h"

#if defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"  // Some of these divisions have no vector form.
#endif

namespace shunter {
namespace {

template <class T>
SHUNTER_INLINE bool is_negative(T x) {
  return std::is_signed_v<T> && x < T{};
}

template <class T>
SHUNTER_INLINE T absolute(T x) {
  if constexpr (std::is_same_v<T, float>) return __builtin_fabsf(x);
  if constexpr (std::is_same_v<T, double>) return __builtin_fabs(x);
  return static_cast<T>(is_negative(x) ? -x : x);
}

SHUNTER_INLINE float signed_like(float x, float sign) { return __builtin_copysignf(x, sign); }
SHUNTER_INLINE double signed_like(double x, double sign) { return __builtin_copysign(x, sign); }

SHUNTER_INLINE float square_root(float x) { return __builtin_sqrtf(x); }
SHUNTER_INLINE double square_root(double x) { return __builtin_sqrt(x); }

// From here on, every float is a whole number.
template <class T>
constexpr T kAllWhole = sizeof(T) == 4 ? 0x1p23 : 0x1p52;

#if defined(__SSE4_1__) || defined(__aarch64__)
SHUNTER_INLINE float nearest_whole(float x) { return __builtin_rintf(x); }
SHUNTER_INLINE double nearest_whole(double x) { return __builtin_rint(x); }
SHUNTER_INLINE float rounded_down(float x) { return __builtin_floorf(x); }
SHUNTER_INLINE double rounded_down(double x) { return __builtin_floor(x); }
#else
// By adding, since SSE2 has no instruction for it.
template <class T>
SHUNTER_INLINE T nearest_whole(T x) {
  const T size = absolute(x);
  return signed_like(size < kAllWhole<T> ? size + kAllWhole<T> - kAllWhole<T> : size, x);
}

template <class T>
SHUNTER_INLINE T rounded_down(T x) {
  const T nearest = nearest_whole(x);
  return nearest > x ? nearest - 1 : nearest;
}
#endif

template <class T>
struct Division {
  T quotient, remainder;
};

template <class T>
SHUNTER_INLINE Division<T> divide_integers(T a, T b) {
  // The processor traps on a divisor of 0, and on the lowest integer over -1.
  const bool negates = is_negative(b) & (b == T(-1));
  const T divisor = ((b == 0) | negates) ? T{1} : b;
  // Vectors cannot divide integers, but a double holds the quotient of narrow ones closely enough.
  const T toward_zero = sizeof(T) <= 4 ? static_cast<T>(static_cast<double>(a) / divisor) : static_cast<T>(a / divisor);
  const T rest = static_cast<T>(a - toward_zero * divisor);
  const bool is_high = (rest != 0) & (is_negative(rest) != is_negative(b));
  return {static_cast<T>(b == 0 ? 0 : negates ? -a : toward_zero - is_high), static_cast<T>(is_high ? rest + b : rest)};
}

// `rest` is fmod(a, b).
template <class T>
SHUNTER_INLINE Division<T> divide_floats(T a, T b, T rest) {
  const bool is_high = (rest != 0) & ((rest < 0) != (b < 0));
  const T almost_whole = (a - rest) / b - (is_high ? T{1} : T{0}), below = rounded_down(almost_whole);
  const T whole = almost_whole - below > T(0.5) ? below + 1 : below, plain = a / b;
  return {b == 0              ? plain
          : almost_whole == 0 ? signed_like(T{0}, plain)
                              : whole,
          rest == 0 ? signed_like(T{0}, b)
          : is_high ? rest + b
                    : rest};
}

#if defined(__FMA__) || defined(__aarch64__)
constexpr bool kHasFusedMultiplyAdd = true;
#else
constexpr bool kHasFusedMultiplyAdd = false;
#endif

// fmod, for a finite divisor and a quotient under half of kAllWhole. The product is not rounded, so this is exact.
template <class T>
SHUNTER_INLINE T quick_fmod(T a, T b) {
  const T dividend = absolute(a), divisor = absolute(b), whole = nearest_whole(dividend / divisor);
  T rest;
  if constexpr (sizeof(T) == 8) {
    rest = __builtin_fma(-whole, divisor, dividend);
  } else if constexpr (kHasFusedMultiplyAdd) {
    rest = __builtin_fmaf(-whole, divisor, dividend);
  } else {
    rest = static_cast<T>(dividend - static_cast<double>(whole) * divisor);
  }
  return signed_like(rest < 0 ? rest + divisor : rest, a);
}

template <class T>
SHUNTER_INLINE bool suit_quick_fmod(const T* a, const T* b, Index count) {
  if (sizeof(T) == 8 && !kHasFusedMultiplyAdd) return false;
  IntegerLike<T> unsuited = 0;
  for (Index i = 0; i < count; ++i) {
    const T dividend = absolute(a[i]), divisor = absolute(b[i]);
    unsuited |= !((dividend < divisor * (kAllWhole<T> / 2)) & (divisor < kInfinity<T>));
  }
  return !unsuited;
}

template <class T, bool kGivesRemainder>
bool floor_divide(void* out_block, const void* const* inputs, Index count) {
  T* out = static_cast<T*>(out_block);
  const T *a = static_cast<const T*>(inputs[0]), *b = static_cast<const T*>(inputs[1]);
  constexpr auto wanted = [](Division<T> both) { return kGivesRemainder ? both.remainder : both.quotient; };
  if constexpr (std::is_integral_v<T>) {
    SHUNTER_INDEPENDENT
    for (Index i = 0; i < count; ++i) out[i] = wanted(divide_integers(a[i], b[i]));
  } else {
    constexpr Index kPiece = 256;  // so that one odd pair sends only a few others to the library
    for (Index start = 0; start < count; start += kPiece) {
      const Index end = smaller(count, start + kPiece);
      if (suit_quick_fmod(a + start, b + start, end - start)) {
        SHUNTER_INDEPENDENT
        for (Index i = start; i < end; ++i) out[i] = wanted(divide_floats(a[i], b[i], quick_fmod(a[i], b[i])));
        continue;
      }
      for (Index i = start; i < end; ++i) {
        out[i] = wanted(divide_floats(a[i], b[i], static_cast<T>(__builtin_fmod(a[i], b[i]))));
      }
    }
  }
  return true;
}

// Integers over one number. A positive one's reciprocal is multiplied by, as compilers do with constants.
template <class T, bool kGivesRemainder>
bool floor_divide_by_number(void* out_block, const void* const* inputs, Index count) {
  using Unsigned = std::make_unsigned_t<T>;
  using Wide = std::conditional_t<sizeof(T) == 4, std::uint64_t, unsigned __int128>;
  constexpr int kBits = 8 * sizeof(T);
  T* out = static_cast<T*>(out_block);
  const T *a = static_cast<const T*>(inputs[0]), b = *static_cast<const T*>(inputs[1]);
  if (b < 2 || count < 16) {
    for (Index i = 0; i < count; ++i) {
      const Division<T> both = divide_integers(a[i], b);
      out[i] = kGivesRemainder ? both.remainder : both.quotient;
    }
    return true;
  }
  // Rounded up, it is off by under 2^-(shift + 1) of the dividend's range, and so by less than 1 / b.
  const int shift = 63 - __builtin_clzll(static_cast<std::uint64_t>(b - 1));
  const Unsigned reciprocal = static_cast<Unsigned>((Wide{1} << (kBits + shift)) / static_cast<Unsigned>(b)) + 1;
  SHUNTER_INDEPENDENT
  for (Index i = 0; i < count; ++i) {
    const T sign = a[i] >> (kBits - 1);  // floor(a / b) is ~(~a / b) for a negative a
    const Unsigned high = static_cast<Unsigned>(Wide{static_cast<Unsigned>(a[i] ^ sign)} * reciprocal >> kBits);
    const T quotient = static_cast<T>(high >> shift) ^ sign;
    out[i] = kGivesRemainder ? a[i] - quotient * b : quotient;
  }
  return true;
}

}  // namespace
}  // namespace shunter
