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
#include "python/host_values.h"
#include "python/planning.h"
#include "python/quantizing.h"
#include "python/rules.h"

namespace shunter {
namespace {

using namespace nb::literals;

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
      .def(nb::init<>())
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
  m.def("lend", [](nb::handle array) {
    const std::shared_ptr<Storage> storage = borrow(array).first;
    return HostBuffer{storage->host, storage->writable};
  });
  nb::class_<HostPool>(m, "HostPool")
      .def(nb::new_([](Index limit) { return std::make_shared<HostPool>(limit); }))
      .def("allocate",
           [](HostPool& self, Index bytes, bool recycle) { return HostBuffer{self.allocate(bytes, recycle), true}; })
      .def("reserve", [](HostPool& self, Index bytes) { return HostBuffer{self.reserve(bytes), false}; })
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
      .def_rw("derived", &Storage::derived, nb::for_setter("value"_a.none()))
      .def("let_evict",
           [](Storage& self, std::shared_ptr<HostPool> pool) {
             self.evictable_host.emplace(std::move(pool), &self.host);
           })
      .def("weak", &Storage::weak_reference)
      .def_rw("is_owned", &Storage::is_owned)
      .def_rw("never_packs", &Storage::never_packs)
      .def_prop_ro("reuse", &Storage::reuse)
      .def_prop_ro("is_on_host", &Storage::is_on_host)
      .def_prop_ro("only_form",
                   [](const Storage& self) -> nb::object {
                     if (!self.only_form) return nb::none();
                     return nb::make_tuple(key_of(self.only_form->first), for_reading(self.only_form->second));
                   })
      .def("keep_only",
           [](Storage& self, const FormNumbers& key, const HostBuffer& packed) {
             self.only_form.emplace(form_of(key), packed.buffer);
             self.packed.clear();
             self.host.reset();
           })
      .def_prop_rw(
          "host", [](const Storage& self) { return for_reading(self.host); },
          [](Storage& self, const HostBuffer& host) {
            self.host = host.buffer;
            self.only_form.reset();
          })
      .def("take_host",
           [](Storage& self) {
             return self.host ? std::optional(HostBuffer{std::move(self.host), self.writable}) : std::nullopt;
           })
      .def("invalidate",
           [](Storage& self) {
             // Freeing a device's copy runs Python, and so other threads. They must find nothing of the old version.
             const nb::object copies = std::exchange(self.copies, nb::none());
             const nb::object credit = std::exchange(self.credit, nb::none());
             self.start_new_version();
           })
      .def("find_packed", [](const Storage& self, const FormNumbers& key,
                             Index offset) { return for_reading(self.find_packed(form_of(key), offset)); })
      .def("take_packed",
           [](Storage& self) {
             nb::list forms;
             for (const PackedForm& form : std::exchange(self.packed, {})) {
               const std::shared_ptr<Buffer>& buffer = form.contents.buffer;
               if (buffer) forms.append(nb::make_tuple(key_of(form.key), form.offset, HostBuffer{buffer, true}));
             }
             return forms;
           })
      .def("keep_packed",
           [](Storage& self, const FormNumbers& key, Index offset, HostPool& pool, const HostBuffer& packed) {
             self.keep_packed(form_of(key), offset, pool.shared_from_this(), packed.buffer);
           });
  nb::class_<Handle>(m, "Handle", nb::is_weak_referenceable())
      .def_ro("_engine", &Handle::engine)
      .def_ro("_storage", &Handle::storage)
      .def_ro("_layout", &Handle::layout)
      .def_ro("_offset", &Handle::offset)
      .def_rw("_backend", &Handle::backend, nb::for_setter("value"_a.none()))
      .def_rw("_ticks", &Handle::ticks)
      .def_rw("_device", &Handle::device, nb::for_setter("value"_a.none()))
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
  nb::class_<Launch>(m, "Launch")
      .def(nb::init<nb::object, double, double>())
      .def(
          "set_kernel",
          [](Launch& self, std::shared_ptr<Program> program, const std::optional<FormNumbers>& packing) {
            self.program = std::move(program);
            if (packing) self.packing = form_of(*packing);
          },
          "program"_a.none(), "packing"_a.none())
      .def_rw("seconds", &Launch::seconds)
      .def_rw("row", &Launch::row)
      .def_rw("calls", &Launch::calls)
      .def_ro("fastest", &Launch::fastest)
      .def_rw("review_calls", &Launch::review_calls)
      .def_rw("review_at", &Launch::review_at);
  nb::class_<Family::Choice>(m, "BucketChoice")
      .def(nb::init<Index, std::optional<Variant>, double, double, nb::object>(), "backend"_a, "variant"_a.none(),
           "correction"_a, "python_from_seconds"_a, "reason"_a);
  nb::class_<Family>(m, "Family")
      .def("__init__", [](Family* self, const std::vector<std::tuple<Target, nb::object, nb::object>>& backends,
                          bool may_pack, Index python_from_elements, const Family::Choice& otherwise) {
        new (self) Family{{}, may_pack, python_from_elements, otherwise};
        for (const auto& [target, name, kind] : backends) self->backends.push_back({target, name, kind});
      });
  nb::class_<ProfileRows>(m, "ProfileRows")
      .def("tally",
           [](ProfileRows& self, nb::handle kind, const std::vector<std::vector<Index>>& shapes, nb::object reason) {
             Sizes flat;
             for (const auto& shape : shapes) flat = flat + Sizes{std::ssize(shape)} + Sizes(shape);
             ProfileRows::Row& row = self.find(kind, flat);
             row.reason = std::move(reason);
             return row.tally;
           })
      .def("list", &ProfileRows::list)
      .def("clear", &ProfileRows::clear);
  nb::class_<Launches>(m, "Launches")
      .def(nb::init<Clock, std::size_t>())
      .def_ro("rows", &Launches::rows)
      .def_ro("timeline", &Launches::timeline)
      .def("adopt", &Launches::adopt)
      .def("times_of", &Launches::times_of)
      .def("doubt", &Launches::doubt)
      .def("clear", &Launches::clear);
  nb::class_<Launcher> launcher(m, "Launcher");
  launcher
      .def("__init__",
           [](nb::pointer_and_handle<Launcher> self, nb::object type, nb::object selector, nb::object lock,
              std::shared_ptr<HostPool> pool, Clock clock, Ticks between_reviews, std::shared_ptr<Launches> launches) {
             new (self.p) Launcher(type, selector, lock, std::move(pool), clock, between_reviews, launches);
             self.p->self = self.h;
           })
      .def_rw("profiling", &Launcher::profiling)
      .def_rw("times_every_op", &Launcher::times_every_op)
      .def_rw("most_packed_at_once", &Launcher::most_packed_at_once)
      .def_ro("busy_ticks", &Launcher::busy_ticks)
      .def_rw("reviewed_at_busy_ticks", &Launcher::reviewed_at_busy_ticks)
      .def("forget_rules", [](Launcher& self) { self.rules->clear(); })
      .def("record", &Launcher::record)
      .def("wrap", [](Launcher& self, std::shared_ptr<Storage> storage, nb::pointer_and_handle<Layout> layout,
                      Index offset) { return self.wrap(std::move(storage), nb::borrow(layout.h), offset); })
      .def("placeholder",
           [](Launcher& self, nb::type_object type, nb::pointer_and_handle<Layout> layout) {
             return self.wrap(std::make_shared<Storage>(), nb::borrow(layout.h), 0, nb::none(), 0, type);
           })
      .def("borrow",
           [](Launcher& self, nb::handle array, nb::pointer_and_handle<Layout> layout) {
             auto [storage, offset] = borrow(array);
             return self.wrap(std::move(storage), nb::borrow(layout.h), offset);
           })
      .def("share", share, "array"_a, "keeps_dtype"_a = false);
  bind_rules(m, launcher);
}

}  // namespace
}  // namespace shunter

NB_MODULE(_native, m) {
  nanobind::set_leak_warnings(false);  // tensors in module globals are alive at exit
  shunter::bind_machine(m);
  shunter::bind_layout(m);
  shunter::bind_memory(m);
  shunter::bind_running(m);
  shunter::bind_execution(m);
  shunter::bind_planning(m);
  shunter::bind_submitters(m);
  shunter::bind_sequence(m);
  shunter::bind_dlpack(m);
  shunter::bind_quantizing(m);
  shunter::bind_host_values(m);
}
