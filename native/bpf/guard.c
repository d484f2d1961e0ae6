/* The guard's programs, as one object. chimera/guard/build.py compiles it, and defines the limits,
 * the machine and the numbers of its system calls. */
#include "audit.h"
#include "rules.h"

/* The kernel lets only a program with a GPL-compatible licence read its memory. */
char licence[] SECTION("license") = "Dual MIT/GPL";
