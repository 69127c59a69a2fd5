// A run is RUN neighbouring elements, 1, 4 or 8, which the kernel defines first. It is held as the words that it is in
// memory, and converted only when it is used, so that no load waits for the one before it.

#define RUN_WORDS 16  // room for any run; those that it does not need take no registers
#define CLEAR_RUN(run) { UNROLL for (int run_n = 0; run_n < 2 * RUN; ++run_n) run[run_n] = 0; }

// From i on, which is a multiple of RUN, in as few accesses as can be. RUN is not 1.
#define LOAD_RUN(buffer, dtype, i, run) { \
    if (RUN * BYTES_OF(dtype) == 4) { \
      run[0] = AT(buffer, i32, (i) >> 2); \
    } else if (RUN * BYTES_OF(dtype) == 8) { \
      i32x2 run_two = AT(buffer, i32x2, (i) >> (RUN == 8 ? 3 : 2)); \
      run[0] = run_two.x; \
      run[1] = run_two.y; \
    } else { \
      UNROLL for (int run_n = 0; run_n < RUN / 2; ++run_n) { \
        if (16 * run_n < RUN * BYTES_OF(dtype)) { \
          i32x4 run_four = AT(buffer, i32x4, VECTOR_AT(dtype, i) + run_n); \
          run[4 * run_n] = run_four.x; \
          run[4 * run_n + 1] = run_four.y; \
          run[4 * run_n + 2] = run_four.z; \
          run[4 * run_n + 3] = run_four.w; \
        } \
      } \
    } }

#define STORE_RUN(i, run) { \
    if (RUN * BYTES_OF(DTYPE(3)) == 4) { \
      AT(b3, i32, (i) >> 2) = run[0]; \
    } else if (RUN * BYTES_OF(DTYPE(3)) == 8) { \
      AT(b3, i32x2, (i) >> (RUN == 8 ? 3 : 2)) = VECTOR2(run[0], run[1]); \
    } else { \
      UNROLL for (int run_n = 0; run_n < RUN / 2; ++run_n) { \
        if (16 * run_n < RUN * BYTES_OF(DTYPE(3))) { \
          AT(b3, i32x4, VECTOR_AT(DTYPE(3), i) + run_n) = \
              VECTOR4(run[4 * run_n], run[4 * run_n + 1], run[4 * run_n + 2], run[4 * run_n + 3]); \
        } \
      } \
    } }

#define VECTOR_AT(dtype, i) ((i) >> (4 - (SIZE_EXPONENTS >> 2 * (dtype) & 3)))

// Element n, as from_words takes it.
#define LOW_WORD(dtype, run, n) ( \
    BYTES_OF(dtype) == 1 ? run[(n) / 4] >> (n) % 4 * 8 & 0xff : \
    BYTES_OF(dtype) == 2 ? run[(n) / 2] >> (n) % 2 * 16 & 0xffff : BYTES_OF(dtype) == 4 ? run[n] : run[2 * (n)])
#define HIGH_WORD(run, n) run[2 * (n) + 1]
#define ELEMENT(dtype, run, n) from_words(dtype, LOW_WORD(dtype, run, n), HIGH_WORD(run, n))

// Into a run that was cleared.
#define SET_ELEMENT(dtype, run, n, given) { \
    i32x2 run_given = given; \
    if (BYTES_OF(dtype) == 1) run[(n) / 4] |= (run_given.x & 0xff) << (n) % 4 * 8; \
    else if (BYTES_OF(dtype) == 2) run[(n) / 2] |= (run_given.x & 0xffff) << (n) % 2 * 16; \
    else if (BYTES_OF(dtype) == 4) run[n] = run_given.x; \
    else { run[2 * (n)] = run_given.x; run[2 * (n) + 1] = run_given.y; } }

#define LOAD_ELEMENT(buffer, dtype, i, run, n) \
  SET_ELEMENT(dtype, run, n, (BYTES_OF(dtype) == 8 ? AT(buffer, i32x2, i) : VECTOR2(LOAD_NARROW(buffer, dtype, i), 0)))
