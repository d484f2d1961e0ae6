/* Takes the calls that the user's Python has asked for to it, and does as it says. */
#pragma once

#include "broker.h"
#include "call.h"

static inline bool mailbox_wants(unsigned long number) {
    enum { OTHERS = 8 * sizeof config->wanted - 1 };
    number = number < OTHERS ? number : OTHERS;
    return config->wanted[number / 8] >> number % 8 & 1;
}

long mailbox_call(struct call *call);

void mailbox_start_process(void);
void mailbox_send_exit(void);
/* Forgets a mailbox without a word, as one that is inherited must be. */
void mailbox_drop(struct mailbox *box);
