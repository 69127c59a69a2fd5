// What the ops' formulas use for floats, beyond shared.h and the prelude.

FN T sigmoid(T x) { return ONE / (ONE + exp(-x)); }
FN T power(T base, T exponent) { return exponent == K(2.0) ? base * base : pow(base, exponent); }
FN T signed_like(T a, T b) { return copysign(a, b); }

#if WIDE
#define FRACTION_BITS 52
#define EXPONENT_BIAS 1023
#define SCALED_BEYOND 400
#define SCALED_BY 700
#else
#define FRACTION_BITS 23
#define EXPONENT_BIAS 127
#define SCALED_BEYOND 44
#define SCALED_BY 90
#endif
FN T two_to_the(int n) { return value_of_bits(CAST(i64, n + EXPONENT_BIAS) << FRACTION_BITS); }

// Scaling by a power of two keeps the squares in range, and rounds nothing. An infinity wins over a NaN.
FN T hypotenuse(T a, T b) {
  T size = larger(absolute(a), absolute(b)), infinity = two_to_the(EXPONENT_BIAS + 1);
  int shift = size > two_to_the(SCALED_BEYOND) ? -SCALED_BY : size < two_to_the(-SCALED_BEYOND) ? SCALED_BY : 0;
  T x = a * two_to_the(shift), y = b * two_to_the(shift);
  return absolute(a) == infinity || absolute(b) == infinity ? infinity : sqrt(x * x + y * y) * two_to_the(-shift);
}

// A power of two, which has no fraction, gives a whole number.
FN T binary_log(T x) {
  T result = log(x) * K(1.4426950408889634);
  return (bits_of(x * (x < ONE ? two_to_the(FRACTION_BITS) : ONE)) << (64 - FRACTION_BITS)) == CAST(i64, 0) ? rint(result) : result;
}

// Whether a quotient that was cut towards 0, and left this rest, lies above the floor.
FN bool is_above_floor(T rest, T divisor) { return rest != ZERO && (rest < ZERO) != (divisor < ZERO); }

FN T modulo(T a, T b) {
  T rest = fmod(a, b);
  return is_above_floor(rest, b) ? rest + b : copysign(rest, b);
}

// From the exact rest, since a / b may have been rounded up to a whole number. A half goes down, as in NumPy.
FN T floored(T a, T b) {
  T rest = b == ZERO ? ZERO : fmod(a, b);
  T nearly = quotient(a - rest, b) - truth(is_above_floor(rest, b)), below = floor(nearly);
  return copysign(below + truth(nearly - below > K(0.5)), copysign(ONE, a) * copysign(ONE, b));
}
