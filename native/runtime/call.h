/* A system call of the guest's, and the interface between what catches it and what answers it.
 *
 * A catcher calls `call_answer` on the thread's runtime stack, with every signal blocked. So a
 * handler is never interrupted, and one that may wait says so with `signals_wait`. */
#pragma once

#include "thread.h"

#define CALL_COUNT 472

/* How the table classifies a call. */
#define KIND_UNKNOWN 0
#define KIND_FORWARD 1    /* the kernel's business */
#define KIND_DESCRIPTOR 2 /* likewise, unless its first argument is one of the runtime's own */
#define KIND_HANDLED 3
#define KIND_CONTEXT 4 /* handled, and needs all of the guest's registers */

#ifndef __ASSEMBLER__

#include <signal.h>
#include <sys/ucontext.h>

/* Besides a result, a handler can give these. */
enum {
    FORWARD = -PAGE - 1, /* make the call as it is, in the guest's own context */
    RESTART = -PAGE - 2, /* a signal came first: deliver it, then make the call again */
};

struct call {
    long number;
    long args[6];
    uint64_t *mask;      /* the guest's signal mask, which comes back into force afterwards */
    ucontext_t *context; /* for KIND_CONTEXT. A handler may point it at another one to resume */
};

extern const uint8_t call_kinds[CALL_COUNT];

long call_answer(struct call *call);

/* What a catcher provides. */

/* Catch this thread's calls from now on. The first is for a new program, the second after clone. */
void catcher_start_process(void);
void catcher_start_thread(void);
/* A signal has interrupted `context`, perhaps on its way into or out of the runtime. Make it the
 * guest's own. Returns the number of the forwarded call that it cut short, or -1. */
long catcher_unwind(ucontext_t *context);

/* Where the first thread's stack began. */
extern uintptr_t guest_stack_top;

/* The guest's memory. Each gives -EFAULT where the kernel would. */
long guest_read(void *to, long address, size_t size);
long guest_write(long address, const void *from, size_t size);
/* Returns the length, or -ENAMETOOLONG if it does not fit. */
long guest_string(char *to, long address, size_t room);
/* Appends the pointers of a vector such as argv, without its end. */
long guest_append_vector(struct arena *arena, long address);

#endif
