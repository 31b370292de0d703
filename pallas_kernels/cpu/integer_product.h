// As float_product.h, in integers.

#pragma once
#include "codebooks.h"
#include "spans.h"
#ifdef __AVX512VNNI__
#include "byte_codes.h"
#else
#include "shorts.h"
#endif

enum { BLOCKS = SPAN / BLOCK, PAIR = 2 };  // a product needs a register of its own, so a tile has a token fewer

typedef void Unpack(const u8 *const *rows, int r, i64 blocks, i64 block, Weights *w);

INLINE f32x4 add_totals(const Totals totals[ROWS]) {
    f32x8 eights[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) eights[r] = in_eight(totals[r]);
    return add_lanes(eights);
}

// With `x`, returns its products. Without, fills `buffer`.
INLINE f32x4 read_blocks(Unpack unpack, i64 block_bytes, const Span *span, const Inputs *x, Weights (*buffer)[ROWS]) {
    const i64 blocks = (uint64_t)span->columns / BLOCK, first = (uint64_t)span->start / BLOCK;
    const u8 *ahead = span->ahead + first * ROWS * block_bytes;
    Totals totals[ROWS] = {};
    for (i64 block = first; block * BLOCK < span->end; block++, x += !buffer)
        UNROLLED for (int r = 0; r < ROWS; r++, ahead += block_bytes) {
            UNROLLED for (i64 line = 0; line < block_bytes; line += LINE_BYTES) __builtin_prefetch(ahead + line);
            Weights w;
            Sums sum = {};
            unpack(span->rows, r, blocks, block, buffer ? &buffer[block - first][r] : &w);
            if (buffer) continue;
            UNROLLED for (int part = 0; part < PARTS; part++) add_part(&sum, &w, x, part);
            totals[r] = add_block(totals[r], sum, &w, x);
        }
    return add_totals(totals);
}

#define DEFINE_INTEGER(name, block_bytes)                                                                            \
    static f32x4 dot_##name(const Span *span, const Inputs *x) {                                                     \
        return read_blocks(unpack_##name, block_bytes, span, x, 0);                                                  \
    }                                                                                                                \
    static void fill_##name(const Span *span, Weights(*restrict buffer)[ROWS]) {                                     \
        __builtin_assume(buffer != 0);                                                                               \
        read_blocks(unpack_##name, block_bytes, span, 0, buffer);                                                    \
    }
FOR_INTEGER_TYPES(DEFINE_INTEGER)
static const struct {
    f32x4 (*dot)(const Span *, const Inputs *);
    void (*fill)(const Span *, Weights (*)[ROWS]);
} INTEGER_TYPES[TYPE_COUNT] = {FOR_INTEGER_TYPES(ENTRY)};

INLINE void integer_tile(int tokens, const Weights (*buffer)[ROWS], i64 blocks, const Inputs *x, i64 stride,
                         f32x4 *results) {
    Totals totals[PAIR][ROWS] = {};
    for (i64 block = 0; block < blocks; block++) {
        const Weights *w = buffer[block];
        Sums sums[PAIR][ROWS] = {};
        ROLLED for (int part = 0; part < PARTS; part++)
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int t = 0; t < tokens; t++) add_part(&sums[t][r], &w[r], &x[t * stride + block], part);
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int r = 0; r < ROWS; r++)
                totals[t][r] = add_block(totals[t][r], sums[t][r], &w[r], &x[t * stride + block]);
    }
    UNROLLED for (int t = 0; t < tokens; t++) results[t] = add_totals(totals[t]);
}

// Rows are read in the order of memory, for as many spans as there is room for every token's inputs.
static void in_integers(const Matrix *matrix, const u8 *record, i64 first, i64 last, const float *const *x,
                        float *const *out, i64 tokens) {
    Inputs inputs[BATCH * BLOCKS];
    Weights buffer[BLOCKS][ROWS];
    for (i64 begin = 0, end; begin < matrix->columns; begin = end) {
        end = MIN(begin + BATCH / tokens * SPAN, matrix->columns);
        const i64 stride = (end - begin) / BLOCK;
        for (i64 t = 0; t < tokens; t++)
            for (i64 block = 0; block < stride; block++)
                round_inputs(matrix->type, x[t] + begin + block * BLOCK, inputs + t * stride + block);
        for (i64 row = first; row < last; row += ROWS)
            for (i64 start = begin; start < end; start += SPAN) {
                const Span span = span_at(matrix, record, row, last, start);
                const Inputs *own = inputs + (start - begin) / BLOCK;
                const i64 blocks = (span.end - start) / BLOCK;
                if (tokens == 1) {
                    add_to(out[0] + row, INTEGER_TYPES[matrix->type].dot(&span, own), last - row, &span);
                    continue;
                }
                INTEGER_TYPES[matrix->type].fill(&span, buffer);
                for (i64 t = 0; t < tokens; t += PAIR) {
                    f32x4 totals[PAIR];
                    if (tokens - t == 1) integer_tile(1, buffer, blocks, own + t * stride, stride, totals);
                    else integer_tile(PAIR, buffer, blocks, own + t * stride, stride, totals);
                    for (i64 i = 0; i < MIN(PAIR, tokens - t); i++)
                        add_to(out[t + i] + row, totals[i], last - row, &span);
                }
            }
    }
}
