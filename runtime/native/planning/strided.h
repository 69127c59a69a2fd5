// Strided data as the planners see it, and the ways to see it with other axes. Offsets and strides are in bytes.
#pragma once

#include <optional>
#include <vector>

#include "steps/sizes.h"

namespace shunter {

Sizes dense_strides(const Sizes& shape, Index item);

struct Strided {
  Index slot = 0, offset = 0;
  DType dtype = kBool;
  Sizes shape = {}, strides = {};

  Index rank() const { return shape.size(); }
  Index size() const { return shape.product(); }
  Index item() const { return kItemSize[dtype]; }
  bool is_dense() const;

  Strided seen_as(const Sizes& new_shape, const Sizes& new_strides) const {
    return {slot, offset, dtype, new_shape, new_strides};
  }
  // Dense data in another shape.
  Strided densely(const Sizes& new_shape) const { return seen_as(new_shape, dense_strides(new_shape, item())); }
  Strided permuted(const Sizes& axes) const;
  Strided with_axis_last(Index axis) const;
  Strided transposed() const { return seen_as(last_two_swapped(shape), last_two_swapped(strides)); }
  Strided broadcast_to(const Sizes& target) const;
  // Nothing if that takes a copy.
  std::optional<Strided> reshaped(const Sizes& target) const;
};

using Operands = std::vector<Strided>;

// The order that undoes a permutation.
Sizes inverse(const Sizes& axes);

// Axes `first` up to `last`, which the operands share, become the fewest that walk them all in the same order.
// Gives how many that is.
Index merge_axes(std::span<Strided> operands, Index first, Index last);

// Gives each operand an axis of size 1 before `axis`.
void insert_axis(std::span<Strided> operands, Index axis, bool is_contiguous);

}  // namespace shunter
