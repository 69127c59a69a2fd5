// Plans for the ops that take a line at a time: softmax, the norms and selection.
#include <cstdlib>

#include "planning/kinds.h"

namespace shunter {

namespace {

// Lines that lie across memory are not turned. Each pass goes along memory, with a lane for each line.
void plan_softmax_across(PlanWriter& plan, const Problem& problem) {
  const Strided &x = problem.inputs[0], &out = problem.result();
  const DType dtype = problem.dtype;
  Sizes kept = x.shape;
  kept[problem.axes[0]] = 1;
  const auto folded = [&](Fold fold, const Strided& values) {
    Problem part = problem;
    part.fold = fold, part.inputs = {values}, part.outputs = {plan.temporary(dtype, kept)};
    plan_fold(plan, part);
    return part.result();
  };
  const Strided largest = folded(kMax, x);
  Expression terms(plan, {x, largest});
  terms.apply(opcode_of("exp"), {terms.apply(opcode_of("subtract"), {0, 1}, dtype)}, dtype);
  terms.store(out);
  const Strided totals = folded(kSum, out);
  if (!problem.logarithm) {
    Expression shares(plan, {out, totals});
    shares.apply(opcode_of("divide"), {0, 1}, dtype);
    return shares.store(out);
  }
  Expression logarithms(plan, {totals}), result(plan, {x, largest, totals});
  logarithms.apply(opcode_of("log"), {0}, dtype);
  logarithms.store(totals);
  result.apply(opcode_of("subtract"), {result.apply(opcode_of("subtract"), {0, 1}, dtype), 2}, dtype);
  result.store(out);
}

}  // namespace

void plan_softmax(PlanWriter& plan, const Problem& problem) {
  constexpr Index kPartBytes = 16 << 10, kFewestBytesAcross = 256;
  const Strided& given = problem.inputs[0];
  const bool lies_across = given.size() && given.strides[problem.axes[0]] >= kFewestBytesAcross && given.is_dense();
  if (lies_across && given.shape[problem.axes[0]] > 1 && given.dtype == problem.dtype)
    return plan_softmax_across(plan, problem);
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

void plan_select(PlanWriter& plan, const Problem& problem) {
  if (problem.outputs.size() == 1) return plan_best(plan, problem);
  if (selects_by_sorting(problem)) return plan_sorted_select(plan, problem);
  const Index axis = problem.axes[0];
  std::optional<Strided> mask;
  if (problem.has_mask) mask = problem.inputs[1].broadcast_to(problem.inputs[0].shape).with_axis_last(axis);
  Strided x = problem.inputs[0].with_axis_last(axis);
  const Strided values = problem.result().with_axis_last(axis), indices = problem.outputs[1].with_axis_last(axis);
  if (!indices.size()) return;
  // A transposition reads whole cache lines, where a gather would not.
  if (std::abs(x.strides[-1]) >= 64 && x.strides.contains(x.item())) x = dense_copy(plan, x, x.dtype);
  plan.add(StepKind::kSelect, plan.threads, ranking_fields(problem, x.shape[-1]), x.shape.without_last(1), x, indices,
           values, mask);
}

}  // namespace shunter
