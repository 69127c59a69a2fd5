// The plan for a matmul and topk together, in which the scores exist only a block at a time.
#include "planning/matmul.h"
#include "steps/bounds.h"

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

constexpr Index kFewestFilteredColumns = 256;
constexpr double kOpsForOneThatIsVisible = 150;  // besides its terms, and mostly the wait for memory

bool is_one_table(const Factors& p) { return p.count() == 1 && p.b.strides[-2] == p.b.item(); }

// The operands of the program, after the product.
std::span<const Strided> extras_of(const Problem& problem) {
  return std::span(problem.inputs).subspan(2, problem.inputs.size() - 2 - problem.has_mask);
}

// Whether each of the program's registers depends on the product.
Sizes dependence_on_product(const Problem& problem) {
  Sizes depends = Sizes::filled(1 + std::ssize(extras_of(problem)), false);
  depends[0] = true;
  for (const Operation& operation : problem.program) {
    depends.push_back(std::ranges::any_of(operation.inputs, [&](Index input) { return depends[input]; }));
  }
  return depends;
}

// Each `where` that the product has to pass on its way to the score: its condition's register, and whether that holds
// where it passes.
std::vector<std::pair<Index, bool>> conditions_of(const Problem& problem) {
  std::vector<std::pair<Index, bool>> conditions;
  const Sizes depends = dependence_on_product(problem);
  const Index first = depends.size() - std::ssize(problem.program);
  for (Index at = depends.size() - 1; at >= first;) {
    const Operation& operation = problem.program[at - first];
    const auto from_product = [&](Index input) { return depends[input]; };
    if (std::ranges::count_if(operation.inputs, from_product) != 1) break;
    at = *std::ranges::find_if(operation.inputs, from_product);
    if (operation.inputs.size() == 3 && !depends[operation.inputs[0]]) {
      conditions.emplace_back(operation.inputs[0], at == operation.inputs[1]);
    }
  }
  return conditions;
}

bool has_filter(const Problem& problem, const Factors& p) {
  const bool suits = is_one_table(p) && p.n() >= kFewestFilteredColumns && p.m() > 0 && p.k() > 0;
  return suits && (problem.has_mask || !conditions_of(problem).empty());
}

// The program that says whether a score's product counts, with its operands as its inputs. As in an epilogue, they are
// the registers from 1 on.
Problem visibility_of(const Problem& problem) {
  const auto conditions = conditions_of(problem);
  const auto extras = extras_of(problem);
  const Index first = 1 + std::ssize(extras), count = first + std::ssize(problem.program);
  Sizes is_needed = Sizes::filled(count, false), renumbered = Sizes::filled(count, 0), visible;
  for (const auto& [condition, holds] : conditions) is_needed[condition] = true;
  for (Index at = count - 1; at >= first; --at) {
    for (Index input : problem.program[at - first].inputs) is_needed[input] |= is_needed[at];
  }

  Problem visibility = problem;
  visibility.inputs.clear();
  visibility.program.clear();
  const auto add_input = [&](const Strided& x) {
    visibility.inputs.push_back(x);
    return std::ssize(visibility.inputs);
  };
  const auto add = [&](const Operation& operation) {
    visibility.program.push_back(operation);
    return std::ssize(visibility.inputs) + std::ssize(visibility.program);
  };
  if (problem.has_mask) visible.push_back(add_input(problem.inputs.back()));
  for (Index at = 1; at < count; ++at) {
    if (!is_needed[at]) continue;
    if (at < first) {
      renumbered[at] = add_input(extras[at - 1]);
      continue;
    }
    Operation operation = problem.program[at - first];
    for (Index& input : operation.inputs) input = renumbered[input];
    renumbered[at] = add(operation);
  }
  for (const auto& [condition, holds] : conditions) {
    const Index own = renumbered[condition];
    visible.push_back(holds ? own
                            : add({opcode_of("equal"), kBool, {own, add({Operation::kConstant, kBool, {}, {0}})}, {}}));
  }
  Index all = visible[-1];
  for (Index at = 0; at < std::max<Index>(1, visible.size() - 1); ++at) {
    all = add({opcode_of("bitwise_and"), kBool, {all, visible[at]}, {}});
  }
  return visibility;
}

// The constant's bits, if all that the program does to the product is one `where` with a constant.
std::optional<Index> fill_bits_of(const Problem& problem) {
  if (problem.program.empty()) return std::nullopt;
  const Sizes& inputs = problem.program.back().inputs;
  const Sizes depends = dependence_on_product(problem);
  if (inputs.size() != 3 || depends[inputs[0]] || (inputs[1] != 0 && inputs[2] != 0)) return std::nullopt;
  const Index fill = std::max(inputs[1], inputs[2]) - (depends.size() - std::ssize(problem.program));
  if (fill < 0 || problem.program[fill].opcode != Operation::kConstant) return std::nullopt;
  return problem.program[fill].given[0];
}

// Whether a program gives the same for all rows of the scores.
bool is_shared_by_rows(const Problem& program) {
  const auto differs = [&](const Sizes& strides) {
    for (Index axis = 0; axis < program.shape.size() - 1; ++axis) {
      if (program.shape[axis] > 1 && strides[axis] != 0) return true;
    }
    return false;
  };
  const auto counts_rows = [&](const Operation& each) {
    return each.opcode == Operation::kCount && differs(each.given.last(each.given.size() - 1));
  };
  const auto has_rows = [&](const Strided& x) { return differs(x.broadcast_to(program.shape).strides); };
  return std::ranges::none_of(program.inputs, has_rows) && std::ranges::none_of(program.program, counts_rows);
}

// The fields of steps/filter.h.
Fields filter_fields(PlanWriter& plan, const Problem& problem, const Variant& chosen, Blocks blocks) {
  const Target& target = plan.target;
  const Factors& p = *problem.factors;
  const Problem visibility = visibility_of(problem);
  const bool is_shared = is_shared_by_rows(visibility);
  Problem bare = problem;
  bare.program.clear();
  const Blocks one_column{blocks.rows, 1, task_blocks(target, 1, bare, p, {Method::kDots}).depth};

  // The share of visible scores up to which multiplying them one by one beats the variant's own way.
  const double fetched = static_cast<double>(is_shared ? divide_up(p.m(), blocks.rows) : p.m()) * p.n();
  const double terms = 2.0 * p.m() * p.n() * divide_up(p.k(), target.lanes(problem.dtype));
  const double one_by_one =
      target.seconds(terms + fetched * kOpsForOneThatIsVisible, fetched * p.k() * p.b.item(), chosen.threads);
  const Index most_visible = static_cast<Index>(1000 * estimate(target, problem, chosen) / one_by_one);

  Strided flags = p.c;
  flags.dtype = kBool;
  return Fields().add(multiplier_fields(plan, bare, {Method::kDots}, p, one_column, {}),
                      epilogue_fields(plan, visibility, flags.densely(p.c.shape), visibility.inputs, blocks),
                      epilogue_fields(plan, problem, p.c, extras_of(problem), blocks), is_shared, most_visible,
                      fill_bits_of(problem));
}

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

std::string screening_obstacle(const Problem& problem) {
  const Factors& p = *problem.factors;
  const auto name_of = [](Index opcode) { return std::string(kKernelTables[0]->elementwise[opcode].name); };
  if (problem.dtype != kFloat32) return "it is computed in " + name_of(problem.dtype) + ", not float32";
  if (p.count() != 1) return "it searches several tables at once";
  if (!is_one_table(p)) return "the table's rows are not contiguous";
  if (p.m() == 0) return "there are no queries";
  if (p.k() < kLeastScreenedDepth || p.k() > kMostScreenedDepth)
    return "the table's rows do not have 16 to 4,096 values";
  if (p.n() < kFewestColumnsForEachKept * problem.k)
    return "the table is too small, with under 64 rows for each of the k";
  const Sizes depends = dependence_on_product(problem);
  Sizes dtypes{kFloat32};
  for (const Strided& x : extras_of(problem)) dtypes.push_back(x.dtype);
  for (const auto& [opcode, dtype, inputs, given] : problem.program) {
    if (depends[dtypes.size()] && !interval_rule(opcode, static_cast<DType>(dtypes[inputs[-1]]), inputs, depends)) {
      return "the scores go through " + ((opcode < kDTypeCount ? "a conversion to " : "") + name_of(opcode)) +
             ", which gives no bounds on them";
    }
    dtypes.push_back(dtype);
  }
  return depends[-1] || problem.program.empty() ? "" : "the scores do not depend on the product";
}

Methods search_methods(const Target& target, const Problem& problem, const Factors& p, Reuse reuse) {
  Methods methods = matmul_methods(target, problem, p, std::min(reuse, Reuse::kReused));
  // A filter reads single rows of the table, which its panels do not offer.
  const bool reads_rows = has_filter(problem, p);
  std::erase_if(methods, [&](const Variant& variant) { return variant.transposed || (reads_rows && variant.packs()); });
  if (reuse != Reuse::kFresh && screening_obstacle(problem).empty()) methods.push_back({Method::kScreened});
  return methods;
}

Work screened_work(const Target& target, const Problem& problem, const Factors& p) {
  const Index lanes = target.lanes(kFloat32);
  const double first_pass =
      ((p.m() + 0.5) * p.k() * byte_tile_cost(target, kSketched) + 3.0 * p.m()) * divide_up(p.n(), lanes);
  const double bounding = 2.0 * p.m() * std::ssize(problem.program) * divide_up(p.n(), lanes);
  const double passing = p.m() * kPassingForEachKept * problem.k * division(target.threads, p, problem.k).second;
  return {first_pass + bounding + passing * (kOpsForOneThatPasses + 2.0 * p.k() / lanes),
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
  const Fields multiplier = multiplier_fields(plan, problem, variant, p, blocks, extras_of(problem));
  std::optional<Fields> screen, filter;
  if (is_screened) {  // The sketch is one more input.
    const Strided sketch{values.slot++, 0, kInt8, {1}, {1}};
    ++indices.slot;
    screen = Fields().add(p.a, p.b, sketch, sketch_form(target, p).room,
                          epilogue_fields(plan, problem, p.c, extras_of(problem), blocks));
  }
  if (has_filter(problem, p)) filter = filter_fields(plan, problem, chosen, blocks);

  const Sizes shape = p.c.shape.without_last(1) + Sizes{problem.k};
  for (Strided* x : {&values, &indices}) {
    *x = problem.swaps_results ? x->densely(last_two_swapped(shape)).transposed() : x->densely(shape);
  }
  plan.add(StepKind::kSearch, plan.threads, multiplier, ranking_fields(problem, p.n()), part_columns, indices, values,
           mask, screen, filter);
}

}  // namespace shunter
