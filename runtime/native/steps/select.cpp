// The k best places along the last axis, for topk.
#include <cstring>

#include "steps/shortlist.h"

namespace shunter {
namespace {

class SelectStep final : public Step {
 public:
  SelectStep(const KernelTable& table, Words& words)
      : Step(table, words),
        ranking_(table, words),
        outer_(words.sizes()),
        x_(words),
        indices_(words),
        values_(words),
        mask_(words.list<Operand>()),
        staging_bytes_(staging_bytes(x_, ranking_.dtype, 1, std::min(ranking_.length, Ranking::kLongestPiece))) {
    worker_scratch_bytes = staging_bytes_ + ranking_.capacity * sizeof(Candidate);
  }

  void run(Run& run) const override {
    for_ranges(run, outer_.product(), items_in_range(ranking_.length), [&](Index first, Index last, char* scratch) {
      for (Index line = first; line < last; ++line) {
        Shortlist<Candidate> list{reinterpret_cast<Candidate*>(scratch + staging_bytes_)};
        ranking_.in_its_type([&]<class T>(T) { search<T>(run, line, list, scratch); });
        ranking_.finish(list);
        write(run, line, list);
      }
    });
  }

 private:
  template <class T>
  void search(const Run& run, Index line, Shortlist<Candidate>& list, char* staging) const {
    const Matrix x{x_.at(run, outer_, line), 0, x_.strides[-1]};
    const Mask mask = mask_.empty() ? Mask{} : Mask{mask_[0].at(run, outer_, line), mask_[0].strides[-1]};
    for (Index start = 0; start < ranking_.length; start += Ranking::kLongestPiece) {
      if (start % (256 * Ranking::kLongestPiece) == 0 && start > 0 && run.cancelled) return;
      const Index size = std::min(Ranking::kLongestPiece, ranking_.length - start);
      const Matrix piece = contiguous_rows(corner_of(x, 0, start), x_.dtype, ranking_.dtype, 1, size, staging);
      ranking_.offer(list, reinterpret_cast<const T*>(piece.data), start, size, mask, [](Candidate&, T) {});
    }
  }

  void write(const Run& run, Index line, const Shortlist<Candidate>& list) const {
    char* indices = indices_.at(run, outer_, line);
    for (Index i = 0; i < ranking_.k; ++i) {
      *reinterpret_cast<Index*>(indices + i * indices_.strides[-1]) = i < list.count ? list.best[i].index : kNoIndex;
    }
    const char* x = x_.at(run, outer_, line);
    char* out = values_.at(run, outer_, line);
    for (Index i = 0; i < ranking_.k; ++i) {
      const void* value = &ranking_.filler_bits;
      if (i < list.count) value = x + list.best[i].index * x_.strides[-1];
      std::memcpy(out + i * values_.strides[-1], value, kItemSize[x_.dtype]);
    }
  }

  Ranking ranking_;
  Sizes outer_;
  Operand x_, indices_, values_;
  std::vector<Operand> mask_;  // none or one
  Index staging_bytes_;
};

}  // namespace

std::unique_ptr<Step> read_select(const KernelTable& kernels, Words& words) {
  return std::make_unique<SelectStep>(kernels, words);
}

}  // namespace shunter
