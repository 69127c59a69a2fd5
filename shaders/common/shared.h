// What every kernel may use, in the subset that GLSL, CUDA and OpenCL C have in common.
//
// A kernel gets four buffers (b0 to b2 are inputs, b3 is the output) and 32 integer words. The words describe a
// four-axis problem: each buffer's first element, the sizes, each buffer's strides in elements, and a few arguments.
// It computes in the type T, and converts from and to the buffers' dtypes as it loads and stores.
//
// A language's prelude gives: the types i8, u16, i32, u32, i64, u64, f32, f64 and T; CAST(type, x); K(float literal);
// FN and UNROLL; AT(buffer, type, index); WORD(n); GROUP_ID, THREAD_ID and BARRIER(); bits_of_f32, f32_of_bits,
// bits_of_f64 and f64_of_bits; and for floats is_nan, quotient, and the functions of C's math.h that the formulas call.
// The renderer defines FLOATING, UNSIGNED and WIDE (what T is), HAS_F64 (whether a buffer may hold float64), and the
// numbers of the dtypes, such as INT8, with their kinds and sizes as bits.

constant GROUP = 256;
// -1 leaves these to the words, so that one compiled kernel serves every small call.
constant KNOWN_DTYPES = -1;
constant KNOWN_OPCODE = -1;

#define START(operand) WORD(operand)
#define SIZE(axis) WORD(4 + (axis))
#define STRIDE(operand, axis) WORD(8 + 4 * (operand) + (axis))
#define DTYPE(operand) ((KNOWN_DTYPES < 0 ? WORD(24) : KNOWN_DTYPES) >> 4 * (operand) & 15)
#define OPCODE (KNOWN_OPCODE < 0 ? WORD(25) : KNOWN_OPCODE)
#define ARGUMENT(n) WORD(26 + (n))

// Where item number `line` of the first three axes begins.
#define LINE_START(operand, line) (START(operand) + (line) / SIZE(2) / SIZE(1) * STRIDE(operand, 0) + \
    (line) / SIZE(2) % SIZE(1) * STRIDE(operand, 1) + (line) % SIZE(2) * STRIDE(operand, 2))
#define LINE_COUNT (SIZE(0) * SIZE(1) * SIZE(2))

#define IS_FLOAT(dtype) ((FLOAT_DTYPES >> (dtype) & 1) != 0)
#define IS_UNSIGNED(dtype) ((UNSIGNED_DTYPES >> (dtype) & 1) != 0)
#define BYTES_OF(dtype) (1 << (SIZE_EXPONENTS >> 2 * (dtype) & 3))

#define ZERO CAST(T, 0)
#define ONE CAST(T, 1)
#define LOWEST_I32 (-2147483647 - 1)
#define LOWEST_I64 (CAST(i64, 1) << 63)
#define HIGHEST_I64 (~LOWEST_I64)

FN i64 i64_of_words(int low, int high) { return CAST(i64, high) << 32 | CAST(i64, CAST(u32, low)); }

// float16 is converted with integer arithmetic: every device has that, and it rounds the same on all of them.
FN f32 f32_of_half(int bits) {
  int magnitude = bits & 0x7fff;
  int widened = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
  if (magnitude < 0x400) widened = bits_of_f32(CAST(f32, magnitude) * f32_of_bits(0x33800000));
  return f32_of_bits(widened | (bits & 0x8000) << 16);
}

FN int half_of_f32_bits(int bits) {
  int magnitude = bits & 0x7fffffff, rounded = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  if (magnitude < 0x477ff000) {
    bool normal = magnitude >= 0x38800000;
    int exact = normal ? magnitude - 0x38000000 : (magnitude & 0x7fffff) | 0x800000;
    int dropped = normal ? 13 : magnitude < 0x32000000 ? 26 : 126 - (magnitude >> 23);
    rounded = (exact + (1 << (dropped - 1)) - 1 + (exact >> dropped & 1)) >> dropped;
  }
  return rounded | (bits >> 16 & 0x8000);
}

FN int half_of(T x) {
  int bits = bits_of_f32(CAST(f32, x));
#if FLOATING && WIDE
  // Rounding to odd on the way down keeps the second rounding right.
  T near = CAST(T, f32_of_bits(bits));
  if (near != x && !is_nan(x) && (bits & 1) == 0) bits += (near > x) == (x > ZERO) ? -1 : 1;
#endif
  return half_of_f32_bits(bits);
}

#if FLOATING
// NaN and what is out of range become the lowest integer, as on the CPU.
FN i32 i32_of(T x) { return x > K(-2147483648.0) && x < K(2147483648.0) ? CAST(i32, x) : LOWEST_I32; }
FN i64 i64_of(T x) { return x > K(-9223372036854775808.0) && x < K(9223372036854775808.0) ? CAST(i64, x) : LOWEST_I64; }
FN i64 u64_bits_of(T x) { return x >= K(9223372036854775808.0) && x < K(18446744073709551616.0) ? CAST(i64, CAST(u64, x)) : i64_of(x); }
#if WIDE
FN T value_of_bits(i64 bits) { return f64_of_bits(bits); }
FN i64 bits_of(T x) { return bits_of_f64(x); }
#define MAGNITUDE_BITS HIGHEST_I64
#else
FN T value_of_bits(i64 bits) { return f32_of_bits(CAST(i32, bits)); }
FN i64 bits_of(T x) { return CAST(i64, bits_of_f32(x)); }
#define MAGNITUDE_BITS CAST(i64, 0x7fffffff)
#endif
FN T absolute(T x) { return value_of_bits(bits_of(x) & MAGNITUDE_BITS); }
#else
FN i32 i32_of(T x) { return CAST(i32, x); }
FN i64 i64_of(T x) { return CAST(i64, x); }
FN i64 u64_bits_of(T x) { return CAST(i64, x); }
FN T value_of_bits(i64 bits) { return CAST(T, bits); }
#define is_nan(x) false
#endif

// As in NumPy, a NaN wins.
FN T larger(T a, T b) { return a > b || is_nan(a) ? a : b; }
FN T smaller(T a, T b) { return a < b || is_nan(a) ? a : b; }
FN T truth(bool holds) { return holds ? ONE : ZERO; }

#if HAS_F64
#define LOAD_F64(buffer, i) CAST(T, AT(buffer, f64, i))
#define STORE_F64(i, x) AT(b3, f64, i) = CAST(f64, x)
#else
#define LOAD_F64(buffer, i) ZERO
#define STORE_F64(i, x)
#endif

// The value that an integer dtype, or bool, keeps of these bits.
FN i32 wrapped(int dtype, i32 bits) {
  int spare = 32 - 8 * min(BYTES_OF(dtype), 4);
  u32 kept = CAST(u32, bits) << spare;
  return dtype == BOOL ? (bits != 0 ? 1 : 0) : IS_UNSIGNED(dtype) ? CAST(i32, kept >> spare) : CAST(i32, kept) >> spare;
}

// All dtypes but float32 and float64 move as bits: the narrow ones, of up to four bytes, in an i32.
FN T from_narrow(int dtype, i32 bits) {
  if (dtype == FLOAT16) return CAST(T, f32_of_half(bits));
  return dtype == UINT32 ? CAST(T, CAST(u32, bits)) : CAST(T, wrapped(dtype, bits));
}
FN i32 to_narrow(int dtype, T x) {
  if (dtype == FLOAT16) return half_of(x);
  return dtype == BOOL ? (x != ZERO ? 1 : 0) : dtype == UINT32 ? CAST(i32, i64_of(x)) : i32_of(x);
}
FN T from_wide(int dtype, i64 bits) { return IS_UNSIGNED(dtype) ? CAST(T, CAST(u64, bits)) : CAST(T, bits); }
FN i64 to_wide(int dtype, T x) { return IS_UNSIGNED(dtype) ? u64_bits_of(x) : i64_of(x); }

#define LOAD_NARROW(buffer, dtype, i) ( \
    BYTES_OF(dtype) == 1 ? CAST(i32, AT(buffer, i8, i)) : \
    BYTES_OF(dtype) == 2 ? CAST(i32, CAST(u32, AT(buffer, u16, i))) : AT(buffer, i32, i))
#define LOAD_AS(buffer, dtype, i) ( \
    dtype == FLOAT32 ? CAST(T, AT(buffer, f32, i)) : \
    dtype == FLOAT64 ? LOAD_F64(buffer, i) : \
    BYTES_OF(dtype) == 8 ? from_wide(dtype, AT(buffer, i64, i)) : from_narrow(dtype, LOAD_NARROW(buffer, dtype, i)))
#define LOAD_0(i) LOAD_AS(b0, DTYPE(0), i)
#define LOAD_1(i) LOAD_AS(b1, DTYPE(1), i)
#define LOAD_2(i) LOAD_AS(b2, DTYPE(2), i)

#define STORE_NARROW(i, bits) { \
    i32 narrow_bits = bits; \
    if (BYTES_OF(DTYPE(3)) == 1) AT(b3, i8, i) = CAST(i8, narrow_bits); \
    else if (BYTES_OF(DTYPE(3)) == 2) AT(b3, u16, i) = CAST(u16, CAST(u32, narrow_bits)); \
    else AT(b3, i32, i) = narrow_bits; }
#define STORE(i, x) { \
    if (DTYPE(3) == FLOAT32) AT(b3, f32, i) = CAST(f32, x); \
    else if (DTYPE(3) == FLOAT64) { STORE_F64(i, x); } \
    else if (BYTES_OF(DTYPE(3)) == 8) AT(b3, i64, i) = to_wide(DTYPE(3), x); \
    else STORE_NARROW(i, to_narrow(DTYPE(3), x)) }

// For an output whose dtype is T's own.
#if FLOATING && WIDE
#define OUT(i) AT(b3, f64, i)
#elif FLOATING
#define OUT(i) AT(b3, f32, i)
#elif WIDE
#define OUT(i) AT(b3, i64, i)
#else
#define OUT(i) AT(b3, i32, i)
#endif

// A kernel that finds the data wrong says so in b2, whose first int64 was 0; the second is the value at fault.
#define REPORT(fault, value) { AT(b2, i64, START(2)) = CAST(i64, fault); AT(b2, i64, START(2) + 1) = value; }
#define INDEX_OUT_OF_RANGE 1
#define OUTSIDE_DOMAIN 2
