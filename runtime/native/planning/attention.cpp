// Plans for attention: which path, what blocks, and how threads share the queries and the keys.
#include <bit>
#include <cmath>
#include <numeric>

#include "planning/kinds.h"

namespace shunter {
namespace {

constexpr Index kFewestBlockKeys = 64, kMostBlockKeys = 192;  // a longer running sum could miss the accuracy bound
constexpr Index kMostBlockBytes = 1 << 20;                    // of a task's queries and sums
constexpr Index kMostBlockQueries = 256;
constexpr Index kQueriesWorthPacking = 48;  // for the values
constexpr Index kReadingCostInQueries = 6;  // fetching and packing a block of keys and values
constexpr Index kFewestKeysInAPart = 256;
constexpr double kSoftmaxOps = 12;  // for each vector of scores

// q, k, v, the mask if there is one, and the output, as matrices over the same few batch axes.
struct Attention {
  explicit Attention(const Problem& problem) : all(problem.inputs) {
    all.push_back(problem.result());
    group_heads();
    const Sizes batch = all.back().shape.without_last(2), scores{q().shape[-2], k().shape[-2]};
    for (Strided& x : std::span(all).first(problem.inputs.size())) {
      x = x.broadcast_to(batch + (&x - all.data() < 3 ? x.shape.last(2) : scores));
      if (x.shape[-1] == 1) x.strides[-1] = x.item();  // rows of one element count as contiguous
    }
    merge_axes(all, 0, batch.size());
    is_causal = problem.causal && problem.diagonal + 1 < keys();  // Otherwise even the first query sees every key.
    if (queries() != 1 || q().rank() == 2 || k().strides[-3] || v().strides[-3] || is_causal) return;
    // Heads of one query that share their keys and values are queries of one head, which reads those once.
    for (Strided& x : all) {
      x = x.with_axis_last(x.rank() - (&x == &k() || &x == &v() ? 3 : 2));
      x.shape.pop_back();
      x.strides.pop_back();
    }
  }

  const Strided& q() const { return all[0]; }
  const Strided& k() const { return all[1]; }
  const Strided& v() const { return all[2]; }
  Sizes batch() const { return q().shape.without_last(2); }
  Index queries() const { return q().shape[-2]; }
  Index keys() const { return v().shape[-2]; }
  Index width() const { return q().shape[-1]; }
  Index value_width() const { return v().shape[-1]; }

  Operands all;
  bool is_causal;

 private:
  // Where neighbouring heads of q share one of k and v, the heads become two axes, and those two broadcast.
  void group_heads() {
    const auto heads_of = [](const Strided& x) { return x.rank() > 2 ? x.shape[-3] : 1; };
    const Index heads = heads_of(all.back()), shared = std::max(heads_of(k()), heads_of(v()));
    if (shared == 1 || shared >= heads) return;
    for (Strided& x : all) {
      if (x.rank() < 3) continue;
      const Index inner = x.shape[-3] == heads ? heads / shared : 1;
      x = x.seen_as(x.shape.without_last(3) + Sizes{x.shape[-3] / inner, inner} + x.shape.last(2),
                    x.strides.without_last(3) + Sizes{x.strides[-3] * inner} + x.strides.last(3));
    }
  }
};

// The division into tasks that should finish first. Each task reads the keys and values once more.
Index best_block_queries(Index count, Index queries, Index longest, Index panel, Index threads, bool causal) {
  Index best = panel;
  double best_time = INFINITY;
  for (Index block = panel; block <= round_up(std::min(queries, longest), panel); block += panel) {
    // The fraction stands for the wait for the last task, which is longer where tasks differ in length.
    const double rounds = divide_up(count * divide_up(queries, block), threads) + (causal ? 0.5 : 0.2) * (threads > 1);
    const double time = rounds * (std::min(block, queries) + kReadingCostInQueries);
    if (time >= best_time) continue;
    best = block;
    best_time = time;
  }
  return best;
}

// A panel of scores and one of values stay in L1, and the keys and values in L2.
Index most_block_keys(const Target& target, Index panel_bytes, Index row_bytes) {
  const Index fitting = std::min(target.l1_bytes * 3 / 4 / (2 * panel_bytes), target.l2_bytes / row_bytes);
  return std::clamp(fitting / 16 * 16, kFewestBlockKeys, kMostBlockKeys);
}

}  // namespace

Methods attention_methods(const Target& target, const Problem& problem) {
  if (Attention(problem).queries() > target.lanes(problem.dtype)) return {{Method::kPanels}};
  return {{Method::kPanels}, {Method::kRows}};
}

Work attention_work(const Target& target, const Problem& problem, const Variant& variant) {
  const Attention a(problem);
  const Index lanes = target.lanes(problem.dtype);
  const double queries = a.queries();
  const double idle = round_up(a.queries(), lanes) / std::max(1.0, queries);
  const double scoring = variant.method == Method::kRows ? 1.25 * divide_up(a.width(), lanes) + 3
                                                         : idle * (a.width() + kSoftmaxOps) / lanes;
  const double for_each_pair =
      (target.has_fused_multiply_add() ? 1 : 2) * (scoring + divide_up(a.value_width(), lanes));
  const double for_each_query = 4.0 * (a.width() + a.value_width()) / lanes + 20;
  const double pairs = problem.flops / (2 * std::max<Index>(1, a.width() + a.value_width()));
  return {pairs * for_each_pair + a.batch().product() * (queries * for_each_query + 400), problem.bytes};
}

void plan_attention(PlanWriter& plan, const Problem& problem, const Variant& variant) {
  if (!problem.result().size() || !problem.inputs[1].shape[-2]) {
    return copy(plan, constant(problem.result().dtype, 0), problem.result());
  }
  const Attention a(problem);
  const Target& target = plan.target;
  const DType dtype = problem.dtype;
  const bool by_rows = variant.method == Method::kRows;
  const Index count = a.batch().product();
  const Index keys = a.is_causal ? std::min(a.keys(), problem.diagonal + a.queries()) : a.keys();
  // As in kernels/attention.h.
  const Index panel = target.tile_vectors == 3 && !by_rows ? 4 * target.lanes(dtype) : target.panel_width(dtype);
  const Index row_bytes = (a.width() + a.value_width()) * kItemSize[dtype];
  const Index longest = std::max(panel, std::min(kMostBlockQueries, kMostBlockBytes / row_bytes));
  const Index block_queries = best_block_queries(count, a.queries(), longest, panel, plan.threads, a.is_causal);
  const Index block_keys = std::min(keys, most_block_keys(target, panel * kItemSize[dtype], row_bytes));
  // Too few queries to keep the threads busy: they share the keys too.
  const Index tasks = count * divide_up(a.queries(), block_queries);
  const Index parts = tasks < 2 * plan.threads ? plan.threads / std::gcd(tasks, plan.threads) : 1;
  const Index part_keys = round_up(std::max(kFewestKeysInAPart, divide_up(keys, parts)), block_keys);

  const double usual_scale = std::pow(static_cast<double>(std::max<Index>(1, a.width())), -0.5);
  const Index scale_bits = problem.has_number ? problem.number_bits : std::bit_cast<Index>(usual_scale);
  plan.add(StepKind::kAttention, plan.threads, by_rows, block_queries >= kQueriesWorthPacking, a.is_causal,
           problem.diagonal, scale_bits, dtype, a.batch(), a.queries(), keys, a.width(), a.value_width(), block_queries,
           block_keys, part_keys, a.q(), a.k(), a.v(), a.all.back(),
           a.all.size() > 4 ? std::optional(a.all[3]) : std::nullopt);
}

}  // namespace shunter
