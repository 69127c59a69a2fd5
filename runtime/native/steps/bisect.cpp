// Where each value would go in a sorted line, in which NaN comes last. All three operands are contiguous vectors.
#include <limits>

#include "steps/step.h"

namespace shunter {
namespace {

// Several searches go in step and without branches, so that their loads overlap.
template <class T, bool kAfterEquals, int kCount>
void bisect(Index* out, const T* line, Index length, const T* values) {
  const auto passes = [](T there, T value) { return kAfterEquals ? there <= value : there < value; };
  const T* starts[kCount];
  std::fill_n(starts, kCount, line);
  for (Index left = length; left > 1; left -= left / 2) {
    const Index half = left / 2;
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
      const T* middle = starts[i] + half;
      starts[i] = __builtin_expect_with_probability(passes(*middle, values[i]), true, 0.5) ? middle : starts[i];
    }
  }
  for (int i = 0; i < kCount; ++i) out[i] = starts[i] - line + (length > 0 && passes(*starts[i], values[i]));
}

class BisectStep final : public Step {
 public:
  BisectStep(const KernelTable& table, Words& words)
      : Step(table, words),
        after_equals_(words.next()),
        length_(words.next()),
        count_(words.next()),
        line_(words),
        values_(words),
        out_(words) {}

  void run(Run& run) const override {
    with_compared_type(line_.dtype, [&]<class T>(T) { after_equals_ ? search<T, true>(run) : search<T, false>(run); });
  }

 private:
  static constexpr int kAtOnce = 8;

  template <class T, bool kAfterEquals>
  void search(Run& run) const {
    const T *line = reinterpret_cast<const T*>(line_.start(run)),
            *values = reinterpret_cast<const T*>(values_.start(run));
    Index* out = reinterpret_cast<Index*>(out_.start(run));
    Index place_of_nan = length_;
    if constexpr (std::is_floating_point_v<T> && !kAfterEquals) {
      const T infinity = std::numeric_limits<T>::infinity();
      bisect<T, true, 1>(&place_of_nan, line, length_, &infinity);
    }
    for_ranges(run, count_, items_in_range(16), [&](Index first, Index last, char*) {
      Index i = first;
      for (; i + kAtOnce <= last; i += kAtOnce) bisect<T, kAfterEquals, kAtOnce>(out + i, line, length_, values + i);
      for (; i < last; ++i) bisect<T, kAfterEquals, 1>(out + i, line, length_, values + i);
      for (i = first; std::is_floating_point_v<T> && i < last; ++i) {
        if (values[i] != values[i]) out[i] = place_of_nan;
      }
    });
  }

  bool after_equals_;
  Index length_, count_;
  Operand line_, values_, out_;
};

}  // namespace

std::unique_ptr<Step> read_bisect(const KernelTable& kernels, Words& words) {
  return std::make_unique<BisectStep>(kernels, words);
}

}  // namespace shunter
