// GLSL's spelling of what common/program.h needs.

#define OPERAND_VIEWS(type, suffix) \
  layout(binding = 4, std430) readonly buffer X0##suffix { type items[]; } x0##suffix; \
  layout(binding = 5, std430) readonly buffer X1##suffix { type items[]; } x1##suffix; \
  layout(binding = 6, std430) readonly buffer X2##suffix { type items[]; } x2##suffix; \
  layout(binding = 7, std430) readonly buffer X3##suffix { type items[]; } x3##suffix; \
  layout(binding = 8, std430) readonly buffer X4##suffix { type items[]; } x4##suffix; \
  layout(binding = 9, std430) readonly buffer X5##suffix { type items[]; } x5##suffix; \
  layout(binding = 10, std430) readonly buffer X6##suffix { type items[]; } x6##suffix; \
  layout(binding = 11, std430) readonly buffer X7##suffix { type items[]; } x7##suffix;
OPERAND_VIEWS(i8, _i8)
OPERAND_VIEWS(u16, _u16)
OPERAND_VIEWS(i32, _i32)
OPERAND_VIEWS(i64, _i64)
OPERAND_VIEWS(f32, _f32)
OPERAND_VIEWS(i32x2, _i32x2)
OPERAND_VIEWS(i32x4, _i32x4)
#if HAS_F64
OPERAND_VIEWS(f64, _f64)
#endif

// No device has to have more push constants than the 32 words.
layout(binding = 12, std140) uniform More { ivec4 quad[22]; } more;
#define MORE(n) more.quad[(n) >> 2][(n) & 3]

#if FLOATING
T exact_sum(T a, T b) {
  precise T sum = a + b;
  return sum;
}

T exact_product(T a, T b) {
  precise T product = a * b;
  return product;
}
#endif

// A loop, so that the driver copies the interpreter only for the instructions that there are.
// Mesa does not unroll it if it holds a loop of unknown length, as only an integer's power does.
#define OR_IF_AT(n, code) | (position == n ? code : 0)
int code_at(int position) { return 0 INSTRUCTIONS(OR_IF_AT); }
#define EACH_INSTRUCTION \
  UNROLL for (int position = 0; position < LENGTH; ++position) { \
    int code = code_at(position); \
    EXECUTE(position, code) \
  }
#define NO_UNROLL [[dont_unroll]]
// The views of a buffer need not be taken to overlap.
#define SEE_OWN_WRITES() memoryBarrierBuffer()
