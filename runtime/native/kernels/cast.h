// Conversions between dtypes, as NumPy's astype does them.
#pragma once

#include "kernels/simd.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace shunter {
namespace {

SHUNTER_INLINE float half_to_float(Half half) {
  const std::uint32_t magnitude = (half.bits & 0x7fffu) << 13;
  const std::uint32_t finite = bit_cast<std::uint32_t>(bit_cast<float>(magnitude) * 0x1p112f);
  const std::uint32_t widened = magnitude >= 0x7c00u << 13 ? magnitude | 0x7f800000u : finite;
  return bit_cast<float>(widened | (half.bits & 0x8000u) << 16);
}

#if defined(__F16C__) || (defined(__aarch64__) && SHUNTER_VECTOR_BYTES)
constexpr bool kConvertsHalves = true;
#else
constexpr bool kConvertsHalves = false;
#endif

SHUNTER_INLINE Vector<float> load_halves(const Half* from) {
#if SHUNTER_VECTOR_BYTES == 64 && defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif SHUNTER_VECTOR_BYTES == 32 && defined(__F16C__)
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#elif SHUNTER_VECTOR_BYTES == 16 && defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
#else
  float lanes[kLanes<float>];
  for (int i = 0; i < kLanes<float>; ++i) lanes[i] = half_to_float(from[i]);
  return load(lanes);
#endif
}

// Whether store_halves does anything.
#if (SHUNTER_VECTOR_BYTES == 64 && defined(__AVX512F__)) || (SHUNTER_VECTOR_BYTES == 32 && defined(__F16C__)) || \
    (SHUNTER_VECTOR_BYTES == 16 && defined(__aarch64__))
constexpr bool kStoresHalves = true;
#else
constexpr bool kStoresHalves = false;
#endif

SHUNTER_INLINE void store_halves([[maybe_unused]] Half* to, [[maybe_unused]] Vector<float> x) {
#if SHUNTER_VECTOR_BYTES == 64 && defined(__AVX512F__)
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif SHUNTER_VECTOR_BYTES == 32 && defined(__F16C__)
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif SHUNTER_VECTOR_BYTES == 16 && defined(__aarch64__)
  vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(x)));
#endif
}

// From a double, because going through float would round twice.
SHUNTER_INLINE Half double_to_half(double value) {
  const std::uint64_t bits = bit_cast<std::uint64_t>(value);
  const double magnitude = __builtin_fabs(value);
  std::uint64_t half;
  if (!(magnitude < 65520)) {
    half = value == value ? 0x7c00 : 0x7e00;
  } else if (magnitude < 0x1p-14) {
    half = bit_cast<std::uint64_t>(magnitude + 0x1p28) & 0x7ff;  // the sum's last place is 2^-24
  } else {
    const std::uint64_t rebased = bit_cast<std::uint64_t>(magnitude) - (std::uint64_t{1023 - 15} << 52);
    half = (rebased + (std::uint64_t{1} << 41) - 1 + (rebased >> 42 & 1)) >> 42;
  }
  return {static_cast<std::uint16_t>(half | (bits >> 48 & 0x8000))};
}

template <class To, class From>
SHUNTER_INLINE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, Half>) {
    return convert<To>(half_to_float(value));
  } else if constexpr (std::is_same_v<From, Bool>) {
    return convert<To>(std::int32_t{value != 0});
  } else if constexpr (std::is_same_v<To, Bool>) {
    return value != 0;
  } else if constexpr (std::is_same_v<To, Half>) {
    return double_to_half(static_cast<double>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_same_v<To, std::uint64_t>) {
    constexpr From kTopBit = 0x1p63;
    const bool is_high = value >= kTopBit;
    return static_cast<To>(convert<std::int64_t>(is_high ? value - kTopBit : value)) ^ To { is_high } << 63;
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    // C++ leaves NaN and out-of-range values undefined; every set gives what x86 gives.
    using Wide = std::conditional_t<kIsOneOf<To, std::int64_t, std::uint32_t>, std::int64_t, std::int32_t>;
    constexpr From kLowest = static_cast<From>(std::numeric_limits<Wide>::min());
    return static_cast<To>(static_cast<Wide>(((value > kLowest) & (value < -kLowest)) ? value : kLowest));
#if defined(__SSE2__) && SHUNTER_VECTOR_BYTES && !defined(__AVX512DQ__)
  } else if constexpr (std::is_same_v<From, std::int64_t> && std::is_same_v<To, double>) {
    // These vectors have no instruction for it. Each half is put into a double's mantissa, and only their sum rounds.
    const std::uint64_t bits = static_cast<std::uint64_t>(value);
    const double high = bit_cast<double>((bits >> 32) ^ 0x4530000080000000) - (0x1p84 + 0x1p63 + 0x1p52);
    return high + bit_cast<double>((bits & 0xffffffff) | 0x4330000000000000);
#endif
  } else {
    return static_cast<To>(value);
  }
}

// Converts as much as it can with instructions that compilers do not find, and says how much that was.
template <class To, class From>
SHUNTER_INLINE Index cast_in_hardware([[maybe_unused]] To* out, [[maybe_unused]] const From* x,
                                      [[maybe_unused]] Index count) {
  Index i = 0;
  if constexpr (std::is_same_v<From, Half> && std::is_same_v<To, float>) {
    SHUNTER_UNROLL_VECTORS
    for (; kConvertsHalves && i + kLanes<float> <= count; i += kLanes<float>) store(out + i, load_halves(x + i));
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Half>) {
    SHUNTER_UNROLL_VECTORS
    for (; kStoresHalves && i + kLanes<float> <= count; i += kLanes<float>) store_halves(out + i, load(x + i));
  }
#if SHUNTER_VECTOR_BYTES == 32 && defined(__AVX2__)
  if constexpr (sizeof(From) == 1 && kIsOneOf<To, float, std::int32_t>) {
    SHUNTER_UNROLL_VECTORS
    for (; i + 8 <= count; i += 8) {
      __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(x + i));
      if constexpr (std::is_same_v<From, Bool>) bytes = _mm_min_epu8(bytes, _mm_set1_epi8(1));
      const __m256i words = std::is_signed_v<From> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes);
      store(out + i, __builtin_convertvector(bit_cast<Vector<std::int32_t>>(words), Vector<To>));
    }
  } else if constexpr (std::is_same_v<From, std::int64_t> && std::is_same_v<To, float>) {
    // Through a double's mantissa, as long as that holds them exactly.
    constexpr double kMiddle = 0x1.8p52;
    SHUNTER_UNROLL_VECTORS
    for (; i + 4 <= count; i += 4) {
      const Vector<std::int64_t> shifted = load(x + i) + bit_cast<std::int64_t>(kMiddle);
      if (!_mm256_testz_si256(bit_cast<__m256i>(shifted ^ bit_cast<std::int64_t>(0x1p52)),
                              _mm256_set1_epi64x(~0ull << 52)))
        break;
      _mm_storeu_ps(out + i, _mm256_cvtpd_ps(bit_cast<__m256d>(shifted) - kMiddle));
    }
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, std::int8_t>) {
    const auto low_bytes = [&](Index at) {
      return _mm256_and_si256(_mm256_cvttps_epi32(_mm256_loadu_ps(x + at)), _mm256_set1_epi32(0xff));
    };
    for (; i + 32 <= count; i += 32) {
      const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(low_bytes(i), low_bytes(i + 8)),
                                                _mm256_packus_epi32(low_bytes(i + 16), low_bytes(i + 24)));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i),
                          _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
  }
#endif
  return i;
}

template <class To, class From>
bool cast(void* out_block, const void* const* inputs, Index count) {
  To* out = static_cast<To*>(out_block);
  const From* x = static_cast<const From*>(inputs[0]);
  Index i = cast_in_hardware(out, x, count);
  if constexpr (std::is_floating_point_v<To> && kIsOneOf<From, float, double, std::int32_t, std::int64_t>) {
    SHUNTER_UNROLL_VECTORS
    for (; i < count; ++i) out[i] = convert<To>(x[i]);
  }
  for (; i < count; ++i) out[i] = convert<To>(x[i]);
  return true;
}

template <class T>
constexpr bool kIsUnsigned = std::is_unsigned_v<T> && !std::is_same_v<T, Bool>;

// Where a sign makes no difference to the bits, the signed type's kernel serves.
template <class To, class From>
constexpr BlockKernel cast_kernel() {
  if constexpr (kIsUnsigned<To> && (std::is_integral_v<From> || sizeof(To) < 4)) {
    return cast_kernel<IntegerLike<To>, From>();
  } else if constexpr (kIsUnsigned<From> && std::is_integral_v<To> && sizeof(To) <= sizeof(From)) {
    return cast<To, IntegerLike<From>>;
  } else {
    return cast<To, From>;
  }
}

// `kernel_for` is given a value of each dtype's type.
template <class KernelFor>
constexpr ElementwiseKernel for_each_dtype(const char* kernel_name, KernelFor kernel_for) {
#define SHUNTER_ENTRY(dtype, name, T) kernel_for(T{}),
  return {kernel_name, {SHUNTER_DTYPES(SHUNTER_ENTRY)}};
#undef SHUNTER_ENTRY
}

template <class To>
constexpr ElementwiseKernel cast_to(const char* name) {
  return for_each_dtype(name, []<class From>(From) { return cast_kernel<To, From>(); });
}

}  // namespace
}  // namespace shunter
