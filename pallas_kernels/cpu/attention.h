// Causal attention for a few queries that share a head of keys, on one thread and a run of keys at a time.

#include "float_product.h"

enum { KEYS = 64, WIDTHS = 64, QUERIES = 48 };  // so many keys' values, and so much of each, are copied together

typedef union { float values[WIDTHS]; f32x32 halves[2]; } Stretch;

// A head's rows lie too far apart for the processor to foresee them, and would crowd a few sets of the first cache.
INLINE void prefetch_row(const Matrix *cache, const u8 *row) {
    for (i64 line = 0; line < cache->columns * (i64)sizeof(float); line += LINE_BYTES)
        __builtin_prefetch(row + line, 0, 2);
}

INLINE void score(int size, const u8 *const rows[ROWS], i64 width, const float *const *queries, float (*scores)[KEYS],
                  i64 key) {
    Lanes sums[TOKENS][ROWS] = {};
    i64 column = 0;
#define ADD_PRODUCTS(r, lanes) \
    UNROLLED for (int i = 0; i < size; i++) sums[i][r] = FMA(lanes, LOAD(Lanes, queries[i] + column), sums[i][r]);
    for (; column + LANES <= width; column += LANES)
        UNROLLED for (int r = 0; r < ROWS; r++) ADD_PRODUCTS(r, LOAD(Lanes, rows[r] + column * sizeof(float)))
    if (column < width)
        UNROLLED for (int r = 0; r < ROWS; r++) {
            Lanes rest = 0;
            for (int j = 0; j < width - column; j++) rest[j] = ((const float *)rows[r])[column + j];
            ADD_PRODUCTS(r, rest)
        }
    UNROLLED for (int i = 0; i < size; i++) STORE(scores[i] + key, add_wide_lanes(sums[i]));
}

// Query i sees counts[i] keys; the last sees the most. Like `multiply`, it needs zeros up to a multiple of 32.
static void attend(const Matrix *cache, const u8 *keys, const u8 *values, const float *const *queries,
                   const i64 *counts, float *const *out, i64 size) {
    float shares[QUERIES][KEYS], best[QUERIES], sums[QUERIES], decays[QUERIES];
    Stretch copied[KEYS];
    for (i64 i = 0; i < size; i++) {
        best[i] = -1e30f, sums[i] = 0;
        __builtin_memset(out[i], 0, cache->columns * sizeof(float));
    }
    for (i64 start = 0, first = 0; start < counts[size - 1]; start += KEYS) {
        const i64 count = MIN(KEYS, counts[size - 1] - start);
        while (counts[first] <= start) first++;
        for (i64 key = 0; key < count; key += ROWS) {
            const u8 *rows[ROWS];
            for (int r = 0; r < ROWS; r++) {
                const i64 offset = (start + MIN(key + r, count - 1)) * cache->row_bytes;
                rows[r] = keys + offset;
                prefetch_row(cache, values + offset);
            }
            for (i64 i = first; i < size; i += TOKENS)
                if (size - i == 1) score(1, rows, cache->columns, queries + i, shares + i, key);
                else if (size - i == 2) score(2, rows, cache->columns, queries + i, shares + i, key);
                else score(TOKENS, rows, cache->columns, queries + i, shares + i, key);
        }
        for (i64 i = first; i < size; i++) {
            const float before = best[i];
            f32x16 peaks = before, total = 0;
            for (i64 key = counts[i] - start; key < KEYS; key++) shares[i][key] = -1e30f;
            for (int key = 0; key < KEYS; key += 16)
                peaks = __builtin_elementwise_max(peaks, LOAD(f32x16, shares[i] + key));
            best[i] = __builtin_reduce_max(peaks);
            for (int key = 0; key < KEYS; key += 16) {
                const f32x16 share = exponential(LOAD(f32x16, shares[i] + key) - best[i]);
                STORE(shares[i] + key, share);
                total += share;
            }
            const f32x4 quarter = (total.lo + total.hi).lo + (total.lo + total.hi).hi;
            decays[i] = exponential(before - best[i])[0];
            sums[i] = sums[i] * decays[i] + ((quarter.x + quarter.y) + (quarter.z + quarter.w));
        }
        for (i64 column = 0; column < cache->columns; column += WIDTHS) {
            const i64 bytes = MIN(WIDTHS, cache->columns - column) * sizeof(float);
            for (i64 key = 0; key < count; key++) {
                const u8 *row = values + (start + key) * cache->row_bytes + column * sizeof(float);
                if (!column) prefetch_row(cache, keys + (start + KEYS + key) * cache->row_bytes);
                if (bytes == sizeof(Stretch))  // in vectors, or the compiler would call memcpy
                    for (int half = 0; half < 2; half++) copied[key].halves[half] = LOAD(f32x32, row + half * 128);
                else copied[key] = (Stretch){}, __builtin_memcpy(&copied[key], row, bytes);
            }
            for (i64 i = first; i < size; i++) {
                f32x32 low = 0, high = 0;
                for (i64 key = 0; key < MIN(count, counts[i] - start); key++) {
                    low = FMA(copied[key].halves[0], (f32x32)shares[i][key], low);
                    high = FMA(copied[key].halves[1], (f32x32)shares[i][key], high);
                }
                const Stretch added = {.halves = {low, high}};
                float *own = out[i] + column, decay = decays[i];
                for (i64 j = 0; j < bytes / (i64)sizeof(float); j++) own[j] = own[j] * decay + added.values[j];
            }
        }
    }
    for (i64 i = 0; i < size; i++)
        for (i64 j = 0; counts[i] && j < cache->columns; j++) out[i][j] /= sums[i];
}
