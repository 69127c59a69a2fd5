// take and take_along_axis: each element of out is x's at the same place, moved along an axis by that place's index.
// All three are outer... x rows x columns, and out's rows are contiguous. kNoIndex gives the fill value, if there is
// one.
#include "steps/indexed.h"

namespace shunter {
namespace {

class TakeStep final : public Step {
 public:
  TakeStep(const KernelTable& table, Words& words)
      : Step(table, words),
        axis_(words),
        outer_(words.sizes()),
        rows_(words.next()),
        columns_(words.next()),
        x_(words),
        indices_(words),
        out_(words),
        fill_bits_(words.sizes()),
        item_(kItemSize[x_.dtype]) {}

  void run(Run& run) const override {
    constexpr Index kBlock = 4096;
    const Index block_columns = std::min(columns_, kBlock), block_rows = std::min(rows_, kBlock / block_columns);
    const Index across = divide_up(columns_, block_columns), blocks = across * divide_up(rows_, block_rows);
    const Index longest = items_in_range(block_rows * block_columns);
    for_ranges(run, outer_.product() * blocks, longest, [&](Index first, Index last, char*) {
      for (Index number = first; number < last && run.fault == kNoFault; ++number) {
        const Index row = number % blocks / across * block_rows, column = number % across * block_columns;
        const Index rows = std::min(block_rows, rows_ - row), columns = std::min(block_columns, columns_ - column);
        const auto block = [&](const Operand& x) {
          return corner_of(x.matrix(run, outer_, number / blocks), row, column);
        };
        const Matrix x = block(x_), indices = block(indices_), out = block(out_);
        if (indices.column_stride == 0 && x.column_stride == item_ && columns > 2) {
          take_rows(run, out, x, indices, rows, columns, rows_ - row);
        } else {
          with_item_type(item_, [&]<class T>(T) { take_elements<T>(run, out, x, indices, rows, columns); });
        }
      }
    });
  }

 private:
  void take_rows(Run& run, Matrix out, Matrix x, Matrix indices, Index rows, Index columns, Index rows_left) const {
    const IndexedAxis axis = axis_;
    const Index bytes = columns * item_;
    for (Index row = 0; row < rows; ++row) {
      if (const Index later = row + kRowsAhead; later < rows_left) {
        Index index = read_item<Index>(indices.data + later * indices.row_stride);
        if (axis.resolve(index))
          prefetch(x.data + later * x.row_stride + index * axis.stride, std::min(bytes, kMostBytesAhead));
      }
      char* to = out.data + row * out.row_stride;
      if (Index index = read_item<Index>(indices.data + row * indices.row_stride); axis.resolve(index)) {
        kernels.copy_bytes(to, x.data + row * x.row_stride + index * axis.stride, bytes);
      } else if (!fill(run, to, columns, index)) {
        return;
      }
    }
  }

  template <class T>
  [[gnu::noinline]] void take_elements(Run& run, Matrix out, Matrix x, Matrix indices, Index rows,
                                       Index columns) const {
    const IndexedAxis axis = axis_;
    const bool has_lines = x.column_stride == 0 && axis.stride == sizeof(T) && indices.column_stride == sizeof(Index);
    for (Index row = 0; row < rows; ++row) {
      const char *from = x.data + row * x.row_stride, *next = indices.data + row * indices.row_stride;
      T* to = reinterpret_cast<T*>(out.data + row * out.row_stride);
      for (Index column = has_lines ? take_from_line(to, from, next, columns) : 0; column < columns; ++column) {
        if (Index index = read_item<Index>(next + column * indices.column_stride); axis.resolve(index)) [[likely]] {
          to[column] = read_item<T>(from + column * x.column_stride + index * axis.stride);
        } else if (!fill(run, reinterpret_cast<char*>(to + column), 1, index)) {
          return;
        }
      }
    }
  }

  // The usual case: all is contiguous. It stops near the end or at an index that is negative or bad, and says where.
  template <class T>
  Index take_from_line(T* out, const char* line, const char* indices, Index count) const {
    constexpr Index kAtOnce = 8;
    const std::uint64_t length = axis_.length;
    // Where the indices reach most of a line, the next line is fetched in order meanwhile.
    const Index step = axis_.length <= 2 * count ? axis_.length * sizeof(T) / count : 0, ahead = x_.strides[-2];
    Index done = 0;
    for (; done + kAtOnce <= count; done += kAtOnce) {
      prefetch_at(line, ahead + done * step, 1);
#pragma GCC unroll 8
      for (Index i = 0; i < kAtOnce; ++i) {
        const auto index = read_item<std::uint64_t>(indices + (done + i) * sizeof(Index));
        if (index >= length) [[unlikely]]
          return done;
        out[done + i] = read_item<T>(line + index * sizeof(T));
      }
    }
    return done;
  }

  // For an index that names no place. False if that is a fault.
  [[gnu::noinline]] bool fill(Run& run, char* to, Index count, Index index) const {
    if (fill_bits_.empty() || !axis_.is_no_index(index)) {
      refuse_index(run, index);
      return false;
    }
    for (Index i = 0; i < count; ++i) std::memcpy(to + i * item_, fill_bits_.data(), item_);
    return true;
  }

  IndexedAxis axis_;
  Sizes outer_;
  Index rows_, columns_;
  Operand x_, indices_, out_;
  Sizes fill_bits_;  // none or one
  Index item_;
};

// Only checks a contiguous vector of indices: before a write in place, or for a take that has nothing to copy.
class CheckStep final : public Step {
 public:
  CheckStep(const KernelTable& table, Words& words)
      : Step(table, words), axis_(words), allows_no_index_(words.next()), count_(words.next()), indices_(words) {}

  void run(Run& run) const override {
    const Index* indices = reinterpret_cast<const Index*>(indices_.start(run));
    for_ranges(run, count_, items_in_range(1), [&](Index first, Index last, char*) {
      for (Index i = first; i < last; ++i) {
        Index index = indices[i];
        if (!axis_.resolve(index) && !(allows_no_index_ && axis_.is_no_index(index))) return refuse_index(run, index);
      }
    });
  }

 private:
  IndexedAxis axis_;
  bool allows_no_index_;
  Index count_;
  Operand indices_;
};

}  // namespace

std::unique_ptr<Step> read_take(const KernelTable& kernels, Words& words) {
  return std::make_unique<TakeStep>(kernels, words);
}

std::unique_ptr<Step> read_check(const KernelTable& kernels, Words& words) {
  return std::make_unique<CheckStep>(kernels, words);
}

}  // namespace shunter
