// A long line is cut into parts, each with lanes of its own. The argument after the lanes' is a part's length, a
// multiple of 4; the last part may be shorter. What lanes.h calls a line is here one part.
include lanes.h;
include quads.h;

#define CHUNK ARGUMENT(2)
#define PARTS ((SIZE(3) + CHUNK - 1) / CHUNK)

// Lines vary fastest, so that those that lie side by side are read together. Threads past the last part get no places.
#define FIND_OWN_PART \
  int part = LINE / LINE_COUNT, line = LINE - part * LINE_COUNT; \
  int begin = part < PARTS ? part * CHUNK : 0, end = part < PARTS ? begin + min(CHUNK, SIZE(3) - begin) : 0;
