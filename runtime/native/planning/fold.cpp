// Plans for reductions, also of values that a program computes on the way.
#include <cmath>
#include <tuple>

#include "planning/kinds.h"

namespace shunter {
namespace {

// No running sum has more terms than this, at any level of a reduction's tree.
constexpr Index kLongestChain = 64, kChainsInARow = 4;
constexpr Index kFoldedAtOnce = 4096, kFewChannels = 4;
static_assert(kFoldedAtOnce / 4 <= kMostProducts);

// With a source, the first of `xs` only gives an order to its values, and the others are its buffers.
struct Folded {
  Operands xs;
  Expression* source;

  std::optional<Fields> program(const Operands& seen, DType dtype, Index dense_columns) const {
    if (!source) return std::nullopt;
    return source->within_step(std::span(seen).subspan(1), seen[0].shape, dtype, dense_columns);
  }
};

// The fewest axes, at least one kept and one folded, and the folded ones in the order of the first operand's memory.
// Gives how many are kept.
Index put_kept_axes_first(Operands& xs, const Sizes& axes) {
  const Index rank = xs[0].rank();
  const Sizes order = Sizes::counting(rank).sorted_by([&](Index axis) {
    return axes.contains(axis) ? std::pair(1, -std::abs(xs[0].strides[axis])) : std::pair(0, axis);
  });
  for (Strided& x : xs) x = x.permuted(order);
  if (!merge_axes(xs, rank - axes.size(), rank)) insert_axis(xs, xs[0].rank(), true);
  const Index kept = merge_axes(xs, 0, rank - axes.size());
  if (!kept) insert_axis(xs, 0, true);
  return std::max<Index>(1, kept);
}

// Shortens one folded axis. The result is `out` if that is given and nothing is left to fold.
// A product of floats gives mantissas, and adds their exponents to the list.
Strided fold_once(PlanWriter& plan, Fold fold, const Folded& values, Index kept, DType dtype, const Strided* out,
                  Operands* exponents = nullptr) {
  const Strided& x = values.xs[0];
  const Index lanes = plan.target.lanes(dtype);
  const Sizes nearest_first = Sizes::counting(x.rank()).sorted_by(
      [&](Index axis) { return std::tuple(x.shape[axis] == 1, std::abs(x.strides[axis]), -axis); });
  const Index axis = *std::ranges::find_if(nearest_first, [&](Index each) { return each >= kept; });
  const Index other = nearest_first[nearest_first[0] == axis];
  // Many rows of a few values, as points are, are turned on the way, so that each lane holds one.
  const bool has_short_rows = !values.source && x.shape[axis] <= kFewChannels && other < kept && x.shape[other] >= 64;
  const bool down = (nearest_first[0] < kept && x.shape[other] >= std::max<Index>(4, lanes)) || has_short_rows;
  Sizes order;
  for (Index position = x.rank(); position-- > 0;) {
    if (nearest_first[position] != axis && nearest_first[position] != other) order.push_back(nearest_first[position]);
  }
  order.append(down ? Sizes{axis, other} : Sizes{other, axis});

  Operands seen = values.xs;
  for (Strided& operand : seen) operand = operand.permuted(order);
  const Index rows = seen[0].shape[-2], columns = seen[0].shape[-1];
  Index block_rows, block_columns;
  if (down) {
    const bool in_place = !values.source && x.dtype == dtype && x.strides[other] == x.item();
    block_rows = std::min(rows, kLongestChain);
    block_columns = std::min(columns, kFoldedAtOnce / (in_place || has_short_rows ? 4 : 16));
  } else {
    // What is not staged need not fit L1, and only sums and products of floats need short chains.
    const bool has_kernel = x.dtype == dtype || kKernelTables[0]->numeric[dtype].fold_rows_of[x.dtype][fold];
    const bool in_place = !values.source && has_kernel && x.strides[axis] == x.item();
    const bool rounds = (dtype == kFloat32 || dtype == kFloat64) && fold != kMax && fold != kMin;
    const Index at_once = in_place ? std::clamp(x.size() / 32, kFoldedAtOnce, 8 * kFoldedAtOnce) : kFoldedAtOnce;
    const Index together = x.strides[axis] != x.item() && rows <= kFewChannels ? rows : 1;  // so as to be read once
    block_columns = std::min({columns, at_once / together, rounds ? kLongestChain * kChainsInARow * lanes : columns});
    block_rows = std::min({rows, at_once / block_columns, Index{256}});
  }

  Strided shorter = x;
  shorter.shape[axis] = divide_up(x.shape[axis], down ? block_rows : block_columns);
  // A temporary is laid out as x is, so that the next level also reads along memory.
  const auto temporary = [&](DType of) { return plan.temporary(of, shorter.permuted(order).shape); };
  const Strided result = out && shorter.shape == out->shape ? *out : temporary(dtype).permuted(inverse(order));
  std::optional<Strided> powers;
  if (exponents) {
    powers = temporary(dtype == kFloat32 ? kInt32 : kInt64);
    exponents->push_back(powers->permuted(inverse(order)));
  }
  plan.add(StepKind::kFold, plan.threads_for(x.size()), fold, down, seen[0].shape.without_last(2), rows, columns,
           block_rows, block_columns, seen[0], result.permuted(order), powers,
           values.program(seen, dtype, block_columns));
  return result;
}

// Turns the totals in `out` into means or norms, and reads a line again if its total has left the range.
void finish(PlanWriter& plan, bool is_norm, const Folded& values, Index kept, const Strided& out) {
  const Strided& x = values.xs[0];
  const Index piece = std::min(x.shape[-1], kFoldedAtOnce), segments = x.shape.part(kept, x.rank() - 1).product();
  plan.add(StepKind::kFinish, plan.threads_for(out.size()), is_norm, opcode_of(is_norm ? "sqrt" : "divide"),
           x.shape.without_last(2), x.shape[-2], x.shape[-1], segments, piece, x, out,
           values.program(values.xs, out.dtype, piece));
}

// Each level of the tree sets exponents aside. Their sum scales the last level's mantissas.
void multiply_floats(PlanWriter& plan, const Folded& values, Index kept, DType dtype, const Strided& out) {
  Operands parts;
  Strided mantissas = fold_once(plan, kProduct, values, kept, dtype, nullptr, &parts);
  while (mantissas.shape != out.shape) {
    mantissas = fold_once(plan, kProduct, {{mantissas}, nullptr}, kept, dtype, nullptr, &parts);
  }
  for (Strided& exponents : parts) {
    while (exponents.shape != out.shape)
      exponents = fold_once(plan, kSum, {{exponents}, nullptr}, kept, kInt64, nullptr);
  }
  const Index levels = std::ssize(parts);
  parts.push_back(mantissas);
  Expression expression(plan, parts);
  Index total = expression.apply(kInt64, {0}, kInt64);
  for (Index level = 1; level < levels; ++level) {
    total = expression.apply(opcode_of("add"), {total, expression.apply(kInt64, {level}, kInt64)}, kInt64);
  }
  expression.apply(opcode_of("ldexp"), {levels, expression.apply(dtype, {total}, dtype)}, dtype);
  expression.store(out);
}

void reduce(PlanWriter& plan, const Problem& problem, Folded values, DType value_dtype) {
  const DType dtype = problem.dtype;
  const Fold fold = static_cast<Fold>(problem.fold);
  const bool is_norm = fold == kSumOfSquares, needs_finishing = is_norm || problem.averages;
  if (!values.xs[0].size()) {
    return copy(plan, constant(problem.result().dtype, problem.averages ? NAN : fold == kProduct), problem.result());
  }
  const Index kept = put_kept_axes_first(values.xs, problem.axes);
  const Sizes& shape = values.xs[0].shape;
  const Strided out = problem.result().densely(shape.part(0, kept) + Sizes::filled(shape.size() - kept, 1));
  if (fold == kProduct && dtype != kInt64) return multiply_floats(plan, values, kept, dtype, out);

  // A total in the values' own dtype can overflow or underflow, although the mean or norm that it gives would not.
  const bool may_leave_range = needs_finishing && value_dtype == dtype;
  const bool writes_out = may_leave_range || (dtype == out.dtype && !needs_finishing);
  const Strided* target = writes_out ? &out : nullptr;
  Strided totals = fold_once(plan, fold, values, kept, dtype, target);
  while (totals.shape != out.shape) {
    totals = fold_once(plan, is_norm ? kSum : fold, {{totals}, nullptr}, kept, dtype, target);
  }
  if (may_leave_range) return finish(plan, is_norm, values, kept, out);
  if (writes_out) return;
  const Strided count = constant(dtype, static_cast<double>(shape.last(shape.size() - kept).product()));
  Expression expression(plan, problem.averages ? Operands{totals, count} : Operands{totals});
  if (problem.averages) expression.apply(opcode_of("divide"), {0, 1}, dtype);
  if (is_norm) expression.apply(opcode_of("sqrt"), {0}, dtype);
  expression.store(out);
}

}  // namespace

void plan_fold(PlanWriter& plan, const Problem& problem) {
  if (problem.program.empty()) return reduce(plan, problem, {problem.inputs, nullptr}, problem.inputs[0].dtype);
  // The values are computed in the order of the largest operand's memory.
  const Sizes& shape = problem.shape;
  const Strided* largest = nullptr;
  for (const Strided& x : problem.inputs) {
    if (x.size() == shape.product() && (!largest || x.item() > largest->item())) largest = &x;
  }
  const Sizes strides = largest ? largest->broadcast_to(shape).strides : Sizes::filled(shape.size(), 0);
  const Sizes order = Sizes::counting(shape.size()).sorted_by([&](Index axis) { return -std::abs(strides[axis]); });
  const Strided in_order = Strided{0, 0, problem.dtype, shape, strides}.permuted(order);

  Expression source(plan, problem, problem.inputs);
  source.take_shortcuts();
  Operands xs{in_order.densely(in_order.shape).permuted(inverse(order))};
  for (const Strided& x : source.buffers()) xs.push_back(x.broadcast_to(shape));
  reduce(plan, problem, {std::move(xs), &source}, problem.program.back().dtype);
}

}  // namespace shunter
