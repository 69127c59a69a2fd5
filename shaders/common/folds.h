// How reductions, scans and scatters combine values. The renderer numbers the folds, such as FOLD_SUM, and writes in
// their formulas and neutral values from their table.

#if FLOATING
#define HIGHEST CAST(T, f32_of_bits(0x7f800000))
#define LOWEST (-HIGHEST)
#elif UNSIGNED
#define HIGHEST (~ZERO)
#define LOWEST ZERO
#elif WIDE
#define HIGHEST HIGHEST_I64
#define LOWEST LOWEST_I64
#else
#define HIGHEST (~LOWEST_I32)
#define LOWEST LOWEST_I32
#endif

// The rescaled folds of fold.kernel are in no table. They are sums.
FN T combine(int fold, T a, T b) {
  FOLD_FORMULAS
  return a + b;
}

FN T neutral(int fold) {
  FOLD_NEUTRALS
  return ZERO;
}

#define SQUARES(fold) ((SQUARING_FOLDS >> (fold) & 1) != 0)
