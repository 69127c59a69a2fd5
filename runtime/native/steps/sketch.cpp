// Sketches a b whose columns are contiguous, for screen.h: int8 panels of all of k, and then each column's unit.
#include "steps/panels.h"

namespace shunter {
namespace {

class SketchStep final : public Step {
 public:
  SketchStep(const KernelTable& table, Words& words)
      : Step(table, words),
        n_(words.next()),
        column_room_(words.next()),
        k_(words.next()),
        columns_(transposed(Operand(words))),
        out_(words),
        width_(Panels(table).panel_width(kInt8)),
        wholes_bytes_(round_up(width_ * k_, kScratchAlignment)) {
    worker_scratch_bytes = wholes_bytes_ + staging_bytes(columns_, kFloat32, 1, k_);
  }

  void run(Run& run) const override {
    const Index column_bytes = kSketched.column_bytes(k_);
    auto* units = reinterpret_cast<float*>(out_.start(run) + column_room_ * column_bytes);
    for_ranges(run, divide_up(n_, width_), items_in_range(width_ * k_), [&](Index first, Index last, char* scratch) {
      for (Index start = first * width_; start < last * width_; start += width_) {
        const Index count = std::min(width_, n_ - start);
        for (Index i = 0; i < count; ++i) {
          const Matrix column = contiguous_rows(corner_of(columns_.matrix(run, {}, 0), start + i, 0), columns_.dtype,
                                                kFloat32, 1, k_, scratch + wholes_bytes_);
          units[start + i] = kernels.bytes.sketch_column(reinterpret_cast<std::int8_t*>(scratch) + i * k_,
                                                         reinterpret_cast<const float*>(column.data), k_, 127);
        }
        kernels.bytes.pairs.pack_panels(out_.start(run) + start * column_bytes, {scratch, 1, k_}, k_, count);
      }
    });
  }

 private:
  Index n_, column_room_, k_;
  Operand columns_, out_;
  Index width_, wholes_bytes_;
};

}  // namespace

std::unique_ptr<Step> read_sketch(const KernelTable& kernels, Words& words) {
  return std::make_unique<SketchStep>(kernels, words);
}

}  // namespace shunter
