#include "steps/bounds.h"

#include <string_view>
#include <utility>

namespace shunter {

IntervalRule interval_rule(Index opcode, DType dtype, const Sizes& inputs, const Sizes& bounded) {
  using enum IntervalRule::Ends;
  using Kernels = IntervalKernels;
  const auto is = [name = std::string_view(kKernelTables[0]->elementwise[opcode].name)](auto... names) {
    return ((name == names) || ...);
  };
  const bool first = bounded[inputs[0]], last = bounded[inputs[-1]], both = first && last;
  if (dtype == kBool) {
    if (is("bitwise_and", "bitwise_or")) return {kSame};
    return {};
  }
  if (dtype != kFloat32) return {};
  if (is("maximum", "minimum", "relu", "sqrt", "floor", "round")) return {kSame};
  if (is("negative")) return {kOpposite};
  if (is("add")) return both ? IntervalRule{kNone, &Kernels::add} : IntervalRule{kSame};
  if (is("subtract")) return both ? IntervalRule{kNone, &Kernels::subtract} : IntervalRule{first ? kSame : kOpposite};
  if (is("multiply")) return {kNone, both ? &Kernels::multiply : &Kernels::times_number, last};
  if (is("divide")) return {kNone, last ? &Kernels::divide : &Kernels::over_number};
  if (is("abs")) return {kNone, &Kernels::abs};
  if (is("exp", "expm1", "log", "log2", "log1p", "tanh", "erf", "sigmoid")) return {kSame, &Kernels::widen};
  if (is("pow") && !last) return {kSame, &Kernels::widen_power};
  if (is("greater", "less")) return {kNone, &Kernels::greater, is("less")};
  if (is("greater_equal", "less_equal")) return {kNone, &Kernels::greater_equal, is("less_equal")};
  if (is("equal", "not_equal") && inputs[0] == inputs[1]) {
    return {kNone, is("equal") ? &Kernels::is_number : &Kernels::is_nan};
  }
  if (is("where")) return first ? IntervalRule{kNone, &Kernels::where} : IntervalRule{kSame};
  return {};
}

Bounds::Bounds(const KernelTable& kernels, std::unique_ptr<BlockProgram> program)
    : kernels_(kernels), program_(std::move(program)) {
  if (!program_) return;
  const Index loads = std::ssize(program_->loads_);
  Sizes bounded = Sizes::filled(loads, false), differs;  // from one column to the next
  bounded[0] = true;
  for (const BlockProgram::Load& load : program_->loads_) {
    differs.push_back(!differs.empty() && load.source != Source::kConstant && load.operand.strides[-1] != 0);
  }
  for (const BlockProgram::Instruction& each : program_->instructions_) {
    const auto any_input = [&](const Sizes& flags) {
      return std::ranges::any_of(each.inputs, [&](Index input) { return flags[input]; });
    };
    Operation& operation = operations_.emplace_back(Operation{bounded.size(), each.inputs, each.function, {}});
    const bool is_bounded = any_input(bounded);
    if (is_bounded) operation.rule = interval_rule(each.opcode, static_cast<DType>(each.dtype), each.inputs, bounded);
    if (is_bounded && !operation.rule) throw std::invalid_argument("the plan bounds an op that has no bounds");
    bounded.push_back(is_bounded);
    differs.push_back(!is_bounded && any_input(differs));
  }

  // The tail starts from the earliest float after which no other bounded register, and nothing that differs, is read.
  const auto starts_a_tail = [&](Index start) {
    const auto is_outside = [&](Index input) { return differs[input] || (bounded[input] && input < start); };
    const auto reads_outside = [&](const Operation& each) {
      return each.rule && each.result > start && std::ranges::any_of(each.inputs, is_outside);
    };
    return bounded[start] && std::ranges::none_of(operations_, reads_outside);
  };
  const auto is_a_condition = [&](Index start) {
    const auto reads_it_so = [&](Index at) {
      const BlockProgram::Instruction& each = program_->instructions_[at];
      return each.inputs.contains(start) &&
             (each.dtype == kBool || (each.inputs.size() == 3 && each.inputs[0] == start));
    };
    return std::ranges::any_of(Sizes::counting(std::ssize(operations_)), reads_it_so);
  };
  while (!starts_a_tail(head_result_) || is_a_condition(head_result_)) ++head_result_;

  piece_columns_ = std::min(kLongestPiece, program_->block_columns);
  program_bytes_ = round_up(program_->scratch_bytes(), kScratchAlignment);
  registers_bytes_ = round_up(bounded.size() * sizeof(Intervals), kScratchAlignment);
}

// First the products' and the runs', and then each operation's.
Intervals Bounds::buffers(Index number, char* scratch) const {
  char* low = scratch + program_bytes_ + registers_bytes_ + number * 2 * kEndBytes;
  return {low, low + kEndBytes};
}

Intervals Bounds::begin(char* scratch) const {
  if (program_) program_->begin(scratch);
  Intervals* registers = registers_in(scratch);
  for (Index at = 0; at < std::ssize(operations_); ++at) {
    const Intervals own = buffers(2 + at, scratch);
    registers[operations_[at].result] = {own.low, operations_[at].rule ? own.high : own.low};
  }
  return registers[0] = buffers(0, scratch);
}

void Bounds::apply(const Operation& operation, const Intervals* registers, Index count) const {
  const auto& [result, numbers, function, rule] = operation;
  const Intervals out = registers[result];
  Intervals inputs[3]{registers[numbers[0]], registers[numbers[numbers.size() > 1]], registers[numbers[-1]]};
  if (rule.ends != IntervalRule::Ends::kNone) {
    const void* lows[]{inputs[0].low, inputs[1].low, inputs[2].low};
    const void* highs[]{inputs[0].high, inputs[1].high, inputs[2].high};
    const bool same = rule.ends == IntervalRule::Ends::kSame;
    function(out.low, same ? lows : highs, count);
    function(out.high, same ? highs : lows, count);
    inputs[1] = std::exchange(inputs[0], out);
  }
  if (rule.swaps_inputs) std::swap(inputs[0], inputs[1]);
  if (rule.then) (kernels_.intervals.*rule.then)(out, inputs, count);
}

Intervals Bounds::through_tail(Intervals start, Index count, char* scratch) const {
  if (operations_.empty() || operations_.back().result == head_result_) return start;
  Intervals* registers = registers_in(scratch);
  const Intervals whole = std::exchange(registers[head_result_], start);
  for (const Operation& operation : operations_) {
    if (operation.rule && operation.result > head_result_) apply(operation, registers, count);
  }
  registers[head_result_] = whole;
  return registers[operations_.back().result];
}

Intervals Bounds::of_runs(Run& run, const Block& piece, char* scratch) const {
  Intervals* registers = registers_in(scratch);
  for (Index at = 1; program_ && at < std::ssize(program_->loads_); ++at) {
    char* values = program_->load(run, at, piece, scratch);
    registers[at] = {values, values};
  }
  for (const Operation& operation : operations_) {
    if (!operation.rule) {
      const void* inputs[3];
      std::ranges::transform(operation.inputs, inputs, [&](Index input) { return registers[input].low; });
      if (!operation.function(registers[operation.result].low, inputs, piece.columns)) run.fault = kOutsideDomain;
    } else if (operation.result <= head_result_) {
      apply(operation, registers, piece.columns);
    }
  }

  const Intervals head = registers[head_result_], runs = buffers(1, scratch);
  const Index whole_runs = piece.columns / Ranking::kRun, rest = piece.columns % Ranking::kRun;
  const auto fold = [&](Fold which, char* out, const char* ends) {
    const FoldKernel kernel = kernels_.numeric[kFloat32].fold_rows[which];
    kernel(out, ends, whole_runs, Ranking::kRun, Ranking::kRun);
    if (rest) kernel(out + whole_runs * sizeof(float), ends + (piece.columns - rest) * sizeof(float), 1, 0, rest);
  };
  fold(kMin, runs.low, head.low);
  fold(kMax, runs.high, head.high);
  return through_tail(runs, whole_runs + (rest > 0), scratch);
}

Intervals Bounds::of_columns(Index start, Index length, char* scratch) const {
  const Intervals head = registers_in(scratch)[head_result_];
  return through_tail({head.low + start * sizeof(float), head.high + start * sizeof(float)}, length, scratch);
}

}  // namespace shunter
