/* The guest's signal actions, and its calls that send a signal. An interceptor delivers them. */
#include "broker.h"
#include "handlers.h"
#include "interceptor.h"
#include "signals.h"

long on_sigaction(int number, long address, long old_address, size_t size) {
    if (size != sizeof(uint64_t) || number < 1 || number > SIGNALS)
        return -EINVAL;
    if (address && !signals_hold())
        return RESTART;
    struct action wanted, real, *kept = &this_thread()->process->actions[number], old = *kept;
    if (address && guest_read(&wanted, address, sizeof wanted) < 0)
        return -EFAULT;
    if (address) {
        wanted.mask &= ~UNBLOCKABLE;
        real = wanted;
        if (wanted.handler > ACTION_IGNORE) {
            signals_handler_added(number);
            real.handler = signals_entry();
            real.flags =
                (real.flags | SA_SIGINFO | INTERCEPTOR_ACTION_FLAGS) & ~(uint64_t)SA_RESETHAND;
            real.mask = ~0ul;
        }
        /* A signal already on its way to the old handler must still find one. */
        if (wanted.handler > ACTION_IGNORE || number == INTERCEPTOR_SIGNAL)
            *kept = wanted;
    }
    if (number != INTERCEPTOR_SIGNAL) {
        struct action was;
        long result = sys(rt_sigaction, number, address ? &real : NULL, &was, size);
        if (result < 0)
            return result;
        if (was.handler != signals_entry())
            old = was;
    }
    return old_address ? guest_write(old_address, &old, sizeof old) : 0;
}

/* The supervisor may have to check these calls, and a signal must not cut that short. */
long on_signalling(struct call *call) {
    signals_hold();
    const long *a = call->args;
    bool is_own_process =
        call->number != NR_setpgid && config->filter_length && (int)a[0] == sys(getpid);
    return (is_own_process ? 0 : filter_check(call))
               ?: sys6(call->number, a[0], a[1], a[2], 0, 0, 0);
}
