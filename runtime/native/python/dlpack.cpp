// DLPack capsules to and from plain descriptions of memory. nanobind keeps the protocol's rules of ownership.
#include "python/dlpack.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

namespace shunter {
namespace {

namespace nb = nanobind;
using Pair = std::pair<int, int>;

template <class Array>
nb::object described(Array array, bool writable) {
  const std::vector<std::int64_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim()),
      strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  const nb::dlpack::dtype dtype = array.dtype();
  const auto address = reinterpret_cast<std::uintptr_t>(array.data());
  const Pair device{array.device_type(), array.device_id()};
  const nb::capsule owner(new Array(std::move(array)), [](void* kept) noexcept { delete static_cast<Array*>(kept); });
  return nb::make_tuple(address, shape, strides, Pair{dtype.lanes == 1 ? dtype.code : -1, dtype.bits}, device, writable,
                        owner);
}

nb::object take_capsule(nb::handle capsule) {
  if (nb::ndarray<> array; nb::try_cast(capsule, array, false)) return described(std::move(array), true);
  if (nb::ndarray<nb::ro> array; nb::try_cast(capsule, array, false)) return described(std::move(array), false);
  return nb::none();
}

nb::object exporter(std::uintptr_t address, const std::vector<std::size_t>& shape,
                    const std::vector<std::int64_t>& strides, Pair dtype, Pair device, bool writable,
                    nb::handle owner) {
  const auto exported = [&]<class Array>() -> nb::object {
    const nb::dlpack::dtype type{static_cast<std::uint8_t>(dtype.first), static_cast<std::uint8_t>(dtype.second), 1};
    return Array(reinterpret_cast<void*>(address), shape.size(), shape.data(), owner, strides.data(), type,
                 device.first, device.second)
        .cast(nb::rv_policy::reference);
  };
  return writable ? exported.operator()<nb::ndarray<nb::array_api>>()
                  : exported.operator()<nb::ndarray<nb::array_api, nb::ro>>();
}

// nanobind cannot know that the memory was copied for this capsule. One without a version has no flags.
void mark_copied(nb::handle capsule) {
  struct Versioned {  // how DLPack's DLManagedTensorVersioned begins
    std::uint32_t major, minor;
    void* manager;
    void (*deleter)(Versioned*);
    std::uint64_t flags;
  };
  constexpr std::uint64_t kIsCopied = 2;
  constexpr const char* kName = "dltensor_versioned";
  if (PyCapsule_IsValid(capsule.ptr(), kName))
    static_cast<Versioned*>(PyCapsule_GetPointer(capsule.ptr(), kName))->flags |= kIsCopied;
}

}  // namespace

void bind_dlpack(nanobind::module_& m) {
  m.def("take_capsule", take_capsule).def("exporter", exporter).def("mark_copied", mark_copied);
}

}  // namespace shunter
