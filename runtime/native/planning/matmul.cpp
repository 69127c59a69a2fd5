#include "planning/matmul.h"

#include <bit>
#include <cmath>

#include "planning/small_results.h"
#include "planning/tile_ops.h"

namespace shunter {
namespace {

constexpr Index kByteDepth = 1024, kStreamDepth = 8, kDotTermsForEachLane = 256;
constexpr Index kSmallestPackedBytes = 16 << 10, kLargestPackedForAMask = 8 << 20;
constexpr double kOpsToBeginAProduct = 400;    // of a batch, unless it is small
constexpr double kPackingCostInRows = 12;      // packing b takes about as long as multiplying it by this many rows
constexpr double kSlowFetchingCostInRows = 6;  // of packed panels, without a quick L3
constexpr double kSharedPanelSlowdown = 1.15;  // there, when several cores read the same ones
constexpr double kReadingCostInColumns = 6, kConvertingCostInColumns = 12, kTransposingCostInColumns = 24;  // of a
constexpr Index kRowsThatStayCached = 72;     // of the result, between blocks of k
constexpr Index kMostRowsThatWaitForB = 256;  // with more, fetching the next block of b costs more than waiting for it

Strided as_matrices(Strided x, bool transposed, Index vector_axis) {
  if (x.rank() == 1) {
    insert_axis({&x, 1}, 1 - vector_axis, true);
  } else if (transposed) {
    x = x.transposed();
  }
  return x;
}

Held held_in_panels(const Target& target, const Problem& problem, const Variant& variant = {Method::kTiles}) {
  const bool of_halves = problem.dtype == kFloat32 && problem.inputs[1].dtype == kFloat16;
  if (of_halves && variant.packs() && target.converts_halves()) return {kFloat16, 1};
  const bool of_bytes = problem.dtype == kInt32 && problem.inputs[0].dtype == kInt8 && problem.inputs[1].dtype == kInt8;
  return of_bytes ? Held{kInt8, target.byte_terms} : Held{problem.dtype, 1};
}

Index block_depth(const Target& target, const Problem& problem, Index k, const Variant& variant) {
  constexpr Index kWholeVectors = 16;  // Operands that are transposed on the way then have few ragged edges.
  if (variant.packs()) return even_step(k, variant.depth, held_in_panels(target, problem).terms);
  return even_step(k, variant.method == Method::kDirect ? kDepth : variant.depth, kWholeVectors);
}

// Whether each block of packed weights is fetched while the one before it is multiplied.
bool fetches_ahead(const Target& target, const Factors& p, const Variant& variant) {
  return variant.packs() && target.tile_rows < p.m() && p.m() <= kMostRowsThatWaitForB;
}

// 1, 2, 3, 4, 6, 8, 12 and so on, up to `most`, and `most` itself.
Sizes splits_up_to(Index most) {
  Sizes splits{1};
  for (Index power = 2; splits[-1] < most; power *= 2) {
    splits.push_back(std::min(power, most));
    if (power < most) splits.push_back(std::min(power / 2 * 3, most));
  }
  return splits;
}

// The division into tasks that should finish first. Each split of the rows packs b once more.
Blocks tile_blocks(const Target& target, Index threads, const Factors& p, const Variant& variant, Index depth) {
  const Index count = p.count(), m = p.m(), n = p.n(), width = target.panel_width(p.c.dtype);
  const bool is_direct = variant.method == Method::kDirect;
  const bool transposes = p.a.strides[-1] != p.a.item();
  const bool converts = p.has_patches || p.a.dtype != p.c.dtype || transposes;
  Index longest = is_direct ? n : variant.columns * (variant.depth / depth);
  if (transposes && !is_direct) longest = variant.columns * variant.depth / depth;  // each block transposes a again
  if (fetches_ahead(target, p, variant)) {
    longest = std::max(width, longest / 2);
  } else if (variant.packs() && m <= target.tile_rows) {
    longest *= 3;  // b is read once, so it need not fit L2, and longer streams are faster
  }
  // Wider vectors speed up the multiplying, but not the fetching.
  const Index wider = m > kFew ? std::max<Index>(1, target.vector_bytes / 32) : 1;
  const double a_cost = wider * (transposes ? kTransposingCostInColumns
                                 : converts ? kConvertingCostInColumns
                                            : kReadingCostInColumns);
  const double fetching_cost = target.has_quick_l3 || is_direct ? 2 : kSlowFetchingCostInRows;
  const double b_cost = wider * (variant.method == Method::kTiles ? kPackingCostInRows : fetching_cost);
  const double sharing = variant.packs() && !target.has_quick_l3 ? kSharedPanelSlowdown : 1;

  const auto finish_time = [&](Index rows, Index columns) {
    const Index down = divide_up(m, rows), across = divide_up(n, columns);
    const double task = (std::min(rows, m) + b_cost) * (std::min(columns, n) + a_cost);
    // The last blocks of a row or column may be short, and then threads do not go in step.
    const double share = count * (m + down * b_cost) * (n + across * a_cost) / threads;
    const double even = std::min(divide_up(count * down * across, threads) * task, share + task * (1 - 1.0 / threads));
    const double wait = 0.2 * task;  // for the last task, when threads differ in speed
    return (even + wait) * (across < threads ? sharing : 1);
  };

  const Index fewest = divide_up(n, longest);
  const Sizes splits = splits_up_to(threads > 1 ? 8 * threads : 1);
  Sizes across{fewest, round_up(fewest, threads)};
  for (Index parts : splits) {
    if (parts > fewest) across.push_back(parts);
  }
  std::ranges::sort(across);
  Blocks best{0, 0, depth};
  double best_time = INFINITY;
  for (Index down : splits) {
    for (Index parts : across) {
      const Index rows = round_up(divide_up(m, down), target.tile_rows), columns = round_up(divide_up(n, parts), width);
      const double time = finish_time(rows, columns);
      if (time >= best_time) continue;
      best = {rows, columns, depth};
      best_time = time;
    }
  }
  const bool crowds_l2 = static_cast<double>(best.rows) * best.columns * p.c.item() > target.l2_bytes / 4;
  // Each task may rewrite its block of an int8 b; see kernels/byte_runs.h.
  const bool can_reread_b = variant.packs() && target.has_quick_l3 && m > kMostRowsThatWaitForB && p.b.dtype != kInt8;
  if (can_reread_b && (p.k() > depth || converts) && crowds_l2) {
    best.rows = std::min(best.rows, even_step(m, kRowsThatStayCached, target.tile_rows));
  }
  return best;
}

Blocks few_row_blocks(const Target& target, Index threads, const Factors& p, Path path) {
  const Index shares = divide_up(threads, p.count()), lanes = target.lanes(p.c.dtype);
  if (path == Path::kDots) {
    const Index depth = even_step(p.k(), kDotTermsForEachLane * lanes, lanes);
    // Where k takes several blocks, b is read a few columns at a time so that each column is one stream.
    const Index longest = depth >= p.k() ? 1024 : 64;
    return {p.m(), even_step(p.n(), std::min(longest, divide_up(p.n(), shares)), 4), depth};
  }
  const Index longest = std::max<Index>(64, target.l1_bytes / 2 / (p.m() * p.c.item()));
  const Index parts = round_up(divide_up(p.n(), longest), shares);
  return {p.m(), round_up(divide_up(p.n(), parts), target.panel_width(p.c.dtype)), kStreamDepth};
}

// The problem's program as a pass of its own over the product.
void apply_program(PlanWriter& plan, const Problem& problem, const Strided& product) {
  if (problem.program.empty()) return;
  Operands operands{product};
  operands.insert(operands.end(), problem.inputs.begin() + 2, problem.inputs.end());
  Expression(plan, problem, std::move(operands)).store(problem.result());
}

}  // namespace

Path path_of(const Variant& variant) {
  return variant.method == Method::kDots     ? Path::kDots
         : variant.method == Method::kStream ? Path::kStream
                                             : Path::kTiles;
}

Factors::Factors(const Problem& problem) {
  Strided both[] = {as_matrices(problem.inputs[0], problem.transpose_a, 1),
                    as_matrices(problem.inputs[1], problem.transpose_b, 0)};
  const Sizes batch = problem.shape.part(0, std::max(both[0].rank(), both[1].rank()) - 2);
  for (Strided& x : both) {
    x = x.broadcast_to(batch + x.shape.last(2));
    for (Index axis : {-2, -1}) {
      if (x.shape[axis] == 1) x.strides[axis] = x.item();
    }
  }
  const bool has_batch = merge_axes(both, 0, batch.size());
  a = both[0];
  b = both[1];
  if (has_batch && b.strides[-3] == 0 && (a.shape[-2] == 1 || a.strides[-3] == a.shape[-2] * a.strides[-2])) {
    // Matrices of a that follow each other and meet one b are one taller matrix.
    if (a.shape[-2] == 1) a.strides[-2] = a.strides[-3];
    a.shape[-2] *= a.shape[-3];
    for (Sizes* list : {&a.shape, &a.strides, &b.shape, &b.strides}) *list = list->without_last(3) + list->last(2);
  }
  c = Strided{problem.result().slot, 0, problem.dtype}.densely(a.shape.without_last(1) + b.shape.last(1));
}

Factors Factors::transposed() const {
  Factors result = *this;
  result.a = b.transposed();
  result.b = a.transposed();
  result.c = c.transposed();
  return result;
}

Index even_step(Index size, Index longest, Index multiple) {
  return round_up(divide_up(size, divide_up(size, longest)), multiple);
}

Index columns_in_l2(const Target& target, Index column_bytes, Index width) {
  const double panels = std::min<Index>(target.l2_bytes, 1 << 20) / 2.0 / (column_bytes * width);
  return std::max<Index>(1, std::llrint(panels)) * width;
}

Index column_room(Index columns, Index width) {
  return round_up(round_up(columns, columns >= 4096 ? std::bit_floor<std::uint64_t>(columns) / 8 : 1), width);
}

// Only x86 takes a pair in one multiplication.
double byte_tile_cost(const Target& target, Held held) {
  if (held.terms == 4) return 0.25;
  return target.name == "sse2" ? 1.1 : target.name == "avx2" ? 0.7 : target.name == "avx512" ? 0.8 : 2;
}

Methods matmul_methods(const Target& target, const Problem& problem, const Factors& p, Reuse reuse) {
  // The dots' tile would have a single chain of sums.
  if (p.k() > kSmall && p.m() == 1 && is_one_dot(target, p) && is_small(target, problem, p)) return {{Method::kDirect}};
  Methods methods;
  methods.reserve(8);
  const auto add_for_few_rows = [&](Index few, Index many, const Strided& against, bool transposed) {
    if (few > std::min(kFew, many) || p.k() == 0 || p.has_patches) return;
    if (against.strides[-2] == against.item() || many == 1) {
      methods.push_back({Method::kDots, transposed});
    } else if (against.strides[-1] == against.item()) {
      methods.push_back({Method::kStream, transposed});
    }
  };
  add_for_few_rows(p.m(), p.n(), p.b, false);
  add_for_few_rows(p.n(), p.m(), p.a.transposed(), true);

  const Strided& b = p.b;
  const Index item = kItemSize[problem.dtype];
  // An empty batch has no matrix to pack.
  const double b_bytes = problem.inputs[1].size() ? static_cast<double>(p.k()) * p.n() * item : 0;
  const bool stays_cached = b.dtype == problem.dtype && b.strides[-1] == item && b_bytes <= target.l2_bytes / 4;
  if ((stays_cached && !p.has_patches) || is_small(target, problem, p)) methods.push_back({Method::kDirect});
  const DType held = held_in_panels(target, problem).dtype;
  const Index depth = held == kInt8 ? kByteDepth : kDepth, width = target.panel_width(problem.dtype);
  const Index columns = columns_in_l2(target, depth * kItemSize[held], width);
  const Index fewer = columns_in_l2(target, 2 * depth * kItemSize[held], width);
  methods.push_back({Method::kTiles, false, depth, columns});
  if (p.n() > columns / 2 && p.m() > kFew && fewer != columns) methods.push_back({Method::kTiles, false, depth, fewer});
  // One or two rows already read a transposed b at full speed, and packing it would double its memory.
  const bool reads_well = p.m() <= 2 && b.strides[-2] == b.item() && held != kInt8;
  const bool is_one_matrix = std::ranges::all_of(b.strides.without_last(2), [](Index stride) { return stride == 0; });
  // A sparse mask cannot use panels. Where b comes from memory anyway, a dense one gains little by them.
  const bool keeps_rows = has_long_mask(p) && b_bytes > kLargestPackedForAMask;
  const Variant packed{Method::kPacked, false, depth, columns};
  if (b_bytes < kSmallestPackedBytes || p.n() < 4 || !is_one_matrix || !p.taps || keeps_rows) return methods;
  if (reuse == Reuse::kOwned && p.n() >= width) return {packed};
  if (reuse != Reuse::kFresh && !reads_well) methods.push_back(packed);
  return methods;
}

Work matmul_work(const Target& target, const Problem& problem, const Factors& p, const Variant& variant) {
  const Index m = variant.transposed ? p.n() : p.m(), n = variant.transposed ? p.m() : p.n(), k = p.k();
  const Index lanes = target.lanes(problem.dtype), vectors = divide_up(n, lanes);
  double ops, cost = 1 + !target.has_fused_multiply_add() + 2 * (problem.dtype == kInt32 || problem.dtype == kInt64);
  double overhead = (p.count() - 1) * kOpsToBeginAProduct;
  if (variant.method == Method::kDirect && is_small(target, problem, p)) {
    const double gathering = n > 1 && p.b.strides[-1] != p.b.item() ? 2 * k * n : 0;
    ops = 20 + gathering + (is_one_dot(target, p) ? m * (divide_up(k, lanes) + 8) : (m + 2.0) * vectors * k);
    overhead = 0;
  } else if (variant.method == Method::kDots) {
    ops = (m * 1.25 + 0.5) * n * (divide_up(k, lanes) + 8);
  } else if (variant.method == Method::kStream) {
    ops = (m * 1.5 + 0.5) * vectors * k + 400;
  } else if (variant.method == Method::kDirect) {
    ops = (m * (static_cast<double>(k) * n * p.c.item() <= target.l1_bytes ? 1.0 : 1.12) + 1) * vectors * k;
  } else {
    ops = (m + (variant.packs() ? 0.5 : kPackingCostInRows)) * vectors * k;
    if (const Held held = held_in_panels(target, problem); held.dtype == kInt8) cost = byte_tile_cost(target, held);
  }
  const double after_the_product = std::max(0.0, problem.flops - 2.0 * p.c.size() * k);
  return {p.count() * ops * cost + std::max(0.0, overhead) + after_the_product / lanes, problem.bytes};
}

Blocks task_blocks(const Target& target, Index threads, const Problem& problem, const Factors& p,
                   const Variant& variant) {
  if (path_of(variant) != Path::kTiles) return few_row_blocks(target, threads, p, path_of(variant));
  return tile_blocks(target, threads, p, variant, block_depth(target, problem, p.k(), variant));
}

std::optional<Fields> epilogue_fields(PlanWriter& plan, const Problem& problem, const Strided& c,
                                      std::span<const Strided> extras, Blocks blocks, bool transposed) {
  if (problem.program.empty()) return std::nullopt;
  Operands operands{stored_value(c.dtype)};
  operands.insert(operands.end(), extras.begin(), extras.end());
  Expression expression(plan, problem, std::move(operands));
  Operands buffers = expression.buffers();
  Sizes in_memory = Sizes::counting(c.rank());  // the order of c's axes
  if (transposed) in_memory = last_two_swapped(in_memory);
  if (problem.groups > 1) in_memory = {1, 0, 2};
  for (Strided& x : buffers) {
    x = reshape_or_copy(plan, x.broadcast_to(problem.shape), c.permuted(in_memory).shape).permuted(inverse(in_memory));
  }
  const Index n = c.shape[-1];
  const bool has_whole_rows = problem.kind != Problem::Kind::kSearch && blocks.columns >= n && c.is_dense();
  return expression.within_step(buffers, c.shape, c.dtype, has_whole_rows ? n : 0, !transposed);
}

Fields multiplier_fields(PlanWriter& plan, const Problem& problem, const Variant& variant, const Factors& p,
                         Blocks blocks, std::span<const Strided> extras, const std::optional<Fields>& patches) {
  const DType dtype = p.c.dtype;
  TileOps tile_ops;
  std::optional<Fields> epilogue;
  // A sparse mask's rows and a search's scores do not all come from tiles.
  const bool is_all_tiles =
      path_of(variant) == Path::kTiles && p.a.dtype != kBool && problem.kind != Problem::Kind::kSearch;
  if (!problem.program.empty() && is_all_tiles && dtype == kFloat32 && problem.groups <= 1) {
    Problem rest = problem;
    Operands operands(extras.begin(), extras.end());
    tile_ops.take_from(rest, operands, p.c);
    epilogue = epilogue_fields(plan, rest, p.c, operands, blocks);
  } else {
    epilogue = epilogue_fields(plan, problem, p.c, extras, blocks, variant.transposed);
  }
  Fields fields;
  fields.add(static_cast<Index>(path_of(variant)), p.c.shape.without_last(2), p.m(), p.n(), p.k(), blocks.rows,
             blocks.columns, blocks.depth, dtype, p.a, p.b, epilogue);
  if (path_of(variant) != Path::kTiles) return fields;
  const bool is_direct = variant.method == Method::kDirect;
  const Packing packing = is_direct ? Packing::kNone : variant.packs() ? Packing::kAhead : Packing::kHere;
  const Held held = is_direct ? Held{dtype, 1} : held_in_panels(plan.target, problem, variant);
  fields.add(static_cast<Index>(packing), held.dtype, held.terms, column_room(p.n(), plan.target.panel_width(dtype)),
             fetches_ahead(plan.target, p, variant), patches, tile_ops.bias, tile_ops.residual, tile_ops.rectifies);
  return fields;
}

void plan_matmul(PlanWriter& plan, const Problem& problem, const Variant& variant) {
  const Strided& out = problem.result();
  Factors p = *problem.factors;
  if (!out.size() || !p.k()) return copy(plan, constant(out.dtype, 0), out);
  const Strided c = out.dtype == problem.dtype ? out : plan.temporary(problem.dtype, out.shape);
  p.c = c.densely(p.c.shape);
  if (variant.method == Method::kDirect && is_small(plan.target, problem, p)) {
    plan_small(plan, problem, p);
    apply_program(plan, problem, c);
  } else if (shares_k(plan.threads, p, variant)) {
    plan_sharing_k(plan, problem, variant, p);
    apply_program(plan, problem, c);
  } else {
    if (variant.transposed) p = p.transposed();
    const Blocks blocks = task_blocks(plan.target, plan.threads, problem, p, variant);
    const Fields fields = multiplier_fields(plan, problem, variant, p, blocks, std::span(problem.inputs).subspan(2));
    plan.add(StepKind::kMatmul, plan.threads, fields, p.c);
  }
  if (c.dtype != out.dtype) copy(plan, c, out);
}

PanelForm panel_form(const Target& target, const Problem& problem, const Variant& variant) {
  const Factors& p = *problem.factors;
  const Held held = held_in_panels(target, problem, variant);
  const Index width = target.panel_width(problem.dtype);
  return {.source_dtype = p.b.dtype,
          .rows = p.k(),
          .columns = p.n(),
          .row_stride = p.b.strides[-2],
          .column_stride = p.b.strides[-1],
          .held_dtype = held.dtype,
          .terms = held.terms,
          .bias = held.terms == 4 ? target.quad_bias : 0,
          .width = width,
          .depth = block_depth(target, problem, p.k(), variant),
          .room = column_room(p.n(), width),
          .is_sketch = false,
          .taps = p.taps,
          .tap_stride = p.tap_stride};
}

}  // namespace shunter
