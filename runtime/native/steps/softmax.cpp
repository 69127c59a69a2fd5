// Softmax over the contiguous rows of x, into a contiguous output of the same dtype.
#include <cmath>

#include "steps/step.h"

namespace shunter {
namespace {

class SoftmaxStep final : public Step {
 public:
  SoftmaxStep(const KernelTable& table, Words& words)
      : Step(table, words),
        logarithm_(words.next()),
        rows_(words.next()),
        length_(words.next()),
        part_length_(words.next()),
        x_(words),
        out_(words),
        item_(kItemSize[x_.dtype]),
        parts_(divide_up(length_, part_length_)),
        numeric_(kernels.numeric[x_.dtype]) {
    if (parts_ > 1) shared_scratch_bytes = rows_ * (parts_ + 1) * sizeof(SoftmaxPart);
  }

  void run(Run& run) const override { parts_ == 1 ? by_rows(run) : by_parts(run); }

 private:
  const char* x_at(const Run& run, Index row, Index column) const {
    return x_.start(run) + row * x_.strides[0] + column * item_;
  }
  char* out_at(const Run& run, Index row, Index column) const {
    return out_.start(run) + (row * length_ + column) * item_;
  }

  void by_rows(Run& run) const {
    for_ranges(run, rows_, items_in_range(length_), [&](Index first, Index last, char*) {
      numeric_.softmax_rows(out_at(run, first, 0), x_at(run, first, 0), last - first, x_.strides[0] / item_, length_,
                            logarithm_);
    });
  }

  // Threads share a long row, and each part is still in L1 when its exps are taken.
  void by_parts(Run& run) const {
    SoftmaxPart* parts = reinterpret_cast<SoftmaxPart*>(shared_scratch(run));
    SoftmaxPart* totals = parts + rows_ * parts_;
    const auto for_parts = [&](auto body) {
      for_ranges(run, rows_ * parts_, items_in_range(part_length_), [&](Index first, Index last, char*) {
        for (Index number = first; number < last; ++number) {
          const Index row = number / parts_, column = number % parts_ * part_length_;
          body(out_at(run, row, column), x_at(run, row, column), std::min(part_length_, length_ - column),
               parts[number], totals[row]);
        }
      });
    };
    for_parts([&](char* out, const char* x, Index length, SoftmaxPart& part, SoftmaxPart&) {
      part = numeric_.softmax_begin(out, x, length, logarithm_);
    });
    if (run.cancelled) return;
    for (Index row = 0; row < rows_; ++row) totals[row] = merge({parts + row * parts_, parts + (row + 1) * parts_});
    for_parts([&](char* out, const char* x, Index length, SoftmaxPart& part, SoftmaxPart& total) {
      numeric_.softmax_finish(out, x, length, part, total, logarithm_);
    });
  }

  static SoftmaxPart merge(std::span<const SoftmaxPart> parts) {
    double largest = parts[0].largest;
    for (const SoftmaxPart& part : parts) largest = std::max(largest, part.largest);
    long double sum = 0;
    for (const SoftmaxPart& part : parts) sum += part.sum * std::exp(part.largest - largest);
    return {largest, static_cast<double>(sum)};
  }

  bool logarithm_;
  Index rows_, length_, part_length_;
  Operand x_, out_;
  Index item_, parts_;
  const NumericKernels& numeric_;
};

}  // namespace

std::unique_ptr<Step> read_softmax(const KernelTable& kernels, Words& words) {
  return std::make_unique<SoftmaxStep>(kernels, words);
}

}  // namespace shunter
