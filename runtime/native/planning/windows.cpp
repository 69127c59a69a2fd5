// Plans for convolution and pooling. The images are [count, places..., channels], and a convolution's weights are
// [taps..., channels of a group, filters].
#include "steps/windows.h"
#include "planning/matmul.h"

namespace shunter {
namespace {

constexpr Index kShortPlaceBytes = 64;

struct Images {
  Strided x;
  Index channels;
  std::array<WindowAxis, 3> axes = {};

  Images(PlanWriter& plan, const Problem& problem, DType dtype, bool for_patches)
      : x(problem.inputs[0]), channels(x.shape[-1] / (for_patches ? problem.groups : 1)) {
    const Index rank = x.rank() - 2;
    for (Index axis = 0; axis < rank; ++axis) {
      const auto setting = [&](Index which) { return problem.widths[which * rank + axis]; };
      axes[3 - rank + axis] = {x.shape[1 + axis], problem.shape[1 + axis], setting(0), setting(1), setting(2),
                               setting(3)};
    }
    WindowAxis& columns = axes[2];
    const bool is_short = channels * kItemSize[dtype] < kShortPlaceBytes && columns.taps > 1;
    const bool joins_taps = for_patches && is_short && problem.groups == 1 && columns.dilation == 1;
    if (joins_taps) {
      pad_columns(plan, dtype);
    } else if (x.dtype != dtype || (x.strides[-1] != x.item() && x.shape[-1] > 1)) {
      x = dense_copy(plan, x, dtype);
    }
    for (Index axis = 0; axis < rank; ++axis) axes[3 - rank + axis].step = x.strides[1 + axis];
    if (joins_taps) channels *= std::exchange(columns.taps, 1);
  }

  // With its padding written out, a row of taps is contiguous, and is copied as if it were one tap.
  void pad_columns(PlanWriter& plan, DType dtype) {
    WindowAxis& columns = axes[2];
    Sizes shape = x.shape;
    shape[-2] = std::max(columns.padding + columns.length, (columns.count - 1) * columns.stride + columns.taps);
    const Strided padded = plan.temporary(dtype, shape);
    const auto part = [&](Index start, Index end) {
      Strided slab = padded;
      slab.offset += start * slab.strides[-2];
      slab.shape[-2] = end - start;
      return slab;
    };
    copy(plan, constant(dtype, 0), part(0, columns.padding));
    copy(plan, x, part(columns.padding, columns.padding + columns.length));
    copy(plan, constant(dtype, 0), part(columns.padding + columns.length, shape[-2]));
    x = padded;
    columns.length = shape[-2];
    columns.padding = 0;
  }

  Fields fields() const {
    Fields written;
    written.add(channels, x.strides[0]);
    for (const WindowAxis& a : axes) written.add(a.length, a.count, a.taps, a.stride, a.dilation, a.padding, a.step);
    return written;
  }
};

// The weights as one matrix, with a row for each tap and channel. Where that takes a copy, it reads them in order.
Strided weight_matrix(PlanWriter& plan, const Strided& weights) {
  const Index filters = weights.shape[-1], depth = weights.size() / filters;
  if (const std::optional<Strided> view = weights.reshaped({depth, filters})) return *view;
  const Sizes filters_first = Sizes{weights.rank() - 1} + Sizes::counting(weights.rank() - 1);
  return reshape_or_copy(plan, weights.permuted(filters_first), {filters, depth}).transposed();
}

void multiply_patches(PlanWriter& plan, const Problem& problem, const Variant& variant, const Strided& out) {
  Factors p = *problem.factors;
  const Images images(plan, problem, p.a.dtype, true);
  p.a.slot = images.x.slot;
  p.a.offset = images.x.offset;
  p.c.slot = out.slot;
  p.c.offset = out.offset;
  if (!variant.packs()) {
    const Strided b = weight_matrix(plan, problem.inputs[1]);
    p.b = b.seen_as(p.b.shape, (Sizes{p.n() * b.strides[1]} + b.strides).last(p.b.rank()));
  }
  const Blocks blocks = task_blocks(plan.target, plan.threads, problem, p, variant);
  const Fields fields =
      multiplier_fields(plan, problem, variant, p, blocks, std::span(problem.inputs).subspan(2), images.fields());
  plan.add(StepKind::kMatmul, plan.threads, fields, p.c);
}

void fold_windows(PlanWriter& plan, const Problem& problem, const Strided& result) {
  const Images images(plan, problem, problem.dtype, false);
  const Strided out = result.densely({result.size() / images.channels, images.channels});
  const bool is_weighted = problem.kind == Problem::Kind::kConvolve;
  const Strided weights = is_weighted ? dense_copy(plan, problem.inputs[1], problem.dtype) : images.x;
  std::optional<Fields> epilogue;
  if (!problem.program.empty()) {
    Operands operands{stored_value(out.dtype)};
    operands.insert(operands.end(), problem.inputs.begin() + 2, problem.inputs.end());
    Expression expression(plan, problem, std::move(operands));
    Operands buffers = expression.buffers();
    for (Strided& x : buffers) x = reshape_or_copy(plan, x.broadcast_to(problem.shape), out.shape);
    epilogue = expression.within_step(buffers, out.shape, out.dtype, images.channels);
  }
  const WindowFold how = is_weighted ? kWeightedTaps : problem.fold == kMax ? kLargestTap : kSumOfTaps;
  plan.add(StepKind::kWindows, plan.threads, how, out.shape[0], images.fields(), images.x, weights, out, epilogue);
}

}  // namespace

std::optional<Factors> Factors::of_convolution(const Problem& problem) {
  const Strided &x = problem.inputs[0], &weights = problem.inputs[1];
  const Index groups = problem.groups, channels = weights.shape[-2], filters = weights.shape[-1];
  if (groups > 1 && channels == 1 && filters == groups) return std::nullopt;
  const Index taps = weights.shape.without_last(2).product(), m = problem.shape.without_last(1).product();
  const Index n = filters / groups, k = taps * channels, item = kItemSize[problem.dtype];
  const DType read = problem.dtype == kInt32 && x.dtype == kInt8 && weights.dtype == kInt8 ? kInt8 : problem.dtype;
  const Index rank = groups > 1 ? 3 : 2;
  const auto matrices = [&](const Strided& like, DType dtype, const Sizes& shape, const Sizes& strides) {
    return Strided{like.slot, like.offset, dtype, shape.last(rank), strides.last(rank)};
  };
  Factors p;
  p.a = matrices(x, read, {groups, m, k}, {channels * kItemSize[read], 0, kItemSize[read]});
  p.b = matrices(weights, weights.dtype, {groups, k, n}, Sizes{n * weights.strides[-1]} + weights.strides.last(2));
  p.c = matrices(problem.result(), problem.dtype, {groups, m, n}, {n * item, filters * item, item});
  const Strided one_filter = weights.seen_as(weights.shape.without_last(2), weights.strides.without_last(2));
  const std::optional<Strided> line_of_taps = one_filter.reshaped({taps});
  p.has_patches = true;
  p.taps = line_of_taps ? taps : 0;
  p.tap_stride = line_of_taps && taps > 1 ? line_of_taps->strides[0] : 0;
  return p;
}

void plan_windows(PlanWriter& plan, const Problem& problem, const Variant& variant) {
  const Strided& out = problem.result();
  if (!out.size() || (problem.factors && !problem.factors->k())) return copy(plan, constant(out.dtype, 0), out);
  const Strided computed = out.dtype == problem.dtype ? out : plan.temporary(problem.dtype, out.shape);
  if (problem.factors) {
    multiply_patches(plan, problem, variant, computed);
  } else {
    fold_windows(plan, problem, computed);
  }
  if (computed.dtype != out.dtype) copy(plan, computed, out);
}

}  // namespace shunter
