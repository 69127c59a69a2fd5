// Several threads, its lanes, share a line. Arguments: how many (a power of two), and whether they are
// neighbours, which suits a contiguous line; otherwise neighbouring threads take neighbouring lines.

#define LANES ARGUMENT(0)
#define LANE_STEP (ARGUMENT(1) != 0 ? 1 : GROUP / LANES)
#define LANE (THREAD_ID / LANE_STEP % LANES)
#define LINE (GROUP_ID * (GROUP / LANES) + (ARGUMENT(1) != 0 ? THREAD_ID / LANES : THREAD_ID % LANE_STEP))

shared T partial[GROUP];

// Leaves in each lane's `value` the combination of all of the line's. Every thread of the group has to come here.
#define ACROSS_LANES(value, combine) { \
    partial[THREAD_ID] = value; \
    BARRIER(); \
    for (int reach = LANES / 2; reach > 0; reach /= 2) { \
      if (LANE < reach) partial[THREAD_ID] = combine(partial[THREAD_ID], partial[THREAD_ID + reach * LANE_STEP]); \
      BARRIER(); \
    } \
    value = partial[THREAD_ID - LANE * LANE_STEP]; \
    BARRIER(); }

FN T plus(T a, T b) { return a + b; }
