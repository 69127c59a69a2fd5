// Sequences, as Python makes and runs them for pipelines.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "planning/arena.h"
#include "python/device_sequence.h"
#include "python/planning.h"

namespace shunter {
namespace {

using Numbers = std::vector<Index>;
using PlacePair = std::pair<Index, Index>;

using GivenResult = std::tuple<PlacePair, nb::object, Numbers, Numbers>;

std::vector<Sequence::Result> results_of(const std::vector<GivenResult>& given) {
  std::vector<Sequence::Result> results;
  for (const auto& [place, dtype, shape, strides] : given) {
    results.push_back({{place.first, place.second}, dtype_of(dtype), shape, strides});
  }
  return results;
}

void make_sequence(Sequence* self, std::vector<Formulas::Instruction> instructions, Numbers guards, Index source_count,
                   const Numbers& varying, Numbers buffer_bytes,
                   const std::vector<std::tuple<std::shared_ptr<Family>, Numbers, Index, Index>>& given_kernels,
                   const std::vector<std::pair<Index, std::vector<PlacePair>>>& given_stages,
                   const std::vector<GivenResult>& results) {
  std::vector<Sequence::Kernel> kernels;
  for (const auto& [family, words, inputs, weights] : given_kernels)
    kernels.push_back({family, words, inputs, weights});
  std::vector<Sequence::Stage> stages;
  for (const auto& [kernel, places] : given_stages) {
    stages.push_back({kernel, {}});
    for (const auto& [slot, offset] : places) stages.back().operands.push_back({slot, offset});
  }
  new (self) Sequence(Formulas(std::move(instructions), std::move(guards)), source_count, Sizes(varying),
                      std::move(buffer_bytes), std::move(kernels), std::move(stages), results_of(results));
}

std::vector<Argument> arguments_of(Index count, const nb::list& tensors) {
  if (std::ssize(tensors) != count) throw std::invalid_argument("wrong number of tensors");
  std::vector<Argument> arguments;
  arguments.reserve(tensors.size());
  for (nb::handle tensor : tensors) arguments.push_back({nb::cast<const Handle*>(tensor), 0});
  return arguments;
}

// The results, in a list. Or else a tuple that begins with what is in the way.
nb::object run_sequence(Sequence& self, Launcher& launcher, const nb::list& tensors, const Numbers& sizes) {
  const std::vector<Argument> arguments = arguments_of(self.source_count, tensors);
  const auto bound = self.bind(launcher, arguments, Sizes(sizes), false);
  if (!bound) return nb::make_tuple("sizes");
  std::vector<nb::object> results(bound->outputs.size());
  const auto [kind, at, outcome] = self.run(launcher, *bound, arguments, results.data());
  if (kind == Sequence::Failure::kNone) return nb::cast(results);
  if (kind == Sequence::Failure::kNotOnHost) return nb::make_tuple("elsewhere", at);
  if (kind == Sequence::Failure::kFault) return nb::make_tuple("fault", at, int{outcome.fault}, outcome.value);
  nb::list forms;
  for (const auto& [weights, launch, family] : bound->packed) {
    forms.append(nb::make_tuple(weights.slot, weights.offset, launch->backend, key_of(*launch->packing),
                                bool{bound->is_read_packed[weights.slot]}));
  }
  return nb::make_tuple("unpacked", forms);
}

// The results' layouts, the most memory that it takes, and the expected seconds on each backend.
// A tensor that is still to be made is None.
nb::object forecast(Sequence& self, Launcher& launcher, const nb::list& tensors, const Numbers& sizes) {
  const auto bound = self.bind(launcher, arguments_of(self.source_count, tensors), Sizes(sizes), false);
  if (!bound) return nb::none();
  nb::list layouts;
  for (const auto& output : bound->outputs) layouts.append(output.layout);
  Index bytes = bound->arena_bytes + bound->scratch_bytes;
  for (Index more : bound->buffer_bytes) bytes += more;
  std::unordered_map<PyObject*, double> totals;
  for (const auto& launch : bound->launches) totals[launch->backend.ptr()] += launch->seconds;
  nb::dict seconds;
  for (const auto& [backend, total] : totals) seconds[nb::handle(backend)] = total;
  return nb::make_tuple(layouts, bytes, seconds);
}

using GivenCall = std::tuple<std::vector<GivenStep>, std::array<Index, 3>, bool, Numbers, std::shared_ptr<Launch>,
                             nb::object, nb::object>;

std::shared_ptr<DeviceSequence> make_device_sequence(
    nb::object device, nb::object word_fault, nb::object demand, const std::vector<std::array<Index, 3>>& given_ranges,
    const std::vector<Formulas::Instruction>& instructions, Numbers guards, const Numbers& varying,
    const Numbers& weights, std::vector<bool> takes_number, Numbers buffer_bytes,
    const std::vector<GivenCall>& given_calls,
    const std::vector<std::tuple<Index, std::vector<PlacePair>, Index, Index>>& given_stages,
    const std::vector<GivenResult>& results) {
  std::vector<DeviceSequence::Range> ranges;
  for (const auto& [variable, low, high] : given_ranges) ranges.push_back({variable, low, high});
  std::vector<DeviceSequence::Call> calls;
  for (const auto& [steps, sizes, reports, shapes, launch, kind, reason] : given_calls) {
    calls.push_back({steps_of(steps), sizes[0], sizes[1], sizes[2], reports, shapes, launch, kind, reason});
  }
  std::vector<DeviceSequence::Stage> stages;
  for (const auto& [call, places, indices, length] : given_stages) {
    stages.push_back({call, {}, indices, length});
    for (const auto& [slot, offset] : places) stages.back().operands.push_back({slot, offset});
  }
  const Index source_count = std::ssize(takes_number);
  return std::make_shared<DeviceSequence>(DeviceSequence::Description{
      device, word_fault, demand, std::move(ranges), Formulas(instructions, std::move(guards)), source_count,
      Sizes(varying), Sizes(weights), std::move(takes_number), std::move(buffer_bytes), std::move(calls),
      std::move(stages), results_of(results)});
}

// As run_sequence.
nb::object run_on_device(DeviceSequence& self, Launcher& launcher, const nb::list& tensors, const Numbers& sizes) {
  using Failure = DeviceSequence::Failure;
  const std::vector<Argument> arguments = arguments_of(self.source_count(), tensors);
  const auto bound = self.bind(arguments, Sizes(sizes));
  if (!bound) return nb::make_tuple("sizes");
  std::vector<nb::object> results(self.result_count());
  const auto [kind, source] = self.run(launcher, bound, arguments, results.data(), false);
  if (kind == Failure::kNone) return nb::cast(results);
  if (kind == Failure::kElsewhere) return nb::make_tuple("elsewhere", source);
  return nb::make_tuple(kind == Failure::kChanged ? "changed" : "driver");
}

// What a plan depends on: where each tensor is, and its layout. Of one that varies, only the dtype, the rank and
// whether it is dense. With `counts_reuse`, also whether it is worth packing. With `sizes`, also the buckets of those
// and of the sizes that vary.
nb::bytes plan_key(const nb::list& tensors, const Numbers& varying, bool counts_reuse,
                   const std::optional<Numbers>& sizes) {
  Numbers key;
  const auto add_buckets = [&](std::span<const Index> all) {
    for (Index size : all) key.push_back(std::bit_width(static_cast<std::uint64_t>(size - 1)));
  };
  if (sizes) add_buckets(*sizes);
  key.reserve(6 * tensors.size());
  Index position = 0;
  for (nb::handle object : tensors) {
    const Handle& tensor = nb::cast<const Handle&>(object);
    const Storage& storage = *tensor.storage;
    const Layout& layout = layout_in(tensor.layout);
    const bool varies = std::ranges::find(varying, position++) != varying.end();
    // Without any copy, another thread is writing it on the host.
    const Index place = storage.copies.is_none() ? 0 : storage.is_on_host() ? 1 : 2;
    const Index use = counts_reuse ? (storage.reuse() != Reuse::kFresh) | storage.shared << 1 : 0;
    key.push_back(place | use << 2 | (varies && layout.is_dense()) << 4 | layout.dtype << 8 | layout.rank() << 16);
    if (varies && sizes) add_buckets(layout.shape);
    if (varies) continue;
    key.insert(key.end(), layout.shape.begin(), layout.shape.end());
    key.insert(key.end(), layout.strides.begin(), layout.strides.end());
  }
  return nb::bytes(key.data(), key.size() * sizeof(Index));
}

}  // namespace

void bind_sequence(nb::module_& m) {
  m.attr("FORMULA_FUNCTIONS") = Formulas::kNames;
  nb::class_<Sequence>(m, "KernelSequence")
      .def("__init__", make_sequence)
      .def("covers",
           [](Sequence& self, Launcher& launcher, const nb::list& tensors, const Numbers& sizes) {
             return self.bind(launcher, arguments_of(self.source_count, tensors), Sizes(sizes), false) != nullptr;
           })
      .def("forecast", forecast)
      .def("run", run_sequence);
  nb::class_<DeviceSequence>(m, "DeviceSequence")
      .def(nb::new_(&make_device_sequence), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("load", &DeviceSequence::load)
      .def("covers",
           [](DeviceSequence& self, const nb::list& tensors, const Numbers& sizes) {
             // A plan may have many cases to try, and a model many weights, which are not needed for this.
             std::vector<Argument> inputs;
             for (Index at = 0; at < self.varying_end(); ++at)
               inputs.push_back({nb::cast<const Handle*>(tensors[at]), 0});
             return self.bind(inputs, Sizes(sizes)) != nullptr;
           })
      .def("forecast",
           [](DeviceSequence& self, const nb::list& tensors, const Numbers& sizes) -> nb::object {
             const auto bound = self.bind(arguments_of(self.source_count(), tensors), Sizes(sizes));
             return bound ? nb::object(nb::make_tuple(bound->layouts, bound->arena_bytes)) : nb::none();
           })
      .def("run", run_on_device);
  nb::class_<DeviceSequence::Sample>(m, "TimedRun")
      .def("__call__", [](const DeviceSequence::Sample& self, Launcher& launcher, Ticks start, Ticks) {
        self.sequence->record(launcher, *self.bound, nb::cast<const QueuedWork&>(self.work), start);
      });
  nb::class_<Arena>(m, "Arena")
      .def(nb::init<>())
      .def_prop_ro("size", &Arena::size)
      .def("take", &Arena::take)
      .def("give_back", &Arena::give_back);
  m.def("plan_key", plan_key, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace shunter
