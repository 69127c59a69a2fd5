// Runs, for exported code, the plans that the CPU's planner wrote into its weights.
#include <sys/mman.h>

#include <cstdlib>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "steps/plan.h"

namespace shunter {
namespace {

constexpr int kOutOfMemory = 3, kUnfilledIndex = 4;
constexpr Index kHugePage = 2 << 20;
using Block = std::unique_ptr<char, decltype([](char* data) { std::free(data); })>;

Block allocate(Index size) {
  const bool huge = size >= kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : 4096, size + 1)) throw std::bad_alloc();
  if (huge) madvise(data, size, MADV_HUGEPAGE);
  return Block(static_cast<char*>(data));
}

// For as long as the program runs. Weights share large blocks, so that small ones lie in huge pages too.
char* allocate_for_good(Index size) {
  static char* next;
  static Index left = 0;
  size = round_up(size, kScratchAlignment);
  if (size > left) {
    const Index more = std::max(size, 16 * kHugePage);
    next = allocate(more).release();
    left = more;
  }
  left -= size;
  return std::exchange(next, next + size);
}

int run(const Plan& plan, char** slots) {
  thread_local Block scratch;
  thread_local Index scratch_bytes = -1;
  if (plan.scratch_bytes() > scratch_bytes) {
    scratch = allocate(plan.scratch_bytes());
    scratch_bytes = plan.scratch_bytes();
  }
  const Outcome outcome = plan.run(slots, scratch.get(), Stop());
  return outcome.fault == kIndexOutOfRange && outcome.value == kNoIndex ? kUnfilledIndex : int{outcome.fault};
}

// The start of a call's words. The plan and the packer follow it.
struct Header {
  Index table, packed_bytes, packed_slot, plan_length, packer_length;
};

struct Call {
  Call(const Header& header, char* weights) : plan(read(header, 0, header.plan_length)) {
    if (!header.packer_length) return;
    packed = allocate_for_good(header.packed_bytes);
    char* slots[] = {weights, packed, nullptr};
    run(read(header, header.plan_length, header.packer_length), slots);
  }

  static Plan read(const Header& header, Index start, Index length) {
    const Index* words = reinterpret_cast<const Index*>(&header + 1) + start;
    return {*kKernelTables[header.table], {words, words + length}};
  }

  Plan plan;
  char* packed = nullptr;
};

const Call& prepared(const Header* header, char* weights) {
  static std::mutex mutex;
  static std::unordered_map<const Header*, Call> calls;
  const std::lock_guard lock(mutex);
  return calls.try_emplace(header, *header, weights).first->second;
}

}  // namespace

extern "C" int shunter_native(const Index* words, char** slots) {
  try {
    const auto* header = reinterpret_cast<const Header*>(words);
    const Call& call = prepared(header, slots[1]);
    if (call.packed) slots[header->packed_slot] = call.packed;
    return run(call.plan, slots);
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

}  // namespace shunter
