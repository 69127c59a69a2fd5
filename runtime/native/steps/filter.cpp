#include "steps/filter.h"

#include <bit>
#include <cstring>
#include <utility>

namespace shunter {
namespace {

constexpr Index kSamples = 61, kSampleColumns = 64;

}  // namespace

Filter::Filter(const KernelTable& kernels, Words& words, const Multiplier& product)
    : kernels_(kernels),
      dots_(read_multiplier(kernels, words)),
      visibility_(read_optional_program(kernels, words)),
      epilogue_(read_optional_program(kernels, words)),
      is_shared_(words.next()),
      most_visible_(words.next()),
      fill_bits_(words.next() ? std::optional(words.next()) : std::nullopt) {
  const auto reserve = [&](Index bytes) {
    return std::exchange(bytes_.total, bytes_.total + round_up(bytes, kScratchAlignment));
  };
  const Index longest = std::max(product.block_columns, kSampleColumns);
  reserve(visibility_->scratch_bytes());
  bytes_.dots = reserve(dots_->scratch_bytes());
  bytes_.epilogue = reserve(epilogue_ ? epilogue_->scratch_bytes() : 0);
  bytes_.flags = reserve(longest);
  bytes_.bits = reserve(divide_up(longest, 64) * sizeof(std::uint64_t));
  bytes_.columns = reserve(longest * sizeof(Index));
}

Index Filter::find_visible(Run& run, const Block& line, char* scratch) const {
  char* flags = scratch + bytes_.flags;
  auto* bits = reinterpret_cast<std::uint64_t*>(scratch + bytes_.bits);
  auto* columns = reinterpret_cast<Index*>(scratch + bytes_.columns);
  visibility_->compute(run, line, {flags, line.columns, 1}, scratch);
  const Index count = kernels_.mark_true(bits, flags, line.columns);
  for (Index start = 0; start < line.columns; start += 64) {
    for (auto word = bits[start / 64]; word; word &= word - 1) *columns++ = start + std::countr_zero(word);
  }
  return count;
}

bool Filter::is_narrow(Run& run, char* scratch) const {
  visibility_->begin(scratch);
  const Index samples = std::min(kSamples, dots_->n / kSampleColumns);
  Index visible = 0;
  for (Index i = 0; i < samples; ++i) {
    visible += find_visible(run, {0, i * dots_->m / samples, i * dots_->n / samples, 1, kSampleColumns}, scratch);
  }
  return 1000 * visible <= most_visible_ * samples * kSampleColumns;
}

void Filter::multiply_visible(Run& run, const Block& block, Matrix products, char* scratch, const Found& found) const {
  const auto* columns = reinterpret_cast<const Index*>(scratch + bytes_.columns);
  visibility_->begin(scratch);
  const Index rows = is_shared_ ? block.rows : 1;
  for (Index row = 0; row < block.rows; row += rows) {
    const std::size_t count = find_visible(run, {0, block.row + row, block.column, 1, block.columns}, scratch);
    if (!count) continue;
    dots_->multiply_chosen(run, {0, block.row + row, block.column, rows, block.columns}, {columns, count},
                           corner_of(products, row, 0), scratch + bytes_.dots);
    for (Index each = row; found && each < row + rows; ++each) found(each, {columns, count});
  }
}

void Filter::multiply(Run& run, const Block& block, Matrix scores, char* scratch) const {
  for (Index row = 0; row < block.rows; ++row) {
    std::memset(corner_of(scores, row, 0).data, 0, block.columns * scores.column_stride);
  }
  multiply_visible(run, block, scores, scratch, {});
  if (!epilogue_) return;
  epilogue_->begin(scratch + bytes_.epilogue);
  epilogue_->compute(run, block, scores, scratch + bytes_.epilogue);
}

}  // namespace shunter
