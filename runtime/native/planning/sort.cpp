// Plans for sort and argsort, for a topk that keeps too many for a shortlist, and for searches of a sorted vector.
#include "planning/kinds.h"

namespace shunter {
namespace {

// Sorts the lines of the first input into `result`, which may be longer or shorter along the axis.
void add_sort(PlanWriter& plan, const Problem& problem, const Strided& result, bool gives_indices) {
  // One thread sorts the longest part in a small fraction of a second, and the others stay in L2.
  constexpr Index kLongestPart = 1 << 18, kLongestSharedPart = 1 << 15, kShortestPart = 1 << 11;
  const Index axis = problem.axes[0];
  const auto has_lines = [](const Strided& x, DType dtype) { return x.dtype == dtype && x.strides[-1] == x.item(); };
  Strided x = problem.inputs[0].with_axis_last(axis);
  if (!has_lines(x, problem.dtype)) x = dense_copy(plan, x, problem.dtype);
  const Strided out = result.with_axis_last(axis);
  const DType dtype = gives_indices ? kInt64 : problem.dtype;
  const Strided staged = has_lines(out, dtype) ? out : plan.temporary(dtype, out.shape);
  std::optional<Strided> mask;
  if (problem.has_mask) mask = problem.inputs[1].broadcast_to(problem.inputs[0].shape).with_axis_last(axis);

  const Index length = x.shape[-1], lines = x.shape.without_last(1).product();
  const bool shares_lines = length > kLongestPart || lines < 2 * (plan.threads - 1);
  const Index part = shares_lines
                         ? std::clamp(round_up(divide_up(length, plan.threads), 128), kShortestPart, kLongestSharedPart)
                         : kLongestPart;
  plan.add(StepKind::kSort, plan.threads, problem.largest, gives_indices, x.shape.without_last(1), length,
           out.shape[-1], part, x, staged, mask);
  if (!has_lines(out, dtype)) copy(plan, staged, out);
}

}  // namespace

void plan_sort(PlanWriter& plan, const Problem& problem) {
  if (problem.result().size()) add_sort(plan, problem, problem.result(), problem.gives_indices);
}

void plan_bisect(PlanWriter& plan, const Problem& problem) {
  if (!problem.result().size()) return;
  const auto as_vector = [&](const Strided& x) {
    return (x.dtype == problem.dtype && x.is_dense() ? x : dense_copy(plan, x, problem.dtype)).densely({x.size()});
  };
  const Strided line = as_vector(problem.inputs[0]), values = as_vector(problem.inputs[1]);
  plan.add(StepKind::kBisect, plan.threads, problem.after_equals, line.size(), values.size(), line, values,
           problem.result());
}

bool selects_by_sorting(const Problem& problem) {
  // A shortlist is quicker while few values get into it. Its own sort cannot be stopped, which bounds its length.
  constexpr Index kAlwaysShortlisted = 32, kLongestShortlist = 1 << 16, kValuesForEachPlace = 128;
  if (problem.kind != Problem::Kind::kSelect || problem.k <= kAlwaysShortlisted) return false;
  return problem.k > kLongestShortlist || problem.k * kValuesForEachPlace >= problem.shape[problem.axes[0]];
}

void plan_sorted_select(PlanWriter& plan, const Problem& problem) {
  const Strided& indices = problem.outputs[1];
  if (!indices.size()) return;
  add_sort(plan, problem, indices, true);
  take_along_axis(plan, problem.inputs[0], indices, problem.axes[0], problem.result(), problem.number_bits);
}

}  // namespace shunter
