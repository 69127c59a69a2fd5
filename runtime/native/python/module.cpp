// The bindings. shunter/_native.pyi describes them.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "machine/cpuid.h"
#include "python/dlpack.h"
#include "python/planning.h"
#include "python/sequence.h"

namespace shunter {
namespace {

using namespace nb::literals;
using Region = std::pair<HostBuffer, Index>;
using Outputs = std::vector<std::tuple<nb::object, Index, nb::object>>;

std::vector<Launch::Output> read_outputs(const Outputs& outputs) {
  std::vector<Launch::Output> read;
  for (const auto& [layout, size, backend] : outputs) read.push_back({layout, size, backend});
  return read;
}

int export_buffer(PyObject* self, Py_buffer* view, int flags) {
  const HostBuffer& host = *nb::inst_ptr<HostBuffer>(self);
  return PyBuffer_FillInfo(view, self, host.buffer->data, host.buffer->size, !host.writable, flags);
}

std::optional<HostBuffer> for_reading(std::shared_ptr<Buffer> buffer) {
  return buffer ? std::optional(HostBuffer{std::move(buffer), false}) : std::nullopt;
}

void bind_machine(nb::module_& m) {
  m.def("cpuid", cpuid).def("xcr0", xcr0).def("arm_capabilities", arm_capabilities);
  nb::class_<Clock>(m, "Clock").def(nb::init<bool>()).def("now", &Clock::now);
  nb::class_<Tally>(m, "Tally")
      .def("__init__", [](Tally* self, std::uint64_t id) { new (self) Tally{id}; })
      .def_ro("id", &Tally::id)
      .def_ro("calls", &Tally::calls)
      .def_ro("ticks", &Tally::ticks)
      .def_ro("flops", &Tally::flops)
      .def_ro("bytes", &Tally::bytes)
      .def_ro("latest", &Tally::latest)
      .def("add", &Tally::add);
  nb::class_<Timeline>(m, "Timeline")
      .def_ro("events", &Timeline::events)
      .def("add", &Timeline::add)
      .def("clear", &Timeline::clear);
}

void bind_memory(nb::module_& m) {
  static const PyType_Slot buffer_protocol[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_buffer)}, {}};
  nb::exception<OverLimit>(m, "OverLimit");
  nb::class_<HostBuffer>(m, "HostBuffer", nb::type_slots(buffer_protocol))
      .def_prop_ro("holders", [](const HostBuffer& self) { return self.buffer.use_count(); });
  m.def("lend", [](nb::handle array) { return HostBuffer{borrow(array).first->host, false}; });
  nb::class_<HostPool>(m, "HostPool")
      .def(nb::new_([](Index limit) { return std::make_shared<HostPool>(limit); }))
      .def("allocate",
           [](HostPool& self, Index bytes, bool recycle) { return HostBuffer{self.allocate(bytes, recycle), true}; })
      .def("close", &HostPool::close)
      .def_prop_ro("limit", &HostPool::limit)
      .def_prop_ro("used_bytes", &HostPool::used_bytes)
      .def_prop_ro("spare_bytes", &HostPool::spare_bytes)
      .def_prop_ro("evictable_bytes", &HostPool::evictable_bytes);
  nb::class_<WeakStorage>(m, "WeakStorage").def("get", [](const WeakStorage& self) { return self.target.lock(); });
  nb::class_<Storage>(m, "Storage")
      .def(nb::new_([](Index size) {
        auto storage = std::make_shared<Storage>();
        storage->size = size;
        return storage;
      }))
      .def_ro("size", &Storage::size)
      .def_ro("version", &Storage::version)
      .def_rw("shared", &Storage::shared)
      .def_rw("writable", &Storage::writable)
      .def_rw("uses", &Storage::uses)
      .def_rw("copies", &Storage::copies, nb::for_setter("value"_a.none()))
      .def_rw("credit", &Storage::credit, nb::for_setter("value"_a.none()))
      .def("weak", &Storage::weak_reference)
      .def_prop_ro("reused", &Storage::reused)
      .def_prop_rw(
          "host", [](const Storage& self) { return for_reading(self.host); },
          [](Storage& self, const HostBuffer& host) { self.host = host.buffer; })
      .def("take_host",
           [](Storage& self) {
             return self.host ? std::optional(HostBuffer{std::move(self.host), self.writable}) : std::nullopt;
           })
      .def("invalidate",
           [](Storage& self) {
             // Freeing a device's copy runs Python, and so other threads. They must find nothing of the old version.
             const nb::object copies = std::exchange(self.copies, nb::none());
             const nb::object credit = std::exchange(self.credit, nb::none());
             ++self.version;
             self.uses = 0;
             self.packed.clear();
           })
      .def("find_packed",
           [](const Storage& self, nb::handle key, Index offset) { return for_reading(self.find_packed(key, offset)); })
      .def("take_packed",
           [](Storage& self) {
             nb::list forms;
             for (const PackedForm& form : self.packed) {
               const std::shared_ptr<Buffer>& buffer = form.contents.buffer;
               if (buffer) forms.append(nb::make_tuple(form.key, form.offset, HostBuffer{buffer, true}));
             }
             self.packed.clear();
             return forms;
           })
      .def("keep_packed", [](Storage& self, nb::object key, Index offset, HostPool& pool, const HostBuffer& packed) {
        self.keep_packed(std::move(key), offset, pool.shared_from_this(), packed.buffer);
      });
  nb::class_<Handle>(m, "Handle", nb::is_weak_referenceable())
      .def_ro("_engine", &Handle::engine)
      .def_ro("_storage", &Handle::storage)
      .def_ro("_layout", &Handle::layout)
      .def_ro("_offset", &Handle::offset)
      .def_rw("_backend", &Handle::backend, nb::for_setter("value"_a.none()))
      .def_rw("_ticks", &Handle::ticks)
      .def("_assign", [](Handle& self, const Handle& other) { self = other; });
}

void bind_execution(nb::module_& m) {
  m.attr("KERNEL_VERSION") = SHUNTER_KERNEL_VERSION;
  m.def("instruction_sets", [] {
    nb::list sets;
    for (const KernelTable* const* entry = kKernelTables; const KernelTable* table = *entry; ++entry) {
      sets.append(nb::make_tuple(table->name, table->vector_bytes, table->tile_rows, table->tile_vectors,
                                 table->bytes.quads.multiply_tiles ? 4 : 2, table->bytes.quad_bias));
    }
    return sets;
  });
  nb::class_<Program>(m, "Program")
      .def("__init__",
           [](Program* self, std::string_view set, const std::vector<Index>& words, Clock clock, bool releases_gil) {
             new (self) Program{Plan(kernel_table(set), words), clock, releases_gil};
           })
      .def_prop_ro("scratch_bytes", [](const Program& self) { return self.plan.scratch_bytes(); })
      .def("run",
           [](const Program& self, const std::vector<Region>& regions, const HostBuffer& scratch, bool is_trial) {
             if (std::ssize(regions) != self.plan.operand_count())
               throw std::invalid_argument("wrong number of operands");
             std::vector<char*> slots;
             for (const auto& [host, offset] : regions) slots.push_back(host.buffer->data + offset);
             slots.push_back(nullptr);
             const Timed timed = self.run(slots.data(), scratch.buffer->data, is_trial);
             return nb::make_tuple(static_cast<int>(timed.outcome.fault), timed.outcome.value, timed.ticks);
           });
  nb::class_<Activity>(m, "Activity")
      .def_ro("started", &Activity::started)
      .def_rw("running", &Activity::running)
      .def("begin", &Activity::begin)
      .def("end", &Activity::end)
      .def("begin_trial", [](Activity& self) { self.interrupts_trial = false; });
  m.attr("activity") = nb::cast(&activity, nb::rv_policy::reference);
  nb::class_<Launch>(m, "Launch")
      .def("__init__",
           [](Launch* self, const Outputs& outputs, double flops, double bytes) {
             new (self) Launch{nb::none(), nb::none(), read_outputs(outputs), flops, bytes};
           })
      .def_rw("program", &Launch::program, nb::for_setter("value"_a.none()))
      .def_rw("packing", &Launch::packing, nb::for_setter("value"_a.none()))
      .def_rw("row", &Launch::row)
      .def_rw("calls", &Launch::calls)
      .def_ro("fastest", &Launch::fastest)
      .def_rw("review_calls", &Launch::review_calls)
      .def_rw("review_at", &Launch::review_at);
  nb::class_<Launcher>(m, "Launcher")
      .def("__init__",
           [](nb::pointer_and_handle<Launcher> self, nb::object type, nb::object selector,
              std::shared_ptr<HostPool> pool, Clock clock) {
             new (self.p) Launcher(std::move(type), std::move(selector), std::move(pool), clock);
             self.p->self = self.h;
           })
      .def_ro("timeline", &Launcher::timeline)
      .def_rw("profiling", &Launcher::profiling)
      .def_ro("busy_ticks", &Launcher::busy_ticks)
      .def("remember", &Launcher::remember)
      .def("forget", &Launcher::forget)
      .def("record", &Launcher::record)
      .def("wrap",
           [](Launcher& self, std::shared_ptr<Storage> storage, nb::object layout, Index offset) {
             return self.wrap({nb::borrow(self.self), std::move(storage), std::move(layout), offset, nb::none(), 0});
           })
      .def("placeholder",
           [](Launcher& self, nb::type_object type, nb::object layout) {
             return self.wrap({nb::borrow(self.self), std::make_shared<Storage>(), std::move(layout), 0, nb::none(), 0},
                              type);
           })
      .def("borrow", [](Launcher& self, nb::handle array, nb::object layout) {
        auto [storage, offset] = borrow(array);
        return self.wrap({nb::borrow(self.self), std::move(storage), std::move(layout), offset, nb::none(), 0});
      });
  nb::class_<Sequence>(m, "KernelSequence")
      .def("__init__",
           [](Sequence* self, const nb::list& sources, const Outputs& outputs, Index arena_bytes,
              std::vector<Sequence::Stage> stages) {
             std::vector<Sequence::Source> read;
             for (nb::handle source : sources)
               read.emplace_back(nb::cast<Index>(source[0]), nb::cast<Index>(source[1]), source[2]);
             new (self) Sequence(std::move(read), read_outputs(outputs), arena_bytes, std::move(stages));
           })
      .def_prop_ro("scratch_bytes", &Sequence::scratch_bytes)
      .def("run", &Sequence::run);
  m.def("states_of", states_of);
  m.def("replay", &Launcher::replay);
}

}  // namespace
}  // namespace shunter

NB_MODULE(_native, m) {
  nanobind::set_leak_warnings(false);  // tensors in module globals are alive at exit
  shunter::bind_machine(m);
  shunter::bind_memory(m);
  shunter::bind_execution(m);
  shunter::bind_planning(m);
  shunter::bind_dlpack(m);
}
