// The library's interface. It takes plain pointers, knows nothing of XLA, and any thread may call it.
//
// Weights are decoded exactly. A result's bits depend on its own row and input alone.

#pragma once
#include <stdint.h>

enum { BATCH = 48 };  // the most tokens that `multiply` takes: their inputs stay in the second cache

// As `Part` in quant/formats.py. `type` is its format's place in `TYPES` of compiling.py.
typedef struct { int64_t type, rows, columns, row_bytes, offset_bytes; } Matrix;

// As `ExpertLayout`. If `scaled`, three float32 factors follow `down`.
typedef struct { Matrix gate, up, down; int64_t scaled, record_bytes; } Layout;

// For all but `multiply`; at first 1. The caller works too, and counts as one of these. Callers take turns.
void use_threads(int64_t count);

// out[t][r] = x[t] · row r, for first ≤ r < last, on this thread alone. An input has zeros up to a multiple of 32.
void multiply(const Matrix *matrix, const void *record, int64_t first, int64_t last, const float *const *x,
              float *const *out, int64_t tokens);

// x: [tokens, groups, columns], padded likewise; out: [tokens, rows].
void matmul(const Matrix *matrix, const void *words, const float *x, float *out, int64_t tokens, int64_t groups);

// x: [tokens, embed], padded likewise; slots: [tokens, active]; out: [tokens, active, embed], which is left as it was
// where the slot is −1. Scratch: `hidden` is [tokens · active, down.columns], padded, and
// `order` is [2, tokens · active + 1].
void run_experts(const Layout *layout, const void *pool, const int32_t *slots, const float *x, float *out,
                 int64_t tokens, int64_t active, float limit, float *hidden, int64_t *order);

// One pool's records in RAM, with a layout for each run of `experts` keys. `cells` is its board's; `uses` counts the
// jobs that named each key.
typedef struct {
    int64_t keys, experts; const Layout *layouts; const void *records; const int32_t *cells;
    struct { int32_t count, last; } *uses;
} Source;

// The parts of a `Job` of paging/jobs.py, which has room for so many `pairs`; then scratch for each pair.
typedef struct {
    int64_t stops, active, pairs;
    const int32_t *posted, *header, *keys; int32_t *answered; const float *inputs; float *outputs;
    int32_t *slots; float *hidden; int64_t *order;
} Jobs;

// Answers each job that is posted, until `stops` is set.
void serve_jobs(Jobs *jobs, const Source *sources);

typedef struct { int64_t batch, tokens, key_heads, group, width, capacity; } Heads;

// queries and out: [batch, tokens, key_heads, group, width], the queries padded likewise; keys and values: [slots,
// capacity, key_heads, width]; slots: [batch]; counts, of the keys that a token sees: [batch, tokens], never falling.
void causal_attention(const Heads *heads, const float *queries, const float *keys, const float *values,
                      const int32_t *slots, const int32_t *counts, float *out);
