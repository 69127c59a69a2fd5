// Takes bounds on products through the elementwise program that makes scores of them, by interval arithmetic.
// What does not depend on the product is computed as it always is. See kernels/intervals.h for the rest.
//
// The program's last ops often treat all columns alike, as a square root or a query's scale does. This tail is first
// applied to the widest bounds of each run of columns, which rules out most runs at little cost.
#pragma once

#include "steps/block_program.h"
#include "steps/shortlist.h"

namespace shunter {

// How the bounds of an op's result follow from its inputs'. Without `ends` or `then`, they do not.
struct IntervalRule {
  // Whether the op's own kernel is applied to the inputs' ends, and to which for the result's low end.
  enum class Ends { kNone, kSame, kOpposite } ends = Ends::kNone;
  IntervalKernel IntervalKernels::* then = nullptr;  // on those results, or else on the inputs
  bool swaps_inputs = false;

  explicit operator bool() const { return ends != Ends::kNone || then; }
};

// `dtype` is the last input's. `bounded` says of each register whether it depends on the product.
IntervalRule interval_rule(Index opcode, DType dtype, const Sizes& inputs, const Sizes& bounded);

class Bounds {
 public:
  static constexpr Index kLongestPiece = 8 * Ranking::kRun;

  // The program may be null. Its first register is the product.
  Bounds(const KernelTable& kernels, std::unique_ptr<BlockProgram> program);

  Index piece_columns() const { return piece_columns_; }
  Index scratch_bytes() const { return program_bytes_ + registers_bytes_ + (2 + operations_.size()) * 2 * kEndBytes; }

  // Once for each stretch of work on one scratch. Gives where each piece's bounds on its products are to be put.
  Intervals begin(char* scratch) const;
  // For a piece of one row. Gives bounds on all the scores of each run.
  Intervals of_runs(Run& run, const Block& piece, char* scratch) const;
  // After that, gives the bounds on the scores of the run that starts `start` columns into the piece.
  Intervals of_columns(Index start, Index length, char* scratch) const;

 private:
  static constexpr Index kEndBytes = kLongestPiece * sizeof(double) + kScratchAlignment;

  struct Operation {
    Index result;  // a register
    Sizes inputs;
    BlockKernel function;
    IntervalRule rule;  // none if the result does not depend on the product
  };

  Intervals* registers_in(char* scratch) const { return reinterpret_cast<Intervals*>(scratch + program_bytes_); }
  Intervals buffers(Index number, char* scratch) const;
  void apply(const Operation& operation, const Intervals* registers, Index count) const;
  Intervals through_tail(Intervals start, Index count, char* scratch) const;

  const KernelTable& kernels_;
  const std::unique_ptr<BlockProgram> program_;
  std::vector<Operation> operations_;
  Index head_result_ = 0;  // the register that the tail starts from
  Index piece_columns_ = kLongestPiece, program_bytes_ = 0, registers_bytes_ = kScratchAlignment;
};

}  // namespace shunter
