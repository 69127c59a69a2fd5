// topk, argmax and argmin sort entries of two int64s, of which the smaller is the better.
// The rank orders values. The tag is twice the index, plus 1 for -0, which ranks as 0 does.
// So an entry holds its value, and the tensor need not be read again.

#define HIDDEN (CAST(i64, 1) << 62)  // in the tag of a masked place, or of padding
#define LARGEST_FIRST ((OPCODE & 1) != 0)
#define NAN_FIRST ((OPCODE & 2) != 0)
#define INTEGER_RANK(bits) (UNSIGNED != 0 ? (bits) ^ LOWEST_I64 : (bits))  // which is its own inverse

FN bool precedes(i64 rank, i64 tag, i64 other_rank, i64 other_tag) {
  return rank < other_rank || (rank == other_rank && tag < other_tag);
}
