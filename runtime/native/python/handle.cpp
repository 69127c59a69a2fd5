#include "python/handle.h"

#include <optional>

#include "python/launcher.h"

namespace shunter {
namespace {

struct Borrowed {
  explicit Borrowed(nb::handle array) {
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
    Index end = view.itemsize;
    for (int axis = 0; axis < view.ndim; ++axis) {
      const Index reach = (view.shape[axis] - 1) * view.strides[axis];
      (reach < 0 ? lead : end) += std::abs(reach);
    }
    if (view.len == 0) lead = end = 0;
    window.emplace(static_cast<char*>(view.buf) - lead, lead + end);
  }
  ~Borrowed() { PyBuffer_Release(&view); }

  Py_buffer view;
  Index lead = 0;  // bytes that negative strides reach before the first element
  std::optional<Buffer> window;
};

std::shared_ptr<Storage> storage_over(const std::shared_ptr<Borrowed>& borrowed) {
  auto storage = std::make_shared<Storage>();
  storage->host = std::shared_ptr<Buffer>(borrowed, &*borrowed->window);
  storage->size = storage->host->size;
  storage->shared = true;
  storage->writable = !borrowed->view.readonly;
  return storage;
}

}  // namespace

std::pair<std::shared_ptr<Storage>, Index> borrow(nb::handle array) {
  const auto borrowed = std::make_shared<Borrowed>(array);
  return {storage_over(borrowed), borrowed->lead};
}

nb::object share(const Launcher& launcher, nb::handle array, bool keeps_dtype) {
  static const nb::handle attribute = PyUnicode_InternFromString("dtype");
  const std::optional<DType> dtype = find_dtype(array.attr(attribute));
  if (!dtype || (*dtype >= kFirstWidened && !keeps_dtype)) return nb::none();
  const auto borrowed = std::make_shared<Borrowed>(array);
  const Py_buffer& view = borrowed->view;
  Sizes shape, strides;
  Index alignment = reinterpret_cast<Index>(view.buf);
  for (int axis = 0; axis < view.ndim; ++axis) {
    shape.push_back(view.shape[axis]);
    strides.push_back(view.strides[axis]);
    if (view.shape[axis] > 1) alignment |= view.strides[axis];
  }
  std::optional<Layout> layout = Layout::of(*dtype, shape, strides);
  if (!layout || (view.len && alignment % view.itemsize)) return nb::none();
  return launcher.wrap(storage_over(borrowed), to_python(std::move(*layout)), borrowed->lead);
}

}  // namespace shunter
