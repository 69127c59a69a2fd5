// One step of a register tile: sums += a * b, for each thing that b's panels may hold.
#pragma once

#include "kernels/cast.h"

namespace shunter {
namespace {

// These read float16 as float32, and any other type as it is.
template <class T>
SHUNTER_INLINE auto load_widened(const T* from) {
  return load(from);
}
SHUNTER_INLINE Vector<float> load_widened(const Half* from) { return load_halves(from); }

template <class T>
SHUNTER_INLINE auto load_first_widened(const T* from, Index count) {
  return load_first(from, count, T{});
}
SHUNTER_INLINE Vector<float> load_first_widened(const Half* from, Index count) {
  Half lanes[kLanes<float>] = {};
  __builtin_memcpy(lanes, from, count * sizeof(Half));
  return load_halves(lanes);
}

template <class V, class T>
SHUNTER_INLINE void add_terms(V& sums, V a, const T* b) {
  sums += a * load_widened(b);
}

// Two steps of k at once. They meet two int16 in each lane of a, which x86 multiplies and adds in one instruction.
struct BytePair {
  std::int8_t first, second;
};

#if defined(__AVX2__)
SHUNTER_INLINE __m256i widened(const BytePair* b) {
  return _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(b)));
}
#endif

SHUNTER_INLINE void add_terms(Vector<std::int32_t>& sums, Vector<std::int32_t> a, const BytePair* b) {
#if SHUNTER_VECTOR_BYTES == 64 && defined(__AVX512BW__)
  const __m512i wide = _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(b)));
  sums += bit_cast<Vector<std::int32_t>>(_mm512_madd_epi16(bit_cast<__m512i>(a), wide));
#elif SHUNTER_VECTOR_BYTES == 32 && defined(__AVX2__)
  // The tile needs all sixteen registers, and from intrinsics GCC would keep several products in them at once.
  __m256i products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(widened(b)));
#elif SHUNTER_VECTOR_BYTES == 16 && defined(__SSE2__)
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(b));
  const __m128i wide = _mm_srai_epi16(_mm_unpacklo_epi8(bytes, bytes), 8);
  sums += bit_cast<Vector<std::int32_t>>(_mm_madd_epi16(bit_cast<__m128i>(a), wide));
#elif SHUNTER_VECTOR_BYTES
  typedef std::int16_t Pairs __attribute__((vector_size(SHUNTER_VECTOR_BYTES / 2)));
  Pairs pairs;
  __builtin_memcpy(&pairs, b, sizeof pairs);
  const auto both = __builtin_convertvector(pairs, Vector<std::int32_t>);
  sums += (a << 16 >> 16) * (both << 24 >> 24) + (a >> 16) * (both >> 8);
#else
  sums += static_cast<std::int16_t>(a) * b->first + (a >> 16) * b->second;
#endif
}

// Four steps at once, which meet four int8 in each lane of a. x86 wants one side unsigned, so there b has a bias.
struct ByteQuad {
  std::uint8_t terms[4];
};

#if defined(__x86_64__)
constexpr int kQuadBias = 128;
#else
constexpr int kQuadBias = 0;
#endif

#if SHUNTER_BYTE_DOTS
// In assembly, so that the compiler uses these extensions nowhere else.
SHUNTER_INLINE void add_quads(Vector<std::int32_t>& total, Vector<std::int32_t> a, Vector<std::int32_t> quads) {
  Vector<std::int32_t> sums = total;  // GCC keeps a whole array in memory if assembly names one of its elements
#if SHUNTER_VECTOR_BYTES == 64 && defined(__AVX512F__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(quads), "v"(a));
#elif SHUNTER_VECTOR_BYTES == 32
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(quads), "x"(a));
#elif SHUNTER_VECTOR_BYTES == 16
  // sdot, by its encoding: assemblers refuse the name for ARMv8.0, and `.arch` would hold for all that follows.
  asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
      ".set .Lv\\n, \\n\n.endr\n"
      ".inst 0x4e809400 | .L%0 | (.L%1 << 5) | (.L%2 << 16)"
      : "+w"(sums)
      : "w"(quads), "w"(a));
#else
  for (int up = 0; up < 32; up += 8) sums += (a << up >> 24) * ((quads << up >> 24) & (kQuadBias ? 0xff : -1));
#endif
  total = sums;
}

SHUNTER_INLINE void add_terms(Vector<std::int32_t>& sums, Vector<std::int32_t> a, const ByteQuad* b) {
  add_quads(sums, a, load(reinterpret_cast<const std::int32_t*>(b)));
}
#endif

template <class B>
constexpr int kBiasOf = std::is_same_v<B, ByteQuad> ? kQuadBias : 0;

// add_terms for two vectors side by side.
template <class V, class B>
SHUNTER_INLINE void add_terms_twice(V& left, V& right, V a, const B* b) {
  constexpr int kStep = sizeof(V) / (kIsOneOf<B, BytePair, Half> ? 4 : sizeof(B));
#if SHUNTER_VECTOR_BYTES == 32 && defined(__AVX2__)
  if constexpr (std::is_same_v<B, BytePair>) {  // in this order, Zen shares them out better among its units
    V products;
    asm volatile("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
                 : "+x"(left), "+x"(right), "=&x"(products), "+x"(a)
                 : "x"(widened(b)), "x"(widened(b + kStep)));
    return;
  }
#endif
  add_terms(left, a, b);
  add_terms(right, a, b + kStep);
}

}  // namespace
}  // namespace shunter
