#include "planning/planner.h"

#include <bit>
#include <cstdlib>

#include "planning/matmul.h"

namespace shunter {
namespace {

using Kind = Problem::Kind;

Methods methods_of(const Target& target, const Problem& problem, Reuse reuse) {
  const std::optional<Factors>& factors = problem.factors;
  if (problem.kind == Kind::kSearch) return search_methods(target, problem, *factors, reuse);
  if (factors) return matmul_methods(target, problem, *factors, reuse);
  if (problem.kind == Kind::kQuantized) return quantized_methods(target, problem);
  return problem.kind == Kind::kAttention ? attention_methods(target, problem) : Methods{{Method::kBlocks}};
}

Work work_of(const Target& target, const Problem& problem, const Variant& variant) {
  const std::optional<Factors>& factors = problem.factors;
  if (variant.method == Method::kScreened) return screened_work(target, problem, *factors);
  if (factors) return matmul_work(target, problem, *factors, variant);
  if (problem.kind == Kind::kAttention) return attention_work(target, problem, variant);
  if (problem.kind == Kind::kQuantized) return quantized_work(target, problem, variant);
  const double passes = problem.kind == Kind::kSoftmax ? 4 : selects_by_sorting(problem) ? 50 : 1;
  const double loads_and_stores = problem.bytes / kItemSize[problem.dtype];
  return {(passes * problem.flops + loads_and_stores) / target.lanes(problem.dtype), problem.bytes};
}

// The sizes that a call's speed depends on.
Sizes extents_of(const Problem& problem) {
  if (const std::optional<Factors>& p = problem.factors) {
    return {p->count(), p->m(), p->n(), p->k(), p->a.strides[-1] == p->a.item(), p->b.strides[-1] == p->b.item()};
  }
  const Sizes& shape = problem.shape;
  if (problem.kind == Kind::kAttention) {
    const Sizes& keys = problem.inputs[1].shape;
    return {shape.without_last(2).product(), shape[-2], keys[-2], keys[-1], shape[-1]};
  }
  if (problem.kind == Kind::kQuantized)
    return {shape.without_last(1).product(), shape[-1], problem.inputs[0].shape[-1]};
  Index along = 1, across = 1;
  for (Index axis = 0; axis < shape.size(); ++axis) (problem.axes.contains(axis) ? along : across) *= shape[axis];
  return {along, across, problem.k};
}

// A model's weights come from memory, which threads read faster together. A trial would find them in the cache.
Index fewest_threads(const Problem& problem) {
  constexpr Index kBytesWorthAThread = 64 << 10;
  return problem.kind == Kind::kQuantized ? 4 * problem.inputs[1].size() / kBytesWorthAThread : 1;
}

}  // namespace

std::vector<Estimated> variants(const Target& target, const Problem& problem, Reuse reuse, double margin) {
  constexpr std::size_t kMostThreadCounts = 3;  // for one method
  std::vector<Estimated> found;
  found.reserve(problem.factors ? 16 : 4);
  for (Variant variant : methods_of(target, problem, reuse)) {
    const Work work = work_of(target, problem, variant);
    const std::size_t first = found.size();
    const Index fewest =
        std::clamp<Index>(fewest_threads(problem), 1, std::min(target.threads, kThreadsThatSaturateMemory));
    for (Index power = std::bit_floor<std::uint64_t>(fewest); variant.threads < target.threads; power *= 2) {
      variant.threads = std::min(power, target.threads);
      const Estimated next{variant, target.seconds(work.vector_ops, work.moved_bytes, variant.threads)};
      const auto is_slower = [&](const Estimated& other) { return other.seconds > next.seconds; };
      found.insert(std::find_if(found.begin() + first, found.end(), is_slower), next);
    }
    found.resize(std::min(found.size(), first + kMostThreadCounts));
  }
  const double best = std::ranges::min(found, {}, &Estimated::seconds).seconds;
  std::erase_if(found, [&](const Estimated& each) { return each.seconds > margin * best; });
  return found;
}

double estimate(const Target& target, const Problem& problem, const Variant& variant) {
  const Work work = work_of(target, problem, variant);
  return target.seconds(work.vector_ops, work.moved_bytes, variant.threads);
}

PlanWords plan(const Target& target, const Problem& problem, const Variant& variant) {
  const bool has_sketch = variant.method == Method::kScreened;
  PlanWriter writer(target, variant.threads, std::ssize(problem.inputs) + has_sketch + std::ssize(problem.outputs));
  // clang-format off
  switch (problem.kind) {
    case Kind::kMap: Expression(writer, problem, problem.inputs).store(problem.result()); break;
    case Kind::kFold: plan_fold(writer, problem); break;
    case Kind::kSelect: plan_select(writer, problem); break;
    case Kind::kSoftmax: plan_softmax(writer, problem); break;
    case Kind::kNorm: plan_norm(writer, problem); break;
    case Kind::kTake: plan_take(writer, problem); break;
    case Kind::kGather: plan_gather(writer, problem); break;
    case Kind::kScatter: plan_scatter(writer, problem); break;
    case Kind::kNonzero: plan_nonzero(writer, problem); break;
    case Kind::kScan: plan_scan(writer, problem); break;
    case Kind::kSort: plan_sort(writer, problem); break;
    case Kind::kBisect: plan_bisect(writer, problem); break;
    case Kind::kPad: plan_pad(writer, problem); break;
    case Kind::kConcat: plan_concat(writer, problem); break;
    case Kind::kMatmul: plan_matmul(writer, problem, variant); break;
    case Kind::kConvolve: case Kind::kPool: plan_windows(writer, problem, variant); break;
    case Kind::kSearch: plan_search(writer, problem, variant); break;
    case Kind::kQuantized: plan_quantized(writer, problem, variant); break;
    case Kind::kAttention: plan_attention(writer, problem, variant); break;
  }
  // clang-format on
  return writer.finish();
}

// A sketch ends in each column's unit.
Index PanelForm::bytes() const {
  return round_up(rows, terms) * room * kItemSize[held_dtype] + is_sketch * room * kItemSize[kFloat32];
}

PanelForm packed_form(const Target& target, const Problem& problem, const Variant& variant) {
  if (variant.method == Method::kScreened) return sketch_form(target, *problem.factors);
  return panel_form(target, problem, variant);
}

PlanWords plan_packing(const Target& target, const PanelForm& form) {
  const DType held = static_cast<DType>(form.held_dtype);
  const Strided source{0, 0, static_cast<DType>(form.source_dtype), {}, {form.row_stride, form.column_stride}};
  const Strided packed = Strided{1, 0, held}.densely({form.bytes() / kItemSize[held]});
  PlanWriter writer(target, target.threads, 2);
  const Index threads = writer.threads_for(packed.size() / 16);
  if (form.is_sketch) {
    writer.add(StepKind::kSketch, threads, form.columns, form.room, form.rows, source, packed);
  } else {
    writer.add(StepKind::kPack, threads, form.columns, form.room, form.rows, form.depth, held, form.terms, form.taps,
               form.tap_stride, source, packed);
  }
  return writer.finish();
}

std::uint64_t bucket_of(const Problem& problem) {
  std::uint64_t bucket = 0;
  for (Index extent : extents_of(problem)) {
    bucket = bucket << 8 | (extent ? 1 + std::bit_width(static_cast<std::uint64_t>(extent - 1)) : 0);
  }
  return bucket;
}

}  // namespace shunter
