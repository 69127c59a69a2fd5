#include "machine/host_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <string>

namespace shunter {
namespace {

constexpr Index kAlignment = 64;
constexpr Index kMappedFrom = Index{1} << 20;  // the capacities from here on are whole pages of any usual size
constexpr Index kMostSpare = Index{1} << 30;
constexpr Index kMostSpareAfterMiss = Index{256} << 20;  // a miss shows that the spare blocks are the wrong sizes
constexpr std::size_t kMostSparesOfOneSize = 64;
constexpr Index kScratchClass = 0;         // which no capacity has
constexpr Index kExcessesInTheLimit = 64;  // a scratch block may be too large by this part of the limit

// Sixteen sizes for each doubling: a block fits the calls of nearby sizes, and wastes at most a sixteenth.
Index capacity_for(Index bytes) {
  const Index step = std::max<Index>(kAlignment, std::bit_floor(static_cast<std::uint64_t>(bytes)) / 16);
  return std::max(kAlignment, (bytes + step - 1) / step * step);
}

// Which doubling, and which of its sixteen sizes.
Index size_class(Index capacity) {
  const int shift = std::bit_width(static_cast<std::uint64_t>(capacity)) - 5;
  return 16 * shift + (capacity >> shift) % 16;
}

// Mapped blocks start at different places in a page. A load waits for an earlier store whose address ends alike.
constexpr Index kStagger = 1280, kStaggers = 3, kStaggerRoom = Index{64} << 10;

char* take_from_system(Index capacity, Index turn) {
  if (capacity < kMappedFrom) return static_cast<char*>(std::aligned_alloc(kAlignment, capacity));
  char* data = map_huge_pages(capacity + kStaggerRoom);
  return data ? data + turn % kStaggers * kStagger : nullptr;
}

void return_to_system(char* data, Index capacity) {
  if (capacity < kMappedFrom) {
    std::free(data);
  } else {
    munmap(data - reinterpret_cast<std::uintptr_t>(data) % kHugePage, capacity + kStaggerRoom);
  }
}

}  // namespace

Buffer::~Buffer() {
  if (pool_) pool_->release(data, size, recycling_);
}

Evictable::Evictable(std::shared_ptr<HostPool> pool, std::shared_ptr<Buffer> contents)
    : buffer(std::move(contents)),
      pool_(std::move(pool)),
      place_(pool_->evictables_.insert(pool_->evictables_.end(), this)) {}

Evictable::Evictable(std::shared_ptr<HostPool> pool, std::shared_ptr<Buffer>* owners)
    : Evictable(std::move(pool), std::shared_ptr<Buffer>()) {
  held_ = owners;
}

void Evictable::evict() {
  if (held_ == &buffer || held_->use_count() == 1) held_->reset();
}

Evictable::~Evictable() { pool_->evictables_.erase(place_); }

std::shared_ptr<Buffer> HostPool::allocate(Index bytes, bool recycle) {
  const Index capacity = capacity_for(std::min(bytes, limit_ + 1));
  std::vector<Spare>& spares = spares_by_size_class_[size_class(capacity)];
  Recycling recycling = recycle ? Recycling::kForItsSize : Recycling::kNone;
  char* data;
  if (recycle && bytes <= limit_ && !spares.empty()) {
    data = spares.back().data;
    spares.pop_back();
    spare_ -= capacity;
  } else {
    make_room(capacity, bytes);
    data = recycle ? nullptr : slab_.take(bytes);
    if (data) {
      recycling = Recycling::kNoneFromSlab;
    } else {
      data = take_fresh(capacity, bytes);
    }
  }
  used_ += capacity;
  return std::make_shared<Buffer>(data, bytes, shared_from_this(), recycling);
}

std::shared_ptr<Buffer> HostPool::allocate_scratch(Index bytes) {
  Index capacity = capacity_for(std::min(bytes, limit_ + 1));
  std::vector<Spare>& spares = spares_by_size_class_[kScratchClass];
  char* data = nullptr;
  for (Index at = std::ssize(spares) - 1; at >= 0 && !data; --at) {  // The newest is the likeliest to be in the cache.
    const Spare spare = spares[at];
    if (spare.capacity - capacity > limit_ / kExcessesInTheLimit) continue;
    spares.erase(spares.begin() + at);
    spare_ -= spare.capacity;
    if (spare.capacity < capacity) {
      return_to_system(spare.data, spare.capacity);  // A larger one will do its work.
    } else {
      data = spare.data;
      capacity = spare.capacity;
    }
  }
  if (!data) {
    make_room(capacity, bytes);
    data = take_fresh(capacity, bytes);
  }
  used_ += capacity;
  return std::make_shared<Buffer>(data, capacity, shared_from_this(), Recycling::kAsScratch);
}

char* HostPool::take_fresh(Index capacity, Index bytes) {
  char* data = take_from_system(capacity, capacity < kMappedFrom ? 0 : mappings_++);
  if (!data) throw OverLimit("the system refused " + std::to_string(bytes) + " bytes of memory");
  return data;
}

std::shared_ptr<Buffer> HostPool::reserve(Index bytes) {
  make_room(std::min(bytes, limit_ + 1), bytes);
  used_ += bytes;
  return {new Buffer(nullptr, 0), [pool = shared_from_this(), bytes](Buffer* buffer) {
            pool->used_ -= bytes;
            delete buffer;
          }};
}

void HostPool::make_room(Index capacity, Index bytes) {
  if (used_ + capacity > limit_ && used_ - evictable_bytes() + capacity <= limit_) {
    for (Evictable* evictable : evictables_) {
      if (used_ + capacity > limit_) evictable->evict();
    }
  }
  if (used_ + capacity > limit_) {
    throw OverLimit("needs " + std::to_string(bytes) + " bytes, but " + std::to_string(used_) + " of the " +
                    std::to_string(limit_) + " that memory_limit allows are in use; free tensors or raise it");
  }
  keep_at_most(std::min(kMostSpareAfterMiss, limit_ - used_ - capacity));
}

void HostPool::release(char* data, Index bytes, Recycling recycling) {
  const Index capacity = capacity_for(bytes);
  used_ -= capacity;
  if (recycling == Recycling::kNoneFromSlab) return slab_.give_back(data, bytes);
  std::vector<Spare>& spares =
      spares_by_size_class_[recycling == Recycling::kAsScratch ? kScratchClass : size_class(capacity)];
  if (closed_ || recycling == Recycling::kNone || capacity > kMostSpare || spares.size() >= kMostSparesOfOneSize) {
    return return_to_system(data, capacity);
  }
  spares.push_back({data, capacity, ++releases_});
  spare_ += capacity;
  keep_at_most(kMostSpare);
}

void HostPool::keep_at_most(Index spare_bytes) {
  while (spare_ > spare_bytes) {
    const auto age = [](const std::vector<Spare>& spares) { return spares.empty() ? UINT64_MAX : spares[0].freed_at; };
    std::vector<Spare>& spares = *std::ranges::min_element(spares_by_size_class_, {}, age);
    return_to_system(spares[0].data, spares[0].capacity);
    spare_ -= spares[0].capacity;
    spares.erase(spares.begin());
  }
}

void HostPool::close() {
  closed_ = true;
  for (Evictable* evictable : evictables_) evictable->evict();
  keep_at_most(0);
  slab_.close();
}

Index HostPool::evictable_bytes() const {
  Index total = 0;
  for (const Evictable* evictable : evictables_) {
    if (const auto& buffer = *evictable->held_) total += capacity_for(buffer->size);
  }
  return total;
}

}  // namespace shunter
