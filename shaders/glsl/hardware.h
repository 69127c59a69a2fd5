// GLSL's spelling of what common/shared.h takes from the hardware.
// vulkan/abilities.py sets both constants as it loads a module, and removes the shuffle if the device has none.

constant SUBGROUP = 1;
#define shuffled_word(word, distance) subgroupShuffleXor(word, uint(distance))

constant CONVERTS_HALVES = 0;
f32 widened_half(int bits) { return unpackHalf2x16(uint(bits)).x; }

// Packing may round in any way, so a conversion, which follows the float controls, rounds first.
int narrowed_to_half(f32 x) {
  precise f32 nearest = f32(float16_t(x));
  return int(packHalf2x16(vec2(nearest, 0.0)));
}
