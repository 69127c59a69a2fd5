// A program's results for a quad of a line. An operand's quad is one access if it is aligned, whatever the others' are.
#define RUN 4
include runs.h;

// The kernel has the line's place on the first three axes as i0, i1 and i2. Places from `end` on repeat the last one.
#define OPERAND_OFFSET(n, i) \
  (i0 * OPERAND_STRIDE(n, 0) + i1 * OPERAND_STRIDE(n, 1) + i2 * OPERAND_STRIDE(n, 2) + (i) * OPERAND_STRIDE(n, 3))

#define FETCH_QUAD(n, buffer, i, end) \
  CLEAR_RUN(runs[n]) \
  if (n < OPERANDS && OPERAND_DTYPE(n) != COUNTS) { \
    int place = OPERAND_START(n) + OPERAND_OFFSET(n, i); \
    if (OPERAND_STRIDE(n, 3) == 1 && (place & 3) == 0 && i + 3 < end) LOAD_RUN(buffer, OPERAND_DTYPE(n), place, runs[n]) \
    else UNROLL for (int item = 0; item < 4; ++item) { \
      int own = place + min(item, end - 1 - i) * OPERAND_STRIDE(n, 3); \
      LOAD_ELEMENT(buffer, OPERAND_DTYPE(n), own, runs[n], item) \
    } \
  }

#define FILL_REGISTER(n, i) { \
    int low = LOW_WORD(OPERAND_DTYPE(n), runs[n], item), high = HIGH_WORD(runs[n], item); \
    if (n >= OPERANDS) registers[n] = of_real(ZERO); \
    else if (OPERAND_DTYPE(n) == COUNTS) registers[n] = of_wide(INT64, NUMBER(n) + CAST(i64, OPERAND_OFFSET(n, i))); \
    else if (IS_FLOAT(OPERAND_DTYPE(n))) registers[n] = of_real(from_words(OPERAND_DTYPE(n), low, high)); \
    else if (BYTES_OF(OPERAND_DTYPE(n)) == 8) registers[n] = of_wide(OPERAND_DTYPE(n), i64_of_words(low, high)); \
    else registers[n] = of_narrow(OPERAND_DTYPE(n), low); }

// Places from `end` on get `filler`.
#define EVALUATE_QUAD(i, end, filler, values) { \
    i32 runs[MOST_OPERANDS][RUN_WORDS]; \
    FETCH_QUAD(0, x0, i, end) FETCH_QUAD(1, x1, i, end) FETCH_QUAD(2, x2, i, end) FETCH_QUAD(3, x3, i, end) \
    FETCH_QUAD(4, x4, i, end) FETCH_QUAD(5, x5, i, end) FETCH_QUAD(6, x6, i, end) FETCH_QUAD(7, x7, i, end) \
    UNROLL for (int item = 0; item < 4; ++item) { \
      Value registers[MOST_OPERANDS + MOST_INSTRUCTIONS]; \
      int own = min(i + item, end - 1); \
      FILL_REGISTER(0, own) FILL_REGISTER(1, own) FILL_REGISTER(2, own) FILL_REGISTER(3, own) \
      FILL_REGISTER(4, own) FILL_REGISTER(5, own) FILL_REGISTER(6, own) FILL_REGISTER(7, own) \
      RUN_PROGRAM(true) \
      values[item] = i + item < end ? registers[RESULT].real : filler; \
    } }
