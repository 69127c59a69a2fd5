// Keys: signed integers that sort as values do, and are as wide as those. Sorting and selection compare only these.
// Steps use this header too. Its functions are always inlined, so none is linked from a wider instruction set.
#pragma once

#include <limits>
#include <type_traits>

#include "kernels/table.h"

namespace shunter {

template <class T>
using Key = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
constexpr Key<T> kLargestKey = std::numeric_limits<Key<T>>::max();

// Between a value's bits and its key, either way.
template <class T>
[[gnu::always_inline]] inline Key<T> in_order(Key<T> bits) {
  if (std::is_floating_point_v<T>) return bits ^ (bits >> (8 * sizeof(T) - 1) & kLargestKey<T>);
  return std::is_unsigned_v<T> ? bits ^ ~kLargestKey<T> : bits;
}

// -0 has the key of 0, and every NaN has the largest.
template <class T>
[[gnu::always_inline]] inline Key<T> key_of(T value) {
  const Key<T> key = in_order<T>(__builtin_bit_cast(Key<T>, value + T{0}));
  return value == value ? key : kLargestKey<T>;
}

template <class T>
[[gnu::always_inline]] inline T value_of_key(Key<T> key) {
  return __builtin_bit_cast(T, in_order<T>(key));
}

// A word has an index in its low bits, which breaks ties. Above that is as much as fits of a key, less its first
// `bits_done` bits.
template <class T>
[[gnu::always_inline]] inline Index word_of(T value, bool descending, int bits_done, Index index, Index index_mask) {
  constexpr Index kTopBit = ~kLargestKey<Index>;
  const Index key = (Index{key_of(value)} << (64 - 8 * sizeof(T))) ^ -Index{descending};
  return ((((key ^ kTopBit) << bits_done) ^ kTopBit) & ~index_mask) | index;
}

}  // namespace shunter
