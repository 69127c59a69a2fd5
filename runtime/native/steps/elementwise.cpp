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
    const auto compute = [&](Index first, Index last, char* scratch) {
      program_.begin(scratch);
      Index outer = first / across / down, band = first / across % down, strip = first % across;
      // The program is given as many blocks at once as make a rectangle.
      for (Index left = last - first; left > 0;) {
        const Index bands = across == 1 ? std::min(left, down - band) : 1, strips = std::min(left, across - strip);
        const Index row = band * block_rows, column = strip * block_columns;
        const Block part{outer, row, column, std::min(bands * block_rows, rows_ - row),
                         std::min(strips * block_columns, columns_ - column)};
        program_.compute(run, part, corner_of(out_.matrix(run, program_.outer, outer), row, column), scratch);
        left -= bands * strips;
        strip = 0;
        if ((band += bands) == down) band = 0, ++outer;
      }
      program_.end();
    };
    const Index blocks = program_.outer.product() * down * across;
    for_ranges_to_and_fro(run, blocks, items_in_range(block_rows * block_columns), compute);
  }

 private:
  Index rows_, columns_;
  BlockProgram program_;
  Operand out_;
};

}  // namespace

std::unique_ptr<Step> read_elementwise(const KernelTable& kernels, Words& words) {
  return std::make_unique<ElementwiseStep>(kernels, words);
}

}  // namespace shunter
