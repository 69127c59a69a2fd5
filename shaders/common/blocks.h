// The quads of a long line are dealt out in turn to its blocks, so that neighbouring blocks lie side by side in memory.
// A block's leader is its best place. The k best places of a line are all in the blocks of its k best leaders.
// A line's leaders are stored as Ranks: first all their ranks, and then their places.
//
// b0 is the line, and b1 its mask if the opcode says so. The first argument is the number of blocks.
include quads.h;
include ranks.h;

#define BLOCKS ARGUMENT(0)
#define MASKED ((OPCODE & 4) != 0)
#define LOAD_MASK(i, shown) LOAD_QUAD(b1, 1, BOOL, mask_start, i, 0, SIZE(3), ZERO, shown)
