// The profile's rows: totals for each kind of call and set of shapes. shunter._profiling.profiler reports them.
#pragma once

#include <memory>
#include <unordered_map>

#include "machine/clock.h"
#include "python/layout.h"

namespace shunter {

struct WordsHash {
  std::size_t operator()(std::span<const Index> words) const { return hash_of(words); }
};

class ProfileRows {
 public:
  struct Row {
    nb::object kind;  // interned: its op, backend and dtype
    nb::object reason;
    std::shared_ptr<Tally> tally;
  };

  explicit ProfileRows(std::size_t most) : most_(most) {}

  // `shapes` has each one's rank and sizes. When the table is full, further shapes share the row that has none.
  Row& find(nb::handle kind, const Sizes& shapes) {
    Sizes key{reinterpret_cast<Index>(kind.ptr())};
    key.append(shapes);
    auto found = rows_.find(key);
    if (found == rows_.end()) found = rows_.try_emplace(rows_.size() < most_ ? key : Sizes{key[0]}).first;
    if (!found->second.tally) found->second = {nb::borrow(kind), {}, std::make_shared<Tally>()};
    return found->second;
  }

  // Each row's kind, shapes, reason and tally.
  nb::list list() const;
  void clear() { rows_.clear(); }

 private:
  std::size_t most_;
  std::unordered_map<Sizes, Row, WordsHash> rows_;
};

}  // namespace shunter
