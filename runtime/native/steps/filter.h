// A search's way with a narrow filter: it multiplies only the columns that a mask or a `where` leaves visible.
// A hidden score does not depend on its product, so any number can stand for that, and the answer is the same.
#pragma once

#include <functional>
#include <optional>

#include "steps/multiplier.h"

namespace shunter {

class Filter {
 public:
  // `product` is the search's own, whose blocks this takes too.
  Filter(const KernelTable& kernels, Words& words, const Multiplier& product);

  Index scratch_bytes() const { return bytes_.total; }

  // By a sample. One answer serves a whole run, since equal columns must get equal scores, summed in one order.
  bool is_narrow(Run& run, char* scratch) const;
  // As Multiplier::multiply.
  void multiply(Run& run, const Block& block, Matrix scores, char* scratch) const;

  // Whether a visible score is its product. A hidden one is then masked, or is `fill`.
  bool leaves_products() const { return !epilogue_ || fill_bits_; }
  std::optional<Index> fill_bits() const { return fill_bits_; }
  // Writes only the visible products, and gives `found` each row that has any, and their columns in the block.
  using Found = std::function<void(Index row, std::span<const Index> columns)>;
  void multiply_visible(Run& run, const Block& block, Matrix products, char* scratch, const Found& found) const;

 private:
  // Lists the visible columns of a piece of one row in scratch, and gives their count.
  Index find_visible(Run& run, const Block& line, char* scratch) const;

  const KernelTable& kernels_;
  const std::unique_ptr<Multiplier> dots_;  // without the epilogue
  const std::unique_ptr<BlockProgram> visibility_, epilogue_;
  const bool is_shared_;      // whether all rows see the same columns
  const Index most_visible_;  // of a thousand
  const std::optional<Index> fill_bits_;
  struct {
    Index dots, epilogue, flags, bits, columns, total;
  } bytes_{};  // where each starts in scratch, after the visibility program's
};

}  // namespace shunter
