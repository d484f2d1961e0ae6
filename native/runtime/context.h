/* What context.S provides. */
#pragma once

#include "call.h"

/* Loads every register, the signal mask and the signal stack from a signal frame's context. */
_Noreturn void context_resume(ucontext_t *context);

long interruptible_call(long number, const long args[6]);
extern char interruptible_check[], interruptible_syscall[], interruptible_restart[];

long clone_onto(uint64_t flags, void *stack, long parent_tid, long child_tid, long tls);
_Noreturn void unmap_and_exit(void *start, size_t size, int status);

#define SIGNAL_BIT(number) (1ul << ((number) - 1))

/* The kernel's mask is one word, at the start of the C library's larger one. */
static inline uint64_t *context_mask(ucontext_t *context) {
    return (uint64_t *)&context->uc_sigmask;
}
