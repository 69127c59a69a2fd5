#include "steps/plan.h"

#include <array>
#include <string>

namespace shunter {

const KernelTable& kernel_table(std::string_view name) {
  for (const KernelTable* const* table = kKernelTables; *table; ++table) {
    if (name == (*table)->name) return **table;
  }
  throw std::invalid_argument("this build has no kernels for " + std::string(name));
}

Plan::Plan(const KernelTable& kernels, std::span<const Index> list) {
#define SHUNTER_READER(kind, reader) reader,
  static constexpr std::array kReaders{SHUNTER_STEPS(SHUNTER_READER)};
  Words words(list);
  operand_count_ = words.next();
  temporary_bytes_ = round_up(words.next(), kScratchAlignment);
  while (!words.finished()) {
    steps_.push_back(kReaders.at(words.next())(kernels, words));
    step_scratch_bytes_ = std::max(step_scratch_bytes_, steps_.back()->scratch_bytes());
  }
}

Outcome Plan::run(char** slots, char* scratch, const Stop& cancelled) const {
  slots[operand_count_] = scratch;
  Run run{slots, scratch + temporary_bytes_, cancelled};
  for (const auto& step : steps_) {
    step->run(run);
    if (cancelled) return {kCancelled, 0};
    if (run.fault != kNoFault) break;
  }
  return {run.fault, run.faulty_value};
}

}  // namespace shunter
