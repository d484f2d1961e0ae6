/* Stands in for threads and the guest's memory. The sanitizers supply the string functions. */
#include <asm/prctl.h>

#define memcpy runtime_memcpy
#define memmove runtime_memmove
#define memset runtime_memset
#define memcmp runtime_memcmp
#define strlen runtime_strlen
#define strcmp runtime_strcmp
#include "sys.c"
#undef memcpy
#undef memset

void fresh_thread(void) {
    static struct thread thread;
    static struct process process;
    if (!thread.self)
        CHECK(real_call(NR_arch_prctl, ARCH_SET_GS, (long)&thread, 0, 0, 0, 0) == 0);
    arena_release(&thread.arena);
    thread = (struct thread){.self = &thread, .process = &process};
}

void fill(int *fd, const void *data, size_t size) {
    *fd = *fd ?: memfd_create("input", 0);
    CHECK(pwrite(*fd, data, size, 0) == (long)size && ftruncate(*fd, size) == 0);
}

/* It moves whenever it grows, so that a stale pointer shows. */
void *arena_extend(struct arena *arena, size_t size) {
    if (arena->used + size > arena->size)
        arena->start = realloc(arena->start, arena->size = arena->used + size);
    arena->used += size;
    return arena->start + arena->used - size;
}

void arena_release(struct arena *arena) {
    free(arena->start);
    *arena = (struct arena){0};
}

long guest_write(long address, const void *from, size_t size) {
    memcpy((void *)address, from, size);
    return 0;
}

long guest_append_vector(struct arena *arena, long address) {
    for (char **word = (char **)address; *word; word++)
        memcpy(arena_extend(arena, sizeof *word), word, sizeof *word);
    return 0;
}
