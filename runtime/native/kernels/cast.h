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
  } else {
    return static_cast<To>(value);
  }
}

// Converts as much as the hardware's own float16 instructions can, and says how much that was.
template <class To, class From>
SHUNTER_INLINE Index cast_in_hardware([[maybe_unused]] To* out, [[maybe_unused]] const From* x,
                                      [[maybe_unused]] Index count) {
  Index i = 0;
  if constexpr (std::is_same_v<From, Half> && std::is_same_v<To, float>) {
    for (; kConvertsHalves && i + kLanes<float> <= count; i += kLanes<float>) store(out + i, load_halves(x + i));
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Half>) {
#if defined(__F16C__)
    for (; i + 8 <= count; i += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i),
                       _mm256_cvtps_ph(_mm256_loadu_ps(x + i), _MM_FROUND_TO_NEAREST_INT));
    }
#elif defined(__aarch64__) && SHUNTER_VECTOR_BYTES
    for (; i + 4 <= count; i += 4) vst1_u16(&out[i].bits, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(x + i))));
#endif
  }
  return i;
}

template <class To, class From>
bool cast(void* out_block, const void* const* inputs, Index count) {
  To* out = static_cast<To*>(out_block);
  const From* x = static_cast<const From*>(inputs[0]);
  for (Index i = cast_in_hardware(out, x, count); i < count; ++i) out[i] = convert<To>(x[i]);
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
