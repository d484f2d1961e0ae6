/* The audit, and the rules that only the runtime can enforce. The supervisor decides. */
#pragma once

#include "broker.h"
#include "call.h"

static inline bool policy_denies(unsigned long number) {
    return number < CALL_COUNT && config->denied[number / 8] >> number % 8 & 1;
}

void policy_start_process(void);

/* Each gives 0 to go ahead, or the failure. What cannot be reported is not done. */
long policy_check_call(const struct call *call);
/* `program` is a path with no symlink. */
long policy_check_program(const char *program);
/* These take a path as the guest gave it, and where its lookup starts. */
long audit_open(int dirfd, const char *path, int flags);
long audit_exec(int dirfd, const char *path, long argv);
long audit_connect(const void *address, size_t length, bool is_path);

/* The guest has been refused the hidden `path`. */
void policy_report_hidden(const char *path);
