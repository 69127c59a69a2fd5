// A program's ops on the integer type I, whose unsigned twin is U. OF_I(name) gives each of them a name of that type.
// Sums and products are unsigned, or a compiler could assume that they never wrap, and simplify across instructions.

FN I OF_I(exact_sum)(I a, I b) { return CAST(I, CAST(U, a) + CAST(U, b)); }
FN I OF_I(exact_product)(I a, I b) { return CAST(I, CAST(U, a) * CAST(U, b)); }
FN I OF_I(negated)(I a) { return CAST(I, CAST(U, 0) - CAST(U, a)); }
FN I OF_I(absolute)(I a) { return a < 0 ? OF_I(negated)(a) : a; }
FN I OF_I(larger)(I a, I b) { return a > b ? a : b; }
FN I OF_I(smaller)(I a, I b) { return a < b ? a : b; }
FN I OF_I(truth)(bool holds) { return CAST(I, holds ? 1 : 0); }

FN I OF_I(power)(I base, I exponent) {
  I result = CAST(I, 1);
  if (HAS_INTEGER_POWER == 0) return result;
  for (; exponent > 0; exponent >>= 1) {
    if ((exponent & 1) != 0) result = OF_I(exact_product)(result, base);
    base = OF_I(exact_product)(base, base);
  }
  return result;
}

FN I OF_I(compute)(int opcode, I a, I b, I c) {
  INTEGER_FORMULAS
  return a;
}

#undef I
#undef U
#undef OF_I
