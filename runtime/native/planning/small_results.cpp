#include "planning/small_results.h"

namespace shunter {
namespace {

void add_small_products(PlanWriter& plan, const Factors& p) {
  Strided all[] = {p.a, p.b, p.c};
  if (p.c.rank() == 2) insert_axis(all, 0, false);
  plan.add(StepKind::kSmall, plan.threads, all[2].shape.without_last(2), p.m(), p.n(), p.k(),
           is_one_dot(plan.target, p), all[0], all[1], all[2]);
}

// Divides k into about so many parts, which `multiply` gets as one more axis of the batch, and adds their results.
template <class Multiply>
void multiply_in_parts(PlanWriter& plan, const Problem& problem, const Factors& p, Index wanted, Multiply multiply) {
  constexpr Index kWholeLines = 16;
  const Index even = p.k() / wanted,
              length = even > kWholeLines && p.k() % wanted ? even / kWholeLines * kWholeLines : even;
  const Index parts = p.k() / length, rest = p.k() % length;
  const Strided sums = plan.temporary(p.c.dtype, Sizes{parts + (rest > 0)} + p.c.shape);
  const auto add_parts = [&](Index first, Index count, Index depth) {
    const auto cut = [&](Strided x, Index axis) {
      x.offset += first * length * x.strides[axis];
      x.shape[axis] = depth;
      return x.seen_as(Sizes{count} + x.shape, Sizes{length * x.strides[axis]} + x.strides);
    };
    Factors part = p;
    part.a = cut(p.a, -1);
    part.b = cut(p.b, -2);
    part.c = sums.seen_as(Sizes{count} + p.c.shape, sums.strides);
    part.c.offset += first * sums.strides[0];
    multiply(part);
  };
  add_parts(0, parts, length);
  if (rest) add_parts(parts, 1, rest);

  Problem sum = problem;
  sum.kind = Problem::Kind::kFold;
  sum.fold = kSum;
  sum.program.clear();
  sum.inputs = {sums};
  sum.outputs = {p.c};
  sum.shape = sums.shape;
  sum.axes = {0};
  plan_fold(plan, sum);
}

}  // namespace

bool is_one_dot(const Target& target, const Factors& p) {
  return p.n() == 1 && p.k() >= 2 * target.lanes(p.c.dtype) && p.a.strides[-1] == p.a.item() &&
         p.b.strides[-2] == p.b.item();
}

bool is_small(const Target& target, const Problem& problem, const Factors& p) {
  if (problem.kind != Problem::Kind::kMatmul || p.n() > kSmall) return false;
  if (p.k() <= kSmall) return p.count() > 1 || (p.m() > kFew && p.n() <= kFew / 2);
  if (p.m() > kFew || p.n() > kFew || p.a.dtype != p.c.dtype || p.b.dtype != p.c.dtype) return false;
  if (is_one_dot(target, p)) return p.m() == 1 || (p.count() > 1 && p.k() <= kDepth);
  return p.b.strides[-1] == p.b.item() && (p.count() > 1 || p.k() > kDepth);
}

bool has_long_mask(const Factors& p) {
  constexpr Index kMostRows = 512, kMostRowBytes = 4096;
  const bool of_floats = p.b.dtype == p.c.dtype && (p.c.dtype == kFloat32 || p.c.dtype == kFloat64);
  const bool is_small = p.a.rank() == 2 && p.m() <= kMostRows && p.n() * p.c.item() <= kMostRowBytes;
  return p.a.dtype == kBool && of_floats && p.b.strides[-1] == p.b.item() && is_small &&
         std::min(p.m(), p.n()) >= kFew && p.k() >= 32 * p.m();
}

void plan_small(PlanWriter& plan, const Problem& problem, Factors p) {
  if (p.a.dtype != p.c.dtype || p.b.dtype != p.c.dtype) {
    Problem converted = problem;
    for (Strided& x : std::span(converted.inputs).first(2)) {
      if (x.dtype != p.c.dtype) x = dense_copy(plan, x, p.c.dtype);
    }
    const Strided c = p.c;
    p = Factors(converted);
    p.c = c.densely(p.c.shape);
  }
  const Index longest = kDepth * (is_one_dot(plan.target, p) ? kDotChains * plan.target.lanes(p.c.dtype) : 1);
  if (p.k() <= longest) return add_small_products(plan, p);
  multiply_in_parts(plan, problem, p, round_up(divide_up(p.k(), longest), plan.threads),
                    [&](const Factors& part) { add_small_products(plan, part); });
}

bool shares_k(Index threads, const Factors& p, const Variant& variant) {
  if (variant.method == Method::kTiles && has_long_mask(p)) return true;
  const Index longer = std::max(p.m(), p.n()), most = variant.method == Method::kDots ? 4 * threads : 128;
  return threads > 1 && !variant.packs() && p.count() == 1 && longer <= most && p.k() >= 16 * kDepth;
}

void plan_sharing_k(PlanWriter& plan, const Problem& problem, const Variant& variant, const Factors& p) {
  Problem bare = problem;
  bare.program.clear();
  multiply_in_parts(plan, problem, p, std::min<Index>(2 * plan.threads, 16), [&](Factors part) {
    if (variant.transposed) part = part.transposed();
    Blocks blocks = task_blocks(plan.target, 1, bare, part, variant);
    if (path_of(variant) == Path::kTiles) blocks = {part.m(), part.n(), blocks.depth};
    plan.add(StepKind::kMatmul, std::min(plan.threads, part.count()),
             multiplier_fields(plan, bare, variant, part, blocks, {}), part.c);
  });
}

}  // namespace shunter
