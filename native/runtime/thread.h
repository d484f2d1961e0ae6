/* The runtime's state for each guest thread, which it reaches through GS, and for each process. */
#pragma once

/* For assembly. threads.c checks them. */
#define THREAD_SELF 0
#define THREAD_PROCESS 8
#define THREAD_STACK 16
#define THREAD_INTERRUPTED 24
#define THREAD_INTERCEPTOR 32

#include "state.h"

#ifndef __ASSEMBLER__

#include "overlay/dcache.h"
#include "sys.h"

enum { SIGNALS = 64 };

/* The kernel's struct sigaction. */
struct action {
    uintptr_t handler;
    uint64_t flags;
    uintptr_t restorer;
    uint64_t mask;
};

/* The runtime's own descriptors. They stay open across exec, and the guest never sees them. */
enum own { OWN_CONFIG, OWN_SHARED, OWN_WORKSPACE, OWN_BROKER, OWN_PIN, OWN_RUNTIME, OWN_COUNT };

/* A vfork child shares its parent's memory but not these, so it gets a copy. */
struct process {
    int lowest_own; /* first, for assembly */
    int own[OWN_COUNT];
    int sharers; /* others with the same descriptors. Only a thread ever stops counting */
    struct action actions[SIGNALS + 1];
    char executable[PATH_MAX];
};

/* Memory that a thread keeps for work of any size. */
struct arena {
    char *start;
    size_t size, used;
};

/* Pages of the guest's that the kernel has just found to be there: see guest_memory.c. */
struct known_pages {
    uint64_t remappings, since;
    uintptr_t pages[16]; /* the address, with PROT_READ and PROT_WRITE in its low bits */
};

/* A thread's way to the user's Python: see mailbox.c. */
struct mailbox {
    struct message *out;
    const struct message *in;
    uint32_t number, sequence;
};

struct thread {
    struct thread *self;
    struct process *process;
    void *stack;
    volatile long interrupted; /* the signal that has come during `signals_wait` */
    struct interceptor interceptor;
    uintptr_t guest_stack; /* the guest's stack pointer at its latest call */
    bool sigsys_blocked;   /* as the guest believes */
    bool leaves_area;      /* someone else frees it, or nobody can */
    bool is_sharer;        /* it counts in its process's `sharers` */
    bool has_reached_exec; /* it is in the kernel's exec, or has left by that */
    struct mailbox mailbox;
    struct arena arena;
    struct known_pages known_pages;
    struct dcache dcache;
};

/* All of one thread's memory. */
struct thread_area {
    char guard[PAGE];
    char stack[128 * 1024];
    char scratch[INTERCEPTOR_SCRATCH_SIZE];
    struct thread thread;
    struct process process; /* used if the thread shares memory, but is a process of its own */
};

static inline struct thread_area *area_of(struct thread *thread) {
    return (struct thread_area *)((char *)thread - offsetof(struct thread_area, thread));
}

static inline struct thread *this_thread(void) {
    struct thread *thread;
    __asm__("mov %%gs:0, %0" : "=r"(thread));
    return thread;
}

static inline int own(enum own which) {
    return this_thread()->process->own[which];
}

/* Makes the first thread's state and switches GS to it. */
void threads_start(void);
/* The state of a thread that is about to be cloned with CLONE_VM, or NULL. */
struct thread *thread_make(uint64_t flags);
void thread_free(struct thread *thread);
/* Frees all but the area itself, which the thread stands on. */
void thread_release(struct thread *thread);
/* clone without CLONE_VM. */
long thread_fork(uint64_t flags, long parent_tid, long child_tid, long tls);

/* arena.c. Zeroed private memory, or NULL. */
void *allocate(size_t size);
/* Room for `size` more bytes, which may move the arena. NULL if there is no memory. */
void *arena_extend(struct arena *arena, size_t size);
void arena_release(struct arena *arena);

#endif
