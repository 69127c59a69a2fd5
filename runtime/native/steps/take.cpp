// out[o, i, :] = x[o, indices[i], :], for contiguous int64 indices and a contiguous output.
// kNoIndex is never a place, however long x is: it gives the fill value, if there is one.
#include <cstring>

#include "steps/step.h"

namespace shunter {
namespace {

class TakeStep final : public Step {
 public:
  TakeStep(const KernelTable& table, Words& words)
      : Step(table, words),
        outer_(words.next()),
        length_(words.next()),
        inner_(words.next()),
        count_(words.next()),
        x_(words),
        indices_(words),
        out_(words),
        fill_bits_(words.sizes()) {}

  void run(Run& run) const override {
    const Index item = kItemSize[x_.dtype];
    if (inner_ == 1 && item == 4) return gather(run, [](char* to, char* from) { std::memcpy(to, from, 4); });
    if (inner_ == 1 && item == 8) return gather(run, [](char* to, char* from) { std::memcpy(to, from, 8); });
    gather(run, [&](char* to, char* from) {
      if (inner_ > 0) kernels.copy[x_.dtype]({to, 0, item}, {from, 0, x_.strides[2]}, 1, inner_);
    });
  }

 private:
  template <class Copy>
  void gather(Run& run, Copy copy) const {
    const Index* indices = reinterpret_cast<const Index*>(indices_.start(run));
    const Index row_bytes = inner_ * kItemSize[x_.dtype], stride = x_.strides[1];
    for_ranges(run, outer_ * count_, items_in_range(inner_), [&](Index first, Index last, char*) {
      char* x = x_.start(run) + first / count_ * x_.strides[0];
      char* out = out_.start(run);
      for (Index number = first, position = first % count_; number < last; ++number, ++position) {
        if (position == count_) {
          position = 0;
          x += x_.strides[0];
        }
        const Index index = indices[position];
        if (index < -length_ || index >= length_ || index == kNoIndex) [[unlikely]] {
          if (index == kNoIndex && !fill_bits_.empty()) {
            fill(out + number * row_bytes);
            continue;
          }
          run.faulty_value = index;
          run.fault = kIndexOutOfRange;
          return;
        }
        copy(out + number * row_bytes, x + (index < 0 ? index + length_ : index) * stride);
      }
    });
  }

  void fill(char* row) const {
    const Index item = kItemSize[x_.dtype];
    for (Index i = 0; i < inner_; ++i) std::memcpy(row + i * item, fill_bits_.data(), item);
  }

  Index outer_, length_, inner_, count_;
  Operand x_, indices_, out_;
  Sizes fill_bits_;  // none or one
};

}  // namespace

std::unique_ptr<Step> read_take(const KernelTable& kernels, Words& words) {
  return std::make_unique<TakeStep>(kernels, words);
}

}  // namespace shunter
