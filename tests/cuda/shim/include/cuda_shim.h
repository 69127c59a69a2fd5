// What NVRTC has built in, for a host compiler. It includes nothing, so that a kernel compiles quickly.
#pragma once

struct uint3 {
  unsigned x, y, z;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

extern "C" {
[[gnu::const]] uint3 shim_thread();
[[gnu::const]] uint3 shim_block();
void shim_sync_block(int line);
void shim_sync_warp(int line);
int shim_shuffle(int word, int distance);
[[noreturn]] void shim_fault(const char* what);
}

#define __global__
#define __device__
// So that a thread's own arrays do not escape, and their accesses need no hooks.
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("block_memory")))
#define __syncthreads() shim_sync_block(__LINE__)
#define __syncwarp() shim_sync_warp(__LINE__)
#define __shfl_xor_sync(everyone, word, distance) shim_shuffle(word, distance)
#define threadIdx shim_thread()
#define blockIdx shim_block()

// The linker defines these if the kernel has shared memory.
extern "C" [[gnu::weak]] char __start_block_memory[], __stop_block_memory[];
extern "C" {
char* shim_shared_memory[2] = {__start_block_memory, __stop_block_memory};
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int2 make_int2(int x, int y) { return {x, y}; }
inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

// PTX's cvt, which has one NaN in each direction.
inline float widened_half(int bits) {
  int magnitude = bits & 0x7fff;
  if (magnitude > 0x7c00) return __int_as_float(0x7fffffff);
  float value = magnitude == 0x7c00 ? __builtin_inff() : __int_as_float(magnitude << 13) * 0x1p112f;
  return bits & 0x8000 ? -value : value;
}

inline int narrowed_to_half(float x) {
  if (x != x) return 0x7fff;
  int sign = __float_as_int(x) >> 16 & 0x8000;
  float size = __builtin_fabsf(x);
  if (size >= 65520.0f) return sign | 0x7c00;
  // Next to this power of two, a float has the spacing that a half has at `size`.
  float large = __int_as_float(max(__float_as_int(size) & 0x7f800000, 0x38800000)) * 0x1p13f;
  return sign | __float_as_int((size + large - large) * 0x1p-112f) >> 13;
}

#define SHIM_MATH(name)          \
  extern "C" double name(double); \
  inline float name(float x) { return __builtin_##name##f(x); }
SHIM_MATH(exp)
SHIM_MATH(log)
SHIM_MATH(sqrt)
SHIM_MATH(tanh)
SHIM_MATH(erf)
SHIM_MATH(erfc)
SHIM_MATH(expm1)
SHIM_MATH(log1p)
SHIM_MATH(sin)
SHIM_MATH(cos)
SHIM_MATH(floor)
SHIM_MATH(rint)

#define SHIM_MATH_OF_TWO(name)            \
  extern "C" double name(double, double); \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }
SHIM_MATH_OF_TWO(pow)
SHIM_MATH_OF_TWO(fmod)
SHIM_MATH_OF_TWO(copysign)
SHIM_MATH_OF_TWO(atan2)
