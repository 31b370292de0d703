// A pool of threads. Whoever is free takes the next task, so nobody waits for a thread that is asleep or has no core.

#include <stdatomic.h>

#include "libc.h"

typedef void Task(const void *job, int64_t index);

// A layer's products come some 100 µs apart, and waking a thread takes about as long. So it first yields this often.
enum { YIELDS = 2000 };

static struct {
    Opaque turn, lock, wake;
    int64_t started;
    _Atomic int64_t wanted, asleep;
    Task *task;
    const void *job;
    int64_t count;
    Opaque rounding;  // the caller's: XLA flushes subnormals to zero
    _Alignas(64) _Atomic int64_t untaken;
    _Alignas(64) _Atomic int64_t unfinished;
} threads;

__attribute__((constructor)) static void prepare(void) {
    pthread_mutex_init(&threads.turn, 0), pthread_mutex_init(&threads.lock, 0), pthread_cond_init(&threads.wake, 0);
}

// A job stays as it is while one of its tasks is unfinished, so it is read only once one has been taken.
static void take_tasks(int is_worker) {
    for (int64_t left; (left = threads.untaken) > 0;)
        if (atomic_compare_exchange_weak(&threads.untaken, &left, left - 1)) {
            if (is_worker) fesetenv(&threads.rounding);
            threads.task(threads.job, threads.count - left);
            threads.unfinished--;
        }
}

static void *work(void *number) {
    for (;;) {
        for (int idle = 0; idle < YIELDS && (intptr_t)number < threads.wanted; idle++)
            if (threads.untaken) take_tasks(1), idle = 0;
            else sched_yield();
        pthread_mutex_lock(&threads.lock);
        threads.asleep++;
        if (!threads.untaken || (intptr_t)number >= threads.wanted) pthread_cond_wait(&threads.wake, &threads.lock);
        threads.asleep--;
        pthread_mutex_unlock(&threads.lock);
    }
}

void use_threads(int64_t count) {
    pthread_mutex_lock(&threads.turn);
    threads.wanted = count - 1;
    for (void *thread; threads.started < threads.wanted; threads.started++)
        if (pthread_create(&thread, 0, work, (void *)(intptr_t)threads.started)) break;
    pthread_mutex_unlock(&threads.turn);
}

// While another caller has the threads, this one works alone, from its last task backwards.
static void in_parallel(Task *task, const void *job, int64_t count) {
    while (count == 1 || (count && pthread_mutex_trylock(&threads.turn))) task(job, --count);
    if (!count) return;
    threads.task = task, threads.job = job, threads.count = count;
    fegetenv(&threads.rounding);
    threads.unfinished = count;
    threads.untaken = count;
    if (threads.asleep) {
        pthread_mutex_lock(&threads.lock);
        pthread_cond_broadcast(&threads.wake);
        pthread_mutex_unlock(&threads.lock);
    }
    take_tasks(0);
    while (threads.unfinished) sched_yield();
    pthread_mutex_unlock(&threads.turn);
}
