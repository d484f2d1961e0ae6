/* Each guest thread has a mailbox in shared memory, and a Python thread that serves it. The guest
 * thread does all that the handler asks for, so that needs no rights over another process. */
#include "mailbox.h"

#include <linux/futex.h>

#include "handlers.h"
#include "signals.h"

_Static_assert(sizeof(struct message) == MESSAGE_SIZE, "");
_Static_assert(sizeof(struct config) <= MAILBOX_OFFSET && sizeof(struct shared) <= MAILBOX_OFFSET,
               "");

static bool mailbox_wants(unsigned long number) {
    enum { OTHERS = 8 * sizeof config->wanted - 1 };
    number = number < OTHERS ? number : OTHERS;
    return config->wanted[number / 8] >> number % 8 & 1;
}

static void open_mailbox(struct mailbox *box, bool after_exec) {
    long number = broker_ask(
        (struct request){ASK_MAILBOX, .numbers = {sys(getpid), sys(gettid), after_exec}});
    off_t offset = MAILBOX_OFFSET + number * MESSAGE_SIZE;
    if (number >= 0) {
        box->out =
            map_own(MESSAGE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, own(OWN_SHARED), offset);
        box->in = map_own(MESSAGE_SIZE, PROT_READ, MAP_SHARED, own(OWN_CONFIG), offset);
    }
    if (!box->out || !box->in)
        die("a thread cannot reach its handler: too many threads, descriptors or mappings");
    box->number = number;
    box->sequence = 0;
}

void mailbox_start_process(void) {
    if (!(config->settings & SETTING_HANDLERS))
        return;
    for (long number = 0; number < CALL_COUNT; number++)
        if (mailbox_wants(number))
            call_kinds[number] = KIND_CONTEXT;
    open_mailbox(&this_thread()->mailbox, true);
}

void mailbox_drop(struct mailbox *box) {
    if (box->out) {
        sys(munmap, box->out, MESSAGE_SIZE);
        sys(munmap, box->in, MESSAGE_SIZE);
    }
    *box = (struct mailbox){0};
}

static void post(struct mailbox *box, enum message_kind kind) {
    box->out->kind = kind;
    __atomic_store_n(&box->out->sequence, ++box->sequence, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&box->in->asleep, __ATOMIC_SEQ_CST))
        sys(futex, &box->out->sequence, FUTEX_WAKE, 1);
}

void mailbox_send_exit(void) {
    if (this_thread()->mailbox.out)
        post(&this_thread()->mailbox, MESSAGE_EXIT);
}

/* A quick handler answers sooner than a sleeping thread wakes. */
static void await_answer(struct mailbox *box) {
    enum { SPIN_CYCLES = 60000 };
    uint64_t began = __builtin_ia32_rdtsc();
    uint32_t seen;
    while ((seen = __atomic_load_n(&box->in->sequence, __ATOMIC_ACQUIRE)) != box->sequence) {
        if (__builtin_ia32_rdtsc() - began < SPIN_CYCLES) {
            sys(sched_yield);
            continue;
        }
        __atomic_store_n(&box->out->asleep, 1, __ATOMIC_SEQ_CST);
        sys(futex, &box->in->sequence, FUTEX_WAIT, seen, NULL);
        box->out->asleep = 0;
    }
}

static struct call rewritten_call(const struct call *call, const struct message *in) {
    struct call rewritten = *call;
    for (int i = 0; i < 6; i++)
        rewritten.args[i] = in->args[i] + (in->in_data >> i & 1 ? (long)in->data : 0);
    return rewritten;
}

/* FORWARD is left only where the interceptor must make the call once more, for its signal. */
static long perform(struct call *rewritten) {
    long result = table_answer(rewritten);
    return result == FORWARD ? interceptor_forward(rewritten) : result;
}

static long take_descriptor(struct mailbox *box, bool close_on_exec) {
    long fd = broker_ask((struct request){ASK_DESCRIPTOR, .numbers = {box->number}});
    return fd < 0 ? fd : descriptor_lower(fd, close_on_exec);
}

static long run_command(struct mailbox *box) {
    const struct message *in = box->in;
    size_t size = (size_t)in->args[1] < sizeof in->data ? (size_t)in->args[1] : sizeof in->data;
    switch (in->kind) {
    case MESSAGE_READ:
        return guest_read(box->out->data, in->args[0], size);
    case MESSAGE_STRING:
        return guest_string(box->out->data, in->args[0], size);
    case MESSAGE_WRITE:
        return guest_write(in->args[0], in->data, size);
    case MESSAGE_DESCRIPTOR:
        return take_descriptor(box, in->args[0]);
    }
    return -EINVAL;
}

__attribute__((noinline)) static long mailbox_call(struct call *call) {
    struct mailbox *box = &this_thread()->mailbox;
    if (!box->out)
        open_mailbox(box, false);
    const struct message *in = box->in;
    box->out->number = call->number;
    memcpy(box->out->args, call->args, sizeof call->args);
    bool once_more = false;
    for (enum message_kind kind = MESSAGE_CALL;; kind = MESSAGE_RESULT) {
        post(box, kind);
        await_answer(box);
        if (in->echo[0] != call->number || memcmp(in->echo + 1, call->args, sizeof call->args))
            die("a guest has tampered with a call on its way to the handler");
        if (in->kind == MESSAGE_FINISH)
            return once_more && in->value == -EINTR ? FORWARD : in->value;
        if (in->kind != MESSAGE_PROCEED && in->kind != MESSAGE_PERFORM) {
            box->out->value = run_command(box);
            continue;
        }
        struct call rewritten = rewritten_call(call, in);
        bool is_last = in->kind == MESSAGE_PROCEED;
        if (is_last && !memcmp(rewritten.args, call->args, sizeof call->args))
            return table_answer(call);
        long result = perform(&rewritten);
        if (is_last || !box->out) /* The child of a fork has no part in this. */
            return result;
        once_more = result == FORWARD;
        box->out->value = once_more ? -EINTR : result;
    }
}

long call_answer(struct call *call) {
    return mailbox_wants(call->number) ? mailbox_call(call) : table_answer(call);
}
