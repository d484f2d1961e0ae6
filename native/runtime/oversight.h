/* The parts of the policy that only the runtime can see to, and the audit. The supervisor decides.
 */
#pragma once

#include "broker.h"
#include "call.h"

static inline bool oversight_denies(unsigned long number) {
    return number < CALL_COUNT && terms->denied[number / 8] >> number % 8 & 1;
}

void oversight_start_process(void);

/* Each gives 0 to go ahead, or the failure. What cannot be reported is not done. */
long oversight_call(const struct call *call);
/* `program` is a path with no symlink. */
long oversight_program(const char *program);
/* These take a path as the guest spelled it, and where its lookup starts. */
long audit_open(int directory, const char *path, int flags);
long audit_exec(int directory, const char *path, long argv);
long audit_connect(const void *address, size_t length, bool is_path);

/* The guest has been refused the hidden `path`. */
void oversight_hidden(const char *path);
