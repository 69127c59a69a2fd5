// Memory from the system, in huge pages where it has them.
#pragma once

#include "kernels/table.h"

namespace shunter {

constexpr Index kHugePage = Index{2} << 20;

// Whole pages, from the start of a huge one. Null if the system refuses.
char* map_huge_pages(Index bytes);

// Lays blocks end to end, so that those smaller than a huge page get its speed too: fewer page faults, and fewer misses
// of the TLB as a model's weights stream past. A block goes back to the system when it is freed, and leaves a gap.
class Slab {
 public:
  Slab() = default;
  Slab(const Slab&) = delete;
  ~Slab() { close(); }

  // Null for a block that is better had elsewhere.
  char* take(Index bytes);
  void give_back(char* data, Index bytes);
  // Gives back what has not been taken.
  void close();

 private:
  char* next_ = nullptr;
  Index left_ = 0, blocks_ = 0;
};

}  // namespace shunter
