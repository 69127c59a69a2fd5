// Kahan's summation, whose error does not grow with the number of terms. `excess` is how much too large `total` is.
// An infinite total has none, or it would turn into NaN.

#ifdef VULKAN
#define AS_WRITTEN precise
#else
#define AS_WRITTEN
#endif

FN bool is_finite(T x) { return (bits_of(x) & MAGNITUDE_BITS) < bits_of(HIGHEST); }

#define ADD_COMPENSATED(total, excess, term) { \
    AS_WRITTEN T corrected = term - excess; \
    AS_WRITTEN T new_total = total + corrected; \
    AS_WRITTEN T new_excess = (new_total - total) - corrected; \
    excess = is_finite(new_excess) ? new_excess : ZERO; \
    total = new_total; }
