#include "python/layout.h"

#include <nanobind/stl/vector.h>

namespace shunter {
namespace {

constexpr Index kMostAxes = 32;
PyObject *layout_type, *numpy_dtypes[kDTypeCount];  // never freed

nb::object tuple_of(const Sizes& sizes, nb::object& kept) {
  if (!kept) kept = to_python(sizes);
  return kept;
}

}  // namespace

std::optional<Layout> Layout::of(DType dtype, const Sizes& shape, const Sizes& strides) {
  Index reach = kItemSize[dtype];
  for (Index size : shape) {
    if (size < 0 || __builtin_mul_overflow(reach, std::max<Index>(1, size), &reach)) return std::nullopt;
  }
  if (reach > Index{1} << 62 || shape.size() > kMostAxes) return std::nullopt;
  return Layout{dtype, shape, strides, shape.product()};
}

nb::object to_python(Layout layout) {
  nb::object object = nb::inst_alloc(layout_type);
  new (nb::inst_ptr<Layout>(object)) Layout(std::move(layout));
  nb::inst_mark_ready(object);
  return object;
}

nb::tuple to_python(std::span<const Index> sizes) {
  nb::tuple tuple = nb::steal<nb::tuple>(PyTuple_New(sizes.size()));
  if (!tuple) throw nb::python_error();
  for (std::size_t i = 0; i < sizes.size(); ++i) PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(sizes[i]).release().ptr());
  return tuple;
}

std::optional<DType> find_dtype(nb::handle numpy_dtype) {
  auto found = std::ranges::find(numpy_dtypes, numpy_dtype.ptr());
  if (found == std::end(numpy_dtypes)) {
    found = std::ranges::find_if(numpy_dtypes, [&](PyObject* each) { return numpy_dtype.equal(nb::handle(each)); });
  }
  if (found == std::end(numpy_dtypes)) return std::nullopt;
  return static_cast<DType>(found - numpy_dtypes);
}

DType dtype_of(nb::handle numpy_dtype) {
  if (const std::optional<DType> dtype = find_dtype(numpy_dtype)) return *dtype;
  throw std::invalid_argument("a tensor cannot have this dtype");
}

void bind_layout(nb::module_& m) {
  // The first elementwise kernels are the casts, which bear their dtypes' names.
  const nb::object make_dtype = nb::module_::import_("numpy").attr("dtype");
  nb::list dtypes;
  for (Index dtype = 0; dtype < kDTypeCount; ++dtype) {
    dtypes.append(make_dtype(kKernelTables[0]->elementwise[dtype].name));
    numpy_dtypes[dtype] = nb::object(dtypes[dtype]).release().ptr();
  }
  m.attr("DTYPES") = nb::tuple(dtypes);

  const auto dtype = [](const Layout& self) { return nb::borrow(numpy_dtypes[self.dtype]); };
  const auto fields = [=](const Layout& self) {
    return nb::make_tuple(dtype(self), to_python(self.shape), to_python(self.strides));
  };
  layout_type =
      nb::class_<Layout>(m, "Layout")
          .def("__init__",
               [](Layout* self, nb::handle type, const std::vector<Index>& shape, const std::vector<Index>& strides) {
                 std::optional<Layout> layout = Layout::of(dtype_of(type), Sizes(shape), Sizes(strides));
                 if (!layout || shape.size() != strides.size())
                   throw std::invalid_argument("no tensor has this layout");
                 new (self) Layout(std::move(*layout));
               })
          .def_prop_ro("dtype", dtype)
          .def_prop_ro("shape", [](Layout& self) { return tuple_of(self.shape, self.shape_tuple); })
          .def_prop_ro("strides", [](Layout& self) { return tuple_of(self.strides, self.strides_tuple); })
          .def_ro("size", &Layout::size)
          .def_prop_ro("nbytes", &Layout::bytes)
          .def_prop_ro("rank", &Layout::rank)
          .def_prop_ro("is_dense", &Layout::is_dense)
          .def_prop_ro("may_overlap", &Layout::may_overlap)
          .def("__eq__", &Layout::operator==, nb::is_operator())
          .def("__hash__",
               [](const Layout& self) { return hash_of(self.shape, hash_of(self.strides, self.dtype)) / 2; })
          .def("__reduce__", [=](const Layout& self) { return nb::make_tuple(nb::handle(layout_type), fields(self)); })
          .def("__repr__", [=](const Layout& self) { return nb::str("Layout{}").format(fields(self)); })
          .inc_ref()
          .ptr();
}

}  // namespace shunter
