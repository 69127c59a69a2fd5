// CUDA's spelling of what common/shared.h takes from the hardware.

constexpr int SUBGROUP = 32;
#define shuffled_word(word, distance) __shfl_xor_sync(0xffffffffu, word, distance)

#define CONVERTS_HALVES 1
#ifdef __CUDACC_RTC__  // a host compiler has to bring its own
FN f32 widened_half(int bits) {
  f32 x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(CAST(u16, bits)));
  return x;
}

FN int narrowed_to_half(f32 x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif
