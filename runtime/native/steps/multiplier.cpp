// Cache blocking for matmul. Operands of other dtypes are converted a block at a time.
#include "steps/multiplier.h"

#include <optional>

#include "steps/panels.h"
#include "steps/sparse_mask.h"
#include "steps/windows.h"

namespace shunter {
namespace {

// Rounding error grows with the length of one running sum; this many terms keep float32 within its bound.
constexpr Index kLongestSum = 512;

class BlockedMultiplier : public Multiplier, protected Panels {
 public:
  BlockedMultiplier(const KernelTable& table, Words& words)
      : Multiplier(words),
        Panels(table),
        a(words),
        b(words),
        epilogue(read_optional_program(table, words)),
        item(kItemSize[dtype]),
        numeric(table.numeric[dtype]) {}

  void multiply(Run& run, const Block& block, Matrix c, char* scratch) const final {
    if (epilogue) epilogue->begin(scratch);
    compute({corner_of(a.matrix(run, batch, block.outer), block.row, 0),
             corner_of(b.matrix(run, batch, block.outer), 0, block.column), c, block, run, scratch},
            scratch + epilogue_bytes());
  }

  Index scratch_bytes() const final { return round_up(epilogue_bytes() + work_bytes, kScratchAlignment); }

 protected:
  struct Task {
    Matrix a, b, c;
    Block block;
    Run& run;
    char* epilogue_scratch;
  };

  virtual void compute(const Task& task, char* scratch) const = 0;

  // For rows of the task whose sums are complete, while they are still in the cache.
  void finish(const Task& task, Index row, Index rows) const {
    if (!epilogue) return;
    const Block part{task.block.outer, task.block.row + row, task.block.column, rows, task.block.columns};
    epilogue->compute(task.run, part, corner_of(task.c, row, 0), task.epilogue_scratch);
  }

  // Tiles read whole vectors, so where b's rows end inside one, its last panel is packed into `edge`.
  void multiply_in_place(Product p, Matrix block, char* edge) const {
    const Index width = panel_width(dtype), columns = p.columns;
    p.b = block.data;
    p.b_stride = elements(block.row_stride);
    p.panel_stride = width;
    if (columns % lanes(dtype) != 0) p.columns -= columns % width;
    if (p.columns > 0) numeric.multiply_tiles(p);
    if (p.columns == columns) return;
    numeric.pack_panels(edge, corner_of(block, 0, p.columns), p.depth, columns - p.columns);
    p.c = static_cast<char*>(p.c) + p.columns * item;
    if (p.bias) p.bias += p.columns;
    if (p.residual) p.residual += p.columns;
    p.columns = columns - p.columns;
    p.b = edge;
    p.b_stride = width;
    numeric.multiply_tiles(p);
  }

  Index edge_bytes() const { return round_up(block_depth * panel_width(dtype) * item, kScratchAlignment); }
  Index elements(Index bytes) const { return item == 4 ? bytes / 4 : bytes / 8; }

  const Operand a, b;
  const std::unique_ptr<BlockProgram> epilogue;
  const Index item;
  const NumericKernels& numeric;
  Index work_bytes = 0;

 private:
  Index epilogue_bytes() const { return epilogue ? round_up(epilogue->scratch_bytes(), kScratchAlignment) : 0; }
};

// The general path: a block of b stays in L2 while all the task's rows of a pass over it.
class TiledMatmul final : public BlockedMultiplier {
 public:
  TiledMatmul(const KernelTable& table, Words& words)
      : BlockedMultiplier(table, words),
        packing_(static_cast<Packing>(words.next())),
        held_(Held::read(words)),
        column_room_(words.next()),
        fetches_ahead_(words.next()),
        width_(panel_width(dtype)) {
    if (words.next()) patches_.emplace(words);
    if (words.next()) bias_.emplace(words);
    if (words.next()) residual_.emplace(words);
    rectifies_ = words.next();
    const Index packed_bytes = round_up(block_columns, width_) * held_.column_bytes(block_depth);
    panel_bytes_ = packing_ == Packing::kHere   ? round_up(packed_bytes, kScratchAlignment)
                   : packing_ == Packing::kNone ? edge_bytes()
                                                : 0;
    if (held_.terms == 2 && kernels.bytes.runs[0].rewrite && std::min(m, block_rows) >= kFewestRowsForRuns) {
      rewritten_bytes_ = (divide_up(block_columns, width_) * divide_up(block_depth, 16) + 2) * kRunBytes;
    } else if (held_.dtype == kFloat16 && std::min(m, block_rows) >= kFewestRowsToWiden) {
      rewritten_bytes_ = round_up(block_columns, width_) * block_depth * item;
    }
    const Index staged_rows = std::min(block_rows, kStagedRows);
    const Index a_bytes =
        held_.dtype == kInt8 ? staged_rows * byte_row_stride() : staging_bytes(a, dtype, staged_rows, block_depth);
    rows_at_once_ = patches_ ? kFinishedRows : a_bytes ? kStagedRows : std::min(block_rows, kMostRowsAtOnce);
    patch_bytes_ = patches_ ? rows_at_once_ * patch_stride() : 0;
    work_bytes = panel_bytes_ + rewritten_bytes_ +
                 std::max(patch_bytes_ + a_bytes, conversion_bytes(b, held_.dtype, block_depth, block_columns));
    if (packing_ != Packing::kAhead && SparseMask::suits(a, b, dtype, m, n)) {
      sparse_.emplace(table, dtype, std::min(block_rows, kMostRowsAtOnce), block_columns, block_depth);
      work_bytes = std::max(work_bytes, sparse_->scratch_bytes());
    }
  }

 private:
  static constexpr Index kStagedRows = 48;  // whole tiles and whole cache lines on every instruction set
  static constexpr Index kMostRowsAtOnce = 100 * kStagedRows;  // so that a cancelled run ends soon
  static constexpr Index kFinishedRows = 24;
  static constexpr Index kFewestRowsForRuns = 10;  // with fewer, rewriting the panels costs more than it saves
  static constexpr Index kFewestRowsToWiden = 48;  // likewise, where tiles would convert float16 again for each row
  static constexpr Held kQuads{kInt8, 4};

  void compute(const Task& task, char* scratch) const override {
    char *rewritten = scratch + panel_bytes_, *staging = rewritten + rewritten_bytes_;
    for (Index first = 0; first < k && !(first && task.run.cancelled); first += block_depth) {
      const Index depth = std::min(block_depth, k - first);
      const Matrix block = corner_of(task.b, first, 0);
      const bool last = first + depth == k;
      const Index done = sparse_ ? add_marked_rows(task, first, depth, scratch) : 0;
      if (done == task.block.rows) continue;
      if (packing_ == Packing::kHere) pack(scratch, b, block, held_, depth, task.block.columns, staging);
      const char* panels =
          packing_ == Packing::kAhead ? packed_block(task.run, first, task.block.column).data() : scratch;
      const bool is_widened = rewritten_bytes_ && held_.dtype == kFloat16;
      if (const void* halves = panels; is_widened) {
        kernels.elementwise[kFloat32].by_dtype[kFloat16](rewritten, &halves,
                                                         round_up(task.block.columns, width_) * depth);
      }
      const ByteTiles* runs = rewrite_as_runs(rewritten, panels, depth, task.block.columns);
      const ByteTiles& bytes = runs ? *runs : byte_tiles(held_);
      const auto multiply_tiles = held_.dtype == kInt8                     ? bytes.multiply_tiles
                                  : held_.dtype == kFloat16 && !is_widened ? kernels.halves.multiply_tiles
                                                                           : numeric.multiply_tiles;
      const Index steps = (runs ? kQuads : held_).steps(depth);
      const std::span<const char> next = fetches_ahead_ ? block_after(task, first) : std::span<const char>{};
      const Index rows_at_once = last && epilogue ? std::min(rows_at_once_, kFinishedRows) : rows_at_once_;
      for (Index row = done, rows; row < task.block.rows; row += rows) {
        if (row > 0 && row % kMostRowsAtOnce == 0 && task.run.cancelled) return;
        rows = std::min(rows_at_once, task.block.rows - row);
        // A thin last tile would be slow, so it is left another tile's rows to share.
        if (const Index after = task.block.rows - row - rows; 0 < after && after <= kernels.tile_rows / 2) {
          rows -= kernels.tile_rows;
        }
        const Matrix left = left_rows(task, row, rows, first, depth, bytes, staging);
        Product p{left.data,
                  elements(left.row_stride),
                  runs || is_widened ? rewritten : panels,
                  width_,
                  width_ * steps,
                  corner_of(task.c, row, 0).data,
                  elements(task.c.row_stride),
                  1,
                  rows,
                  task.block.columns,
                  steps,
                  first > 0};
        if (!next.empty()) {
          p.upcoming = next.data() + std::ssize(next) * row / task.block.rows;
          p.upcoming_bytes = std::ssize(next) * rows / task.block.rows;
        }
        if (last) finish_in_tiles(p, task, row);
        if (packing_ == Packing::kNone) {
          multiply_in_place(p, block, scratch);
        } else {
          multiply_tiles(p);
        }
        if (last) finish(task, row, rows);
      }
    }
  }

  // Gives the tiles that read what it wrote, if any can.
  const ByteTiles* rewrite_as_runs(char* to, const char* panels, Index depth, Index columns) const {
    if (!rewritten_bytes_ || held_.dtype != kInt8) return nullptr;
    for (const RunTiles& runs : kernels.bytes.runs) {
      if (runs.rewrite(to, panels, held_.steps(depth), columns)) return &runs.tiles;
    }
    return nullptr;
  }

  void finish_in_tiles(Product& p, const Task& task, Index row) const {
    const auto place_in = [&](const Operand& x) {
      const Matrix whole = x.matrix(task.run, batch, task.block.outer);
      return reinterpret_cast<const float*>(corner_of(whole, task.block.row + row, task.block.column).data);
    };
    if (bias_) p.bias = place_in(*bias_);
    if (residual_) p.residual = place_in(*residual_);
    p.rectifies = rectifies_;
  }

  // Gives how many of the task's rows it has done.
  Index add_marked_rows(const Task& task, Index first, Index depth, char* scratch) const {
    Index row = 0;
    while (row < task.block.rows && !task.run.cancelled) {
      const Index rows = std::min(kMostRowsAtOnce, task.block.rows - row);
      if (!sparse_->multiply(corner_of(task.a, row, first), corner_of(task.b, first, 0), corner_of(task.c, row, 0),
                             rows, task.block.columns, depth, first > 0, scratch)) {
        break;
      }
      if (first + depth == k) finish(task, row, rows);
      row += rows;
    }
    return row;
  }

  Matrix left_rows(const Task& task, Index row, Index rows, Index first, Index depth, const ByteTiles& bytes,
                   char* staging) const {
    const Matrix block = patches_ ? Matrix{staging, patch_stride(), kItemSize[a.dtype]} : corner_of(task.a, row, first);
    if (patches_) patches_->gather(kernels, block, task.a.data, task.block.row + row, rows, first, depth);
    staging += patch_bytes_;
    if (held_.dtype != kInt8) return contiguous_rows(block, a.dtype, dtype, rows, depth, staging);
    const Matrix staged{staging, byte_row_stride(), item};
    bytes.stage_rows(staged, block, rows, depth);
    return staged;
  }

  Index patch_stride() const {
    return round_up(block_depth * kItemSize[a.dtype], kScratchAlignment) | kScratchAlignment;
  }

  Index byte_row_stride() const {
    return round_up(held_.steps(block_depth) * item, kScratchAlignment) + kScratchAlignment;
  }

  std::span<const char> packed_block(const Run& run, Index first, Index column) const {
    const Index bytes = held_.column_bytes(std::min(block_depth, k - first));
    const char* start = b.start(run) + first * column_room_ * kItemSize[held_.dtype] + column * bytes;
    return {start, start + std::min(block_columns, n - column) * bytes};
  }

  // A thread's next task is as a rule the one beside this.
  std::span<const char> block_after(const Task& task, Index first) const {
    if (first + block_depth < k) return packed_block(task.run, first + block_depth, task.block.column);
    const Index column = task.block.column + block_columns;
    return column < n ? packed_block(task.run, 0, column) : std::span<const char>{};
  }

  Packing packing_;
  Held held_;
  Index column_room_;  // of a b that was packed ahead
  bool fetches_ahead_;
  Index width_, panel_bytes_, patch_bytes_, rows_at_once_;
  Index rewritten_bytes_ = 0;
  std::optional<Patches> patches_;
  std::optional<SparseMask> sparse_;
  std::optional<Operand> bias_, residual_;  // these come before the epilogue
  bool rectifies_;
};

// A few rows against a row-major b that is read once: a few of its rows at a time, from left to right.
class StreamedMatmul final : public BlockedMultiplier {
 public:
  StreamedMatmul(const KernelTable& table, Words& words)
      : BlockedMultiplier(table, words),
        sum_stride_(round_up(block_columns * item, kScratchAlignment) + kScratchAlignment),
        a_bytes_(staging_bytes(a, dtype, block_rows, kLongestSum)) {
    work_bytes =
        2 * block_rows * sum_stride_ + a_bytes_ + edge_bytes() + staging_bytes(b, dtype, block_depth, block_columns);
  }

 private:
  void compute(const Task& task, char* scratch) const override {
    const Index sum_bytes = block_rows * sum_stride_;
    char *total = scratch, *part = total + sum_bytes, *a_staging = part + sum_bytes;
    char *edge = a_staging + a_bytes_, *b_staging = edge + edge_bytes();
    for (Index start = 0; start < k; start += kLongestSum) {
      if (start > 0 && task.run.cancelled) return;
      const Index length = std::min(kLongestSum, k - start);
      const Matrix left =
          contiguous_rows(corner_of(task.a, 0, start), a.dtype, dtype, task.block.rows, length, a_staging);
      for (Index first = 0; first < length; first += block_depth) {
        const Index depth = std::min(block_depth, length - first);
        const Matrix block =
            contiguous_rows(corner_of(task.b, start + first, 0), b.dtype, dtype, depth, task.block.columns, b_staging);
        multiply_in_place(
            {corner_of(left, 0, first).data, elements(left.row_stride), nullptr, 0, 0, start == 0 ? total : part,
             elements(sum_stride_), 1, task.block.rows, task.block.columns, depth, first > 0},
            block, edge);
      }
      for (Index row = 0; start > 0 && row < task.block.rows; ++row) {
        char* sums = total + row * sum_stride_;
        numeric.fold_columns[kSum](sums, sums, 2, elements(sum_bytes), task.block.columns);
      }
    }
    kernels.copy[dtype](task.c, {total, sum_stride_, item}, task.block.rows, task.block.columns);
    finish(task, 0, task.block.rows);
  }

  Index sum_stride_, a_bytes_;
};

// A few rows against a b whose columns are contiguous: a query against a table of embeddings.
class DotMatmul final : public BlockedMultiplier {
 public:
  DotMatmul(const KernelTable& table, Words& words)
      : BlockedMultiplier(table, words),
        a_bytes_(staging_bytes(a, dtype, block_rows, block_depth)),
        read_as_(dtype == kFloat32 && b.dtype == kFloat16 && table.halves.multiply_dots ? kFloat16 : dtype) {
    const Index b_bytes = staging_bytes(transposed(b), read_as_, kStagedColumns, block_depth);
    columns_at_once_ = b_bytes ? kStagedColumns : block_columns;
    work_bytes = a_bytes_ + b_bytes;
  }

  void multiply_chosen(Run& run, const Block& block, std::span<const Index> columns, Matrix c,
                       char* scratch) const override {
    const bool stages_b = work_bytes > a_bytes_;
    if (stages_b) return Multiplier::multiply_chosen(run, block, columns, c, scratch);
    const auto multiply_dots = read_as_ == kFloat16 ? kernels.halves.multiply_dots : numeric.multiply_dots;
    for (Index first = 0; first < k; first += block_depth) {
      const Index depth = std::min(block_depth, k - first);
      const Matrix left = contiguous_rows(corner_of(a.matrix(run, batch, block.outer), block.row, first), a.dtype,
                                          dtype, block.rows, depth, scratch);
      const Matrix right = corner_of(b.matrix(run, batch, block.outer), first, block.column);
      multiply_dots({left.data, elements(left.row_stride), right.data, right.column_stride / kItemSize[read_as_], 0,
                     c.data, elements(c.row_stride), elements(c.column_stride), block.rows, std::ssize(columns), depth,
                     first > 0, nullptr, 0, columns.data()});
    }
  }

 private:
  static constexpr Index kStagedColumns = 8;

  void compute(const Task& task, char* scratch) const override {
    const auto multiply_dots = read_as_ == kFloat16 ? kernels.halves.multiply_dots : numeric.multiply_dots;
    for (Index first = 0; first < k; first += block_depth) {
      if (first > 0 && task.run.cancelled) return;
      const Index depth = std::min(block_depth, k - first);
      const Matrix left = contiguous_rows(corner_of(task.a, 0, first), a.dtype, dtype, task.block.rows, depth, scratch);
      for (Index column = 0; column < task.block.columns; column += columns_at_once_) {
        const Index columns = std::min(columns_at_once_, task.block.columns - column);
        const Matrix right = contiguous_rows(transposed(corner_of(task.b, first, column)), b.dtype, read_as_, columns,
                                             depth, scratch + a_bytes_);
        multiply_dots({left.data, elements(left.row_stride), right.data, right.row_stride / kItemSize[read_as_], 0,
                       corner_of(task.c, 0, column).data, elements(task.c.row_stride), elements(task.c.column_stride),
                       task.block.rows, columns, depth, first > 0});
      }
    }
    finish(task, 0, task.block.rows);
  }

  Index a_bytes_;
  DType read_as_;  // of b
  Index columns_at_once_;
};

}  // namespace

std::unique_ptr<Multiplier> read_multiplier(const KernelTable& kernels, Words& words) {
  switch (static_cast<Path>(words.next())) {
    case Path::kTiles:
      return std::make_unique<TiledMatmul>(kernels, words);
    case Path::kStream:
      return std::make_unique<StreamedMatmul>(kernels, words);
    default:
      return std::make_unique<DotMatmul>(kernels, words);
  }
}

}  // namespace shunter
