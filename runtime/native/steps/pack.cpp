// Packs a whole b ahead of time, as [block of k][panel][k][panel width].
#include "steps/panels.h"

namespace shunter {
namespace {

class PackStep final : public Step {
 public:
  PackStep(const KernelTable& table, Words& words)
      : Step(table, words),
        panels_(table),
        n_(words.next()),
        column_room_(words.next()),
        k_(words.next()),
        block_depth_(words.next()),
        held_(Held::read(words)),
        taps_(words.next()),
        tap_stride_(words.next()),
        b_(words),
        out_(words),
        gathered_(b_) {
    const Index item = kItemSize[b_.dtype], line = round_up(block_depth_ * item, kScratchAlignment) | kScratchAlignment;
    if (taps_ > 1) gathered_.strides = {item, line};
    gathered_bytes_ = taps_ > 1 ? block_columns() * line : 0;
    worker_scratch_bytes =
        gathered_bytes_ + Panels::conversion_bytes(gathered_, out_.dtype, block_depth_, block_columns());
  }

  void run(Run& run) const override {
    const Index across = divide_up(n_, block_columns());
    for_ranges(run, across * divide_up(k_, block_depth_), 16, [&](Index first, Index last, char* scratch) {
      for (Index block = first; block < last; ++block) {
        const Index k = block / across * block_depth_, column = block % across * block_columns();
        const Index depth = std::min(block_depth_, k_ - k);
        const Index place = k * column_room_ * kItemSize[out_.dtype] + column * held_.column_bytes(depth);
        const Index columns = std::min(block_columns(), n_ - column);
        const Matrix rows = rows_of(corner_of(b_.matrix(run, {}, 0), 0, column), k, depth, columns, scratch);
        panels_.pack(out_.start(run) + place, gathered_, rows, held_, depth, columns, scratch + gathered_bytes_);
      }
    });
  }

 private:
  Index block_columns() const { return 8 * panels_.panel_width(out_.dtype); }

  // A convolution's weights have a matrix for each tap, and a block may take rows from several.
  Matrix rows_of(Matrix b, Index first, Index depth, Index columns, char* scratch) const {
    if (taps_ == 1) return corner_of(b, first, 0);
    const Matrix gathered{scratch, gathered_.strides[0], gathered_.strides[1]};
    const Index channels = k_ / taps_;
    for (Index row = first, piece; row < first + depth; row += piece) {
      piece = std::min(first + depth - row, channels - row % channels);
      Matrix from = corner_of(b, row % channels, 0);
      from.data += row / channels * tap_stride_;
      kernels.copy[b_.dtype](transposed(corner_of(gathered, row - first, 0)), transposed(from), columns, piece);
    }
    return gathered;
  }

  Panels panels_;
  Index n_, column_room_, k_, block_depth_;
  Held held_;
  Index taps_, tap_stride_;
  Operand b_, out_, gathered_;
  Index gathered_bytes_;
};

}  // namespace

std::unique_ptr<Step> read_pack(const KernelTable& kernels, Words& words) {
  return std::make_unique<PackStep>(kernels, words);
}

}  // namespace shunter
