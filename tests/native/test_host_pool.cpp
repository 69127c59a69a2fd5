#include <sys/mman.h>

#include <cstring>
#include <random>

#include "check.h"
#include "machine/host_pool.h"

namespace {

using namespace shunter;

constexpr Index kMiB = 1 << 20;

bool refuses(HostPool& pool, Index bytes) {
  try {
    pool.allocate(bytes);
    return false;
  } catch (const OverLimit&) {
    return true;
  }
}

void test_blocks_stay_apart_and_within_the_limit() {
  const auto pool = std::make_shared<HostPool>(8 * kMiB);
  std::mt19937 random(0);
  std::vector<std::shared_ptr<Buffer>> held(24);
  int refusals = 0;
  for (int round = 0; round < 500; ++round) {
    const char slot = static_cast<char>(random() % held.size());
    std::shared_ptr<Buffer>& buffer = held[slot];
    if (buffer && buffer->size) CHECK(buffer->data[0] == slot && buffer->data[buffer->size - 1] == slot);
    buffer.reset();
    try {
      const Index most = Index{1} << random() % 24;
      const Index bytes = random() % most;
      buffer = round % 5 == 1 ? pool->allocate_scratch(bytes) : pool->allocate(bytes, round % 5 != 0);
      CHECK(buffer->size >= bytes);
      CHECK(reinterpret_cast<std::uintptr_t>(buffer->data) % 64 == 0);
      std::memset(buffer->data, slot, buffer->size);
    } catch (const OverLimit&) {
      ++refusals;
    }
    CHECK(pool->used_bytes() + pool->spare_bytes() <= pool->limit());
  }
  CHECK(refusals > 0);
  held.clear();
  CHECK(pool->used_bytes() == 0);
}

void test_a_freed_block_is_reused_unless_it_is_not_to_be() {
  const auto pool = std::make_shared<HostPool>(kMiB);
  pool->allocate(4096, false);
  CHECK(pool->spare_bytes() == 0);
  const char* first = pool->allocate(4096)->data;
  CHECK(pool->spare_bytes() == 4096);
  CHECK(pool->allocate(4090)->data == first);
}

void test_runs_of_any_size_share_the_scratch_of_the_largest() {
  const auto pool = std::make_shared<HostPool>(512 * kMiB);
  pool->allocate_scratch(kMiB);
  const char* largest = pool->allocate_scratch(4 * kMiB)->data;
  for (Index bytes : {kMiB, 3 * kMiB, Index{1000}}) CHECK(pool->allocate_scratch(bytes)->data == largest);
  CHECK(pool->spare_bytes() == 4 * kMiB && pool->used_bytes() == 0);
  // One that would take much of the limit for nothing is left.
  pool->allocate_scratch(64 * kMiB);
  CHECK(pool->allocate_scratch(kMiB)->size == kMiB);
}

void test_weights_lie_end_to_end_and_are_freed_one_by_one() {
  const auto pool = std::make_shared<HostPool>(256 * kMiB);
  std::vector<std::shared_ptr<Buffer>> weights;
  for (int i = 0; i < 80; ++i) weights.push_back(pool->allocate(kMiB / 2 - 100, false));  // more than one slab holds
  CHECK(weights[1]->data == weights[0]->data + kMiB / 2);
  for (int i = 0; i < 80; i += 2) {
    unsigned char is_resident;
    char* freed = weights[i]->data;
    weights[i].reset();
    CHECK(mincore(freed, 1, &is_resident) != 0);  // It is no longer mapped.
  }
  pool->close();
  for (int i = 1; i < 80; i += 2) std::memset(weights[i]->data, 1, weights[i]->size);
}

void test_the_oldest_evictable_goes_first_and_only_if_that_helps() {
  const auto pool = std::make_shared<HostPool>(4 * kMiB);
  const auto kept = pool->allocate(kMiB);
  const Evictable older(pool, pool->allocate(kMiB)), newer(pool, pool->allocate(kMiB));
  CHECK(refuses(*pool, 4 * kMiB) && refuses(*pool, INT64_MAX));
  CHECK(pool->evictable_bytes() == 2 * kMiB);
  CHECK(!refuses(*pool, 2 * kMiB));
  CHECK(!older.buffer && newer.buffer);
}

void test_a_block_outlives_its_closed_pool() {
  auto pool = std::make_shared<HostPool>(4 * kMiB);
  const auto buffer = pool->allocate(2 * kMiB);
  pool->allocate(100);
  pool->close();
  CHECK(pool->spare_bytes() == 0);
  pool.reset();
  std::memset(buffer->data, 1, buffer->size);
}

}  // namespace

int main() {
  test_blocks_stay_apart_and_within_the_limit();
  test_a_freed_block_is_reused_unless_it_is_not_to_be();
  test_runs_of_any_size_share_the_scratch_of_the_largest();
  test_weights_lie_end_to_end_and_are_freed_one_by_one();
  test_the_oldest_evictable_goes_first_and_only_if_that_helps();
  test_a_block_outlives_its_closed_pool();
}
