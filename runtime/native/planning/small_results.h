// Plans for products with a small result, which tiles would serve badly: many short sums, or a few long ones.
#pragma once

#include "planning/matmul.h"

namespace shunter {

constexpr Index kFew = 16, kSmall = 32;
constexpr Index kDepth = 256;  // a tile's rows of a stay in L1, and a longer running sum could miss the accuracy bound

bool is_one_dot(const Target& target, const Factors& p);
// Whether the direct method is steps/small_products.cpp.
bool is_small(const Target& target, const Problem& problem, const Factors& p);
// A small result from a long mask, as in sums by cluster. It may be sparse; see steps/sparse_mask.h.
bool has_long_mask(const Factors& p);
// Where the result is small and k is long, memory sets the pace. It delivers whole rows several times as fast as
// pieces, so threads share k in place of the result.
bool shares_k(Index threads, const Factors& p, const Variant& variant);

// Neither applies the problem's program.
void plan_small(PlanWriter& plan, const Problem& problem, Factors p);
void plan_sharing_k(PlanWriter& plan, const Problem& problem, const Variant& variant, const Factors& p);

}  // namespace shunter
