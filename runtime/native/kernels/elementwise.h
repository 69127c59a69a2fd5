// Elementwise kernels over contiguous blocks: one line for each op, in kElementwise.
// The dtypes that are computed in have them, and others are converted first. Where float16 or uint8 has one too, it is
// a shortcut (planning/shortcuts.cpp), as is a kernel whose name is a formula. Integers wrap (-fwrapv).
#pragma once

#include "kernels/cast.h"
#include "kernels/copy.h"
#include "kernels/division.h"
#include "kernels/exponentials.h"
#include "kernels/gelu.h"
#include "kernels/loops.h"
#include "kernels/math.h"
#include "kernels/power.h"

namespace shunter {
namespace {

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

// The same, with kernels for uint8, and for a number after an operand of the main dtypes.
template <bool kCompares = false, class F>
constexpr ElementwiseKernel common(const char* name, F function) {
  ElementwiseKernel kernel = any_dtype<2, kCompares>(name, function);
  kernel.by_dtype[kUint8] = loop<F, 2, kCompares, std::uint8_t>;
  kernel.numbers_after[kInt32] = loop<F, 2, kCompares, std::int32_t, Numbers::kAfterFirst>;
  kernel.numbers_after[kInt64] = loop<F, 2, kCompares, std::int64_t, Numbers::kAfterFirst>;
  kernel.numbers_after[kFloat32] = loop<F, 2, kCompares, float, Numbers::kAfterFirst>;
  kernel.numbers_after[kFloat64] = loop<F, 2, kCompares, double, Numbers::kAfterFirst>;
  return kernel;
}

template <class T>
constexpr bool kHasBits = (kIsComputed<T> && std::is_integral_v<T>) || std::is_same_v<T, std::uint8_t>;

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
  return common<true>(name, function);
}

template <int kArity, bool kCompares = false, class F>
constexpr ElementwiseKernel floats_only(const char* name, F) {
  return SHUNTER_KERNELS(name, std::is_floating_point_v, loop<F, kArity, kCompares, T>);
}

template <int kArity, bool kCompares = false, class F>
constexpr ElementwiseKernel floats_and_numbers(const char* name, F function) {
  ElementwiseKernel kernel = floats_only<kArity, kCompares>(name, function);
  kernel.numbers_after[kFloat32] = loop<F, kArity, kCompares, float, Numbers::kAfterFirst>;
  kernel.numbers_after[kFloat64] = loop<F, kArity, kCompares, double, Numbers::kAfterFirst>;
  return kernel;
}

// The function is given a value of the lanes' type, and then three vectors.
template <class F>
constexpr ElementwiseKernel three_floats(const char* name, F) {
  ElementwiseKernel kernel = SHUNTER_KERNELS(name, std::is_floating_point_v, loop_of_three<F, T>);
  kernel.numbers_after[kFloat32] = loop_of_three<F, float, Numbers::kAfterFirst>;
  kernel.numbers_after[kFloat64] = loop_of_three<F, double, Numbers::kAfterFirst>;
  return kernel;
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
    kernel = floats_and_numbers<2>(name, function);
  } else {
    kernel = common(name, function);
  }
  kernel.by_dtype[kFloat16] = half_loop<F, Numbers::kNone>;
  kernel.numbers_after[kFloat16] = half_loop<F, Numbers::kAfterFirst>;
  kernel.number_first[kFloat32] = loop<F, 2, false, float, Numbers::kFirst>;
  kernel.number_first[kFloat64] = loop<F, 2, false, double, Numbers::kFirst>;
  kernel.streaming[kFloat32] = streaming_loop<F, float>;
  kernel.streaming[kFloat64] = streaming_loop<F, double>;
  return kernel;
}

template <bool kGivesRemainder>
constexpr ElementwiseKernel division(const char* name) {
  ElementwiseKernel kernel = SHUNTER_KERNELS(name, kIsComputedNumber, floor_divide<T, kGivesRemainder>);
  kernel.numbers_after[kInt32] = floor_divide_by_number<std::int32_t, kGivesRemainder>;
  kernel.numbers_after[kInt64] = floor_divide_by_number<std::int64_t, kGivesRemainder>;
  return kernel;
}

constexpr ElementwiseKernel powers(const char* name) {
  ElementwiseKernel kernel = SHUNTER_KERNELS(name, kIsComputedNumber, power<T>);
  kernel.numbers_after[kFloat32] = power<float, Numbers::kAfterFirst>;
  kernel.numbers_after[kFloat64] = power<double, Numbers::kAfterFirst>;
  return kernel;
}

// A product that is rounded before it is added to. The compiler would fuse the two, so it gets a term to fuse that
// changes nothing, and that it cannot see through.
template <bool kSubtracts>
struct ProductAnd {
  template <class T>
  SHUNTER_INLINE Vector<T> operator()(T, Vector<T> a, Vector<T> b, Vector<T> c) const {
    const Vector<T> product = a * b + static_cast<T>(nothing);
    return kSubtracts ? product - c : product + c;
  }

  constexpr ProductAnd() {
    if (!std::is_constant_evaluated()) asm volatile("" : "+m"(nothing));
  }

  float nothing = -0.0f;
};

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

#define SHUNTER_EXPONENTIAL(name, Function) \
  slow(SHUNTER_KERNELS(name, std::is_floating_point_v, exponential<T, typename Exponentials<T>::Function>))
#define SHUNTER_MATH(name) slow(SHUNTER_KERNELS(#name, std::is_floating_point_v, map<T, Math<T>::name>))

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
    common("maximum", maximum),
    common("minimum", minimum),
    division<false>("floor_divide"),
    division<true>("remainder"),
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
    SHUNTER_EXPONENTIAL("exp", Exp),
    SHUNTER_MATH(log),
    SHUNTER_MATH(log2),
    SHUNTER_EXPONENTIAL("expm1", Expm1),
    SHUNTER_MATH(log1p),
    SHUNTER_MATH(sin),
    SHUNTER_MATH(cos),
    SHUNTER_EXPONENTIAL("tanh", Tanh),
    SHUNTER_MATH(erf),
    SHUNTER_EXPONENTIAL("sigmoid", Sigmoid),
    SHUNTER_EXPONENTIAL("silu", Silu),
    slow(SHUNTER_KERNELS("gelu", std::is_floating_point_v, gelu<T>)),
    SHUNTER_EXPONENTIAL("gelu_tanh", GeluTanh),
    powers("pow"),
    SHUNTER_KERNELS("where", kIsComputed, where<T>),
    // What clip, sign, ceil, trunc, rsqrt and isfinite are made of, and the commonest runs in fused groups.
    three_floats("minimum(maximum(a,b),c)",
                 []<class T>(T, auto a, auto b, auto c) {
                   // As maximum and minimum, but the tests for NaN are on the bounds, which are most often numbers.
                   const auto raised = a <= b ? b : a, clipped = raised >= c ? c : raised;
                   return ((b != b) | (c != c)) ? b + c : clipped;
                 }),
    three_floats("where(less(b,abs(a)),copysign(c,a),abs(a))",
                 []<class T>(T, auto a, auto b, auto c) {
                   return Math<T>::abs(a) > b ? Math<T>::with_sign_of(Math<T>::abs(c), a) : Math<T>::abs(a);
                 }),
    floats_only<1>("copysign(floor(negative(a)),a)", [](auto a, auto) { return signed_like(rounded_down(-a), a); }),
    floats_only<1>("copysign(floor(abs(a)),a)", [](auto a, auto) { return signed_like(rounded_down(absolute(a)), a); }),
    floats_and_numbers<2>("divide(b,sqrt(a))", [](auto a, auto b) { return b / square_root(a); }),
    floats_and_numbers<2, true>("less(abs(a),b)", [](auto a, auto b) { return (a < b) & (-a < b); }),
    floats_and_numbers<2>("multiply(subtract(a,b),subtract(a,b))", [](auto a, auto b) { return (a - b) * (a - b); }),
    three_floats("add(multiply(a,b),c)", ProductAnd<false>{}),
    three_floats("add(c,multiply(a,b))", ProductAnd<false>{}),
    three_floats("subtract(multiply(a,b),c)", ProductAnd<true>{}),
};

}  // namespace
}  // namespace shunter
