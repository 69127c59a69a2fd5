// Which ITEMS elements of an elementwise problem a thread takes, and how it moves them. Where the result can be written
// in runs they are neighbours; otherwise they are GROUP apart, so that neighbouring threads take neighbours.
// An operand moves as a run wherever it has one, whatever the others do.

constant ITEMS = 1;
#define RUN ITEMS
include runs.h;

#define SIZES VECTOR4(SIZE(0), SIZE(1), SIZE(2), SIZE(3))
#define STRIDES(operand) VECTOR4(STRIDE(operand, 0), STRIDE(operand, 1), STRIDE(operand, 2), STRIDE(operand, 3))

// A position counts elements in the order of the axes, and a spot has an index for each axis.
FN i32x4 spot_of(int position, i32x4 sizes) {
  if (sizes.x * sizes.y * sizes.z == 1) return VECTOR4(0, 0, 0, position);
  int line = position / sizes.w;
  if (sizes.x * sizes.y == 1) return VECTOR4(0, 0, line, position - line * sizes.w);
  int plane = line / sizes.z, i0 = plane / sizes.y;
  return VECTOR4(i0, plane - i0 * sizes.y, line - plane * sizes.z, position - line * sizes.w);
}

// Adding with carries is cheaper than dividing again.
FN i32x4 advanced(i32x4 spot, i32x4 step, i32x4 sizes) {
  int i0 = spot.x + step.x, i1 = spot.y + step.y, i2 = spot.z + step.z, i3 = spot.w + step.w;
  if (i3 >= sizes.w) { i3 -= sizes.w; ++i2; }
  if (i2 >= sizes.z) { i2 -= sizes.z; ++i1; }
  if (i1 >= sizes.y) { i1 -= sizes.y; ++i0; }
  return VECTOR4(i0, i1, i2, i3);
}

FN int offset_of(i32x4 spot, i32x4 strides) {
  return spot.x * strides.x + spot.y * strides.y + spot.z * strides.z + spot.w * strides.w;
}

// Runs that cross the end of a line move element by element, so ragged lines have to be long.
#define WRITES_RUNS (ITEMS > 1 && STRIDE(3, 3) == 1 && (START(3) & (ITEMS - 1)) == 0 && (LINE_COUNT == 1 || \
    (((STRIDE(3, 2) - SIZE(3)) & (ITEMS - 1)) == 0 && ((SIZE(3) & (ITEMS - 1)) == 0 || SIZE(3) >= GROUP))))

// A kernel begins with this. A thread that has no element ends here.
#define FIND_ITEMS \
  bool are_neighbours = WRITES_RUNS; \
  int count = LINE_COUNT * SIZE(3), apart = are_neighbours ? 1 : GROUP; \
  int first = GROUP_ID * GROUP * ITEMS + THREAD_ID * (are_neighbours ? ITEMS : 1); \
  if (first >= count) return; \
  i32x4 first_spot = spot_of(first, SIZES), spot_step = first_spot; \
  bool in_one_line = ITEMS == 1 || first_spot.w + (ITEMS - 1) * apart < SIZE(3); \
  if (!in_one_line) spot_step = spot_of(apart, SIZES);

#define POSITION(item) (first + (item) * apart)
#define EXISTS(item) (in_one_line || POSITION(item) < count)
#define IS_RUN(place, strides) (are_neighbours && in_one_line && strides.w == 1 && ((place) & (ITEMS - 1)) == 0)

// Declares `offsets`, of each item from the operand's start. One that does not exist has the last that does.
#define FIND_OFFSETS(strides) \
  int offsets[ITEMS]; \
  offsets[0] = offset_of(first_spot, strides); \
  if (in_one_line) { \
    UNROLL for (int item = 1; item < ITEMS; ++item) offsets[item] = offsets[item - 1] + apart * strides.w; \
  } else { \
    i32x4 spot = first_spot; \
    UNROLL for (int item = 1; item < ITEMS; ++item) { \
      if (POSITION(item) < count) spot = advanced(spot, spot_step, SIZES); \
      offsets[item] = offset_of(spot, strides); \
    } \
  }

// Into a run that was cleared.
#define LOAD_ITEMS(buffer, dtype, start, given_strides, run) { \
    i32x4 strides = given_strides; \
    int place = start + offset_of(first_spot, strides); \
    if (IS_RUN(place, strides)) { \
      LOAD_RUN(buffer, dtype, place, run) \
    } else { \
      FIND_OFFSETS(strides) \
      UNROLL for (int item = 0; item < ITEMS; ++item) LOAD_ELEMENT(buffer, dtype, start + offsets[item], run, item) \
    } }

#define STORE_ITEMS(run) { \
    i32x4 strides = STRIDES(3); \
    int place = START(3) + offset_of(first_spot, strides); \
    if (IS_RUN(place, strides)) { \
      STORE_RUN(place, run) \
    } else { \
      FIND_OFFSETS(strides) \
      UNROLL for (int item = 0; item < ITEMS; ++item) { \
        if (EXISTS(item)) { \
          place = START(3) + offsets[item]; \
          if (BYTES_OF(DTYPE(3)) == 8) AT(b3, i32x2, place) = VECTOR2(run[2 * item], HIGH_WORD(run, item)); \
          else STORE_NARROW(place, LOW_WORD(DTYPE(3), run, item)) \
        } \
      } \
    } }
