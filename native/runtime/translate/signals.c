/* Signals on their way in. The kernel never runs a handler of the guest's.
 *
 * A signal is kept in the thread's `pending`, and all others stay blocked until frames.c has
 * delivered it. If it interrupted the runtime, that first finishes what it was doing.
 *
 * Only a frame that interrupted the runtime is sure to lie on the runtime's stack. Any other may
 * lie in the thread's scratch memory, where a guest can write, so nothing is resumed from it. */
#include "../handlers.h"
#include "cache.h"
#include "regions.h"

enum { PAGE_FAULT = 14, USER_FETCH = 0x14, PRESENT = 1 };

static const uint64_t EVERYTHING = ~0ul;

uintptr_t signals_entry(void) {
    return (uintptr_t)(protect_guest_pkru() ? signal_entry_with_keys : signal_entry);
}

bool signals_hold(void) {
    struct thread *thread = this_thread();
    struct interceptor *self = &thread->interceptor;
    uint64_t mask;
    if (!self->holds_signals) {
        sys(rt_sigprocmask, SIG_SETMASK, &EVERYTHING, &mask, sizeof mask);
        if (!thread->interrupted)
            self->mask = mask;
        self->holds_signals = true;
    }
    return !thread->interrupted;
}

void signals_release(uint64_t mask) {
    this_interceptor()->holds_signals = false;
    sys(rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
}

static long wait_with(long number, const long args[6], uint32_t keys) {
    struct thread *thread = this_thread();
    struct interceptor *self = &thread->interceptor;
    if (self->holds_signals && !thread->interrupted)
        signals_release(self->mask);
    long result = waiting_call(number, args, keys);
    if (result == -EINTR && thread->interrupted)
        self->pending.mask = signals_mask_during(number, args, self->mask);
    return result == FORWARD ? -EINTR : result;
}

long signals_wait(struct call *call, long number, long a, long b, long c, long d, long e, long f) {
    (void)call;
    return wait_with(number, (long[]){a, b, c, d, e, f}, 0);
}

long interceptor_forward(struct call *call) {
    return filter_check(call) ?: wait_with(call->number, call->args, this_interceptor()->keys);
}

long on_sigprocmask(struct call *call, int how, long set, long old, size_t size) {
    (void)call, (void)how, (void)set, (void)old, (void)size;
    return FORWARD;
}

static bool is_fault(const struct pending_signal *pending) {
    uint64_t faults = SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS) | SIGNAL_BIT(SIGILL) |
                      SIGNAL_BIT(SIGFPE) | SIGNAL_BIT(SIGTRAP);
    return SIGNAL_BIT(pending->number) & faults && pending->info.si_code > 0;
}

/* The kernel has reset the vector registers, and the runtime leaves them so for the handler. */
static void save_pending(int number, const siginfo_t *info, ucontext_t *context) {
    struct thread *thread = this_thread();
    struct pending_signal *pending = &thread->interceptor.pending;
    const char *vectors = (const char *)context->uc_mcontext.fpregs;
    size_t available = (char *)thread - vectors;
    if (available > sizeof(struct thread_area) || available < LEGACY_VECTOR_SIZE)
        signals_die(SIGSEGV);
    size_t size = vector_size(vectors);
    if (size > available || size > sizeof pending->vectors)
        signals_die(SIGSEGV);
    memcpy(pending->vectors, vectors, size);
    pending->vector_size = size;
    pending->number = number;
    pending->info = *info;
    pending->mask = thread->interceptor.mask = *context_mask(context);
    thread->interceptor.holds_signals = true;
    thread->interrupted = number;
}

static bool is_between(greg_t address, const char *first, const char *end) {
    return (uintptr_t)address >= (uintptr_t)first && (uintptr_t)address < (uintptr_t)end;
}

static void describe_fetch_fault(struct interceptor *self) {
    greg_t *r = self->registers;
    __atomic_store_n(&self->in_cache, false, __ATOMIC_RELEASE);
    lock(&cache.lock);
    uintptr_t address =
        regions_at(r[REG_RIP]) ? round_up(r[REG_RIP] + 1, PAGE) : (uintptr_t)r[REG_RIP];
    unlock(&cache.lock);
    bool is_mapped = sys(msync, address & -(uintptr_t)PAGE, PAGE, MS_ASYNC) == 0;
    self->pending.info.si_code = is_mapped ? SEGV_ACCERR : SEGV_MAPERR;
    self->pending.info.si_addr = (void *)address;
    r[REG_TRAPNO] = PAGE_FAULT;
    r[REG_ERR] = USER_FETCH | (is_mapped ? PRESENT : 0);
    r[REG_CR2] = address;
}

/* Leaves the guest's own registers in the thread's state. */
static void unwind(struct interceptor *self, greg_t *r) {
    greg_t host = r[REG_RIP];
    if (is_between(host, enter_begin, enter_end)) {
        if (host == (greg_t)fetch_fault && is_fault(&self->pending))
            describe_fetch_fault(self);
        return;
    }
    if (is_between(host, exit_spilled, exit_end)) {
        r[REG_RAX] = SPILLED(EXIT_RAX);
        r[REG_RCX] = SPILLED(EXIT_RCX);
        r[REG_RDX] = SPILLED(EXIT_RDX);
    }
    if (is_between(host, exit_switched, exit_end))
        r[REG_RSP] = self->registers[REG_RSP];
    if (is_between(host, exit_begin, exit_end)) {
        struct exit exit = cache_exit(SPILLED(EXIT));
        cache_unwind(r, exit.pc, exit.state);
    } else if (!cache_unwind_anywhere(r)) {
        signals_die(SIGSEGV);
    }
    if (is_fault(&self->pending) && self->pending.info.si_addr == (void *)host)
        self->pending.info.si_addr = (void *)r[REG_RIP];
    memcpy(self->registers, r, sizeof self->registers);
}

_Noreturn void signal_arrived(int number, const siginfo_t *info, ucontext_t *context) {
    struct interceptor *self = this_interceptor();
    gregset_t r;
    memcpy(r, context->uc_mcontext.gregs, sizeof r);
    save_pending(number, info, context);
    if (self->phase == PHASE_WAITING) {
        bool has_returned = (uintptr_t)r[REG_RIP] >= (uintptr_t)waiting_returned;
        waiting_abandon(!has_returned                            ? RESTART
                        : r[REG_RIP] == (greg_t)waiting_returned ? r[REG_RAX]
                                                                 : r[REG_RBX]);
    }
    if (self->is_fetching && is_fault(&self->pending) && self->phase == PHASE_RUNTIME) {
        self->is_fetching = false;
        unlock(&cache.lock);
        memcpy(&self->registers[REG_ERR], &r[REG_ERR], (NGREG - REG_ERR) * sizeof *r);
        self->registers[REG_ERR] |= USER_FETCH;
        run_from(run_resume());
    }
    if (self->phase == PHASE_RUNTIME) {
        /* Unless the guest has sent it itself, the runtime has tripped over the guest's memory. */
        if (is_fault(&self->pending) && *(uint16_t *)(r[REG_RIP] - SYSCALL_LENGTH) != 0x050f)
            signals_die(number);
        resume_runtime(r);
    }
    self->phase = PHASE_RUNTIME;
    unwind(self, r);
    run_from(run_resume());
}
