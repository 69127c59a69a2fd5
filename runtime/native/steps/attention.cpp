// Blocking and threading for attention. A task takes a block of queries through the keys, a block at a time, so
// scratch does not grow with the length. Where there are too few such tasks, each takes a part of the keys.
#include <bit>
#include <utility>

#include "steps/step.h"

namespace shunter {
namespace {

// Keys are summed span by span, which bounds the rounding error of long sequences.
constexpr Index kBlocksInSpan = 32;

class AttentionStep final : public Step {
 public:
  AttentionStep(const KernelTable& table, Words& words)
      : Step(table, words),
        by_rows_(words.next()),
        packs_values_(words.next()),
        causal_(words.next()),
        diagonal_(words.next()),
        scale_(std::bit_cast<double>(words.next())),
        dtype_(static_cast<DType>(words.next())),
        batch_(words.sizes()),
        queries_(words.next()),
        keys_(words.next()),
        width_(words.next()),
        value_width_(words.next()),
        block_queries_(words.next()),
        block_keys_(words.next()),
        part_keys_(words.next()),
        q_(words),
        k_(words),
        v_(words),
        out_(words),
        masks_(words.list<Operand>()),
        attention_(kernels.numeric[dtype_].attention),
        item_(kItemSize[dtype_]),
        lanes_(std::max<Index>(1, kernels.vector_bytes / item_)),
        panel_(by_rows_ ? kernels.tile_vectors * lanes_ : attention_.panel_width),
        down_(divide_up(queries_, block_queries_)),
        parts_(divide_up(keys_, part_keys_)),
        sum_stride_(round_up(value_width_, lanes_)),
        bias_stride_(round_up(block_keys_, lanes_) + lanes_),
        state_bytes_(round_up(block_queries_ * (2 + sum_stride_) * item_, kScratchAlignment)) {
    if (block_keys_ > kMostKeysInBlock) throw std::invalid_argument("attention's block of keys is too long");
    const auto reserve = [&](Index bytes) {
      return std::exchange(worker_scratch_bytes, worker_scratch_bytes + round_up(bytes, kScratchAlignment));
    };
    offsets_.queries = reserve(block_queries_ * width_ * item_);
    offsets_.scores = reserve(panel_ * bias_stride_ * item_);
    offsets_.state = reserve(state_bytes_);
    offsets_.span_state = reserve(keys_ > kBlocksInSpan * block_keys_ ? state_bytes_ : 0);
    offsets_.packed_values = reserve(packed_value_count(block_keys_) * item_);
    offsets_.bias = reserve(masks_.empty() ? 0 : panel_ * bias_stride_ * item_);
    offsets_.staged_q = reserve(staging_bytes(q_, dtype_, panel_, width_));
    offsets_.staged_k = reserve(staging_bytes(k_, dtype_, block_keys_, width_));
    offsets_.staged_v = reserve(staging_bytes(v_, dtype_, block_keys_, value_width_));
    offsets_.staged_mask = reserve(masks_.empty() ? 0 : staging_bytes(masks_[0], mask_dtype(), panel_, block_keys_));
    if (parts_ > 1) shared_scratch_bytes = batch_.product() * down_ * parts_ * state_bytes_;
  }

  void run(Run& run) const override {
    const Index blocks = batch_.product() * down_;
    const Index longest = items_in_range(block_queries_ * std::min(keys_, part_keys_) * (width_ + value_width_) / 64);
    const auto shared_state = [&](Index number) { return state_in(shared_scratch(run) + number * state_bytes_); };
    for_ranges(run, blocks * parts_, longest, [&](Index first, Index last, char* scratch) {
      for (Index number = first; number < last; ++number) {
        const Task task = task_for(run, number / parts_, scratch);
        const AttentionState state = parts_ > 1 ? shared_state(number) : state_in(scratch + offsets_.state);
        attend_part(task, state, number % parts_ * part_keys_);
        if (parts_ == 1) finish(task, state);
      }
    });
    for (Index block = 0; parts_ > 1 && block < blocks && !run.cancelled; ++block) {
      const Task task = task_for(run, block, nullptr);
      const AttentionState state = shared_state(block * parts_);
      for (Index part = 1; part < parts_; ++part)
        attention_.merge(state, shared_state(block * parts_ + part), task.rows);
      finish(task, state);
    }
  }

 private:
  // A block of queries. q, the mask and out begin at its first.
  struct Task {
    const Run& run;
    char* scratch;
    Index first_query, rows;
    Matrix q, k, v, mask, out;
  };

  Task task_for(const Run& run, Index block, char* scratch) const {
    // Last queries first: when causal they take longest, and short tasks are the better ones to end on.
    const Index matrix = block / down_, query = (down_ - 1 - block % down_) * block_queries_;
    const auto from_row = [&](const Operand& x, Index row) { return corner_of(x.matrix(run, batch_, matrix), row, 0); };
    const Matrix mask = masks_.empty() ? Matrix{} : from_row(masks_[0], query);
    const Index rows = std::min(block_queries_, queries_ - query);
    return {
        run, scratch, query, rows, from_row(q_, query), from_row(k_, 0), from_row(v_, 0), mask, from_row(out_, query)};
  }

  AttentionState state_in(char* memory) const {
    return {memory, memory + block_queries_ * item_, memory + 2 * block_queries_ * item_, sum_stride_};
  }

  DType mask_dtype() const { return masks_[0].dtype == kBool ? kBool : dtype_; }
  Index packed_value_count(Index keys) const { return keys * round_up(value_width_, panel_); }
  Index elements(Index bytes) const { return item_ == 4 ? bytes / 4 : bytes / 8; }

  void attend_part(const Task& task, const AttentionState& state, Index first) const {
    const Index last =
        std::min({keys_, first + part_keys_, causal_ ? diagonal_ + task.first_query + task.rows : keys_});
    const Index span = kBlocksInSpan * block_keys_;
    prepare_queries(task);
    attend_span(task, state, first, std::min(last, first + span));
    for (first += span; first < last; first += span) {
      const AttentionState more = state_in(task.scratch + offsets_.span_state);
      attend_span(task, more, first, std::min(last, first + span));
      attention_.merge(state, more, task.rows);
    }
  }

  void prepare_queries(const Task& task) const {
    for (Index row = 0; row < task.rows; row += panel_) {
      const Index rows = std::min(panel_, task.rows - row);
      const Matrix q =
          contiguous_rows(corner_of(task.q, row, 0), q_.dtype, dtype_, rows, width_, task.scratch + offsets_.staged_q);
      char* prepared = task.scratch + offsets_.queries + row * width_ * item_;
      (by_rows_ ? attention_.scale_rows : attention_.scale_into_panel)(prepared, q, rows, width_, scale_);
    }
  }

  // A hidden key has a weight of 0, which makes NaN of a value that is not finite. That is rare, so it is looked
  // for in the sums. The second try does the same arithmetic, so what hidden keys hold changes no bit.
  void attend_span(const Task& task, const AttentionState& state, Index first, Index last) const {
    for (const bool careful : {false, true}) {
      attention_.begin(state, task.rows);
      bool hides = false;
      for (Index key = first; key < last && !task.run.cancelled; key += block_keys_) {
        hides |= attend_block(task, state, key, std::min(block_keys_, last - key), careful);
      }
      if (careful || !hides || !attention_.zero_non_finite(state.sums, task.rows * sum_stride_)) return;
    }
  }

  // Whether a hidden key may have been among those that were multiplied.
  bool attend_block(const Task& task, const AttentionState& state, Index key, Index count, bool careful) const {
    const bool masks_by_query = !masks_.empty() && task.mask.row_stride != 0;
    const char* shared_bias = nullptr;
    if (!masks_.empty() && !masks_by_query) {
      const KeyRange seen = make_bias(task, 0, 1, key, count);
      if (seen.first == seen.last) return false;
      key += seen.first;
      count = seen.last - seen.first;
      shared_bias = bias_of(task, seen);
    }
    // Tiles read whole vectors, so rows that end inside one cannot be read in place.
    const bool packs = packs_values_ || careful || value_width_ != sum_stride_;
    const bool reads_halves = by_rows_ && !packs && dtype_ == kFloat32 && k_.dtype == kFloat16 &&
                              v_.dtype == kFloat16 && kernels.halves.attend_rows;
    const DType read_as = reads_halves ? kFloat16 : dtype_;
    const auto attend = reads_halves ? kernels.halves.attend_rows
                        : by_rows_   ? attention_.attend_rows
                                     : attention_.attend_panel;
    const Matrix k =
        contiguous_rows(corner_of(task.k, key, 0), k_.dtype, read_as, count, width_, task.scratch + offsets_.staged_k);
    const Matrix v = contiguous_rows(corner_of(task.v, key, 0), v_.dtype, read_as, count, value_width_,
                                     task.scratch + offsets_.staged_v);
    char* packed = task.scratch + offsets_.packed_values;
    if (packs)
      (by_rows_ ? kernels.numeric[dtype_].pack_panels : attention_.pack_values)(packed, v, count, value_width_);
    const bool zeroed = careful && attention_.zero_non_finite(packed, packed_value_count(count));
    const Matrix values = packs ? Matrix{packed, panel_ * item_, item_} : v;

    for (Index row = 0; row < task.rows; row += panel_) {
      const Index rows = std::min(panel_, task.rows - row);
      const Index diagonal = causal_ ? diagonal_ + task.first_query + row - key : count;
      KeyRange seen{0, std::min(count, diagonal + rows), true};
      if (masks_by_query && seen.last > 0) seen = make_bias(task, row, rows, key, seen.last);
      if (seen.first >= seen.last) continue;
      AttentionBlock block{
          .queries = task.scratch + offsets_.queries + row * width_ * item_,
          .keys = corner_of(k, seen.first, 0).data,
          .key_stride = k.row_stride / kItemSize[read_as],
          .values = corner_of(values, seen.first, 0).data,
          .value_stride = values.row_stride / kItemSize[read_as],
          .value_panel_stride = packs ? count * panel_ : panel_,
          .bias = masks_by_query ? bias_of(task, seen) : shared_bias,
          .bias_stride = masks_by_query ? bias_stride_ : 0,
          .diagonal = diagonal - seen.first,
          .query_count = rows,
          .key_count = seen.last - seen.first,
          .width = width_,
          .value_width = value_width_,
          .scores = task.scratch + offsets_.scores,
          .state = {state.largest + row * item_, state.totals + row * item_, state.sums + row * sum_stride_ * item_,
                    sum_stride_},
      };
      attend(block);
      if (!zeroed) continue;
      block.values = corner_of(v, seen.first, 0).data;
      block.value_stride = elements(v.row_stride);
      attention_.add_non_finite(block);
    }
    return causal_ || masks_by_query || shared_bias;
  }

  KeyRange make_bias(const Task& task, Index row, Index rows, Index key, Index count) const {
    const Matrix mask = contiguous_rows(corner_of(task.mask, row, key), masks_[0].dtype, mask_dtype(), rows, count,
                                        task.scratch + offsets_.staged_mask);
    return attention_.make_bias(task.scratch + offsets_.bias, bias_stride_, mask, mask_dtype() == kBool, rows, count);
  }

  const char* bias_of(const Task& task, KeyRange seen) const {
    return seen.unbiased ? nullptr : task.scratch + offsets_.bias + seen.first * item_;
  }

  void finish(const Task& task, const AttentionState& state) const {
    const Matrix result = out_.dtype == dtype_ ? task.out : Matrix{state.sums, sum_stride_ * item_, item_};
    attention_.finish(result.data, elements(result.row_stride), state, task.rows, value_width_);
    for (Index row = 0; out_.dtype != dtype_ && row < task.rows; ++row) {
      const void* source = corner_of(result, row, 0).data;
      kernels.elementwise[out_.dtype].by_dtype[dtype_](corner_of(task.out, row, 0).data, &source, value_width_);
    }
  }

  bool by_rows_, packs_values_, causal_;
  Index diagonal_;
  double scale_;
  DType dtype_;
  Sizes batch_;
  Index queries_, keys_, width_, value_width_, block_queries_, block_keys_, part_keys_;
  Operand q_, k_, v_, out_;
  std::vector<Operand> masks_;  // one or none
  const AttentionKernels& attention_;
  Index item_, lanes_, panel_, down_, parts_, sum_stride_, bias_stride_, state_bytes_;
  struct {
    Index queries, scores, state, span_state, packed_values, bias;
    Index staged_q, staged_k, staged_v, staged_mask;
  } offsets_;  // in a worker's scratch
};

}  // namespace

std::unique_ptr<Step> read_attention(const KernelTable& kernels, Words& words) {
  return std::make_unique<AttentionStep>(kernels, words);
}

}  // namespace shunter
