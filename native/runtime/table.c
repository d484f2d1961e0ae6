/* Every system call of the kernel, and what becomes of it. One that is not here gets ENOSYS. */
#include <sched.h>

#include "handlers.h"
#include "network.h"
#include "policy.h"

#define A (call->args[0])
#define B (call->args[1])
#define C (call->args[2])
#define D (call->args[3])
#define E (call->args[4])
#define F (call->args[5])
#define CWD AT_FDCWD
#define NOFOLLOW AT_SYMLINK_NOFOLLOW

#if INTERCEPTOR_TRANSLATES
#include "translate/calls.h"
#define TRANSLATED(name, answer) HANDLED(name, answer)
#define IF_TRANSLATED(answer) answer
#else
#define TRANSLATED(name, answer) FORWARDED(name)
#define IF_TRANSLATED(answer) FORWARD
#endif

#define FORWARDED(name) [NR_##name] = KIND_FORWARD,
#define SWITCHED(name, answer) FORWARDED(name)
#define GUARDED(name, answer) [NR_##name] = KIND_DESCRIPTOR,
#define REMAPPING(name, answer) [NR_##name] = KIND_MEMORY,
#define HANDLED(name, answer) [NR_##name] = KIND_HANDLED,
#define IN_CONTEXT(name, answer) [NR_##name] = KIND_CONTEXT,
uint8_t call_kinds[CALL_COUNT] = {
#include "table.inc"
};

long table_answer(struct call *call) {
#undef FORWARDED
#undef SWITCHED
#undef GUARDED
#undef REMAPPING
#undef HANDLED
#undef IN_CONTEXT
#define HANDLED(name, answer)                                                                      \
    case NR_##name:                                                                                \
        return answer;
#define FORWARDED(name) HANDLED(name, FORWARD)
#define SWITCHED(name, answer) HANDLED(name, is_on_hosts_network() ? answer : FORWARD)
#define GUARDED(name, answer) HANDLED(name, answer)
#define REMAPPING(name, answer) HANDLED(name, (count_remapping(), IF_TRANSLATED(answer)))
#define IN_CONTEXT(name, answer)                                                                   \
    HANDLED(name, INTERCEPTOR_TRANSLATES || call->context ? answer : -ENOSYS)
    long refusal = policy_denies(call->number) ? policy_check_call(call) : 0;
    if (refusal)
        return refusal;
    switch (call->number) {
#include "table.inc"
    }
    return -ENOSYS;
}
