// Buffer reuse: places in one block of memory for values whose lifetimes are known.
#pragma once

#include <vector>

#include "steps/step.h"

namespace shunter {

// Each value gets the smallest gap that holds it, and gaps that meet are joined.
class Arena {
 public:
  Index size() const { return size_; }

  Index take(Index bytes) {
    bytes = rounded(bytes);
    auto best = gaps_.end();
    for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
      if (gap->length() >= bytes && (best == gaps_.end() || gap->length() < best->length())) best = gap;
    }
    // If none is large enough, one at the end is lengthened.
    if (best == gaps_.end() && !gaps_.empty() && gaps_.back().end == size_) --best;
    const Index start = best == gaps_.end() ? size_ : best->start;
    if (best != gaps_.end() && (best->start += bytes) >= best->end) gaps_.erase(best);
    size_ = std::max(size_, start + bytes);
    return start;
  }

  void give_back(Index start, Index bytes) {
    auto gap = gaps_.insert(std::ranges::lower_bound(gaps_, start, {}, &Gap::start), {start, start + rounded(bytes)});
    if (gap != gaps_.begin() && gap[-1].end == start) --gap;
    while (gap + 1 != gaps_.end() && gap[1].start == gap->end) {
      gap->end = gap[1].end;
      gaps_.erase(gap + 1);
    }
  }

 private:
  struct Gap {
    Index start, end;
    Index length() const { return end - start; }
  };

  static Index rounded(Index bytes) { return round_up(std::max<Index>(1, bytes), kScratchAlignment); }

  Index size_ = 0;
  std::vector<Gap> gaps_;  // in the order of memory
};

}  // namespace shunter
