// Plans for matmul and for search: which path, what blocks, and how threads share the result.
#pragma once

#include "planning/kinds.h"
#include "steps/multiplier.h"
#include "steps/panels.h"

namespace shunter {

struct Blocks {
  Index rows, columns, depth;
};

Path path_of(const Variant& variant);
// A step of at most about `longest` that leaves no short last block.
Index even_step(Index size, Index longest, Index multiple);
// Whole panels that fill about half of L2.
Index columns_in_l2(const Target& target, Index column_bytes, Index width);
// A large form has up to an eighth more room, so that columns can be appended without moving its blocks.
Index column_room(Index columns, Index width);
// Against a float32 tile's.
double byte_tile_cost(const Target& target, Held held);
Blocks task_blocks(const Target& target, Index threads, const Problem& problem, const Factors& p, const Variant&);
// The problem's program, if it has one, as it is applied to blocks of c.
std::optional<Fields> epilogue_fields(PlanWriter& plan, const Problem& problem, const Strided& c,
                                      std::span<const Strided> extras, Blocks blocks, bool transposed = false);
// The fields of steps/multiplier.h. `extras` are the operands of the problem's epilogue.
Fields multiplier_fields(PlanWriter& plan, const Problem& problem, const Variant& variant, const Factors& p,
                         Blocks blocks, std::span<const Strided> extras, const std::optional<Fields>& patches = {});

Methods matmul_methods(const Target& target, const Problem& problem, const Factors& p, Reuse reuse);
Work matmul_work(const Target& target, const Problem& problem, const Factors& p, const Variant& variant);
void plan_matmul(PlanWriter& plan, const Problem& problem, const Variant& variant);
PanelForm panel_form(const Target& target, const Problem& problem, const Variant& variant);

Methods search_methods(const Target& target, const Problem& problem, const Factors& p, Reuse reuse);
// Why a search cannot be screened, even if its table is reused. Empty if it can.
std::string screening_obstacle(const Problem& problem);
Work screened_work(const Target& target, const Problem& problem, const Factors& p);
void plan_search(PlanWriter& plan, const Problem& problem, const Variant& variant);
PanelForm sketch_form(const Target& target, const Factors& p);

}  // namespace shunter
