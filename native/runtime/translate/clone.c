/* Threads, fork and vfork. A child starts with a copy of its parent's saved registers. */
#include <asm/prctl.h>
#include <sched.h>

#include "../handlers.h"
#include "cache.h"
#include "calls.h"
#include "shared_cache.h"

static void add_thread(struct thread *thread) {
    lock(&cache.lock);
    thread->interceptor.next = cache.threads;
    cache.threads = thread;
    unlock(&cache.lock);
}

static void remove_thread(struct thread *thread) {
    lock(&cache.lock);
    struct thread **link = &cache.threads;
    while (*link && *link != thread)
        link = &(*link)->interceptor.next;
    if (*link)
        *link = thread->interceptor.next;
    unlock(&cache.lock);
}

_Noreturn void thread_begin(struct thread *thread, void *unused) {
    (void)unused;
    sys(arch_prctl, ARCH_SET_GS, thread);
    run_prepare_thread();
    run_from(run_resume());
}

static long fork_process(uint64_t flags, long stack, long parent, long child, long tls) {
    /* With CLONE_VFORK alone, other threads go without the cache until the child executes. */
    lock(&cache.lock);
    long pid = thread_fork(flags, parent, child, tls);
    if (pid == 0) {
        cache.threads = this_thread();
        this_interceptor()->next = NULL;
        shared_cache_after_fork();
        if (stack)
            this_interceptor()->registers[REG_RSP] = stack;
    }
    unlock(&cache.lock);
    return pid;
}

long on_clone(struct call *call, uint64_t flags, long stack, long parent, long child, long tls) {
    if (!signals_hold())
        return RESTART;
    long result = call->number == NR_clone ? filter_check(call) : 0;
    if (result < 0)
        return result;
    /* The kernel would fail to write there, and mostly says nothing of that. */
    parent = is_guests(parent, sizeof(int)) ? parent : 0;
    child = is_guests(child, sizeof(int)) ? child : 0;
    if (!(flags & CLONE_VM))
        return fork_process(flags, stack, parent, child, tls);
    struct thread *thread = thread_make(flags);
    if (!thread)
        return -ENOMEM;
    struct interceptor *self = this_interceptor(), *other = &thread->interceptor;
    memcpy(other->registers, self->registers, sizeof other->registers);
    other->registers[REG_RAX] = 0;
    if (stack)
        other->registers[REG_RSP] = stack;
    if (flags & CLONE_VFORK)
        other->signal_stack = self->signal_stack;
    other->mask = self->mask;
    other->keys = self->keys;
    add_thread(thread);
    void **top = (void **)thread->stack - 2;
    top[0] = thread;
    result = clone_with_keys(flags, top, parent, child, tls);
    if (result < 0 || flags & CLONE_VFORK) {
        __atomic_store_n(&other->in_cache, false, __ATOMIC_RELEASE);
        if (lock_inherit(&cache.lock, thread)) {
            block_abandon();
            cache_flush();
            unlock(&cache.lock);
        }
        remove_thread(thread);
        thread_free(thread);
    }
    return result;
}

/* With the keys closed, since the kernel writes to the thread's robust futexes. */
long interceptor_exec(int fd, const void *argv, const void *envp) {
    if (!this_thread()->process->sharers && shared_cache_is_due())
        shared_cache_publish();
    long args[6] = {fd, (long)"", (long)argv, (long)envp, AT_EMPTY_PATH};
    return waiting_call(NR_execveat, args, this_interceptor()->keys);
}

long on_thread_exit(int status) {
    struct thread *thread = this_thread();
    if (!signals_hold())
        return RESTART;
    remove_thread(thread);
    thread_release(thread);
    exit_with_keys(status, area_of(thread), thread->leaves_area ? 0 : sizeof(struct thread_area));
}

/* With the keys closed, like an exec. */
long on_process_exit(int status) {
    enum { UNSHARE = 2 };
    if (!shared_cache_is_due())
        return FORWARD;
    if (!signals_hold())
        return RESTART;
    if (sys(close_range, ~0u, ~0u, UNSHARE) == 0)
        shared_cache_publish();
    return waiting_call(NR_exit_group, (long[6]){status}, this_interceptor()->keys);
}
