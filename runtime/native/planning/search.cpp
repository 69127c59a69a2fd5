// The plan for a matmul and topk together, in which the scores exist only a block at a time.
#include "planning/matmul.h"

namespace shunter {
namespace {

constexpr Index kFewestRows = 4, kMostRows = 192;  // of a task
constexpr Index kMostScores = 1 << 16;
constexpr Index kLongestBlock = 1920;  // whole tiles of several panels, on every instruction set
constexpr Index kTasksForEachThread = 4;
constexpr Index kFewestColumnsForEachKept = 64, kAmpleColumnsForEachKept = 1024;
constexpr Index kLeastScreenedDepth = 16, kMostScreenedDepth = 4096;
constexpr double kPassingForEachKept = 4;      // on normally distributed data
constexpr double kOpsForOneThatPasses = 1000;  // besides its terms

// How many parts of the rows, and of the columns. Each of the latter starts its shortlists afresh.
std::pair<Index, Index> division(Index threads, const Factors& p, Index kept) {
  Index down = divide_up(p.m(), kMostRows);
  if (threads == 1) return {down, 1};
  const Index repaying = p.n() / (kAmpleColumnsForEachKept * kept);
  if (p.count() == 1 && (down > 1 || repaying < threads) && p.m() >= kFewestRows * threads) {
    down = round_up(down, threads);
  }
  const Index needed = divide_up(threads, p.count() * down);
  const Index across = std::min(kTasksForEachThread * needed, round_up(std::max<Index>(1, repaying), needed));
  return {down, std::max<Index>(1, std::min(across, p.n() / (kFewestColumnsForEachKept * kept)))};
}

}  // namespace

Methods search_methods(const Target& target, const Problem& problem, const Factors& p, Reuse reuse) {
  Methods methods = matmul_methods(target, problem, p, std::min(reuse, Reuse::kReused));
  std::erase_if(methods, [](const Variant& variant) { return variant.transposed; });
  const bool is_table = p.count() == 1 && p.b.strides[-2] == p.b.item();
  const bool suits = kLeastScreenedDepth <= p.k() && p.k() <= kMostScreenedDepth && p.m() > 0;
  const bool ranks_products = problem.dtype == kFloat32 && problem.program.empty();
  if (reuse != Reuse::kFresh && is_table && suits && ranks_products && kFewestColumnsForEachKept * problem.k <= p.n()) {
    methods.push_back({Method::kScreened});
  }
  return methods;
}

Work screened_work(const Target& target, const Problem& problem, const Factors& p) {
  const Index lanes = target.lanes(kFloat32);
  const double first_pass =
      ((p.m() + 0.5) * p.k() * byte_tile_cost(target, kSketched) + 3.0 * p.m()) * divide_up(p.n(), lanes);
  const double passing = p.m() * kPassingForEachKept * problem.k * division(target.threads, p, problem.k).second;
  return {first_pass + passing * (kOpsForOneThatPasses + 2.0 * p.k() / lanes),
          sketch_form(target, p).bytes() + std::min<double>(p.n(), passing) * p.k() * p.b.item()};
}

PanelForm sketch_form(const Target& target, const Factors& p) {
  const Index width = target.panel_width(kFloat32);
  return {.source_dtype = p.b.dtype,
          .rows = p.k(),
          .columns = p.n(),
          .row_stride = p.b.strides[-2],
          .column_stride = p.b.strides[-1],
          .held_dtype = kSketched.dtype,
          .terms = kSketched.terms,
          .bias = 0,
          .width = width,
          .depth = round_up(p.k(), kSketched.terms),
          .room = column_room(p.n(), width),
          .is_sketch = true};
}

void plan_search(PlanWriter& plan, const Problem& problem, const Variant& chosen) {
  const Target& target = plan.target;
  const Factors& p = *problem.factors;
  Strided values = problem.outputs[0], indices = problem.outputs[1];
  const bool is_screened = chosen.method == Method::kScreened;
  const Variant variant = is_screened ? Variant{Method::kDots} : chosen;
  std::optional<Fields> screen;
  if (is_screened) {  // The sketch is one more input.
    const Strided sketch{values.slot++, 0, kInt8, {1}, {1}};
    ++indices.slot;
    screen = Fields().add(p.a, p.b, sketch, sketch_form(target, p).room);
  }
  std::optional<Strided> mask;
  if (problem.has_mask) mask = reshape_or_copy(plan, problem.inputs.back().broadcast_to(problem.shape), p.c.shape);

  Blocks blocks = task_blocks(target, 1, problem, p, variant);
  const auto [down, parts] = division(plan.threads, p, problem.k);
  const Index width = target.panel_width(problem.dtype), part_columns = round_up(divide_up(p.n(), parts), width);
  blocks.rows = divide_up(p.m(), down);
  if (is_screened) {  // One tile's rows read each block only once.
    blocks.columns = blocks.rows > target.tile_rows ? columns_in_l2(target, 2 * p.k(), width) : kLongestBlock;
  }
  const Index most_columns = std::min(kLongestBlock, kMostScores / blocks.rows) / width * width;
  blocks.columns = std::min({blocks.columns, most_columns, part_columns});
  const auto extras = std::span(problem.inputs).subspan(2, problem.inputs.size() - 2 - problem.has_mask);
  const Fields multiplier = multiplier_fields(plan, problem, variant, p, blocks, extras);

  const Sizes shape = p.c.shape.without_last(1) + Sizes{problem.k};
  for (Strided* x : {&values, &indices}) {
    *x = problem.swaps_results ? x->densely(last_two_swapped(shape)).transposed() : x->densely(shape);
  }
  plan.add(StepKind::kSearch, plan.threads, multiplier, ranking_fields(problem, p.n()), part_columns, indices, values,
           mask, screen);
}

}  // namespace shunter
