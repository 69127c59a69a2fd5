// A fused kernel's straight-line program of elementwise ops. Its instructions are constants, so the compiler folds this
// interpreter away and leaves the program's own arithmetic. gpu/chain.py encodes them.
//
// Such a kernel has eight more inputs, x0 to x7, and more words: their starts, their strides, and 64-bit numbers.
// The first eight numbers are where an operand that counts begins, and the others are the program's constants.
// Floats of every dtype are computed in T and rounded to their own after each instruction.
//
// A language's operands.h gives: those buffers and MORE(n); for floats exact_sum and exact_product, which are
// never contracted; EACH_INSTRUCTION, which does EXECUTE for each; NO_UNROLL; and SEE_OWN_WRITES().
#define FUSED

constant OPERANDS = 0;
constant OPERAND_DTYPES = 0;
constant LENGTH = 0;
constant RESULT = 0;
instructions;
include opcodes.h;
include operands.h;

#define MOST_OPERANDS 8
#define OPERAND_DTYPE(n) (OPERAND_DTYPES >> 4 * (n) & 15)  // or COUNTS
#ifndef OPERAND_START
#define OPERAND_START(n) MORE(n)
#endif
#define OPERAND_STRIDE(n, axis) MORE(MOST_OPERANDS + 4 * (n) + (axis))
#define NUMBER(n) i64_of_words(MORE(5 * MOST_OPERANDS + 2 * (n)), MORE(5 * MOST_OPERANDS + 2 * (n) + 1))

#define OPCODE_OF(code) ((code) & 63)
#define FIELD_OF(code, n) ((code) >> 6 * ((n) + 1) & 63)
#define DTYPE_OF(code) ((code) >> 24 & 15)
#define INPUT_DTYPE_OF(code) ((code) >> 28 & 15)

#define I i32
#define U u32
#define BITS 32
#define OF_I(name) name##_i32
include integers.h;
#define I i64
#define U u64
#define BITS 64
#define OF_I(name) name##_i64
include integers.h;
#define I u64
#define U u64
#define BITS 64
#define OF_I(name) name##_u64
include integers.h;

// An integer is in all three, and a float only in the last. What no instruction reads is never computed.
struct Value {
  i32 narrow;
  i64 wide;
  T real;
};

FN Value of_narrow(int dtype, i32 x) {
  Value value;
  value.narrow = wrapped(dtype, x);
  value.wide = dtype == UINT32 ? CAST(i64, CAST(u32, x)) : CAST(i64, value.narrow);
  value.real = dtype == UINT32 || dtype == UINT64 ? from_wide(dtype, value.wide) : CAST(T, value.narrow);
  return value;
}

FN Value of_wide(int dtype, i64 x) {
  Value value = of_narrow(dtype, dtype == BOOL ? (x != 0 ? 1 : 0) : CAST(i32, x));
  if (BYTES_OF(dtype) == 8) {
    value.wide = x;
    value.real = from_wide(dtype, x);
  }
  return value;
}

FN Value of_real(T x) {
  Value value;
  value.narrow = 0;
  value.wide = CAST(i64, 0);
  value.real = x;
  return value;
}

#if FLOATING
include formulas.h;

FN T negated(T a) { return -a; }

FN T compute(int opcode, T a, T b, T c) {
  FLOAT_FORMULAS
  return a;
}

FN Value rounded(int dtype, T x) {
  if (dtype == FLOAT16) return of_real(CAST(T, f32_of_half(half_of(x))));
  if (IS_FLOAT(dtype)) return of_real(dtype == FLOAT32 ? CAST(T, CAST(f32, x)) : x);
  if (BYTES_OF(dtype) == 8) return of_wide(dtype, to_wide(dtype, x));
  return of_narrow(dtype, to_narrow(dtype, x));
}

// By way of float64, a wide integer would be rounded twice on its way to float32.
FN T real_of_integer(int dtype, int source, Value x) {
  if (dtype != FLOAT32 || BYTES_OF(source) < 8) return x.real;
  return CAST(T, IS_UNSIGNED(source) ? CAST(f32, CAST(u64, x.wide)) : CAST(f32, x.wide));
}
#endif

FN Value of_number(int dtype, i64 bits) {
  if (IS_FLOAT(dtype)) return of_real(value_of_bits(bits));
  return of_wide(dtype, bits);
}

FN Value executed(int code, Value a, Value b, Value c) {
  int opcode = OPCODE_OF(code), dtype = DTYPE_OF(code), inputs = INPUT_DTYPE_OF(code);
#if FLOATING
  // Only a conversion makes a float of an integer.
  if (IS_FLOAT(inputs) || IS_FLOAT(dtype)) {
    return rounded(dtype, IS_FLOAT(inputs) ? compute(opcode, a.real, b.real, c.real) : real_of_integer(dtype, inputs, a));
  }
#endif
  if (BYTES_OF(inputs) < 8 && inputs != UINT32) return of_narrow(dtype, compute_i32(opcode, a.narrow, b.narrow, c.narrow));
  return of_wide(dtype, inputs != UINT64 ? compute_i64(opcode, a.wide, b.wide, c.wide) :
      CAST(i64, compute_u64(opcode, CAST(u64, a.wide), CAST(u64, b.wide), CAST(u64, c.wide))));
}

FN bool is_outside_domain(int code, Value b) {
  int inputs = INPUT_DTYPE_OF(code);
  if (OPCODE_OF(code) != OPCODE_POW || IS_FLOAT(inputs) || IS_UNSIGNED(inputs)) return false;
  return BYTES_OF(inputs) == 8 ? sign_bits_i64(b.wide) != 0 : b.narrow < 0;
}

#define FETCH(n, buffer) \
  registers[n] = of_real(ZERO); \
  if (n < OPERANDS) { \
    int offset = at0 * OPERAND_STRIDE(n, 0) + at1 * OPERAND_STRIDE(n, 1) + at2 * OPERAND_STRIDE(n, 2) + \
        at3 * OPERAND_STRIDE(n, 3), place = OPERAND_START(n) + offset; \
    if (OPERAND_DTYPE(n) == COUNTS) registers[n] = of_wide(INT64, NUMBER(n) + CAST(i64, offset)); \
    else if (OPERAND_DTYPE(n) == FLOAT16) registers[n].real = from_narrow(FLOAT16, LOAD_NARROW(buffer, FLOAT16, place)); \
    else if (OPERAND_DTYPE(n) == FLOAT32) registers[n].real = CAST(T, AT(buffer, f32, place)); \
    else if (OPERAND_DTYPE(n) == FLOAT64) registers[n].real = LOAD_F64(buffer, place); \
    else if (BYTES_OF(OPERAND_DTYPE(n)) == 8) registers[n] = of_wide(OPERAND_DTYPE(n), AT(buffer, i64, place)); \
    else registers[n] = of_narrow(OPERAND_DTYPE(n), LOAD_NARROW(buffer, OPERAND_DTYPE(n), place)); \
  }

// A constant's first field is its number.
#define EXECUTE(n, code) \
  if (OPCODE_OF(code) == OPCODE_CONSTANT) { \
    registers[MOST_OPERANDS + n] = of_number(DTYPE_OF(code), NUMBER(FIELD_OF(code, 0))); \
  } else { \
    outside_domain = outside_domain || is_outside_domain(code, registers[FIELD_OF(code, 1)]); \
    registers[MOST_OPERANDS + n] = \
        executed(code, registers[FIELD_OF(code, 0)], registers[FIELD_OF(code, 1)], registers[FIELD_OF(code, 2)]); \
  }

// On `registers`, whose operands are filled. A result that is not `wanted` reports no fault.
#define RUN_PROGRAM(wanted) { \
    bool outside_domain = false; \
    EACH_INSTRUCTION \
    if (outside_domain && (wanted)) REPORT(OUTSIDE_DOMAIN, CAST(i64, 0)) }

// The program's result at a place of the four axes. `first` is a statement that fills the first register.
#define EVALUATE_FROM(first, result, i0, i1, i2, i3, wanted) { \
    int at0 = i0, at1 = i1, at2 = i2, at3 = i3; \
    Value registers[MOST_OPERANDS + MOST_INSTRUCTIONS]; \
    first FETCH(1, x1) FETCH(2, x2) FETCH(3, x3) FETCH(4, x4) FETCH(5, x5) FETCH(6, x6) FETCH(7, x7) \
    RUN_PROGRAM(wanted) \
    result = registers[RESULT]; }
