/* Catches the guest's calls with Syscall User Dispatch: any `syscall` outside the runtime's own
 * code raises SIGSYS. A site that traps often is patched to jump into the runtime instead. */
#pragma once

#include "../call.h"

/* A thread's `catcher` words. */
#define SAVED_RETURN (THREAD_CATCHER + 0) /* the instruction after the guest's `syscall` */
#define SAVED_NUMBER (THREAD_CATCHER + 8) /* of the call that is being forwarded */
#define SAVED_MASK (THREAD_CATCHER + 16)
#define SAVED_RIP (THREAD_CATCHER + 24) /* where the guest goes on */
#define SAVED_RAX (THREAD_CATCHER + 32)
#define SAVED_RDI (THREAD_CATCHER + 40)
#define SAVED_RSI (THREAD_CATCHER + 48)
#define SAVED_RDX (THREAD_CATCHER + 56)
#define SAVED_R10 (THREAD_CATCHER + 64)
#define SAVED_RSP (THREAD_CATCHER + 72)

#define SYSCALL_LENGTH 2
#define CODE_USER_DISPATCH 2

#ifndef __ASSEMBLER__

#define SAVED(name) (*(uint64_t *)((char *)this_thread() + SAVED_##name))

/* Places in entry.S, in their order there. */
extern char trap_entry[], patched_entry[], forward_call[], forward_return[], handled_entry[],
    handled_saved[], handled_end[];

/* Counts a trap of the `syscall` at `site`, and patches the site once that pays. */
void patch_consider(uint8_t *site, long number);

/* If `address` is in a patch's stub, the guest's instruction that leads there; otherwise NULL. */
uint8_t *patch_origin(uintptr_t address);

#endif
