// The profile's rows: totals for each kind of call and set of shapes. shunter._profiling.profiler reports them.
#pragma once

#include <bitset>
#include <memory>
#include <unordered_map>

#include "machine/clock.h"
#include "python/layout.h"

namespace shunter {

struct WordsHash {
  using is_transparent = void;
  std::size_t operator()(std::span<const Index> words) const { return hash_of(words); }
};
struct WordsEqual {
  using is_transparent = void;
  bool operator()(std::span<const Index> a, std::span<const Index> b) const { return std::ranges::equal(a, b); }
};

class ProfileRows {
 public:
  using Key = Integers<8>;
  struct Row {
    nb::object kind;  // interned: its op, backend and dtype
    nb::object reason;
    std::shared_ptr<Tally> tally;
  };

  explicit ProfileRows(std::size_t most) : most_(most) {}

  // `shapes` has each one's rank and sizes. When the table is full, further shapes share the row that has none.
  Row& find(nb::handle kind, const Sizes& shapes) {
    Key key{reinterpret_cast<Index>(kind.ptr())};
    key.append(shapes);
    auto may_be_known = known_[hash_of(key) % known_.size()];
    const bool is_full = rows_.size() >= most_;
    if (!is_full) may_be_known = true;
    Row& row = is_full && !(may_be_known && rows_.contains(key)) ? rows_[Key{key[0]}] : rows_[key];
    if (!row.tally) row = {nb::borrow(kind), {}, std::make_shared<Tally>()};
    return row;
  }

  // Each row's kind, shapes, reason and tally.
  nb::list list() const;
  void clear() {
    rows_.clear();
    known_.reset();
    ++resets;
  }

  std::uint64_t resets = 0;

 private:
  std::size_t most_;
  std::unordered_map<Key, Row, WordsHash> rows_;
  std::bitset<1 << 16> known_;  // by hash, so that a shape without a row seldom walks the table
};

}  // namespace shunter
