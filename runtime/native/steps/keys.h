// Keys: signed integers that sort as values do, and are as wide as those. Sorting and selection compare only these.
#pragma once

#include <bit>
#include <limits>
#include <type_traits>

#include "kernels/table.h"

namespace shunter {

// Calls body(T{}) for the type of a dtype that values are compared in.
template <class Body>
void with_compared_type(DType dtype, Body body) {
  if (dtype == kFloat32) return body(float{});
  if (dtype == kFloat64) return body(double{});
  if (dtype == kUint64) return body(std::uint64_t{});
  return dtype == kInt32 ? body(std::int32_t{}) : body(std::int64_t{});
}

template <class T>
using Key = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

// Between a value's bits and its key, either way.
template <class T>
Key<T> in_order(Key<T> bits) {
  using Limits = std::numeric_limits<Key<T>>;
  if (std::is_floating_point_v<T>) return bits ^ (bits >> Limits::digits & Limits::max());
  return std::is_unsigned_v<T> ? bits ^ Limits::min() : bits;
}

// -0 has the key of 0, and every NaN has the largest.
template <class T>
Key<T> key_of(T value) {
  const Key<T> key = in_order<T>(std::bit_cast<Key<T>>(value + T{0})), nan = -Key<T>{value != value};
  return (key & ~nan) | (nan & std::numeric_limits<Key<T>>::max());  // with masks, so that loops vectorize
}

template <class T>
T value_of_key(Key<T> key) {
  return std::bit_cast<T>(in_order<T>(key));
}

}  // namespace shunter
