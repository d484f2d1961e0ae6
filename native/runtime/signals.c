#include "signals.h"

void signals_reset(int number) {
    struct action none = {ACTION_DEFAULT};
    sys(rt_sigaction, number, &none, NULL, sizeof none.mask);
}

_Noreturn void signals_die(int number) {
    uint64_t mask = ~SIGNAL_BIT(number);
    signals_reset(number);
    sys(rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
    long process = sys(getpid), thread = sys(gettid);
    sys(tgkill, process, thread, number);
    for (;;)
        sys(exit_group, 128 + number);
}

uint64_t signals_mask_during(long number, const long args[6], uint64_t usual) {
    long address = 0;
    if (number == NR_rt_sigsuspend)
        address = args[0];
    else if (number == NR_ppoll)
        address = args[3];
    else if (number == NR_epoll_pwait || number == NR_epoll_pwait2)
        address = args[4];
    else if (number == NR_pselect6)
        guest_read(&address, args[5], sizeof address);
    if (address)
        guest_read(&usual, address, sizeof usual);
    return usual;
}
