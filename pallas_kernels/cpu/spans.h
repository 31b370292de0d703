// How a product is cut up. A row is cut into spans. In a span, each lane sums its own columns in order, and then the
// lanes are added up. One token takes its weights straight from the decoder; more, from a buffer. Both round alike.

#pragma once
#include "kernels.h"
#include "vectors.h"

enum {
    ROWS = 4, TOKENS = 3,  // a tile: twelve sums and their operands fill AVX2's registers
    SPAN = 1024,           // a tile's weights take half of the first cache
    LINE_BYTES = 64, AHEAD_BYTES = 2048,
};

#define ENTRY(name, ...) [name] = {dot_##name, fill_##name},

// Part of `ROWS` rows. Meanwhile as many bytes are prefetched, from those of rows that begin at `ahead`.
typedef struct { const u8 *rows[ROWS], *ahead; i64 columns, start, end; } Span;

INLINE f32x4 add_lanes(const f32x8 sums[ROWS]) {
#define QUARTER(r) (sums[r].lo + sums[r].hi)
    f32x16 all = JOIN(f32x16, JOIN(f32x8, QUARTER(0), QUARTER(1)), JOIN(f32x8, QUARTER(2), QUARTER(3)));
    f32x8 pairs = all.even + all.odd;
    return pairs.even + pairs.odd;
}

INLINE void add_to(float *out, f32x4 total, i64 rows, const Span *span) {
    if (rows >= ROWS) STORE(out, span->start ? LOAD(f32x4, out) + total : total);
    else for (int r = 0; r < rows; r++) out[r] = span->start ? out[r] + total[r] : total[r];
}

// Past the last row, it is repeated. What is prefetched begins a little way into the next rows.
INLINE Span span_at(const Matrix *matrix, const u8 *record, i64 row, i64 last, i64 start) {
    const u8 *words = record + matrix->offset_bytes;
    Span span = {.columns = matrix->columns, .start = start, .end = MIN(start + SPAN, matrix->columns)};
    for (int r = 0; r < ROWS; r++) span.rows[r] = words + MIN(row + r, last - 1) * matrix->row_bytes;
    span.ahead = span.rows[0] + ROWS * matrix->row_bytes + AHEAD_BYTES;
    return span;
}
