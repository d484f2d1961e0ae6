/* Runs the sandbox's seccomp program, on a host where the kernel will not. */
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>

#include "broker.h"
#include "handlers.h"

/* Knows what chimera/isolation/bpf.py assembles, and refuses all else. */
static uint32_t run_filter(const struct seccomp_data *data) {
    uint32_t value = 0;
    for (const struct filter_instruction *step = config->filter;; step++) {
        switch (step->code) {
        case BPF_LD | BPF_W | BPF_ABS:
            value = ((const uint32_t *)data)[step->operand / sizeof value];
            break;
        case BPF_ALU | BPF_AND:
            value &= step->operand;
            break;
        case BPF_JMP | BPF_JA:
            step += step->operand;
            break;
        case BPF_JMP | BPF_JEQ:
            step += value == step->operand ? step->yes : step->no;
            break;
        case BPF_JMP | BPF_JGE:
            step += value >= step->operand ? step->yes : step->no;
            break;
        case BPF_JMP | BPF_JSET:
            step += value & step->operand ? step->yes : step->no;
            break;
        case BPF_RET:
            return step->operand;
        default:
            return SECCOMP_RET_ERRNO | ENOSYS;
        }
    }
}

long filter_check(const struct call *call) {
    if (!config->filter_length)
        return 0;
    struct seccomp_data data = {call->number, AUDIT_ARCH_X86_64};
    for (int i = 0; i < 6; i++)
        data.args[i] = call->args[i];
    uint32_t verdict = run_filter(&data);
    if (verdict == SECCOMP_RET_USER_NOTIF)
        return broker_ask((struct request){ASK_FILTER, .other = call, 7 * sizeof(long)});
    return verdict == SECCOMP_RET_ALLOW ? 0 : -(long)(verdict & SECCOMP_RET_DATA) ?: -EPERM;
}
