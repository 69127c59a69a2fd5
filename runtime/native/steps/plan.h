// The CPU's executor: a flat list of steps that runs without Python and decides nothing.
#pragma once

#include <string_view>

#include "steps/step.h"

namespace shunter {

const KernelTable& kernel_table(std::string_view name);

struct Outcome {
  Fault fault;
  Index value;
};

class Plan {
 public:
  // `words` holds the number of operands, the bytes of temporaries, and then each step's kind and fields.
  Plan(const KernelTable& kernels, std::span<const Index> words);
  Plan(Plan&&) = default;

  Index operand_count() const { return operand_count_; }
  Index scratch_bytes() const { return temporary_bytes_ + step_scratch_bytes_; }

  // `slots` holds the inputs and then the outputs, and has room for one more.
  Outcome run(char** slots, char* scratch, const Stop& cancelled) const;

 private:
  Index operand_count_, temporary_bytes_, step_scratch_bytes_ = 0;
  std::vector<std::unique_ptr<Step>> steps_;
};

}  // namespace shunter
