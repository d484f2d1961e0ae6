/* The guest's signals. No handler runs while the runtime works: a trap blocks them all, and one
 * that comes during a patched call is deferred, which saves each such call two system calls.
 *
 * The kernel delivers them as it would natively: same frame, same stack, same restart. On the way
 * to the guest's handler, `signal_arrived` only makes sure that the interrupted registers are the
 * guest's own. SIGSYS is the exception. The interceptor needs it, so its action and its place in
 * the mask exist only in the guest's belief. */
#include "dispatch.h"

static const uint64_t SIGSYS_BIT = SIGNAL_BIT(SIGSYS);
static const uint64_t EVERYTHING = ~0ul;

_Static_assert(offsetof(struct thread, interceptor.lets_signals_in) == LETS_SIGNALS_IN, "");
_Static_assert(offsetof(struct thread, interceptor.has_deferred) == HAS_DEFERRED, "");

bool signals_need_blocking;

bool signals_hold(void) {
    struct interceptor *interceptor = &this_thread()->interceptor;
    uint64_t mask;
    if (interceptor->lets_signals_in)
        sys(rt_sigprocmask, SIG_SETMASK, &EVERYTHING, &mask, sizeof mask);
    if (interceptor->lets_signals_in) /* Still: no signal has come first. */
        SAVED(MASK) = mask;
    interceptor->lets_signals_in = false;
    return !interceptor->has_deferred;
}

uintptr_t signals_entry(void) {
    return (uintptr_t)signal_entry;
}

/* Sent again, a real-time signal would lose its place in the queue, and one of job control would
 * cancel its opposite. The C library's own two never queue up. */
void signals_handler_added(int number) {
    enum { FIRST_OF_GUEST = 34 };
    if (number >= FIRST_OF_GUEST || (number >= SIGCONT && number <= SIGTTOU))
        signals_need_blocking = true;
}

void signals_save_stack(const ucontext_t *context) {
    SAVED(SIGNAL_STACK) = (uintptr_t)context->uc_stack.ss_sp;
    SAVED(SIGNAL_STACK_SIZE) = context->uc_stack.ss_size;
}

static void set_mask(uint64_t *real, uint64_t believed) {
    this_thread()->sigsys_blocked = believed & SIGSYS_BIT;
    *real = believed & ~(SIGSYS_BIT | UNBLOCKABLE);
}

long on_sigprocmask(struct call *call, int how, long address, long old_address, size_t size) {
    if (!signals_hold())
        return RESTART;
    uint64_t set, old = *call->mask | (this_thread()->sigsys_blocked ? SIGSYS_BIT : 0);
    if (size != sizeof set)
        return -EINVAL;
    if (address) {
        if (guest_read(&set, address, size) < 0)
            return -EFAULT;
        if (how != SIG_BLOCK && how != SIG_UNBLOCK && how != SIG_SETMASK)
            return -EINVAL;
        set_mask(call->mask, how == SIG_BLOCK ? old | set : how == SIG_UNBLOCK ? old & ~set : set);
    }
    return old_address ? guest_write(old_address, &old, size) : 0;
}

long on_sigreturn(struct call *call) {
    ucontext_t *frame = (ucontext_t *)call->context->uc_mcontext.gregs[REG_RSP];
    set_mask(context_mask(frame), *context_mask(frame));
    context_resume(frame);
}

long signals_wait(struct call *call, long number, long a, long b, long c, long d, long e, long f) {
    struct thread *thread = this_thread();
    if (!signals_hold())
        return RESTART;
    /* The guest's signal stack may be in use, and from here the kernel could not tell. */
    stack_t off = {.ss_flags = SS_DISABLE}, stack;
    sys(sigaltstack, &off, &stack);
    uint64_t open = *call->mask | SIGSYS_BIT;
    thread->interceptor.waiting = true;
    thread->interrupted = false;
    sys(rt_sigprocmask, SIG_SETMASK, &open, NULL, sizeof open);
    long result = interruptible_call(number, (long[]){a, b, c, d, e, f});
    sys(rt_sigprocmask, SIG_SETMASK, &EVERYTHING, NULL, sizeof open);
    thread->interceptor.waiting = false;
    sys(sigaltstack, &stack, NULL);
    return result;
}

/* The user's Python wants the result, so the call cannot be left to `forward_call`. */
long interceptor_forward(struct call *call) {
    const long *a = call->args;
    stack_t *stack = &call->context->uc_stack;
    if (call->number == NR_sigaltstack) { /* The frame's own comes into force afterwards. */
        stack_t before = *stack;
        bool is_on = this_thread()->guest_stack - (uintptr_t)before.ss_sp < before.ss_size;
        long result = a[0] && is_on ? -EPERM : sys(sigaltstack, a[0], 0);
        if (result == 0 && a[0])
            guest_read(stack, a[0], sizeof *stack);
        before.ss_flags |= is_on ? SS_ONSTACK : before.ss_size ? 0 : SS_DISABLE;
        return result ?: a[1] ? guest_write(a[1], &before, sizeof before) : 0;
    }
    long result = signals_wait(call, call->number, a[0], a[1], a[2], a[3], a[4], a[5]);
    /* The signal that was deferred may get through only under the call's own mask. */
    if (result == -EINTR && signals_mask_during(call->number, a, *call->mask) != *call->mask)
        return FORWARD;
    return result;
}

static void send_again(int number, siginfo_t *info) {
    long process = sys(getpid), thread = sys(gettid);
    sys(rt_tgsigqueueinfo, process, thread, number, info);
}

/* Keeps a signal pending until the guest's own registers are back. */
static void defer_signal(int number, siginfo_t *info, ucontext_t *context) {
    char **rip = (char **)&context->uc_mcontext.gregs[REG_RIP];
    send_again(number, info);
    *context_mask(context) = EVERYTHING;
    this_thread()->interrupted = number;
    if (*rip >= interruptible_check && *rip <= interruptible_syscall)
        *rip = interruptible_restart;
}

/* Returns the handler to jump to, or 0 to resume `context`. */
uintptr_t signal_arrived(int number, siginfo_t *info, ucontext_t *context) {
    struct thread *thread = this_thread();
    if (thread->interceptor.waiting) {
        defer_signal(number, info, context);
        return 0;
    }
    const struct thread_area *area = area_of(thread);
    if (context->uc_mcontext.gregs[REG_RSP] - (uintptr_t)area->stack <= sizeof area->stack) {
        SAVED(MASK) = *context_mask(context);
        thread->interceptor.lets_signals_in = false;
        thread->interceptor.has_deferred = true;
        defer_signal(number, info, context);
        return 0;
    }
    signals_save_stack(context);
    long interrupted_call = dispatch_unwind(context);
    thread->guest_stack = context->uc_mcontext.gregs[REG_RSP];
    struct action *kept = &thread->process->actions[number], action = *kept;
    if (action.handler == ACTION_IGNORE)
        return 0;
    if (action.handler == ACTION_DEFAULT) {
        signals_reset(number);
        send_again(number, info);
        return 0;
    }
    if (action.flags & SA_RESETHAND && number == SIGSYS)
        *kept = (struct action){ACTION_DEFAULT};
    else if (action.flags & SA_RESETHAND)
        signals_reset(number);
    ((uintptr_t *)context)[-1] = action.restorer;

    *context_mask(context) |= thread->sigsys_blocked ? SIGSYS_BIT : 0;
    const greg_t *r = context->uc_mcontext.gregs;
    long args[] = {r[REG_RDI], r[REG_RSI], r[REG_RDX], r[REG_R10], r[REG_R8], r[REG_R9]};
    uint64_t mask = signals_mask_during(interrupted_call, args, *context_mask(context));
    mask |= action.mask;
    set_mask(&mask, action.flags & SA_NODEFER ? mask : mask | SIGNAL_BIT(number));
    sys(rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
    return action.handler;
}
