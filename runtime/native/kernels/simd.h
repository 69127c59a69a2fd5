// Vectors of the width that this translation unit is built for.
//
// Everything in kernels/ has internal linkage and avoids the standard library's inline functions: the linker
// keeps one copy of those, and might keep the one that was built for a wider set than the CPU has.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "kernels/table.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define SHUNTER_INLINE [[gnu::always_inline]] inline
#define SHUNTER_UNROLL _Pragma("GCC unroll 32")
#if defined(__clang__)
#define SHUNTER_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define SHUNTER_UNROLL_VECTORS  // Clang does so itself, and would take a count for the loop on scalars
#define SHUNTER_UNROLL_STEPS _Pragma("nounroll")  // Clang would load for all the steps at once, and spill the sums
#else
#define SHUNTER_INDEPENDENT _Pragma("GCC ivdep")
#define SHUNTER_UNROLL_VECTORS _Pragma("GCC unroll 4")  // a loop takes two cycles a turn, however little it does
#define SHUNTER_UNROLL_STEPS _Pragma("GCC unroll 8")
#endif

namespace shunter {
namespace {

constexpr int kVectorBytes = SHUNTER_VECTOR_BYTES;
constexpr int kCacheLine = 64;

template <class T>
struct VectorOf {
#if SHUNTER_VECTOR_BYTES
  typedef T type __attribute__((vector_size(SHUNTER_VECTOR_BYTES)));
#else
  using type = T;
#endif
};

template <class T>
using Vector = typename VectorOf<T>::type;
template <class T, class... Others>
constexpr bool kIsOneOf = (std::is_same_v<T, Others> || ...);
template <class T>
using IntegerLike = std::conditional_t<sizeof(T) < 4, std::conditional_t<sizeof(T) == 1, std::int8_t, std::int16_t>,
                                       std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>>;
template <class T>
using Bits = Vector<IntegerLike<T>>;
template <class T>
constexpr int kLanes = sizeof(Vector<T>) / sizeof(T);
template <class T>
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes<T>>{};
template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class To, class From>
SHUNTER_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

SHUNTER_INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }

template <class T>
SHUNTER_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};  // unlike adding zero, this keeps -0
}

template <class T>
SHUNTER_INLINE Vector<T> load(const T* from) {
  Vector<T> vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class T>
SHUNTER_INLINE void store(T* to, Vector<T> vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

template <class T>
SHUNTER_INLINE T first_lane(Vector<T> vector) {
  T lane;
  __builtin_memcpy(&lane, &vector, sizeof lane);
  return lane;
}

#if SHUNTER_VECTOR_BYTES == 64 && defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
#define SHUNTER_MASKS 1
template <class T>
SHUNTER_INLINE __mmask16 first_words(Index lanes) {
  return static_cast<__mmask16>((1u << smaller(lanes, kLanes<T>) * sizeof(T) / 4) - 1);
}
#endif

// The first `count` lanes come from memory and the rest are `fill`. Nothing past `count` is touched.
template <class T>
SHUNTER_INLINE Vector<T> load_first(const T* from, Index count, T fill) {
  T lanes[kLanes<T>];
#if SHUNTER_MASKS
  _mm512_storeu_si512(lanes, _mm512_mask_loadu_epi32(bit_cast<__m512i>(splat(fill)), first_words<T>(count), from));
#elif SHUNTER_VECTOR_BYTES >= 32 && defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  const int words = static_cast<int>(count * sizeof(T) / 4);
  SHUNTER_UNROLL
  for (int half = 0; half < kVectorBytes / 32; ++half) {
    const __m256i wanted =
        _mm256_cmpgt_epi32(_mm256_set1_epi32(words - 8 * half), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    const __m256i filler = sizeof(T) == 4 ? _mm256_set1_epi32(bit_cast<IntegerLike<T>>(fill))
                                          : _mm256_set1_epi64x(bit_cast<IntegerLike<T>>(fill));
    const __m256i loaded = _mm256_maskload_epi32(reinterpret_cast<const int*>(from) + 8 * half, wanted) |
                           _mm256_andnot_si256(wanted, filler);
    __builtin_memcpy(reinterpret_cast<char*>(lanes) + 32 * half, &loaded, 32);
  }
#else
  SHUNTER_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = lane < count ? from[lane] : fill;
#endif
  return load(lanes);
}

// Stores fewer lanes than the vector has. AVX2's masked stores are slow on AMD, so there it takes pieces of falling
// size.
template <class T>
SHUNTER_INLINE void store_first(T* to, Vector<T> vector, Index count) {
#if SHUNTER_MASKS
  return _mm512_mask_storeu_epi32(to, first_words<T>(count), bit_cast<__m512i>(vector));
#endif
  T lanes[kLanes<T>];
  store(lanes, vector);
  Index done = 0;
  SHUNTER_UNROLL
  for (int piece = kLanes<T> / 2; piece > 0; piece /= 2) {
    if (count & piece) {
      __builtin_memcpy(to + done, lanes + done, piece * sizeof(T));
      done += piece;
    }
  }
}

// Lane i of the result is lane source(i) of a followed by b.
template <class T, class Source, int... kLane>
SHUNTER_INLINE Vector<T> shuffle(Vector<T> a, Vector<T> b, Source source, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, source(kLane)...);
#else
  return __builtin_shuffle(a, b, Bits<T>{source(kLane)...});
#endif
}

// One round of a transposition: a's odd blocks of kBlock lanes change places with b's even ones.
template <class T, int kBlock>
SHUNTER_INLINE void exchange(Vector<T>& a, Vector<T>& b) {
  const auto even = shuffle<T>(a, b, [](int i) { return i & kBlock ? kLanes<T> + i - kBlock : i; }, kEachLane<T>);
  b = shuffle<T>(a, b, [](int i) { return i & kBlock ? kLanes<T> + i : i + kBlock; }, kEachLane<T>);
  a = even;
}

template <class T, int kBlock = kLanes<T> / 2>
SHUNTER_INLINE void transpose(Vector<T>* square) {
  if constexpr (kBlock > 0) {
    SHUNTER_UNROLL
    for (int row = 0; row < kLanes<T>; ++row) {
      if (!(row & kBlock)) exchange<T, kBlock>(square[row], square[row + kBlock]);
    }
    transpose<T, kBlock / 2>(square);
  }
}

// Lane i of the result combines all lanes of vectors[i % kCount]. Several cost little more than one.
template <class T, int kCount, int kBlock = kLanes<T> / 2, class Combine>
SHUNTER_INLINE Vector<T> fold_each(Vector<T>* vectors, Combine combine) {
  static_assert(kCount <= kLanes<T>);
  if constexpr (kBlock == 0) {
    return vectors[0];
  } else {
    SHUNTER_UNROLL
    for (int i = 0; i < (kBlock < kCount ? kBlock : kCount); ++i) {
      if constexpr (kBlock < kCount) {
        exchange<T, kBlock>(vectors[i], vectors[i + kBlock]);
        vectors[i] = combine(vectors[i], vectors[i + kBlock]);
      } else {
        const auto swapped = shuffle<T>(vectors[i], vectors[i], [](int lane) { return lane ^ kBlock; }, kEachLane<T>);
        vectors[i] = combine(vectors[i], swapped);
      }
    }
    return fold_each<T, kCount, kBlock / 2>(vectors, combine);
  }
}

template <class T, class Combine>
SHUNTER_INLINE T fold_lanes(Vector<T> vector, Combine combine) {
  return first_lane<T>(fold_each<T, 1>(&vector, combine));
}

// Whether a comparison of vectors of T holds in any lane.
template <class T, class Comparison>
SHUNTER_INLINE bool any_lane(Comparison holds) {
#if SHUNTER_VECTOR_BYTES == 64 && defined(__AVX512F__)
  return _mm512_test_epi32_mask(bit_cast<__m512i>(holds), bit_cast<__m512i>(holds));
#elif SHUNTER_VECTOR_BYTES == 32 && defined(__AVX2__)
  return _mm256_movemask_epi8(bit_cast<__m256i>(holds));
#elif SHUNTER_VECTOR_BYTES
  return fold_lanes<IntegerLike<T>>(bit_cast<Bits<T>>(holds), [](auto a, auto b) { return a | b; });
#else
  return holds;
#endif
}

// Calls body<count>() for a count from 1 to kMost.
template <int kMost, class Body>
SHUNTER_INLINE void with_constant(Index count, Body body) {
  if (count == kMost) return body.template operator()<kMost>();
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, body);
}

// These work on scalars and vectors alike. As in NumPy, a NaN wins.
constexpr auto plus = [](auto a, auto b) { return a + b; };
constexpr auto times = [](auto a, auto b) { return a * b; };
constexpr auto maximum = [](auto a, auto b) { return ((a > b) | (a != a)) ? a : b; };
constexpr auto minimum = [](auto a, auto b) { return ((a < b) | (a != a)) ? a : b; };

// out[i] = function(x[i]), a vector at a time and with one copy of the function's code.
template <class T, class Function>
SHUNTER_INLINE void map_rest(T* out, const T* x, Index count, Function function) {
  for (Index i = 0; i < count; i += kLanes<T>) {
    const bool is_whole = i + kLanes<T> <= count;
    const Vector<T> result = function(is_whole ? load(x + i) : load_first(x + i, count - i, T{1}));
    is_whole ? store(out + i, result) : store_first(out + i, result, count - i);
  }
}

// The same for many values: two vectors at a time, whose long chains overlap.
template <class T, class Function>
SHUNTER_INLINE void map_vectors(T* out, const T* x, Index count, Function function) {
  Index i = 0;
  for (; kVectorBytes && i + 2 * kLanes<T> <= count; i += 2 * kLanes<T>) {
    const Vector<T> first = function(load(x + i)), second = function(load(x + i + kLanes<T>));
    store(out + i, first), store(out + i + kLanes<T>, second);
  }
  map_rest(out + i, x + i, count - i, function);
}

}  // namespace
}  // namespace shunter
