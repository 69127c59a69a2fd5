// Lists of integers, such as a shape. Planning makes many of them, so the usual ones take no allocation.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <initializer_list>
#include <span>

#include "kernels/table.h"

namespace shunter {

template <int kInline>
class Integers {
 public:
  Integers() = default;
  Integers(std::initializer_list<Index> items) { append(items); }
  explicit Integers(std::span<const Index> items) { append(items); }
  Integers(const Integers& other) { assign(other); }
  ~Integers() {
    if (items_ != inline_) [[unlikely]]
      delete[] items_;
  }
  Integers& operator=(const Integers& other) {
    if (this != &other) assign(other);
    return *this;
  }

  static Integers filled(Index count, Index value) {
    Integers sizes;
    while (sizes.size() < count) sizes.push_back(value);
    return sizes;
  }
  // 0, 1, ... up to but not including `count`.
  static Integers counting(Index count) {
    Integers sizes;
    while (sizes.size() < count) sizes.push_back(sizes.size());
    return sizes;
  }

  Index size() const { return count_; }
  bool empty() const { return count_ == 0; }
  Index* data() { return items_; }
  const Index* data() const { return items_; }
  Index* begin() { return items_; }
  Index* end() { return items_ + count_; }
  const Index* begin() const { return items_; }
  const Index* end() const { return items_ + count_; }
  // A negative position counts from the end, as in Python.
  Index& operator[](Index position) { return items_[position < 0 ? count_ + position : position]; }
  Index operator[](Index position) const { return items_[position < 0 ? count_ + position : position]; }

  void push_back(Index item) {
    if (count_ == capacity_) [[unlikely]]
      grow();
    items_[count_++] = item;
  }
  Index pop_back() { return items_[--count_]; }
  // Gives the first of `count` more items, for the caller to fill.
  Index* extend(Index count) {
    while (count_ + count > capacity_) [[unlikely]]
      grow();
    count_ += count;
    return end() - count;
  }
  // Planning is bound by fetching its own instructions, so this is kept out of line.
  [[gnu::noinline]] void append(std::span<const Index> items) {
    Index* next = extend(std::ssize(items));
    for (Index item : items) *next++ = item;
  }

  Integers part(Index start, Index stop) const { return Integers(std::span(items_ + start, items_ + stop)); }
  Integers last(Index count) const { return part(count_ - count, count_); }
  Integers without_last(Index count) const { return part(0, count_ - count); }
  Index position_of(Index item) const { return std::find(begin(), end(), item) - begin(); }
  bool contains(Index item) const { return position_of(item) < count_; }
  Index product() const {
    Index total = 1;
    for (Index item : *this) total *= item;
    return total;
  }

  // Stable, and quicker than the library's on a few items.
  template <class Key>
  Integers sorted_by(Key key) const {
    Integers sorted = *this;
    for (Index i = 1; i < count_; ++i) {
      for (Index j = i; j > 0 && key(sorted[j]) < key(sorted[j - 1]); --j) std::swap(sorted[j], sorted[j - 1]);
    }
    return sorted;
  }

  bool operator==(const Integers& other) const {
    return std::equal(begin(), end(), other.begin(), other.end(), std::equal_to<>());  // in line, without memcmp
  }
  Integers operator+(const Integers& other) const {
    Integers joined = *this;
    joined.append(other);
    return joined;
  }

 private:
  void assign(const Integers& other) {
    if (kInline <= 8 && other.count_ <= kInline) [[likely]] {  // a copy of all the room takes no loop
      std::memcpy(items_, other.items_, sizeof inline_);
      count_ = other.count_;
    } else {
      count_ = 0;
      append(other);
    }
  }

  [[gnu::noinline, gnu::cold]] void grow() {
    Index* larger = new Index[capacity_ *= 4];
    std::copy(begin(), end(), larger);
    if (items_ != inline_) delete[] items_;
    items_ = larger;
  }

  Index* items_ = inline_;
  int count_ = 0, capacity_ = kInline;
  Index inline_[kInline];
};

using Sizes = Integers<6>;
using PlanWords = Integers<160>;

inline Sizes last_two_swapped(Sizes sizes) {
  std::swap(sizes[-1], sizes[-2]);
  return sizes;
}

}  // namespace shunter
