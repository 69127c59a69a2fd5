// The k best places of a line that is seen a piece at a time, from left to right.
// The vector unit finds the best value of each short run, and only runs that could matter are looked into.
#pragma once

#include <bit>
#include <limits>

#include "kernels/keys.h"
#include "steps/step.h"

namespace shunter {

// A smaller rank is a better value; ties go to the lower index.
struct Candidate {
  Index rank, index;
  auto operator<=>(const Candidate&) const = default;
};

template <class Entry>
struct Shortlist {
  Entry* best;
  Index count = 0, bar = 0;  // once `barred`, only a rank under `bar` can get in
  bool barred = false;
};

// A line's mask, or null for none.
struct Mask {
  const char* start;
  Index stride;
};

// A bit for each of at most 64 places from `first` on: whether the mask shows it.
inline std::uint64_t visible_in(const KernelTable& kernels, Mask mask, Index first, Index length) {
  std::uint64_t bits = 0;
  if (mask.stride == 1) {
    kernels.mark_true(&bits, mask.start + first, length);
  } else {
    for (Index i = 0; i < length; ++i) bits |= std::uint64_t{mask.start[(first + i) * mask.stride] != 0} << i;
  }
  return bits;
}

class Ranking {
 public:
  static constexpr Index kRun = 64, kRunsAtOnce = 32, kLongestPiece = kRun * kRunsAtOnce;

  Ranking(const KernelTable& kernels, Words& words)
      : largest_(words.next()),
        nan_wins_(words.next()),
        dtype(static_cast<DType>(words.next())),
        length(words.next()),
        k(words.next()),
        filler_bits(words.next()),
        capacity(std::min(length, 2 * k + 8) + 1),
        kernels_(kernels),
        fold_(kernels.numeric[dtype].fold_rows[largest_ ? kMax : kMin]),
        reaching_(kernels.numeric[dtype].reaching) {}

  // Calls body(T{}) for the type that values are compared in.
  template <class Body>
  void in_its_type(Body body) const {
    with_compared_type(dtype, body);
  }

  // `complete` is given each new entry and its value.
  template <class T, class Entry, class Complete>
  void offer(Shortlist<Entry>& list, const T* piece, Index start, Index size, Mask mask, Complete complete) const {
    const Index runs = divide_up(size, kRun);
    T extremes[kRunsAtOnce];
    fold_(extremes, piece, runs - 1, kRun, kRun);
    fold_(extremes + runs - 1, piece + (runs - 1) * kRun, 1, 0, size - (runs - 1) * kRun);
    // Without a mask, the one best value is in the first of the best runs.
    const bool one_run = k == 1 && !mask.start && nan_wins_;
    const auto better = [&](T a, T b) { return rank_of(a) < rank_of(b); };
    const Index first_run = one_run ? std::min_element(extremes, extremes + runs, better) - extremes : 0;
    for (Index r = first_run; r < (one_run ? first_run + 1 : runs); ++r) {
      // A NaN hides the best number of its run.
      if (list.barred && rank_of(extremes[r]) >= list.bar && extremes[r] == extremes[r]) continue;
      const Index length_of_run = std::min(kRun, size - r * kRun);
      std::uint64_t candidates = ~std::uint64_t{0} >> (kRun - length_of_run);
      if (one_run || list.barred) {
        const T bar = one_run ? extremes[r] : value_of<T>(list.bar);
        candidates = reaching_(piece + r * kRun, length_of_run, &bar, largest_);
      }
      if (mask.start) candidates &= visible_in(kernels_, mask, start + r * kRun, length_of_run);
      for (; candidates; candidates &= candidates - 1) {
        const Index i = r * kRun + std::countr_zero(candidates);
        if (one_run && piece[i] != extremes[r] && piece[i] == piece[i]) continue;
        const Index rank = rank_of(piece[i]);
        if (list.barred && rank >= list.bar) continue;
        Entry& entry = place_for(list, rank);
        entry.rank = rank;
        entry.index = start + i;
        complete(entry, piece[i]);
        if (k <= kMostInOrder ? list.count == k : list.count == capacity && list.count > k) keep_best(list);
        if (one_run) break;
      }
    }
  }

  // Leaves at most k entries, in order.
  template <class Entry>
  void finish(Shortlist<Entry>& list) const {
    if (list.count > k) keep_best(list);
    std::sort(list.best, list.best + list.count, kBetter);
  }

  // Whether a value at a later place than those offered so far could not get in.
  template <class T, class Entry>
  bool excludes(const Shortlist<Entry>& list, T value) const {
    return list.barred && rank_of(value) >= list.bar;
  }

  bool wants_largest() const { return largest_; }

 private:
  const bool largest_, nan_wins_;

 public:
  const DType dtype;
  const Index length, k, filler_bits, capacity;

 private:
  static constexpr auto kBetter = [](const Candidate& a, const Candidate& b) { return a < b; };

  template <class T>
  T value_of(Index rank) const {
    const bool is_nan = std::is_floating_point_v<T> && rank == rank_of_nan();
    return value_of_key<T>(is_nan ? kLargestKey<T> : static_cast<Key<T>>(largest_ ? ~rank : rank));
  }

  Index rank_of_nan() const {
    return nan_wins_ ? std::numeric_limits<Index>::min() : std::numeric_limits<Index>::max();
  }

  template <class T>
  Index rank_of(T value) const {
    if (value != value) return rank_of_nan();
    return largest_ ? ~key_of(value) : key_of(value);
  }

  // A short list is kept in order. A long one is left to grow, and cut back now and then.
  static constexpr Index kMostInOrder = 32;

  template <class Entry>
  Entry& place_for(Shortlist<Entry>& list, Index rank) const {
    if (k > kMostInOrder) return list.best[list.count++];
    Entry* place = list.best + (list.count < k ? list.count++ : k - 1);
    for (; place != list.best && rank < place[-1].rank; --place) *place = place[-1];
    return *place;
  }

  template <class Entry>
  void keep_best(Shortlist<Entry>& list) const {
    if (list.count > k) std::nth_element(list.best, list.best + k - 1, list.best + list.count, kBetter);
    list.count = k;
    list.bar = list.best[k - 1].rank;
    list.barred = true;
  }

  const KernelTable& kernels_;
  const FoldKernel fold_;
  const decltype(NumericKernels::reaching) reaching_;
};

}  // namespace shunter
