/* What an interceptor provides: dispatch/ or translate/, whichever this runtime is linked with.
 * Each also has a `state.h`, with what it keeps for a thread. */
#pragma once

#include <elf.h>

#include "call.h"

/* First of all, before the runtime maps any memory. */
void interceptor_prepare(void);
/* The program is mapped. Runs it, catching its calls. */
_Noreturn void interceptor_run(uintptr_t entry, long *stack, const Elf64_auxv_t *auxv,
                               uint64_t mask);
/* Makes the call that the table has answered with FORWARD, and returns. May return RESTART. */
long interceptor_forward(struct call *call);
long interceptor_exec(int fd, const void *argv, const void *envp);

/* mmap for the runtime's own use, or NULL; and for the guest's. */
void *map_own(size_t size, int protection, int flags, int fd, off_t offset);
long on_mmap(uintptr_t start, size_t size, int protection, int flags, int fd, off_t offset);
long on_mprotect(uintptr_t start, size_t size, int protection);
/* Where this many bytes of a program or library had best be mapped, or 0. */
uintptr_t interceptor_load_address(int fd, size_t size);
/* Whether the kernel may write here for the guest, in a call that the runtime makes. */
bool is_guests(uintptr_t start, size_t size);

/* Blocks every signal until the guest goes on, so that the runtime's own calls are not cut short.
 * False if one has come already. */
bool signals_hold(void);
/* Makes a call that may wait, with the guest's signals let through. May return RESTART. */
long signals_wait(struct call *call, long number, long a, long b, long c, long d, long e, long f);
/* The real handler of every signal that the guest handles. */
uintptr_t signals_entry(void);

#if INTERCEPTOR_TRANSLATES
#define signals_handler_added(number) ((void)(number))
#define loader_mapped(fd, start, size) ((void)(fd), (void)(start), (void)(size))
#else
/* The guest is about to handle this signal. */
void signals_handler_added(int number);
/* The code of the program's interpreter, which `fd` has open, lies here and is yet to run. */
void loader_mapped(int fd, void *start, size_t size);
#endif

long on_sigprocmask(struct call *call, int how, long set, long old, size_t size);
long on_sigreturn(struct call *call);
long on_clone(struct call *call, uint64_t flags, long stack, long parent, long child, long tls);
long on_thread_exit(int status);
long on_munmap(struct call *call, uintptr_t start, size_t size);

/* Where a new thread begins, with the two words that lay on its stack. */
_Noreturn void thread_begin(struct thread *thread, void *details);
