// The CPU's planner: the variants of a call, what each should cost, and its plan. It takes about a microsecond,
// so a size that has not been seen needs no Python.
#pragma once

#include <array>
#include <limits>

#include "planning/problem.h"
#include "planning/target.h"

namespace shunter {

// blocks    the one way of most ops
// tiles     a matmul that packs blocks of b as it goes: the general path
// packed    reads weights that were packed once
// direct    reads a small b in place
// stream    takes a few rows through a row-major b, once
// dots      takes a few rows along the columns of a transposed b
// screened  a search that first passes over an int8 sketch of the weights (steps/screen.h), and then uses dots
// panels    attention with a query in each lane: keys are read in place, and no softmax crosses lanes
// rows      attention by dot products along the width, for fewer queries than would fill the lanes
// expanded  turns quantized weights into floats as it goes
// rounded   multiplies quantized weights as integers, and so rounds x
enum class Method { kBlocks, kTiles, kPacked, kDirect, kStream, kDots, kScreened, kPanels, kRows, kExpanded, kRounded };
inline constexpr std::array kMethodNames{"blocks",   "tiles",  "packed", "direct",   "stream", "dots",
                                         "screened", "panels", "rows",   "expanded", "rounded"};

struct Variant {
  Method method;
  bool transposed = false;  // stream and dots serve a few columns as the transposed product
  Index depth = 0, columns = 0;
  Index threads = 0;

  bool packs() const { return method == Method::kPacked || method == Method::kScreened; }
  bool operator==(const Variant&) const = default;
};

// Whether weights may be packed. A pipeline's own are read only so, and their packed form then replaces them.
enum class Reuse { kFresh, kReused, kOwned };

struct Estimated {
  Variant variant;
  double seconds;
};

// Those within `margin` times the best estimate.
std::vector<Estimated> variants(const Target& target, const Problem& problem, Reuse reuse, double margin);
double estimate(const Target& target, const Problem& problem, const Variant& variant);
PlanWords plan(const Target& target, const Problem& problem, const Variant& variant);

// A matrix in panels, as shunter._backends.cpu.panels describes. Its numbers are the key of a packed form.
struct PanelForm {
  Index source_dtype, rows, columns, row_stride, column_stride;  // of the matrix that is packed
  Index held_dtype, terms, bias;                                 // what the panels hold
  Index width, depth;
  Index room;  // for columns
  Index is_sketch;
  Index taps = 1, tap_stride = 0;  // as in Factors

  Index bytes() const;
  bool operator==(const PanelForm&) const = default;
};

// For a variant that packs: the form that it reads, and the plan that makes that from the weights.
PanelForm packed_form(const Target& target, const Problem& problem, const Variant& variant);
PlanWords plan_packing(const Target& target, const PanelForm& form);

// Equal for calls that the same variant should suit: those whose main sizes round up to the same powers of two.
std::uint64_t bucket_of(const Problem& problem);

}  // namespace shunter
