/* The shared cache: translations that the processes of a sandbox leave for later runs of the same
 * program.
 *
 * A process that has translated much publishes a copy of its whole cache as it ends. The supervisor
 * puts that in the config, which no guest can write, and a later process maps it in place of an
 * empty cache. Nothing is relocated: within a sandbox the cache, the tables and each file of code
 * have the same address in every process.
 *
 * A guest that could publish code of its own would be free of translation. So the copy travels in a
 * sealed file whose F_SETSIG is SHARED_CACHE_SIGNAL, which the runtime refuses to set for a guest.
 */
#pragma once

#include "translate.h"

/* Where to ask for these, or 0. */
uintptr_t shared_cache_address(void);
uintptr_t shared_cache_table_address(void);
/* Whether the code at this address is likely to be there in another run too. */
bool shared_cache_is_stable(uintptr_t address);
/* For a region of the file whose first byte would lie at `origin`. */
uint64_t shared_cache_fingerprint(int fd, uintptr_t origin);
/* The fingerprint of the first code that this process mapped, which is its program's. */
uint64_t shared_cache_key(void);

/* Fills the newly reserved cache from the shared one. False if it is still empty. */
bool shared_cache_load(void);
/* Counts what this process has translated. True if its cache is worth the cost of publishing. */
bool shared_cache_is_due(void);
/* Call with signals held, and with descriptors that no other thread shares. */
void shared_cache_publish(void);
void shared_cache_after_fork(void);
