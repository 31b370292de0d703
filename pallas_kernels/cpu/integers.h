// Inputs as whole numbers of 15 bits, with a factor for each block of 256.
//
// bytes.h multiplies them where the processor has VNNI, and shorts.h elsewhere. Each has a block's `Weights` and
// `Inputs`, an `UNPACKER` for each type, and the steps of a product: `add_part` to `Sums`, and `add_block` to `Totals`.

#pragma once
#include "vectors.h"

enum { BLOCK = 256, PEAK = 16383 };

// It reads rows[r]. The others are there for a type that does some of the work for two rows at once.
#define UNPACKER(name) INLINE void unpack_##name(const u8 *const *rows, int r, i64 blocks, i64 block, Weights *w)

INLINE float factor_of(const float *x) {
    u32x32 peaks = 0x0d800000;  // 2⁻¹⁰⁰. As bits, NaN is the largest, and so it reaches the result.
    for (int i = 0; i < BLOCK; i += 32) peaks = __builtin_elementwise_max(peaks, LOAD(u32x32, x + i) & 0x7fffffff);
    const u32 peak = __builtin_reduce_max(peaks);
    return LOAD(float, &peak) / PEAK;
}

INLINE i16x32 rounded(const float *x, float inverse) {
    return CONVERT(i16x32, (i32x32)(LOAD(f32x32, x) * inverse + 0x1.8p23f) - 0x4b400000);
}

// Q3_K's sixteen scales have a nibble in the first eight bytes, and two more bits in the other four.
INLINE i8x16 six_bit_scales(const u8 *own) {
    const u8x16 tops = (u8x16)(LOAD(u32, own + 8) >> (u32x4){0, 2, 4, 6}) & 3;
    return (i8x16)(JOIN(u8x16, LOAD(u8x8, own) & 15, LOAD(u8x8, own) >> 4) | tops << 4) - 32;
}
