#include "steps/screen.h"

#include <cmath>
#include <utility>

#include "steps/panels.h"

namespace shunter {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity(), kUnknown = std::numeric_limits<float>::quiet_NaN();
constexpr Index kScoresWorthOneAlone = 8;  // a score by itself costs about as much as this many in a block

}  // namespace

Screen::Screen(const KernelTable& table, Words& words, const Multiplier& product, Index kept, bool largest)
    : Stager(table),
      a_(words),
      b_(words),
      sketch_(words),
      column_room_(words.next()),
      depth_(product.k),
      steps_(kSketched.steps(depth_)),
      block_columns_(product.block_columns),
      kept_(kept),
      room_(8 * kept + 256),
      query_stride_(round_up(steps_, 16) | 16),
      dot_stride_(round_up(block_columns_, 16) | 16),
      largest_(largest),
      bounds_(table, read_optional_program(table, words)) {
  const auto reserve = [&](Index bytes) {
    return std::exchange(bytes_.total, bytes_.total + round_up(bytes, kScratchAlignment));
  };
  const Index rows = product.block_rows;
  bytes_.queries = reserve(rows * query_stride_ * 4);
  bytes_.dots = reserve(rows * dot_stride_ * 4);
  bytes_.bounds = reserve(bounds_.scratch_bytes());
  bytes_.sieves = reserve(rows * sizeof(Sieve));
  bytes_.lowers = reserve(rows * kept_ * sizeof(float));
  bytes_.passed = reserve(rows * room_ * sizeof(Passed));
  bytes_.staging = reserve(staging_bytes(a_, kFloat32, 1, depth_));
}

void Screen::sketch_query(std::int16_t* out, Sieve& sieve, Matrix query, char* staging) const {
  const auto* x = reinterpret_cast<const float*>(contiguous_rows(query, a_.dtype, kFloat32, 1, depth_, staging).data);
  const Index most_units = std::min<Index>(32767, std::numeric_limits<std::int32_t>::max() / (127 * depth_));
  const double unit = kernels.bytes.sketch_row(out, x, depth_, static_cast<float>(most_units));
  if (depth_ % 2) out[depth_] = 0;
  double margin = 1;
  for (Index i = 0; i < depth_ && unit != kInfinity; ++i) {
    const double units = x[i] * (1 / unit);
    margin += 127 * std::abs(units - out[i]) + 0.51 * std::abs(units);
  }
  sieve.unit = static_cast<float>(unit);
  sieve.margin = static_cast<float>(margin);
}

inline std::pair<float, float> Screen::ranked(Intervals bounds, Index at) const {
  const float low = reinterpret_cast<const float*>(bounds.low)[at],
              high = reinterpret_cast<const float*>(bounds.high)[at];
  if (!(low <= high)) return {kUnknown, kUnknown};
  return largest_ ? std::pair(low, high) : std::pair(-high, -low);
}

bool Screen::admit(Sieve& sieve, Index column, float lower, float upper) const {
  if (!std::isnan(lower) && !(lower <= sieve.bar)) {
    if (sieve.lower_count == kept_) std::pop_heap(sieve.lowers, sieve.lowers + sieve.lower_count--, std::greater{});
    sieve.lowers[sieve.lower_count++] = lower;
    std::push_heap(sieve.lowers, sieve.lowers + sieve.lower_count, std::greater{});
    if (sieve.lower_count == kept_) sieve.bar = sieve.lowers[0];
  }
  sieve.passed[sieve.passed_count++] = {column, upper};
  if (sieve.passed_count < room_) return false;
  drop_the_beaten(sieve);
  return sieve.passed_count > room_ / 2;
}

void Screen::drop_the_beaten(Sieve& sieve) {
  const auto is_beaten = [&](const Passed& each) { return each.upper < sieve.bar; };
  sieve.passed_count = std::remove_if(sieve.passed, sieve.passed + sieve.passed_count, is_beaten) - sieve.passed;
}

void Screen::score_all(const Run& run, Sieve& sieve, const Scorer& score) const {
  for (Index i = 0; i < sieve.passed_count; ++i) {
    if (i + 1 < sieve.passed_count) {
      const char* next = corner_of(b_.matrix(run, {}, 0), 0, sieve.passed[i + 1].column).data;
      for (Index at = 0; at < depth_ * kItemSize[b_.dtype]; at += 64) __builtin_prefetch(next + at);
    }
    score(sieve.row, sieve.passed[i].column);
  }
  sieve.passed_count = 0;
}

Index Screen::sift_piece(Run& run, Sieve& sieve, const Block& piece, Matrix masks, char* scratch,
                         const Scorer& score) const {
  const Intervals of_runs = bounds_.of_runs(run, piece, scratch);
  const Index runs = divide_up(piece.columns, Ranking::kRun);
  float highest[Bounds::kLongestPiece / Ranking::kRun];
  for (Index r = 0; r < runs; ++r) highest[r] = ranked(of_runs, r).second;
  const auto reaching = kernels.numeric[kFloat32].reaching;
  Index scored = 0;
  for (Index r = 0; r < runs; ++r) {
    if (highest[r] <= sieve.bar) continue;
    const Index first = piece.column + r * Ranking::kRun;
    const Index length = std::min(Ranking::kRun, piece.columns - r * Ranking::kRun);
    const Intervals bounds = bounds_.of_columns(r * Ranking::kRun, length, scratch);
    // Either end may be the NaN that says that a score is not known.
    const float bar = largest_ ? sieve.bar : -sieve.bar;
    auto candidates = reaching(bounds.high, length, &bar, largest_) | reaching(bounds.low, length, &bar, largest_);
    if (masks.data)
      candidates &= visible_in(kernels, {corner_of(masks, piece.row, 0).data, masks.column_stride}, first, length);
    for (; candidates; candidates &= candidates - 1) {
      const Index i = std::countr_zero(candidates);
      const auto [lower, upper] = ranked(bounds, i);
      if (upper <= sieve.bar || !admit(sieve, first + i, lower, upper)) continue;
      scored += sieve.passed_count;
      score_all(run, sieve, score);
    }
  }
  return scored;
}

Index Screen::sift(Run& run, const Block& part, Matrix masks, char* scratch, const Scorer& score) const {
  auto* queries = reinterpret_cast<std::int16_t*>(scratch + bytes_.queries);
  auto* dots = reinterpret_cast<std::int32_t*>(scratch + bytes_.dots);
  const Intervals products = bounds_.begin(scratch + bytes_.bounds);
  const std::span sieves(reinterpret_cast<Sieve*>(scratch + bytes_.sieves), part.rows);
  for (Index row = 0; row < part.rows; ++row) {
    const Matrix query = corner_of(a_.matrix(run, {}, 0), part.row + row, 0);
    sieves[row] = {row,
                   0,
                   0,
                   kUnknown,
                   reinterpret_cast<float*>(scratch + bytes_.lowers) + row * kept_,
                   reinterpret_cast<Passed*>(scratch + bytes_.passed) + row * room_};
    sketch_query(queries + 2 * row * query_stride_, sieves[row], query, scratch + bytes_.staging);
  }

  const Index width = Panels(kernels).panel_width(kInt8);
  const auto panels_at = [&](Index column) { return sketch_.start(run) + column * 2 * steps_; };
  Index done = 0, scored = 0;
  while (done < part.columns && !run.cancelled && scored * kScoresWorthOneAlone <= (done + 4 * room_) * part.rows) {
    const Index first = part.column + done, columns = std::min(block_columns_, part.columns - done);
    done += columns;
    Product p{queries, query_stride_, panels_at(first), width,  width * steps_, dots, dot_stride_,
              1,       part.rows,     columns,          steps_, false};
    if (part.rows > kernels.tile_rows && done < part.columns) {
      p.upcoming = panels_at(first + columns);
      p.upcoming_bytes = columns * 2 * steps_;
    }
    kernels.bytes.pairs.multiply_tiles(p);

    const float* units = reinterpret_cast<const float*>(panels_at(column_room_)) + first;
    for (Sieve& sieve : sieves) {
      for (Index start = 0; start < columns; start += bounds_.piece_columns()) {
        const Block piece{0, part.row + sieve.row, first + start, 1,
                          std::min(bounds_.piece_columns(), columns - start)};
        kernels.intervals.of_products(products, dots + sieve.row * dot_stride_ + start, units + start, sieve.unit,
                                      sieve.margin, piece.columns);
        scored += sift_piece(run, sieve, piece, masks, scratch + bytes_.bounds, score);
      }
    }
  }
  for (Sieve& sieve : sieves) {
    drop_the_beaten(sieve);
    score_all(run, sieve, score);
  }
  return done;
}

}  // namespace shunter
