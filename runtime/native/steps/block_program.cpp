#include "steps/block_program.h"

namespace shunter {
namespace {

Matrix dense(const void* data, DType dtype, const Block& block) {
  return {static_cast<char*>(const_cast<void*>(data)), block.columns * kItemSize[dtype], kItemSize[dtype]};
}

void count(Index* values, const Operand& counter, const Sizes& outer, const Block& block) {
  const Index down = counter.strides[-2], across = counter.strides[-1];
  const Index first = counter.offset_at(outer, block.outer) + block.row * down + block.column * across;
  for (Index row = 0; row < block.rows; ++row) {
    for (Index column = 0; column < block.columns; ++column) *values++ = first + row * down + column * across;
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
    instruction.function = kernels.elementwise[instruction.opcode].by_dtype[instruction.dtype];
    if (!instruction.function) throw std::invalid_argument("the plan needs a kernel that does not exist");
  }
  if (sink_ != kStreamed || instructions_.empty()) return;
  Instruction& last = instructions_.back();
  if (const BlockKernel streaming = kernels.elementwise[last.opcode].streaming[last.dtype]) {
    last.function = streaming;
    sink_ = kStreamedByKernel;
  }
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
  if (load.source == kCounted) return count(reinterpret_cast<Index*>(scratch), operand, outer, block);
  if (load.source == kTargetGathered) last = {};  // it has been written since
  const Matrix from = load.source == kTargetGathered ? target
                      : load.source == kConstant
                          ? Matrix{reinterpret_cast<char*>(const_cast<Index*>(&operand.offset)), 0, 0}
                          : corner_of(operand.matrix(run, outer, block.outer), block.row, block.column);
  const bool covers = last.columns == block.columns || (block.rows == 1 && last.columns > block.columns);
  if (last.from != from.data || last.rows != block.rows || !covers) {
    kernels_.copy[operand.dtype](dense(scratch, operand.dtype, block), from, block.rows, block.columns);
    last = {from.data, block.rows, block.columns};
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
    if (instruction.is_slow) {
      apply_and_prefetch(instruction, result, registers, size);
    } else if (!instruction.function(result, inputs, size)) {
      run.fault = kOutsideDomain;
    }
    *next++ = result;
  }
  return next[-1];
}

void BlockProgram::compute(Run& run, const Block& part, const Matrix& target, char* scratch) const {
  auto* gathered = reinterpret_cast<Gathered*>(scratch + slot_count_ * slot_bytes_);
  const char* registers[kMostRegisters];
  Index steps[kMostRegisters];  // from one block to the one below it
  for (Index column = 0; column < part.columns; column += block_columns) {
    const Index columns = std::min(block_columns, part.columns - column);
    char* out = target.data + column * target.column_stride;
    bool gathers = false;
    for (std::size_t i = 0; i < loads_.size(); ++i) {
      const auto& [source, slot, operand] = loads_[i];
      if (source == kInPlace) {
        registers[i] = corner_of(operand.matrix(run, outer, part.outer), part.row, part.column + column).data;
        steps[i] = block_rows * operand.strides[-2];
      } else {
        registers[i] = source == kTargetInPlace ? out : scratch + slot * slot_bytes_;
        steps[i] = source == kTargetInPlace ? block_rows * target.row_stride : 0;
        gathers |= source != kTargetInPlace;
      }
    }
    for (Index row = 0; row < part.rows; row += block_rows, out += block_rows * target.row_stride) {
      const Block block{part.outer, part.row + row, part.column + column, std::min(block_rows, part.rows - row),
                        columns};
      const Matrix here{out, target.row_stride, target.column_stride};
      for (std::size_t i = 0; gathers && i < loads_.size(); ++i) {
        if (loads_[i].source == kInPlace || loads_[i].source == kTargetInPlace) continue;
        gather(run, loads_[i], block, here, gathered[i], scratch + loads_[i].slot * slot_bytes_);
      }
      const char* result = apply(run, registers, block.rows * columns, out, scratch);
      if (sink_ == kStreamed) {
        kernels_.stream(out, result, block.rows * columns * kItemSize[dtype_]);
      } else if (sink_ == kScattered) {
        kernels_.copy[dtype_](here, dense(result, dtype_, block), block.rows, columns);
      }
      for (std::size_t i = 0; i < loads_.size(); ++i) registers[i] += steps[i];
    }
  }
}

std::unique_ptr<BlockProgram> read_optional_program(const KernelTable& kernels, Words& words) {
  return words.next() ? std::make_unique<BlockProgram>(kernels, words) : nullptr;
}

}  // namespace shunter
