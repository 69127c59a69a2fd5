#include "planning/strided.h"

namespace shunter {

Sizes dense_strides(const Sizes& shape, Index item) {
  Sizes strides = shape;
  for (Index axis = shape.size(); axis-- > 0; item *= std::max<Index>(1, shape[axis])) strides[axis] = item;
  return strides;
}

bool Strided::is_dense() const {
  const std::optional<Strided> flat = reshaped({size()});
  return flat && flat->strides[0] == item();
}

Strided Strided::permuted(const Sizes& axes) const {
  Strided result{slot, offset, dtype};
  for (Index axis : axes) {
    result.shape.push_back(shape[axis]);
    result.strides.push_back(strides[axis]);
  }
  return result;
}

Strided Strided::with_axis_last(Index axis) const {
  return permuted(Sizes::counting(rank()).sorted_by([&](Index other) { return other == axis; }));
}

Strided Strided::broadcast_to(const Sizes& target) const {
  Sizes steps = Sizes::filled(target.size() - rank(), 0);
  for (Index axis = 0; axis < rank(); ++axis) steps.push_back(shape[axis] == 1 ? 0 : strides[axis]);
  return seen_as(target, steps);
}

std::optional<Strided> Strided::reshaped(const Sizes& target) const {
  if (size() <= 1) return densely(target);
  Strided runs = *this;
  merge_axes({&runs, 1}, 0, rank());
  Sizes steps = target;
  Index left = runs.shape.pop_back(), step = runs.strides.pop_back();
  for (Index axis = target.size(); axis-- > 0;) {
    if (left == 1 && target[axis] != 1) {
      left = runs.shape.pop_back();
      step = runs.strides.pop_back();
    }
    if (left % target[axis]) return std::nullopt;
    steps[axis] = step;
    left /= target[axis];
    step *= target[axis];
  }
  return seen_as(target, steps);
}

Sizes inverse(const Sizes& axes) {
  Sizes undoing = axes;
  for (Index position = 0; position < axes.size(); ++position) undoing[axes[position]] = position;
  return undoing;
}

Index merge_axes(std::span<Strided> operands, Index first, Index last) {
  Index end = first;  // of the merged axes so far
  for (Index axis = first; axis < last; ++axis) {
    const Index size = operands[0].shape[axis];
    if (size == 1) continue;
    const auto goes_on = [&](const Strided& x) { return x.strides[end - 1] == x.strides[axis] * size; };
    const bool merges = end > first && std::ranges::all_of(operands, goes_on);
    end += !merges;
    for (Strided& x : operands) {
      x.shape[end - 1] = merges ? x.shape[end - 1] * size : size;
      x.strides[end - 1] = x.strides[axis];
    }
  }
  for (Strided& x : operands) {
    for (Sizes* list : {&x.shape, &x.strides}) {
      const Index* new_end = std::move(list->begin() + last, list->end(), list->begin() + end);
      while (list->end() != new_end) list->pop_back();
    }
  }
  return end - first;
}

void insert_axis(std::span<Strided> operands, Index axis, bool is_contiguous) {
  for (Strided& x : operands) {
    x.shape.push_back(1);
    x.strides.push_back(is_contiguous ? x.item() : 0);
    for (Sizes* list : {&x.shape, &x.strides}) std::rotate(list->begin() + axis, list->end() - 1, list->end());
  }
}

}  // namespace shunter
