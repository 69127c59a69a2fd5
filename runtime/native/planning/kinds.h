// What each kind of problem gives the planner.
#pragma once

#include "planning/expression.h"
#include "planning/planner.h"

namespace shunter {

struct Work {
  double vector_ops, moved_bytes;
};

// Variants without a thread count.
using Methods = std::vector<Variant>;

void plan_fold(PlanWriter& plan, const Problem& problem);
void plan_best(PlanWriter& plan, const Problem& problem);
void plan_select(PlanWriter& plan, const Problem& problem);
void plan_softmax(PlanWriter& plan, const Problem& problem);
void plan_norm(PlanWriter& plan, const Problem& problem);
void plan_take(PlanWriter& plan, const Problem& problem);
void plan_gather(PlanWriter& plan, const Problem& problem);
void plan_scatter(PlanWriter& plan, const Problem& problem);
void plan_nonzero(PlanWriter& plan, const Problem& problem);
void plan_concat(PlanWriter& plan, const Problem& problem);
void plan_pad(PlanWriter& plan, const Problem& problem);
void plan_scan(PlanWriter& plan, const Problem& problem);
void plan_windows(PlanWriter& plan, const Problem& problem, const Variant& variant);
void plan_bisect(PlanWriter& plan, const Problem& problem);
void plan_sort(PlanWriter& plan, const Problem& problem);

bool selects_by_sorting(const Problem& problem);
void plan_sorted_select(PlanWriter& plan, const Problem& problem);

// Into a dense `out`. kNoIndex gives the fill's bits, if there are any.
void take_along_axis(PlanWriter& plan, const Strided& x, const Strided& indices, Index axis, const Strided& out,
                     std::optional<Index> fill);

// The fields of steps/shortlist.h.
Fields ranking_fields(const Problem& problem, Index length);

Methods quantized_methods(const Target& target, const Problem& problem);
Work quantized_work(const Target& target, const Problem& problem, const Variant& variant);
void plan_quantized(PlanWriter& plan, const Problem& problem, const Variant& variant);

Methods attention_methods(const Target& target, const Problem& problem);
Work attention_work(const Target& target, const Problem& problem, const Variant& variant);
void plan_attention(PlanWriter& plan, const Problem& problem, const Variant& variant);

}  // namespace shunter
