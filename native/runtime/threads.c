/* Threads, fork and vfork. Each thread has one block: a guard page, its stack, and its state. */
#include <asm/prctl.h>
#include <sched.h>

#include "context.h"
#include "handlers.h"

_Static_assert(offsetof(struct thread, self) == THREAD_SELF, "");
_Static_assert(offsetof(struct thread, process) == THREAD_PROCESS, "");
_Static_assert(offsetof(struct thread, stack) == THREAD_STACK, "");
_Static_assert(offsetof(struct thread, interrupted) == THREAD_INTERRUPTED, "");
_Static_assert(offsetof(struct thread, catcher) == THREAD_CATCHER, "");

struct block {
    char guard[PAGE];
    _Alignas(64) char stack[128 * 1024];
    struct thread thread;
    struct process process; /* used if the thread shares memory, but is a process of its own */
};

static struct block *block_of(struct thread *thread) {
    return (struct block *)((char *)thread - offsetof(struct block, thread));
}

static struct thread *set_up(struct block *block) {
    struct thread *thread = &block->thread;
    thread->self = thread;
    thread->process = &block->process;
    thread->stack = block->stack + sizeof block->stack;
    return thread;
}

void threads_start(void) {
    static _Alignas(PAGE) struct block first;
    struct thread *thread = set_up(&first);
    thread->leaves_block = true;
    sys(arch_prctl, ARCH_SET_GS, thread);
}

void *arena_extend(struct arena *arena, size_t size) {
    if (arena->used + size > arena->size) {
        size_t grown = round_up(2 * (arena->used + size), 16 * PAGE);
        long moved = arena->start ? sys(mremap, arena->start, arena->size, grown, MREMAP_MAYMOVE)
                                  : (long)allocate(grown);
        if (!moved || failed(moved))
            return NULL;
        arena->start = (char *)moved;
        arena->size = grown;
    }
    arena->used += size;
    return arena->start + arena->used - size;
}

void arena_release(struct arena *arena) {
    if (arena->start)
        sys(munmap, arena->start, arena->size);
    *arena = (struct arena){0};
}

/* A signal frame's context ends with one word of mask, and its vector state says its own size. */
enum { CONTEXT_SIZE = offsetof(ucontext_t, uc_sigmask) + 8, LEGACY_VECTOR_SIZE = 512 };

static size_t vector_size(const ucontext_t *context) {
    const struct _fpx_sw_bytes *note = (void *)((char *)context->uc_mcontext.fpregs + 464);
    return note->magic1 == FP_XSTATE_MAGIC1 ? note->extended_size : LEGACY_VECTOR_SIZE;
}

/* Copies a context to just below `top`. */
static ucontext_t *copy_context(const ucontext_t *context, void *top) {
    size_t size = vector_size(context);
    char *vectors = (char *)(((uintptr_t)top - size) & -64ul);
    ucontext_t *copy = (ucontext_t *)(vectors - round_up(CONTEXT_SIZE, 64));
    memcpy(vectors, context->uc_mcontext.fpregs, size);
    memcpy(copy, context, CONTEXT_SIZE);
    copy->uc_mcontext.fpregs = (void *)vectors;
    return copy;
}

_Noreturn void thread_begin(struct thread *thread, ucontext_t *context) {
    sys(arch_prctl, ARCH_SET_GS, thread);
    catcher_start_thread();
    context_resume(context);
}

static long fork_process(ucontext_t *context, uint64_t flags, long stack, const long more[3]) {
    long pid = sys(clone, flags, 0, more[0], more[1], more[2]);
    if (pid == 0) {
        listings_after_fork();
        catcher_start_thread();
        if (stack)
            context->uc_mcontext.gregs[REG_RSP] = stack;
    }
    return pid;
}

long on_clone(struct call *call, uint64_t flags, long stack, long parent, long child, long tls) {
    if (!(flags & CLONE_VM))
        return fork_process(call->context, flags, stack, (long[]){parent, child, tls});
    struct block *block = allocate(sizeof *block);
    if (!block)
        return -ENOMEM;
    sys(mprotect, block->guard, PAGE, PROT_NONE);
    struct thread *self = this_thread(), *thread = set_up(block);
    thread->sigsys_blocked = self->sigsys_blocked;
    thread->leaves_block = flags & CLONE_VFORK || !(flags & CLONE_SIGHAND);
    if (flags & CLONE_SIGHAND)
        thread->process = self->process;
    else
        *thread->process = *self->process;

    ucontext_t *context = copy_context(call->context, thread->stack);
    context->uc_mcontext.gregs[REG_RAX] = 0;
    if (stack)
        context->uc_mcontext.gregs[REG_RSP] = stack;
    if (!(flags & CLONE_VFORK))
        context->uc_stack = (stack_t){.ss_flags = SS_DISABLE};
    void **top = (void **)context - 2;
    top[0] = thread;
    top[1] = context;

    /* A vfork child writes over the stack where the parent's own frame lies. */
    char room[flags & CLONE_VFORK ? vector_size(context) + CONTEXT_SIZE + 128 : 1];
    ucontext_t *saved =
        flags & CLONE_VFORK ? copy_context(call->context, room + sizeof room) : NULL;
    long result = clone_onto(flags, top, parent, child, tls);
    if (result < 0 || saved) {
        arena_release(&thread->arena);
        sys(munmap, block, sizeof *block);
    }
    if (!saved)
        return result;
    saved->uc_mcontext.gregs[REG_RAX] = result;
    context_resume(saved);
}

long on_thread_exit(int status) {
    struct thread *thread = this_thread();
    if (thread->leaves_block)
        return sys(exit, status);
    arena_release(&thread->arena);
    unmap_and_exit(block_of(thread), sizeof(struct block), status);
}

/* musl ends a detached thread by unmapping its stack and then calling exit, which could no
 * longer be caught. */
long on_munmap(struct call *call, uintptr_t start, size_t size) {
    if (!call->context || call->context->uc_mcontext.gregs[REG_RSP] - start >= size)
        return FORWARD;
    sys(munmap, start, size);
    return on_thread_exit(0);
}

long on_arch_prctl(int code, long address) {
    if (code == ARCH_GET_GS)
        return guest_write(address, &(long){0}, sizeof(long));
    return code == ARCH_SET_GS ? -EPERM : FORWARD;
}

long on_prctl(int option) {
    enum { SET_SYSCALL_USER_DISPATCH = 59 };
    return option == SET_SYSCALL_USER_DISPATCH ? -EINVAL : FORWARD;
}
