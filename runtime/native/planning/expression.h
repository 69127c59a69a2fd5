// Plans for the block interpreter: elementwise programs, and the copies and conversions that other plans need.
#pragma once

#include <string_view>

#include "planning/writer.h"
#include "steps/block_program.h"

namespace shunter {

// Every instruction set has the same opcodes.
inline const ElementwiseKernel& kernel_of(Index opcode) { return kKernelTables[0]->elementwise[opcode]; }
Index opcode_of(std::string_view kernel);

// Inputs that stand for no buffer: a number, and whatever the expression is stored to.
Strided constant(DType dtype, double value);
Strided constant_of_bits(DType dtype, Index bits);
Strided stored_value(DType dtype);

// A straight-line program. Its inputs are registers 0 and up; each instruction adds one.
class Expression {
 public:
  Expression(PlanWriter& plan, Operands inputs);
  // A problem's program, on these operands.
  Expression(PlanWriter& plan, const Problem& problem, Operands operands);

  // The inputs that have strides.
  Operands buffers() const;
  Index apply(Index opcode, const Sizes& registers, DType result);

  // Puts single kernels in the place of the runs of instructions that have one. `store` does so itself.
  void take_shortcuts();
  // Adds the step that writes the last register to `out`.
  void store(const Strided& out);
  // The fields of a program that another step runs on parts of `shape`, which `buffers` have been given.
  // With `dense_columns`, the target's rows are at most that long and have no gaps between them.
  Fields within_step(std::span<const Strided> buffers, const Sizes& shape, DType dtype, Index dense_columns,
                     bool contiguous_rows = true);

 private:
  struct Instruction {
    Index opcode;
    Sizes inputs;
  };
  struct BlockShape {
    Index rows, columns;
  };

  bool join_at(Index last);
  bool narrow_at(Index last);
  void drop_unread();
  static bool is_contiguous(const Strided& x, BlockShape block);
  BlockShape block_shape(const Operands& operands) const;
  void convert_result(DType dtype);
  Index block_elements() const;
  Index widest_item() const;
  Sizes scratch_places(Index first) const;
  Fields fields(const Sizes& outer, BlockShape block, std::span<const Strided> buffers, bool may_be_in_place,
                Sink sink) const;

  PlanWriter& plan_;
  Operands inputs_;
  Sizes dtypes_;  // of each register
  std::vector<Instruction> instructions_;
};

void copy(PlanWriter& plan, const Strided& source, const Strided& out);
Strided dense_copy(PlanWriter& plan, const Strided& x, DType dtype);
Strided reshape_or_copy(PlanWriter& plan, const Strided& x, const Sizes& shape);

}  // namespace shunter
