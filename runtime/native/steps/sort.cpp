// Sorts contiguous lines. It gives their values, or the indices of the first k: argsort, and topk with a large k.
// A thread takes whole lines; or, where a line is longer than a part, all threads take one line at a time.
#include <bit>
#include <cmath>
#include <functional>
#include <optional>

#include "steps/shortlist.h"

namespace shunter {
namespace {

class SortStep final : public Step {
 public:
  SortStep(const KernelTable& table, Words& words)
      : Step(table, words),
        descending_(words.next()),
        gives_indices_(words.next()),
        outer_(words.sizes()),
        length_(words.next()),
        k_(words.next()),
        part_(words.next()),
        x_(words),
        out_(words),
        mask_(words.list<Operand>()),
        index_bits_(std::bit_width(static_cast<std::uint64_t>(length_))),
        keeps_all_(k_ == length_ && mask_.empty()) {
    // An output that has room for every key is one of the two buffers that merges go between.
    const Index bytes = (keeps_all_ ? 1 : 2) * length_ * kItemSize[out_.dtype];
    (length_ > part_ ? shared_scratch_bytes : worker_scratch_bytes) = bytes;
  }

  void run(Run& run) const override {
    const auto sort_lines = [&](Index first, Index last, char* scratch) {
      for (Index line = first; line < last && !(length_ > part_ && run.cancelled); ++line) {
        const char* x = x_.at(run, outer_, line);
        if (gives_indices_) {
          write_indices(run, line, x, scratch);
        } else {
          with_compared_type(x_.dtype,
                             [&]<class T>(T) { write_values(run, line, reinterpret_cast<const T*>(x), scratch); });
        }
      }
    };
    if (length_ > part_) return sort_lines(0, outer_.product(), shared_scratch(run));
    for_ranges(run, outer_.product(), items_in_range(length_), sort_lines);
  }

 private:
  static constexpr Index kBetweenChecks = 1 << 20;

  // Calls body(start, end) on parts that cover `count` keys, in parallel. All bodies share one copy of the loop.
  template <class Body>
  void for_parts(Run& run, Index count, const Body& body) const {
    count <= part_ ? body(Index{0}, count) : for_shared_parts(run, count, std::cref(body));
  }

  void for_shared_parts(Run& run, Index count, const std::function<void(Index, Index)>& body) const {
    for_ranges(run, divide_up(count, part_), 1,
               [&](Index part, Index, char*) { body(part * part_, std::min(count, (part + 1) * part_)); });
  }

  // The same for work that must go in order.
  template <class Body>
  static void in_turn(Run& run, Index count, Body body) {
    for (Index start = 0; start < count && !(start && run.cancelled); start += kBetweenChecks) {
      body(start, std::min(count, start + kBetweenChecks));
    }
  }

  // False if the run was cancelled, which leaves the keys in any state.
  template <class K>
  [[gnu::noinline]] bool sort(Run& run, K* keys, K* spare, Index count) const {
    const NumericKernels& numeric = kernels.numeric[std::is_same_v<K, double> ? kFloat64
                                                    : sizeof(K) == 4          ? kInt32
                                                                              : kInt64];
    if (count <= part_) {
      if (!std::is_sorted(keys, keys + count)) numeric.sort(keys, spare, count, false);
      return true;
    }
    const bool begins_in_spare = std::bit_width(static_cast<std::uint64_t>((count - 1) / part_)) % 2;
    for_parts(run, count,
              [&](Index start, Index end) { numeric.sort(keys + start, spare + start, end - start, begins_in_spare); });
    K *from = begins_in_spare ? spare : keys, *to = begins_in_spare ? keys : spare;
    for (Index width = part_; width < count; width *= 2, std::swap(from, to)) {
      for_parts(run, count, [&](Index start, Index end) {
        const Index left = start - start % (2 * width), right = std::min(count, left + width);
        const Index left_count = right - left, right_count = std::min(width, count - right), before = start - left;
        // Finds how many of the keys before this part come from the left list.
        Index low = std::max<Index>(0, before - right_count), high = std::min(before, left_count);
        while (low < high) {
          const Index middle = (low + high) / 2;
          from[left + middle] < from[right + before - middle - 1] ? low = middle + 1 : high = middle;
        }
        numeric.merge(to + start, end - start, {from + left + low, left_count - low},
                      {from + right + before - low, right_count - (before - low)});
      });
    }
    return !run.cancelled;
  }

  // Most vectors order floats in half the time of 64-bit integers. The keys of a descending sort give negated values.
  void sort_as_floats(Run& run, void* keys, char* scratch) const {
    double* values = static_cast<double*>(keys);
    for_parts(run, length_, [&](Index start, Index end) {
      kernels.numeric[kFloat64].restore_values(values + start, end - start, false);
    });
    if (!sort(run, values, reinterpret_cast<double*>(scratch), length_) || !descending_) return;
    for_parts(run, length_, [=](Index start, Index end) {
      for (Index i = start; i < end; ++i) values[i] = -values[i];
    });
  }

  template <class T>
  void write_values(Run& run, Index line, const T* x, char* scratch) const {
    using K = Key<T>;
    K* keys = reinterpret_cast<K*>(out_.at(run, outer_, line));
    const K flip = descending_ ? -1 : 0;
    std::atomic<bool> loses_bits = false;
    const NumericKernels& numeric = kernels.numeric[x_.dtype];
    for_parts(run, length_, [&](Index start, Index end) {
      if (numeric.make_keys(keys + start, x + start, end - start, descending_)) loses_bits = true;
    });
    if (std::is_same_v<T, double> && !loses_bits) return sort_as_floats(run, keys, scratch);
    if (!sort(run, keys, reinterpret_cast<K*>(scratch), length_)) return;
    const auto first_of = [&](K key) { return loses_bits ? std::lower_bound(keys, keys + length_, key ^ flip) : keys; };
    K *zeros = first_of(0), *nans = first_of(kLargestKey<T>);
    for_parts(run, length_,
              [&](Index start, Index end) { numeric.restore_values(keys + start, end - start, descending_); });
    if (!loses_bits) return;
    // Zeros share a key, as NaNs do. They get their own bits back, in their own order.
    in_turn(run, length_, [&](Index start, Index end) {
      for (Index i = start; i < end; ++i) {
        if (x[i] != 0 && x[i] == x[i]) continue;
        K*& place = x[i] == 0 ? zeros : nans;
        if (place < keys + length_) *place++ = std::bit_cast<K>(x[i]);  // the owner of shared memory may have changed x
      }
    });
  }

  Index index_mask() const { return (Index{1} << index_bits_) - 1; }

  // Words that tie on the bits of their keys so far are sorted again, by the next ones.
  bool sort_words(Run& run, const char* x, Index* words, Index* spare, Index count, int bits_done) const {
    if (!sort(run, words, spare, count)) return false;
    bits_done += 64 - index_bits_;
    if (bits_done >= 8 * kItemSize[x_.dtype]) return true;
    const Index mask = index_mask();
    for (Index first = 0, next = 1; next <= count; ++next) {
      if (next % kBetweenChecks == 0 && run.cancelled) return false;
      if (next < count && !((words[next] ^ words[first]) & ~mask)) continue;
      if (Index* tied = words + first; next - first > 1) {
        for_parts(run, next - first, [&](Index start, Index end) {
          with_compared_type(x_.dtype, [&]<class T>(T) {
            for (Index i = start; i < end; ++i) {
              const Index index = tied[i] & mask;
              tied[i] = word_of(reinterpret_cast<const T*>(x)[index], descending_, bits_done, index, mask);
            }
          });
        });
        if (!sort_words(run, x, tied, spare, next - first, bits_done)) return false;
      }
      first = next;
    }
    return true;
  }

  // A value that, going by a sample, a little over k values reach. Nothing if all may be needed.
  template <class T>
  std::optional<T> likely_bar(Run& run, const T* x, Key<T>* room) const {
    const Index count = std::min<Index>(length_ / 8, 2048);
    if (!mask_.empty()) return std::nullopt;  // it may hide what the sample counts
    const double expected = static_cast<double>(k_) / length_ * count;
    const Index place = static_cast<Index>(expected + 3 * std::sqrt(expected)) + 1;
    if (place >= count) return std::nullopt;
    for (Index i = 0, step = length_ / count; i < count; ++i) room[i] = key_of(x[i * step]);
    if (!sort(run, room, room + count, count)) return std::nullopt;
    const T bar = value_of_key<T>(room[descending_ ? count - 1 - place : place]);
    return bar == bar ? std::optional(bar) : std::nullopt;
  }

  // Makes the words of the values that the mask shows and that reach the bar, and counts them.
  template <class T>
  Index shortlist(Run& run, Index line, Index* words, const T* x, std::optional<T> bar) const {
    const Mask mask = mask_.empty() ? Mask{} : Mask{mask_[0].at(run, outer_, line), mask_[0].strides[-1]};
    const auto reaching = kernels.numeric[x_.dtype].reaching;
    const bool descending = descending_, keeps_nan = descending || !bar;
    const Index indices = index_mask();
    Index count = 0;
    in_turn(run, length_, [&](Index start, Index end) {
      Index* next = words + count;
      for (; start < end; start += 64) {
        const Index size = std::min<Index>(64, end - start);
        std::uint64_t kept = bar ? reaching(x + start, size, &*bar, descending) : ~std::uint64_t{0} >> (64 - size);
        if (mask.start) kept &= visible_in(kernels, mask, start, size);
        for (; kept; kept &= kept - 1) {
          const Index i = start + std::countr_zero(kept);
          *next = word_of(x[i], descending, 0, i, indices);
          next += keeps_nan | (x[i] == x[i]);
        }
      }
      count = next - words;
    });
    return count;
  }

  void write_indices(Run& run, Index line, const char* x, char* scratch) const {
    Index *out = reinterpret_cast<Index*>(out_.at(run, outer_, line)), *spare = reinterpret_cast<Index*>(scratch);
    Index *words = keeps_all_ ? out : spare + length_, count = length_;
    const Index mask = index_mask();
    if (keeps_all_) {
      for_parts(run, length_, [&](Index start, Index end) {
        kernels.numeric[x_.dtype].make_words(words, x, start, end, descending_, mask);
      });
    } else {
      with_compared_type(x_.dtype, [&]<class T>(T) {
        const T* values = reinterpret_cast<const T*>(x);
        const std::optional<T> bar = likely_bar(run, values, reinterpret_cast<Key<T>*>(spare));
        count = shortlist(run, line, words, values, bar);
        if (count < k_ && bar) count = shortlist<T>(run, line, words, values, std::nullopt);
      });
    }
    // After a cancellation, some words may not be made yet, and their indices would be anything.
    if ((length_ > part_ && run.cancelled) || !sort_words(run, x, words, spare, count, 0)) return;
    for_parts(run, std::min(count, k_), [=](Index start, Index end) {
      for (Index i = start; i < end; ++i) out[i] = words[i] & mask;
    });
    if (count >= k_) return;
    in_turn(run, k_ - count,
            [=](Index start, Index end) { std::fill(out + count + start, out + count + end, kNoIndex); });
  }

  bool descending_, gives_indices_;
  Sizes outer_;
  Index length_, k_, part_;
  Operand x_, out_;
  std::vector<Operand> mask_;  // none or one
  int index_bits_;
  bool keeps_all_;
};

}  // namespace

std::unique_ptr<Step> read_sort(const KernelTable& kernels, Words& words) {
  return std::make_unique<SortStep>(kernels, words);
}

}  // namespace shunter
