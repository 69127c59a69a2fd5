// mask @ b, where the mask is mostly false, as one-hot rows are: the rows of b that it marks are added, and no others.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <string_view>

#include "steps/step.h"

namespace shunter {

class SparseMask {
 public:
  // For blocks of at most these sizes.
  SparseMask(const KernelTable& kernels, DType dtype, Index rows, Index columns, Index depth)
      : kernels_(kernels),
        dtype_(dtype),
        words_(divide_up(depth, 64)),
        row_bytes_(round_up(columns * kItemSize[dtype], kScratchAlignment)),
        mark_bytes_(round_up(rows * words_ * sizeof(Word), kScratchAlignment)) {
    for (Index opcode = 0; opcode < kernels.elementwise_count; ++opcode) {
      if (std::string_view(kernels.elementwise[opcode].name) == "add")
        add_ = kernels.elementwise[opcode].by_dtype[dtype];
    }
  }

  static bool suits(const Operand& mask, const Operand& b, DType dtype, Index rows, Index columns) {
    const bool is_readable = (mask.strides[-1] == 1 || mask.strides[-2] == 1) && b.strides[-1] == kItemSize[dtype];
    const bool of_floats = b.dtype == dtype && (dtype == kFloat32 || dtype == kFloat64);
    return mask.dtype == kBool && of_floats && is_readable && std::min(rows, columns) >= kFewest;
  }

  Index scratch_bytes() const { return row_bytes_ + mark_bytes_; }

  // c = mask @ b, or c += mask @ b. False, with c as it was, if this block is better left to the tiles.
  bool multiply(Matrix mask, Matrix b, Matrix c, Index rows, Index columns, Index depth, bool accumulate,
                char* scratch) const {
    Word* marks = reinterpret_cast<Word*>(scratch + row_bytes_);
    if (!find_marks(marks, mask, rows, depth) || !is_finite(b, columns, depth, scratch)) return false;
    for (Index row = 0; row < rows; ++row) {
      char* out = corner_of(c, row, 0).data;
      if (!accumulate) std::memset(out, 0, columns * kItemSize[dtype_]);
      // The block has a sum of its own, as in the tiles, which keeps the error within the same bound.
      const char* sum = nullptr;
      for (Index word = 0; word < words_; ++word) {
        for (Word bits = marks[row * words_ + word]; bits; bits &= bits - 1) {
          const char* term = corner_of(b, word * 64 + std::countr_zero(bits), 0).data;
          sum = sum ? add(scratch, sum, term, columns) : term;
        }
      }
      if (sum) add(out, out, sum, columns);
    }
    return true;
  }

 private:
  using Word = std::uint64_t;
  static constexpr Index kRowsAhead = 8;
  static constexpr Index kFewest = 16;         // rows and columns
  static constexpr Index kPlacesForAMark = 8;  // at least; adding one row costs about as much as the tiles' five

  const char* add(char* out, const char* a, const char* b, Index count) const {
    const void* inputs[] = {a, b};
    add_(out, inputs, count);
    return out;
  }

  // A bit for each place, row by row. False if there are too many.
  bool find_marks(Word* marks, Matrix mask, Index rows, Index depth) const {
    std::fill_n(marks, rows * words_, 0);
    Index room = rows * depth / kPlacesForAMark;
    if (mask.column_stride == 1) {
      for (Index row = 0; row < rows && room >= 0; ++row) {
        room -= kernels_.mark_true(marks + row * words_, corner_of(mask, row, 0).data, depth);
      }
      return room >= 0;
    }
    for (Index k = 0; k < depth && room >= 0; ++k) {
      for (Index first = 0; first < rows; first += 64) {
        Word bits;
        room -= kernels_.mark_true(&bits, corner_of(mask, first, k).data, std::min<Index>(64, rows - first));
        for (; bits; bits &= bits - 1) marks[(first + std::countr_zero(bits)) * words_ + k / 64] |= Word{1} << k % 64;
      }
    }
    return room >= 0;
  }

  // 0 times infinity is NaN, so such a row counts even where it is not marked. This pass also brings b into the cache.
  bool is_finite(Matrix b, Index columns, Index depth, char* sums) const {
    const Index bytes = columns * kItemSize[dtype_];
    std::memset(sums, 0, bytes);
    for (Index k = 0; k < depth; ++k) {
      // A task may have only a part of each row, which the processor does not take for a stream.
      const auto ahead = reinterpret_cast<std::uintptr_t>(b.data) + (k + kRowsAhead) * b.row_stride;
      for (Index at = 0; at < bytes + 63; at += 64) __builtin_prefetch(reinterpret_cast<const void*>(ahead + at));
      add(sums, sums, corner_of(b, k, 0).data, columns);
    }
    const auto all_finite = [&](const auto* x) {
      return std::all_of(x, x + columns, [](auto sum) { return std::isfinite(sum); });
    };
    return dtype_ == kFloat32 ? all_finite(reinterpret_cast<float*>(sums))
                              : all_finite(reinterpret_cast<double*>(sums));
  }

  const KernelTable& kernels_;
  DType dtype_;
  Index words_, row_bytes_, mark_bytes_;
  BlockKernel add_ = nullptr;
};

}  // namespace shunter
