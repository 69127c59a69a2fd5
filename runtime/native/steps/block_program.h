// The block interpreter: a straight-line program over L1-sized blocks of broadcast operands.
// It fills a target that its step chooses: an output, a piece of a product, or a block that is about to be folded.
#pragma once

#include <bitset>

#include "steps/step.h"

namespace shunter {

// A part of the matrix at one position of the outer axes.
struct Block {
  Index outer, row, column, rows, columns;
};

// A buffer is read in place where its blocks are contiguous, and else gathered into scratch. A counter gives the
// byte offsets of an operand of one-byte items; a constant's bits stand in the operand's offset.
enum class Source { kInPlace, kGathered, kCounted, kConstant, kTargetInPlace, kTargetGathered };
enum class Sink { kWritten, kScattered, kStreamed, kStreamedByKernel };

class BlockProgram {
 public:
  BlockProgram(const KernelTable& kernels, Words& words);

  Index scratch_bytes() const { return slot_count_ * slot_bytes_ + loads_.size() * sizeof(Gathered); }
  // Once for each stretch of work on one scratch, before `compute`; and once after it.
  void begin(char* scratch) const;
  void end() const;

  // `target` is at the corner of `part`, which is taken block_rows by block_columns at a time.
  void compute(Run& run, const Block& part, const Matrix& target, char* scratch) const;

  const Sizes outer;
  const Index block_rows, block_columns;

 private:
  friend class Bounds;  // which runs the instructions on intervals

  static constexpr std::size_t kMostRegisters = 256;

  using enum Source;
  using enum Sink;

  // Each load and then each instruction fills one register. `slot` is its place in scratch.
  struct Load {
    explicit Load(Words& words) : source(static_cast<Source>(words.next())), slot(words.next()), operand(words) {}

    Source source;
    Index slot;
    Operand operand;
  };
  struct Instruction {
    explicit Instruction(Words& words)
        : opcode(words.next()), dtype(words.next()), slot(words.next()), is_slow(words.next()), inputs(words.sizes()) {}

    Index opcode, dtype, slot;
    bool is_slow;  // a function of one input, which keeps its dtype, and beside which the next block is fetched
    Sizes inputs;
    BlockKernel function = nullptr;  // on whole blocks
    BlockKernel chosen = nullptr;    // the same, or one that takes numbers or streams
  };
  // A broadcast operand is gathered once and serves many blocks.
  struct Gathered {
    Index start, rows, columns;  // the start is an address, or a counter's first value
  };

  void find_numbers();
  void copy(Run& run, const Block& part, const Matrix& target) const;
  // A load's values at the corner of a block, unless they are counted or the target's.
  Matrix source_at(const Run& run, const Load& load, const Block& block) const;

  void gather(const Run& run, const Load& load, const Block& block, const Matrix& target, Gathered& last,
              char* scratch) const;
  // The values of a load other than the target, for a block of one row.
  char* load(const Run& run, Index number, const Block& block, char* scratch) const;
  // The instructions, on registers whose loads are done. Gives the last register.
  const char* apply(Run& run, const char** registers, Index size, char* target, char* scratch) const;
  void apply_and_prefetch(const Instruction& instruction, char* result, const char* const* registers, Index size) const;

  const KernelTable& kernels_;
  const Index slot_count_, slot_bytes_;
  const std::vector<Load> loads_;
  std::vector<Instruction> instructions_;
  // The registers that have one value for a whole block, and hold only that.
  std::bitset<kMostRegisters> is_number_;
  Sink sink_;
  const DType dtype_;
};

// For a step that may have a program. In the plan it is a list of none or one.
std::unique_ptr<BlockProgram> read_optional_program(const KernelTable& kernels, Words& words);

}  // namespace shunter
