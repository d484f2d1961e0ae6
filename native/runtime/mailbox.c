/* Each guest thread has a mailbox in shared memory, and a Python thread that serves it. The guest
 * thread does all that the handler asks for, so that needs no rights over another process. */
#include "mailbox.h"

#include <linux/futex.h>

#include "context.h"
#include "handlers.h"

_Static_assert(sizeof(struct letter) == LETTER_SIZE, "");
_Static_assert(sizeof(struct terms) <= MAILBOX_OFFSET && sizeof(struct shared) <= MAILBOX_OFFSET,
               "");

static void open_mailbox(struct mailbox *box, bool after_exec) {
    long number = broker_ask(
        (struct request){ASK_MAILBOX, .numbers = {sys(getpid), sys(gettid), after_exec}});
    off_t offset = MAILBOX_OFFSET + number * LETTER_SIZE;
    if (number >= 0) {
        box->out =
            map_own(LETTER_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, own(OWN_SHARED), offset);
        box->in = map_own(LETTER_SIZE, PROT_READ, MAP_SHARED, own(OWN_TERMS), offset);
    }
    if (!box->out || !box->in)
        die("a thread cannot reach its handler: too many threads, descriptors or mappings");
    box->number = number;
    box->turn = 0;
}

void mailbox_start_process(void) {
    if (!(terms->settings & SETTING_HANDLERS))
        return;
    for (long number = 0; number < CALL_COUNT; number++)
        if (mailbox_wants(number))
            call_kinds[number] = KIND_CONTEXT;
    open_mailbox(&this_thread()->mailbox, true);
}

void mailbox_drop(struct mailbox *box) {
    if (box->out) {
        sys(munmap, box->out, LETTER_SIZE);
        sys(munmap, box->in, LETTER_SIZE);
    }
    *box = (struct mailbox){0};
}

static void post(struct mailbox *box, enum topic topic) {
    box->out->topic = topic;
    __atomic_store_n(&box->out->turn, ++box->turn, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&box->in->asleep, __ATOMIC_SEQ_CST))
        sys(futex, &box->out->turn, FUTEX_WAKE, 1);
}

void mailbox_say_goodbye(void) {
    if (this_thread()->mailbox.out)
        post(&this_thread()->mailbox, TOPIC_GOODBYE);
}

/* A quick handler answers sooner than a sleeping thread wakes. */
static void await_answer(struct mailbox *box) {
    enum { SPIN_CYCLES = 60000 };
    uint64_t began = __builtin_ia32_rdtsc();
    uint32_t seen;
    while ((seen = __atomic_load_n(&box->in->turn, __ATOMIC_ACQUIRE)) != box->turn) {
        if (__builtin_ia32_rdtsc() - began < SPIN_CYCLES) {
            sys(sched_yield);
            continue;
        }
        __atomic_store_n(&box->out->asleep, 1, __ATOMIC_SEQ_CST);
        sys(futex, &box->in->turn, FUTEX_WAIT, seen, NULL);
        box->out->asleep = 0;
    }
}

static struct call as_told(const struct call *call, const struct letter *in) {
    struct call told = *call;
    for (int i = 0; i < 6; i++)
        told.args[i] = in->args[i] + (in->in_data >> i & 1 ? (long)in->data : 0);
    return told;
}

/* FORWARD is left only where the catcher must make the call once more, for its signal. */
static long perform(struct call *told) {
    long result = table_answer(told);
    return result == FORWARD ? catcher_forward(told) : result;
}

static long take_descriptor(struct mailbox *box, bool close_on_exec) {
    long fd = broker_ask((struct request){ASK_DESCRIPTOR, .numbers = {box->number}});
    return fd < 0 ? fd : descriptor_lower(fd, close_on_exec);
}

static long run_errand(struct mailbox *box) {
    const struct letter *in = box->in;
    size_t size = (size_t)in->args[1] < sizeof in->data ? (size_t)in->args[1] : sizeof in->data;
    switch (in->topic) {
    case TOPIC_READ:
        return guest_read(box->out->data, in->args[0], size);
    case TOPIC_STRING:
        return guest_string(box->out->data, in->args[0], size);
    case TOPIC_WRITE:
        return guest_write(in->args[0], in->data, size);
    case TOPIC_DESCRIPTOR:
        return take_descriptor(box, in->args[0]);
    }
    return -EINVAL;
}

long mailbox_consult(struct call *call) {
    struct mailbox *box = &this_thread()->mailbox;
    if (!box->out)
        open_mailbox(box, false);
    const struct letter *in = box->in;
    box->out->number = call->number;
    memcpy(box->out->args, call->args, sizeof call->args);
    bool once_more = false;
    for (enum topic topic = TOPIC_CALL;; topic = TOPIC_RESULT) {
        post(box, topic);
        await_answer(box);
        if (in->about[0] != call->number || memcmp(in->about + 1, call->args, sizeof call->args))
            die("a guest has tampered with a call on its way to the handler");
        if (in->topic == TOPIC_FINISH)
            return once_more && in->value == -EINTR ? FORWARD : in->value;
        if (in->topic != TOPIC_PROCEED && in->topic != TOPIC_PERFORM) {
            box->out->value = run_errand(box);
            continue;
        }
        struct call told = as_told(call, in);
        bool is_last = in->topic == TOPIC_PROCEED;
        if (is_last && !memcmp(told.args, call->args, sizeof call->args))
            return table_answer(call);
        long result = perform(&told);
        if (is_last || !box->out) /* The child of a fork has no part in this. */
            return result;
        once_more = result == FORWARD;
        box->out->value = once_more ? -EINTR : result;
    }
}
