#include "python/submitters.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "gpu/cuda.h"
#include "gpu/opencl.h"
#include "gpu/vulkan.h"

namespace shunter {
namespace {

struct CudaQueue : DeviceQueue {
  CudaSubmitter& cuda() const { return static_cast<CudaSubmitter&>(*submitter); }
};
struct VulkanQueue : DeviceQueue {};
struct OpenclQueue : DeviceQueue {};

// One call's steps for its very sizes.
struct FixedSteps {
  std::vector<Index> registers;
  std::vector<DeviceKernel> kernels;
  std::vector<DeviceStep> steps;
};

template <class Work>
QueuedWork timed(const DeviceQueue& queue, Work&& work) {
  QueuedWork queued{queue};
  queue.without_gil([&] {
    Session session(*queue.submitter, &queued.timed);
    work(session);
    session.submit();
  });
  return queued;
}

QueuedWork submit(const DeviceQueue& queue, const FixedSteps& fixed, const nb::list& slots) {
  std::vector<DeviceRegion> regions;
  for (nb::handle slot : slots) regions.push_back({nb::cast<DeviceBuffer*>(slot[0]), nb::cast<Index>(slot[1])});
  return timed(queue, [&](Session& session) {
    for (const DeviceStep& step : fixed.steps) {
      step.issue(session, fixed.registers.data(), fixed.kernels.data(), regions.data());
    }
  });
}

void link_functions(const DeviceQueue& queue, const nb::callable& find) {
  queue.submitter->link([&](const char* name, void* known) {
    const nb::object address = find(name);
    return address.is_none() ? known : reinterpret_cast<void*>(nb::cast<std::uintptr_t>(address));
  });
}

}  // namespace

bool QueuedWork::done() const {
  return queue.without_gil([&] {
    return std::ranges::all_of(timed.parts, [](const TimedWork::Part& part) { return part.timer->has_ended(false); });
  });
}

Ticks QueuedWork::wait() const {
  double seconds = 0;
  for (const TimedWork::Part& part : timed.parts) {
    while (!queue.without_gil([&] { return part.timer->has_ended(true); })) {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    }
    for (double lap : part.timer->lap_seconds) seconds += lap;
  }
  return std::max<Ticks>(1, seconds * queue.ticks_per_second);
}

std::vector<Ticks> QueuedWork::ticks_by_stage(std::size_t count) const {
  std::vector<Ticks> ticks(count, 1);
  for (const auto& [timer, stages] : timed.parts) {
    for (std::size_t lap = 0; lap < stages.size(); ++lap) {
      ticks[stages[lap]] += timer->lap_seconds[lap] * queue.ticks_per_second;
    }
  }
  return ticks;
}

std::vector<DeviceStep> steps_of(const std::vector<GivenStep>& given) {
  std::vector<DeviceStep> steps;
  for (const auto& [kernel, groups, microseconds, places, words, more_words] : given) {
    if (places.size() < kBuffers || places.size() > kBuffers + kMoreBuffers || words.size() > kWords - kBuffers ||
        more_words.size() > kMoreWords - kMoreBuffers) {
      throw std::invalid_argument("a step has more arguments than a kernel takes");
    }
    steps.push_back({kernel, groups, microseconds, {}, words, more_words});
    for (const auto& [slot, low, first, high, itemsize] : places) {
      steps.back().places.push_back({slot, low, first, high, itemsize});
    }
  }
  return steps;
}

void bind_submitters(nb::module_& m) {
  using namespace nb::literals;
  m.attr("MOST_WRITTEN_BYTES") = kMostWrittenBytes;
  m.attr("MOST_LAPS") = kMostLaps;
  m.attr("LONGEST_SUBMISSION_MICROSECONDS") = Session::kLongestMicroseconds;
  nb::class_<DeviceBuffer>(m, "DeviceBuffer")
      .def(nb::init<DriverHandle, Index>(), "handle"_a, "start"_a = 0)
      .def_ro("handle", &DeviceBuffer::handle)
      .def_ro("used", &DeviceBuffer::used)
      .def_ro("written", &DeviceBuffer::written);
  nb::class_<DeviceKernel>(m, "DeviceKernel")
      .def("__init__",
           [](DeviceKernel* self, DriverHandle handle, Index threads, bool is_fused) {
             new (self) DeviceKernel{is_fused ? DeviceKernel::kFused : DeviceKernel::kPlain, handle, threads};
           })
      .def_static("of_cublas", [](DriverHandle handle) { return DeviceKernel{DeviceKernel::kGemm, handle, 0}; });
  nb::class_<FixedSteps>(m, "FixedSteps")
      .def("__init__", [](FixedSteps* self, std::vector<Index> registers, std::vector<DeviceKernel> kernels,
                          const std::vector<GivenStep>& steps) {
        new (self) FixedSteps{std::move(registers), std::move(kernels), steps_of(steps)};
      });
  nb::class_<QueuedWork>(m, "QueuedWork").def("done", &QueuedWork::done).def("wait", &QueuedWork::wait);
  nb::class_<DeviceQueue>(m, "DeviceQueue")
      .def("link", link_functions)
      .def("submit", submit)
      .def("write",
           [](const DeviceQueue& self, DeviceBuffer& target, const nb::bytes& data) {
             const Window window{&target, target.start, static_cast<Index>(data.size())};
             const void* bytes = data.data();
             return timed(self, [&](Session& session) { session.open().write(window, bytes); });
           })
      .def("finish", [](const DeviceQueue& self) { self.without_gil([&] { self.submitter->finish(); }); })
      .def("close_to_others", [](const DeviceQueue& self) {
        self.without_gil([&] {
          const std::lock_guard lock(self.submitter->mutex);
          self.submitter->only_thread = std::this_thread::get_id();
        });
      });
  nb::class_<CudaQueue, DeviceQueue>(m, "CudaQueue")
      .def("__init__",
           [](CudaQueue* self, nb::object raise_error, double hz, DriverHandle context, DriverHandle stream) {
             new (self) CudaQueue{{std::make_shared<CudaSubmitter>(context, stream), raise_error, hz}};
           })
      .def("order", [](const CudaQueue& self, DriverHandle stream,
                       std::uint64_t submission) { self.without_gil([&] { self.cuda().order(stream, submission); }); })
      .def("has_finished", [](const CudaQueue& self, std::uint64_t submission) {
        return self.without_gil([&] { return self.cuda().has_finished(submission); });
      });
  nb::class_<OpenclQueue, DeviceQueue>(m, "OpenclQueue")
      .def("__init__",
           [](OpenclQueue* self, nb::object raise_error, double hz, DriverHandle context, DriverHandle queue) {
             new (self) OpenclQueue{{std::make_shared<OpenclSubmitter>(context, queue), raise_error, hz}};
           });
  using Setup = VulkanSubmitter::Setup;
  nb::class_<VulkanQueue, DeviceQueue>(m, "VulkanQueue")
      .def("__init__",
           [](VulkanQueue* self, nb::object raise_error, double hz, std::array<DriverHandle, 3> handles,
              std::array<std::array<DriverHandle, 2>, 2> layouts, std::pair<int, double> timestamps,
              decltype(Setup::new_batch) new_batch, decltype(Setup::new_sets) new_sets) {
             const auto [device, queue, more_words] = handles;
             const VulkanSubmitter::Layout plain{layouts[0][0], layouts[0][1]}, fused{layouts[1][0], layouts[1][1]};
             Setup setup{device,    queue,   more_words, {plain, fused}, timestamps.first, timestamps.second,
                         new_batch, new_sets};
             new (self) VulkanQueue{{std::make_shared<VulkanSubmitter>(std::move(setup)), raise_error, hz}};
           })
      .def("copy", [](const VulkanQueue& self, DeviceBuffer& source, Index from, DeviceBuffer& target, Index to,
                      Index size, bool is_for_host) {
        return timed(self, [&](Session& session) {
          static_cast<VulkanSubmitter&>(session.open()).copy({&source, from, size}, {&target, to, size}, is_for_host);
        });
      });
}

}  // namespace shunter
