/* Executing a program: check it, then really exec the runtime, which maps it.
 *
 * The runtime gets the guest's own arguments and environment, so /proc shows those. All else goes
 * in one more variable, the last, which the guest sees only in /proc:
 *
 *     CHIMERA_RUNTIME=N,N,...,NAME EXECUTABLE
 *
 * The numbers are in hex: the runtime's own descriptors, then those of `enum handover`. */
#pragma once

#include "call.h"

#define HANDOVER_VARIABLE "CHIMERA_RUNTIME="

enum handover {
    HANDOVER_PROGRAM,     /* a descriptor plus one; 0 if argv[0] is yet to be searched for */
    HANDOVER_INTERPRETER, /* likewise, 0 for none. Before that search, a pipe for its failure */
    HANDOVER_MASK,
    HANDOVER_NAME_LENGTH, /* of the name that it was run by, or else of the directory to start in */
    HANDOVER_COUNT,
};

/* Does what execvp does, for the sandbox's first program. Returns only a failure. */
long exec_search(char **argv, char **envp, uint64_t mask);
