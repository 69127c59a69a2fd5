// Plans for a product with a quantized matrix.
#include <numeric>

#include "planning/matmul.h"

namespace shunter {
namespace {

constexpr Index kExpandedDepth = 256;  // as matmul's tiles take it
constexpr Index kMostExpandedRows = 384, kFewestColumns = 48;
constexpr Index kMostStreamedBytes = 2 << 20;  // in a task of a few rows, whose streams are faster the longer they are
constexpr double kExpandingCostInRows = 6;

Index rows_of(const Problem& problem) { return problem.shape.without_last(1).product(); }
Index padded_depth(const Problem& problem) { return problem.inputs[1].shape[1] * 32 / problem.bits; }

Blocks quantized_blocks(const Target& target, Index threads, Index m, Index n, Index k, Index bits, bool rounds) {
  const Index depth = even_step(k, kExpandedDepth, kQuantizedBlock);
  if (m <= kFewQuantizedRows) {
    const Index tasks = round_up(divide_up(n * (k * bits / 8), kMostStreamedBytes), threads);
    return {m, round_up(divide_up(n, tasks), kQuantizedPanel * (tasks > threads ? 4 : 1)), depth};
  }
  // Rounded rows stay in L2 while panels pass over them. Expanded panels stay there while the rows pass over those.
  const Index width = std::lcm(kQuantizedPanel, target.panel_width(kFloat32));
  const Index most_rows = rounds ? std::max<Index>(24, target.l2_bytes / 2 / (2 * k)) : kMostExpandedRows;
  const Index most_columns = columns_in_l2(target, 2 * depth * kItemSize[kFloat32], width);
  // Several tasks for each thread even out their speeds.
  const Index columns = std::min(most_columns, round_up(std::max(kFewestColumns, n / (8 * threads)), width));
  const Index across = std::min(divide_up(n, width), round_up(divide_up(n, columns), threads));
  const Index down = std::max(divide_up(m, most_rows), divide_up(threads, across));
  return {round_up(divide_up(m, down), rounds ? 8 : target.tile_rows), round_up(divide_up(n, across), width), depth};
}

}  // namespace

Methods quantized_methods(const Target& target, const Problem& problem) {
  const bool has_kernels = target.byte_terms == 4 || target.vector_bytes >= 32;
  const bool rounds =
      has_kernels && problem.rounds && !problem.has_zeros && problem.bits < 16 && problem.group % kQuantizedBlock == 0;
  return {{rounds ? Method::kRounded : Method::kExpanded}};
}

Work quantized_work(const Target& target, const Problem& problem, const Variant& variant) {
  const double m = rows_of(problem), lanes = target.lanes(kFloat32);
  const double vectors = problem.shape[-1] / lanes * padded_depth(problem);
  const double rows = variant.method == Method::kRounded ? (m + 1) * problem.bits / 12
                      : m <= kFewQuantizedRows           ? m + (problem.bits < 16 ? 2 : 0.5)
                                                         : m + kExpandingCostInRows;
  const double after_the_product = std::max(0.0, problem.flops - 2 * m * vectors * lanes);
  return {rows * vectors * (target.has_fused_multiply_add() ? 1 : 2) + after_the_product / lanes, problem.bytes};
}

void plan_quantized(PlanWriter& plan, const Problem& problem, const Variant& variant) {
  const Strided& out = problem.result();
  const Index m = rows_of(problem), n = problem.shape[-1], k = padded_depth(problem);
  if (!out.size() || !k) return copy(plan, constant(out.dtype, 0), out);
  const Index width = problem.inputs[0].shape[-1], factors = problem.bits < 16 ? 3 : 2;
  Strided x = reshape_or_copy(plan, problem.inputs[0], {m, width});
  if (x.dtype != kFloat32 || x.strides[1] != x.item() || width < k) {
    const Strided padded = plan.temporary(kFloat32, {m, k});
    if (width < k) copy(plan, constant(kFloat32, 0), padded);
    copy(plan, x, padded.seen_as(x.shape, padded.strides));
    x = padded;
  }
  const auto densely = [&](const Strided& given) {
    return given.is_dense() ? given.densely(given.shape) : dense_copy(plan, given, given.dtype);
  };
  const Strided values = densely(problem.inputs[1]), scales = factors == 3 ? densely(problem.inputs[2]) : values;
  const Strided c = out.densely({m, n});
  const bool rounds = variant.method == Method::kRounded;
  const Blocks blocks = quantized_blocks(plan.target, plan.threads, m, n, k, problem.bits, rounds);
  const auto epilogue = epilogue_fields(plan, problem, c, std::span(problem.inputs).subspan(factors), blocks);
  plan.add(StepKind::kQuantized, plan.threads, problem.bits, problem.has_zeros, rounds, plan.target.byte_terms == 4, m,
           n, k, problem.group, blocks.rows, blocks.columns, blocks.depth, x, values, scales, c, epilogue);
}

}  // namespace shunter
