#include "python/rules.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <cstring>

namespace shunter {
namespace {

constexpr std::size_t kMostOperands = 16, kMostResults = 2;
constexpr Ticks kNever = -1;
PyTypeObject *array_type, *numpy_integer_type, *handle_type;  // never freed
PyObject *role_name, *element_role, *may_overwrite_name;
PyObject* find_default = nullptr;  // gives the launcher of calls without tensors, or None

enum Tag : Index {
  kTrueOrFalse = -16,
  kInteger,
  kFloat,
  kSize,
  kMinusOne,
  kBelowMinusOne,
  kNone,
  kEllipsis,
  kSlice,
  kList
};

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

// A number in `dtype`, as NumPy converts it. False where that takes a check or could be an error.
bool read_number(PyObject* number, DType dtype, Index& bits) {
  const bool is_real = dtype == kFloat16 || dtype == kFloat32 || dtype == kFloat64;
  const ElementwiseKernel& cast = kKernelTables[0]->elementwise[dtype];
  bits = 0;
  if (PyFloat_CheckExact(number)) {
    const double value = PyFloat_AS_DOUBLE(number);
    const void* input = &value;
    return (is_real || dtype == kBool) && cast.by_dtype[kFloat64](&bits, &input, 1);
  }
  if (!PyLong_CheckExact(number) && !PyBool_Check(number)) return false;
  int overflow;
  const Index value = PyLong_AsLongLongAndOverflow(number, &overflow);
  const void* input = &value;
  Index back = 0;
  const void* converted = &bits;
  cast.by_dtype[kInt64](&bits, &input, 1);
  kKernelTables[0]->elementwise[kInt64].by_dtype[dtype](&back, &converted, 1);
  if (dtype == kUint64 && value < 0) return false;
  constexpr Index kExactInDouble = Index{1} << 53;
  return !overflow && (is_real ? -kExactInDouble <= value && value <= kExactInDouble : dtype == kBool || back == value);
}

// An eager call, read for the table.
class EagerCall {
 public:
  EagerCall(Launcher* engine, nb::handle op, const nb::tuple& operands, nb::handle options, std::uint64_t size_options)
      : launcher(engine), key{op.ptr(), nullptr, options.ptr(), size_options}, operands_(operands) {
    is_readable = operands.size() <= kMostOperands && read_operands() && read_options();
    rule = is_readable ? launcher->rules->find(key) : nullptr;
  }

  // Its sequence for these sizes, or null.
  std::shared_ptr<const Sequence::Bound> bind() {
    if (!rule || !(sequence = rule->sequence) || !read_numbers(rule->number_dtypes, rule->constants)) return nullptr;
    for (const auto& [tensor, bits] : arguments()) {
      if (tensor && sequence->has_kernels() && !tensor->storage->copies.is_none()) return nullptr;
    }
    is_composite = rule->review_at != kNever;
    if (is_composite && launcher->clock.now() >= rule->review_at) return nullptr;
    return sequence->bind(*launcher, arguments(), sizes_, !is_composite);
  }

  // Null if it is not for these sizes, or for operands that are where these are.
  std::shared_ptr<const DeviceSequence::Bound> bind(const Rules::OnDevice& on_device) {
    if (!on_device.residences.empty() && on_device.residences != residences_for(*on_device.sequence)) return nullptr;
    if (!read_numbers(on_device.number_dtypes, on_device.constants)) return nullptr;
    return on_device.sequence->bind(arguments(), sizes_);
  }

  Sizes residences_for(const DeviceSequence& on_device) const {
    Sizes residences;
    for (const Argument& x : std::span(arguments_, operands_.size())) residences.push_back(on_device.residence_of(x));
    return residences;
  }

  std::span<const Argument> arguments() const { return {arguments_, count_}; }

  Launcher* launcher;
  Rules::Key key;
  Rules::Rule* rule;  // only until Python runs
  std::shared_ptr<Sequence> sequence;
  bool is_readable, is_composite = false;

 private:
  bool read_numbers(const Sizes& dtypes, const Sizes& constants) {
    for (count_ = 0; count_ < operands_.size(); ++count_) {
      auto& [tensor, bits] = arguments_[count_];
      PyObject* x = PyTuple_GET_ITEM(operands_.ptr(), count_);
      if (!tensor && !read_number(x, static_cast<DType>(dtypes[count_]), bits)) return false;
    }
    for (Index bits : constants) arguments_[count_++] = {nullptr, bits};
    return true;
  }

  bool read_operands() {
    bool has_arrays = false;
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      PyObject* x = PyTuple_GET_ITEM(operands_.ptr(), i);
      Handle* tensor = nullptr;
      if (Py_TYPE(x) == array_type) {
        has_arrays = true;
      } else if (!PyFloat_CheckExact(x) && !PyLong_CheckExact(x) && !PyBool_Check(x)) {
        if (!PyObject_TypeCheck(x, handle_type) || !nb::inst_ready(x)) return false;
        tensor = nb::inst_ptr<Handle>(x);
        if (!launcher) launcher = nb::inst_ptr<Launcher>(tensor->engine);
        if (!tensor->engine.is(launcher->self) || !tensor->device.is_none()) return false;
      }
      arguments_[i].tensor = tensor;
    }
    if (!launcher) {
      if (!find_default || (default_ = call_python(find_default)).is_none()) return false;
      launcher = nb::inst_ptr<Launcher>(default_);
    }
    if (has_arrays) borrowed_.reserve(operands_.size());
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      PyObject* x = PyTuple_GET_ITEM(operands_.ptr(), i);
      if (has_arrays && Py_TYPE(x) == array_type) {
        if (borrowed_.emplace_back(share(*launcher, x)).is_none()) return false;
        arguments_[i].tensor = nb::inst_ptr<Handle>(borrowed_.back());
      }
      const Layout* layout = arguments_[i].tensor ? &layout_in(arguments_[i].tensor->layout) : nullptr;
      key.tags.push_back(layout                  ? layout->rank() * kDTypeCount + layout->dtype
                         : PyFloat_CheckExact(x) ? kFloat
                         : PyBool_Check(x)       ? kTrueOrFalse
                                                 : kInteger);
    }
    return true;
  }

  bool read_options() {
    if (PyContextVar_Get(launcher->selector.ptr(), nullptr, &key.selector) != 0) throw nb::python_error();
    Py_DECREF(key.selector);  // the context keeps it
    key.hash = reinterpret_cast<std::uintptr_t>(key.op) * 31 + reinterpret_cast<std::uintptr_t>(key.selector);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(key.options); ++i) {
      PyObject* option = PyTuple_GET_ITEM(key.options, i);
      if (key.size_options >> i & 1) {
        if (!read_sizes(option, 3)) return false;
      } else if (option == Py_None || option == Py_False) {
        continue;  // the usual ones
      } else if (const Py_hash_t hash = PyObject_Hash(option); hash != -1) {
        key.hash = key.hash * 31 + hash;
      } else {
        PyErr_Clear();
        return false;
      }
    }
    key.hash = hash_of(key.tags, key.hash);
    return true;
  }

  // As `with_names` in shunter._execution.rules reads them.
  bool read_sizes(PyObject* x, int depth) {
    if (x == Py_None || x == Py_Ellipsis) {
      key.tags.push_back(x == Py_None ? kNone : kEllipsis);
      return true;
    }
    if (PyLong_CheckExact(x) || PyObject_TypeCheck(x, numpy_integer_type)) {
      int overflow;
      const Index value = PyLong_AsLongLongAndOverflow(x, &overflow);
      if (value == -1 && PyErr_Occurred()) {
        PyErr_Clear();
        return false;
      }
      key.tags.push_back(value >= 0 ? kSize : value == -1 ? kMinusOne : kBelowMinusOne);
      if (value != -1) sizes_.push_back(value >= 0 ? value : -2 - value);
      return !overflow;
    }
    if (depth == 0) return false;
    if (PySlice_Check(x)) {
      const auto* slice = reinterpret_cast<PySliceObject*>(x);
      key.tags.push_back(kSlice);
      return read_sizes(slice->start, 0) && read_sizes(slice->stop, 0) && read_sizes(slice->step, 0);
    }
    if (!PyTuple_CheckExact(x) && !PyList_CheckExact(x)) return false;
    const Index count = PySequence_Fast_GET_SIZE(x);
    key.tags.append(Sizes{kList, count, PyList_CheckExact(x)});
    for (Index i = 0; i < count; ++i) {
      if (count > 64 || !read_sizes(PySequence_Fast_GET_ITEM(x, i), depth - 1)) return false;
    }
    return true;
  }

  const nb::tuple& operands_;
  Argument arguments_[2 * kMostOperands];
  std::size_t count_ = operands_.size();
  nb::object default_;
  std::vector<nb::object> borrowed_;
  Sizes sizes_;
};

nb::object view_of(const Launcher& launcher, const Handle& x, const Sequence::Bound::Output& view) {
  return launcher.wrap(x.storage, view.layout, x.offset + view.place.offset, x.backend);
}

nb::object eager_result(const nb::object* results, std::size_t count) {
  return count == 0 ? nb::tuple() : count == 1 ? results[0] : nb::make_tuple(results[0], results[1]);
}

// Null if no GPU's sequence is for this call.
nb::object replay_on_device(EagerCall& call) {
  Launcher& launcher = *call.launcher;
  for (const Rules::OnDevice& each : call.rule->on_devices) {
    const auto bound = call.bind(each);
    if (!bound) continue;
    if (launcher.clock.now() >= each.review_at || launcher.launches->doubts != each.doubts) return nb::none();
    const std::shared_ptr<DeviceSequence> sequence = each.sequence;
    nb::object results[kMostResults];
    const bool has_run =
        sequence->run(launcher, bound, call.arguments(), results, true).kind == DeviceSequence::Failure::kNone;
    return has_run ? eager_result(results, sequence->result_count()) : nb::none();
  }
  return {};
}

// With a sequence, it is for such calls from now on. Without, the one that they have is kept longer, if it is of the
// same choice; and the result says whether it is.
bool learn_on_device(Launcher& self, nb::handle op, const nb::tuple& operands, const nb::tuple& options,
                     std::uint64_t sizes, nb::object choice, Ticks review_at, DeviceSequence* sequence,
                     bool depends_on_residence, const nb::list& dtypes, const std::vector<Index>& constants) {
  constexpr std::size_t kMostOfOneRule = 64;
  EagerCall call(&self, op, operands, options, sizes);
  if (!call.is_readable || constants.size() > kMostOperands) return true;
  if (!call.rule) self.rules->add(call.key, {nullptr, {}, {}, kNever, {}});
  std::vector<Rules::OnDevice>& all = self.rules->find(call.key)->on_devices;
  const auto old = std::ranges::find_if(all, [&](const Rules::OnDevice& each) { return call.bind(each) != nullptr; });
  if (!sequence) {
    if (old == all.end() || !old->choice.is(choice)) return false;
    std::tie(old->review_at, old->doubts) = std::pair(review_at, self.launches->doubts);
    return true;
  }
  Rules::OnDevice added{sequence->shared_from_this(), choice, {}, {}, Sizes(constants), review_at,
                        self.launches->doubts};
  if (depends_on_residence) added.residences = call.residences_for(*sequence);
  for (nb::handle dtype : dtypes) added.number_dtypes.push_back(dtype_of(dtype));
  std::optional<Rules::OnDevice> dropped;  // Freeing it may run Python, so that waits until the end.
  if (const auto gone = old != all.end() || all.size() < kMostOfOneRule ? old : all.end() - 1; gone != all.end()) {
    dropped = *gone;
    all.erase(gone);
  }
  all.insert(all.begin(), std::move(added));
  return true;
}

// None if Python has to look at the call. Without a launcher, the operands' is taken, or else the default.
nb::object replay(Launcher* engine, nb::handle op, const nb::tuple& operands, const nb::tuple& options,
                  std::uint64_t size_options) try {
  EagerCall call(engine, op, operands, options, size_options);
  if (call.rule && !call.rule->on_devices.empty()) {
    if (nb::object result = replay_on_device(call)) return result;
  }
  const auto bound = call.bind();
  if (!bound) return nb::none();
  Launcher& launcher = *call.launcher;
  if (!call.sequence->has_kernels()) return view_of(launcher, *call.arguments()[0].tensor, bound->outputs[0]);
  if (!call.is_composite && launcher.is_due(*bound->launches[0])) return nb::none();
  nb::object results[kMostResults];
  // After a fault, Python meets it again and words the error.
  if (call.sequence->run(launcher, *bound, call.arguments(), results).kind != Sequence::Failure::kNone)
    return nb::none();
  return eager_result(results, bound->outputs.size());
} catch (const OverLimit&) {
  return nb::none();
}

// `out`, once an op that may overwrite has written its result there. None if Python has to do that.
nb::object replay_into(nb::handle op, const nb::tuple& operands, const nb::tuple& options, nb::handle out) try {
  if (!PyObject_TypeCheck(out.ptr(), handle_type) || !nb::inst_ready(out)) return nb::none();
  if (!op.attr(may_overwrite_name).is(Py_True)) return nb::none();
  Handle& target = *nb::inst_ptr<Handle>(out);
  // What has no axes may be a value of its own, like NumPy's scalars.
  if (!target.device.is_none() || !layout_in(target.layout).rank()) return nb::none();
  EagerCall call(nullptr, op, operands, options, 0);
  if (!call.rule || !call.rule->on_devices.empty() || !target.engine.is(call.launcher->self)) return nb::none();
  const auto bound = call.bind();
  if (!bound || call.launcher->is_due(*bound->launches[0])) return nb::none();
  const Sequence::Failure failure = call.sequence->run(*call.launcher, *bound, call.arguments(), nullptr, &target);
  return failure.kind == Sequence::Failure::kNone ? nb::borrow(out) : nb::none();
} catch (const OverLimit&) {
  return nb::none();
}

// `+=` and the like, as make_operator.
nb::object make_operator_in_place(nb::object op, nb::tuple options, nb::callable otherwise) {
  const auto method = [=](nb::handle self, nb::handle other) {
    nb::object result = replay_into(op, nb::make_tuple(self, other), options, self);
    return result.is_none() ? call_python(otherwise, {self.ptr(), other.ptr()}) : result;
  };
  return nb::cpp_function(method, nb::is_method(), nb::arg().none());
}

// A binary operator as a method that needs no Python frame, unless it has to call `otherwise`.
nb::object make_operator(nb::object op, nb::tuple options, bool is_reflected, nb::callable otherwise) {
  const auto method = [=](nb::handle self, nb::handle other) {
    const nb::tuple operands = is_reflected ? nb::make_tuple(other, self) : nb::make_tuple(self, other);
    nb::object result = replay(nullptr, op, operands, options, 0);
    return result.is_none() ? call_python(otherwise, {self.ptr(), other.ptr()}) : result;
  };
  return nb::cpp_function(method, nb::is_method(), nb::arg().none());
}

// apply(op, operands, options, out=None), which likewise goes to Python only where it has to.
nb::object make_apply(nb::callable otherwise) {
  const nb::handle size_options = PyUnicode_InternFromString("size_options");
  const auto apply = [=](nb::handle op, const nb::tuple& operands, const nb::tuple& options, nb::handle out) {
    if (out.is_none()) {
      const std::uint64_t sizes = options.size() ? nb::cast<std::uint64_t>(op.attr(size_options)) : 0;
      if (nb::object result = replay(nullptr, op, operands, options, sizes); !result.is_none()) return result;
    } else if (nb::object result = replay_into(op, operands, options, out); !result.is_none()) {
      return result;
    }
    return call_python(otherwise, {op.ptr(), operands.ptr(), options.ptr(), out.ptr()});
  };
  return nb::cpp_function(apply, nb::arg(), nb::arg(), nb::arg(), nb::arg().none() = nb::none());
}

// x[index], for an index of integers and slices. One element is copied, as NumPy does.
nb::object get_item(nb::handle op, nb::handle tensor, nb::handle index) try {
  const nb::tuple operands = nb::make_tuple(tensor), options = nb::make_tuple(index);
  EagerCall call(nullptr, op, operands, options, 1);
  const auto bound = call.bind();
  if (!bound) return nb::none();
  const Handle& x = *call.arguments()[0].tensor;
  const Sequence::Bound::Output& view = bound->outputs[0];
  const Layout& layout = layout_in(view.layout);
  if (layout.rank()) return view_of(*call.launcher, x, view);
  if (!x.storage->host) return nb::none();
  auto storage = std::make_shared<Storage>();
  storage->host = call.launcher->pool->allocate(storage->size = layout.bytes());
  std::memcpy(storage->host->data, x.storage->host->data + x.offset + view.place.offset, layout.bytes());
  nb::object element = call.launcher->wrap(std::move(storage), view.layout, 0, x.backend);
  nb::setattr(element, role_name, element_role);
  return element;
} catch (const OverLimit&) {
  return nb::none();
}

// The layout as a matrix, if it has at most two axes.
Matrix matrix_at(char* data, const Layout& x) {
  return {data, x.rank() == 2 ? x.strides[0] : 0, x.rank() ? x.strides[-1] : 0};
}

// x[index] = value, for a number or a tensor. A small part is copied here, and others by the rule of `assign`.
// False if Python has to do it.
bool set_item(nb::handle op, nb::handle assign, nb::handle tensor, nb::handle index, nb::handle value) {
  constexpr Index kMostWithGil = 1 << 15;
  const nb::tuple operands = nb::make_tuple(tensor), options = nb::make_tuple(index);
  EagerCall call(nullptr, op, operands, options, 1);
  const auto bound = call.bind();
  if (!bound) return false;
  const Handle& x = *call.arguments()[0].tensor;
  const Layout& part = layout_in(bound->outputs[0].layout);
  if (part.size == 0 || layout_in(x.layout).may_overlap()) return false;

  Index bits;
  Matrix from{reinterpret_cast<char*>(&bits), 0, 0};
  Handle* source = nullptr;
  if (!read_number(value.ptr(), part.dtype, bits) && (!nb::try_cast(value, source, false) || !source)) return false;
  Storage& storage = *x.storage;
  if (!storage.writable || (source && source->storage->may_overlap(storage))) return false;
  const Layout* given = source ? &layout_in(source->layout) : nullptr;
  const bool is_alike = !given || (given->dtype == part.dtype && (!given->rank() || given->shape == part.shape));
  if (part.rank() > 2 || part.size > kMostWithGil || !is_alike) {
    // Python learns the rule with a number of the tensor's own kind.
    const bool is_real = part.dtype == kFloat16 || part.dtype == kFloat32 || part.dtype == kFloat64;
    const nb::object written = !source && is_real ? nb::float_(nb::borrow(value)) : nb::borrow(value);
    const nb::tuple arguments = nb::make_tuple(view_of(*call.launcher, x, bound->outputs[0]), written);
    return !replay(nullptr, assign, arguments, nb::tuple(), 0).is_none();
  }
  // The lock keeps a write out of Python's work on several versions, such as taking a snapshot.
  if (!nb::cast<bool>(call.launcher->lock.attr("acquire")(false))) return false;
  const bool can_write = storage.can_overwrite() && (!source || source->storage->host);
  if (can_write) {
    if (source) from = matrix_at(source->storage->host->data + source->offset, *given);
    storage.start_new_version();
    const Matrix to = matrix_at(storage.host->data + x.offset + bound->outputs[0].place.offset, part);
    const Index columns = part.rank() ? part.shape[-1] : 1;
    kKernelTables[0]->copy[part.dtype](to, from, part.size / columns, columns);
  }
  call.launcher->lock.attr("release")();
  return can_write;
}

}  // namespace

bool Rules::Key::operator==(const Key& other) const {
  if (op != other.op || selector != other.selector || tags != other.tags) return false;
  if (options == other.options) return true;
  if (PyTuple_GET_SIZE(options) != PyTuple_GET_SIZE(other.options)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(options); ++i) {
    if (size_options >> i & 1) continue;
    if (!same_option(PyTuple_GET_ITEM(options, i), PyTuple_GET_ITEM(other.options, i))) return false;
  }
  return true;
}

Rules::Rule* Rules::find(const Key& key) {
  const auto found = table_.find(key);
  return found == table_.end() ? nullptr : &found->second;
}

void Rules::add(const Key& key, Rule rule) {
  if (table_.size() >= kMostRules) clear();
  rule.keeps_key_alive = {nb::borrow(key.op), nb::borrow(key.selector), nb::borrow(key.options)};
  if (Rule* old = find(key)) rule.on_devices = std::move(old->on_devices);
  table_.erase(key);
  table_.emplace(key, std::move(rule));
}

void bind_rules(nb::module_& m, nb::class_<Launcher>& launcher) {
  using namespace nb::literals;
  const nb::module_ numpy = nb::module_::import_("numpy");
  array_type = reinterpret_cast<PyTypeObject*>(nb::object(numpy.attr("ndarray")).release().ptr());
  numpy_integer_type = reinterpret_cast<PyTypeObject*>(nb::object(numpy.attr("integer")).release().ptr());
  handle_type = reinterpret_cast<PyTypeObject*>(nb::type<Handle>().inc_ref().ptr());
  role_name = PyUnicode_InternFromString("_role");
  element_role = PyUnicode_InternFromString("element");
  may_overwrite_name = PyUnicode_InternFromString("may_overwrite");

  m.def("replay", [](nb::handle op, const nb::tuple& operands, const nb::tuple& options, std::uint64_t size_options) {
    return replay(nullptr, op, operands, options, size_options);
  });
  m.def("make_operator", make_operator);
  m.def("make_operator_in_place", make_operator_in_place);
  m.def("replay_into", replay_into);
  m.def("make_apply", make_apply);
  m.def("set_default_finder", [](nb::callable find) { find_default = find.release().ptr(); });
  m.def("get_item", get_item, "op"_a, "x"_a, "index"_a.none());
  m.def("set_item", set_item, "op"_a, "assign"_a, "x"_a, "index"_a.none(), "value"_a.none());
  launcher.def("replay", replay)
      .def("learn_on_device", learn_on_device, "op"_a, "operands"_a, "options"_a, "size_options"_a, "choice"_a,
           "review_at"_a, "sequence"_a.none() = nb::none(), "depends_on_residence"_a = false, "dtypes"_a = nb::list(),
           "constants"_a = nb::tuple())
      .def("lacks_rule",
           [](Launcher& self, nb::handle op, const nb::tuple& operands, const nb::tuple& options, std::uint64_t sizes) {
             const EagerCall call(&self, op, operands, options, sizes);
             return call.is_readable && !call.rule;
           })
      .def(
          "add_rule",
          [](Launcher& self, nb::handle op, const nb::tuple& operands, const nb::tuple& options, std::uint64_t sizes,
             std::shared_ptr<Sequence> sequence, const nb::list& dtypes, const std::vector<Index>& constants,
             Ticks review_at) {
            Rules::Rule rule{std::move(sequence), {}, Sizes(constants), review_at, {}};
            for (nb::handle dtype : dtypes) rule.number_dtypes.push_back(dtype_of(dtype));
            const EagerCall call(&self, op, operands, options, sizes);
            if (call.is_readable && constants.size() <= kMostOperands) self.rules->add(call.key, std::move(rule));
          },
          "op"_a, "operands"_a, "options"_a, "size_options"_a, "sequence"_a.none(), "dtypes"_a,
          "constants"_a = nb::tuple(), "review_at"_a = kNever);
}

}  // namespace shunter
