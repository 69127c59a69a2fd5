#include "python/handle.h"

#include <optional>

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

}  // namespace

std::pair<std::shared_ptr<Storage>, Index> borrow(nb::handle array) {
  const auto borrowed = std::make_shared<Borrowed>(array);
  auto storage = std::make_shared<Storage>();
  storage->host = std::shared_ptr<Buffer>(borrowed, &*borrowed->window);
  storage->size = storage->host->size;
  storage->shared = true;
  storage->writable = !borrowed->view.readonly;
  return {std::move(storage), borrowed->lead};
}

}  // namespace shunter
