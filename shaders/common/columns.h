// Adds up the sums of a group that has TILE_N columns. A thread has THREAD_N of them, and shares each with other threads,
// its lanes, which lie LANE_STEP apart. The kernel defines those three first.
include subgroups.h;

#define ACROSS (TILE_N / THREAD_N)
#define LANES (GROUP / ACROSS)
#define LANE (THREAD_ID / LANE_STEP % LANES)
#define OWN_COLUMNS (LANE_STEP == 1 ? THREAD_ID / LANES : THREAD_ID % ACROSS)  // which of the ACROSS sets of them
#define LANES_IN_SUBGROUP max(1, min(LANES, SUBGROUP / LANE_STEP))

shared T partial[GROUP * THREAD_N];

FN T plus(T a, T b) { return a + b; }

// Gives thread n the `total` of column n. `sum` and `column` say which are the thread's j-th. All have to come here.
#define ADD_LANES(total, sum, column) { \
    UNROLL for (int j = 0; j < THREAD_N; ++j) { \
      T joined = sum; \
      JOIN_IN_SUBGROUP(joined, plus, LANES * LANE_STEP, LANE_STEP) \
      if (LANE % LANES_IN_SUBGROUP == 0) partial[LANE / LANES_IN_SUBGROUP * TILE_N + (column)] = joined; \
    } \
    BARRIER(); \
    total = ZERO; \
    if (THREAD_ID < TILE_N) { \
      for (int part = 0; part < LANES / LANES_IN_SUBGROUP; ++part) total += partial[part * TILE_N + THREAD_ID]; \
    } \
    BARRIER(); }
