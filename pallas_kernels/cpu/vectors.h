// Clang's generic vectors, which it cuts into whatever registers the target has.

#pragma once
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#define VECTORS(name, type)                                                                                          \
    typedef type name##x4 __attribute__((ext_vector_type(4))), name##x8 __attribute__((ext_vector_type(8))),         \
        name##x16 __attribute__((ext_vector_type(16))), name##x32 __attribute__((ext_vector_type(32)));

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef int64_t i64;
VECTORS(f32, float) VECTORS(i32, int32_t) VECTORS(u32, u32) VECTORS(i16, int16_t) VECTORS(u16, u16)
VECTORS(u8, u8) VECTORS(i8, int8_t)
typedef int8_t i8x64 __attribute__((ext_vector_type(64)));

// None of these needs an aligned address.
#define LOAD(type, address) ({ type loaded; __builtin_memcpy(&loaded, address, sizeof loaded); loaded; })
#define STORE(address, value) ({ __auto_type stored = value; __builtin_memcpy(address, &stored, sizeof stored); })
#define CONVERT(type, value) __builtin_convertvector(value, type)
#define JOIN(type, low, high) ({ type joined = 0; joined.lo = (low), joined.hi = (high); joined; })
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// The compiler is told to fuse nothing by itself, so that every path rounds alike.
#if defined(__FMA__) || defined(__aarch64__)
#define FMA __builtin_elementwise_fma
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

#if defined(__F16C__) || defined(__aarch64__)
VECTORS(f16, _Float16)
INLINE f32x32 from_halves(u16x32 bits) { return CONVERT(f32x32, (f16x32)bits); }
#else
INLINE f32x32 from_halves(u16x32 bits) {
    i32x32 wide = CONVERT(i32x32, bits), size = wide & 0x7fff;
    i32x32 normal = (size << 13) + (size < 0x7c00 ? (i32x32)(112 << 23) : (i32x32)(224 << 23));
    return (f32x32)((size < 0x400 ? (i32x32)(CONVERT(f32x32, size) * 0x1p-24f) : normal) | (wide >> 15 << 31));
}
#endif

INLINE f32x32 spread_half(const u8 *address) {
#ifdef __AVX2__  // The compiler would convert it first and spread it then, which costs Q8_0 a third of its speed.
    u16x8 copies;
    __asm__("vpbroadcastw %1, %0" : "=x"(copies) : "m"(*(const u16 *)address));
    f32x8 eight = CONVERT(f32x8, (f16x8)copies);
    return JOIN(f32x32, JOIN(f32x16, eight, eight), JOIN(f32x16, eight, eight));
#else
    return from_halves(LOAD(u16, address))[0];
#endif
}
INLINE float half(const u8 *address) { return spread_half(address)[0]; }

INLINE i8x16 look_up(i8x16 table, u8x16 places) {
#ifdef __SSSE3__
    typedef char Bytes __attribute__((vector_size(16)));
    return (i8x16)__builtin_ia32_pshufb128((Bytes)table, (Bytes)places);
#else
    return __builtin_shufflevector(table, places);
#endif
}

// exp(x) = 2ⁿ · exp(r), with |r| ≤ ln(2) / 2 and its series. Beyond ±87 it stays level.
INLINE f32x16 exponential(f32x16 x) {
    x = x < -87.0f ? (f32x16)-87.0f : x > 87.0f ? (f32x16)87.0f : x;
    f32x16 rounded = x * 1.44269504f + 0x1.8p23f, n = rounded - 0x1.8p23f, sum = 1.0f / 5040;
    f32x16 r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) sum = FMA(sum, r, (f32x16)terms[i]);
    return sum * (f32x16)(((u32x16)rounded + 127) << 23);
}
