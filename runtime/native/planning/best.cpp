// Plans for argmax and argmin.
#include <cstdlib>

#include "planning/kinds.h"

namespace shunter {

void plan_best(PlanWriter& plan, const Problem& problem) {
  constexpr Index kFewestLines = 16, kShortLine = 16, kStagedElements = 4096, kWidestStrip = 1024;
  constexpr Index kShortestPart = 1 << 14, kMostPlaces = Index{1} << 31;
  if (!problem.result().size()) return;
  const Strided& given = problem.inputs[0];
  Operands ends{problem.axes.size() == 1 ? given.with_axis_last(problem.axes[0])
                                         : reshape_or_copy(plan, given, {given.size()})};
  ends.push_back(problem.result().densely(ends[0].shape.without_last(1) + Sizes{1}));
  if (!merge_axes(ends, 0, ends[0].rank() - 1)) insert_axis(ends, 0, false);
  const Strided& x = ends[0];
  const Index lines = x.shape[-2], length = x.shape[-1], all_lines = x.size() / length;
  const bool lines_are_nearer = std::abs(x.strides[-2]) < std::abs(x.strides[-1]);
  const bool across = lines >= kFewestLines && length < kMostPlaces && (lines_are_nearer || length <= kShortLine);
  Index block_lines = 1, piece, part = length;
  if (across) {
    const Index strips = std::max(divide_up(lines, kWidestStrip), divide_up(plan.threads, all_lines / lines));
    block_lines = std::min(lines, round_up(divide_up(lines, strips), kFewestLines));
    if (!lines_are_nearer) block_lines = std::min(block_lines, kStagedElements / length / kFewestLines * kFewestLines);
    piece = std::min(length, kStagedElements / block_lines);
  } else {
    const bool is_staged = x.dtype != problem.dtype || x.strides[-1] != x.item();
    piece = std::min(length, is_staged ? kStagedElements : 4 * kShortestPart);
    if (all_lines < 4 * plan.threads) part = std::max(kShortestPart, divide_up(length, 8 * plan.threads));
  }
  plan.add(StepKind::kBest, plan.threads, problem.largest, problem.dtype, across, x.shape.without_last(2), lines,
           length, block_lines, piece, part, x, ends[1]);
}

}  // namespace shunter
