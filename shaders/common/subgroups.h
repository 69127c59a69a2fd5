// The steps of join.h that stay within a subgroup. The lanes lie `step` apart, in a block of `span` threads.

// Written out, since a shuffle by a constant distance is the fast one. SUBGROUP is at most 32.
#define JOIN_IN_SUBGROUP(value, combine, span, step) { \
    JOIN_AT(16, value, combine, span, step) JOIN_AT(8, value, combine, span, step) \
    JOIN_AT(4, value, combine, span, step) JOIN_AT(2, value, combine, span, step) \
    JOIN_AT(1, value, combine, span, step) }

#define JOIN_AT(distance, value, combine, span, step) \
  if (distance < min(CAST(int, SUBGROUP), span) && distance >= (step)) { \
    T join_other = shuffled(value, distance); \
    bool join_is_low = (THREAD_ID & distance) == 0; \
    T join_left = join_is_low ? value : join_other, join_right = join_is_low ? join_other : value; \
    value = combine(join_left, join_right); \
  }
