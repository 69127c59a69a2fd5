// GPUs' queues, as Python uses them.
#pragma once

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "gpu/steps.h"
#include "python/running.h"

namespace shunter {

// A submitter, and what words its errors.
struct DeviceQueue {
  std::shared_ptr<Submitter> submitter;
  nb::object raise_error;  // given a function's name and its code
  double ticks_per_second;

  // A driver may wait for room in its queue, so it is never called with the GIL.
  template <class Work>
  auto without_gil(Work&& work) const {
    try {
      const Running running(true, false);
      return work();
    } catch (const DriverError& error) {
      raise_error(error.function ? nb::cast(error.function) : nb::none(), error.code);
      throw std::logic_error("a driver's error was not raised");
    }
  }
};

// The completion of timed work.
struct QueuedWork {
  DeviceQueue queue;
  TimedWork timed = {};

  bool done() const;
  Ticks wait() const;
  // Once it is done.
  std::vector<Ticks> ticks_by_stage(std::size_t count) const;
};

using GivenPlace = std::tuple<Index, std::int32_t, std::int32_t, std::int32_t, int>;
using GivenStep = std::tuple<Index, std::int32_t, std::int32_t, std::vector<GivenPlace>, std::vector<std::int32_t>,
                             std::vector<std::int32_t>>;
std::vector<DeviceStep> steps_of(const std::vector<GivenStep>& given);

void bind_submitters(nb::module_& m);

}  // namespace shunter
