// CUDA's spelling of what common/program.h needs.

struct More {
  char* buffer[8];
  int word[88];
};

#define x0 more.buffer[0]
#define x1 more.buffer[1]
#define x2 more.buffer[2]
#define x3 more.buffer[3]
#define x4 more.buffer[4]
#define x5 more.buffer[5]
#define x6 more.buffer[6]
#define x7 more.buffer[7]
#define MORE(n) more.word[n]
#undef KERNEL
#define KERNEL \
  extern "C" __global__ void LAUNCH_BOUNDS run(char* b0, char* b1, char* b2, char* b3, const Words words, const More more)

#if FLOATING && WIDE
#define exact_sum __dadd_rn
#define exact_product __dmul_rn
#elif FLOATING
#define exact_sum __fadd_rn
#define exact_product __fmul_rn
#endif

#define IF_IN_PROGRAM(n, code) if constexpr (n < LENGTH) { EXECUTE(n, code) }
#define EACH_INSTRUCTION INSTRUCTIONS(IF_IN_PROGRAM)
#define NO_UNROLL _Pragma("unroll 1")
#define SEE_OWN_WRITES()
