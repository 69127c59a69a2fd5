// Plans for matmul and for search: which path, what blocks, and how threads share the result.
#pragma once

#include "planning/kinds.h"
#include "steps/panels.h"

namespace shunter {

// c[batch..., m, n] = a[batch..., m, k] @ b[batch..., k, n], over the fewest batch axes.
// An axis of size 1 has the stride of one element, so that it counts as contiguous.
struct Factors {
  explicit Factors(const Problem& problem);

  Index count() const { return c.shape.without_last(2).product(); }
  Index m() const { return c.shape[-2]; }
  Index n() const { return c.shape[-1]; }
  Index k() const { return a.shape[-1]; }
  Factors transposed() const;

  Strided a, b, c;
};

struct Blocks {
  Index rows, columns, depth;
};

// Whole panels that fill about half of L2.
Index columns_in_l2(const Target& target, Index column_bytes, Index width);
// A large form has up to an eighth more room, so that columns can be appended without moving its blocks.
Index column_room(Index columns, Index width);
// Against a float32 tile's.
double byte_tile_cost(const Target& target, Held held);
Blocks task_blocks(const Target& target, Index threads, const Problem& problem, const Factors& p, const Variant&);
// The fields of steps/multiplier.h. `extras` are the operands of the problem's epilogue.
Fields multiplier_fields(PlanWriter& plan, const Problem& problem, const Variant& variant, const Factors& p,
                         Blocks blocks, std::span<const Strided> extras);

Methods matmul_methods(const Target& target, const Problem& problem, const Factors& p, bool reused);
Work matmul_work(const Target& target, const Problem& problem, const Factors& p, const Variant& variant);
void plan_matmul(PlanWriter& plan, const Problem& problem, const Variant& variant);
PanelForm panel_form(const Target& target, const Problem& problem, const Variant& variant);

Methods search_methods(const Target& target, const Problem& problem, const Factors& p, bool reused);
Work screened_work(const Target& target, const Problem& problem, const Factors& p);
void plan_search(PlanWriter& plan, const Problem& problem, const Variant& variant);
PanelForm sketch_form(const Target& target, const Factors& p);

}  // namespace shunter
