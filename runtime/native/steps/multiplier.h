// One way to compute a block of a product, for the steps that divide a product into tasks.
#pragma once

#include "steps/block_program.h"

namespace shunter {

enum class Path { kTiles, kStream, kDots };
// When the tiles' b is put into panels.
enum class Packing { kHere, kAhead, kNone };

class Multiplier {
 public:
  virtual ~Multiplier() = default;

  // Computes `block`, at most block_rows by block_columns, into `c`, and applies the epilogue if there is one.
  virtual void multiply(Run& run, const Block& block, Matrix c, char* scratch) const = 0;
  // Only these columns of `block`, counted from its first. For a multiplier without an epilogue.
  virtual void multiply_chosen(Run& run, const Block& block, std::span<const Index> columns, Matrix c,
                               char* scratch) const {
    for (Index column : columns) {
      multiply(run, {block.outer, block.row, block.column + column, block.rows, 1}, corner_of(c, 0, column), scratch);
    }
  }
  virtual Index scratch_bytes() const = 0;

  const Sizes batch;
  const Index m, n, k, block_rows, block_columns, block_depth;
  const DType dtype;  // everything is computed in it

 protected:
  explicit Multiplier(Words& words)
      : batch(words.sizes()),
        m(words.next()),
        n(words.next()),
        k(words.next()),
        block_rows(words.next()),
        block_columns(words.next()),
        block_depth(words.next()),
        dtype(static_cast<DType>(words.next())) {}
};

std::unique_ptr<Multiplier> read_multiplier(const KernelTable& kernels, Words& words);

}  // namespace shunter
