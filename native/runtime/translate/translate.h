/* Catches the guest's calls by binary translation: no instruction of the guest's runs where it
 * lies.
 *
 * block.c copies code into the cache, a block at a time, and makes each branch either a direct one
 * within the cache or an exit to run.c. The guest's pages are never executable, and a protection
 * key keeps the guest from writing to the runtime's. */
#pragma once

#include "../interceptor.h"
#include "../signals.h"

static inline struct interceptor *this_interceptor(void) {
    return &this_thread()->interceptor;
}

#define SPILLED(name) (*(volatile greg_t *)((char *)this_thread() + SPILL_##name))

/* entry.S. The labels in each group are in their order there. */
_Noreturn void run_from(uintptr_t host);
extern char enter_begin[], fetch_fault[], enter_end[];
extern char exit_begin[], exit_spilled[], exit_switched[], exit_end[];
/* `keys` is the PKRU to make the call with. */
long waiting_call(long number, const long args[6], uint32_t keys);
extern char waiting_syscall[], waiting_returned[];
_Noreturn void waiting_abandon(long result);
extern char signal_entry_with_keys[], signal_entry[];
_Noreturn void resume_runtime(const greg_t *registers);
long clone_with_keys(uint64_t flags, void *stack, long parent_tid, long child_tid, long tls);
_Noreturn void exit_with_keys(int status, void *start, size_t size);

/* run.c. Delivers what signals have come. Returns where in the cache the guest goes on. */
uintptr_t run_resume(void);
/* Readies a thread's scratch memory and signal stack. */
void run_prepare_thread(void);

/* signals.c. Puts `mask` in force, and with that ends `signals_hold`. */
void signals_release(uint64_t mask);

/* frames.c. Has the guest's handler take the signal that has come. */
void frames_deliver(void);

/* protect.c */
uint32_t protect_guest_pkru(void);
/* Keeps guest code from writing to this memory, and guests' calls from changing the mapping. */
void protect_range(void *start, size_t size, int protection);
/* Unmaps all but the first `size` bytes of such memory. */
void protect_shrink(void *start, size_t size);
/* Lets guest code write to this part of the runtime's memory. */
bool unprotect_range(void *start, size_t size);
