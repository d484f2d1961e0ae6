/* Memory for the runtime's own use. */
#include "interceptor.h"

void *allocate(size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return map_own(size, PROT_READ | PROT_WRITE, flags, -1, 0);
}

void *arena_extend(struct arena *arena, size_t size) {
    if (arena->used + size > arena->size) {
        size_t grown = round_up(2 * (arena->used + size), 16 * PAGE);
        char *moved = allocate(grown);
        if (!moved)
            return NULL;
        if (arena->start) {
            memcpy(moved, arena->start, arena->used);
            sys(munmap, arena->start, arena->size);
        }
        arena->start = moved;
        arena->size = grown;
    }
    arena->used += size;
    return arena->start + arena->used - size;
}

void arena_release(struct arena *arena) {
    if (arena->start)
        sys(munmap, arena->start, arena->size);
    *arena = (struct arena){0};
}
