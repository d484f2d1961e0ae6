/* Signal frames, and what both interceptors need to deliver signals. */
#pragma once

#include "call.h"

#define SIGNAL_BIT(number) (1ul << ((number) - 1))
#define UNBLOCKABLE (SIGNAL_BIT(SIGKILL) | SIGNAL_BIT(SIGSTOP))

enum { ACTION_DEFAULT = 0, ACTION_IGNORE = 1 };

/* A signal frame's context ends with one word of mask, and its vector state says its own size. */
enum { CONTEXT_SIZE = offsetof(ucontext_t, uc_sigmask) + 8, LEGACY_VECTOR_SIZE = 512 };

static inline const struct _fpx_sw_bytes *xstate_header(const void *vectors) {
    return (const void *)((const char *)vectors + 464);
}

static inline size_t vector_size(const void *vectors) {
    const struct _fpx_sw_bytes *header = xstate_header(vectors);
    return header->magic1 == FP_XSTATE_MAGIC1 ? header->extended_size : LEGACY_VECTOR_SIZE;
}

/* The kernel's mask is one word, at the start of the C library's larger one. */
static inline uint64_t *context_mask(ucontext_t *context) {
    return (uint64_t *)&context->uc_sigmask;
}

/* Some calls wait under a mask of their own. Returns that, or else `usual`. */
uint64_t signals_mask_during(long number, const long args[6], uint64_t usual);
/* Puts the default action in force. */
void signals_reset(int number);
/* Ends the process by this signal. */
_Noreturn void signals_die(int number);
