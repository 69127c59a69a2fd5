// OpenCL C's spelling of what common/shared.h needs.

#if HAS_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#define bits_of_f64 as_long
#define f64_of_bits as_double
#endif

typedef char i8;
typedef ushort u16;
typedef int i32;
typedef uint u32;
typedef long i64;
typedef ulong u64;
typedef float f32;
typedef int2 i32x2;
typedef int4 i32x4;
#if FLOATING && WIDE
typedef double4 Quad;
#elif FLOATING
typedef float4 Quad;
#endif
typedef struct {
  int word[32];
} Words;

#if FLOATING && WIDE
#define K(literal) literal
#else
#define K(literal) literal##f
#endif

#define CAST(type, x) ((type)(x))
#define VECTOR2(x, y) ((int2)(x, y))
#define VECTOR4(x, y, z, w) ((int4)(x, y, z, w))
#define FN static inline
#define UNROLL _Pragma("unroll")
// A window into somebody else's buffer may begin off 16 bytes. It is moved back to them, and its START forward.
#define SKEW(buffer) ((int)((size_t)(buffer##_start + buffer##_offset) & 15))
#define START_SKEW(n) (((n) == 0 ? SKEW(b0) : (n) == 1 ? SKEW(b1) : (n) == 2 ? SKEW(b2) : SKEW(b3)) / BYTES_OF(DTYPE(n)))
#define AT(buffer, type, index) ((__global type*)(buffer##_start + buffer##_offset - SKEW(buffer)))[index]
#define WORD(n) words.word[n]
#define GROUP_ID ((int)get_group_id(0))
#define THREAD_ID ((int)get_local_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define bits_of_f32 as_int
#define f32_of_bits as_float
#if FLOATING
#define is_nan(x) ((x) != (x))
#define quotient(a, b) ((a) / (b))

// PoCL 3's log1p drops the last bit of a subnormal.
FN T accurate_log1p(T x) { return fabs(x) < K(1e-30) ? x : log1p(x); }
#undef log1p
#define log1p accurate_log1p
#endif

#define BUFFER(name) __global char* name##_start, ulong name##_offset
#define KERNEL \
  __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void run(BUFFER(b0), BUFFER(b1), BUFFER(b2), BUFFER(b3), Words words)
