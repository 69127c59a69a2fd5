// The path of a repeated call: one lookup and one launch. Anything unusual is left to Python.
#pragma once

#include <optional>
#include <unordered_map>

#include "python/handle.h"
#include "steps/plan.h"

namespace shunter {

// Users' calls in this process, which the tuner's trials give way to.
struct Activity {
  std::uint64_t started = 0;
  Index running = 0;
  std::atomic<bool> interrupts_trial = false;

  void begin() {
    ++started;
    ++running;
    interrupts_trial.store(true, std::memory_order_relaxed);
  }
  void end() { --running; }
};
extern Activity activity;

class WithoutGil {
 public:
  explicit WithoutGil(bool releases) : state_(releases ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_;
};

struct Timed {
  Outcome outcome;
  Ticks start, ticks;
};

// A plan with what it takes to run it from Python.
struct Program {
  Plan plan;
  Clock clock;
  bool releases_gil;  // giving it up and getting it back can cost more than a small kernel

  Timed run(char** slots, char* scratch, bool is_trial) const;
};

// One decided call, and the times that it has taken.
struct Launch {
  struct Output {
    nb::object layout;
    Index bytes;
    nb::object backend;
  };

  nb::object program;  // None unless the kernel is native
  nb::object packing;  // the key of the packed form that stands in for the weights, or None
  std::vector<Output> outputs;
  double flops, bytes;
  std::shared_ptr<Tally> row = nullptr;  // of the profile
  std::uint64_t calls = 0;               // since the last review
  Ticks fastest = 0;                     // likewise
  std::uint64_t review_calls = 0;        // Python looks again when both of these are reached
  Ticks review_at = 0;
};

class Launcher {
 public:
  Launcher(nb::object type, nb::object selector_variable, std::shared_ptr<HostPool> host_pool, Clock clock)
      : tensor_type_(std::move(type)),
        selector_(std::move(selector_variable)),
        pool_(std::move(host_pool)),
        clock_(clock) {}

  // The result of a call that `remember` was told of; None if Python has to look at it.
  // `weights` is the position of the operand that is worth packing, or -1.
  static nb::object replay(nb::handle op, nb::tuple operands, nb::tuple options, int weights);

  void remember(nb::handle op, nb::tuple operands, nb::tuple options, bool reused, nb::object launch);
  void forget() { table_.clear(); }
  void record(Launch& launch, Ticks start, Ticks ticks);
  nb::object wrap(Handle handle, nb::handle type = {}) const;
  nb::object wrap_output(const Launch::Output& output, std::shared_ptr<Buffer> buffer, Ticks ticks) const;
  std::shared_ptr<Buffer> allocate(Index bytes) { return pool_->allocate(bytes); }
  Clock clock() const { return clock_; }

  nb::handle self;  // the Python object, which owns this
  Timeline timeline;
  bool profiling = true;
  Ticks busy_ticks = 0;

 private:
  static constexpr std::size_t kMostOperands = 4, kMostOutputs = 2, kMostEntries = 4096;

  struct Key {
    std::array<PyObject*, 2 + kMostOperands> identities;  // op, selector, layouts
    PyObject* options;
    std::size_t hash;
    bool reused;
    bool operator==(const Key& other) const;
  };
  struct KeyHash {
    std::size_t operator()(const Key& key) const { return key.hash; }
  };
  struct Entry {
    nb::object launch;
    std::vector<nb::object> keeps_key_alive;
  };
  using Operands = std::span<Handle* const>;

  std::optional<Key> key_for(nb::handle op, Operands operands, nb::handle options, bool reused) const;
  nb::object launch(nb::object entry, Operands operands, int weights);

  nb::object tensor_type_, selector_;
  std::shared_ptr<HostPool> pool_;
  Clock clock_;
  std::unordered_map<Key, Entry, KeyHash> table_;
};

}  // namespace shunter
