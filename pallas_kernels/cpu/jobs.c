// Computing the experts that a GPU hands over. paging/jobs.py describes the memory that the two share.

#include "kernels.h"
#include "libc.h"

enum { CELL = 4, RAM_SLOT = 2, LINE = 32 };
// A layer's jobs come some 200 µs apart. After a third of a second without one it naps, and later on it naps for longer.
enum { YIELDS = 1 << 19, SHORT_NAPS = 1 << 13, SHORT_NAP_MICROSECONDS = 100, LONG_NAP_MICROSECONDS = 2000 };

static void compute(Jobs *jobs, const Source *source, int32_t number) {
    const int64_t tokens = jobs->header[1];
    const Layout *layout = source->layouts;
    float limit;
    __builtin_memcpy(&limit, jobs->header + 2, sizeof limit);
    for (int64_t pair = 0; pair < tokens * jobs->active; pair++) {
        const int32_t key = jobs->keys[CELL * pair];
        // The device may have given this job up, and be writing the next one's keys.
        const int wanted = key >= 0 && key < source->keys;
        jobs->slots[pair] = wanted ? source->cells[CELL * key + RAM_SLOT] : -1;
        if (wanted) layout = source->layouts + key / source->experts;
        if (wanted && source->uses[key].last != number) source->uses[key].last = number, source->uses[key].count++;
    }
    run_experts(layout, source->records, jobs->slots, jobs->inputs, jobs->outputs, tokens, jobs->active, limit,
                jobs->hidden, jobs->order);
}

void serve_jobs(Jobs *jobs, const Source *sources) {
    for (int64_t idle = YIELDS; !__atomic_load_n(&jobs->stops, __ATOMIC_RELAXED); idle++) {
        const int32_t number = __atomic_load_n(jobs->posted, __ATOMIC_ACQUIRE);
        if (number != jobs->answered[0]) {
            compute(jobs, sources + jobs->header[0], number);
            // Every pair's flag keeps up with the count, which wraps.
            for (int64_t pair = 0; pair < jobs->pairs; pair++)
                __atomic_store_n(jobs->answered + LINE * pair, number, __ATOMIC_RELEASE);
            idle = 0;
        } else if (idle < YIELDS) sched_yield();
        else usleep(idle < YIELDS + SHORT_NAPS ? SHORT_NAP_MICROSECONDS : LONG_NAP_MICROSECONDS);
    }
}
