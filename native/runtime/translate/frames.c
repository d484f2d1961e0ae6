/* Signals on their way to the guest's handlers, and back: what the kernel does natively. */
#include "calls.h"
#include "translate.h"

enum {
    RED_ZONE = 128,
    SMALLEST_STACK = 2048,
    AUTO_DISARM = 1u << 31,
    USER_SEGMENTS = 0x002b000000000033,
    HAS_XSTATE_AND_SS = 7,
    KEYS_COMPONENT = 1 << 9,
    DIRECTION_AND_TRAP = 0x500,
    GUESTS_FLAGS = 0x40cd5, /* not the trap flag, which would trap before the guest got a step on */
};

struct frame {
    uintptr_t restorer;
    uint64_t flags; /* from here to `mask`, the kernel's ucontext */
    void *link;
    stack_t stack;
    mcontext_t machine;
    uint64_t mask;
    siginfo_t info;
};

static bool is_on_signal_stack(const struct interceptor *self) {
    const stack_t *stack = &self->signal_stack;
    uintptr_t height = self->registers[REG_RSP] - (uintptr_t)stack->ss_sp;
    return !(stack->ss_flags & AUTO_DISARM) && height > 0 && height <= stack->ss_size;
}

static long set_signal_stack(struct interceptor *self, stack_t wanted) {
    int mode = wanted.ss_flags & ~AUTO_DISARM;
    if (is_on_signal_stack(self))
        return -EPERM;
    if (mode != 0 && mode != SS_DISABLE && mode != SS_ONSTACK)
        return -EINVAL;
    if (mode != SS_DISABLE && wanted.ss_size < SMALLEST_STACK)
        return -ENOMEM;
    wanted.ss_flags &= AUTO_DISARM;
    self->signal_stack = mode == SS_DISABLE ? (stack_t){0} : wanted;
    return 0;
}

long on_sigaltstack(long address, long old_address) {
    struct interceptor *self = this_interceptor();
    stack_t wanted, old = self->signal_stack;
    old.ss_flags |= !old.ss_size ? SS_DISABLE : is_on_signal_stack(self) ? SS_ONSTACK : 0;
    long result =
        address ? guest_read(&wanted, address, sizeof wanted) ?: set_signal_stack(self, wanted) : 0;
    return result ?: old_address ? guest_write(old_address, &old, sizeof old) : 0;
}

static bool push_frame(struct interceptor *self, const struct action *action) {
    const struct pending_signal *pending = &self->pending;
    greg_t *r = self->registers;
    stack_t stack = self->signal_stack;
    bool was_on = is_on_signal_stack(self);
    bool switches = action->flags & SA_ONSTACK && stack.ss_size && !was_on;
    uintptr_t top =
        switches ? (uintptr_t)stack.ss_sp + stack.ss_size : (uintptr_t)r[REG_RSP] - RED_ZONE;
    uintptr_t vectors = (top - pending->vector_size) & -64ul;
    uintptr_t frame_address = ((vectors - sizeof(struct frame)) & -16ul) - 8;
    if ((switches || was_on) && frame_address <= (uintptr_t)stack.ss_sp)
        return false;

    struct frame frame = {action->restorer,   HAS_XSTATE_AND_SS, NULL, stack,
                          .mask = self->mask, pending->info};
    frame.stack.ss_flags |= stack.ss_size ? 0 : SS_DISABLE;
    r[REG_CSGSFS] = USER_SEGMENTS;
    r[REG_OLDMASK] = self->mask;
    memcpy(frame.machine.gregs, r, sizeof self->registers);
    frame.machine.fpregs = (void *)vectors;
    /* Reading is what makes a stack grow. */
    this_thread()->guest_stack = 0;
    if (guest_read(&(char){0}, frame_address, 1) < 0 ||
        guest_write(frame_address, &frame, sizeof frame) < 0 ||
        guest_write(vectors, pending->vectors, pending->vector_size) < 0)
        return false;

    if (stack.ss_flags & AUTO_DISARM)
        self->signal_stack = (stack_t){0};
    r[REG_RIP] = action->handler;
    r[REG_RSP] = frame_address;
    r[REG_RDI] = pending->number;
    r[REG_RSI] = frame_address + offsetof(struct frame, info);
    r[REG_RDX] = frame_address + offsetof(struct frame, flags);
    r[REG_RAX] = 0;
    r[REG_EFL] &= ~DIRECTION_AND_TRAP;
    return true;
}

/* With no room for the frame, the guest gets SIGSEGV instead, if it can take that. */
static struct action segmentation_fault(struct interceptor *self) {
    struct action real;
    sys(rt_sigaction, SIGSEGV, NULL, &real, sizeof real.mask);
    if (self->pending.number == SIGSEGV || real.handler != signals_entry() ||
        self->mask & SIGNAL_BIT(SIGSEGV))
        signals_die(SIGSEGV);
    self->pending.number = SIGSEGV;
    self->pending.info = (siginfo_t){.si_signo = SIGSEGV, .si_code = SI_KERNEL};
    return this_thread()->process->actions[SIGSEGV];
}

void frames_deliver(void) {
    struct thread *thread = this_thread();
    struct interceptor *self = &thread->interceptor;
    struct action action = thread->process->actions[self->pending.number];
    while (!push_frame(self, &action))
        action = segmentation_fault(self);
    int number = self->pending.number;
    if (action.flags & SA_RESETHAND)
        signals_reset(number);
    thread->interrupted = false;
    signals_release(self->pending.mask | action.mask |
                    (action.flags & SA_NODEFER ? 0 : SIGNAL_BIT(number)));
}

/* A frame that the CPU rejects ends the process, as it does natively. */
static bool load_vectors(long address) {
    _Alignas(64) char vectors[sizeof this_interceptor()->pending.vectors];
    if (guest_read(vectors, address, LEGACY_VECTOR_SIZE) < 0)
        return false;
    size_t size = vector_size(vectors);
    uint64_t components = xstate_header(vectors)->xstate_bv & ~KEYS_COMPONENT;
    /* On a CPU without XSAVE the kernel still writes that header, which then describes nothing
     * more. */
    if (size == LEGACY_VECTOR_SIZE || xstate_header(vectors)->xstate_size <= LEGACY_VECTOR_SIZE) {
        __asm__ volatile("fxrstor64 %0" : : "m"(vectors));
        return true;
    }
    if (size > sizeof vectors || guest_read(vectors, address, size) < 0)
        return false;
    __asm__ volatile("xrstor64 %0" : : "m"(vectors), "a"(components), "d"(components >> 32));
    return true;
}

long on_sigreturn(struct call *call) {
    struct interceptor *self = this_interceptor();
    greg_t *r = self->registers, flags = r[REG_EFL];
    ucontext_t context;
    if (!signals_hold())
        return RESTART;
    if (guest_read(&context, r[REG_RSP], CONTEXT_SIZE) < 0 ||
        (context.uc_mcontext.fpregs && !load_vectors((long)context.uc_mcontext.fpregs)))
        signals_die(SIGSEGV);
    memcpy(r, context.uc_mcontext.gregs, sizeof self->registers);
    r[REG_EFL] = (flags & ~GUESTS_FLAGS) | (r[REG_EFL] & GUESTS_FLAGS);
    set_signal_stack(self, context.uc_stack);
    *call->mask = *context_mask(&context);
    run_from(run_resume());
}
