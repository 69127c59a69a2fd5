// What every kernel may use, in the subset that GLSL, CUDA and OpenCL C have in common.
//
// A kernel gets four buffers (b0 to b2 are inputs, b3 is the output) and 32 integer words. The words describe a
// four-axis problem: each buffer's first element, the sizes, each buffer's strides in elements, and a few arguments.
// It computes in the type T, and converts from and to the buffers' dtypes as it loads and stores.
//
// A language's prelude gives: the types i8, u16, i32, u32, i64, u64, f32, f64 and T; CAST(type, x); K(float literal);
// FN and UNROLL; AT(buffer, type, index); WORD(n); GROUP_ID, THREAD_ID and BARRIER(); bits_of_f32, f32_of_bits,
// bits_of_f64 and f64_of_bits; and for floats is_nan, quotient, and the functions of C's math.h that the formulas call.
// It also gives i32x2 and i32x4, which VECTOR2 and VECTOR4 make, and for floats Quad, of four T. Its hardware.h gives
// SUBGROUP, how many neighbouring threads can shuffle (1 if none can), and shuffled_word; and CONVERTS_HALVES, with
// widened_half and narrowed_to_half.
// The renderer defines FLOATING, UNSIGNED and WIDE (what T is), HAS_F64 (whether a buffer may hold float64),
// ONLY_MULTIPLIES (whether the kernel is a product), and the numbers of the dtypes, such as INT8, with their kinds and sizes as bits.

constant GROUP = 256;
// -1 leaves these to the words, so that one compiled kernel serves every small call.
constant KNOWN_DTYPES = -1;
constant KNOWN_OPCODE = -1;
include hardware.h;

#ifndef START_SKEW
#define START_SKEW(operand) 0
#endif
#define START(operand) (WORD(operand) + START_SKEW(operand))
#define SIZE(axis) WORD(4 + (axis))
#define STRIDE(operand, axis) WORD(8 + 4 * (operand) + (axis))
#define DTYPE(operand) ((KNOWN_DTYPES < 0 ? WORD(24) : KNOWN_DTYPES) >> 4 * (operand) & 15)
#define DTYPE_OR(known, operand) ((known) < 0 ? DTYPE(operand) : (known))  // for a kernel that is always told some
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

// Where the hardware does not promise to keep subnormals and round to even, float16 is converted with integers.
FN f32 f32_of_half(int bits) {
  // The hardware may give a NaN another sign, which signbit and copysign would show.
  if (CONVERTS_HALVES != 0 && ONLY_MULTIPLIES != 0) return widened_half(bits);
  if (CONVERTS_HALVES != 0) return f32_of_bits((bits_of_f32(widened_half(bits)) & 0x7fffffff) | (bits & 0x8000) << 16);
  int magnitude = bits & 0x7fff;
  int widened = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
  if (magnitude < 0x400) widened = bits_of_f32(CAST(f32, magnitude) * f32_of_bits(0x33800000));
  return f32_of_bits(widened | (bits & 0x8000) << 16);
}

// The sign is set apart: a NaN keeps it, and no compiler can merge this rounding with that of the op before.
FN int half_of_f32_bits(int bits) {
  if (CONVERTS_HALVES != 0) return (narrowed_to_half(f32_of_bits(bits & 0x7fffffff)) & 0x7fff) | (bits >> 16 & 0x8000);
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
FN i64 bits_of(T x) { return CAST(i64, x); }
#define is_nan(x) false
#endif

// The x of the thread whose number differs in the bit `distance`, which is below SUBGROUP. All have to come here.
FN T shuffled(T x, int distance) {
  int low = shuffled_word(CAST(i32, bits_of(x)), distance);
#if WIDE
  return value_of_bits(i64_of_words(low, shuffled_word(CAST(i32, bits_of(x) >> 32), distance)));
#else
  return value_of_bits(CAST(i64, low));
#endif
}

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

// An element as words. Only a dtype of eight bytes has a high one.
FN T from_words(int dtype, int low, int high) {
  if (dtype == FLOAT32) return CAST(T, f32_of_bits(low));
#if HAS_F64
  if (dtype == FLOAT64) return CAST(T, f64_of_bits(i64_of_words(low, high)));
#endif
  return BYTES_OF(dtype) == 8 ? from_wide(dtype, i64_of_words(low, high)) : from_narrow(dtype, low);
}
FN i32x2 words_of(i64 bits) { return VECTOR2(CAST(i32, bits), CAST(i32, bits >> 32)); }
FN i32x2 to_words(int dtype, T x) {
  if (dtype == FLOAT32) return VECTOR2(bits_of_f32(CAST(f32, x)), 0);
#if HAS_F64
  if (dtype == FLOAT64) return words_of(bits_of_f64(CAST(f64, x)));
#endif
  return BYTES_OF(dtype) == 8 ? words_of(to_wide(dtype, x)) : VECTOR2(to_narrow(dtype, x), 0);
}

// A quad is the four elements from i on, where i is a multiple of 4. It moves in one access, or two if they have eight
// bytes each. A window ends on 16 bytes, so a quad of smaller elements may be read if its first one exists.
// Count i from START or, in a fused kernel, from OPERAND_START.
#define LOAD4_WORDS(buffer, dtype, i, lows, highs) { \
    int quad_at = (i) >> 2; \
    highs = VECTOR4(0, 0, 0, 0); \
    if (BYTES_OF(dtype) == 4) { \
      lows = AT(buffer, i32x4, quad_at); \
    } else if (BYTES_OF(dtype) == 2) { \
      i32x2 pairs = AT(buffer, i32x2, quad_at); \
      lows = VECTOR4(pairs.x & 0xffff, pairs.x >> 16 & 0xffff, pairs.y & 0xffff, pairs.y >> 16 & 0xffff); \
    } else if (BYTES_OF(dtype) == 1) { \
      int bytes = AT(buffer, i32, quad_at); \
      lows = VECTOR4(bytes & 0xff, bytes >> 8 & 0xff, bytes >> 16 & 0xff, bytes >> 24 & 0xff); \
    } else { \
      i32x4 front = AT(buffer, i32x4, 2 * quad_at), back = AT(buffer, i32x4, 2 * quad_at + 1); \
      lows = VECTOR4(front.x, front.z, back.x, back.z); \
      highs = VECTOR4(front.y, front.w, back.y, back.w); \
    } }
// `values` is an array of four T.
#define LOAD4_AS(buffer, dtype, i, values) { \
    i32x4 quad_lows, quad_highs; \
    LOAD4_WORDS(buffer, dtype, i, quad_lows, quad_highs) \
    values[0] = from_words(dtype, quad_lows.x, quad_highs.x); \
    values[1] = from_words(dtype, quad_lows.y, quad_highs.y); \
    values[2] = from_words(dtype, quad_lows.z, quad_highs.z); \
    values[3] = from_words(dtype, quad_lows.w, quad_highs.w); }

FN int side_by_side(int low, int high, int bits) { return (low & ((1 << bits) - 1)) | high << bits; }
#define STORE4_WORDS(i, words0, words1, words2, words3) { \
    int quad_at = (i) >> 2; \
    i32x2 w0 = words0, w1 = words1, w2 = words2, w3 = words3; \
    if (BYTES_OF(DTYPE(3)) == 4) { \
      AT(b3, i32x4, quad_at) = VECTOR4(w0.x, w1.x, w2.x, w3.x); \
    } else if (BYTES_OF(DTYPE(3)) == 2) { \
      AT(b3, i32x2, quad_at) = VECTOR2(side_by_side(w0.x, w1.x, 16), side_by_side(w2.x, w3.x, 16)); \
    } else if (BYTES_OF(DTYPE(3)) == 1) { \
      AT(b3, i32, quad_at) = side_by_side(side_by_side(w0.x, w1.x, 8), side_by_side(w2.x, w3.x, 8), 16); \
    } else { \
      AT(b3, i32x4, 2 * quad_at) = VECTOR4(w0.x, w0.y, w1.x, w1.y); \
      AT(b3, i32x4, 2 * quad_at + 1) = VECTOR4(w2.x, w2.y, w3.x, w3.y); \
    } }
#define STORE4(i, values) STORE4_WORDS(i, to_words(DTYPE(3), values[0]), to_words(DTYPE(3), values[1]), \
    to_words(DTYPE(3), values[2]), to_words(DTYPE(3), values[3]))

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
