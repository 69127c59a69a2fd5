// Host memory under a limit. Freed blocks are kept for reuse, because faulting in fresh pages costs more than
// most kernels. Not thread-safe: Python uses it under the GIL.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <stdexcept>
#include <vector>

#include "kernels/table.h"
#include "machine/pages.h"

namespace shunter {

class HostPool;

struct OverLimit : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What becomes of a block that is freed.
enum class Recycling { kNone, kNoneFromSlab, kForItsSize, kAsScratch };

// A block of a pool, or a window on memory that someone else owns.
class Buffer {
 public:
  Buffer(char* start, Index bytes, std::shared_ptr<HostPool> pool = nullptr, Recycling recycling = Recycling::kNone)
      : data(start), size(bytes), pool_(std::move(pool)), recycling_(recycling) {}
  Buffer(const Buffer&) = delete;
  ~Buffer();

  char* const data;
  const Index size;

 private:
  std::shared_ptr<HostPool> pool_;
  Recycling recycling_;
};

// A buffer that can be made again, such as packed weights. Its pool takes it back when memory is short.
class Evictable {
 public:
  Evictable(std::shared_ptr<HostPool> pool, std::shared_ptr<Buffer> contents);
  // For a buffer that stays where its owner has it, and is evicted only while nobody else holds it.
  Evictable(std::shared_ptr<HostPool> pool, std::shared_ptr<Buffer>* owners);
  Evictable(const Evictable&) = delete;
  ~Evictable();

  std::shared_ptr<Buffer> buffer;  // null once evicted

 private:
  friend class HostPool;

  void evict();

  std::shared_ptr<Buffer>* held_ = &buffer;
  std::shared_ptr<HostPool> pool_;
  std::list<Evictable*>::iterator place_;
};

class HostPool : public std::enable_shared_from_this<HostPool> {
 public:
  explicit HostPool(Index limit) : limit_(limit) {}
  ~HostPool() { keep_at_most(0); }

  // Gives up spare blocks and then evictable ones to make room, or throws OverLimit.
  // Without `recycle`, the block goes back to the system when it is freed.
  std::shared_ptr<Buffer> allocate(Index bytes, bool recycle = true);
  // At least `bytes`, for the length of one run. It may be a larger run's block, so that calls of changing sizes work
  // in the same pages.
  std::shared_ptr<Buffer> allocate_scratch(Index bytes);
  // Counts memory that is taken elsewhere, such as an integrated GPU's, for as long as the result lives. It has no
  // bytes.
  std::shared_ptr<Buffer> reserve(Index bytes);
  // Frees all that can be freed, and keeps no spare blocks from now on.
  void close();

  Index limit() const { return limit_; }
  Index used_bytes() const { return used_; }
  Index spare_bytes() const { return spare_; }
  Index evictable_bytes() const;

 private:
  friend class Buffer;
  friend class Evictable;

  struct Spare {
    char* data;
    Index capacity;
    std::uint64_t freed_at;
  };

  // For a block that there is room for.
  char* take_fresh(Index capacity, Index bytes);
  void release(char* data, Index bytes, Recycling recycling);
  void keep_at_most(Index spare_bytes);
  void make_room(Index capacity, Index bytes);

  const Index limit_;
  Index used_ = 0, spare_ = 0;
  bool closed_ = false;
  std::uint64_t releases_ = 0;
  Index mappings_ = 0;
  Slab slab_;  // for blocks that are not recycled, which are mostly weights
  std::array<std::vector<Spare>, 64 * 16> spares_by_size_class_;  // oldest first
  std::list<Evictable*> evictables_;                              // oldest first
};

}  // namespace shunter
