// A product and the k best of each of its rows. Scores exist only a block at a time, in the cache.
// A task keeps a shortlist for each of some rows over one part of the columns; the parts' lists are merged at the end.
#include <cstring>

#include "steps/filter.h"
#include "steps/screen.h"

namespace shunter {
namespace {

struct Scored : Candidate {
  Index bits;  // of the score
};

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, std::int32_t, Index>;

class SearchStep final : public Step {
 public:
  SearchStep(const KernelTable& table, Words& words)
      : Step(table, words),
        multiplier_(read_multiplier(table, words)),
        ranking_(table, words),
        part_columns_(words.next()),
        indices_(words),
        values_(words),
        mask_(words.list<Operand>()),
        item_(kItemSize[ranking_.dtype]),
        parts_(divide_up(multiplier_->n, part_columns_)),
        kept_(std::min(ranking_.k, ranking_.length)),
        score_stride_(round_up(multiplier_->block_columns * item_, kScratchAlignment) + kScratchAlignment) {
    if (words.next()) screen_ = std::make_unique<Screen>(table, words, *multiplier_, kept_, ranking_.wants_largest());
    if (words.next()) filter_ = std::make_unique<Filter>(table, words, *multiplier_);
    const Index list_bytes = sizeof(Shortlist<Scored>) + ranking_.capacity * sizeof(Scored);
    own_bytes_ = round_up(multiplier_->scratch_bytes() + multiplier_->block_rows * (score_stride_ + list_bytes),
                          kScratchAlignment);
    worker_scratch_bytes =
        own_bytes_ + std::max(screen_ ? screen_->scratch_bytes() : 0, filter_ ? filter_->scratch_bytes() : 0);
    if (parts_ > 1) shared_scratch_bytes = lines() * parts_ * kept_ * sizeof(Scored);
  }

  void run(Run& run) const override {
    const Multiplier& p = *multiplier_;
    const Index down = divide_up(p.m, p.block_rows);
    const bool is_filtered = filter_ && filter_->is_narrow(run, run.scratch);
    for_ranges(run, p.batch.product() * parts_ * down, 1, [&](Index number, Index, char* scratch) {
      const Index row = number % down * p.block_rows, column = number / down % parts_ * part_columns_;
      search(run,
             {number / down / parts_, row, column, std::min(p.block_rows, p.m - row),
              std::min(part_columns_, p.n - column)},
             is_filtered, scratch);
    });
    if (parts_ == 1 || run.cancelled) return;
    for_ranges(run, lines(), items_in_range(64 * parts_ * kept_), [&](Index first, Index last, char*) {
      for (Index line = first; line < last; ++line) {
        Scored* all = found(run, line, 0);
        Scored* end = std::remove_if(all, all + parts_ * kept_, [](const Scored& entry) { return entry.index < 0; });
        Shortlist<Scored> list{all, end - all};
        ranking_.finish(list);
        write(run, line / p.m, line % p.m, list);
      }
    });
  }

 private:
  Index lines() const { return multiplier_->batch.product() * multiplier_->m; }

  Scored* found(const Run& run, Index line, Index part) const {
    return reinterpret_cast<Scored*>(shared_scratch(run)) + (line * parts_ + part) * kept_;
  }

  void search(Run& run, const Block& part, bool is_filtered, char* scratch) const {
    const Multiplier& p = *multiplier_;
    const Matrix scores{scratch + p.scratch_bytes(), score_stride_, item_};
    auto* lists = reinterpret_cast<Shortlist<Scored>*>(scores.data + p.block_rows * score_stride_);
    auto* entries = reinterpret_cast<Scored*>(lists + p.block_rows);
    for (Index row = 0; row < part.rows; ++row) lists[row] = {entries + row * ranking_.capacity};

    const Matrix masks = mask_.empty() ? Matrix{} : mask_[0].matrix(run, p.batch, part.outer);
    const auto score = [&](const Block& block) {
      bool is_done = false;
      if (is_filtered && filter_->leaves_products()) {
        ranking_.in_its_type(
            [&]<class T>(T) { is_done = offer_visible<T>(run, block, scores, lists, scratch + own_bytes_); });
      }
      if (is_done) return;
      if (is_filtered) {
        filter_->multiply(run, block, scores, scratch + own_bytes_);
      } else {
        p.multiply(run, block, scores, scratch);
      }
      ranking_.in_its_type([&]<class T>(T) { offer<T>(block, scores, masks, lists + (block.row - part.row)); });
    };
    const auto score_one = [&](Index row, Index column) { score({part.outer, part.row + row, column, 1, 1}); };
    Index done =
        screen_ && !is_filtered ? screen_->sift(run, part, masks, scratch + own_bytes_, std::ref(score_one)) : 0;
    for (; done < part.columns && !run.cancelled; done += p.block_columns) {
      score({part.outer, part.row, part.column + done, part.rows, std::min(p.block_columns, part.columns - done)});
    }
    for (Index row = 0; row < part.rows; ++row) {
      Shortlist<Scored>& list = lists[row];
      ranking_.finish(list);
      if (parts_ == 1) {
        write(run, part.outer, part.row + row, list);
      } else {
        Scored* kept = found(run, part.outer * p.m + part.row + row, part.column / part_columns_);
        std::fill(std::copy_n(list.best, list.count, kept), kept + kept_, Scored{{0, -1}, 0});
      }
    }
  }

  // Ranks only the products that the filter leaves. False if a hidden place's fill might be among the best.
  template <class T>
  bool offer_visible(Run& run, const Block& block, Matrix scores, Shortlist<Scored>* lists, char* scratch) const {
    if (const std::optional<Index> bits = filter_->fill_bits()) {
      const T fill = std::bit_cast<T>(static_cast<Bits<T>>(*bits));
      const auto excludes_fill = [&](const Shortlist<Scored>& list) { return ranking_.excludes(list, fill); };
      if (!std::all_of(lists, lists + block.rows, excludes_fill)) return false;
    }
    const auto found = [&](Index row, std::span<const Index> columns) {
      T* line = reinterpret_cast<T*>(corner_of(scores, row, 0).data);
      for (Index i = 0; i < std::ssize(columns); ++i) line[i] = line[columns[i]];
      ranking_.offer(lists[row], line, 0, std::ssize(columns), {}, [&](Scored& entry, T score) {
        entry.index = block.column + columns[entry.index];
        entry.bits = std::bit_cast<Bits<T>>(score);
      });
    };
    filter_->multiply_visible(run, block, scores, scratch, std::ref(found));
    return true;
  }

  template <class T>
  void offer(const Block& block, Matrix scores, Matrix masks, Shortlist<Scored>* lists) const {
    for (Index row = 0; row < block.rows; ++row) {
      const T* line = reinterpret_cast<const T*>(corner_of(scores, row, 0).data);
      const Mask mask = mask_.empty() ? Mask{} : Mask{corner_of(masks, block.row + row, 0).data, masks.column_stride};
      for (Index start = 0; start < block.columns; start += Ranking::kLongestPiece) {
        const Index size = std::min(Ranking::kLongestPiece, block.columns - start);
        ranking_.offer(lists[row], line + start, block.column + start, size, mask,
                       [](Scored& entry, T score) { entry.bits = std::bit_cast<Bits<T>>(score); });
      }
    }
  }

  void write(const Run& run, Index matrix, Index row, const Shortlist<Scored>& list) const {
    const Matrix indices = indices_.matrix(run, multiplier_->batch, matrix);
    const Matrix values = values_.matrix(run, multiplier_->batch, matrix);
    for (Index i = 0; i < ranking_.k; ++i) {
      *reinterpret_cast<Index*>(corner_of(indices, row, i).data) = i < list.count ? list.best[i].index : kNoIndex;
      std::memcpy(corner_of(values, row, i).data, i < list.count ? &list.best[i].bits : &ranking_.filler_bits, item_);
    }
  }

  std::unique_ptr<Multiplier> multiplier_;
  Ranking ranking_;
  Index part_columns_;
  Operand indices_, values_;
  std::vector<Operand> mask_;  // none or one
  Index item_, parts_, kept_, score_stride_, own_bytes_;
  std::unique_ptr<Screen> screen_;  // or null
  std::unique_ptr<Filter> filter_;  // or null
};

}  // namespace

std::unique_ptr<Step> read_search(const KernelTable& kernels, Words& words) {
  return std::make_unique<SearchStep>(kernels, words);
}

}  // namespace shunter
