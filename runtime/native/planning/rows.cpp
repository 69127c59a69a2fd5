// Plans for the ops that take a line at a time: softmax, the norms and selection.
#include <cstdlib>

#include "planning/kinds.h"

namespace shunter {

void plan_softmax(PlanWriter& plan, const Problem& problem) {
  constexpr Index kPartBytes = 16 << 10;
  const Strided x = problem.inputs[0].with_axis_last(problem.axes[0]);
  const Strided out = problem.result().with_axis_last(problem.axes[0]);
  if (!x.size()) return;
  const Index item = kItemSize[problem.dtype], length = x.shape[-1], rows = x.size() / length;
  const auto as_rows = [&](const Strided& operand) {
    const std::optional<Strided> matrix = operand.reshaped({rows, length});
    return matrix && matrix->dtype == problem.dtype && matrix->strides[1] == item ? matrix : std::nullopt;
  };
  std::optional<Strided> source = as_rows(x);
  const std::optional<Strided> target = as_rows(out);
  const Strided staged = target ? target->densely(x.shape) : plan.temporary(problem.dtype, x.shape);
  if (!source) {
    copy(plan, x, staged);
    source = staged.densely({rows, length});
  }
  const bool in_parts = length * item > plan.target.l2_bytes / 2 || rows < 4 * (plan.threads - 1);
  plan.add(StepKind::kSoftmax, plan.threads, problem.logarithm, rows, length, in_parts ? kPartBytes / item : length,
           *source, target.value_or(staged));
  if (!target) copy(plan, staged, out);
}

void plan_norm(PlanWriter& plan, const Problem& problem) {
  Operands ends{problem.inputs[0], problem.result()};
  const Strided& x = ends[0];
  if (!x.size()) return;
  const auto vector_at = [&](Index position) -> std::optional<Strided> {
    if (position >= std::ssize(problem.inputs)) return std::nullopt;
    const Strided& given = problem.inputs[position];
    const Strided vector = given.seen_as({x.shape[-1]}, {given.size() > 1 ? given.strides[-1] : 0});
    const bool readable = vector.dtype == problem.dtype && vector.strides[0] == vector.item();
    return readable ? vector : dense_copy(plan, vector, problem.dtype);
  };
  const std::optional<Strided> weight = problem.has_weight ? vector_at(1) : std::nullopt;
  const std::optional<Strided> bias = vector_at(1 + problem.has_weight);
  if (!merge_axes(ends, 0, x.rank() - 1)) insert_axis(ends, 0, false);
  plan.add(StepKind::kNorm, plan.threads, problem.centred, problem.number_bits, problem.dtype, x.shape.without_last(2),
           x.shape[-2], x.shape[-1], x, ends[1], weight, bias);
}

Fields ranking_fields(const Problem& problem, Index length) {
  return Fields().add(problem.largest, problem.nan_first, problem.dtype, length, problem.k, problem.number_bits);
}

// argmax and argmin have only the indices as a result, and may go over all axes.
void plan_select(PlanWriter& plan, const Problem& problem) {
  if (selects_by_sorting(problem)) return plan_sorted_select(plan, problem);
  Strided x = problem.inputs[0], indices = problem.outputs.back();
  std::optional<Strided> values, mask;
  if (problem.outputs.size() == 1) {
    x = problem.axes.size() == 1 ? x.with_axis_last(problem.axes[0]) : reshape_or_copy(plan, x, {x.size()});
    indices = indices.densely(x.shape.without_last(1) + Sizes{1});
  } else {
    const Index axis = problem.axes[0];
    if (problem.has_mask) mask = problem.inputs[1].broadcast_to(x.shape).with_axis_last(axis);
    x = x.with_axis_last(axis);
    values = problem.result().with_axis_last(axis);
    indices = indices.with_axis_last(axis);
  }
  if (!indices.size()) return;
  // A transposition reads whole cache lines, where a gather would not.
  if (std::abs(x.strides[-1]) >= 64 && x.strides.contains(x.item())) x = dense_copy(plan, x, x.dtype);
  plan.add(StepKind::kSelect, plan.threads, ranking_fields(problem, x.shape[-1]), x.shape.without_last(1), x, indices,
           values, mask);
}

}  // namespace shunter
