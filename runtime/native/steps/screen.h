// A first pass for a search, over an int8 sketch of b. It rules out columns that cannot be among a row's best.
//
// Let a = t (p + e) and b = s (q + f), with units t and s and whole p and q, where |q| <= 127 and |f| <= 0.501. Then
//   |a.b / (t s) - p.q| = |e.q + (a / t).f| <= 127 sum |e| + 0.501 sum |a / t|.
// A float32 sum is off by at most 2e-5 sum |a| |b|, which adds under 0.003 to the 0.501, and the rounding of the bounds
// themselves adds less. So with a margin of 127 sum |e| + 0.51 sum |a / t| + 1, a product lies in t s (p.q +- margin).
// steps/bounds.h makes bounds on its score of that. A column whose upper bound is under k others' lower bounds is out.
// So is one that could at best tie with k earlier ones. What cannot be sketched has unknown bounds, and is scored.
#pragma once

#include <functional>

#include "steps/bounds.h"
#include "steps/multiplier.h"

namespace shunter {

class Screen : Stager {
 public:
  using Scorer = std::function<void(Index row, Index column)>;  // the row counts from the part's first

  Screen(const KernelTable& table, Words& words, const Multiplier& product, Index kept, bool largest);

  Index scratch_bytes() const { return bytes_.total; }

  // Calls `score` for what may be among the best of `part`, in each row from left to right. Where too much passes for
  // that to pay, it stops early. Returns how many columns it has dealt with.
  Index sift(Run& run, const Block& part, Matrix masks, char* scratch, const Scorer& score) const;

 private:
  struct Passed {
    Index column;
    float upper;
  };
  // One row's. For the smallest scores, bounds are negated. One that is not known is NaN, and so is the first bar.
  struct Sieve {
    Index row;
    float unit, margin, bar;
    float* lowers;  // a heap of the best
    Passed* passed;
    Index lower_count = 0, passed_count = 0;
  };

  void sketch_query(std::int16_t* out, Sieve& sieve, Matrix query, char* staging) const;
  // The lower and the upper bound, as a sieve has them.
  std::pair<float, float> ranked(Intervals bounds, Index at) const;
  // Gives how many columns it has scored.
  Index sift_piece(Run& run, Sieve& sieve, const Block& piece, Matrix masks, char* scratch, const Scorer& score) const;
  // Whether the list is full.
  bool admit(Sieve& sieve, Index column, float lower, float upper) const;
  static void drop_the_beaten(Sieve& sieve);
  void score_all(const Run& run, Sieve& sieve, const Scorer& score) const;

  const Operand a_, b_, sketch_;
  const Index column_room_, depth_, steps_, block_columns_, kept_, room_, query_stride_, dot_stride_;
  const bool largest_;
  const Bounds bounds_;
  struct {
    Index queries, dots, bounds, sieves, lowers, passed, staging, total;
  } bytes_{};  // where each starts in scratch
};

}  // namespace shunter
