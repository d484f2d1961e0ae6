/* Threads, fork and vfork. A child resumes from a copy of its parent's signal frame. */
#include <asm/prctl.h>
#include <sched.h>

#include "dispatch.h"

/* Copies a context to just below `top`. */
static ucontext_t *copy_context(const ucontext_t *context, void *top) {
    size_t size = vector_size(context->uc_mcontext.fpregs);
    char *vectors = (char *)(((uintptr_t)top - size) & -64ul);
    ucontext_t *copy = (ucontext_t *)(vectors - round_up(CONTEXT_SIZE, 64));
    memcpy(vectors, context->uc_mcontext.fpregs, size);
    memcpy(copy, context, CONTEXT_SIZE);
    copy->uc_mcontext.fpregs = (void *)vectors;
    return copy;
}

static void copy_back(ucontext_t *context, ucontext_t *copy, void *vectors) {
    memcpy(vectors, copy->uc_mcontext.fpregs, vector_size(copy->uc_mcontext.fpregs));
    copy->uc_mcontext.fpregs = vectors;
    memcpy(context, copy, CONTEXT_SIZE);
}

_Noreturn void thread_begin(struct thread *thread, void *context) {
    sys(arch_prctl, ARCH_SET_GS, thread);
    dispatch_start_thread();
    signals_save_stack(context);
    context_resume(context);
}

long on_clone(struct call *call, uint64_t flags, long stack, long parent, long child, long tls) {
    if (!(flags & CLONE_VM)) {
        long pid = thread_fork(flags, parent, child, tls);
        if (pid == 0)
            dispatch_start_thread();
        if (pid == 0 && stack)
            call->context->uc_mcontext.gregs[REG_RSP] = stack;
        return pid;
    }
    patch_is_threaded |= !(flags & CLONE_VFORK);
    struct thread *thread = thread_make(flags);
    if (!thread)
        return -ENOMEM;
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
    void *vectors = call->context->uc_mcontext.fpregs;
    char buffer[flags & CLONE_VFORK ? vector_size(vectors) + CONTEXT_SIZE + 128 : 1];
    ucontext_t *saved =
        flags & CLONE_VFORK ? copy_context(call->context, buffer + sizeof buffer) : NULL;
    long result = clone_onto(flags, top, parent, child, tls);
    if (result < 0 || saved)
        thread_free(thread);
    if (saved)
        copy_back(call->context, saved, vectors);
    return result;
}

long interceptor_exec(int fd, const void *argv, const void *envp) {
    return sys(execveat, fd, "", argv, envp, AT_EMPTY_PATH);
}

long on_thread_exit(int status) {
    if (!signals_hold())
        return RESTART;
    struct thread *thread = this_thread();
    thread_release(thread);
    if (thread->leaves_area)
        return sys(exit, status);
    unmap_and_exit(area_of(thread), sizeof(struct thread_area), status);
}

/* musl ends a detached thread by unmapping its stack and then calling exit, which could no longer
 * be caught. */
long on_munmap(struct call *call, uintptr_t start, size_t size) {
    if (!call->context || call->context->uc_mcontext.gregs[REG_RSP] - start >= size)
        return FORWARD;
    sys(munmap, start, size);
    return on_thread_exit(0);
}
