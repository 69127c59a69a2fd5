// Running sums and products. x is outer x rows x columns, and a line is a row or, for `down`, a column.
// One thread takes a line from its start to its end, so the order of its terms is always the same.
#include "steps/step.h"

namespace shunter {
namespace {

class ScanStep final : public Step {
 public:
  ScanStep(const KernelTable& table, Words& words)
      : Step(table, words),
        fold_(words.next()),
        down_(words.next()),
        outer_{words.next()},
        rows_(words.next()),
        columns_(words.next()),
        block_rows_(words.next()),
        block_columns_(words.next()),
        x_(words),
        out_(words),
        totals_bytes_(round_up((down_ ? block_columns_ : block_rows_) * kScanTotalBytes, kScratchAlignment)) {
    worker_scratch_bytes = totals_bytes_ + staging_bytes(x_, out_.dtype, block_rows_, block_columns_);
  }

  void run(Run& run) const override {
    const NumericKernels& numeric = kernels.numeric[out_.dtype];
    const ScanKernel scan = down_ ? numeric.scan_columns[fold_] : numeric.scan_rows[fold_];
    const Index item = kItemSize[out_.dtype], length = down_ ? rows_ : columns_;
    const Index lines = down_ ? block_columns_ : block_rows_, piece = down_ ? block_rows_ : block_columns_;
    const Index bundles = divide_up(down_ ? columns_ : rows_, lines);
    for_ranges(run, outer_[0] * bundles, items_in_range(lines * length), [&](Index first, Index last, char* totals) {
      for (Index number = first; number < last; ++number) {
        const Matrix all_x = x_.matrix(run, outer_, number / bundles), all = out_.matrix(run, outer_, number / bundles);
        for (Index start = 0, line = number % bundles * lines; start < length; start += piece) {
          if (start / piece % 64 == 63 && run.cancelled) return;
          const Index row = down_ ? start : line, column = down_ ? line : start;
          const Index rows = std::min(block_rows_, rows_ - row), columns = std::min(block_columns_, columns_ - column);
          const Matrix x = contiguous_rows(corner_of(all_x, row, column), x_.dtype, out_.dtype, rows, columns,
                                           totals + totals_bytes_);
          const Matrix out = corner_of(all, row, column);
          scan({out.data, x.data, out.row_stride / item, x.row_stride / item, rows, columns, totals, start == 0});
        }
      }
    });
  }

 private:
  Index fold_;
  bool down_;
  Sizes outer_;
  Index rows_, columns_, block_rows_, block_columns_;
  Operand x_, out_;
  Index totals_bytes_;
};

}  // namespace

std::unique_ptr<Step> read_scan(const KernelTable& kernels, Words& words) {
  return std::make_unique<ScanStep>(kernels, words);
}

}  // namespace shunter
