// topk, argmax and argmin compare ranks: integers as wide as T, of which the smaller is the better.
//
// topk's kernels hand each other entries of two int64s, a rank and a tag. The tag is twice the index, plus 1 for -0,
// which ranks as 0 does. So an entry holds its value, and the tensor need not be read again.

#define HIDDEN (CAST(i64, 1) << 62)  // in the tag of a masked place, or of padding
#define LARGEST_FIRST ((OPCODE & 1) != 0)
#define NAN_FIRST ((OPCODE & 2) != 0)

#if WIDE
#define Rank i64
#define RANK_AT(buffer, i) AT(buffer, i64, i)
#define BEST_RANK LOWEST_I64
#else
#define Rank i32
#define RANK_AT(buffer, i) AT(buffer, i32, i)
#define BEST_RANK LOWEST_I32
#endif
#define WORST_RANK (~BEST_RANK)
#define NOWHERE 0x7fffffff  // in place of a place; with the worst rank, everything precedes it
#define INTEGER_RANK(bits) (UNSIGNED != 0 ? (bits) ^ BEST_RANK : (bits))  // which is its own inverse

// From the bits, so that a device that flushes subnormals still tells them apart.
FN Rank rank_of(T x, bool largest_first, bool nan_first) {
#if FLOATING
  Rank bits = CAST(Rank, bits_of(x)), magnitude = bits & WORST_RANK, rank = bits != magnitude ? -magnitude : magnitude;
  if (is_nan(x)) return nan_first ? BEST_RANK : WORST_RANK;
#else
  Rank rank = INTEGER_RANK(CAST(Rank, x));
#endif
  return largest_first ? ~rank : rank;
}
#define RANK_OF(x) rank_of(x, LARGEST_FIRST, NAN_FIRST)

FN i64 tag_of(i64 index, T x) {
#if FLOATING
  if (CAST(Rank, bits_of(x)) == BEST_RANK) return 2 * index + 1;
#endif
  return 2 * index;
}

// Of equal ranks, the lower tag or place is the better.
#define PRECEDES(rank, tag, other_rank, other_tag) ((rank) < (other_rank) || ((rank) == (other_rank) && (tag) < (other_tag)))
