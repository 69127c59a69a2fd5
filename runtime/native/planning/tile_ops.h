// The first ops of a program, where they are what a float32 tile can do as it stores its sums.
#pragma once

#include "planning/kinds.h"

namespace shunter {

struct TileOps {
  std::optional<Strided> bias, residual;
  bool rectifies = false;

  // Leaves the other ops in `problem`, and the operands that those read in `extras`.
  void take_from(Problem& problem, Operands& extras, const Strided& c) {
    static const Index kAdd = opcode_of("add"), kRelu = opcode_of("relu");
    std::vector<Operation>& program = problem.program;
    const Index operands = 1 + std::ssize(extras);
    const auto is_read = [&](Index number, Index from) {
      return std::any_of(program.begin() + from, program.end(), [&](auto& op) { return op.inputs.contains(number); });
    };
    Index taken = 0, sums = 0;  // the register that has them
    for (; taken < std::ssize(program) && !rectifies; sums = operands + taken++) {
      const Operation& next = program[taken];
      if (next.dtype != c.dtype || !next.inputs.contains(sums) || is_read(sums, taken + 1)) break;
      if (next.opcode == kAdd) {
        const Index other = next.inputs[next.inputs[0] == sums];
        if (other == 0 || other >= operands || !take_addend(extras[other - 1].broadcast_to(problem.shape), c)) break;
      } else if (!(rectifies = next.opcode == kRelu)) {
        break;
      }
    }
    if (!taken) return;
    Sizes renumbered{0};
    Operands kept;
    for (Index i = 1; i < operands; ++i) {
      if (is_read(i, taken)) kept.push_back(extras[i - 1]);
      renumbered.push_back(std::ssize(kept));
    }
    for (Index i = 0; i < std::ssize(program); ++i) renumbered.push_back(i < taken ? 0 : 1 + kept.size() + i - taken);
    program.erase(program.begin(), program.begin() + taken);
    for (Operation& op : program) {
      for (Index& input : op.inputs) input = renumbered[input];
    }
    extras = std::move(kept);
  }

 private:
  bool take_addend(const Strided& addend, const Strided& c) {
    const std::optional<Strided> x = addend.reshaped(c.shape);
    if (!x || x->dtype != c.dtype || x->strides[-1] != c.item() || residual) return false;
    if (x->strides[-2] == 0 && !bias) {
      bias = x;
    } else if (x->strides[-2] == c.strides[-2]) {
      residual = x;
    } else {
      return false;
    }
    return true;
  }
};

}  // namespace shunter
