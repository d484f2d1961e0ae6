/* Ends a sandbox that has no pid namespace to do that. */
#pragma once

/* Kills and reaps this process's children until it has none. In a subreaper, that takes every
 * descendant, since each orphan becomes a child in turn. */
void orphans_end(void);
