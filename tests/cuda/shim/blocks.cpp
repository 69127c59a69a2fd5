// Runs a kernel's blocks one after another, with a fiber for each thread.
// Kernels are compiled with the sanitizers' instrumentation but without their libraries. The hooks are here instead,
// and see every access: one outside the launch's buffers, or a race on shared memory, ends the launch with a fault.

#include <ucontext.h>

#include <cstdint>
#include <cstring>

namespace {

constexpr int kMostThreads = 1024, kWarp = 32, kBuffers = 12, kSharedBytes = 48 << 10;
constexpr size_t kStackBytes = (32 << 10) + 320;  // no power of two, or all stacks would share cache sets

struct Index {
  unsigned x, y, z;
};
struct Words {
  int word[32];
};
struct More {
  char* buffer[8];
  int word[88];
};
struct Range {
  uintptr_t start, size;
  bool holds(uintptr_t at, size_t bytes) const { return at - start < size && at - start + bytes <= size; }
};
// Only a fused kernel takes the last, and the others do not mind being given it.
using Kernel = void (*)(char*, char*, char*, char*, Words, More);
using Place = void* [5];

enum class State { kNew, kAtShuffle, kAtWarpBarrier, kAtBlockBarrier, kDone };
struct Fiber {
  Place start, paused;
  State state;
  int line;
};

// When a thread touched a word of shared memory. A round is one warp's run from a barrier of either kind to the next.
struct Touch {
  uint64_t thread : 10, round : 54;
};
struct History {
  Touch write, first_read, last_read;
};

alignas(64) char stacks[kMostThreads][kStackBytes];
Fiber fibers[kMostThreads];
History histories[kSharedBytes / 4];
int offered[2][kWarp], turn;  // words to shuffle; a thread offers its next before later ones have taken this one
Place scheduler;
int fibers_made, thread, block;
uint64_t round, phase_start;  // the first round since the whole block's last barrier
Kernel kernel;
void** arguments;
Range shared;
const Range* buffers;
const char* fault;

// Unlike swapcontext, these make no system call.
[[noreturn, gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void transfer(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void fiber_main() {
  if (__builtin_setjmp(fibers[thread].start)) {
    auto pointer = [](int n) { return *static_cast<char**>(arguments[n]); };
    kernel(pointer(0), pointer(1), pointer(2), pointer(3), *static_cast<Words*>(arguments[4]),
           *static_cast<More*>(arguments[5]));
    fibers[thread].state = State::kDone;
  }
  jump(scheduler);
}

[[gnu::noipa]] void make_fiber() {
  ucontext_t context;
  thread = fibers_made++;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread];
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void pause(State state, int line) {
  fibers[thread].state = state;
  fibers[thread].line = line;
  transfer(fibers[thread].paused, scheduler);
}

[[noreturn]] void fail(const char* what) {
  fault = what;
  jump(scheduler);
}

bool agree(int first, int count) {
  for (int other = first; other < first + count; ++other) {
    const Fiber &a = fibers[first], &b = fibers[other];
    if (a.state != b.state || (a.state != State::kDone && a.line != b.line)) fault = "threads part ways at a barrier";
  }
  return !fault;
}

// Until the warp is done, or at the block's barrier.
void run_warp(int first, int count) {
  do {
    if (fibers[first].state != State::kAtShuffle) ++round;  // a shuffle orders no memory
    turn ^= 1;
    for (thread = first; thread < first + count; ++thread) {
      Fiber& fiber = fibers[thread];
      transfer(scheduler, fiber.state == State::kNew ? fiber.start : fiber.paused);
      if (fault) return;
    }
  } while (agree(first, count) &&
           (fibers[first].state == State::kAtWarpBarrier || fibers[first].state == State::kAtShuffle));
}

void run_block(int threads) {
  if (shared.size) std::memset(reinterpret_cast<void*>(shared.start), 0xFF, shared.size);
  for (int each = 0; each < threads; ++each) fibers[each].state = State::kNew;
  do {
    phase_start = round + 1;
    for (int first = 0; first < threads && !fault; first += kWarp) {
      run_warp(first, threads - first < kWarp ? threads - first : kWarp);
    }
  } while (!fault && agree(0, threads) && fibers[0].state != State::kDone);
}

inline bool races_with(Touch earlier) {
  if (earlier.round < phase_start || earlier.thread == thread) return false;
  return earlier.thread / kWarp != thread / kWarp || earlier.round == round;
}

inline void touch_shared(History& history, bool writes) {
  if (races_with(history.write) || (writes && (races_with(history.first_read) || races_with(history.last_read)))) {
    fail("a race on shared memory: a barrier is missing");
  }
  Touch now{uint64_t(thread), round}, first = history.first_read;
  if (writes) {
    history.write = now;
  } else {
    bool is_first = first.round < phase_start || (first.round != round && first.thread / kWarp == thread / kWarp);
    (is_first ? history.first_read : history.last_read) = now;
  }
}

[[gnu::always_inline]] inline void access(void* pointer, size_t bytes, bool writes) {
  auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address - reinterpret_cast<uintptr_t>(stacks[thread]) < kStackBytes) return;
  if (shared.holds(address, bytes)) {
    History* words = histories + (address - shared.start) / 4;
    for (size_t word = 0; word < (bytes + 3) / 4; ++word) touch_shared(words[word], writes);
    return;
  }
  for (int n = writes ? 2 : 0; n < (writes ? 4 : kBuffers); ++n) {
    if (buffers[n].holds(address, bytes)) return;
  }
  fail(writes ? "a write out of bounds" : "a read out of bounds");
}

}  // namespace

extern "C" {

// What went wrong, or null. `allocations` are those that the kernel's pointers lie in.
const char* shim_launch(Kernel function, const uintptr_t* shared_memory, int blocks, int threads, void** parameters,
                        const Range* allocations) {
  kernel = function;
  arguments = parameters;
  buffers = allocations;
  shared = {shared_memory[0], shared_memory[1] - shared_memory[0]};
  fault = shared.size > kSharedBytes ? "too much shared memory" : nullptr;
  while (fibers_made < threads) make_fiber();
  // Backwards, since nothing promises an order.
  for (block = blocks - 1; block >= 0 && !fault; --block) run_block(threads);
  return fault;
}

Index shim_thread() { return {unsigned(thread), 0, 0}; }
Index shim_block() { return {unsigned(block), 0, 0}; }
void shim_sync_block(int line) { pause(State::kAtBlockBarrier, line); }
void shim_sync_warp(int line) { pause(State::kAtWarpBarrier, line); }
int shim_shuffle(int word, int distance) {
  if (distance <= 0 || distance >= kWarp) fail("a shuffle that leaves the warp");
  offered[turn][thread % kWarp] = word;
  pause(State::kAtShuffle, distance);
  return offered[turn ^ 1][thread % kWarp ^ distance];
}
void shim_fault(const char* what) { fail(what); }

#define HOOKS(bytes)                                                                  \
  void __tsan_read##bytes(void* address) { access(address, bytes, false); }           \
  void __tsan_write##bytes(void* address) { access(address, bytes, true); }           \
  void __tsan_unaligned_read##bytes(void* address) { access(address, bytes, false); } \
  void __tsan_unaligned_write##bytes(void* address) { access(address, bytes, true); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(void* address, size_t bytes) { access(address, bytes, false); }
void __tsan_write_range(void* address, size_t bytes) { access(address, bytes, true); }
void __tsan_init() {}
void __ubsan_handle_out_of_bounds_abort(void*, void*) { fail("an array index out of bounds"); }
void __ubsan_handle_type_mismatch_v1_abort(void*, void*) { fail("a misaligned access"); }
}
