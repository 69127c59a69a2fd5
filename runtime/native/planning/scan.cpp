// Plans for running sums and products.
#include <cstdlib>

#include "planning/kinds.h"

namespace shunter {

void plan_scan(PlanWriter& plan, const Problem& problem) {
  constexpr Index kBlock = 4096, kWidestStrip = 1024, kNarrowestStrip = 64;
  const Strided &given = problem.inputs[0], &result = problem.result();
  if (!given.size()) return;
  const Index axis = problem.axes[0], length = given.shape[axis], outer = given.shape.part(0, axis).product();
  const Index inner = given.size() / outer / length;
  const bool down = inner > 1;
  const Sizes shape = down ? Sizes{outer, length, inner} : Sizes{1, outer, length};
  Strided x = reshape_or_copy(plan, given, shape);
  // A transposition reads whole cache lines, where a gather would not.
  if (std::abs(x.strides[-1]) >= 64 && x.strides.contains(x.item())) x = dense_copy(plan, x, x.dtype);
  // A uint64 result has the bits of the int64 that it is computed in.
  const bool is_narrower = result.item() < kItemSize[problem.dtype];
  const Strided out = is_narrower ? plan.temporary(problem.dtype, shape)
                                  : Strided{result.slot, result.offset, problem.dtype}.densely(shape);
  const Index strips = std::max(divide_up(inner, kWidestStrip), divide_up(plan.threads, outer));
  const Index block_columns =
      down ? std::min(inner, round_up(divide_up(inner, strips), kNarrowestStrip)) : std::min(length, kBlock);
  plan.add(StepKind::kScan, plan.threads, problem.fold, down, shape[0], shape[1], shape[2],
           std::min(shape[1], kBlock / block_columns), block_columns, x, out);
  if (is_narrower) copy(plan, out, result.densely(shape));
}

}  // namespace shunter
