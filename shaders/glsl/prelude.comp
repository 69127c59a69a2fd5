#version 450
// GLSL's spelling of what common/shared.h needs.

#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_shuffle : require

// i8 and u16 are only loaded, stored and converted, which asks less of a device than arithmetic does.
#define i8 int8_t
#define u16 uint16_t
#define i32 int
#define u32 uint
#define i64 int64_t
#define u64 uint64_t
#define f32 float
#define f64 double
#define i32x2 ivec2
#define i32x4 ivec4
#if WIDE
#define Quad dvec4
#else
#define Quad vec4
#endif

// The renderer adds the suffix of a double, since the preprocessor cannot paste one to a number.
#define K(literal) (literal)
#define CAST(type, x) type(x)
#define VECTOR2 ivec2
#define VECTOR4 ivec4
#define FN
#define UNROLL [[unroll]]
#define AT(name, type, index) name##_##type.items[index]
#define WORD(n) words.word[n]
#define GROUP_ID int(gl_WorkGroupID.x)
#define THREAD_ID int(gl_LocalInvocationID.x)
#define BARRIER() barrier()
#define KERNEL void main()
#define bits_of_f32 floatBitsToInt
#define f32_of_bits intBitsToFloat
#define bits_of_f64 doubleBitsToInt64
#define f64_of_bits int64BitsToDouble

layout(local_size_x_id = 0) in;
layout(push_constant) uniform Words { int word[32]; } words;

// Each buffer is declared once for each type that it may hold.
#define VIEWS(type, suffix) \
  layout(binding = 0, std430) readonly buffer B0##suffix { type items[]; } b0##suffix; \
  layout(binding = 1, std430) readonly buffer B1##suffix { type items[]; } b1##suffix; \
  layout(binding = 2, std430) buffer B2##suffix { type items[]; } b2##suffix; \
  layout(binding = 3, std430) buffer B3##suffix { type items[]; } b3##suffix;
VIEWS(i8, _i8)
VIEWS(u16, _u16)
VIEWS(i32, _i32)
VIEWS(i64, _i64)
VIEWS(f32, _f32)
VIEWS(i32x2, _i32x2)
VIEWS(i32x4, _i32x4)
#if HAS_F64
VIEWS(f64, _f64)
#endif

#if FLOATING
include math.glsl;
include angles.glsl;
#endif
