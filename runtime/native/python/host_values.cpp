#include "python/host_values.h"

#include <cstring>

#include "python/launcher.h"

namespace shunter {
namespace {

// A read-only array over the host's copy. None if there is none, or if others can write it.
nb::object snapshot(const Handle& x) {
  static const nb::handle ndarray = nb::object(nb::module_::import_("numpy").attr("ndarray")).release();
  static const nb::handle shape = PyUnicode_InternFromString("shape"), dtype = PyUnicode_InternFromString("dtype");
  static const nb::handle strides = PyUnicode_InternFromString("strides");
  const Storage& storage = *x.storage;
  if (!storage.host || storage.shared || !layout_in(x.layout).size) return nb::none();
  const nb::object buffer = nb::cast(HostBuffer{storage.host, false});
  return ndarray(x.layout.attr(shape), x.layout.attr(dtype), buffer, x.offset, x.layout.attr(strides));
}

// Dense tensors of one engine and dtype, joined along an axis or along a new one. None if they are anything else, or
// so large that a kernel for each is worth planning.
nb::object joined(const nb::tuple& tensors, Index axis, bool is_new_axis) try {
  constexpr Index kMostBytesEach = 64 << 10;
  std::vector<const Handle*> parts;
  parts.reserve(tensors.size());
  for (nb::handle each : tensors) {
    if (Py_TYPE(each.ptr()) != Py_TYPE(tensors[0].ptr()) || (parts.empty() && !nb::isinstance<Handle>(each)))
      return nb::none();
    if (!nb::inst_ready(each)) return nb::none();
    parts.push_back(nb::inst_ptr<Handle>(each));
  }
  const Layout& first = layout_in(parts[0]->layout);
  const Index rank = first.rank() + is_new_axis;
  if (axis < -rank || axis >= rank) return nb::none();
  axis += axis < 0 ? rank : 0;
  Index length = 0, bytes = 0;
  for (const Handle* x : parts) {
    const Layout& own = layout_in(x->layout);
    const bool is_on_host = x->storage->host && x->storage->copies.is_none() && x->device.is_none();
    if (!is_on_host || !x->engine.is(parts[0]->engine) || own.bytes() > kMostBytesEach) return nb::none();
    if (x == parts[0] ? !own.is_dense() : own != first && (is_new_axis || !own.is_dense())) return nb::none();
    if (own.dtype != first.dtype || own.rank() != first.rank()) return nb::none();
    for (Index each = 0; each < own.rank(); ++each) {
      if (each != axis && own.shape[each] != first.shape[each]) return nb::none();
    }
    length += is_new_axis ? 1 : own.shape[axis];
    bytes += own.bytes();
  }
  const Launcher& launcher = *nb::inst_ptr<Launcher>(parts[0]->engine);
  if (!bytes || 2 * bytes > launcher.pool->limit() - launcher.pool->used_bytes()) return nb::none();
  const Sizes shape = first.shape.part(0, axis) + Sizes{length} + first.shape.part(axis + !is_new_axis, first.rank());
  std::optional<Layout> layout = Layout::of(first.dtype, shape, dense_strides(shape, kItemSize[first.dtype]));
  if (!layout) return nb::none();

  auto storage = std::make_shared<Storage>();
  storage->host = launcher.pool->allocate(storage->size = bytes);
  const Index rows = shape.part(0, axis).product();
  char* to = storage->host->data;
  for (const Handle* x : parts) {
    const Index row_bytes = layout_in(x->layout).bytes() / rows;
    const char* from = x->storage->host->data + x->offset;
    for (Index row = 0; row_bytes && row < rows; ++row)
      std::memcpy(to + row * (bytes / rows), from + row * row_bytes, row_bytes);
    to += row_bytes;
  }
  return launcher.wrap(std::move(storage), to_python(std::move(*layout)), 0);
} catch (const OverLimit&) {
  return nb::none();
}

}  // namespace

void bind_host_values(nb::module_& m) {
  m.def("snapshot", snapshot);
  m.def("joined", joined);
}

}  // namespace shunter
