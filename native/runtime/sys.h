/* System calls and the few string functions that the runtime has.
 *
 * The runtime lives inside the guest's process, so it has no libc, no thread-local storage and no
 * vector registers: it disturbs nothing that it would have to save. The C library's headers serve
 * for constants and layouts only. A failure is a negated errno, as the kernel gives it. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "numbers.h"

enum { PAGE = 4096 };

/* How long the runtime trusts what could change unannounced, in cycles: about a millisecond. */
enum { TTL_CYCLES = 2500000 };

static inline long sys6(long number, long a, long b, long c, long d, long e, long f) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

#define SYS_ARGS(number, a, b, c, d, e, f, ...)                                                    \
    sys6(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
/* sys(openat, fd, path, flags) */
#define sys(name, ...) SYS_ARGS(NR_##name, ##__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)

#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline bool failed(long result) {
    return result < 0 && result > -PAGE;
}

static inline uintptr_t round_up(uintptr_t value, uintptr_t unit) {
    return (value + unit - 1) & -unit;
}

extern const char __ehdr_start[] __attribute__((visibility("hidden")));

/* The rest of `text` if it starts with `prefix`, or NULL. */
const char *after(const char *text, const char *prefix);

/* Both return the end of what they wrote, which they terminate. */
char *put_text(char *out, const char *text);
char *put_number(char *out, uint64_t value, unsigned base);

/* Reads lower-case digits, and moves `*text` past them. */
uint64_t take_number(const char **text, unsigned base);

/* Locks are never held while a handler of the guest's can run, or across a call that waits. */
void lock(int *word);
void unlock(int *word);
/* If `thread` was killed while it held the lock, takes that over. */
struct thread;
bool lock_inherit(int *word, const struct thread *thread);

_Noreturn void die(const char *why);
