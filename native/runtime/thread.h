/* The runtime's state for each guest thread, which it reaches through GS, and for each process. */
#pragma once

/* For assembly. threads.c checks them. */
#define THREAD_SELF 0
#define THREAD_PROCESS 8
#define THREAD_STACK 16
#define THREAD_INTERRUPTED 24
#define THREAD_CATCHER 32

#ifndef __ASSEMBLER__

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
enum own { OWN_SHARED, OWN_WORKSPACE, OWN_BROKER, OWN_RUNTIME, OWN_COUNT };

/* A vfork child shares its parent's memory but not these, so it gets a copy. */
struct process {
    int lowest_own; /* first, for assembly */
    int own[OWN_COUNT];
    struct action actions[SIGNALS + 1];
    char executable[PATH_MAX];
};

/* Memory that a thread keeps for work of any size. */
struct arena {
    char *start;
    size_t size, used;
};

/* The folder whose path was asked for last. */
struct recent_folder {
    struct stat status;
    uint64_t renames, expiry;
    bool in_workspace;
    char path[PATH_MAX];
};

struct thread {
    struct thread *self;
    struct process *process;
    void *stack;
    long interrupted;      /* a signal has come during `signals_wait` */
    uint64_t catcher[10];  /* for whatever catches the guest's calls */
    uintptr_t guest_stack; /* the guest's stack pointer at its latest call */
    bool waiting;          /* in `signals_wait` */
    bool sigsys_blocked;   /* as the guest believes */
    bool leaves_block;     /* someone else frees it, or nobody can */
    struct arena arena;
    struct recent_folder recent;
};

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

/* Room for `size` more bytes, which may move the arena. NULL if there is no memory. */
void *arena_extend(struct arena *arena, size_t size);
void arena_release(struct arena *arena);

#endif
