// As bytes.h, for IQ2 and IQ3. A code stands for eight magnitudes of two bits each, or for four of four bits. So two
// tables of bytes hold a codebook, and 64 codes are looked up at once.

#pragma once
#include "bytes.h"

#define EACH_UNIT(number) ((__m512i)(u64x8)(number))

INLINE __m512i from_256(const u8 *table, __m512i codes) {
    const __m512i early = _mm512_permutex2var_epi8(load(table), codes, load(table + 64));
    const __m512i late = _mm512_permutex2var_epi8(load(table + 128), codes, load(table + 192));
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(codes), early, late);
}

typedef struct { __m512i low; __mmask64 ninth, tenth; } Codes;  // their bits

INLINE __m512i from_many(const u8 *table, int size, Codes codes) {
#define FROM_512(at) _mm512_mask_blend_epi8(codes.ninth, from_256(at, codes.low), from_256(at + 256, codes.low))
    if (size == 256) return from_256(table, codes.low);
    return size == 512 ? FROM_512(table) : _mm512_mask_blend_epi8(codes.tenth, FROM_512(table), FROM_512(table + 512));
}

// Each byte stands for four values, and every second byte of `signs` has eight signs. An index into `numbers` is a
// nibble of magnitudes below two signs; even parts use its first table, and odd ones its second.
INLINE void set_signed(Weights *w, const u8 *numbers, const __m512i sizes[PARTS], __m512i signs) {
    UNROLLED for (int part = 0; part < PARTS; part++) {
        const uint64_t from = 0x302c201c100c003c + part / 2 * 0x0202020202020202;  // four bits below the two signs
        const u16x32 own = (u16x32)_mm512_multishift_epi64_epi8(EACH_UNIT(from), signs);
        const __m512i index = (__m512i)(((u16x32)sizes[part] & 0x0f0f) | (own & 0xf0f0));
        w->numbers[part] = _mm512_permutexvar_epi8(index, load(numbers + part % 2 * 64));
    }
}

// The codes are those of two rows, eight of each in turn.
INLINE void set_iq2(Weights *w, const u8 *table, int size, Codes codes, int r, __m512i signs) {
    const __m512i early = from_many(table, size, codes), late = from_many(table + size, size, codes);
    const __m512i own = r % 2 ? _mm512_unpackhi_epi8(early, late) : _mm512_unpacklo_epi8(early, late);
    const __m512i rest = _mm512_srli_epi16(own, 4);
    set_signed(w, IQ2_NUMBERS, (__m512i[]){own, own, rest, rest}, signs);
}

INLINE void set_iq3(Weights *w, const u8 *table, int size, Codes codes, const u8 *numbers, __m512i signs) {
    const __m512i early = from_many(table, size, codes), late = from_many(table + size, size, codes);
    set_signed(w, numbers, (__m512i[]){early, _mm512_srli_epi16(early, 4), late, _mm512_srli_epi16(late, 4)}, signs);
}

// The eighth sign makes their count even.
INLINE __m512i eight_signs(__m512i seven) {
    return _mm512_gf2p8affine_epi64_epi8(seven, EACH_UNIT(0x010204081020407f), 0);
}

// The upper word of each unit has four times seven signs, and then a scale.
INLINE __m512i word_signs(__m512i units) {
    return eight_signs(_mm512_multishift_epi64_epi8(EACH_UNIT(0x35002e00270020), units));
}
INLINE u32x16 word_scales(__m512i units) { return (u32x16)_mm512_shuffle_epi32(units, 0xf5) >> 28; }

INLINE __m512i byte_signs(const u8 *bytes) { return (__m512i)CONVERT(u16x32, LOAD(u8x32, bytes)); }
INLINE u32x16 nibble_scales(const u8 *bytes) {
    return JOIN(u32x16, LOAD(u32, bytes), LOAD(u32, bytes + 4)) >> LANE % 8 * 4;
}

// Only the low nibble of a scale counts.
INLINE void set_odd_steps(Weights *w, u32x16 scales, float divisor, const u8 *factor, float centre) {
    const f32x16 odd = _mm512_permutexvar_ps((__m512i)scales, floats((i32x16)(2 * LANE + 1)) / divisor);
    set_steps(w, odd * spread_half(factor).lo, centre);
}

UNPACKER(IQ2_XXS) {
    const __m512i first = load(rows[r & ~1] + 64 * block), second = load(rows[r | 1] + 64 * block);
    const __m512i own = r % 2 ? second : first, low = (__m512i)_mm512_shuffle_ps((__m512)first, (__m512)second, 0x88);
    set_iq2(w, IQ2_XXS_SIZES, 256, (Codes){low}, r, word_signs(own));
    set_odd_steps(w, word_scales(own), 8, rows[r] + 64 * blocks + 2 * block, IQ2_CENTRE);
}

UNPACKER(IQ2_XS) {
    const u16x32 first = LOAD(u16x32, rows[r & ~1] + 64 * block), second = LOAD(u16x32, rows[r | 1] + 64 * block);
#define PACKED(mask) _mm512_packus_epi16((__m512i)(first & mask), (__m512i)(second & mask))  // 256 becomes 255
    const Codes codes = {PACKED(255), _mm512_movepi8_mask(PACKED(256))};
    set_iq2(w, IQ2_XS_SIZES, 512, codes, r, eight_signs((__m512i)((r % 2 ? second : first) >> 9)));
    const u32x16 scales = nibble_scales(rows[r] + 64 * blocks + 8 * block);
    set_odd_steps(w, scales, 8, rows[r] + 72 * blocks + 2 * block, IQ2_CENTRE);
}

UNPACKER(IQ2_S) {
    const u8 *row = rows[r], *first = rows[r & ~1], *second = rows[r | 1];
    const __m256i lows[] = {LOAD(__m256i, first + 32 * block), LOAD(__m256i, second + 32 * block)};
    const i64 at = 64 * blocks + 8 * block;
    const u64x8 highs = U % 2 == 0 ? (u64x8)LOAD(uint64_t, first + at) : (u64x8)LOAD(uint64_t, second + at);
    const __m512i places = (__m512i)(0x0e0c0a0806040200 + U / 2 * 0x1010101010101010);
#define HIGH(bit) _mm512_test_epi8_mask(_mm512_multishift_epi64_epi8(places, (__m512i)highs), _mm512_set1_epi8(bit))
    const Codes codes = {__builtin_shufflevector(lows[0], lows[1], 0, 4, 1, 5, 2, 6, 3, 7), HIGH(1), HIGH(2)};
    set_iq2(w, IQ2_S_SIZES, 1024, codes, r, byte_signs(row + 32 * blocks + 32 * block));
    set_odd_steps(w, nibble_scales(row + 72 * blocks + 8 * block), 8, row + 80 * blocks + 2 * block, IQ2_CENTRE);
}

UNPACKER(IQ3_XXS) {
    const u8 *row = rows[r];
    const __m512i units = (__m512i)(CONVERT(u64x8, LOAD(u32x8, row + 64 * blocks + 32 * block)) << 32);
    set_iq3(w, IQ3_XXS_SIZES, 256, (Codes){load(row + 64 * block)}, IQ3_XXS_NUMBERS, word_signs(units));
    set_odd_steps(w, word_scales(units), 4, row + 96 * blocks + 2 * block, IQ3_XXS_CENTRE);
}

UNPACKER(IQ3_S) {
    const u8 *row = rows[r];
    const Codes codes = {load(row + 64 * block), LOAD(__mmask64, row + 96 * blocks + 8 * block)};
    const u32x16 scales = LOAD(u32, row + 104 * blocks + 4 * block) >> LANE / 2 * 4;
    set_iq3(w, IQ3_S_SIZES, 512, codes, IQ3_S_NUMBERS, byte_signs(row + 64 * blocks + 32 * block));
    set_odd_steps(w, scales, 1, row + 108 * blocks + 2 * block, IQ3_S_CENTRE);
}
