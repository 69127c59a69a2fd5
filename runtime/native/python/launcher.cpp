#include "python/launcher.h"

#include <unistd.h>

#include <cmath>

namespace shunter {
namespace {

// Python before 3.14 ends a daemon thread that asks for the GIL during shutdown, by an unwinding that would abort
// the process in nanobind's frames. Such a thread waits here for the exit instead, as 3.14's do.
[[gnu::noinline]] void take_gil_back(PyThreadState* state) {
  struct WaitForExit {
    bool armed = true;
    ~WaitForExit() {
      while (armed) pause();
    }
  } guard;
  PyEval_RestoreThread(state);
  guard.armed = false;
}

// Strict about types, so that `k=1.0` is checked and not taken for `k=1`.
bool same_option(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyTuple_CheckExact(a)) {
    if (PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i) {
      if (!same_option(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i))) return false;
    }
    return true;
  }
  const int equal = PyObject_RichCompareBool(a, b, Py_EQ);
  if (equal < 0) PyErr_Clear();
  if (equal <= 0 || PyLong_Check(a) || !PyNumber_Check(a)) return equal > 0;
  // 0.0 and -0.0 are equal, but fill a result differently.
  const bool same_sign = std::signbit(PyFloat_AsDouble(a)) == std::signbit(PyFloat_AsDouble(b));
  PyErr_Clear();
  return same_sign;
}

// False unless all are tensors of one engine, current on the host alone.
bool unwrap(const nb::tuple& operands, std::span<Handle*> handles) {
  if (operands.size() == 0 || operands.size() > handles.size()) return false;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (!nb::try_cast(operands[i], handles[i], false) || !handles[i]) return false;
    const Storage& storage = *handles[i]->storage;
    if (!handles[i]->engine.is(handles[0]->engine) || !storage.host || !storage.copies.is_none()) return false;
  }
  return true;
}

}  // namespace

Activity activity;

WithoutGil::~WithoutGil() {
  if (state_) take_gil_back(state_);
}

Timed Program::run(char** slots, char* scratch, bool is_trial) const {
  static const std::atomic<bool> never = false;
  const WithoutGil released(releases_gil);
  const Ticks start = clock.now();
  const Outcome outcome = plan.run(slots, scratch, is_trial ? activity.interrupts_trial : never);
  const Ticks end = clock.now();
  return {outcome, start, end > start ? end - start : 1};
}

bool Launcher::Key::operator==(const Key& other) const {
  return identities == other.identities && reused == other.reused && same_option(options, other.options);
}

std::optional<Launcher::Key> Launcher::key_for(nb::handle op, Operands operands, nb::handle options,
                                               bool reused) const {
  const Py_hash_t options_hash = PyObject_Hash(options.ptr());
  PyObject* selector = nullptr;
  if (options_hash == -1 || PyContextVar_Get(selector_.ptr(), nullptr, &selector) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  Py_DECREF(selector);  // the context keeps it
  Key key{{op.ptr(), selector}, options.ptr(), static_cast<std::size_t>(options_hash) + reused, reused};
  for (std::size_t i = 0; i < operands.size(); ++i) key.identities[2 + i] = operands[i]->layout.ptr();
  for (PyObject* identity : key.identities) key.hash = key.hash * 1000003 + reinterpret_cast<std::uintptr_t>(identity);
  return key;
}

void Launcher::remember(nb::handle op, nb::tuple operands, nb::tuple options, bool reused, nb::object launch) {
  Handle* handles[kMostOperands];
  if (!unwrap(operands, handles) || nb::cast<Launch&>(launch).outputs.size() > kMostOutputs) return;
  const std::optional<Key> key = key_for(op, {handles, operands.size()}, options, reused);
  if (!key) return;
  if (table_.size() >= kMostEntries) forget();
  Entry entry{std::move(launch), {options}};
  for (PyObject* identity : key->identities) entry.keeps_key_alive.push_back(nb::borrow(identity));
  table_.erase(*key);
  table_.emplace(*key, std::move(entry));
}

nb::object Launcher::replay(nb::handle op, nb::tuple operands, nb::tuple options, int weights) {
  Handle* handles[kMostOperands];
  if (!unwrap(operands, handles)) return nb::none();
  const Operands used{handles, operands.size()};
  Launcher& engine = *nb::inst_ptr<Launcher>(used[0]->engine);
  const std::optional<Key> key = engine.key_for(op, used, options, weights >= 0 && used[weights]->storage->reused());
  const auto found = key ? engine.table_.find(*key) : engine.table_.end();
  if (found == engine.table_.end()) return nb::none();
  try {
    return engine.launch(found->second.launch, used, weights);
  } catch (const OverLimit&) {
    return nb::none();
  }
}

nb::object Launcher::launch(nb::object entry, Operands operands, int weights) {
  Launch& launch = *nb::inst_ptr<Launch>(entry);
  if (launch.calls >= launch.review_calls && clock_.now() >= launch.review_at) return nb::none();
  const Program& program = *nb::inst_ptr<Program>(launch.program);

  // Holding the buffers makes a write on another thread replace them and not change them.
  std::shared_ptr<Buffer> held[kMostOperands + kMostOutputs + 1];
  char* slots[kMostOperands + kMostOutputs + 1];
  std::size_t count = 0;
  for (Handle* operand : operands) {
    const bool packed = static_cast<int>(count) == weights && !launch.packing.is_none();
    held[count] = packed ? operand->storage->find_packed(launch.packing, operand->offset) : operand->storage->host;
    if (!held[count]) return nb::none();
    slots[count] = held[count]->data + (packed ? 0 : operand->offset);
    ++count;
  }
  for (const Launch::Output& output : launch.outputs) {
    held[count] = pool_->allocate(output.bytes);
    slots[count] = held[count]->data;
    ++count;
  }
  alignas(kScratchAlignment) char small_scratch[4096];
  if (program.plan.scratch_bytes() > Index{sizeof small_scratch})
    held[count] = pool_->allocate(program.plan.scratch_bytes());

  activity.begin();
  const Timed timed = program.run(slots, held[count] ? held[count]->data : small_scratch, false);
  activity.end();
  if (timed.outcome.fault != kNoFault) return nb::none();  // Python meets it again, and words the error
  record(launch, timed.start, timed.ticks);
  if (weights >= 0) ++operands[weights]->storage->uses;

  nb::object results[kMostOutputs];
  for (std::size_t i = 0; i < launch.outputs.size(); ++i) {
    results[i] = wrap_output(launch.outputs[i], std::move(held[operands.size() + i]), timed.ticks);
  }
  return launch.outputs.size() == 1 ? results[0] : nb::make_tuple(results[0], results[1]);
}

void Launcher::record(Launch& launch, Ticks start, Ticks ticks) {
  busy_ticks += ticks;
  launch.fastest = launch.calls++ == 0 ? ticks : std::min(launch.fastest, ticks);
  if (!profiling || !launch.row) return;
  launch.row->add(ticks, launch.flops, launch.bytes);
  timeline.add(launch.row->id, start, ticks);
}

nb::object Launcher::wrap_output(const Launch::Output& output, std::shared_ptr<Buffer> buffer, Ticks ticks) const {
  auto storage = std::make_shared<Storage>();
  storage->size = output.bytes;
  storage->host = std::move(buffer);
  return wrap({nb::borrow(self), std::move(storage), output.layout, 0, output.backend, ticks});
}

nb::object Launcher::wrap(Handle handle, nb::handle type) const {
  nb::object tensor = nb::inst_alloc(type ? type : nb::handle(tensor_type_));
  new (nb::inst_ptr<Handle>(tensor)) Handle(std::move(handle));
  nb::inst_mark_ready(tensor);
  return tensor;
}

}  // namespace shunter
