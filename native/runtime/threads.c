/* Making and freeing the runtime's state for a thread. */
#include <asm/prctl.h>
#include <sched.h>

#include "handlers.h"
#include "mailbox.h"

_Static_assert(offsetof(struct thread, self) == THREAD_SELF, "");
_Static_assert(offsetof(struct thread, process) == THREAD_PROCESS, "");
_Static_assert(offsetof(struct thread, stack) == THREAD_STACK, "");
_Static_assert(offsetof(struct thread, interrupted) == THREAD_INTERRUPTED, "");
_Static_assert(offsetof(struct thread, interceptor) == THREAD_INTERCEPTOR, "");

static struct thread *set_up(struct thread_area *area) {
    struct thread *thread = &area->thread;
    thread->self = thread;
    thread->process = &area->process;
    thread->stack = area->stack + sizeof area->stack;
    return thread;
}

void threads_start(void) {
    static _Alignas(PAGE) struct thread_area first;
    struct thread *thread = set_up(&first);
    thread->leaves_area = true;
    sys(arch_prctl, ARCH_SET_GS, thread);
}

/* The last vfork child's, with its arena. A new one costs over a dozen page faults. */
static struct thread_area *spare;

static struct thread_area *take_area(void) {
    struct thread_area *area = __atomic_exchange_n(&spare, NULL, __ATOMIC_ACQUIRE);
    if (area) {
        struct arena arena = area->thread.arena;
        memset(&area->thread, 0, sizeof area->thread);
        area->thread.arena = arena;
    } else if ((area = allocate(sizeof *area))) {
        sys(mprotect, area->guard, PAGE, PROT_NONE);
    }
    return area;
}

struct thread *thread_make(uint64_t flags) {
    struct thread_area *area = take_area();
    if (!area)
        return NULL;
    struct thread *self = this_thread(), *thread = set_up(area);
    thread->sigsys_blocked = self->sigsys_blocked;
    thread->leaves_area = flags & CLONE_VFORK || !(flags & CLONE_SIGHAND);
    __atomic_add_fetch(&self->process->sharers, flags & (CLONE_FILES | CLONE_SIGHAND) ? 1 : 0,
                       __ATOMIC_SEQ_CST);
    if (flags & CLONE_SIGHAND) {
        thread->is_sharer = true;
        thread->process = self->process;
    } else {
        *thread->process = *self->process;
        thread->process->sharers = flags & CLONE_FILES ? 1 : 0;
    }
    return thread;
}

void thread_release(struct thread *thread) {
    __atomic_sub_fetch(&thread->process->sharers, thread->is_sharer, __ATOMIC_SEQ_CST);
    thread->is_sharer = false;
    arena_release(&thread->arena);
    if (thread == this_thread())
        mailbox_send_exit();
    mailbox_drop(&thread->mailbox);
}

void thread_free(struct thread *thread) {
    listings_after_child(thread);
    struct arena arena = {0};
    if (thread->has_reached_exec) { /* Otherwise it may have been killed as its arena moved. */
        arena = thread->arena;
        thread->arena = (struct arena){0};
    }
    thread_release(thread);
    thread->arena = arena;
    struct thread_area *other = __atomic_exchange_n(&spare, area_of(thread), __ATOMIC_ACQ_REL);
    if (other) {
        arena_release(&other->thread.arena);
        sys(munmap, other, sizeof *other);
    }
}

long thread_fork(uint64_t flags, long parent_tid, long child_tid, long tls) {
    struct thread *self = this_thread();
    __atomic_add_fetch(&self->process->sharers, flags & CLONE_FILES ? 1 : 0, __ATOMIC_SEQ_CST);
    descriptors_before_fork(flags);
    long pid = sys(clone, flags, 0, parent_tid, child_tid, tls);
    if (pid == 0) {
        self->process->sharers = flags & CLONE_FILES ? 1 : 0;
        self->is_sharer = false;
        self->known_pages.since = 0; /* for MADV_DONTFORK */
        mailbox_drop(&self->mailbox);
        listings_after_fork();
    }
    return pid;
}

long on_arch_prctl(int code, long address) {
    enum { ENABLE_SHADOW_STACK = 0x5001 };
    if (code == ARCH_GET_GS)
        return guest_write(address, &(long){0}, sizeof(long));
    return code == ARCH_SET_GS ? -EPERM : code == ENABLE_SHADOW_STACK ? -EINVAL : FORWARD;
}

/* Under translation, a guest's own filter could fake the results of the runtime's calls. */
long on_prctl(int option) {
    enum { SET_SECCOMP = 22, SET_TSC = 26, SET_MM = 35, SET_USER_DISPATCH = 59, SET_MDWE = 65 };
    if (INTERCEPTOR_TRANSLATES && (option == SET_SECCOMP || option == SET_MM || option == SET_MDWE))
        return -EINVAL;
    return option == SET_USER_DISPATCH || option == SET_TSC ? -EINVAL : FORWARD;
}
