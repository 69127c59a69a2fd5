#include "steps/step.h"

namespace shunter {
namespace {

// Rows that are a multiple of 1 KiB apart would crowd into a few sets of the L1 cache.
Index staged_row_bytes(DType dtype, Index columns) {
  const Index bytes = columns * kItemSize[dtype];
  return bytes % 1024 == 0 ? bytes + kScratchAlignment : bytes;
}

Index staged_bytes(DType dtype, Index rows, Index columns) {
  return round_up(rows * (columns * kItemSize[dtype] + kScratchAlignment), kScratchAlignment);
}

}  // namespace

bool Step::turn_round() {
  static std::atomic<bool> goes_back = false;  // Only speed depends on it, so threads may race.
  const bool now = !goes_back.load(std::memory_order_relaxed);
  goes_back.store(now, std::memory_order_relaxed);
  return now;
}

Matrix Stager::contiguous_rows(Matrix block, DType from, DType to, Index rows, Index columns, char* staging) const {
  if (block.column_stride != kItemSize[from]) {
    const Matrix gathered{staging, staged_row_bytes(from, columns), kItemSize[from]};
    kernels.copy[from](gathered, block, rows, columns);
    block = gathered;
    staging += staged_bytes(from, rows, columns);
  }
  if (from == to) return block;
  const Matrix converted{staging, staged_row_bytes(to, columns), kItemSize[to]};
  for (Index row = 0; row < rows; ++row) {
    const void* source = block.data + row * block.row_stride;
    kernels.elementwise[to].by_dtype[from](staging + row * converted.row_stride, &source, columns);
  }
  return converted;
}

Index Stager::staging_bytes(const Operand& operand, DType to, Index rows, Index columns) {
  const bool gathers = operand.strides[-1] != kItemSize[operand.dtype];
  return (gathers ? staged_bytes(operand.dtype, rows, columns) : 0) +
         (operand.dtype != to ? staged_bytes(to, rows, columns) : 0);
}

}  // namespace shunter
