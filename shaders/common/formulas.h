// What the ops' formulas use for floats, beyond shared.h and the prelude.

FN T sigmoid(T x) { return ONE / (ONE + exp(-x)); }
FN T power(T base, T exponent) { return exponent == K(2.0) ? base * base : pow(base, exponent); }
FN T signed_like(T a, T b) { return copysign(a, b); }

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
