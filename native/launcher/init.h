/* The sandbox's first process. It builds the view, isolates itself, and then starts commands, which
 * inherit that. When it ends, the kernel kills everything in its pid namespace. */
#pragma once

#include <sys/types.h>

/* Serves INIT_CHANNEL until the supervisor goes. Expects every signal to be blocked. Commands start
 * with `file_mask` as their umask. */
_Noreturn void init_main(mode_t file_mask);
