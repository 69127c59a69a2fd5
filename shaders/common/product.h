// The matmul kernels' problem: b3 = b0 @ b1 over the axes batch, m, n and k, with b3 in T's own dtype.
// The first argument says to add to b3, for the later parts of a k that is cut.

#define M SIZE(1)
#define N SIZE(2)
#define DEPTH SIZE(3)
#define ACCUMULATE (ARGUMENT(0) != 0)
#define A_AT(batch, row, k) (START(0) + (batch) * STRIDE(0, 0) + (row) * STRIDE(0, 1) + (k) * STRIDE(0, 3))
#define B_AT(batch, k, column) (START(1) + (batch) * STRIDE(1, 0) + (column) * STRIDE(1, 2) + (k) * STRIDE(1, 3))
#define C_AT(batch, row, column) (START(3) + (batch) * STRIDE(3, 0) + (row) * STRIDE(3, 1) + (column) * STRIDE(3, 2))

// Rounding error grows with the length of one running sum, so after this many terms it is added to b3 and begun anew.
#define LONGEST_SUM 256

// A fused kernel ends with its program, over the `count` elements that each thread wrote; `row` and `column` say where
// element `item` is. They are read back from the cache, so that the program is there once and not for every register.
// The second argument is how much of k was left before this launch: only the last part has the whole product.
#ifdef FUSED
#define EPILOGUE(batch, count, row, column) \
  if (ARGUMENT(1) == DEPTH) { \
    SEE_OWN_WRITES(); \
    NO_UNROLL for (int item = 0; item < (count); ++item) { \
      int own_row = row, own_column = column, own = C_AT(batch, own_row, own_column); \
      if (own_row < M && own_column < N) { \
        Value result; \
        EVALUATE_FROM(registers[0] = OF_T(OUT(own));, result, batch, own_row, own_column, 0, true) \
        OUT(own) = result.real; \
      } \
    } \
  }
#if FLOATING
#define OF_T(x) of_real(x)
#elif WIDE
#define OF_T(x) of_wide(INT64, x)
#else
#define OF_T(x) of_narrow(INT32, x)
#endif
#else
#define EPILOGUE(batch, count, row, column)
#endif
