/* Catches the guest's calls with Syscall User Dispatch: any `syscall` outside the runtime's own
 * code raises SIGSYS. A site that traps often is patched to jump into the runtime instead. */
#pragma once

#include "../call.h"

/* A thread's `interceptor.saved`. */
#define SAVED_RETURN (THREAD_INTERCEPTOR + 0) /* the instruction after the guest's `syscall` */
#define SAVED_NUMBER (THREAD_INTERCEPTOR + 8) /* of the call that is being forwarded */
#define SAVED_MASK (THREAD_INTERCEPTOR + 16)
#define SAVED_RIP (THREAD_INTERCEPTOR + 24) /* where the guest goes on */
#define SAVED_RAX (THREAD_INTERCEPTOR + 32)
#define SAVED_RDI (THREAD_INTERCEPTOR + 40)
#define SAVED_RSI (THREAD_INTERCEPTOR + 48)
#define SAVED_RDX (THREAD_INTERCEPTOR + 56)
#define SAVED_R10 (THREAD_INTERCEPTOR + 64)
#define SAVED_RSP (THREAD_INTERCEPTOR + 72)
#define SAVED_SIGNAL_STACK (THREAD_INTERCEPTOR + 80) /* the one that a handler last ran with */
#define SAVED_SIGNAL_STACK_SIZE (THREAD_INTERCEPTOR + 88)
#define LETS_SIGNALS_IN (THREAD_INTERCEPTOR + 96)
#define HAS_DEFERRED (THREAD_INTERCEPTOR + 97)

#define CODE_USER_DISPATCH 2

#ifndef __ASSEMBLER__

#include "../interceptor.h"
#include "../signals.h"

#define SAVED(name) (*(uint64_t *)((char *)this_thread() + SAVED_##name))

/* Places in entry.S, in their order there. */
extern char trap_entry[], patched_entry[], forward_call[], forward_return[], handled_entry[],
    handled_saved[], handled_end[];

/* resume.S */
_Noreturn void jump_to_guest(uintptr_t entry, long *stack);
void signal_entry(void);
/* Loads every register, the signal mask and the signal stack from a signal frame's context. */
_Noreturn void context_resume(ucontext_t *context);
long interruptible_call(long number, const long args[6]);
extern char interruptible_check[], interruptible_syscall[], interruptible_restart[];
/* The child calls `thread_begin` with the two words that lie at `stack`. */
long clone_onto(uint64_t flags, void *stack, long parent_tid, long child_tid, long tls);
_Noreturn void unmap_and_exit(void *start, size_t size, int status);

/* A signal may come that cannot be deferred, so the runtime blocks them all at once. */
extern bool signals_need_blocking;
/* The guest goes on from `context`, perhaps on its signal stack. */
void signals_save_stack(const ucontext_t *context);

/* Catches this thread's calls from now on. */
void dispatch_start_thread(void);
/* A signal has interrupted `context`, perhaps on its way into or out of the runtime. Make it the
 * guest's own. Returns the number of the forwarded call that it cut short, or -1. */
long dispatch_unwind(ucontext_t *context);

static inline bool can_patch(long number) {
    return number >= 0 && number < CALL_COUNT && call_kinds[number] != KIND_CONTEXT;
}

/* Another thread may be running the code that is patched. */
extern bool patch_is_threaded;
/* Patches the `syscall` at `site` if its shape allows. These many bytes around it are writable. */
enum { PATCH_BEFORE = 32, PATCH_AFTER = 24 };
void patch_writable(uint8_t *site, uint32_t number);
/* Notes a trap for later processes, if it is the dynamic loader's. */
void loader_record_trap(const uint8_t *site, long number);
/* Counts a trap of the `syscall` at `site`, and patches the site once that pays. */
void patch_count_trap(uint8_t *site, long number);

/* If `address` is in a patch's stub, the guest's instruction that leads there; otherwise NULL. */
uint8_t *patch_origin(uintptr_t address);

#endif
