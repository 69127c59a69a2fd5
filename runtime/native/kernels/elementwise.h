// Elementwise kernels over contiguous blocks: one line for each op, in kElementwise.
// Only the dtypes that are computed in have them: float16, say, is first converted. Integers wrap (-fwrapv).
#pragma once

#include "kernels/cast.h"
#include "kernels/copy.h"
#include "kernels/division.h"
#include "kernels/math.h"

namespace shunter {
namespace {

template <class T>
SHUNTER_INLINE const T* input(const void* const* inputs, int position) {
  return static_cast<const T*>(inputs[position]);
}

// Gives how many elements it has done. With AVX2, compilers take twice as many instructions to narrow masks to bytes.
template <class Function, class T>
SHUNTER_INLINE Index compare_vectors([[maybe_unused]] Bool* out, [[maybe_unused]] const T* a,
                                     [[maybe_unused]] const T* b, [[maybe_unused]] Index count) {
  Index i = 0;
#if SHUNTER_VECTOR_BYTES == 32 && defined(__AVX2__)
  const auto mask = [&](Index at) { return bit_cast<__m256i>(Function{}(load(a + at), load(b + at))); };
  const auto eight = [&](Index at) {
    if constexpr (sizeof(T) == 4) return mask(at);
    return _mm256_permute4x64_epi64(_mm256_packs_epi32(mask(at), mask(at + 4)), 0xd8);
  };
  for (; i + 32 <= count; i += 32) {
    // Each half of a vector is packed by itself, so groups of four have to be put in order again.
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(eight(i), eight(i + 8)),
                                             _mm256_packs_epi32(eight(i + 16), eight(i + 24)));
    const __m256i ordered = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i), _mm256_and_si256(ordered, _mm256_set1_epi8(1)));
  }
#endif
  return i;
}

// Plain loops, which the compiler vectorizes for this set. Unary ops are given their input twice.
template <class Function, int kArity, bool kCompares, class T>
bool loop(void* out_block, const void* const* inputs, Index count) {
  using Out = std::conditional_t<kCompares, Bool, T>;
  Out* out = static_cast<Out*>(out_block);
  const T *a = input<T>(inputs, 0), *b = input<T>(inputs, kArity - 1);
  Index done = 0;
  if constexpr (kCompares && sizeof(T) >= 4) done = compare_vectors<Function>(out, a, b, count);
  SHUNTER_INDEPENDENT
  for (Index i = done; i < count; ++i) {
    if constexpr (std::is_same_v<T, Bool>) {
      out[i] = Function{}(std::int8_t{a[i] != 0}, std::int8_t{b[i] != 0}) != 0;
    } else {
      out[i] = static_cast<Out>(Function{}(a[i], b[i]));
    }
  }
  return true;
}

template <class T>
constexpr bool kIsComputedInteger = kIsOneOf<T, std::int8_t, std::int32_t, std::int64_t, std::uint64_t>;
template <class T>
constexpr bool kIsComputedNumber = kIsComputedInteger<T> || std::is_floating_point_v<T>;
template <class T>
constexpr bool kIsComputed = kIsComputedNumber<T> || std::is_same_v<T, Bool>;

// The last argument names the kernel for a type T, of which `kHas` holds.
#define SHUNTER_KERNELS(name, kHas, ...)               \
  for_each_dtype(name, []<class T>(T) -> BlockKernel { \
    if constexpr (kHas<T>) return __VA_ARGS__;         \
    return nullptr;                                    \
  })

template <int kArity, bool kCompares = false, class F>
constexpr ElementwiseKernel any_dtype(const char* name, F) {
  return SHUNTER_KERNELS(name, kIsComputed, loop<F, kArity, kCompares, T>);
}

template <class T>
constexpr bool kHasBits = kIsComputed<T> && std::is_integral_v<T>;

template <class F>
constexpr ElementwiseKernel bitwise(const char* name, F) {
  return SHUNTER_KERNELS(name, kHasBits, loop<F, 2, false, T>);
}

template <class F>
constexpr ElementwiseKernel shift(const char* name, F) {
  return SHUNTER_KERNELS(name, kIsComputedInteger, loop<F, 2, false, T>);
}

template <class F>
constexpr ElementwiseKernel comparison(const char* name, F function) {
  return any_dtype<2, true>(name, function);
}

template <int kArity, class F>
constexpr ElementwiseKernel floats_only(const char* name, F) {
  return SHUNTER_KERNELS(name, std::is_floating_point_v, loop<F, kArity, false, T>);
}

template <class Function, class T>
bool streaming_loop(void* out_block, const void* const* inputs, Index count) {
  T* out = static_cast<T*>(out_block);
  const T *a = input<T>(inputs, 0), *b = input<T>(inputs, 1);
  Index i = 0;
  for (const Index head = before_a_line(out, count); i < head; ++i) out[i] = Function{}(a[i], b[i]);
  for (; i + kLanes<T> <= count; i += kLanes<T>) store_past_caches(out + i, Function{}(load(a + i), load(b + i)));
  for (; i < count; ++i) out[i] = Function{}(a[i], b[i]);
  return true;
}

// For the ops that are so quick that a pass through scratch would show.
template <bool kFloatsOnly = false, class F>
constexpr ElementwiseKernel arithmetic(const char* name, F function) {
  ElementwiseKernel kernel{};
  if constexpr (kFloatsOnly) {
    kernel = floats_only<2>(name, function);
  } else {
    kernel = any_dtype<2>(name, function);
  }
  kernel.streaming[kFloat32] = streaming_loop<F, float>;
  kernel.streaming[kFloat64] = streaming_loop<F, double>;
  return kernel;
}

template <class T, Vector<T> (*kFunction)(Vector<T>)>
bool map(void* out, const void* const* inputs, Index count) {
  map_vectors(static_cast<T*>(out), input<T>(inputs, 0), count,
              [](Vector<T> x) __attribute__((always_inline)) { return kFunction(x); });
  return true;
}

template <class T, Vector<T> (*kFunction)(Vector<T>, Vector<T>)>
bool map_pairs(void* out_block, const void* const* inputs, Index count) {
  T* out = static_cast<T*>(out_block);
  const T *a = input<T>(inputs, 0), *b = input<T>(inputs, 1);
  Index i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) store(out + i, kFunction(load(a + i), load(b + i)));
  if (const Index rest = count - i) {
    store_first(out + i, kFunction(load_first(a + i, rest, T{1}), load_first(b + i, rest, T{1})), rest);
  }
  return true;
}

constexpr ElementwiseKernel slow(ElementwiseKernel kernel) {
  kernel.is_slow = true;
  return kernel;
}

#define SHUNTER_MATH(name) slow(SHUNTER_KERNELS(#name, std::is_floating_point_v, map<T, Math<T>::name>))

template <class T>
bool power(void* out_block, const void* const* inputs, Index count) {
  T* out = static_cast<T*>(out_block);
  const T *base = input<T>(inputs, 0), *exponent = input<T>(inputs, 1);
  int not_squares = 0;
  for (Index i = 0; i < count; ++i) not_squares |= exponent[i] != 2;
  if (!not_squares) {
    for (Index i = 0; i < count; ++i) out[i] = static_cast<T>(base[i] * base[i]);
    return true;
  }
  for (Index i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      out[i] = __builtin_powf(base[i], exponent[i]);
    } else if constexpr (std::is_same_v<T, double>) {
      out[i] = __builtin_pow(base[i], exponent[i]);
    } else {
      if (is_negative(exponent[i])) return false;
      std::uint64_t result = 1, factor = static_cast<std::uint64_t>(base[i]);
      for (T rest = exponent[i]; rest != 0; rest >>= 1, factor *= factor) {
        if (rest & 1) result *= factor;
      }
      out[i] = static_cast<T>(result);
    }
  }
  return true;
}

template <class T>
bool where(void* out_block, const void* const* inputs, Index count) {
  T* out = static_cast<T*>(out_block);
  const Bool* condition = input<Bool>(inputs, 0);
  const T *a = input<T>(inputs, 1), *b = input<T>(inputs, 2);
  SHUNTER_INDEPENDENT
  for (Index i = 0; i < count; ++i) {
    const T if_true = a[i], if_false = b[i];
    out[i] = condition[i] ? if_true : if_false;
  }
  return true;
}

// A count that is negative shifts as far as one that is too large.
template <class T>
SHUNTER_INLINE bool keeps_bits(T count) {
  return static_cast<std::make_unsigned_t<T>>(count) < 8 * sizeof(T);
}

constexpr auto shifted_left = []<class T>(T x, T count) -> T {
  return keeps_bits(count) ? x << (count & (8 * sizeof(T) - 1)) : 0;
};
constexpr auto shifted_right = []<class T>(T x, T count) -> T {
  const T shifted = x >> (keeps_bits(count) ? count : 8 * sizeof(T) - 1);
  return std::is_signed_v<T> || keeps_bits(count) ? shifted : 0;
};

SHUNTER_INLINE float square_root(float x) { return __builtin_sqrtf(x); }
SHUNTER_INLINE double square_root(double x) { return __builtin_sqrt(x); }

// Scaling by a power of two keeps the squares in range, and rounds nothing. An infinity wins over a NaN.
template <class T>
SHUNTER_INLINE T hypotenuse(T a, T b) {
  constexpr T kLarge = sizeof(T) == 4 ? 0x1p44 : 0x1p400, kScale = sizeof(T) == 4 ? 0x1p90 : 0x1p700;
  a = absolute(a), b = absolute(b);
  const T size = a > b ? a : b;
  const T scale = size > kLarge ? 1 / kScale : size < 1 / kLarge ? kScale : 1;
  const T x = a * scale, y = b * scale, length = square_root(x * x + y * y) / scale;
  return ((a == kInfinity<T>) | (b == kInfinity<T>)) ? kInfinity<T> : length;
}

#define SHUNTER_CAST(dtype, name, T) cast_to<T>(name),

constexpr ElementwiseKernel kElementwise[] = {
    SHUNTER_DTYPES(SHUNTER_CAST)  // first, so that a dtype's number is its cast's opcode
    arithmetic("add", plus),
    arithmetic("subtract", [](auto a, auto b) { return a - b; }),
    arithmetic("multiply", times),
    arithmetic<true>("divide", [](auto a, auto b) { return a / b; }),
    any_dtype<2>("maximum", maximum),
    any_dtype<2>("minimum", minimum),
    SHUNTER_KERNELS("floor_divide", kIsComputedNumber, floor_divide<T, false>),
    SHUNTER_KERNELS("remainder", kIsComputedNumber, floor_divide<T, true>),
    floats_only<2>("copysign", [](auto a, auto b) { return signed_like(a, b); }),
    SHUNTER_KERNELS("atan2", std::is_floating_point_v, map_pairs<T, Math<T>::atan2>),
    floats_only<2>("hypot", [](auto a, auto b) { return hypotenuse(a, b); }),
    SHUNTER_KERNELS("ldexp", std::is_floating_point_v, map_pairs<T, Math<T>::ldexp>),  // no op: it ends a product
    bitwise("bitwise_and", [](auto a, auto b) { return a & b; }),
    bitwise("bitwise_or", [](auto a, auto b) { return a | b; }),
    bitwise("bitwise_xor", [](auto a, auto b) { return a ^ b; }),
    shift("bitwise_left_shift", shifted_left),
    shift("bitwise_right_shift", shifted_right),
    comparison("equal", [](auto a, auto b) { return a == b; }),
    comparison("not_equal", [](auto a, auto b) { return a != b; }),
    comparison("less", [](auto a, auto b) { return a < b; }),
    comparison("less_equal", [](auto a, auto b) { return a <= b; }),
    comparison("greater", [](auto a, auto b) { return a > b; }),
    comparison("greater_equal", [](auto a, auto b) { return a >= b; }),
    any_dtype<1>("negative", [](auto x, auto) { return -x; }),
    any_dtype<1>("abs", [](auto x, auto) { return absolute(x); }),
    any_dtype<1>("relu", [](auto x, auto) { return x <= 0 ? 0 : x; }),
    floats_only<1>("sqrt", [](auto x, auto) { return square_root(x); }),
    floats_only<1>("floor", [](auto x, auto) { return rounded_down(x); }),
    floats_only<1>("round", [](auto x, auto) { return nearest_whole(x); }),
    SHUNTER_MATH(exp),
    SHUNTER_MATH(log),
    SHUNTER_MATH(log2),
    SHUNTER_MATH(expm1),
    SHUNTER_MATH(log1p),
    SHUNTER_MATH(sin),
    SHUNTER_MATH(cos),
    SHUNTER_MATH(tanh),
    SHUNTER_MATH(erf),
    SHUNTER_MATH(sigmoid),
    SHUNTER_MATH(silu),
    SHUNTER_MATH(gelu),
    SHUNTER_MATH(gelu_tanh),
    SHUNTER_KERNELS("pow", kIsComputedNumber, power<T>),
    SHUNTER_KERNELS("where", kIsComputed, where<T>),
};

}  // namespace
}  // namespace shunter
