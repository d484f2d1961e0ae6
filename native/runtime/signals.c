/* The guest's signals.
 *
 * The kernel delivers them as it would natively: same frame, same stack, same restart. On the way
 * to the guest's handler, `signal_arrived` only makes sure that the interrupted registers are the
 * guest's own. SIGSYS is the exception. The catcher needs it, so its action and its place in the
 * mask exist only in the guest's belief. */
#include "context.h"
#include "handlers.h"

enum { DEFAULT = 0, IGNORE = 1 };

static const uint64_t SIGSYS_BIT = SIGNAL_BIT(SIGSYS);
static const uint64_t UNBLOCKABLE = SIGNAL_BIT(SIGKILL) | SIGNAL_BIT(SIGSTOP);
static const uint64_t EVERYTHING = ~0ul;

long on_sigaction(int number, long address, long old_address, size_t size) {
    if (size != sizeof(uint64_t) || number < 1 || number > SIGNALS)
        return -EINVAL;
    struct action wanted, real, *kept = &this_thread()->process->actions[number], old = *kept;
    if (address && guest_read(&wanted, address, sizeof wanted) < 0)
        return -EFAULT;
    if (address) {
        wanted.mask &= ~UNBLOCKABLE;
        real = wanted;
        if (wanted.handler > IGNORE) {
            real.handler = (uintptr_t)signal_entry;
            real.flags = (real.flags | SA_SIGINFO) & ~(uint64_t)SA_RESETHAND;
            real.mask = EVERYTHING;
        }
        /* A signal already on its way to the old handler must still find one. */
        if (wanted.handler > IGNORE || number == SIGSYS)
            *kept = wanted;
    }
    if (number != SIGSYS) {
        struct action was;
        long result = sys(rt_sigaction, number, address ? &real : NULL, &was, size);
        if (result < 0)
            return result;
        if (was.handler != (uintptr_t)signal_entry)
            old = was;
    }
    return old_address ? guest_write(old_address, &old, sizeof old) : 0;
}

static void set_mask(uint64_t *real, uint64_t believed) {
    this_thread()->sigsys_blocked = believed & SIGSYS_BIT;
    *real = believed & ~(SIGSYS_BIT | UNBLOCKABLE);
}

long on_sigprocmask(struct call *call, int how, long address, long old_address, size_t size) {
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
    /* The guest's signal stack may be in use, and from here the kernel could not tell. */
    stack_t off = {.ss_flags = SS_DISABLE}, stack;
    sys(sigaltstack, &off, &stack);
    uint64_t open = *call->mask | SIGSYS_BIT;
    thread->waiting = true;
    thread->interrupted = false;
    sys(rt_sigprocmask, SIG_SETMASK, &open, NULL, sizeof open);
    long result = interruptible_call(number, (long[]){a, b, c, d, e, f});
    sys(rt_sigprocmask, SIG_SETMASK, &EVERYTHING, NULL, sizeof open);
    thread->waiting = false;
    sys(sigaltstack, &stack, NULL);
    return result;
}

static void send_again(int number, siginfo_t *info) {
    long process = sys(getpid), thread = sys(gettid);
    sys(rt_tgsigqueueinfo, process, thread, number, info);
}

/* Keeps a signal pending until the guest's own registers are back. */
static void put_off(int number, siginfo_t *info, ucontext_t *context) {
    char **rip = (char **)&context->uc_mcontext.gregs[REG_RIP];
    send_again(number, info);
    *context_mask(context) = EVERYTHING;
    this_thread()->interrupted = true;
    if (*rip >= interruptible_check && *rip <= interruptible_syscall)
        *rip = interruptible_restart;
}

/* Some calls wait under a mask of their own, while the frame holds the one to go back to. */
static uint64_t mask_in_force(ucontext_t *context, long interrupted_call) {
    const greg_t *registers = context->uc_mcontext.gregs;
    long address = 0;
    if (interrupted_call == NR_rt_sigsuspend)
        address = registers[REG_RDI];
    else if (interrupted_call == NR_ppoll)
        address = registers[REG_R10];
    else if (interrupted_call == NR_epoll_pwait || interrupted_call == NR_epoll_pwait2)
        address = registers[REG_R8];
    else if (interrupted_call == NR_pselect6)
        guest_read(&address, registers[REG_R9], sizeof address);
    uint64_t mask = *context_mask(context);
    if (address)
        guest_read(&mask, address, sizeof mask);
    return mask;
}

/* Returns the handler to jump to, or 0 to resume `context`. */
uintptr_t signal_arrived(int number, siginfo_t *info, ucontext_t *context) {
    struct thread *thread = this_thread();
    if (thread->waiting) {
        put_off(number, info, context);
        return 0;
    }
    long interrupted_call = catcher_unwind(context);
    thread->guest_stack = context->uc_mcontext.gregs[REG_RSP];
    struct action *kept = &thread->process->actions[number], action = *kept;
    struct action none = {DEFAULT};
    if (action.handler == IGNORE)
        return 0;
    if (action.handler == DEFAULT) {
        sys(rt_sigaction, number, &none, NULL, sizeof none.mask);
        send_again(number, info);
        return 0;
    }
    if (action.flags & SA_RESETHAND && number == SIGSYS)
        *kept = none;
    else if (action.flags & SA_RESETHAND)
        sys(rt_sigaction, number, &none, NULL, sizeof none.mask);
    ((uintptr_t *)context)[-1] = action.restorer;

    *context_mask(context) |= thread->sigsys_blocked ? SIGSYS_BIT : 0;
    uint64_t mask = mask_in_force(context, interrupted_call) | action.mask;
    set_mask(&mask, action.flags & SA_NODEFER ? mask : mask | SIGNAL_BIT(number));
    sys(rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
    return action.handler;
}
