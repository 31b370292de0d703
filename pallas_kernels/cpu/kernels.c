// The operations, cut into tasks: a band of rows times a batch of tokens, or a run of one head's queries.

#include "kernels.h"
#include "attention.h"
#include "float_product.h"
#include "integer_product.h"
#include "threads.h"

enum { BAND = 128 };

void multiply(const Matrix *matrix, const void *record, i64 first, i64 last, const float *const *x, float *const *out,
              i64 tokens) {
    const u8 *words = (const u8 *)record + matrix->offset_bytes + first * matrix->row_bytes;
    for (i64 line = 0; line < 2 * AHEAD_BYTES; line += LINE_BYTES) __builtin_prefetch(words + line);
    (FLOAT_TYPES[matrix->type].dot ? in_floats : in_integers)(matrix, record, first, last, x, out, tokens);
}

INLINE i64 padded(i64 columns) { return CEIL_DIV(columns, UNIT) * UNIT; }

typedef struct { const Matrix *matrix; const void *words; const float *x; float *out; i64 tokens, groups; } Product;

static void product_task(const void *job, i64 index) {
    const Product *p = job;
    const i64 rows = p->matrix->rows / p->groups, bands = CEIL_DIV(rows, BAND);
    const i64 first = index % bands * BAND, group = index / bands % p->groups;
    const i64 token = index / bands / p->groups * BATCH, count = MIN(BATCH, p->tokens - token);
    const float *x[BATCH];
    float *out[BATCH];
    for (i64 t = 0; t < count; t++) {
        x[t] = p->x + ((token + t) * p->groups + group) * padded(p->matrix->columns);
        out[t] = p->out + (token + t) * p->matrix->rows;
    }
    multiply(p->matrix, p->words, group * rows + first, group * rows + MIN(first + BAND, rows), x, out, count);
}

void matmul(const Matrix *matrix, const void *words, const float *x, float *out, i64 tokens, i64 groups) {
    Product job = {matrix, words, x, out, tokens, groups};
    in_parallel(product_task, &job, CEIL_DIV(matrix->rows / groups, BAND) * groups * CEIL_DIV(tokens, BATCH));
}

// `order` has each pair's slot above its number, sorted. Batch i is its entries from starts[i] to starts[i + 1].
typedef struct {
    const Layout *layout; const u8 *pool; const float *x; float *out, *hidden; const i64 *order, *starts;
    i64 active; float limit;
} Experts;

static void hidden_task(const void *job, i64 index) {
    const Experts *e = job;
    const Layout *layout = e->layout;
    const i64 rows = layout->gate.rows, width = padded(layout->down.columns), bands = CEIL_DIV(rows, BAND);
    const i64 *starts = e->starts + index / bands, count = starts[1] - starts[0];
    const i64 first = index % bands * BAND, size = MIN(BAND, rows - first);
    const u8 *record = e->pool + (e->order[*starts] >> 32) * layout->record_bytes;
    const float *x[BATCH];
    float products[2][BATCH][BAND], *out[2][BATCH], factors[3] = {1, 1, 1};
    if (layout->scaled)
        __builtin_memcpy(factors, record + layout->down.offset_bytes + layout->down.rows * layout->down.row_bytes, 12);
    for (i64 t = 0; t < count; t++) x[t] = e->x + (u32)e->order[*starts + t] / e->active * padded(layout->gate.columns);
    for (int part = 0; part < 2; part++) {
        Matrix band = part ? layout->up : layout->gate;
        band.offset_bytes += first * band.row_bytes;
        for (i64 t = 0; t < count; t++) out[part][t] = __builtin_memset(products[part][t], 0, sizeof products[0][0]);
        multiply(&band, record, 0, size, x, out[part], count);
    }
    for (i64 t = 0; t < count; t++) {
        for (int i = 0; i < BAND; i += 16) {
            f32x16 gate = LOAD(f32x16, out[0][t] + i) * factors[0], up = LOAD(f32x16, out[1][t] + i) * factors[1];
            f32x16 limit = e->limit;
            gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
            STORE(out[0][t] + i, gate / (1 + exponential(-gate)) * up * factors[2]);
        }
        float *hidden = e->hidden + (*starts + t) * width;
        __builtin_memcpy(hidden + first, out[0][t], size * sizeof(float));
        if (first + size == rows) __builtin_memset(hidden + rows, 0, (width - rows) * sizeof(float));
    }
}

static void down_task(const void *job, i64 index) {
    const Experts *e = job;
    const Matrix *down = &e->layout->down;
    const i64 bands = CEIL_DIV(down->rows, 2 * BAND), first = index % bands * 2 * BAND;
    const i64 *starts = e->starts + index / bands, count = starts[1] - starts[0];
    const float *x[BATCH];
    float *out[BATCH];
    for (i64 t = 0; t < count; t++) {
        x[t] = e->hidden + (*starts + t) * padded(down->columns);
        out[t] = e->out + (u32)e->order[*starts + t] * down->rows;
    }
    const u8 *record = e->pool + (e->order[*starts] >> 32) * e->layout->record_bytes;
    multiply(down, record, first, MIN(first + 2 * BAND, down->rows), x, out, count);
}

static int compare(const void *a, const void *b) { return *(const i64 *)a < *(const i64 *)b ? -1 : 1; }

void run_experts(const Layout *layout, const void *pool, const int32_t *slots, const float *x, float *out, i64 tokens,
                 i64 active, float limit, float *hidden, i64 *order) {
    i64 pairs = 0, batches = 0, *starts = order + tokens * active + 1;
    for (i64 pair = 0; pair < tokens * active; pair++)
        if (slots[pair] >= 0) order[pairs++] = (i64)slots[pair] << 32 | pair;
    qsort(order, pairs, sizeof *order, compare);
    for (i64 i = 0; i < pairs; i++)
        if (!i || order[i] >> 32 != order[i - 1] >> 32 || i - starts[batches - 1] == BATCH) starts[batches++] = i;
    starts[batches] = pairs;
    Experts job = {layout, pool, x, out, hidden, order, starts, active, limit};
    in_parallel(hidden_task, &job, batches * CEIL_DIV(layout->gate.rows, BAND));
    in_parallel(down_task, &job, batches * CEIL_DIV(layout->down.rows, 2 * BAND));
}

typedef struct {
    const Heads *heads; const float *queries, *keys, *values; const int32_t *slots, *counts; float *out;
} Attention;

// The last queries see the most keys, so they go first.
static void attention_task(const void *job, i64 index) {
    const Attention *a = job;
    const Heads h = *a->heads;
    const i64 head = index % h.key_heads, sequence = index / h.key_heads % h.batch;
    const i64 end = h.tokens * h.group - index / h.key_heads / h.batch * QUERIES, size = MIN(QUERIES, end);
    const Matrix cache = {F32, h.capacity, h.width, h.key_heads * h.width * sizeof(float)};
    const i64 offset = (a->slots[sequence] * h.capacity * h.key_heads + head) * h.width;
    const float *queries[QUERIES];
    float *out[QUERIES];
    i64 counts[QUERIES];
    for (i64 i = 0; i < size; i++) {
        const i64 query = end - size + i, token = sequence * h.tokens + query / h.group;
        const i64 row = (token * h.key_heads + head) * h.group + query % h.group;
        queries[i] = a->queries + row * padded(h.width), out[i] = a->out + row * h.width, counts[i] = a->counts[token];
    }
    attend(&cache, (const u8 *)(a->keys + offset), (const u8 *)(a->values + offset), queries, counts, out, size);
}

void causal_attention(const Heads *heads, const float *queries, const float *keys, const float *values,
                      const int32_t *slots, const int32_t *counts, float *out) {
    Attention job = {heads, queries, keys, values, slots, counts, out};
    const i64 runs = CEIL_DIV(heads->tokens * heads->group, QUERIES);
    in_parallel(attention_task, &job, heads->batch * heads->key_heads * runs);
}
