/* A system call of the guest's, and the interface between what catches it and what answers it.
 *
 * An interceptor calls `call_answer` on the thread's runtime stack. No handler of the guest's runs
 * until that returns, and an answer that may wait says so with `signals_wait`. */
#pragma once

#include "thread.h"

#define CALL_COUNT 472

/* How the table classifies a call. */
#define KIND_UNKNOWN 0
#define KIND_FORWARD 1    /* the kernel's business */
#define KIND_DESCRIPTOR 2 /* likewise, unless its first argument is the runtime's, or watched */
#define KIND_MEMORY 3     /* likewise, once it is counted in `guest_remappings` */
#define KIND_HANDLED 4
#define KIND_CONTEXT 5 /* handled, and needs all of the guest's registers */

/* Besides a result, a handler can give these. */
#define FORWARD (-4097) /* make the call as it is, with the guest's own rights */
#define RESTART (-4098) /* a signal came first: deliver it, then make the call again */

#define SYSCALL_LENGTH 2

#ifndef __ASSEMBLER__

#include <signal.h>
#include <sys/ucontext.h>

struct call {
    long number;
    long args[6];
    uint64_t *mask;      /* the guest's signal mask, once `signals_hold` has been called */
    ucontext_t *context; /* under dispatch, the guest's registers for KIND_CONTEXT */
};

extern uint8_t call_kinds[CALL_COUNT];

/* table.c */
long table_answer(struct call *call);
/* mailbox.c. By the user's Python if that has asked for the call, and otherwise by the table. */
long call_answer(struct call *call);

/* Where the first thread's stack began. */
extern uintptr_t guest_stack_top;
/* Counts the calls that could take memory from the guest. */
extern uint64_t guest_remappings;
static inline void count_remapping(void) {
    __atomic_add_fetch(&guest_remappings, 1, __ATOMIC_SEQ_CST);
}

/* descriptors.c. A number that changes when `fd` is closed or replaced. It starts watching it. */
uint32_t descriptor_version(int fd);
/* Not 0 for the low byte of a watched descriptor. */
extern uint8_t descriptors_watched[256];
/* Call before a clone without CLONE_VM. */
void descriptors_before_fork(uint64_t flags);

/* The guest's memory. Each gives -EFAULT where the kernel would. */
long guest_read(void *to, long address, size_t size);
long guest_write(long address, const void *from, size_t size);
/* Returns the length, or -ENAMETOOLONG if it does not fit. */
long guest_string(char *to, long address, size_t capacity);
/* Appends the pointers of a vector such as argv, without its end. */
long guest_append_vector(struct arena *arena, long address);

#endif
