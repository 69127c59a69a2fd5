// Turns the totals in `out` into means or norms, in place. Where a total has overflowed, or a sum of squares may have
// lost terms to underflow, that line of x is summed again, scaled by a power of two.
// x is outer... x rows x columns, or a block program's values. A line is `segments` consecutive rows of it.
#include <cmath>

#include "steps/block_program.h"

namespace shunter {
namespace {

class FinishStep final : public Step {
 public:
  FinishStep(const KernelTable& table, Words& words)
      : Step(table, words),
        is_norm_(words.next()),
        opcode_(words.next()),
        outer_(words.sizes()),
        rows_(words.next()),
        columns_(words.next()),
        segments_(words.next()),
        piece_(words.next()),
        x_(words),
        out_(words),
        source_(read_optional_program(table, words)),
        item_(kItemSize[out_.dtype]),
        lines_(outer_.product() * rows_ / segments_),
        block_(std::min(lines_, kLongestBlock)),
        counts_bytes_(round_up(block_ * item_, kScratchAlignment)),
        piece_bytes_(round_up(piece_ * item_, kScratchAlignment)) {
    worker_scratch_bytes = counts_bytes_ + piece_bytes_ + (source_ ? source_->scratch_bytes() : 0);
  }

  void run(Run& run) const override { out_.dtype == kFloat32 ? finish<float>(run) : finish<double>(run); }

 private:
  static constexpr Index kLongestBlock = 1024;
  // Only float64's squares come here. A norm above the first has lost nothing that matters.
  static constexpr double kTinyNorm = 0x1p-480, kScale = 0x1p600;

  template <class T>
  void finish(Run& run) const {
    const BlockKernel root_or_divide = kernels.elementwise[opcode_].by_dtype[out_.dtype];
    for_ranges(run, divide_up(lines_, block_), items_in_range(block_), [&](Index first, Index last, char* scratch) {
      if (!is_norm_) std::fill_n(reinterpret_cast<T*>(scratch), block_, static_cast<T>(segments_ * columns_));
      for (Index line = first * block_; line < std::min(lines_, last * block_); line += block_) {
        T* results = reinterpret_cast<T*>(out_.start(run)) + line;
        const Index size = std::min(block_, lines_ - line);
        const void* inputs[] = {results, scratch};
        root_or_divide(results, inputs, size);
        if (std::isfinite(fold(kSum, results, size)) && (!is_norm_ || fold(kMin, results, size) >= kTinyNorm)) continue;
        for (Index i = 0; i < size; ++i) {
          const bool overflowed = is_norm_ ? std::isinf(results[i]) : !std::isfinite(results[i]);
          if (!overflowed && !(is_norm_ && results[i] < kTinyNorm)) continue;
          const double unit = overflowed ? 1 / kScale : kScale;
          const double total = scaled_total<T>(run, line + i, unit, scratch + counts_bytes_);
          results[i] = static_cast<T>((is_norm_ ? std::sqrt(total) : total / (segments_ * columns_)) / unit);
        }
      }
    });
  }

  template <class T>
  T fold(Fold how, const T* values, Index size) const {
    T result;
    kernels.numeric[out_.dtype].fold_rows[how](&result, values, 1, 0, size);
    return result;
  }

  // Of a line's values times `unit`, or of their squares. It is compensated, since a line may have any length.
  template <class T>
  double scaled_total(Run& run, Index line, double unit, char* staging) const {
    if (source_) source_->begin(staging + piece_bytes_);
    double total = 0, lost = 0;
    for (Index row = line * segments_; row < (line + 1) * segments_; ++row) {
      for (Index column = 0; column < columns_ && !run.cancelled; column += piece_) {
        const Index size = std::min(piece_, columns_ - column);
        const T* values = reinterpret_cast<const T*>(read(run, {row / rows_, row % rows_, column, 1, size}, staging));
        // Zeros and NaN are common, and are dealt with at the speed of the vector unit.
        const T largest = fold(kMax, values, size);
        if (std::isnan(largest)) return largest;
        if (largest == 0 && fold(kMin, values, size) == 0) continue;
        for (Index i = 0; i < size; ++i) {
          const double scaled = values[i] * unit, owed = (is_norm_ ? scaled * scaled : scaled) + lost;
          const double grown = total + owed;
          lost = std::isfinite(grown) ? owed - (grown - total) : 0;
          total = grown;
        }
      }
    }
    return total;
  }

  const char* read(Run& run, const Block& block, char* staging) const {
    if (source_) {
      source_->compute(run, block, {staging, block.columns * item_, item_}, staging + piece_bytes_);
      return staging;
    }
    const Matrix x = corner_of(x_.matrix(run, outer_, block.outer), block.row, block.column);
    return contiguous_rows(x, x_.dtype, out_.dtype, 1, block.columns, staging).data;
  }

  bool is_norm_;
  Index opcode_;  // of sqrt, or of divide
  Sizes outer_;
  Index rows_, columns_, segments_, piece_;
  Operand x_, out_;
  std::unique_ptr<BlockProgram> source_;
  Index item_, lines_, block_, counts_bytes_, piece_bytes_;
};

}  // namespace

std::unique_ptr<Step> read_finish(const KernelTable& kernels, Words& words) {
  return std::make_unique<FinishStep>(kernels, words);
}

}  // namespace shunter
