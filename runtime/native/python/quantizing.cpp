// Rounds a matrix to 8 or 4 bits. It has one build for all processors, so that they all give the same bits.
#include "python/quantizing.h"

#include <nanobind/ndarray.h>

#include <bit>
#include <cmath>

#include "steps/step.h"

namespace shunter {
namespace {

// A lane holds a row of the matrix.
constexpr int kRowsAtOnce = 4;
typedef float RowFloats __attribute__((vector_size(4 * kRowsAtOnce)));
typedef std::int32_t RowInts __attribute__((vector_size(4 * kRowsAtOnce)));

RowFloats magnitude(RowFloats x) { return std::bit_cast<RowFloats>(std::bit_cast<RowInts>(x) & 0x7fffffff); }
RowFloats at_least(RowFloats x, RowFloats least) { return x > least ? x : least; }

// Away from zero, to the digits of a float16. Those that are below its range keep more, and are stored as float32.
RowFloats as_a_scale(RowFloats scale) {
  const RowInts bits = std::bit_cast<RowInts>(at_least(magnitude(scale), RowFloats{} + 0x1p-126f));
  const RowInts exponent = (bits >> 23) - 127;
  const RowInts dropped = (RowInts{} + 1) << ((exponent >= -17) & (exponent < -14) ? -1 - exponent : RowInts{} + 13);
  return std::bit_cast<RowFloats>(((bits + dropped - 1) & -dropped) | (std::bit_cast<RowInts>(scale) & INT32_MIN));
}

// A weight w becomes round(w * factor) * scale.
struct Rounding {
  RowFloats factor, scale;
};

class GroupRounder {
 public:
  GroupRounder(std::span<const RowFloats> weights, int bits) : weights_(weights), zero_(1 << (bits - 1)) {}

  RowFloats whole(RowFloats units) const {
    const RowFloats lowest = RowFloats{} - zero_, highest = RowFloats{} + (zero_ - 1);
    return (at_least(units < highest ? units : highest, lowest) + 0x1.8p23f) - 0x1.8p23f;
  }

  Rounding best() const {
    RowFloats extreme{};
    for (RowFloats x : weights_) extreme = magnitude(x) > magnitude(extreme) ? x : extreme;
    const RowFloats safe = extreme == 0 ? RowFloats{} + 1 : as_a_scale(extreme / (1 - zero_));
    if (zero_ > 8) return {1 / safe, safe};
    // Sixteen values are few enough that it matters where they fall. There is one more below zero than above.
    const RowFloats unit = extreme == 0 ? RowFloats{} + 1 : as_a_scale(-extreme);
    const Rounding in_units = best_fit(1 / unit);
    const RowFloats factor = in_units.factor / unit, scale = as_a_scale(in_units.scale * unit);
    RowFloats worst{};
    for (RowFloats x : weights_) worst = at_least(worst, magnitude(whole(x * factor) * scale - x));
    const auto fits = (magnitude(extreme) > 0x1p-120f) & (worst <= magnitude(extreme) / 8);
    return {fits ? factor : 1 / safe, fits ? scale : safe};
  }

 private:
  // Of several ways to round the weights times `inverse`, the one nearest to their direction. Its scale keeps their
  // length along that. Least squares would shrink every product a little, which costs a model more than it saves.
  Rounding best_fit(RowFloats inverse) const {
    RowFloats length{}, best_score{};
    for (RowFloats x : weights_) length += x * inverse * (x * inverse);
    Rounding best{RowFloats{} + 8, RowFloats{} + 0.125f};
    for (float levels = 7; levels <= 8.25f; levels += 0.125f) {
      RowFloats products{}, squares{};
      for (RowFloats x : weights_) {
        const RowFloats units = x * inverse, rounded = whole(units * levels);
        products += units * rounded;
        squares += rounded * rounded;
      }
      const RowFloats score = products * products / squares;
      best.factor = score > best_score ? RowFloats{} + levels : best.factor;
      best.scale = score > best_score ? length / products : best.scale;
      best_score = at_least(score, best_score);
    }
    return best;
  }

  std::span<const RowFloats> weights_;
  float zero_;
};

// `matrix` is whole panels and groups, and finite. `values` and `scales` are as shunter/_ops/quantized.py says.
void quantize(nanobind::ndarray<const float, nanobind::ndim<2>, nanobind::c_contig> matrix,
              nanobind::ndarray<std::int32_t, nanobind::ndim<3>, nanobind::c_contig> values,
              nanobind::ndarray<float, nanobind::ndim<3>, nanobind::c_contig> scales, int bits, Index group) {
  const nanobind::gil_scoped_release released;
  const Index rows = matrix.shape(0), width = matrix.shape(1), terms = 32 / bits;
  std::vector<RowFloats> weights(group);
  for (Index row = 0; row < rows; row += kRowsAtOnce) {
    const Index panel = row / kQuantizedPanel, lane = row % kQuantizedPanel;
    for (Index first = 0; first < width; first += group) {
      const float* from = &matrix(row, first);
      for (Index k = 0; k < group; ++k) {
        weights[k] = RowFloats{from[k], from[k + width], from[k + 2 * width], from[k + 3 * width]};
      }
      const GroupRounder rounder(weights, bits);
      const auto [factor, scale] = rounder.best();
      std::memcpy(&scales(panel, first / group, lane), &scale, sizeof scale);
      for (Index k = 0; k < group; k += terms) {
        RowInts word{};
        for (Index term = 0; term < terms; ++term) {
          const RowInts whole = __builtin_convertvector(rounder.whole(weights[k + term] * factor), RowInts);
          word |= (whole + (1 << (bits - 1))) << static_cast<int>(bits * term);
        }
        std::memcpy(&values(panel, (first + k) / terms, lane), &word, sizeof word);
      }
    }
  }
}

}  // namespace

void bind_quantizing(nanobind::module_& m) {
  using nanobind::arg;
  m.def("quantize", quantize, arg().noconvert(), arg().noconvert(), arg().noconvert(), arg(), arg());
}

}  // namespace shunter
