#include "../broker.h"
#include "dispatch.h"

extern const char __etext[] __attribute__((visibility("hidden")));

void dispatch_start_thread(void) {
    enum { SET_SYSCALL_USER_DISPATCH = 59, ON = 1 };
    if (sys(prctl, SET_SYSCALL_USER_DISPATCH, ON, __ehdr_start, __etext - __ehdr_start, 0) < 0)
        die("this host refuses Syscall User Dispatch");
}

_Noreturn void interceptor_run(uintptr_t entry, long *stack, const Elf64_auxv_t *auxv,
                               uint64_t mask) {
    (void)auxv;
    enum { HAS_RESTORER = 0x04000000 };
    /* Go's stacks are too small for a signal frame, which is why it has a signal stack. */
    struct action action = {(uintptr_t)trap_entry,
                            SA_SIGINFO | SA_ONSTACK | SA_RESTART | HAS_RESTORER, 0, ~0ul};
    sys(rt_sigaction, SIGSYS, &action, NULL, sizeof action.mask);
    dispatch_start_thread();
    signals_need_blocking = config->settings & SETTING_FILTERED_SIGNALS;
    this_thread()->sigsys_blocked = mask & SIGNAL_BIT(SIGSYS);
    mask &= ~SIGNAL_BIT(SIGSYS);
    sys(rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
    jump_to_guest(entry, stack);
}

/* Answers a call, and says where the guest goes on and with what in RAX. */
static void answer(struct call *call, uintptr_t after_call, uint64_t *rip, uint64_t *rax) {
    long result = call_answer(call);
    *rax = result == FORWARD || result == RESTART ? call->number : result;
    *rip = result == RESTART ? after_call - SYSCALL_LENGTH : after_call;
    if (result == FORWARD) {
        SAVED(RETURN) = after_call;
        SAVED(NUMBER) = call->number;
        *rip = (uintptr_t)forward_call;
    }
}

_Noreturn void dispatch_trap(ucontext_t *context) {
    greg_t *r = context->uc_mcontext.gregs;
    struct call call = {
        (int)r[REG_RAX],
        {r[REG_RDI], r[REG_RSI], r[REG_RDX], r[REG_R10], r[REG_R8], r[REG_R9]},
        context_mask(context),
        context,
    };
    this_thread()->guest_stack = r[REG_RSP];
    this_thread()->interceptor.lets_signals_in = this_thread()->interceptor.has_deferred = false;
    uint8_t *site = (uint8_t *)r[REG_RIP] - SYSCALL_LENGTH;
    if (site[0] == 0xcd) /* Pass it on as it is, and seccomp ends the process. */
        __asm__ volatile("int $0x80" : : "a"(-1) : "memory");
    answer(&call, r[REG_RIP], (uint64_t *)&r[REG_RIP], (uint64_t *)&r[REG_RAX]);
    if (can_patch(call.number)) {
        loader_record_trap(site, call.number);
        patch_count_trap(site, call.number);
    }
    context_resume(context);
}

void dispatch_patched(long r8, long r9) {
    struct call call = {
        SAVED(RAX), {SAVED(RDI), SAVED(RSI), SAVED(RDX), SAVED(R10), r8, r9}, &SAVED(MASK), NULL};
    this_thread()->guest_stack = SAVED(RSP);
    answer(&call, SAVED(RETURN), &SAVED(RIP), &SAVED(RAX));
}

long dispatch_unwind(ucontext_t *context) {
    greg_t *r = context->uc_mcontext.gregs;
    char **rip = (char **)&r[REG_RIP];
    if (*rip >= handled_saved && *rip < handled_end) {
        r[REG_RIP] = SAVED(RIP);
        r[REG_RAX] = SAVED(RAX);
        r[REG_RDI] = SAVED(RDI);
        r[REG_RSI] = SAVED(RSI);
        r[REG_RDX] = SAVED(RDX);
        r[REG_R10] = SAVED(R10);
    }
    if (*rip == forward_return) {
        r[REG_RIP] = SAVED(RETURN);
        return r[REG_RAX] == -EINTR ? (long)SAVED(NUMBER) : -1;
    }
    if (*rip == forward_call)
        r[REG_RIP] = SAVED(RETURN) - SYSCALL_LENGTH;
    else if (*rip >= patched_entry && *rip < handled_saved)
        r[REG_RIP] = r[REG_RCX] - SYSCALL_LENGTH;
    else if (patch_origin(r[REG_RIP]))
        r[REG_RIP] = (greg_t)patch_origin(r[REG_RIP]);
    return -1;
}
