// A batch of small products. A kernel takes a whole run of them, so that each costs little beyond its arithmetic.
#include "steps/step.h"

namespace shunter {
namespace {

class SmallProductsStep final : public Step {
 public:
  SmallProductsStep(const KernelTable& table, Words& words)
      : Step(table, words),
        batch_(words.sizes()),
        m_(words.next()),
        n_(words.next()),
        k_(words.next()),
        takes_dots_(words.next()),
        a_(words),
        b_(words),
        c_(words),
        item_(kItemSize[c_.dtype]),
        gathers_b_(n_ > 1 && b_.strides[-1] != item_),
        longest_run_(gathers_b_ ? divide_up(kGatheredBytes, k_ * n_ * item_) : batch_[-1]) {
    if (gathers_b_) worker_scratch_bytes = longest_run_ * k_ * n_ * item_;
  }

  void run(Run& run) const override {
    const Index pieces = divide_up(m_, kMostRows), line = batch_[-1];
    const Index items = batch_.product() * pieces, terms = std::min(m_, kMostRows) * n_ * k_;
    const Index bundle = std::min(divide_up(items, threads), divide_up(kTermsWorthATask, terms));
    const NumericKernels& numeric = kernels.numeric[c_.dtype];
    for_ranges(run, divide_up(items, bundle), items_in_range(bundle * terms / 8),
               [&](Index first, Index last, char* scratch) {
                 first *= bundle;
                 last = std::min(items, last * bundle);
                 for (Index count; first < last; first += count) {
                   const Index matrix = first / pieces, row = first % pieces * kMostRows;
                   count = pieces > 1 ? 1 : std::min({last - first, line - matrix % line, longest_run_});
                   SmallProducts p{corner_of(a_.matrix(run, batch_, matrix), row, 0),
                                   b_.matrix(run, batch_, matrix),
                                   a_.strides[-3],
                                   b_.strides[-3],
                                   c_.start(run) + (matrix * m_ + row) * n_ * item_,
                                   count,
                                   std::min(kMostRows, m_ - row),
                                   n_,
                                   k_};
                   if (gathers_b_) gather_b(p, scratch);
                   (takes_dots_ ? numeric.multiply_vectors : numeric.multiply_small)(p);
                 }
               });
  }

 private:
  static constexpr Index kMostRows = 960;  // of a taller matrix, threads share pieces
  static constexpr Index kTermsWorthATask = 1 << 15;
  static constexpr Index kGatheredBytes = 8 << 10;

  // Gives b contiguous rows. Tiny matrices are copied a row of all of them at a time.
  void gather_b(SmallProducts& p, char* scratch) const {
    const Matrix gathered{scratch, n_ * item_, item_};
    const Index step = p.b_step ? k_ * n_ * item_ : 0, count = step ? p.count : 1;
    const auto copy = kernels.copy[c_.dtype];
    if (count > k_ && std::min(k_, n_) * item_ < kernels.vector_bytes) {
      for (Index row = 0; row < k_; ++row) {
        copy({corner_of(gathered, row, 0).data, step, item_},
             {corner_of(p.b, row, 0).data, p.b_step, p.b.column_stride}, count, n_);
      }
    } else {
      for (Index i = 0; i < count; ++i) {
        copy(corner_of(gathered, i * k_, 0), {p.b.data + i * p.b_step, p.b.row_stride, p.b.column_stride}, k_, n_);
      }
    }
    p.b = gathered;
    p.b_step = step;
  }

  Sizes batch_;  // has at least one axis
  Index m_, n_, k_;
  bool takes_dots_;
  Operand a_, b_, c_;  // c is dense
  Index item_;
  bool gathers_b_;
  Index longest_run_;
};

}  // namespace

std::unique_ptr<Step> read_small_products(const KernelTable& kernels, Words& words) {
  return std::make_unique<SmallProductsStep>(kernels, words);
}

}  // namespace shunter
