// A block program over a whole output.
#include "steps/block_program.h"

namespace shunter {
namespace {

class ElementwiseStep final : public Step {
 public:
  ElementwiseStep(const KernelTable& table, Words& words)
      : Step(table, words), rows_(words.next()), columns_(words.next()), program_(table, words), out_(words) {
    worker_scratch_bytes = program_.scratch_bytes();
  }

  void run(Run& run) const override {
    const Index block_rows = program_.block_rows, block_columns = program_.block_columns;
    const Index across = divide_up(columns_, block_columns), down = divide_up(rows_, block_rows);
    for_ranges(run, program_.outer.product() * down * across, items_in_range(block_rows * block_columns),
               [&](Index first, Index last, char* scratch) {
                 program_.begin(scratch);
                 Block block{first / across / down, first / across % down * block_rows, first % across * block_columns,
                             0, 0};
                 for (Index left = last - first; left > 0; left -= divide_up(block.rows, block_rows), advance(block)) {
                   // Blocks of whole rows are handed over together.
                   block.rows = std::min((across == 1 ? left : 1) * block_rows, rows_ - block.row);
                   block.columns = std::min(block_columns, columns_ - block.column);
                   const Matrix out = out_.matrix(run, program_.outer, block.outer);
                   program_.compute(run, block, corner_of(out, block.row, block.column), scratch);
                 }
                 program_.end();
               });
  }

 private:
  void advance(Block& block) const {
    if ((block.column += program_.block_columns) < columns_) return;
    block.column = 0;
    if ((block.row += block.rows) < rows_) return;
    block.row = 0;
    ++block.outer;
  }

  Index rows_, columns_;
  BlockProgram program_;
  Operand out_;
};

}  // namespace

std::unique_ptr<Step> read_elementwise(const KernelTable& kernels, Words& words) {
  return std::make_unique<ElementwiseStep>(kernels, words);
}

}  // namespace shunter
