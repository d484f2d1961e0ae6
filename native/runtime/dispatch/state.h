/* What the shared parts of the runtime need to know of this catcher. */
#pragma once

#define CATCHER_SIGNAL SIGSYS /* the guest only believes that it handles or blocks this one */
#define CATCHER_ACTION_FLAGS 0
#define CATCHER_ROOM 0
#define CATCHER_TRANSLATES 0

#ifndef __ASSEMBLER__

#include <stdbool.h>
#include <stdint.h>

struct catcher {
    uint64_t saved[12];
    volatile bool lets_signals_in; /* in the runtime by a patch, still with the guest's mask */
    volatile bool has_put_off;     /* a signal, during this call */
    bool waiting;                  /* in `signals_wait` */
};

#endif
