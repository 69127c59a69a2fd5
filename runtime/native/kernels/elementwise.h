// Elementwise kernels over contiguous blocks: one line for each op, in kElementwise.
// float16 has none, because the planner computes it in float32. Integers wrap (-fwrapv).
#pragma once

#include "kernels/cast.h"
#include "kernels/copy.h"
#include "kernels/math.h"

namespace shunter {
namespace {

template <class T>
SHUNTER_INLINE const T* input(const void* const* inputs, int position) {
  return static_cast<const T*>(inputs[position]);
}

// Plain loops, which the compiler vectorizes for this set. Unary ops are given their input twice.
template <class Function, int kArity, bool kCompares, class T>
bool loop(void* out_block, const void* const* inputs, Index count) {
  using Out = std::conditional_t<kCompares, Bool, T>;
  Out* out = static_cast<Out*>(out_block);
  const T *a = input<T>(inputs, 0), *b = input<T>(inputs, kArity - 1);
  SHUNTER_INDEPENDENT
  for (Index i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<T, Bool>) {
      out[i] = Function{}(std::int8_t{a[i] != 0}, std::int8_t{b[i] != 0}) != 0;
    } else {
      out[i] = static_cast<Out>(Function{}(a[i], b[i]));
    }
  }
  return true;
}

template <int kArity, bool kCompares = false, class F>
constexpr ElementwiseKernel any_dtype(const char* name, F) {
  return {name,
          {loop<F, kArity, kCompares, Bool>, loop<F, kArity, kCompares, std::int8_t>,
           loop<F, kArity, kCompares, std::int32_t>, loop<F, kArity, kCompares, std::int64_t>, nullptr,
           loop<F, kArity, kCompares, float>, loop<F, kArity, kCompares, double>}};
}

template <class F>
constexpr ElementwiseKernel comparison(const char* name, F function) {
  return any_dtype<2, true>(name, function);
}

constexpr ElementwiseKernel for_floats(const char* name, BlockKernel single, BlockKernel twice) {
  return {name, {nullptr, nullptr, nullptr, nullptr, nullptr, single, twice}};
}

template <int kArity, class F>
constexpr ElementwiseKernel floats_only(const char* name, F) {
  return for_floats(name, loop<F, kArity, false, float>, loop<F, kArity, false, double>);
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

constexpr ElementwiseKernel slow(const char* name, BlockKernel single, BlockKernel twice) {
  ElementwiseKernel kernel = for_floats(name, single, twice);
  kernel.is_slow = true;
  return kernel;
}

#define SHUNTER_MATH(name) slow(#name, map<float, Math<float>::name>, map<double, Math<double>::name>)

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
      if (exponent[i] < 0) return false;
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

template <class T>
SHUNTER_INLINE T absolute(T x) {
  if constexpr (std::is_same_v<T, float>) return __builtin_fabsf(x);
  if constexpr (std::is_same_v<T, double>) return __builtin_fabs(x);
  return static_cast<T>(x < 0 ? -x : x);
}

SHUNTER_INLINE float square_root(float x) { return __builtin_sqrtf(x); }
SHUNTER_INLINE double square_root(double x) { return __builtin_sqrt(x); }

constexpr ElementwiseKernel kElementwise[] = {
    cast_to<Bool>("bool"),
    cast_to<std::int8_t>("int8"),
    cast_to<std::int32_t>("int32"),
    cast_to<std::int64_t>("int64"),
    cast_to<Half>("float16"),
    cast_to<float>("float32"),
    cast_to<double>("float64"),
    arithmetic("add", plus),
    arithmetic("subtract", [](auto a, auto b) { return a - b; }),
    arithmetic("multiply", [](auto a, auto b) { return a * b; }),
    arithmetic<true>("divide", [](auto a, auto b) { return a / b; }),
    any_dtype<2>("maximum", maximum),
    any_dtype<2>("minimum", minimum),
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
    SHUNTER_MATH(exp),
    SHUNTER_MATH(log),
    SHUNTER_MATH(tanh),
    SHUNTER_MATH(erf),
    SHUNTER_MATH(sigmoid),
    SHUNTER_MATH(silu),
    SHUNTER_MATH(gelu),
    SHUNTER_MATH(gelu_tanh),
    {"pow",
     {nullptr, power<std::int8_t>, power<std::int32_t>, power<std::int64_t>, nullptr, power<float>, power<double>}},
    {"where",
     {where<Bool>, where<std::int8_t>, where<std::int32_t>, where<std::int64_t>, nullptr, where<float>, where<double>}},
};

}  // namespace
}  // namespace shunter
