// layer_norm and rms_norm. Rows of another dtype or stride are staged a few at a time.
#include <bit>

#include "steps/step.h"

namespace shunter {
namespace {

class NormStep final : public Step {
 public:
  NormStep(const KernelTable& table, Words& words)
      : Step(table, words),
        centred_(words.next()),
        eps_(std::bit_cast<double>(words.next())),
        dtype_(static_cast<DType>(words.next())),
        outer_(words.sizes()),
        rows_(words.next()),
        length_(words.next()),
        x_(words),
        out_(words),
        weight_(words.list<Operand>()),
        bias_(words.list<Operand>()),
        block_rows_(std::clamp<Index>(kBlockElements / length_, 1, rows_)),
        x_bytes_(staging_bytes(x_, dtype_, block_rows_, length_)) {
    worker_scratch_bytes = x_bytes_ + (out_.dtype == dtype_ ? 0 : block_rows_ * length_ * kItemSize[dtype_]);
  }

  void run(Run& run) const override {
    const Index down = divide_up(rows_, block_rows_), longest = items_in_range(block_rows_ * length_);
    for_ranges(run, outer_.product() * down, longest, [&](Index first, Index last, char* scratch) {
      for (Index block = first; block < last; ++block)
        normalize(run, block / down, block % down * block_rows_, scratch);
    });
  }

 private:
  static constexpr Index kBlockElements = 4096;

  void normalize(const Run& run, Index matrix, Index row, char* scratch) const {
    const Index rows = std::min(block_rows_, rows_ - row), item = kItemSize[dtype_];
    const Matrix x =
        contiguous_rows(corner_of(x_.matrix(run, outer_, matrix), row, 0), x_.dtype, dtype_, rows, length_, scratch);
    const Matrix out = corner_of(out_.matrix(run, outer_, matrix), row, 0);
    const Matrix result = out_.dtype == dtype_ ? out : Matrix{scratch + x_bytes_, length_ * item, item};
    const auto start = [&](const std::vector<Operand>& vector) {
      return vector.empty() ? nullptr : vector[0].start(run);
    };
    kernels.numeric[dtype_].normalize({result.data, x.data, start(weight_), start(bias_), result.row_stride / item,
                                       x.row_stride / item, rows, length_, eps_, centred_});
    for (Index r = 0; out_.dtype != dtype_ && r < rows; ++r) {
      const void* source = corner_of(result, r, 0).data;
      kernels.elementwise[out_.dtype].by_dtype[dtype_](corner_of(out, r, 0).data, &source, length_);
    }
  }

  bool centred_;
  double eps_;
  DType dtype_;
  Sizes outer_;
  Index rows_, length_;
  Operand x_, out_;
  std::vector<Operand> weight_, bias_;  // one or none
  Index block_rows_, x_bytes_;
};

}  // namespace

std::unique_ptr<Step> read_norm(const KernelTable& kernels, Words& words) {
  return std::make_unique<NormStep>(kernels, words);
}

}  // namespace shunter
