/* Goes before every source file, so that a harness sees each system call and sets the clock. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "sys.h"

static inline long real_call(long number, long a, long b, long c, long d, long e, long f) {
    return sys6(number, a, b, c, d, e, f);
}

long harness_call(long number, long a, long b, long c, long d, long e, long f);
#define sys6 harness_call
#define __builtin_ia32_rdtsc() (1ul << 40)

/* Gives the runtime a thread that remembers nothing. */
void fresh_thread(void);
/* Makes `*fd` a file in memory with this content. */
void fill(int *fd, const void *data, size_t size);

#define CHECK(claim)                                                                               \
    ((claim) ? (void)0                                                                             \
             : (fprintf(stderr, "FAULT %s:%d: %s\n", __FILE__, __LINE__, #claim), abort()))
