// Lines are read and written four neighbours at a time: in one access where they are aligned, and else one by one.
// The line begins at `start`, the quad at its place `i`, and only the places from `begin` to before `end` are touched.

#define IS_ALIGNED(operand, start, i) (STRIDE(operand, 3) == 1 && (((start) + (i)) & 3) == 0)
#define IS_WHOLE_QUAD(operand, start, i, begin, end) (IS_ALIGNED(operand, start, i) && (i) >= (begin) && (i) + 3 < (end))

// The other places get `filler`.
#define LOAD_QUAD(buffer, operand, dtype, start, i, begin, end, filler, values) { \
    if (IS_WHOLE_QUAD(operand, start, i, begin, end)) LOAD4_AS(buffer, dtype, (start) + (i), values) \
    else UNROLL for (int quad_n = 0; quad_n < 4; ++quad_n) { \
      int quad_place = (i) + quad_n; \
      values[quad_n] = filler; \
      if (quad_place >= (begin) && quad_place < (end)) { \
        values[quad_n] = LOAD_AS(buffer, dtype, (start) + quad_place * STRIDE(operand, 3)); \
      } \
    } }

#define STORE_QUAD(start, i, begin, end, values) { \
    if (IS_WHOLE_QUAD(3, start, i, begin, end)) STORE4((start) + (i), values) \
    else UNROLL for (int quad_n = 0; quad_n < 4; ++quad_n) { \
      int quad_place = (i) + quad_n; \
      if (quad_place >= (begin) && quad_place < (end)) STORE((start) + quad_place * STRIDE(3, 3), values[quad_n]) \
    } }

// How many quads a thread asks for before it waits for one. The build that has every dtype is large enough with one.
#define AT_ONCE (KNOWN_DTYPES < 0 ? 1 : WIDE != 0 ? 2 : 4)

// Does `statement` for the quads of b0 at `first`, `first + step` and so on. It sees each as QUAD, at the place `i`.
// No branch lies between the loads of a batch, or each would be waited for before the next is asked for.
#define QUAD quads[quad]
#define EACH_QUAD(start, first, step, begin, end, filler, statement) \
  for (int quads_at = first; quads_at < (end);) { \
    T quads[4][4]; \
    if (AT_ONCE > 1 && quads_at >= (begin) && quads_at + (AT_ONCE - 1) * (step) + 3 < (end)) { \
      if (IS_ALIGNED(0, start, quads_at)) { \
        UNROLL for (int quad = 0; quad < AT_ONCE; ++quad) LOAD4_AS(b0, DTYPE(0), (start) + quads_at + quad * (step), QUAD) \
      } else { \
        UNROLL for (int quad_n = 0; quad_n < 4 * AT_ONCE; ++quad_n) { \
          int quad_place = quads_at + quad_n / 4 * (step) + quad_n % 4; \
          quads[quad_n / 4][quad_n % 4] = LOAD_0((start) + quad_place * STRIDE(0, 3)); \
        } \
      } \
      UNROLL for (int quad = 0; quad < AT_ONCE; ++quad) { \
        int i = quads_at + quad * (step); \
        statement \
      } \
      quads_at += AT_ONCE * (step); \
    } else { \
      const int quad = 0; \
      int i = quads_at; \
      LOAD_QUAD(b0, 0, DTYPE(0), start, i, begin, end, filler, QUAD) \
      statement \
      quads_at += (step); \
    } \
  }

// Left to itself, NVIDIA's compiler spills a few registers to fit one more group on a compute unit.
#ifdef LAUNCH_BOUNDS
#undef LAUNCH_BOUNDS
#define LAUNCH_BOUNDS __launch_bounds__(GROUP, GROUP >= 1024 ? 1 : (WIDE ? 512 : 1024) / (GROUP > 64 ? GROUP : 64))
#endif
