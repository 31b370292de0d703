// The little that is used of the C library. Its headers come with a compiler, which the machine may lack.

#include <stddef.h>
#include <stdint.h>

typedef struct { _Alignas(16) char bytes[128]; } Opaque;  // room for a mutex, a condition or a float environment

int pthread_create(void **thread, const void *attributes, void *(*run)(void *), void *argument);
int pthread_mutex_init(Opaque *mutex, const void *attributes);
int pthread_mutex_lock(Opaque *mutex);
int pthread_mutex_trylock(Opaque *mutex);
int pthread_mutex_unlock(Opaque *mutex);
int pthread_cond_init(Opaque *condition, const void *attributes);
int pthread_cond_wait(Opaque *condition, Opaque *mutex);
int pthread_cond_broadcast(Opaque *condition);
int sched_yield(void);
int64_t pread(int file, void *out, size_t size_bytes, int64_t offset_bytes);
#ifdef __linux__
typedef struct { void *out; size_t size_bytes; } Target;
enum { RWF_NOWAIT = 8, POSIX_FADV_WILLNEED = 3, O_CLOEXEC = 02000000 };
int open(const char *path, int flags, ...);
int snprintf(char *out, size_t size_bytes, const char *format, ...);
int64_t preadv2(int file, const Target *targets, int count, int64_t offset_bytes, int flags);
int posix_fadvise(int file, int64_t offset_bytes, int64_t size_bytes, int advice);
#endif
int close(int file);
int usleep(unsigned microseconds);
int fegetenv(Opaque *environment);
int fesetenv(const Opaque *environment);
void qsort(void *items, size_t count, size_t size, int (*compare)(const void *, const void *));
