// Each value goes to the same place of out, moved along an axis by that place's index, or is combined with what is
// there. All three are outer... x rows x columns. A line, whose values may meet in one place, is a row or, for `down`,
// a column. One thread takes a line from its start to its end, so the result does not depend on the threads.
#include <type_traits>

#include "steps/indexed.h"

namespace shunter {
namespace {

template <Fold kFold, class T>
T combined(T a, T b) {
  if constexpr (std::is_same_v<T, Bool>) {
    return kFold == kSum || kFold == kMax ? a || b : a && b;
  } else if constexpr (kFold == kMax || kFold == kMin) {
    return (kFold == kMax ? a > b : a < b) || a != a ? a : b;
  } else {
    using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
    const Wrapping first = a, second = b;
    return static_cast<T>(kFold == kSum ? first + second : first * second);
  }
}

class ScatterStep final : public Step {
 public:
  ScatterStep(const KernelTable& table, Words& words)
      : Step(table, words),
        axis_(words),
        fold_(words.sizes()),
        opcode_(words.sizes()),
        down_(words.next()),
        outer_(words.sizes()),
        rows_(words.next()),
        columns_(words.next()),
        block_rows_(words.next()),
        block_columns_(words.next()),
        out_(words),
        indices_(words),
        values_(words),
        item_(kItemSize[out_.dtype]),
        combine_rows_(opcode_.empty() ? nullptr : table.elementwise[opcode_[0]].by_dtype[out_.dtype]),
        put_(chosen()) {}

  void run(Run& run) const override {
    const Index length = down_ ? rows_ : columns_;
    const Index lines = down_ ? block_columns_ : block_rows_, piece = down_ ? block_rows_ : block_columns_;
    const Index bundles = divide_up(down_ ? columns_ : rows_, lines);
    for_ranges(run, outer_.product() * bundles, items_in_range(lines * length), [&](Index first, Index last, char*) {
      for (Index number = first; number < last; ++number) {
        for (Index start = 0, line = number % bundles * lines; start < length; start += piece) {
          if (run.fault != kNoFault || (start && run.cancelled)) return;
          const Index row = down_ ? start : line, column = down_ ? line : start;
          const auto block = [&](const Operand& x) {
            return corner_of(x.matrix(run, outer_, number / bundles), row, column);
          };
          (this->*put_)(run, {block(out_), block(indices_), block(values_), std::min(block_rows_, rows_ - row),
                              std::min(block_columns_, columns_ - column)});
        }
      }
    });
  }

 private:
  struct Blocks {
    Matrix out, indices, values;
    Index rows, columns;
  };
  using Put = void (ScatterStep::*)(Run&, Blocks) const;

  Put chosen() const {
    constexpr Index kShortestRow = 8;
    const bool has_rows = down_ && indices_.strides[-1] == 0 && columns_ >= kShortestRow;
    const bool are_contiguous = out_.strides[-1] == item_ && values_.strides[-1] == item_;
    if (has_rows && (fold_.empty() || (combine_rows_ && are_contiguous))) return &ScatterStep::put_rows;
    Put put = nullptr;
    if (fold_.empty()) with_item_type(item_, [&]<class T>(T) { put = &ScatterStep::put_elements<T, kFoldCount>; });
#define SHUNTER_ENTRY(each, name, T) \
  if (!put && out_.dtype == each) put = combining<T>();
    SHUNTER_DTYPES(SHUNTER_ENTRY)
#undef SHUNTER_ENTRY
    return put;
  }

  template <class T>
  Put combining() const {
    if (fold_[0] == kMax) return &ScatterStep::put_elements<T, kMax>;
    if (fold_[0] == kMin) return &ScatterStep::put_elements<T, kMin>;
    return fold_[0] == kSum ? &ScatterStep::put_elements<T, kSum> : &ScatterStep::put_elements<T, kProduct>;
  }

  void put_rows(Run& run, Blocks blocks) const {
    const auto [out, indices, values, rows, columns] = blocks;
    for (Index row = 0; row < rows; ++row) {
      if (row + kRowsAhead < rows && out.column_stride == item_) {
        Index later = read_item<Index>(indices.data + (row + kRowsAhead) * indices.row_stride);
        if (axis_.resolve(later)) prefetch(out.data + later * axis_.stride, std::min(columns * item_, kMostBytesAhead));
      }
      Index index = read_item<Index>(indices.data + row * indices.row_stride);
      if (!axis_.resolve(index)) return refuse_index(run, index);
      const Matrix to{out.data + index * axis_.stride, 0, out.column_stride}, from = corner_of(values, row, 0);
      const void* inputs[] = {to.data, from.data};
      combine_rows_ ? void(combine_rows_(to.data, inputs, columns)) : kernels.copy[out_.dtype](to, from, 1, columns);
    }
  }

  // kFoldCount stands for no fold.
  template <class T, Fold kFold>
  void put_elements(Run& run, Blocks blocks) const {
    const auto [out, indices, values, rows, columns] = blocks;
    const IndexedAxis axis = axis_;
    constexpr Index kAhead = 32, kCachedBytes = 1 << 18;
    const Index fetched = down_ || axis.length * item_ < kCachedBytes ? 0 : columns - kAhead;
    for (Index row = 0; row < rows; ++row) {
      char* to = out.data + row * out.row_stride;
      const char *next = indices.data + row * indices.row_stride, *from = values.data + row * values.row_stride;
      Index column = 0;
      // The usual case: a contiguous line that is in the cache. It stops at an index that is negative or bad.
      if constexpr (!std::is_same_v<T, Half> && kFold != kFoldCount) {
        const bool is_usual = fetched <= 0 && out.column_stride == 0 && axis.stride == sizeof(T);
        if (is_usual && indices.column_stride == sizeof(Index)) {
          const Index* places = reinterpret_cast<const Index*>(next);
          const Index step = values.column_stride;
          const auto length = static_cast<std::uint64_t>(axis.length);
#pragma GCC unroll 4
          for (; column < columns; ++column) {
            const auto index = static_cast<std::uint64_t>(places[column]);
            if (index >= length) break;
            T& place = reinterpret_cast<T*>(to)[index];
            place = combined<kFold>(place, read_item<T>(from + column * step));
          }
        }
      }
      for (; column < columns; ++column) {
        if (column < fetched)
          prefetch_at(to, read_item<Index>(next + (column + kAhead) * indices.column_stride), axis.stride);
        Index index = read_item<Index>(next + column * indices.column_stride);
        if (!axis.resolve(index)) [[unlikely]]
          return refuse_index(run, index);
        char* place = to + column * out.column_stride + index * axis.stride;
        T value = read_item<T>(from + column * values.column_stride);
        if constexpr (std::is_same_v<T, Half>) {
          value = cast<Half>(combined<kFold>(cast<float>(read_item<T>(place)), cast<float>(value)));
        } else if constexpr (kFold != kFoldCount) {
          value = combined<kFold>(read_item<T>(place), value);
        }
        std::memcpy(place, &value, sizeof value);
      }
    }
  }

  // Between float16 and float32.
  template <class To, class From>
  To cast(From value) const {
    constexpr bool kWidens = std::is_same_v<To, float>;
    To result;
    const void* input = &value;
    kernels.elementwise[kWidens ? kFloat32 : kFloat16].by_dtype[kWidens ? kFloat16 : kFloat32](&result, &input, 1);
    return result;
  }

  IndexedAxis axis_;
  Sizes fold_, opcode_;  // none or one of each; the opcode combines two values as the fold does
  bool down_;
  Sizes outer_;
  Index rows_, columns_, block_rows_, block_columns_;
  Operand out_, indices_, values_;
  Index item_;
  BlockKernel combine_rows_;
  Put put_;
};

}  // namespace

std::unique_ptr<Step> read_scatter(const KernelTable& kernels, Words& words) {
  return std::make_unique<ScatterStep>(kernels, words);
}

}  // namespace shunter
