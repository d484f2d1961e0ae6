/* Takes the calls that the user's Python has asked for to it, and does as it says. */
#pragma once

#include "broker.h"
#include "call.h"

void mailbox_start_process(void);
void mailbox_send_exit(void);
/* Forgets a mailbox without a word, as one that is inherited must be. */
void mailbox_drop(struct mailbox *box);
