// What take and scatter share: the axis that indices name places on.
#pragma once

#include <cstring>

#include "steps/step.h"

namespace shunter {

template <class T>
T read_item(const char* place) {
  T item;
  std::memcpy(&item, place, sizeof item);
  return item;
}

// Indices have 64 bits. kNoIndex is never a place, however long the axis is.
struct IndexedAxis {
  explicit IndexedAxis(Words& words) : length(words.next()), stride(words.next()), is_signed(words.next()) {}

  // Whether it names a place. If so, it then counts from the start.
  bool resolve(Index& index) const {
    if (static_cast<std::uint64_t>(index) < static_cast<std::uint64_t>(length)) [[likely]]
      return true;
    if (!is_signed || index >= 0 || index < -length || index == kNoIndex) return false;
    index += length;
    return true;
  }

  bool is_no_index(Index index) const { return is_signed && index == kNoIndex; }

  Index length, stride;
  bool is_signed;
};

inline void refuse_index(Run& run, Index index) {
  run.faulty_value = index;
  run.fault = kIndexOutOfRange;
}

// Rows that indices name lie anywhere, so the processor cannot foresee them.
constexpr Index kRowsAhead = 4, kMostBytesAhead = 512;

inline void prefetch(const char* start, Index bytes) {
  for (Index at = 0; at < bytes; at += 64) __builtin_prefetch(start + at);
}

// For an index that is not checked yet. Any address may be fetched, but not be made as a pointer.
inline void prefetch_at(const char* start, std::uint64_t index, std::uint64_t stride) {
  __builtin_prefetch(reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(start) + index * stride));
}

// Calls body(T{}) for the unsigned integer of this many bytes.
template <class Body>
void with_item_type(Index bytes, Body body) {
  if (bytes == 4) return body(std::uint32_t{});
  if (bytes == 8) return body(std::uint64_t{});
  return bytes == 1 ? body(std::uint8_t{}) : body(std::uint16_t{});
}

}  // namespace shunter
