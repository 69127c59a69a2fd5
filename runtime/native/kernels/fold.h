// Sums, extremes and integers' products along the rows or columns of a block. The planner keeps blocks short and folds
// their results again, so rounding error grows with the depth of that tree and not with the length.
#pragma once

#include "kernels/simd.h"

namespace shunter {
namespace {

template <Fold kFold>
struct Folder {
  static constexpr bool kAdds = kFold == kSum || kFold == kSumOfSquares;

  template <class V>
  SHUNTER_INLINE static V term(V x) {
    return kFold == kSumOfSquares ? x * x : x;
  }

  template <class V>
  SHUNTER_INLINE V operator()(V a, V b) const {
    if constexpr (kAdds) return a + b;
    if constexpr (kFold == kProduct) return a * b;
    return kFold == kMax ? maximum(a, b) : minimum(a, b);
  }
};

template <class T, Fold kFold>
SHUNTER_INLINE Vector<T> fold_to_vector(const T* x, Index length) {
  constexpr Folder<kFold> fold;
  constexpr int kChains = 4;
  // Comparing floats is quicker if NaN may be ignored. Their sum shows whether there was one; the chains are then void.
  constexpr bool kIgnoresNan = std::is_floating_point_v<T> && (kFold == kMax || kFold == kMin);
  constexpr auto join = [](Vector<T> a, Vector<T> b) {
    if constexpr (kIgnoresNan) return kFold == kMax ? (a > b ? a : b) : (a < b ? a : b);
    return Folder<kFold>{}(a, b);
  };
  const T neutral = fold.kAdds ? T{} : kFold == kProduct ? T{1} : x[0];
  Vector<T> total = splat(neutral);
  Index i = 0;
  if (length >= kChains * kLanes<T>) {
    Vector<T> chains[kChains], sums[kChains];
    SHUNTER_UNROLL
    for (int c = 0; c < kChains; ++c) sums[c] = chains[c] = fold.term(load(x + c * kLanes<T>));
    for (i = kChains * kLanes<T>; i + kChains * kLanes<T> <= length; i += kChains * kLanes<T>) {
      SHUNTER_UNROLL
      for (int c = 0; c < kChains; ++c) {
        const Vector<T> term = fold.term(load(x + i + c * kLanes<T>));
        chains[c] = join(chains[c], term);
        if constexpr (kIgnoresNan) sums[c] += term;
      }
    }
    const Vector<T> sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    if (kIgnoresNan && any_lane<T>(sum != sum)) [[unlikely]] {
      i = 0;
    } else {
      total = join(join(chains[0], chains[1]), join(chains[2], chains[3]));
    }
  }
  for (; i + kLanes<T> <= length; i += kLanes<T>) total = fold(total, fold.term(load(x + i)));
  if (i < length) total = fold(total, fold.term(load_first(x + i, length - i, neutral)));
  return total;
}

template <class T, Fold kFold>
void fold_rows(void* out, const void* x, Index rows, Index row_stride, Index columns) {
  // The lanes of several rows are folded together, which is most of the work if they are short.
  for (Index row = 0; row < rows; row += kLanes<T>) {
    const Index count = smaller(kLanes<T>, rows - row);
    Vector<T> each[kLanes<T>];
    _Pragma("GCC unroll 1") for (Index i = 0; i < count; ++i) {
      each[i] = fold_to_vector<T, kFold>(static_cast<const T*>(x) + (row + i) * row_stride, columns);
    }
    T* totals = static_cast<T*>(out) + row;
    if (count == kLanes<T>) {
      store(totals, fold_each<T, kLanes<T>>(each, Folder<kFold>{}));
    } else {
      _Pragma("GCC unroll 1") for (Index i = 0; i < count; ++i) totals[i] = fold_lanes<T>(each[i], Folder<kFold>{});
    }
  }
}

// `out` may be the first row.
template <class T, Fold kFold>
void fold_columns(void* out_block, const void* x_block, Index rows, Index row_stride, Index columns) {
  constexpr Folder<kFold> fold;
  T* out = static_cast<T*>(out_block);
  const T* x = static_cast<const T*>(x_block);
  for (Index column = 0; column < columns; ++column) out[column] = fold.term(x[column]);
  Index row = 1;
  for (; row + 4 <= rows; row += 4) {  // for fewer stores
    const T *a = x + row * row_stride, *b = a + row_stride, *c = b + row_stride, *d = c + row_stride;
    const auto with_four = [&](auto read) __attribute__((always_inline)) {
      return fold(read(out),
                  fold(fold(fold.term(read(a)), fold.term(read(b))), fold(fold.term(read(c)), fold.term(read(d)))));
    };
    Index i = 0;
    for (; i + kLanes<T> <= columns; i += kLanes<T>)
      store(out + i, with_four([&](const T* from) { return load(from + i); }));
    for (; i < columns; ++i) out[i] = with_four([&](const T* from) { return from[i]; });
  }
  for (; row < rows; ++row) {
    const T* line = x + row * row_stride;
    SHUNTER_INDEPENDENT
    for (Index column = 0; column < columns; ++column) out[column] = fold(out[column], fold.term(line[column]));
  }
}

Index mark_true(std::uint64_t* bits, const char* bools, Index count) {
  Index found = 0;
  for (Index start = 0; start < count; start += 64) {
    const Index size = smaller(64, count - start);
    std::uint64_t word = 0;
    Index i = 0;
#if SHUNTER_VECTOR_BYTES && defined(__SSE2__)
    for (; i + 16 <= size; i += 16) {
      const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bools + start + i));
      word |= static_cast<std::uint64_t>(_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_setzero_si128())) ^ 0xffff) << i;
    }
#else
    // The sum sets the top bit of each byte that is not 0, and the product brings those eight bits together.
    for (constexpr std::uint64_t kLow = 0x7f7f7f7f7f7f7f7f; i + 8 <= size; i += 8) {
      std::uint64_t bytes;
      __builtin_memcpy(&bytes, bools + start + i, 8);
      word |= ((((bytes & kLow) + kLow) | bytes) & ~kLow) * 0x0002040810204081 >> 56 << i;
    }
#endif
    for (; i < size; ++i) word |= std::uint64_t{bools[start + i] != 0} << i;
    bits[start / 64] = word;
    found += __builtin_popcountll(word);
  }
  return found;
}

// A plain loop over a table of bits, which compilers vectorize.
template <class T>
std::uint64_t reaching(const void* x_block, Index count, const void* bar_block, bool from_below) {
  constexpr int kHalf = 32;
  static constexpr auto kBits = [] {
    struct {
      std::make_unsigned_t<IntegerLike<T>> at[kHalf];
    } bits{};
    for (int i = 0; i < kHalf; ++i) bits.at[i] = 1u << i;
    return bits;
  }();
  const T *x = static_cast<const T*>(x_block), bar = *static_cast<const T*>(bar_block);
  const auto half = [&](const T* from, Index length) __attribute__((always_inline)) {
    std::make_unsigned_t<IntegerLike<T>> found = 0;
    for (Index i = 0; from_below && i < length; ++i) found |= kBits.at[i] & (IntegerLike<T>{from[i] < bar} - 1);
    for (Index i = 0; !from_below && i < length; ++i) found |= kBits.at[i] & (IntegerLike<T>{from[i] > bar} - 1);
    return std::uint64_t{found};
  };
  return half(x, smaller(count, kHalf)) | half(x + kHalf, count - kHalf) << kHalf;
}

}  // namespace
}  // namespace shunter
