/* What this interceptor keeps for a thread, and what the shared parts of the runtime need to know
 * of it.
 *
 * Below the thread's state lies its *scratch* memory, the only memory of the runtime's that guest
 * code can write. Translated code spills registers to its top, and the kernel builds signal frames
 * in the rest. Whatever is read from there decides nothing but the guest's own registers. */
#pragma once

#define INTERCEPTOR_SIGNAL 0
#define INTERCEPTOR_ACTION_FLAGS SA_ONSTACK
#define INTERCEPTOR_SCRATCH_SIZE 20480
#define INTERCEPTOR_TRANSLATES 1

/* Offsets from GS, in the scratch memory. */
#define SPILL_RAX (-8)
#define SPILL_RCX (-16)
#define SPILL_RDX (-24)
#define SPILL_SCRATCH (-40)
#define SPILL_EXIT (-48) /* the number of the exit that was taken */
#define SPILL_EXIT_RAX (-56)
#define SPILL_EXIT_RCX (-64)
#define SPILL_EXIT_RDX (-72)
#define SPILL_SIZE 128

/* Offsets from GS, of the fields below. run.c checks them. */
#define INTERCEPTOR_PHASE (THREAD_INTERCEPTOR + 0)
#define INTERCEPTOR_KEYS (THREAD_INTERCEPTOR + 4)
#define INTERCEPTOR_HOST (THREAD_INTERCEPTOR + 8)
#define INTERCEPTOR_FREE_STACK (THREAD_INTERCEPTOR + 16)
#define INTERCEPTOR_EXIT (THREAD_INTERCEPTOR + 24)
#define INTERCEPTOR_REGISTERS (THREAD_INTERCEPTOR + 32)

#define PHASE_RUNTIME 0 /* on the runtime's stack, with the keys open */
#define PHASE_GUEST 1   /* in the cache, or on the way in or out */
#define PHASE_WAITING 2 /* in `waiting_call` */

#ifndef __ASSEMBLER__

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/ucontext.h>

/* A signal that has come and is yet to reach the guest. There is room for AMX's state. */
struct pending_signal {
    int number;
    siginfo_t info;
    uint64_t mask; /* the one that was in force, which a waiting call may have set */
    size_t vector_size;
    char vectors[12288];
};

struct interceptor {
    uint32_t phase;
    uint32_t keys;    /* the guest's PKRU, or 0 on a CPU without protection keys */
    uintptr_t host;   /* where in the cache to go on */
    void *free_stack; /* where a signal's handler can start */
    void *exit;       /* `exit_begin`, whose address differs from one process to the next */
    gregset_t registers;
    uint64_t mask; /* the guest's, while `holds_signals` */
    volatile bool holds_signals;
    volatile bool is_fetching; /* It has the cache's lock, and a fault is the guest's. */
    int in_cache;              /* the cache cannot be flushed while this is set */
    uint32_t epoch;            /* the cache's, when this thread last entered it */
    struct thread *next;
    stack_t signal_stack; /* the guest's, of which the kernel knows nothing */
    struct pending_signal pending;
};

#endif
