// The K types, a block at a time, in bytes: for AVX-512 with VNNI, VBMI and GFNI.
//
// Each of the 16 lanes is a sub-block of 16 values, and has four of them in each of four parts. So a lane's sum needs
// one scale, in floats. An input is split into two signed bytes.

#pragma once
#include <immintrin.h>

#include "codebooks.h"
#include "integers.h"

enum { PARTS = 4 };

typedef uint64_t u64x8 __attribute__((ext_vector_type(8)));
typedef struct { __m512i numbers[PARTS]; f32x16 steps, floors; } Weights;  // a weight is number · step − floor
typedef struct { __m512i high[PARTS], low[PARTS]; f32x16 sums; float factor; } Inputs;
typedef struct { __m512i high, low; } Sums;
typedef f32x16 Totals;

static const u32x16 LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
static const u64x8 U = {0, 1, 2, 3, 4, 5, 6, 7};  // the units of 32 values, which have two lanes each

INLINE __m512i load(const void *address) { return _mm512_loadu_si512(address); }
INLINE f32x16 floats(i32x16 numbers) { return CONVERT(f32x16, numbers); }

// Turns four vectors of four lanes' values into the four parts.
INLINE void transpose(__m512i v[PARTS]) {
    const u32x16 places = LANE % 8 * 4 + LANE / 8;
    __m512i early[2], late[2];
    UNROLLED for (u32 i = 0; i < 2; i++) {
        early[i] = _mm512_permutex2var_epi32(v[0], (__m512i)(places + 2 * i), v[1]);
        late[i] = _mm512_permutex2var_epi32(v[2], (__m512i)(places + 2 * i), v[3]);
    }
    UNROLLED for (int i = 0; i < 2; i++) {
        v[2 * i] = _mm512_shuffle_i64x2(early[i], late[i], 0x44);
        v[2 * i + 1] = _mm512_shuffle_i64x2(early[i], late[i], 0xee);
    }
}

// Part p has a lane's values 4p to 4p + 3; but for a type with codes, every fourth from p on.
INLINE void round_inputs(i64 type, const float *x, Inputs *out) {
    const u32x16 in_order = 0x03020100 + 0x04040404 * (LANE % 4), by_fours = 0x0c080400 + 0x01010101 * (LANE % 4);
    const __m512i order = (__m512i)(HAS_CODES(type) ? by_fours : in_order), ones = _mm512_set1_epi8(1);
    const float inverse = 1 / (out->factor = factor_of(x));
    __m512i high[PARTS], low[PARTS], high_sums = {}, low_sums = {};
    UNROLLED for (int i = 0; i < PARTS; i++) {
        const i16x32 first = rounded(x + 64 * i, inverse), second = rounded(x + 64 * i + 32, inverse);
#define BYTES(a, b) _mm512_shuffle_epi8((__m512i)JOIN(i8x64, CONVERT(i8x32, a), CONVERT(i8x32, b)), order)
        high[i] = BYTES((first + 128) >> 8, (second + 128) >> 8), low[i] = BYTES(first, second);
    }
    transpose(high), transpose(low);
    UNROLLED for (int part = 0; part < PARTS; part++) {
        high_sums = _mm512_dpbusd_epi32(high_sums, ones, out->high[part] = high[part]);
        low_sums = _mm512_dpbusd_epi32(low_sums, ones, out->low[part] = low[part]);
    }
    out->sums = floats((i32x16)high_sums * 256 + (i32x16)low_sums);
}

INLINE void add_part(Sums *sums, const Weights *w, const Inputs *x, int part) {
    sums->high = _mm512_dpbusd_epi32(sums->high, w->numbers[part], x->high[part]);
    sums->low = _mm512_dpbusd_epi32(sums->low, w->numbers[part], x->low[part]);
}

INLINE Totals add_block(Totals total, Sums sums, const Weights *w, const Inputs *x) {
    const f32x16 sum = floats((i32x16)sums.high * 256 + (i32x16)sums.low);
    return FMA(FMA(sum, w->steps, -(w->floors * x->sums)), (f32x16)x->factor, total);
}

INLINE f32x8 in_eight(Totals totals) { return totals.lo + totals.hi; }

// Unit u has `count` bits, from bit shifts[u] on, in each of the 32 bytes of run runs[u]. They are moved to bit `to`.
INLINE __m512i bits(const u8 *bytes, int size, u64x8 runs, u64x8 shifts, int count, int to, u32 part) {
    const __m512i places = (__m512i)((u32x16)(runs * 0x800000008) + LANE % 2 * 4 + part);
    const __m512i own = size == 128 ? _mm512_permutex2var_epi32(load(bytes), places, load(bytes + 64))
                      : size == 64  ? _mm512_permutexvar_epi32(places, load(bytes))
                                    : _mm512_permutexvar_epi32(places, _mm512_broadcast_i64x4(LOAD(__m256i, bytes)));
    const uint64_t lowest = 0x0102040810204080 >> (64 - 8 * count) << (64 - 8 * count);  // byte 7 − i makes bit i
    return _mm512_gf2p8affine_epi64_epi8(own, (__m512i)((lowest >> 8 * to) << shifts), 0);
}

#define SET_NUMBERS(value) UNROLLED for (int part = 0; part < PARTS; part++) w->numbers[part] = value;
#define TWO_BITS(bytes, to) bits(bytes, 64, U / 4, U % 4 * 2, 2, to, part)
#define ONE_BIT(bytes, to) bits(bytes, 32, 0, U, 1, to, part)
#define NIBBLES(bytes) bits(bytes, 128, U / 2, U % 2 * 4, 4, 0, part)

INLINE void set_steps(Weights *w, f32x16 steps, float centre) { w->steps = steps, w->floors = steps * centre; }

UNPACKER(Q2_K) {
    const u8 *row = rows[r], *factors = row + 80 * blocks + 4 * block;
    const i32x16 both = CONVERT(i32x16, LOAD(u8x16, row + 64 * blocks + 16 * block));
    w->steps = floats(both & 15) * spread_half(factors).lo, w->floors = floats(both >> 4) * spread_half(factors + 2).lo;
    SET_NUMBERS(TWO_BITS(row + 64 * block, 0))
}

UNPACKER(Q3_K) {
    const u8 *row = rows[r];
    const f32x16 scales = CONVERT(f32x16, six_bit_scales(row + 96 * blocks + 12 * block));
    set_steps(w, scales * spread_half(row + 108 * blocks + 2 * block).lo, 4);
    SET_NUMBERS(TWO_BITS(row + 64 * block, 0) | ONE_BIT(row + 64 * blocks + 32 * block, 2))
}

// Even lanes work out a unit's step, and odd ones its floor. Each takes the byte with its low four bits, and above it
// the byte with the other two.
INLINE void read_header(const u8 *header, Weights *w) {
    const u32x16 own = 4 + LANE / 2 % 4 + LANE % 2 * 4, late = LANE / 8;
    const u32x16 places = (late == 1 ? 8 + LANE / 2 : own) | own << 8;
    const u32x16 both = (u32x16)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(LOAD(__m128i, header)), (__m512i)places);
    const u32x16 numbers = (both >> 4 * late * (LANE % 2) & 15) | (both >> (8 + 2 * late) & 48);
    const f32x16 scaled = floats((i32x16)numbers) * _mm512_cvtph_ps(_mm256_set1_epi32(LOAD(int, header)));
    w->steps = _mm512_moveldup_ps(scaled), w->floors = _mm512_movehdup_ps(scaled);
}

UNPACKER(Q4_K) {
    read_header(rows[r] + 128 * blocks + 16 * block, w);
    SET_NUMBERS(NIBBLES(rows[r] + 128 * block))
}

UNPACKER(Q5_K) {
    read_header(rows[r] + 160 * blocks + 16 * block, w);
    SET_NUMBERS(NIBBLES(rows[r] + 128 * block) | ONE_BIT(rows[r] + 128 * blocks + 32 * block, 4))
}

UNPACKER(Q6_K) {
    const u8 *row = rows[r], *high = row + 128 * blocks + 64 * block;
    const f32x16 scales = CONVERT(f32x16, LOAD(i8x16, row + 192 * blocks + 16 * block));
    set_steps(w, scales * spread_half(row + 208 * blocks + 2 * block).lo, 32);
    SET_NUMBERS(bits(row + 128 * block, 128, U / 4 * 2 + U % 2, U / 2 % 2 * 4, 4, 0, part) | TWO_BITS(high, 4))
}
