// argmax and argmin. x is outer... x lines x length, and out is outer... x lines x 1.
// Lanes hold either neighbours in a line, and threads may then share a line in parts; or `across`, a line each.
#include "steps/step.h"

namespace shunter {
namespace {

class BestStep final : public Step {
 public:
  BestStep(const KernelTable& table, Words& words)
      : Step(table, words),
        largest_(words.next()),
        dtype_(static_cast<DType>(words.next())),
        across_(words.next()),
        outer_(words.sizes()),
        lines_(words.next()),
        length_(words.next()),
        block_lines_(words.next()),
        piece_(words.next()),
        part_(words.next()),
        x_(words),
        out_(words),
        parts_(divide_up(length_, part_)),
        state_bytes_(across_ ? round_up(block_lines_ * kItemSize[dtype_], kScratchAlignment) : 0) {
    Operand read = x_;
    if (across_) read.strides = last_two_swapped(read.strides);
    const Index staged =
        across_ ? staging_bytes(read, dtype_, piece_, block_lines_) : staging_bytes(read, dtype_, 1, piece_);
    worker_scratch_bytes = 2 * state_bytes_ + staged;
    shared_scratch_bytes = parts_ > 1 ? outer_.product() * lines_ * parts_ * sizeof(Best<double>) : 0;
  }

  void run(Run& run) const override {
    if (across_) return run_across(run);
    with_compared_type(dtype_, [&]<class T>(T) { run_along<T>(run); });
  }

 private:
  template <class T>
  struct Best {
    T value;
    Index place;
  };

  template <class T>
  void offer(Best<T>& best, const Best<T>& later) const {
    const bool loses = largest_ ? later.value <= best.value : later.value >= best.value;
    if (best.place < 0 || (!loses && best.value == best.value)) best = later;
  }

  Index& result(const Run& run, Index line) const {
    return *reinterpret_cast<Index*>(corner_of(out_.matrix(run, outer_, line / lines_), line % lines_, 0).data);
  }

  template <class T>
  void run_along(Run& run) const {
    const auto best_in_row = kernels.numeric[dtype_].best_in_row[largest_];
    const Index lines = outer_.product() * lines_;
    auto* of_parts = reinterpret_cast<Best<T>*>(shared_scratch(run));
    for_ranges(run, lines * parts_, items_in_range(part_), [&](Index first, Index last, char* staging) {
      for (Index number = first; number < last; ++number) {
        const Index line = number / parts_, start = number % parts_ * part_, end = std::min(length_, start + part_);
        const Matrix x = corner_of(x_.matrix(run, outer_, line / lines_), line % lines_, 0);
        Best<T> best{T{}, -1};
        for (Index at = start; at < end && (at == start || !run.cancelled); at += piece_) {
          const Index size = std::min(piece_, end - at);
          const char* piece = contiguous_rows(corner_of(x, 0, at), x_.dtype, dtype_, 1, size, staging).data;
          const Index place = best_in_row(piece, size);
          offer(best, {reinterpret_cast<const T*>(piece)[place], at + place});
        }
        parts_ > 1 ? void(of_parts[number] = best) : void(result(run, line) = best.place);
      }
    });
    for (Index line = 0; parts_ > 1 && line < lines && !run.cancelled; ++line) {
      Best<T> best{T{}, -1};
      for (Index part = 0; part < parts_; ++part) offer(best, of_parts[line * parts_ + part]);
      result(run, line) = best.place;
    }
  }

  void run_across(Run& run) const {
    const auto best_in_columns = kernels.numeric[dtype_].best_in_columns[largest_];
    const Index strips = divide_up(lines_, block_lines_), item = kItemSize[dtype_];
    const Index longest = items_in_range(block_lines_ * length_);
    for_ranges(run, outer_.product() * strips, longest, [&](Index first, Index last, char* values) {
      char *places = values + state_bytes_, *staging = places + state_bytes_;
      for (Index number = first; number < last; ++number) {
        const Index outer = number / strips, line = number % strips * block_lines_;
        const Index lines = std::min(block_lines_, lines_ - line);
        const Matrix x = transposed(corner_of(x_.matrix(run, outer_, outer), line, 0));
        for (Index at = 0; at < length_; at += piece_) {
          if (at && run.cancelled) return;
          const Index rows = std::min(piece_, length_ - at);
          const Matrix block = contiguous_rows(corner_of(x, at, 0), x_.dtype, dtype_, rows, lines, staging);
          best_in_columns({values, places, block.data, at, rows, block.row_stride / item, lines});
        }
        const void* found = places;
        kernels.elementwise[kInt64].by_dtype[item == 4 ? kInt32 : kInt64](&result(run, outer * lines_ + line), &found,
                                                                          lines);
      }
    });
  }

  bool largest_;
  DType dtype_;
  bool across_;  // `out` is then contiguous along the lines
  Sizes outer_;
  Index lines_, length_, block_lines_, piece_, part_;
  Operand x_, out_;
  Index parts_, state_bytes_;
};

}  // namespace

std::unique_ptr<Step> read_best(const KernelTable& kernels, Words& words) {
  return std::make_unique<BestStep>(kernels, words);
}

}  // namespace shunter
