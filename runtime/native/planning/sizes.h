// A short list of integers, such as a shape. Planning makes many of them, so the usual ones take no allocation.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <span>

#include "kernels/table.h"

namespace shunter {

class Sizes {
 public:
  Sizes() = default;
  Sizes(std::initializer_list<Index> items) { append(items); }
  explicit Sizes(std::span<const Index> items) { append(items); }
  Sizes(const Sizes& other) { append(other); }
  ~Sizes() {
    if (items_ != inline_) delete[] items_;
  }
  Sizes& operator=(const Sizes& other) {
    if (this == &other) return *this;
    count_ = 0;
    append(other);
    return *this;
  }

  static Sizes filled(Index count, Index value) {
    Sizes sizes;
    while (sizes.size() < count) sizes.push_back(value);
    return sizes;
  }
  // 0, 1, ... up to but not including `count`.
  static Sizes counting(Index count) {
    Sizes sizes;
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
    if (count_ == capacity_) grow();
    items_[count_++] = item;
  }
  Index pop_back() { return items_[--count_]; }
  void append(std::span<const Index> items) {
    for (Index item : items) push_back(item);
  }

  Sizes part(Index start, Index stop) const { return Sizes(std::span(items_ + start, items_ + stop)); }
  Sizes last(Index count) const { return part(count_ - count, count_); }
  Sizes without_last(Index count) const { return part(0, count_ - count); }
  Index position_of(Index item) const { return std::find(begin(), end(), item) - begin(); }
  bool contains(Index item) const { return position_of(item) < count_; }
  Index product() const {
    Index total = 1;
    for (Index item : *this) total *= item;
    return total;
  }

  // Stable, and quicker than the library's on a few items.
  template <class Key>
  Sizes sorted_by(Key key) const {
    Sizes sorted = *this;
    for (Index i = 1; i < count_; ++i) {
      for (Index j = i; j > 0 && key(sorted[j]) < key(sorted[j - 1]); --j) std::swap(sorted[j], sorted[j - 1]);
    }
    return sorted;
  }

  bool operator==(const Sizes& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }
  Sizes operator+(const Sizes& other) const {
    Sizes joined = *this;
    joined.append(other);
    return joined;
  }

 private:
  static constexpr int kInline = 6;

  [[gnu::noinline]] void grow() {
    Index* larger = new Index[capacity_ *= 4];
    std::copy(begin(), end(), larger);
    if (items_ != inline_) delete[] items_;
    items_ = larger;
  }

  Index* items_ = inline_;
  int count_ = 0, capacity_ = kInline;
  Index inline_[kInline];
};

inline Sizes last_two_swapped(Sizes sizes) {
  std::swap(sizes[-1], sizes[-2]);
  return sizes;
}

}  // namespace shunter
