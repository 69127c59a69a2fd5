// Plans for concat and pad.
#include "planning/kinds.h"

namespace shunter {

void plan_concat(PlanWriter& plan, const Problem& problem) {
  const Index axis = problem.axes[0];
  Strided part = problem.result();
  for (const Strided& x : problem.inputs) {
    part.shape[axis] = x.shape[axis];
    copy(plan, x, part);
    part.offset += x.shape[axis] * part.strides[axis];
  }
}

// Each axis in turn gets its two borders, within what the axes before it have left.
void plan_pad(PlanWriter& plan, const Problem& problem) {
  const Strided &x = problem.inputs[0], fill = constant_of_bits(x.dtype, problem.number_bits);
  Strided inside = problem.result();
  for (Index axis = 0; axis < x.rank(); ++axis) {
    const Index before = problem.widths[axis], after = inside.shape[axis] - before - x.shape[axis];
    const auto part = [&](Index start, Index size) {
      Strided slab = inside;
      slab.offset += start * slab.strides[axis];
      slab.shape[axis] = size;
      return slab;
    };
    copy(plan, fill, part(0, before));
    copy(plan, fill, part(before + x.shape[axis], after));
    inside = part(before, x.shape[axis]);
  }
  copy(plan, x, inside);
}

}  // namespace shunter
