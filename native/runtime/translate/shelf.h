/* The shelf: translations that the processes of a sandbox leave for later runs of the same program.
 *
 * A process that has translated much offers a copy of its whole cache as it ends. The supervisor
 * puts that in the terms, which no guest can write, and a later process maps it in place of an
 * empty cache. Nothing is relocated: within a sandbox the cache, the tables and each file of code
 * have the same address in every process.
 *
 * A guest that could shelve code of its own would be free of translation. So the copy travels in a
 * sealed file whose F_SETSIG is SHELF_MARK, which the runtime refuses to set for a guest. */
#pragma once

#include "translate.h"

/* Where to ask for these, or 0. */
uintptr_t shelf_cache_place(void);
uintptr_t shelf_table_place(void);
/* Whether the code at this address is likely to be there in another run too. */
bool shelf_is_lasting(uintptr_t address);
/* For a region of the file whose first byte would lie at `origin`. */
uint64_t shelf_stamp(int fd, uintptr_t origin);
/* The stamp of the first code that this process mapped, which is its program's. */
uint64_t shelf_key(void);

/* Fills the cache, which has only been reserved, from the shelf. False if it is still empty. */
bool shelf_take(void);
/* Counts what this process has translated. True if its cache is worth the cost of an offer. */
bool shelf_is_due(void);
/* Call with signals held, and with descriptors that no other thread shares. */
void shelf_offer(void);
void shelf_after_fork(void);
