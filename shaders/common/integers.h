// The ops on the integer type I, whose unsigned twin U has BITS bits. OF_I(name) gives each a name of that type.
// Sums and products are unsigned, or a compiler could assume that they never wrap, and simplify across instructions.

#define I_ZERO CAST(I, 0)
#define I_ONE CAST(I, 1)

// All ones if it is negative, and else 0. lavapipe 22 gets `< 0` wrong for a widened int32.
FN I OF_I(sign_bits)(I a) { return a >> (BITS - 1) >> 1; }

FN I OF_I(exact_sum)(I a, I b) { return CAST(I, CAST(U, a) + CAST(U, b)); }
FN I OF_I(exact_product)(I a, I b) { return CAST(I, CAST(U, a) * CAST(U, b)); }
FN I OF_I(negated)(I a) { return CAST(I, CAST(U, 0) - CAST(U, a)); }
FN I OF_I(absolute)(I a) { return CAST(I, CAST(U, a ^ OF_I(sign_bits)(a)) - CAST(U, OF_I(sign_bits)(a))); }
FN I OF_I(larger)(I a, I b) { return a > b ? a : b; }
FN I OF_I(smaller)(I a, I b) { return a < b ? a : b; }
FN I OF_I(truth)(bool holds) { return holds ? I_ONE : I_ZERO; }

FN I OF_I(power)(I base, I exponent) {
  I result = I_ONE;
  for (; exponent > I_ZERO; exponent >>= 1) {
    if ((exponent & I_ONE) != I_ZERO) result = OF_I(exact_product)(result, base);
    base = OF_I(exact_product)(base, base);
  }
  return result;
}

// It divides the magnitudes: the lowest integer over -1 may trap, and GLSL leaves negative remainders undefined.
FN I OF_I(floored)(I a, I b) {
  if (b == I_ZERO) return I_ZERO;
  U over = CAST(U, OF_I(absolute)(a)), under = CAST(U, OF_I(absolute)(b)), whole = over / under;
  if (OF_I(sign_bits)(a) == OF_I(sign_bits)(b)) return CAST(I, whole);
  return whole * under == over ? OF_I(negated)(CAST(I, whole)) : CAST(I, ~whole);
}

FN I OF_I(modulo)(I a, I b) {
  return b == I_ZERO ? I_ZERO : CAST(I, CAST(U, a) - CAST(U, OF_I(floored)(a, b)) * CAST(U, b));
}

// A negative count is a huge one.
FN I OF_I(shifted_left)(I a, I b) { return CAST(U, b) < CAST(U, BITS) ? CAST(I, CAST(U, a) << CAST(i32, b)) : I_ZERO; }
FN I OF_I(shifted_right)(I a, I b) { return CAST(U, b) < CAST(U, BITS) ? a >> CAST(i32, b) : OF_I(sign_bits)(a); }

FN I OF_I(compute)(int opcode, I a, I b, I c) {
  INTEGER_FORMULAS
  return a;
}

#undef I
#undef U
#undef BITS
#undef OF_I
#undef I_ZERO
#undef I_ONE
