// What the ops' formulas use, beyond shared.h.

#if FLOATING
FN T sigmoid(T x) { return ONE / (ONE + exp(-x)); }
FN T power(T base, T exponent) { return exponent == K(2.0) ? base * base : pow(base, exponent); }
#else
FN T power(T base, T exponent) {
  T result = ONE;
  for (; exponent > ZERO; exponent >>= 1) {
    if ((exponent & ONE) != ZERO) result *= base;
    base *= base;
  }
  return result;
}
#endif
