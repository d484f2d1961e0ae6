/* The BPF interpreter against the kernel's, which runs the same program on a socket pair.
 * An input is a call's arguments, then four bytes a step. Only the supervisor writes programs,
 * so these are well formed. */
#include <endian.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/socket.h>

#include "broker.h"
#include "handlers.h"

enum { WORDS = sizeof(struct seccomp_data) / 4, MAX_STEPS = 64 };

static struct config made = {.filter_length = 1};
const struct config *config = &made;

/* A socket's filter loads big-endian words, and its result is how much of the packet to keep. */
static long as_linux(struct sock_fprog program, const struct call *call) {
    static int pair[2];
    CHECK(pair[0] || socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) == 0);
    struct seccomp_data data = {call->number, AUDIT_ARCH_X86_64};
    uint32_t packet[WORDS];
    memcpy(data.args, call->args, sizeof data.args);
    memcpy(packet, &data, sizeof data);
    for (int i = 0; i < WORDS; i++)
        packet[i] = htobe32(packet[i]);
    CHECK(setsockopt(pair[0], SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program) == 0);
    CHECK(send(pair[1], packet, sizeof packet, 0) == sizeof packet);
    return recv(pair[0], packet, sizeof packet, MSG_DONTWAIT);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const uint16_t CODES[] = {
        BPF_LD | BPF_W | BPF_ABS, BPF_ALU | BPF_AND,  BPF_JMP | BPF_JA, BPF_JMP | BPF_JEQ,
        BPF_JMP | BPF_JGE,        BPF_JMP | BPF_JSET, BPF_RET};
    struct call call = {size};
    if (size < sizeof call.args + 4 || size > sizeof call.args + 4 * MAX_STEPS)
        return 0;
    memcpy(call.args, data, sizeof call.args);
    data += sizeof call.args;
    struct sock_filter steps[MAX_STEPS];
    unsigned count = (size - sizeof call.args) / 4;
    for (unsigned i = 0; i < count; i++, data += 4) {
        unsigned left = count - 1 - i;
        struct sock_filter step = {left ? CODES[data[0] % COUNT(CODES)] : BPF_RET};
        if (step.code == BPF_RET)
            step.k = i + 1;
        else if (step.code == CODES[0])
            step.k = data[3] % WORDS * 4;
        else if (step.code == (BPF_JMP | BPF_JA))
            step.k = data[3] % left;
        else
            step = (struct sock_filter){step.code, data[1] % left, data[2] % left,
                                        (uint32_t)data[3] << (data[0] >> 6) * 8};
        steps[i] = step;
        uint32_t action = step.code == BPF_RET ? SECCOMP_RET_ERRNO : 0;
        made.filter[i] = (struct filter_instruction){step.code, step.jt, step.jf, step.k | action};
    }
    CHECK(-filter_check(&call) == as_linux((struct sock_fprog){count, steps}, &call));
    return 0;
}
