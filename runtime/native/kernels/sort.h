// Keys, and their merge sort. Bitonic networks sort and merge a few vectors at a time, so no branch depends on
// the keys. A network's unused places hold the largest key.
#pragma once

#include "kernels/keys.h"
#include "kernels/simd.h"

namespace shunter {
namespace {

template <class T>
bool make_keys(void* key_block, const void* x_block, Index count, bool descending) {
  Key<T>*keys = static_cast<Key<T>*>(key_block), lost = 0;
  const T* x = static_cast<const T*>(x_block);
  SHUNTER_INDEPENDENT
  for (Index i = 0; i < count; ++i) {
    const T value = x[i];
    lost |= key_of(value) ^ in_order<T>(bit_cast<Key<T>>(value));
    keys[i] = key_of(value) ^ -Key<T>{descending};
  }
  return lost;
}

template <class T>
void restore_values(void* key_block, Index count, bool descending) {
  Key<T>* keys = static_cast<Key<T>*>(key_block);
  for (Index i = 0; i < count; ++i) keys[i] = in_order<T>(keys[i] ^ -Key<T>{descending});
}

template <class T>
void make_words(Index* words, const void* x, Index first, Index last, bool descending, Index index_mask) {
  SHUNTER_INDEPENDENT
  for (Index i = first; i < last; ++i) words[i] = word_of(static_cast<const T*>(x)[i], descending, 0, i, index_mask);
}

template <class K>
struct Sorter {
  using V = Vector<K>;
  static constexpr int kWidth = kLanes<K>, kSortedAtOnce = 8, kMergedAtOnce = 4;  // the last two count vectors

  static constexpr bool kAreFloats = std::is_floating_point_v<K>;  // with no NaN, and zeros of only one sign
  static constexpr K kLast = kAreFloats ? kInfinity<K> : static_cast<K>(kLargestKey<K>);

  SHUNTER_INLINE static void order(V& low, V& high) {
    const V a = low, b = high;
    low = a < b ? a : b;
    if constexpr (sizeof(K) == 8 && !kAreFloats) {
      high = a ^ b ^ low;  // their maximum is slow
    } else {
      high = b < a ? a : b;
    }
  }

  // Each span of lanes, backwards.
  template <int kSpan>
  SHUNTER_INLINE static V reversed(V x) {
    if constexpr (kSpan > 1) {
      constexpr auto mirrored = [](int lane) { return lane ^ (kSpan - 1); };
      return shuffle<K>(x, x, mirrored, kEachLane<K>);
    }
    return x;
  }

  // Orders the lanes that are kDistance apart, then half as far, and so on. Two vectors share each comparison, and end
  // with the even places of both in a, and the odd ones in b.
  template <int kDistance, bool kReverses>
  SHUNTER_INLINE static void order_lanes(V& a, V& b) {
    exchange<K, kDistance>(a, b);
    if constexpr (kReverses) b = reversed<kDistance>(b);
    order(a, b);
    if constexpr (kDistance > 1) order_lanes<kDistance / 2, false>(a, b);
  }

  // Sorts each span of lanes, which is bitonic or, with kFromHalves, two sorted halves.
  template <int kSpan, bool kFromHalves>
  SHUNTER_INLINE static void sort_spans(V& a, V& b) {
    if constexpr (kSpan > 1) {
      if constexpr (kFromHalves) sort_spans<kSpan / 2, true>(a, b);
      order_lanes<kSpan / 2, kFromHalves>(a, b);
      constexpr auto of_a = [](int i) { return i % 2 * kWidth + i - i % kSpan + i % kSpan / 2; };
      constexpr auto of_b = [](int i) { return i % 2 * kWidth + i - i % kSpan + i % kSpan / 2 + kSpan / 2; };
      const V first = shuffle<K>(a, b, of_a, kEachLane<K>);
      b = shuffle<K>(a, b, of_b, kEachLane<K>);
      a = first;
    }
  }

  template <int kCount>
  SHUNTER_INLINE static void sort_bitonic_halves(V* v) {
    if constexpr (kCount == 2) {
      sort_spans<kWidth, false>(v[0], v[1]);
    } else {
      SHUNTER_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (!(i & kCount / 4)) order(v[i], v[i + kCount / 4]);
      }
      sort_bitonic_halves<kCount / 2>(v);
      sort_bitonic_halves<kCount / 2>(v + kCount / 2);
    }
  }

  template <int kCount>
  SHUNTER_INLINE static void merge_halves(V* v) {
    V backwards[kCount / 2];
    SHUNTER_UNROLL
    for (int i = 0; i < kCount / 2; ++i) backwards[i] = reversed<kWidth>(v[kCount - 1 - i]);
    SHUNTER_UNROLL
    for (int i = 0; i < kCount / 2; ++i) order(v[i], v[kCount / 2 + i] = backwards[i]);
    sort_bitonic_halves<kCount>(v);
  }

  template <int kCount>
  SHUNTER_INLINE static void sort_vectors(V* v) {
    if constexpr (kCount == 2) {
      sort_spans<kWidth, true>(v[0], v[1]);
    } else {
      sort_vectors<kCount / 2>(v);
      sort_vectors<kCount / 2>(v + kCount / 2);
    }
    merge_halves<kCount>(v);
  }

  // These two are out of line to keep the networks' code short.
  [[gnu::noinline]] static const K* padded(K* room, Index size, const K* keys, Index count) {
    for (Index i = 0; i < size; i += kWidth) {
      store(room + i, i < count ? load_first(keys + i, smaller(count - i, kWidth), kLast) : splat(kLast));
    }
    return room;
  }

  [[gnu::noinline]] static void copy_first(K* out, const K* room, Index count) {
    Index i = 0;
    for (; i + kWidth <= count; i += kWidth) store(out + i, load(room + i));
    if (i < count) store_first(out + i, load(room + i), count - i);
  }

  template <int kCount>
  SHUNTER_INLINE static void read(V* v, const K* keys, Index count) {
    K room[kCount * kWidth];
    if (count < kCount * kWidth) [[unlikely]]
      keys = padded(room, kCount * kWidth, keys, count);
    SHUNTER_UNROLL
    for (int i = 0; i < kCount; ++i) v[i] = load(keys + i * kWidth);
  }

  template <int kCount>
  SHUNTER_INLINE static void write(K* out, const V* v, Index count) {
    K room[kCount * kWidth];
    K* to = count < kCount * kWidth ? room : out;
    SHUNTER_UNROLL
    for (int i = 0; i < kCount; ++i) store(to + i * kWidth, v[i]);
    if (to == room) [[unlikely]]
      copy_first(out, room, count);
  }

  template <int kCount>
  [[gnu::noinline]] static void sort_few(K* out, const K* keys, Index count) {
    V v[kCount];
    read<kCount>(v, keys, count);
    sort_vectors<kCount>(v);
    write<kCount>(out, v, count);
  }

  // The keys that are held meet the next ones of the list whose head is lower. The lower half of those is final.
  [[gnu::noinline]] static void merge(void* out_block, Index count, SortedKeys first, SortedKeys second) {
    constexpr Index kStep = kMergedAtOnce * kWidth;
    K* out = static_cast<K*>(out_block);
    const K *a = static_cast<const K*>(first.start), *b = static_cast<const K*>(second.start);
    const K *const a_end = a + first.count, *const b_end = b + second.count;
    V v[2 * kMergedAtOnce];
    read<kMergedAtOnce>(v + kMergedAtOnce, a, a_end - a);
    a += smaller(kStep, a_end - a);
    for (Index done = 0; done < count; done += kStep) {
      if (a == a_end && b == b_end) return write<kMergedAtOnce>(out + done, v + kMergedAtOnce, count - done);
      const Index from_a = -Index{b == b_end || (a != a_end && *a <= *b)};  // a mask, which compilers leave as one
      const Index taken = smaller(kStep, ((a_end - a) & from_a) | ((b_end - b) & ~from_a));
      const K* next = bit_cast<const K*>((bit_cast<Index>(a) & from_a) | (bit_cast<Index>(b) & ~from_a));
      a += taken & from_a;
      b += taken & ~from_a;
      read<kMergedAtOnce>(v, next, taken);
      merge_halves<2 * kMergedAtOnce>(v);
      write<kMergedAtOnce>(out + done, v, count - done);
    }
  }

  // Depth first, so that short merges find their keys in the cache.
  [[gnu::noinline]] static void sort(void* key_block, void* spare_block, Index count, bool into_spare) {
    constexpr Index kFew = kSortedAtOnce * kWidth;
    K *keys = static_cast<K*>(key_block), *spare = static_cast<K*>(spare_block);
    K *out = into_spare ? spare : keys, *halves = into_spare ? keys : spare;
    if (count <= 2 * kWidth) return sort_few<2>(out, keys, count);
    if (count <= kFew) return sort_few<kSortedAtOnce>(out, keys, count);
    const Index half = (count / kFew + 1) / 2 * kFew;
    sort(keys, spare, half, !into_spare);
    sort(keys + half, spare + half, count - half, !into_spare);
    merge(out, count, {halves, half}, {halves + half, count - half});
  }
};

}  // namespace
}  // namespace shunter
