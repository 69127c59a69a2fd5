// Powers of two, by which floats are scaled without rounding.

#if WIDE
#define TWO_TO(exponent) f64_of_bits(CAST(i64, 1023 + (exponent)) << 52)
#define BY_WIDTH(narrow, wide) (wide)
#else
#define TWO_TO(exponent) f32_of_bits((127 + (exponent)) << 23)
#define BY_WIDTH(narrow, wide) (narrow)
#endif

// GLSL's compilers may reorder products, and would square a value before they scale it.
FN T times_unit(T x, T unit) {
#ifdef VULKAN
  precise
#endif
  T result = x * unit;
  return result;
}
