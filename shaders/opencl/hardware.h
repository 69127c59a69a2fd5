// OpenCL C's spelling of what common/shared.h takes from the hardware.

// OpenCL promises neither a subgroup's size nor which threads are in it.
enum { SUBGROUP = 1 };
#define shuffled_word(word, distance) (word)

// These need no extension, and have to keep subnormals.
#define CONVERTS_HALVES 1
FN f32 widened_half(int bits) {
  u16 stored = CAST(u16, bits);
  return vload_half(0, (const half*)&stored);
}

FN int narrowed_to_half(f32 x) {
  u16 stored;
  vstore_half_rte(x, 0, (half*)&stored);
  return stored;
}
