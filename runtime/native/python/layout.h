// How a tensor's elements lie in its storage. Strides are in bytes.
#pragma once

#include <nanobind/nanobind.h>

#include <bit>
#include <cstdlib>
#include <optional>

#include "planning/strided.h"

namespace shunter {

namespace nb = nanobind;

struct Layout {
  // Nothing if it is too large to address, or has too many axes.
  static std::optional<Layout> of(DType dtype, const Sizes& shape, const Sizes& strides);

  Index rank() const { return shape.size(); }
  Index bytes() const { return size * kItemSize[dtype]; }
  bool is_dense() const { return Strided{0, 0, dtype, shape, strides}.is_dense(); }
  // Whether two of its elements may be the same bytes, as after broadcasting.
  bool may_overlap() const {
    Index reach = kItemSize[dtype];
    for (Index axis : Sizes::counting(rank()).sorted_by([&](Index each) { return std::abs(strides[each]); })) {
      if (shape[axis] > 1 && std::abs(strides[axis]) < reach) return size > 0;
      reach += (shape[axis] - 1) * std::abs(strides[axis]);
    }
    return false;
  }
  bool operator==(const Layout& other) const {
    return dtype == other.dtype && shape == other.shape && strides == other.strides;
  }

  DType dtype;
  Sizes shape, strides;
  Index size;
  nb::object shape_tuple = {}, strides_tuple = {};  // made when Python first asks
};

inline std::size_t hash_of(std::span<const Index> words, std::size_t hash = 0) {
  constexpr std::size_t kOdd = 0x9e3779b97f4a7c15;
  for (Index word : words) hash = std::rotl(hash, 7) + word * kOdd;  // no multiplication waits for another
  hash = (hash ^ hash >> 32) * kOdd;
  return hash ^ hash >> 32;
}

inline const Layout& layout_in(nb::handle object) { return *nb::inst_ptr<Layout>(object); }
nb::object to_python(Layout layout);
nb::tuple to_python(std::span<const Index> sizes);
std::optional<DType> find_dtype(nb::handle numpy_dtype);
DType dtype_of(nb::handle numpy_dtype);

void bind_layout(nb::module_& m);

}  // namespace shunter
