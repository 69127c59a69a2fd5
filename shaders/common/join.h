// JOIN combines the `value` of `lanes` threads that are `step` apart, and leaves the result in each. Both are powers of
// two and the same for the whole group, all of which has to come here.
// On every device it is the same tree: lanes that differ in their highest bit are joined first, the lower on the left.
include subgroups.h;

shared T partial[GROUP];

FN T plus(T a, T b) { return a + b; }

#define JOIN(value, combine, lanes, step) { \
    int join_step = step, join_span = (lanes) * join_step, join_place = THREAD_ID & (join_span - 1); \
    if (SUBGROUP > 1) { \
      int join_stride = max(join_step, SUBGROUP); \
      if (join_span > join_stride) JOIN_SUBGROUPS(value, combine) \
      JOIN_IN_SUBGROUP(value, combine, join_span, join_step) \
    } else { \
      partial[THREAD_ID] = value; \
      BARRIER(); \
      HALVE_DOWN_TO(join_step, combine) \
      value = partial[THREAD_ID - join_place + (join_place & (join_step - 1))]; \
      BARRIER(); \
    } }

#define HALVE_DOWN_TO(least, combine) \
  for (int reach = join_span / 2; reach >= (least); reach /= 2) { \
    if (join_place < reach) partial[THREAD_ID] = combine(partial[THREAD_ID], partial[THREAD_ID + reach]); \
    BARRIER(); \
  }

// Each thread joins the last eight parts for itself, which spares three barriers.
#define JOIN_SUBGROUPS(value, combine) { \
    partial[THREAD_ID] = value; \
    BARRIER(); \
    if (GROUP > 8 * SUBGROUP) HALVE_DOWN_TO(8 * join_stride, combine) \
    int join_first = THREAD_ID - join_place + (join_place & (join_stride - 1)); \
    T join_parts[8]; \
    UNROLL for (int join_n = 0; join_n < 8; ++join_n) { \
      join_parts[join_n] = partial[join_first + (join_n * join_stride & (join_span - 1))]; \
    } \
    JOIN_PARTS(4, combine) JOIN_PARTS(2, combine) JOIN_PARTS(1, combine) \
    value = join_parts[0]; \
    BARRIER(); }

#define JOIN_PARTS(reach, combine) \
  if (reach * join_stride < join_span) { \
    UNROLL for (int join_n = 0; join_n < reach; ++join_n) { \
      join_parts[join_n] = combine(join_parts[join_n], join_parts[join_n + reach]); \
    } \
  }
