// OpenCL C's spelling of what common/program.h needs.

typedef struct Value Value;
typedef struct {
  int word[88];
} More;

#define OPERAND_SKEW(n) ((n) == 0 ? SKEW(x0) : (n) == 1 ? SKEW(x1) : (n) == 2 ? SKEW(x2) : (n) == 3 ? SKEW(x3) : \
    (n) == 4 ? SKEW(x4) : (n) == 5 ? SKEW(x5) : (n) == 6 ? SKEW(x6) : SKEW(x7))
#define MORE(n) more.word[n]
#define OPERAND_START(n) (MORE(n) + OPERAND_SKEW(n) / BYTES_OF(OPERAND_DTYPE(n)))
#undef KERNEL
#define KERNEL \
  __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void run( \
      BUFFER(b0), BUFFER(b1), BUFFER(b2), BUFFER(b3), BUFFER(x0), BUFFER(x1), BUFFER(x2), BUFFER(x3), BUFFER(x4), \
      BUFFER(x5), BUFFER(x6), BUFFER(x7), Words words, More more)

#pragma OPENCL FP_CONTRACT OFF
FN T exact_sum(T a, T b) { return a + b; }
FN T exact_product(T a, T b) { return a * b; }
#pragma OPENCL FP_CONTRACT DEFAULT

// The interpreter's functions are too large to be inlined unasked, and fold only where they are.
#undef FN
#define FN static inline __attribute__((always_inline))

#define IF_IN_PROGRAM(n, code) if (n < LENGTH) { EXECUTE(n, code) }
#define EACH_INSTRUCTION INSTRUCTIONS(IF_IN_PROGRAM)
#define NO_UNROLL _Pragma("unroll 1")
#define SEE_OWN_WRITES()
