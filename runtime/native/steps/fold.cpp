// One level of a reduction: each chunk of the folded axis becomes one value, in the output's dtype.
// x is outer... x rows x columns. The folded axis is the columns or, for `down`, the rows.
// With a block program, x is never stored: each block is computed just before it is folded.
#include "steps/block_program.h"

namespace shunter {
namespace {

class FoldStep final : public Step {
 public:
  FoldStep(const KernelTable& table, Words& words)
      : Step(table, words),
        fold_(words.next()),
        down_(words.next()),
        outer_(words.sizes()),
        rows_(words.next()),
        columns_(words.next()),
        block_rows_(words.next()),
        block_columns_(words.next()),
        x_(words),
        out_(words),
        exponents_(words.list<Operand>()),
        source_(read_optional_program(table, words)),
        item_(kItemSize[out_.dtype]),
        widening_(down_ || source_ ? nullptr : table.numeric[out_.dtype].fold_rows_of[x_.dtype][fold_]),
        read_as_(widening_ ? x_.dtype : out_.dtype) {
    const Index results = down_ ? block_columns_ : std::max(block_rows_, kMostStrips);
    result_bytes_ = round_up((std::ssize(exponents_) * kMostProducts + results) * item_, kScratchAlignment);
    block_bytes_ = source_ ? round_up(block_rows_ * block_columns_ * item_, kScratchAlignment)
                           : staging_bytes(x_, read_as_, block_rows_, block_columns_);
    worker_scratch_bytes = result_bytes_ + block_bytes_ + (source_ ? source_->scratch_bytes() : 0);
  }

  void run(Run& run) const override {
    const NumericKernels& numeric = kernels.numeric[out_.dtype];
    const FoldKernel fold = down_ ? numeric.fold_columns[fold_] : widening_ ? widening_ : numeric.fold_rows[fold_];
    // Whole strips of one row that is read in place are given to the kernel together, as if they were rows.
    const bool joins_strips = !down_ && block_rows_ == 1 && block_bytes_ == 0 && exponents_.empty();
    const Index across = divide_up(columns_, block_columns_), blocks = across * divide_up(rows_, block_rows_);
    for_ranges_to_and_fro(
        run, outer_.product() * blocks, items_in_range(block_rows_ * block_columns_),
        [&](Index first, Index last, char* results) {
          if (source_) source_->begin(results + result_bytes_ + block_bytes_);
          for (Index number = first; number < last; ++number) {
            const Index outer = number / blocks, band = number % blocks / across, strip = number % across;
            const Index row = band * block_rows_, column = strip * block_columns_;
            const Index rows = std::min(block_rows_, rows_ - row);
            const Index columns = std::min(block_columns_, columns_ - column);
            const Matrix block = read(run, {outer, row, column, rows, columns}, results + result_bytes_);
            const Index whole = joins_strips ? columns_ / block_columns_ - strip : 0;
            const Index strips = std::clamp<Index>(whole, 1, std::min(kMostStrips, last - number));
            const Index row_stride = strips > 1 ? columns : block.row_stride / kItemSize[read_as_];
            fold(results, block.data, rows * strips, row_stride, columns);
            number += strips - 1;
            const auto write = [&](const Operand& to, char* from) {
              const Matrix out = corner_of(to.matrix(run, outer_, outer), down_ ? band : row, down_ ? column : strip);
              kernels.copy[to.dtype](out, {from, item_, item_}, down_ ? 1 : rows, down_ ? columns : strips);
            };
            write(out_, results);
            for (const Operand& exponents : exponents_) write(exponents, results + kMostProducts * item_);
          }
        });
  }

 private:
  static constexpr Index kMostStrips = 16;

  Matrix read(Run& run, const Block& block, char* staging) const {
    if (!source_) {
      const Matrix x = corner_of(x_.matrix(run, outer_, block.outer), block.row, block.column);
      return contiguous_rows(x, x_.dtype, read_as_, block.rows, block.columns, staging);
    }
    const Matrix computed{staging, block.columns * item_, item_};
    source_->compute(run, block, computed, staging + block_bytes_);
    return computed;
  }

  Index fold_;
  bool down_;
  Sizes outer_;
  Index rows_, columns_, block_rows_, block_columns_;
  Operand x_, out_;
  std::vector<Operand> exponents_;  // one for a product of floats, whose mantissas go to `out_`
  std::unique_ptr<BlockProgram> source_;
  Index item_;
  FoldKernel widening_;  // null, or one that reads x's own dtype
  DType read_as_;
  Index result_bytes_, block_bytes_;
};

}  // namespace

std::unique_ptr<Step> read_fold(const KernelTable& kernels, Words& words) {
  return std::make_unique<FoldStep>(kernels, words);
}

}  // namespace shunter
