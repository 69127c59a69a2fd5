// A product with a quantized matrix. A task owns a block of the result and all of k, as in matmul.
#include "steps/block_program.h"

namespace shunter {
namespace {

class QuantizedStep final : public Step {
 public:
  QuantizedStep(const KernelTable& table, Words& words)
      : Step(table, words),
        bits_(words.next()),
        has_zeros_(words.next()),
        rounds_(words.next()),
        has_dots_(words.next()),
        m_(words.next()),
        n_(words.next()),
        k_(words.next()),
        group_(words.next()),
        block_rows_(words.next()),
        block_columns_(words.next()),
        block_depth_(words.next()),
        x_(words),
        values_(words),
        scales_(words),
        c_(words),
        epilogue_(read_optional_program(table, words)),
        own_(table.quantized[bits_ / 8]),
        rounded_(has_dots_ ? own_.by_dots : own_.by_pairs),
        rounded_stride_(rounds_ ? k_ / kQuantizedBlock * rounded_.block_bytes : 0),
        width_(table.tile_vectors * std::max<Index>(1, table.vector_bytes / sizeof(float))),
        epilogue_bytes_(epilogue_ ? round_up(epilogue_->scratch_bytes(), kScratchAlignment) : 0) {
    const Index panel_bytes = round_up(block_columns_, width_) * block_depth_ * sizeof(float);
    worker_scratch_bytes = epilogue_bytes_ + (m_ > kFewQuantizedRows ? panel_bytes : 0);
    shared_scratch_bytes = m_ * rounded_stride_;
  }

  void run(Run& run) const override {
    const bool is_rounded = rounded_stride_ && round_rows(run);
    const Index across = divide_up(n_, block_columns_),
                longest = items_in_range(block_rows_ * block_columns_ * k_ / 64);
    for_ranges(run, divide_up(m_, block_rows_) * across, longest, [&](Index first, Index last, char* scratch) {
      if (epilogue_) epilogue_->begin(scratch);
      for (Index number = first; number < last; ++number) {
        const Index row = number / across * block_rows_, column = number % across * block_columns_;
        const Block block{0, row, column, std::min(block_rows_, m_ - row), std::min(block_columns_, n_ - column)};
        QuantizedProduct p = product_of(run, block);
        if (is_rounded) {
          p.x = shared_scratch(run) + row * rounded_stride_;
          p.x_stride = rounded_stride_;
          rounded_.multiply(p);
        } else if (block.rows <= kFewQuantizedRows) {
          own_.multiply_few_rows(p);
        } else {
          multiply_in_tiles(run, p, reinterpret_cast<float*>(scratch + epilogue_bytes_));
        }
        if (epilogue_) epilogue_->compute(run, block, corner_of(c_.matrix(run, {}, 0), row, column), scratch);
      }
    });
  }

 private:
  static constexpr Index kTermsWorthSharing = 16 << 10;

  // False if x has values that cannot be rounded.
  bool round_rows(Run& run) const {
    std::atomic<bool> fits = true;
    const auto round = [&](Index first, Index last, char*) {
      for (Index row = first; row < last; ++row) {
        const auto* x = reinterpret_cast<const float*>(x_.start(run) + row * x_.strides[0]);
        if (!rounded_.round_row(shared_scratch(run) + row * rounded_stride_, x, k_ / kQuantizedBlock)) fits = false;
      }
    };
    m_* k_ < kTermsWorthSharing ? round(0, m_, nullptr) : for_ranges(run, m_, items_in_range(k_), round);
    return fits;
  }

  QuantizedProduct product_of(const Run& run, const Block& block) const {
    const Index panel = block.column / kQuantizedPanel;
    return {.x = x_.start(run) + block.row * x_.strides[0],
            .x_stride = x_.strides[0],
            .values = reinterpret_cast<const std::int32_t*>(values_.start(run) + panel * values_.strides[0]),
            .value_stride = values_.strides[0] / 4,
            .scales = scales_.start(run) + panel * scales_.strides[0],
            .scale_stride = scales_.strides[0],
            .has_half_scales = scales_.dtype == kFloat16,
            .has_zeros = has_zeros_,
            .c = reinterpret_cast<float*>(corner_of(c_.matrix(run, {}, 0), block.row, block.column).data),
            .c_stride = c_.strides[0] / 4,
            .rows = block.rows,
            .columns = block.columns,
            .depth = k_,
            .group = group_};
  }

  void multiply_in_tiles(const Run& run, const QuantizedProduct& p, float* panels) const {
    for (Index first = 0; first < k_ && !(first && run.cancelled); first += block_depth_) {
      const Index depth = std::min(block_depth_, k_ - first);
      own_.expand(panels, p, first, depth);
      Product tiles{p.x + first * sizeof(float),
                    p.x_stride / 4,
                    panels,
                    width_,
                    width_ * depth,
                    p.c,
                    p.c_stride,
                    1,
                    p.rows,
                    p.columns,
                    depth,
                    first > 0};
      // A thread's next task is as a rule the one beside this.
      tiles.upcoming = reinterpret_cast<const char*>(p.values) + (k_ + first) * block_columns_ * bits_ / 8;
      tiles.upcoming_bytes = depth * block_columns_ * bits_ / 8;
      kernels.numeric[kFloat32].multiply_tiles(tiles);
    }
  }

  Index bits_;
  bool has_zeros_, rounds_, has_dots_;
  Index m_, n_, k_, group_, block_rows_, block_columns_, block_depth_;
  Operand x_, values_, scales_, c_;  // At 16 bits, nothing reads the scales.
  std::unique_ptr<BlockProgram> epilogue_;
  const QuantizedKernels& own_;
  const RoundedKernels& rounded_;
  Index rounded_stride_, width_, epilogue_bytes_;
};

}  // namespace

std::unique_ptr<Step> read_quantized(const KernelTable& kernels, Words& words) {
  return std::make_unique<QuantizedStep>(kernels, words);
}

}  // namespace shunter
