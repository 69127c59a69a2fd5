// Several threads, its lanes, share a line. Arguments: how many (a power of two), and whether they are
// neighbours, which suits a contiguous line; otherwise neighbouring threads take neighbouring lines.

#define LANES ARGUMENT(0)
#define LANE_STEP (ARGUMENT(1) != 0 ? 1 : GROUP / LANES)
#define LANE (THREAD_ID / LANE_STEP % LANES)
#define LINE (GROUP_ID * (GROUP / LANES) + (ARGUMENT(1) != 0 ? THREAD_ID / LANES : THREAD_ID % LANE_STEP))

include join.h;

// Leaves in each lane's `value` the combination of all of the line's. Every thread of the group has to come here.
#define JOIN_LANES(value, combine) JOIN(value, combine, LANES, LANE_STEP)
