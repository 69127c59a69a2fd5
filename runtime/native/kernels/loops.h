// The loops of elementwise kernels. An input is a contiguous block, or one number for all of the block.
#pragma once

#include "kernels/cast.h"

namespace shunter {
namespace {

template <class T>
SHUNTER_INLINE const T* input(const void* const* inputs, int position) {
  return static_cast<const T*>(inputs[position]);
}

enum class Numbers { kNone, kFirst, kAfterFirst };

// A number is read at once, since the result may take its place.
template <class T, Numbers kNumbers, int kPosition>
struct Input {
  static constexpr bool kIsNumber = kNumbers == (kPosition ? Numbers::kAfterFirst : Numbers::kFirst);

  SHUNTER_INLINE explicit Input(const void* const* inputs) : block(input<T>(inputs, kPosition)) {
    if constexpr (kIsNumber) number = *block;
  }
  SHUNTER_INLINE T operator[](Index i) const { return kIsNumber ? number : block[i]; }
  SHUNTER_INLINE auto vector(Index i) const {
    if constexpr (std::is_same_v<T, Half>) {
      return kIsNumber ? splat(half_to_float(number)) : load_halves(block + i);
    } else {
      return kIsNumber ? splat(number) : load(block + i);
    }
  }

  const T* block;
  T number{};
};

// Gives how many elements it has done. With AVX2, compilers take twice as many instructions to narrow masks to bytes.
template <class Function, class T, class A, class B>
SHUNTER_INLINE Index compare_vectors([[maybe_unused]] Bool* out, [[maybe_unused]] const A& a,
                                     [[maybe_unused]] const B& b, [[maybe_unused]] Index count) {
  Index i = 0;
#if SHUNTER_VECTOR_BYTES == 32 && defined(__AVX2__)
  const auto mask = [&](Index at) { return bit_cast<__m256i>(Function{}(a.vector(at), b.vector(at))); };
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
template <class Function, int kArity, bool kCompares, class T, Numbers kNumbers = Numbers::kNone>
bool loop(void* out_block, const void* const* inputs, Index count) {
  using Out = std::conditional_t<kCompares, Bool, T>;
  Out* out = static_cast<Out*>(out_block);
  const Input<T, kNumbers, 0> a(inputs);
  const Input<T, kNumbers, kArity - 1> b(inputs);
  const Function function{};
  Index done = 0;
  if constexpr (kCompares && sizeof(T) >= 4) done = compare_vectors<Function, T>(out, a, b, count);
  SHUNTER_INDEPENDENT
  SHUNTER_UNROLL_VECTORS
  for (Index i = done; i < count; ++i) {
    if constexpr (std::is_same_v<T, Bool>) {
      out[i] = function(std::int8_t{a[i] != 0}, std::int8_t{b[i] != 0}) != 0;
    } else {
      out[i] = static_cast<Out>(function(a[i], b[i]));
    }
  }
  return true;
}

// For a function of three vectors of floats.
template <class Function, class T, Numbers kNumbers = Numbers::kNone>
bool loop_of_three(void* out_block, const void* const* inputs, Index count) {
  T* out = static_cast<T*>(out_block);
  const Input<T, kNumbers, 0> a(inputs);
  const Input<T, kNumbers, 1> b(inputs);
  const Input<T, kNumbers, 2> c(inputs);
  const Function function{};
  Index i = 0;
  SHUNTER_UNROLL_VECTORS
  for (; i + kLanes<T> <= count; i += kLanes<T>) store(out + i, function(T{}, a.vector(i), b.vector(i), c.vector(i)));
  for (; i < count; ++i) out[i] = first_lane<T>(function(T{}, splat(a[i]), splat(b[i]), splat(c[i])));
  return true;
}

// Arithmetic on float16, which is done in float32 and rounded once more.
template <class Function, Numbers kNumbers>
bool half_loop(void* out_block, const void* const* inputs, Index count) {
  Half* out = static_cast<Half*>(out_block);
  const Input<Half, kNumbers, 0> a(inputs);
  const Input<Half, kNumbers, 1> b(inputs);
  Index i = 0;
  SHUNTER_UNROLL_VECTORS
  for (; kStoresHalves && i + kLanes<float> <= count; i += kLanes<float>) {
    store_halves(out + i, Function{}(a.vector(i), b.vector(i)));
  }
  for (; i < count; ++i) out[i] = convert<Half>(Function{}(half_to_float(a[i]), half_to_float(b[i])));
  return true;
}

}  // namespace
}  // namespace shunter
