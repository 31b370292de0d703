// The K types, a block of 256 at a time, in 16-bit integers: that takes half the instructions that floats would.
//
// A weight times its sub-block's scale is a whole number. Of each 32 values the even ones come first and then the odd
// ones, since that is how bytes lie in 16 bits.

#pragma once
#include "integers.h"

enum { PARTS = BLOCK / 32 };  // a lane sums 32 terms, and Q6_K's weights reach 4,096: that just fits 32 bits

// `floors` and `sums` have an entry for each 16 values, likewise the even ones first.
typedef struct { i16x32 numbers[PARTS]; f32x16 floors; float factor; } Weights;
typedef struct { i16x32 numbers[PARTS]; f32x16 sums; float factor; } Inputs;
typedef f32x8 Totals;

INLINE i32x8 pair_products(i16x16 a, i16x16 b) {
#ifdef __AVX2__
    typedef short Shorts __attribute__((vector_size(32)));
    return (i32x8)__builtin_ia32_pmaddwd256((Shorts)a, (Shorts)b);
#else
    const i32x16 products = CONVERT(i32x16, a) * CONVERT(i32x16, b);
    return products.even + products.odd;
#endif
}

// In each half: the sums of a's neighbours, and then of b's.
INLINE i32x8 add_pairs(i32x8 a, i32x8 b) {
    return __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
           __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

INLINE void round_inputs(i64 type, const float *x, Inputs *out) {
    const float factor = out->factor = factor_of(x), inverse = 1 / factor;
    i32x8 parts[8];
    UNROLLED for (int unit = 0; unit < 8; unit++) {
        const i16x32 shorts = rounded(x + 32 * unit, inverse);
        out->numbers[unit] = JOIN(i16x32, shorts.even, shorts.odd);
        parts[unit] = pair_products(shorts.even + shorts.odd, 1);
    }
    const i32x8 early = add_pairs(add_pairs(parts[0], parts[1]), add_pairs(parts[2], parts[3]));
    const i32x8 late = add_pairs(add_pairs(parts[4], parts[5]), add_pairs(parts[6], parts[7]));
    out->sums = CONVERT(f32x16, JOIN(i32x16, JOIN(i32x8, early.lo, late.lo), JOIN(i32x8, early.hi, late.hi))) * factor;
}

// `bits` takes a field from each of 32 bytes. `scaled` gives those numbers, the first 16 times steps[unit] and the
// others times steps[8 + unit]. Integers add up exactly, so both forms give the same sums.
#ifdef __AVX512BW__
typedef i32x16 Sums;
typedef short WideShorts __attribute__((vector_size(64)));

INLINE u16x32 bits(const u8 *bytes, u16 shift, u16 mask) {
    const u16x16 pairs = LOAD(u16x16, bytes);
    return JOIN(u16x32, pairs, pairs) >> JOIN(u16x32, shift, (u16)(shift + 8)) & mask;
}

INLINE i16x32 scaled(u16x32 numbers, int16_t centre, i16x16 steps, int unit) {
    i16x32 step = JOIN(i16x32, steps, steps);
    __asm__("vpshufb %2, %1, %0" : "=v"(step) : "v"(step), "vm"((u16x32)(u16)(0x0100 + 0x0202 * unit)));
    return ((i16x32)numbers - centre) * step;
}

INLINE Sums unit_products(i16x32 a, i16x32 b) { return (Sums)__builtin_ia32_pmaddwd512((WideShorts)a, (WideShorts)b); }
INLINE i32x8 narrowed(Sums sums) { return sums.lo + sums.hi; }
#else
typedef i32x8 Sums;

INLINE u16x16 bits(const u8 *bytes, u16 shift, u16 mask) { return LOAD(u16x16, bytes) >> shift & (u16)(257 * mask); }

INLINE i16x32 scaled(u16x16 pairs, int16_t centre, i16x16 steps, int unit) {
#ifdef __AVX2__  // The compiler would find a slower way, across the halves.
    __asm__("vpshufb %2, %1, %0" : "=x"(steps) : "x"(steps), "xm"((u16x16)(u16)(0x0100 + 0x0202 * unit)));
#else
    steps = JOIN(i16x16, (i16x8)steps[unit], (i16x8)steps[8 + unit]);
#endif
    return JOIN(i16x32, ((i16x16)(pairs & 255) - centre) * steps, ((i16x16)(pairs >> 8) - centre) * steps);
}

INLINE Sums unit_products(i16x32 a, i16x32 b) { return pair_products(a.lo, b.lo) + pair_products(a.hi, b.hi); }
INLINE i32x8 narrowed(Sums sums) { return sums; }
#endif

INLINE void add_part(Sums *sums, const Weights *w, const Inputs *x, int part) {
    *sums += unit_products(w->numbers[part], x->numbers[part]);
}

INLINE Totals add_block(Totals total, Sums sum, const Weights *w, const Inputs *x) {
    total = FMA(CONVERT(f32x8, narrowed(sum)), (f32x8)(w->factor * x->factor), total);
    return total + FMA(w->floors.lo, x->sums.lo, w->floors.hi * x->sums.hi);
}

INLINE f32x8 in_eight(Totals totals) { return totals; }

// `bytes` gives the 32 numbers of unit `u`.
#define SET_UNIT(unit, bytes, centre) { enum { u = unit }; w->numbers[u] = scaled(bytes, centre, steps, u); }
#define SET_HALF(first, ...) SET_UNIT(first, __VA_ARGS__) SET_UNIT(first + 1, __VA_ARGS__) \
    SET_UNIT(first + 2, __VA_ARGS__) SET_UNIT(first + 3, __VA_ARGS__)
#define SET_NUMBERS(...) SET_HALF(0, __VA_ARGS__) SET_HALF(4, __VA_ARGS__)

INLINE u8x16 evens_first(u8x16 numbers) { return JOIN(u8x16, numbers.even, numbers.odd); }

UNPACKER(Q2_K) {
    const u8 *row = rows[r], *factors = row + 80 * blocks + 4 * block;
    const u8x16 both = evens_first(LOAD(u8x16, row + 64 * blocks + 16 * block));
    const i16x16 steps = CONVERT(i16x16, both) & 15;
    w->factor = half(factors), w->floors = CONVERT(f32x16, CONVERT(i32x16, both) >> 4) * -half(factors + 2);
    SET_NUMBERS(bits(row + 64 * block + u / 4 * 32, u % 4 * 2, 3), 0)
}

UNPACKER(Q3_K) {
    const u8 *row = rows[r], *high = row + 64 * blocks + 32 * block;
    const i16x16 steps = CONVERT(i16x16, (i8x16)evens_first((u8x16)six_bit_scales(row + 96 * blocks + 12 * block)));
    w->factor = half(row + 108 * blocks + 2 * block), w->floors = 0;
    SET_NUMBERS(bits(row + 64 * block + u / 4 * 32, u % 4 * 2, 3) | bits(high, u, 1) << 2, 4)
}

// Sub-blocks 0 to 3 have six bits in one byte; 4 to 7 have a nibble of `rest` and those bytes' top two bits.
INLINE i16x16 read_header(const u8 *header, Weights *w) {
    const u32x4 words = LOAD(u32x4, header), first = words.yyzz, rest = words.wwww >> (u32x4){0, 0, 4, 4};
    const u32x4 early = first & 0x3f3f3f3f, late = (rest & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
    const u8x16 numbers = (u8x16)__builtin_shufflevector(early, late, 0, 5, 2, 7);
    const f32x8 floors = CONVERT(f32x8, numbers.hi) * -spread_half(header + 2).lo.lo;
    w->factor = half(header), w->floors = JOIN(f32x16, floors, floors);
    return CONVERT(i16x16, JOIN(u8x16, numbers.lo, numbers.lo));
}

UNPACKER(Q4_K) {
    const u8 *row = rows[r];
    const i16x16 steps = read_header(row + 128 * blocks + 16 * block, w);
    SET_NUMBERS(bits(row + 128 * block + u / 2 * 32, u % 2 * 4, 15), 0)
}

UNPACKER(Q5_K) {
    const u8 *row = rows[r], *high = row + 128 * blocks + 32 * block;
    const i16x16 steps = read_header(row + 160 * blocks + 16 * block, w);
    SET_NUMBERS(bits(row + 128 * block + u / 2 * 32, u % 2 * 4, 15) | bits(high, u, 1) << 4, 0)
}

UNPACKER(Q6_K) {
    const u8 *row = rows[r], *low = row + 128 * block, *high = row + 128 * blocks + 64 * block;
    const i16x16 steps = CONVERT(i16x16, (i8x16)evens_first(LOAD(u8x16, row + 192 * blocks + 16 * block)));
    w->factor = half(row + 208 * blocks + 2 * block), w->floors = 0;
    SET_NUMBERS(bits(low + u / 4 * 64 + u % 2 * 32, u / 2 % 2 * 4, 15) | bits(high + u / 4 * 32, u % 4 * 2, 3) << 4, 32)
}
