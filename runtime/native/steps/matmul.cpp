// A whole product. A task owns a block of the result and all of k, so threads share nothing and never wait.
#include "steps/multiplier.h"

namespace shunter {
namespace {

class MatmulStep final : public Step {
 public:
  MatmulStep(const KernelTable& table, Words& words)
      : Step(table, words), multiplier_(read_multiplier(table, words)), c_(words) {
    worker_scratch_bytes = multiplier_->scratch_bytes();
  }

  void run(Run& run) const override {
    const Multiplier& p = *multiplier_;
    const Index down = divide_up(p.m, p.block_rows), across = divide_up(p.n, p.block_columns);
    const Index longest = items_in_range(p.block_rows * p.block_columns * p.k / 64);
    for_ranges(run, p.batch.product() * across * down, longest, [&](Index first, Index last, char* scratch) {
      for (Index number = first; number < last; ++number) {
        const Index matrix = number / (across * down), place = number % (across * down);
        const Index row = place % down * p.block_rows, column = place / down * p.block_columns;
        const Block block{matrix, row, column, std::min(p.block_rows, p.m - row),
                          std::min(p.block_columns, p.n - column)};
        p.multiply(run, block, corner_of(c_.matrix(run, p.batch, matrix), row, column), scratch);
      }
    });
  }

 private:
  std::unique_ptr<Multiplier> multiplier_;
  Operand c_;
};

}  // namespace

std::unique_ptr<Step> read_matmul(const KernelTable& kernels, Words& words) {
  return std::make_unique<MatmulStep>(kernels, words);
}

}  // namespace shunter
