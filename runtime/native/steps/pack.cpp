// Packs a whole b ahead of time, as [block of k][panel][k][panel width].
#include "steps/panels.h"

namespace shunter {
namespace {

class PackStep final : public Step {
 public:
  PackStep(const KernelTable& table, Words& words)
      : Step(table, words),
        panels_(table),
        n_(words.next()),
        column_room_(words.next()),
        k_(words.next()),
        block_depth_(words.next()),
        held_(Held::read(words)),
        b_(words),
        out_(words) {
    worker_scratch_bytes = Panels::conversion_bytes(b_, out_.dtype, block_depth_, block_columns());
  }

  void run(Run& run) const override {
    const Index across = divide_up(n_, block_columns());
    for_ranges(run, across * divide_up(k_, block_depth_), 16, [&](Index first, Index last, char* scratch) {
      for (Index block = first; block < last; ++block) {
        const Index k = block / across * block_depth_, column = block % across * block_columns();
        const Index depth = std::min(block_depth_, k_ - k);
        const Index place = k * column_room_ * kItemSize[out_.dtype] + column * held_.column_bytes(depth);
        panels_.pack(out_.start(run) + place, b_, corner_of(b_.matrix(run, {}, 0), k, column), held_, depth,
                     std::min(block_columns(), n_ - column), scratch);
      }
    });
  }

 private:
  Index block_columns() const { return 8 * panels_.panel_width(out_.dtype); }

  Panels panels_;
  Index n_, column_room_, k_, block_depth_;
  Held held_;
  Operand b_, out_;
};

}  // namespace

std::unique_ptr<Step> read_pack(const KernelTable& kernels, Words& words) {
  return std::make_unique<PackStep>(kernels, words);
}

}  // namespace shunter
