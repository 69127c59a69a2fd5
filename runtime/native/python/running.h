// Running kernels from Python: without the GIL, and until they are done or told to stop.
#pragma once

#include <nanobind/nanobind.h>

#include "machine/clock.h"
#include "steps/plan.h"

namespace shunter {

namespace nb = nanobind;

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

// Stops the kernels that run where it is the value of the context variable STOP_TOKEN. Any thread may set it.
struct StopToken {
  std::atomic<bool> is_set = false;
};

// While it lives, the thread may be without the GIL. On the main thread, Python's signal handlers still get their turn.
class Running {
 public:
  Running(bool releases_gil, bool is_trial);
  Running(const Running&) = delete;
  ~Running();

  const Stop& stop() const { return stop_; }

 private:
  static bool check_signals(void* self);

  nb::object token_;
  Stop stop_;
  PyThreadState* state_;
};

// For a function that may give up the GIL, as any in Python may.
nb::object call_python(nb::handle function, std::initializer_list<PyObject*> arguments = {});

// What a signal handler raised meanwhile, as Ctrl-C's does. Call it after a run, with the GIL.
inline void raise_if_interrupted(Outcome outcome) {
  if (outcome.fault == kCancelled && PyErr_Occurred()) throw nb::python_error();
}

struct Program {
  Plan plan;
  Clock clock;
  bool releases_gil;         // giving it up and getting it back can cost more than a small kernel
  bool is_stoppable = true;  // a write is not, so that its tensor stays whole

  static bool is_worth_releasing_gil(double seconds, Index threads) { return threads > 1 || seconds > 10e-6; }
};

void bind_running(nb::module_& m);

}  // namespace shunter
