/* What the shared parts of the runtime need to know of this interceptor. */
#pragma once

#define INTERCEPTOR_SIGNAL SIGSYS /* the guest only believes that it handles or blocks this one */
#define INTERCEPTOR_ACTION_FLAGS 0
#define INTERCEPTOR_SCRATCH_SIZE 0
#define INTERCEPTOR_TRANSLATES 0

#ifndef __ASSEMBLER__

#include <stdbool.h>
#include <stdint.h>

struct interceptor {
    uint64_t saved[12];
    volatile bool lets_signals_in; /* in the runtime by a patch, still with the guest's mask */
    volatile bool has_deferred;    /* a signal, during this call */
    bool waiting;                  /* in `signals_wait` */
};

#endif
