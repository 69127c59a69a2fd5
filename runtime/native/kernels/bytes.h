// Operands for the tiles that multiply bytes: int8 matrices as they are, and the sketches of float32 ones.
//
// A sketch is a vector as whole multiples of one unit. steps/screen.h says what that proves about a product.
#pragma once

#include "kernels/byte_runs.h"

namespace shunter {
namespace {

template <class Step>
SHUNTER_INLINE std::int32_t sum_of_bytes(const std::int32_t* words, Index count) {
  constexpr int kStep = kLanes<std::int32_t>;
  const Vector<std::int32_t> ones = splat<std::int32_t>(0x01010101);
  const auto sums_of = [&](Vector<std::int32_t> quads) __attribute__((always_inline)) {
    Vector<std::int32_t> sums{};
    add_terms(sums, quads, reinterpret_cast<const Step*>(&ones));
    return sums;
  };
  Vector<std::int32_t> total{};
  Index i = 0;
  for (; i + kStep <= count; i += kStep) total += sums_of(load(words + i));
  if (i < count) total += sums_of(load_first(words + i, count - i, 0));
  return fold_lanes<std::int32_t>(total, plus);
}

// Writes each row with a step in each int32, filled up with zeros, and then what takes b's bias out of its sums.
template <class Step>
void stage_byte_rows(Matrix to, Matrix a, Index rows, Index depth) {
  constexpr Index kTerms = sizeof(Step);
  using Whole = std::conditional_t<kTerms == 2, std::int16_t, std::int8_t>;
  for (Index row = 0; row < rows; ++row) {
    const std::int8_t* from = element<std::int8_t>(a, row, 0);
    Whole* __restrict out = element<Whole>(to, row, 0);
    if (a.column_stride == 1) {
      for (Index k = 0; k < depth; ++k) out[k] = from[k];
    } else {
      for (Index k = 0; k < depth; ++k) out[k] = from[k * a.column_stride];
    }
    for (Index k = depth; k % kTerms; ++k) out[k] = 0;
    if constexpr (kBiasOf<Step> != 0) {
      auto* words = reinterpret_cast<std::int32_t*>(out);
      const Index steps = (depth + kTerms - 1) / kTerms;
      words[steps] = -kBiasOf<Step> * sum_of_bytes<Step>(words, steps);
    }
  }
}

// Writes b as [panel][step][column][term], filled up with zeros.
template <class Step>
void pack_byte_panels(void* panel_block, Matrix b, Index depth, Index columns) {
  using Word = std::conditional_t<sizeof(Step) == 2, std::uint16_t, std::uint32_t>;
  constexpr Index kTerms = sizeof(Step), kWidth = kPanelWidth<std::int32_t>;
  constexpr Word kBias = static_cast<Word>(0x01010101u * kBiasOf<Step>);
  const Index steps = (depth + kTerms - 1) / kTerms;
  for (Index column = 0; column < columns; column += kWidth) {
    Word* __restrict panel = static_cast<Word*>(panel_block) + column * steps;
    const Index width = smaller(kWidth, columns - column);
    if (width < kWidth) __builtin_memset(panel, 0, steps * kWidth * sizeof(Word));
    const auto pack = [&](Index count, Index down, Index across) __attribute__((always_inline)) {
      const std::uint8_t* from = element<std::uint8_t>(b, 0, column);
      const auto pack_step = [&](Index terms) __attribute__((always_inline)) {
        for (Index i = 0; i < count; ++i) {
          Word word = 0;
          for (Index t = 0; t < terms; ++t) word |= static_cast<Word>(Word{from[i * across + t * down]} << 8 * t);
          panel[i] = word ^ kBias;
        }
      };
      for (Index step = 0; step < depth / kTerms; ++step, panel += kWidth, from += kTerms * down) pack_step(kTerms);
      if (depth % kTerms) pack_step(depth % kTerms);
    };
    if (b.column_stride == 1 && width == kWidth) {
      pack(kWidth, b.row_stride, 1);
    } else if (b.row_stride == 1) {
      pack(width, 1, b.column_stride);
    } else {
      pack(width, b.row_stride, b.column_stride);
    }
  }
}

// Gives the unit, or infinity and zeros if a value is not finite or is beyond kLargestSketched.
template <class Whole>
float sketch(Whole* __restrict out, const float* x, Index length, float most_units) {
  std::int32_t largest_bits = 0;
  for (Index i = 0; i < length; ++i) {
    const std::int32_t bits = bit_cast<std::int32_t>(x[i]) & 0x7fffffff;
    largest_bits = bits > largest_bits ? bits : largest_bits;
  }
  const float largest = bit_cast<float>(largest_bits);
  if (!(largest <= kLargestSketched)) {
    __builtin_memset(out, 0, length * sizeof(Whole));
    return kInfinity<float>;
  }
  const float unit = largest > most_units / kLargestSketched ? largest / most_units : 1 / kLargestSketched;
  const float units_in_one = 1 / unit;
  // The sum's last place is 1.
  for (Index i = 0; i < length; ++i)
    out[i] = static_cast<Whole>(bit_cast<std::int32_t>(x[i] * units_in_one + 0x1.8p23f));
  return unit;
}

constexpr ByteKernels kByteKernels{
    {multiply_tiles<std::int32_t, BytePair>, stage_byte_rows<BytePair>, pack_byte_panels<BytePair>},
#if SHUNTER_BYTE_DOTS
    {multiply_tiles<std::int32_t, ByteQuad>, stage_byte_rows<ByteQuad>, pack_byte_panels<ByteQuad>},
#else
    {},
#endif
#ifdef SHUNTER_BYTE_RUNS
    {{rewrite_as_runs<4>, {multiply_runs<4>, stage_unsigned_rows, nullptr}},
     {rewrite_as_runs<2>, {multiply_runs<2>, stage_unsigned_rows, nullptr}}},
#else
    {},
#endif
    kQuadBias,
    sketch<std::int8_t>,
    sketch<std::int16_t>};

}  // namespace
}  // namespace shunter
