// Bringing an expert's record, or a table's rows, to a GPU that waits for them. moves.py describes the calls.

#define use_threads use_movers  // a pool of their own, since they wait for the disk
#include "threads.h"
#include "vectors.h"

// A piece stays in the second cache between being read and being packed.
enum { PIECE_BYTES = 256 << 10, PAGE_BYTES = 4096, MAX_FIELDS = 5, SCATTERED = 256 };

// Rows as a file holds them, and where they go. Fields are as in quant/formats.py; those left over have no size.
typedef struct {
    i64 offset_bytes, rows, row_bytes; u8 *out; i64 out_row_bytes, block_bytes;
    struct { i64 offset, size; } fields[MAX_FIELDS];
} Stored;

typedef struct { int file; const Stored *matrices; _Atomic int *failed; const i64 *rows; } Read;

INLINE void gather(u8 *out, const u8 *in, i64 size, i64 blocks, i64 block_bytes) {
    for (i64 block = 0; block < blocks; block++) __builtin_memcpy(out + block * size, in + block * block_bytes, size);
}

static void pack(const Stored *matrix, const u8 *row, u8 *out) {
    const int whole = !matrix->fields[1].size;
    const i64 blocks = whole ? 1 : matrix->row_bytes / matrix->block_bytes;
    for (int field = 0; field < MAX_FIELDS && matrix->fields[field].size; field++) {
        const i64 size = whole ? matrix->row_bytes : matrix->fields[field].size;
        const u8 *in = row + matrix->fields[field].offset;
#define KNOWN(size) case size: gather(out, in, size, blocks, matrix->block_bytes); break;
        switch (size) {
            KNOWN(1) KNOWN(2) KNOWN(4) KNOWN(8) KNOWN(16) KNOWN(32) KNOWN(64) KNOWN(128)
            default: gather(out, in, size, blocks, matrix->block_bytes);
        }
        out += blocks * size;
    }
    if (matrix->out_row_bytes > matrix->row_bytes) __builtin_memset(out, 0, matrix->out_row_bytes - matrix->row_bytes);
}

INLINE i64 pieces_of(const Stored *matrix) { return CEIL_DIV(matrix->rows, PIECE_BYTES / matrix->row_bytes); }

// It asks for whole pages, as a direct read must.
static void read_task(const void *job, i64 index) {
    const Read *read = job;
    const Stored *matrix = read->matrices;
    while (index >= pieces_of(matrix)) index -= pieces_of(matrix++);
    const i64 first = matrix->rows * index / pieces_of(matrix), last = matrix->rows * (index + 1) / pieces_of(matrix);
    const i64 start = matrix->offset_bytes + first * matrix->row_bytes, before = start % PAGE_BYTES;
    const i64 size = before + (last - first) * matrix->row_bytes;
    _Alignas(PAGE_BYTES) u8 pages[PIECE_BYTES + PAGE_BYTES];
    if (*read->failed || pread(read->file, pages, CEIL_DIV(size, PAGE_BYTES) * PAGE_BYTES, start - before) < size)
        *read->failed = 1;
    else
        for (i64 row = first; row < last; row++)
            pack(matrix, pages + before + (row - first) * matrix->row_bytes, matrix->out + row * matrix->out_row_bytes);
}

int read_packed(int file, const Stored *matrices, int count) {
    _Atomic int failed = 0;
    i64 pieces = 0;
    for (int i = 0; i < count; i++) {
        if (matrices[i].row_bytes > PIECE_BYTES) return 0;
        pieces += pieces_of(matrices + i);
    }
    in_parallel(read_task, &(Read){file, matrices, &failed, 0}, pieces);
    return !failed;
}

// If the bytes are not in the file cache, the disk starts on them.
static int read_cached(int file, u8 *out, i64 size_bytes, i64 offset_bytes) {
#ifdef __linux__
    if (preadv2(file, &(Target){out, size_bytes}, 1, offset_bytes, RWF_NOWAIT) == size_bytes) return 1;
    posix_fadvise(file, offset_bytes, size_bytes, POSIX_FADV_WILLNEED);
#endif
    return 0;
}

// Every read writes to its open file, so threads that share one wait for each other. Returns -1 if it fails.
static int open_again(int file) {
#ifdef __linux__
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    return open(path, O_CLOEXEC);
#endif
    return -1;
}

// The disk is told of all its rows before any is awaited, so it works on many.
static void scattered_task(const void *job, i64 index) {
    const Read *read = job;
    const Stored *table = read->matrices;
    const i64 first = index * SCATTERED, size = table->row_bytes;
    const int own = table->rows > SCATTERED ? open_again(read->file) : -1, file = own < 0 ? read->file : own;
    u8 row[size], done[SCATTERED] = {};
    for (int waits = 0; waits < 2; waits++)
        for (i64 i = 0; i < MIN(SCATTERED, table->rows - first); i++) {
            const i64 start = table->offset_bytes + read->rows[first + i] * size;
            if (done[i]) continue;
            done[i] = waits ? pread(file, row, size, start) == size : read_cached(file, row, size, start);
            if (done[i]) pack(table, row, table->out + (first + i) * table->out_row_bytes);
            else if (waits) *read->failed = 1;
        }
    if (own >= 0) close(own);
}

int read_scattered(int file, const Stored *table, const i64 *rows) {
    _Atomic int failed = table->row_bytes > PIECE_BYTES;
    if (!failed) in_parallel(scattered_task, &(Read){file, table, &failed, rows}, CEIL_DIV(table->rows, SCATTERED));
    return !failed;
}

typedef struct { u8 *to; const u8 *from; i64 size_bytes; } Copy;

static void copy_task(const void *job, i64 index) {
    const Copy *copy = job;
    const i64 start = index * PIECE_BYTES;
    __builtin_memcpy(copy->to + start, copy->from + start, MIN(PIECE_BYTES, copy->size_bytes - start));
}

void copy(u8 *to, const u8 *from, i64 size_bytes) {
    in_parallel(copy_task, &(Copy){to, from, size_bytes}, CEIL_DIV(size_bytes, PIECE_BYTES));
}

void await_difference(const volatile int32_t *const (*pairs)[2], int count, int yields) {
    for (; yields; yields--, sched_yield())
        for (int i = 0; i < count; i++)
            if (*pairs[i][0] != *pairs[i][1]) return;
}
