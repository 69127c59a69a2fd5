#include "planning/expression.h"

#include <cstdlib>

namespace shunter {
namespace {

constexpr Index kBlockElements = 2048, kFusedBlockBytes = 2048, kStreamedBlockBytes = 1024;
// Times the last cache. Long programs stream sooner, since only then do they fetch ahead.
constexpr double kMostlyCached = 1.25;
constexpr std::size_t kLongProgram = 4;
constexpr Index kLongRow = 128;  // from here on, reading each row in place beats gathering several
constexpr Index kTileRows = 32, kTileColumns = 64, kFewRows = 4;
// Slots that stand for no buffer. A counter generates its own offsets, and a constant's bits are its offset.
constexpr Index kCounterSlot = -1, kTargetSlot = -2, kConstantSlot = -3;

bool runs_across(const Strided& x) { return x.slot >= 0 && std::abs(x.strides[-1]) > x.item(); }

// The fewest axes, at least two, in the order of the last operand's memory.
void make_matrices(Operands& operands) {
  const auto permute = [&](const Sizes& order) {
    if (std::ranges::is_sorted(order)) return;
    for (Strided& x : operands) x = x.permuted(order);
  };
  const Strided& out = operands.back();
  permute(Sizes::counting(out.rank()).sorted_by([&](Index axis) { return -std::abs(out.strides[axis]); }));
  merge_axes(operands, 0, out.rank());
  while (out.rank() < 2) insert_axis(operands, 0, true);
  const auto take_as_rows = [&, columns = out.rank() - 1](Index rows) {
    permute(Sizes::counting(out.rank()).sorted_by([&](Index axis) { return (axis == rows) + 2 * (axis == columns); }));
  };
  for (const Strided& x : operands) {
    // An operand that runs across the columns gets its own contiguous axis as the rows.
    if (!runs_across(x) || !x.strides.contains(x.item())) continue;
    return take_as_rows(x.strides.position_of(x.item()));
  }
  // Tiny matrices would each be a block. The nearest axis that makes them large, or else the longest, becomes the rows.
  Index rows = out.rank() - 2;
  for (Index axis = rows - 1; axis >= 0 && out.shape[rows] * out.shape[-1] < kLongRow; --axis) {
    if (out.shape[axis] > 2 * out.shape[rows]) rows = axis;
  }
  if (rows != out.rank() - 2) take_as_rows(rows);
}

Operands with_generated(Operands operands, const Problem& problem) {
  for (const auto& [opcode, dtype, inputs, given] : problem.program) {
    if (opcode == Operation::kConstant) operands.push_back(constant_of_bits(dtype, given[0]));
    if (opcode == Operation::kCount) {
      operands.push_back({kCounterSlot, given[0], kInt64, problem.shape, given.last(given.size() - 1)});
    }
  }
  return operands;
}

}  // namespace

Index opcode_of(std::string_view kernel) {
  for (Index opcode = 0; opcode < kKernelTables[0]->elementwise_count; ++opcode) {
    if (kernel == kernel_of(opcode).name) return opcode;
  }
  throw std::invalid_argument("there is no elementwise kernel " + std::string(kernel));
}

Strided constant(DType dtype, double value) {
  Index bits = 0;
  const void* input = &value;
  kernel_of(dtype).by_dtype[kFloat64](&bits, &input, 1);
  return constant_of_bits(dtype, bits);
}

Strided constant_of_bits(DType dtype, Index bits) { return {kConstantSlot, bits, dtype}; }

Strided stored_value(DType dtype) { return {kTargetSlot, 0, dtype}; }

Expression::Expression(PlanWriter& plan, Operands inputs) : plan_(plan), inputs_(std::move(inputs)) {
  for (const Strided& x : inputs_) dtypes_.push_back(x.dtype);
}

Expression::Expression(PlanWriter& plan, const Problem& problem, Operands operands)
    : Expression(plan, with_generated(std::move(operands), problem)) {
  const auto generates = [](const Operation& operation) { return operation.opcode < 0; };
  Index generated = std::ssize(inputs_) - std::ranges::count_if(problem.program, generates);
  Sizes registers = Sizes::counting(generated);  // ours, by the program's numbers
  for (const Operation& operation : problem.program) {
    Sizes read;
    for (Index input : operation.inputs) read.push_back(registers[input]);
    registers.push_back(generates(operation) ? generated++ : apply(operation.opcode, read, operation.dtype));
  }
}

Operands Expression::buffers() const {
  Operands found;
  found.reserve(inputs_.size() + 1);
  for (const Strided& x : inputs_) {
    if (x.slot != kConstantSlot) found.push_back(x);
  }
  return found;
}

Index Expression::apply(Index opcode, const Sizes& registers, DType result) {
  instructions_.push_back({opcode, registers});
  dtypes_.push_back(result);
  return dtypes_.size() - 1;
}

void Expression::convert_result(DType dtype) {
  if (dtypes_[-1] != dtype) apply(dtype, {dtypes_.size() - 1}, dtype);
}

void Expression::store(const Strided& target) {
  if (!target.size()) return;
  convert_result(target.dtype);
  take_shortcuts();
  Operands operands = buffers();
  double moved_bytes = static_cast<double>(target.size()) * target.item();
  for (Strided& x : operands) {
    if (x.slot >= 0) moved_bytes += static_cast<double>(x.size()) * x.item();
    x = x.broadcast_to(target.shape);
  }
  operands.push_back(target);
  make_matrices(operands);
  const Strided& out = operands.back();
  BlockShape block = block_shape(operands);
  const bool in_place = is_contiguous(out, block), is_long = instructions_.size() >= kLongProgram;
  Sink sink = in_place && !instructions_.empty() ? Sink::kWritten : Sink::kScattered;
  if (in_place && block.rows == 1 && moved_bytes > plan_.target.last_cache_bytes * (is_long ? 1 : kMostlyCached)) {
    const bool skips_scratch = instructions_.size() == 1 && kernel_of(instructions_[0].opcode).streaming[out.dtype];
    if (!is_long && !skips_scratch) block.columns = std::min(out.shape[-1], kStreamedBlockBytes / out.item());
    sink = Sink::kStreamed;
  }
  plan_.add(StepKind::kElementwise, plan_.threads_for(out.size()), out.shape[-2], out.shape[-1],
            fields(out.shape.without_last(2), block, operands, true, sink), out);
}

Fields Expression::within_step(std::span<const Strided> buffers, const Sizes& shape, DType dtype, Index dense_columns,
                               bool contiguous_rows) {
  convert_result(dtype);
  const Index most = block_elements(), width = dense_columns ? dense_columns : shape[-1];
  const bool joins_rows = width < kLongRow / 4 || (dense_columns == shape[-1] && width <= kLongRow);
  const BlockShape block =
      joins_rows ? BlockShape{std::min(shape[-2], most / width), width} : BlockShape{1, std::min(width, most)};
  const bool whole = contiguous_rows && (block.rows == 1 || dense_columns == shape[-1]);
  const Sink sink = whole && !instructions_.empty() ? Sink::kWritten : Sink::kScattered;
  return fields(shape.without_last(2), block, buffers, whole, sink);
}

bool Expression::is_contiguous(const Strided& x, BlockShape block) {
  const bool whole_rows = block.columns == x.shape[-1] && x.strides[-2] == block.columns * x.item();
  return x.strides[-1] == x.item() && (block.rows == 1 || whole_rows);
}

Expression::BlockShape Expression::block_shape(const Operands& operands) const {
  const Index rows = operands.back().shape[-2], columns = operands.back().shape[-1];
  if (columns < kLongRow) return {std::min(rows, block_elements() / columns), columns};
  const auto is_transposed = [](const Strided& x) { return runs_across(x) && x.strides[-2] == x.item(); };
  if (rows > 1 && std::ranges::any_of(operands, is_transposed)) {
    if (rows > kFewRows) return {std::min(rows, kTileRows), kTileColumns};
    return {rows, std::min(columns, block_elements() / kFewRows)};
  }
  return {1, std::min(columns, block_elements())};
}

// A long program's registers have to share L1.
Index Expression::block_elements() const {
  if (instructions_.size() >= kLongProgram) return kFusedBlockBytes / widest_item();
  return kBlockElements * std::max<Index>(1, kItemSize[kFloat32] / widest_item());
}

Index Expression::widest_item() const {
  Index widest = 1;
  for (Index dtype : dtypes_) widest = std::max(widest, kItemSize[dtype]);
  return widest;
}

// A scratch slot for each instruction's result, which is used again after that result's last read.
Sizes Expression::scratch_places(Index first) const {
  const Index loads = std::ssize(inputs_), count = std::ssize(instructions_);
  Sizes last_read = Sizes::filled(dtypes_.size(), -1), places, free;
  for (Index at = 0; at < count; ++at) {
    for (Index input : instructions_[at].inputs) last_read[input] = at;
  }
  for (Index at = 0; at < count; ++at) {
    Sizes ending;
    for (Index input : instructions_[at].inputs) {
      if (input >= loads && last_read[input] == at && !ending.contains(input)) ending.push_back(input);
    }
    const auto free_inputs = [&](bool of_results_dtype) {
      for (Index input : ending) {
        if ((dtypes_[input] == dtypes_[loads + at]) == of_results_dtype) free.push_back(places[input - loads]);
      }
    };
    // A kernel may overwrite an input of its result's dtype, but a conversion would overtake its reads.
    free_inputs(true);
    places.push_back(free.empty() ? first++ : free.pop_back());
    free_inputs(false);
  }
  return places;
}

Fields Expression::fields(const Sizes& outer, BlockShape block, std::span<const Strided> buffers, bool may_be_in_place,
                          Sink sink) const {
  const auto source_of = [&](const Strided& x) {
    if (x.slot == kConstantSlot) return Source::kConstant;
    if (x.slot == kCounterSlot) return Source::kCounted;
    if (x.slot == kTargetSlot) return may_be_in_place ? Source::kTargetInPlace : Source::kTargetGathered;
    return may_be_in_place && is_contiguous(x, block) ? Source::kInPlace : Source::kGathered;
  };
  Fields written;
  written.add(outer, block.rows, block.columns);
  const Index slot_count_at = written.words().size();
  written.add(0, block.rows * block.columns * widest_item(), std::ssize(inputs_));
  Index slots = 0;
  auto buffer = buffers.begin();
  for (const Strided& given : inputs_) {
    const Strided& x = given.slot == kConstantSlot ? given : *buffer++;
    const Source source = source_of(x);
    written.add(static_cast<Index>(source), slots, std::max<Index>(0, x.slot), x.offset, x.dtype, x.strides);
    slots += source != Source::kInPlace && source != Source::kTargetInPlace;
  }
  const Sizes places = scratch_places(slots);
  written.add(places.size());
  for (Index at = 0; at < places.size(); ++at) {
    const auto& [opcode, inputs] = instructions_[at];
    written.add(opcode, dtypes_[inputs[-1]], places[at], sink == Sink::kStreamed && kernel_of(opcode).is_slow, inputs);
    slots = std::max(slots, places[at] + 1);
  }
  written.add(static_cast<Index>(sink), dtypes_[-1]).words()[slot_count_at] = slots;
  return written;
}

void copy(PlanWriter& plan, const Strided& source, const Strided& out) { Expression(plan, {source}).store(out); }

Strided dense_copy(PlanWriter& plan, const Strided& x, DType dtype) {
  const Strided temporary = plan.temporary(dtype, x.shape);
  copy(plan, x, temporary);
  return temporary;
}

Strided reshape_or_copy(PlanWriter& plan, const Strided& x, const Sizes& shape) {
  const std::optional<Strided> view = x.reshaped(shape);
  return view ? *view : dense_copy(plan, x, x.dtype).densely(shape);
}

}  // namespace shunter
