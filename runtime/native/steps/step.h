// A step is one threaded kernel with every choice already made. The planners in planning/ write
// steps as a flat list of integers; each step reads its fields in the order in which its members are declared.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "kernels/table.h"
#include "machine/thread_pool.h"
#include "steps/sizes.h"

namespace shunter {

inline Index divide_up(Index size, Index step) { return (size + step - 1) / step; }
inline Index round_up(Index size, Index step) { return divide_up(size, step) * step; }
constexpr Index kScratchAlignment = 64;
constexpr Index kNoIndex = -(Index{1} << 31);  // shunter.NO_INDEX

class Words {
 public:
  explicit Words(std::span<const Index> words) : words_(words) {}

  Index next() {
    if (position_ == words_.size()) throw std::invalid_argument("the plan is cut short");
    return words_[position_++];
  }
  std::span<const Index> next(Index count) {
    if (count > std::ssize(words_.subspan(position_))) throw std::invalid_argument("the plan is cut short");
    position_ += count;
    return words_.subspan(position_ - count, count);
  }
  Sizes sizes() { return Sizes(next(next())); }
  bool finished() const { return position_ == words_.size(); }

  template <class Item>
  std::vector<Item> list() {
    const Index count = next();
    std::vector<Item> items;
    items.reserve(count);
    while (std::ssize(items) < count) items.emplace_back(*this);
    return items;
  }

 private:
  std::span<const Index> words_;
  std::size_t position_ = 0;
};

// What a kernel found wrong with the data. The first fault ends the plan.
enum Fault : int { kNoFault, kIndexOutOfRange, kOutsideDomain, kCancelled };

// One run of a plan.
struct Run {
  char* const* slots;  // the inputs, the outputs, and the plan's own temporaries
  char* scratch;       // the running step's
  const Stop& cancelled;
  std::atomic<Fault> fault = kNoFault;
  std::atomic<Index> faulty_value = 0;
};

// Strided data in one of a run's slots. Offsets and strides are in bytes.
struct Operand {
  explicit Operand(Words& words)
      : slot(words.next()), offset(words.next()), dtype(static_cast<DType>(words.next())), strides(words.sizes()) {}

  char* start(const Run& run) const { return run.slots[slot] + offset; }

  // Where item number `flat` is in the slot, counted over the leading axes, whose sizes are `shape`.
  Index offset_at(const Sizes& shape, Index flat) const {
    Index place = offset;
    for (Index axis = shape.size(); axis-- > 0 && flat > 0; flat /= shape[axis]) {
      place += flat % shape[axis] * strides[axis];
    }
    return place;
  }

  char* at(const Run& run, const Sizes& shape, Index flat) const { return run.slots[slot] + offset_at(shape, flat); }

  // The last two axes, at one position of the leading ones.
  Matrix matrix(const Run& run, const Sizes& shape, Index flat) const {
    return {at(run, shape, flat), strides[-2], strides[-1]};
  }

  Index slot, offset;
  DType dtype;
  Sizes strides;
};

inline Matrix corner_of(Matrix matrix, Index row, Index column) {
  matrix.data += row * matrix.row_stride + column * matrix.column_stride;
  return matrix;
}

inline Matrix transposed(Matrix matrix) { return {matrix.data, matrix.column_stride, matrix.row_stride}; }

// Calls body(T{}) for the type of a dtype that values are compared in.
template <class Body>
void with_compared_type(DType dtype, Body body) {
  if (dtype == kFloat32) return body(float{});
  if (dtype == kFloat64) return body(double{});
  if (dtype == kUint64) return body(std::uint64_t{});
  return dtype == kInt32 ? body(std::int32_t{}) : body(std::int64_t{});
}

// Brings blocks of any dtype and strides into the form that kernels read.
class Stager {
 protected:
  explicit Stager(const KernelTable& table) : kernels(table) {}

  // `block` itself if its rows are contiguous and of dtype `to`, else such a copy in `staging`.
  Matrix contiguous_rows(Matrix block, DType from, DType to, Index rows, Index columns, char* staging) const;
  // What contiguous_rows may need for a block of `operand`.
  static Index staging_bytes(const Operand& operand, DType to, Index rows, Index columns);

  const KernelTable& kernels;
};

class Step : protected Stager {
 public:
  Step(const KernelTable& table, Words& words) : Stager(table), threads(static_cast<int>(words.next())) {}
  virtual ~Step() = default;

  virtual void run(Run& run) const = 0;
  Index scratch_bytes() const { return threads * worker_stride() + shared_scratch_bytes; }

 protected:
  // Calls body(first, last, scratch) on ranges that cover `count` items: a few for each thread, to even out
  // their speeds, and none longer than `longest`, so that a cancelled run ends soon.
  template <class Body>
  void for_ranges(Run& run, Index count, Index longest, Body body) const {
    if (threads == 1 && count <= longest) return body(Index{0}, count, run.scratch);
    const Index length = range_length(count, longest);
    run_tasks(run, divide_up(count, length), [&](Index number, char* scratch) {
      body(number * length, std::min(count, (number + 1) * length), scratch);
    });
  }

  // The same, but at every other call each thread takes its ranges from the last to the first. It then begins with
  // what the op before it has left in its own cache. For work whose result does not depend on that order.
  template <class Body>
  void for_ranges_to_and_fro(Run& run, Index count, Index longest, Body body) const {
    if (threads == 1 && count <= longest) return body(Index{0}, count, run.scratch);
    const bool goes_back = turn_round();
    const Index length = range_length(count, longest), ranges = divide_up(count, length);
    const Index sharing = std::min<Index>(threads, ranges);
    run_tasks(run, ranges, [&](Index number, char* scratch) {
      const Index stretch = ((number + 1) * sharing - 1) / ranges;  // as the pool divides them
      if (goes_back) number = ranges * stretch / sharing + ranges * (stretch + 1) / sharing - 1 - number;
      body(number * length, std::min(count, (number + 1) * length), scratch);
    });
  }

  // How many items of this many elements make a range worth handing out.
  static Index items_in_range(Index elements) {
    return std::max<Index>(1, (Index{1} << 18) / std::max<Index>(1, elements));
  }

  char* shared_scratch(const Run& run) const { return run.scratch + threads * worker_stride(); }

  const int threads;
  Index worker_scratch_bytes = 0, shared_scratch_bytes = 0;

 private:
  template <class Body>
  void run_tasks(Run& run, Index count, Body body) const {
    const auto task = [&](Index number, int worker) { body(number, run.scratch + worker * worker_stride()); };
    run_in_parallel(
        threads, count,
        [](const void* closure, Index number, int worker) { (*static_cast<decltype(&task)>(closure))(number, worker); },
        &task, run.cancelled);
  }

  static bool turn_round();
  Index range_length(Index count, Index longest) const { return std::clamp<Index>(count / (8 * threads), 1, longest); }
  Index worker_stride() const { return round_up(worker_scratch_bytes, kScratchAlignment); }
};

// Each kind, and the function that reads its fields.
#define SHUNTER_STEPS(X)            \
  X(kElementwise, read_elementwise) \
  X(kMatmul, read_matmul)           \
  X(kSmall, read_small_products)    \
  X(kQuantized, read_quantized)     \
  X(kSearch, read_search)           \
  X(kPack, read_pack)               \
  X(kSketch, read_sketch)           \
  X(kFold, read_fold)               \
  X(kSoftmax, read_softmax)         \
  X(kSelect, read_select)           \
  X(kBest, read_best)               \
  X(kSort, read_sort)               \
  X(kBisect, read_bisect)           \
  X(kScan, read_scan)               \
  X(kTake, read_take)               \
  X(kCheck, read_check)             \
  X(kScatter, read_scatter)         \
  X(kNonzero, read_nonzero)         \
  X(kNorm, read_norm)               \
  X(kAttention, read_attention)     \
  X(kWindows, read_windows)         \
  X(kFinish, read_finish)

#define SHUNTER_KIND(kind, reader) kind,
#define SHUNTER_READER(kind, reader) std::unique_ptr<Step> reader(const KernelTable&, Words&);
enum class StepKind { SHUNTER_STEPS(SHUNTER_KIND) };
SHUNTER_STEPS(SHUNTER_READER)
#undef SHUNTER_KIND
#undef SHUNTER_READER

}  // namespace shunter
