#include "machine/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <utility>

namespace shunter {
namespace {

constexpr Index kSlabBytes = Index{32} << 20, kLargestInSlab = kSlabBytes / 4;
constexpr Index kFewestPagesInSlab = 4;
constexpr Index kMostBlocksInSlabs = 8192;  // Each gap splits a mapping, and a process may have only some 65,000.

Index page_bytes() {
  static const Index bytes = sysconf(_SC_PAGESIZE);
  return bytes;
}

Index whole_pages(Index bytes) { return (bytes + page_bytes() - 1) / page_bytes() * page_bytes(); }

}  // namespace

char* map_huge_pages(Index bytes) {
  void* mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const Index lead = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePage;
  char* data = static_cast<char*>(mapped) + lead;
  if (lead) munmap(mapped, lead);
  munmap(data + bytes, kHugePage - lead);
#if defined(MADV_HUGEPAGE)
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

char* Slab::take(Index bytes) {
  if (bytes < kFewestPagesInSlab * page_bytes() || bytes > kLargestInSlab || blocks_ == kMostBlocksInSlabs)
    return nullptr;
  bytes = whole_pages(bytes);
  if (bytes > left_) {
    close();
    if (!(next_ = map_huge_pages(kSlabBytes))) return nullptr;
    left_ = kSlabBytes;
  }
  ++blocks_;
  left_ -= bytes;
  return std::exchange(next_, next_ + bytes);
}

void Slab::give_back(char* data, Index bytes) {
  munmap(data, whole_pages(bytes));
  --blocks_;
}

void Slab::close() {
  if (left_) munmap(next_, std::exchange(left_, 0));
}

}  // namespace shunter
