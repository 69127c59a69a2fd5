// Plans for the ops that read or write the places that indices name, and for finding such indices.
#include <cstdlib>

#include "planning/kinds.h"

namespace shunter {
namespace {

Strided in_64_bits(PlanWriter& plan, const Strided& indices) {
  return indices.dtype == kInt64 || indices.dtype == kUint64 ? indices : dense_copy(plan, indices, kInt64);
}

// The fields of steps/indexed.h.
Fields axis_fields(const Strided& x, Index axis, const Strided& indices) {
  return Fields().add(x.shape[axis], x.strides[axis], indices.dtype != kUint64);
}

// x over `shape`, staying at the start of `axis`.
Strided at_start(Strided x, Index axis, const Sizes& shape) {
  x.shape[axis] = 1;
  return x.broadcast_to(shape);
}

void check_indices(PlanWriter& plan, const Fields& axis, const Strided& indices, bool allows_no_index) {
  if (!indices.size()) return;
  const Strided vector = indices.is_dense() ? indices : dense_copy(plan, indices, indices.dtype);
  plan.add(StepKind::kCheck, plan.threads_for(indices.size()), axis, allows_no_index, indices.size(), vector);
}

std::optional<Index> fill_of(const Problem& problem) {
  return problem.has_number ? std::optional(problem.number_bits) : std::nullopt;
}

// The operands are x, the indices and the output, all of one shape.
void add_take(PlanWriter& plan, const Fields& axis, Operands operands, std::optional<Index> fill) {
  merge_axes(operands, 0, operands[0].rank());
  while (operands[0].rank() < 2) insert_axis(operands, 0, false);
  const Sizes& shape = operands[0].shape;
  plan.add(StepKind::kTake, plan.threads, axis, shape.without_last(2), shape[-2], shape[-1], operands[0], operands[1],
           operands[2], fill);
}

// Integers add up alike in any order. So where many go into a short vector, as in bincount, each thread counts its
// share into a row of its own.
bool is_a_histogram(const PlanWriter& plan, const Problem& problem) {
  constexpr Index kValuesForEachBin = 16, kFewestValues = 1 << 15;
  const Strided& out = problem.result();
  const bool adds_integers = problem.combines && problem.fold == kSum && (out.dtype == kInt32 || out.dtype == kInt64);
  if (!adds_integers || out.rank() != 1 || plan.threads == 1 || !out.size()) return false;
  return problem.shape[0] >= std::max(kFewestValues, kValuesForEachBin * plan.threads * out.size());
}

// Adds to the result, and gives how many of the values that has taken.
Index add_histograms(PlanWriter& plan, const Problem& problem, const Strided& indices, const Strided& values) {
  const Strided& out = problem.result();
  const Sizes shape{plan.threads, problem.shape[0] / plan.threads};
  const auto in_rows = [&](const Strided& x) {
    const Index stride = x.broadcast_to(problem.shape).strides[0];
    return x.seen_as(shape, {shape[1] * stride, stride});
  };
  const Strided rows = plan.temporary(out.dtype, {plan.threads, out.size()});
  Problem part = problem;
  part.shape = shape, part.axes = {1}, part.outputs = {rows};
  part.inputs = {constant(out.dtype, 0), in_rows(indices), in_rows(values)};
  plan_scatter(plan, part);
  for (Index row = 0; row < plan.threads; ++row) {
    Strided counts = rows.densely(out.shape);
    counts.offset += row * rows.strides[0];
    Expression sum(plan, {out, counts});
    sum.apply(opcode_of("add"), {0, 1}, out.dtype);
    sum.store(out);
  }
  return shape.product();
}

}  // namespace

void take_along_axis(PlanWriter& plan, const Strided& x, const Strided& given, Index axis, const Strided& out,
                     std::optional<Index> fill) {
  if (!out.size()) return;
  const Strided indices = in_64_bits(plan, given);
  add_take(plan, axis_fields(x, axis, indices), {at_start(x, axis, out.shape), indices.broadcast_to(out.shape), out},
           fill);
}

void plan_gather(PlanWriter& plan, const Problem& problem) {
  take_along_axis(plan, problem.inputs[0], problem.inputs[1], problem.axes[0], problem.result(), std::nullopt);
}

void plan_take(PlanWriter& plan, const Problem& problem) {
  const Index axis = problem.axes[0];
  const Strided &x = problem.inputs[0], &out = problem.result(), indices = in_64_bits(plan, problem.inputs[1]);
  const Fields along = axis_fields(x, axis, indices);
  if (!out.size()) return check_indices(plan, along, indices, problem.has_number);
  const auto still = [](Index axes) { return Sizes::filled(axes, 0); };
  const Index after = x.rank() - axis - 1;
  add_take(plan, along,
           {x.seen_as(out.shape, x.strides.part(0, axis) + still(indices.rank()) + x.strides.last(after)),
            indices.seen_as(out.shape, still(axis) + indices.strides + still(after)), out},
           fill_of(problem));
}

void plan_scatter(PlanWriter& plan, const Problem& problem) {
  constexpr Index kBlock = 1 << 16, kWidestStrip = 1 << 12, kNarrowestStripBytes = 256;
  Sizes shape = problem.shape;
  const Strided &out = problem.result(), &given = problem.inputs.back();
  const bool in_place = problem.inputs.size() == 2;
  if (!in_place) copy(plan, problem.inputs[0], out);
  if (!shape.product()) return;
  const Index axis = problem.axes[0];
  const Strided indices = in_64_bits(plan, problem.inputs[!in_place]);
  const Strided values = given.dtype == out.dtype ? given : dense_copy(plan, given, out.dtype);
  const Fields along = axis_fields(out, axis, indices);
  if (in_place) check_indices(plan, along, indices, false);

  Operands operands{at_start(out, axis, shape), indices.broadcast_to(shape), values.broadcast_to(shape)};
  if (is_a_histogram(plan, problem)) {
    const Index done = add_histograms(plan, problem, indices, values);
    if (!(shape[0] -= done)) return;
    for (Strided& x : operands) x.offset += done * x.strides[0], x.shape = shape;
  }
  // The other axes go in the order of the output's memory, and the indexed one is last or, for `down`, before that.
  const Sizes order = Sizes::counting(shape.size()).sorted_by([&](Index each) {
    return std::pair(each == axis, -std::abs(out.strides[each]));
  });
  for (Strided& x : operands) x = x.permuted(order);
  if (!merge_axes(operands, 0, shape.size() - 1)) insert_axis(operands, 0, false);
  const Index lines = operands[0].shape[-2], length = shape[axis];
  const bool down = lines > 1 && (length == 1 || std::abs(operands[0].strides[-2]) < std::abs(out.strides[axis]));
  Index block_rows, block_columns;
  if (down) {
    for (Strided& x : operands) x = x.transposed();
    const Index strips =
        std::max(divide_up(lines, kWidestStrip), divide_up(plan.threads, shape.product() / length / lines));
    block_columns = std::min(lines, round_up(divide_up(lines, strips), kNarrowestStripBytes / out.item()));
    block_rows = std::min(length, kBlock / block_columns);
  } else {
    block_columns = std::min(length, kBlock);
    block_rows = std::clamp<Index>(kBlock / 16 / block_columns, 1, lines);
  }
  const Sizes& seen = operands[0].shape;
  const Sizes fold = problem.combines ? Sizes{problem.fold} : Sizes{};
  const Sizes opcode = problem.combines ? Sizes{opcode_of(kFolds[problem.fold].combine)} : Sizes{};
  plan.add(StepKind::kScatter, plan.threads_for(shape.product()), along, fold, opcode, down, seen.without_last(2),
           seen[-2], seen[-1], block_rows, block_columns, operands[0], operands[1], operands[2]);
}

void plan_nonzero(PlanWriter& plan, const Problem& problem) {
  const Strided &x = problem.inputs[0], &out = problem.result();
  if (!out.size()) return;
  const std::optional<Strided> view = x.reshaped({x.size()});
  plan.add(StepKind::kNonzero, plan.threads, x.size(), out.size(),
           view ? *view : dense_copy(plan, x, kBool).densely({x.size()}), out);
}

}  // namespace shunter
