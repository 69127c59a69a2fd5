// The right operand of a product in panels, as the register tiles read it. They hold the dtype that is computed in,
// float16 for float32, or else int8, with two or four terms of k side by side.
#pragma once

#include "steps/step.h"

namespace shunter {

inline Operand transposed(Operand operand) {
  std::swap(operand.strides[-1], operand.strides[-2]);
  return operand;
}

// What panels hold.
struct Held {
  DType dtype;
  Index terms;  // side by side

  static Held read(Words& words) { return {static_cast<DType>(words.next()), words.next()}; }
  Index steps(Index depth) const { return divide_up(depth, terms); }
  Index column_bytes(Index depth) const { return steps(depth) * terms * kItemSize[dtype]; }
};

constexpr Held kSketched{kInt8, 2};

class Panels : protected Stager {
 public:
  explicit Panels(const KernelTable& table) : Stager(table) {}

  Index lanes(DType dtype) const { return std::max<Index>(1, kernels.vector_bytes / kItemSize[dtype]); }
  Index panel_width(DType held) const { return kernels.tile_vectors * lanes(kItemSize[held] < 4 ? kInt32 : held); }
  const ByteTiles& byte_tiles(Held held) const { return held.terms == 4 ? kernels.bytes.quads : kernels.bytes.pairs; }

  static Index conversion_bytes(const Operand& b, DType to, Index depth, Index columns) {
    if (b.dtype == to) return 0;
    return runs_along_depth(b) ? staging_bytes(transposed(b), to, columns, depth)
                               : staging_bytes(b, to, depth, columns);
  }

  void pack(char* panels, const Operand& b, Matrix block, Held held, Index depth, Index columns, char* staging) const {
    const DType to = held.dtype;
    if (to == kFloat16) return pack_halves(panels, block, depth, columns);
    if (b.dtype != to) {
      block = runs_along_depth(b) ? transposed(contiguous_rows(transposed(block), b.dtype, to, columns, depth, staging))
                                  : contiguous_rows(block, b.dtype, to, depth, columns, staging);
    }
    (to == kInt8 ? byte_tiles(held).pack_panels : kernels.numeric[to].pack_panels)(panels, block, depth, columns);
  }

 private:
  void pack_halves(char* panels, Matrix block, Index depth, Index columns) const {
    const Index width = panel_width(kFloat16), item = kItemSize[kFloat16];
    for (Index column = 0; column < columns; column += width, panels += depth * width * item) {
      if (columns - column < width) std::fill_n(panels, depth * width * item, 0);
      kernels.copy[kFloat16]({panels, width * item, item}, corner_of(block, 0, column), depth,
                             std::min(width, columns - column));
    }
  }

  static bool runs_along_depth(const Operand& b) { return b.strides[-2] == kItemSize[b.dtype]; }
};

}  // namespace shunter
