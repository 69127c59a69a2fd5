// Plans for take and concat.
#include "planning/kinds.h"

namespace shunter {

void plan_take(PlanWriter& plan, const Problem& problem) {
  Strided x = problem.inputs[0], indices = problem.inputs[1];
  if (!indices.size()) return;
  const Index axis = problem.axes[0];
  Sizes shape{x.shape.part(0, axis).product(), x.shape[axis], x.shape.part(axis + 1, x.rank()).product()};
  if (!problem.result().size()) shape = {1, shape[1], 0};  // with nothing to copy, the indices are still checked
  x = x.size() ? reshape_or_copy(plan, x, shape) : x.seen_as(shape, {0, 0, 0});
  if (indices.dtype != kInt64 || !indices.is_dense()) indices = dense_copy(plan, indices, kInt64);
  plan.add(StepKind::kTake, plan.threads, shape[0], shape[1], shape[2], indices.size(), x, indices, problem.result(),
           problem.has_number ? std::optional(problem.number_bits) : std::nullopt);
}

void plan_concat(PlanWriter& plan, const Problem& problem) {
  const Index axis = problem.axes[0];
  Strided part = problem.result();
  for (const Strided& x : problem.inputs) {
    part.shape[axis] = x.shape[axis];
    copy(plan, x, part);
    part.offset += x.shape[axis] * part.strides[axis];
  }
}

}  // namespace shunter
