#include "steps/block_program.h"

namespace shunter {
namespace {

Matrix dense(const void* data, DType dtype, const Block& block) {
  return {static_cast<char*>(const_cast<void*>(data)), block.columns * kItemSize[dtype], kItemSize[dtype]};
}

Index first_count(const Operand& counter, const Sizes& outer, const Block& block) {
  return counter.offset_at(outer, block.outer) + block.row * counter.strides[-2] + block.column * counter.strides[-1];
}

// The rows of `to` are contiguous.
void count(const KernelTable& kernels, const Matrix& to, const Operand& counter, Index first, Index rows,
           Index columns) {
  const Index down = counter.strides[-2], across = counter.strides[-1];
  for (Index row = 0; row < rows; ++row) {
    kernels.count(reinterpret_cast<Index*>(to.data + row * to.row_stride), first + row * down, across, columns);
  }
}

}  // namespace

BlockProgram::BlockProgram(const KernelTable& kernels, Words& words)
    : outer(words.sizes()),
      block_rows(words.next()),
      block_columns(words.next()),
      kernels_(kernels),
      slot_count_(words.next()),
      slot_bytes_(round_up(words.next(), kScratchAlignment)),
      loads_(words.list<Load>()),
      instructions_(words.list<Instruction>()),
      sink_(static_cast<Sink>(words.next())),
      dtype_(static_cast<DType>(words.next())) {
  if (loads_.size() + instructions_.size() > kMostRegisters) throw std::invalid_argument("the program is too long");
  for (Instruction& instruction : instructions_) {
    instruction.chosen = instruction.function = kernels.elementwise[instruction.opcode].by_dtype[instruction.dtype];
    if (!instruction.function) throw std::invalid_argument("the plan needs a kernel that does not exist");
  }
  if (instructions_.empty()) return;
  Instruction& last = instructions_.back();
  if (const BlockKernel streaming = kernels.elementwise[last.opcode].streaming[last.dtype];
      streaming && sink_ == kStreamed) {
    last.chosen = streaming;
    sink_ = kStreamedByKernel;
  }
  find_numbers();
}

// A register is a number if it is uniform over a block, and all that read it have a kernel that takes it so.
void BlockProgram::find_numbers() {
  std::bitset<kMostRegisters> is_uniform, is_read_whole;
  std::size_t next = 0;
  for (const auto& [source, slot, operand] : loads_) {
    const bool is_broadcast = (source == kGathered || source == kCounted) && operand.strides[-1] == 0;
    is_uniform[next++] = source == kConstant || (is_broadcast && (block_rows == 1 || operand.strides[-2] == 0));
  }
  if (is_uniform.none()) return;
  const auto are_uniform = [&](std::span<const Index> inputs) {
    return std::ranges::all_of(inputs, [&](Index input) { return is_uniform[input]; });
  };
  for (const Instruction& instruction : instructions_) is_uniform[next++] = are_uniform(instruction.inputs);
  is_read_whole[next - 1] = true;
  while (next-- > loads_.size()) {
    if (is_uniform[next] && !is_read_whole[next]) continue;
    Instruction& instruction = instructions_[next - loads_.size()];
    const ElementwiseKernel& kernel = kernels_.elementwise[instruction.opcode];
    const BlockKernel after = kernel.numbers_after[instruction.dtype], first = kernel.number_first[instruction.dtype];
    const bool streams = instruction.chosen != instruction.function;
    std::span<const Index> whole = instruction.inputs;
    if (after && !streams && are_uniform(whole.subspan(1))) {
      instruction.chosen = after;
      whole = whole.first(1);
    } else if (first && !streams && is_uniform[whole[0]]) {
      instruction.chosen = first;
      whole = whole.subspan(1);
    }
    for (Index input : whole) is_read_whole[input] = true;
  }
  is_number_ = is_uniform & ~is_read_whole;
}

void BlockProgram::begin(char* scratch) const {
  std::fill_n(reinterpret_cast<Gathered*>(scratch + slot_count_ * slot_bytes_), loads_.size(), Gathered{});
}

void BlockProgram::end() const {
  if (sink_ == kStreamed || sink_ == kStreamedByKernel) kernels_.stream_fence();
}

void BlockProgram::gather(const Run& run, const Load& load, const Block& block, const Matrix& target, Gathered& last,
                          char* scratch) const {
  const Operand& operand = load.operand;
  const bool counts = load.source == kCounted;
  if (load.source == kTargetGathered) last = {};  // it has been written since
  const Matrix from = counts || load.source == kTargetGathered ? target : source_at(run, load, block);
  const Index start = counts ? first_count(operand, outer, block) : reinterpret_cast<std::intptr_t>(from.data);
  const bool covers = last.columns == block.columns || (block.rows == 1 && last.columns > block.columns);
  if (last.start == start && last.rows == block.rows && covers) return;
  const Matrix to = dense(scratch, operand.dtype, block);
  if (counts) count(kernels_, to, operand, start, block.rows, block.columns);
  if (!counts) kernels_.copy[operand.dtype](to, from, block.rows, block.columns);
  last = {start, block.rows, block.columns};
}

Matrix BlockProgram::source_at(const Run& run, const Load& load, const Block& block) const {
  if (load.source == kConstant) return {reinterpret_cast<char*>(const_cast<Index*>(&load.operand.offset)), 0, 0};
  return corner_of(load.operand.matrix(run, outer, block.outer), block.row, block.column);
}

// A program without instructions needs no scratch on the way.
void BlockProgram::copy(Run& run, const Block& part, const Matrix& target) const {
  const Load& load = loads_.back();
  if (load.source == kCounted) {
    return count(kernels_, target, load.operand, first_count(load.operand, outer, part), part.rows, part.columns);
  }
  const Matrix from = source_at(run, load, part);
  const Index width = block_rows == 1 ? part.columns : block_columns;  // a transposition goes by tiles
  for (Index row = 0; row < part.rows; row += block_rows) {
    for (Index column = 0; column < part.columns; column += width) {
      kernels_.copy[dtype_](corner_of(target, row, column), corner_of(from, row, column),
                            std::min(block_rows, part.rows - row), std::min(width, part.columns - column));
    }
  }
}

char* BlockProgram::load(const Run& run, Index number, const Block& block, char* scratch) const {
  const auto& [source, slot, operand] = loads_[number];
  if (source == kInPlace) return corner_of(operand.matrix(run, outer, block.outer), block.row, block.column).data;
  auto* gathered = reinterpret_cast<Gathered*>(scratch + slot_count_ * slot_bytes_);
  gather(run, loads_[number], block, {}, gathered[number], scratch + slot * slot_bytes_);
  return scratch + slot * slot_bytes_;
}

// In pieces, because a processor has only a few lines on their way at once.
void BlockProgram::apply_and_prefetch(const Instruction& instruction, char* result, const char* const* registers,
                                      Index size) const {
  constexpr Index kPiece = 64;
  const Index item = kItemSize[instruction.dtype];
  for (Index done = 0; done < size; done += kPiece) {
    for (std::size_t i = 0; i < loads_.size(); ++i) {
      if (loads_[i].source != kInPlace) continue;
      const Index bytes = kItemSize[loads_[i].operand.dtype];
      for (Index at = 0; at < kPiece * bytes; at += 64) __builtin_prefetch(registers[i] + (size + done) * bytes + at);
    }
    const void* input = registers[instruction.inputs[0]] + done * item;
    instruction.function(result + done * item, &input, std::min(kPiece, size - done));
  }
}

inline const char* BlockProgram::apply(Run& run, const char** registers, Index size, char* target,
                                       char* scratch) const {
  const char** next = registers + loads_.size();
  for (const Instruction& instruction : instructions_) {
    const void* inputs[3];
    std::ranges::transform(instruction.inputs, inputs, [&](Index input) { return registers[input]; });
    const bool writes = (sink_ == kWritten || sink_ == kStreamedByKernel) && &instruction == &instructions_.back();
    char* result = writes ? target : scratch + instruction.slot * slot_bytes_;
    const bool is_number = is_number_[next - registers];
    if (instruction.is_slow && !is_number) {
      apply_and_prefetch(instruction, result, registers, size);
    } else if (!instruction.chosen(result, inputs, is_number ? 1 : size)) {
      run.fault = kOutsideDomain;
    }
    *next++ = result;
  }
  return next[-1];
}

void BlockProgram::compute(Run& run, const Block& part, const Matrix& target, char* scratch) const {
  if (instructions_.empty() && sink_ == kScattered) {
    const Source source = loads_.back().source;
    const bool counts_rows = source == kCounted && target.column_stride == sizeof(Index);
    if (counts_rows || source == kInPlace || source == kGathered || source == kConstant) return copy(run, part, target);
  }
  auto* gathered = reinterpret_cast<Gathered*>(scratch + slot_count_ * slot_bytes_);
  const auto is_read_in_place = [&](std::size_t i) {
    return loads_[i].source == kInPlace || (is_number_[i] && loads_[i].source != kCounted);
  };
  const char* registers[kMostRegisters];
  Index steps[kMostRegisters];  // from one block to the next
  // The blocks go down one strip after another; or if the part is only one block high, across all of it.
  const bool goes_across = part.rows <= block_rows;
  const Index down = goes_across ? 0 : block_rows, across = goes_across ? block_columns : 0;
  const auto step_in = [&](const Matrix& x) { return down * x.row_stride + across * x.column_stride; };
  for (Index strip = 0; strip < part.columns; strip += goes_across ? part.columns : block_columns) {
    Matrix here = corner_of(target, 0, strip);
    bool gathers = false;
    for (std::size_t i = 0; i < loads_.size(); ++i) {
      const auto& [source, slot, operand] = loads_[i];
      Matrix from = source == kTargetInPlace ? here : Matrix{scratch + slot * slot_bytes_, 0, 0};
      if (is_read_in_place(i)) from = corner_of(source_at(run, loads_[i], part), 0, strip);
      gathers |= !is_read_in_place(i) && source != kTargetInPlace;
      registers[i] = from.data;
      steps[i] = step_in(from);
    }
    for (Index row = 0, column = strip; row < part.rows && column < part.columns; row += down, column += across) {
      const Block block{part.outer, part.row + row, part.column + column, std::min(block_rows, part.rows - row),
                        std::min(block_columns, part.columns - column)};
      for (std::size_t i = 0; gathers && i < loads_.size(); ++i) {
        if (is_read_in_place(i) || loads_[i].source == kTargetInPlace) continue;
        const Block wanted = is_number_[i] ? Block{block.outer, block.row, block.column, 1, 1} : block;
        gather(run, loads_[i], wanted, here, gathered[i], scratch + loads_[i].slot * slot_bytes_);
      }
      const char* result = apply(run, registers, block.rows * block.columns, here.data, scratch);
      if (sink_ == kStreamed) {
        kernels_.stream(here.data, result, block.rows * block.columns * kItemSize[dtype_]);
      } else if (sink_ == kScattered) {
        kernels_.copy[dtype_](here, dense(result, dtype_, block), block.rows, block.columns);
      }
      for (std::size_t i = 0; i < loads_.size(); ++i) registers[i] += steps[i];
      here.data += step_in(target);
    }
  }
}

std::unique_ptr<BlockProgram> read_optional_program(const KernelTable& kernels, Words& words) {
  return words.next() ? std::make_unique<BlockProgram>(kernels, words) : nullptr;
}

}  // namespace shunter
