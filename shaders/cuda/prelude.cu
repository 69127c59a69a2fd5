// CUDA's spelling of what common/shared.h needs. It takes no header, so NVRTC alone can compile it.

typedef signed char i8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
typedef int2 i32x2;
typedef int4 i32x4;
struct __align__(16) Quad {
  T x, y, z, w;
};
struct Words {
  int word[32];
};

#if FLOATING && WIDE
#define K(literal) literal
#else
#define K(literal) literal##f
#endif

#define CAST(type, x) ((type)(x))
#define VECTOR2 make_int2
#define VECTOR4 make_int4
#define FN __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define AT(buffer, type, index) ((type*)buffer)[index]
#define WORD(n) words.word[n]
#define GROUP_ID ((int)blockIdx.x)
#define THREAD_ID ((int)threadIdx.x)
#define BARRIER() __syncthreads()
#define bits_of_f32 __float_as_int
#define f32_of_bits __int_as_float
#define bits_of_f64 __double_as_longlong
#define f64_of_bits __longlong_as_double
#if FLOATING
#define is_nan(x) ((x) != (x))
#define quotient(a, b) ((a) / (b))
#endif

#define LAUNCH_BOUNDS __launch_bounds__(GROUP)
// Left alone, the compiler may spill a few registers to fit one more group on a multiprocessor. A kernel can instead
// define LAUNCH_BOUNDS as this: how many threads have to fit.
#define ROOM_FOR_THREADS(count) __launch_bounds__(GROUP, (count) / GROUP)
#define KERNEL extern "C" __global__ void LAUNCH_BOUNDS run(char* b0, char* b1, char* b2, char* b3, const Words words)
