/* Runs the snippets of machine.S from any kind of memory, with every register set. */
#pragma once

#include "cases.h"

enum { STATUS_FLAGS = 0xcd5, GENERAL = 15, DATA_SIZE = 64 };

struct machine {
    greg_t general[GENERAL]; /* in the order of a signal frame */
    greg_t flags;
    uint64_t red_zone[14], taken_by_the_call[2]; /* A translated call takes two words. */
    uint8_t vectors[16][32];
};

extern struct machine before, after;
/* Loads `before`, calls the code and fills `after`. */
void exercise(const void *code);

/* These are only ever run in a copy. The page at `snippet_data` stays writable there. */
extern const uint8_t snippets[], snippet_data[], leaf[], hop[];

static const struct place {
    const char *name;
    uintptr_t address;
    bool is_file;
} PLACES[] = {
    {"file among the libraries", 0, true},   {"memory among the libraries", 0, false},
    {"file below 2 GiB", 0x30000000, true},  {"memory below 2 GiB", 0x31000000, false},
    {"file below 4 GiB", 0x90000000, true},  {"memory below 4 GiB", 0x91000000, false},
    {"file far away", 0x200000000000, true}, {"memory far away", 0x210000000000, false},
};

#define EACH_PLACE(place)                                                                          \
    for (const struct place *place = PLACES; place < PLACES + COUNT(PLACES); place++)
#define IN(copy, label) ((copy) + ((label) - snippets))

/* The page after its data is closed. */
static inline uint8_t *copy_to(const struct place *place) {
    size_t size = snippet_data - snippets;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (place->address ? MAP_FIXED_NOREPLACE : 0);
    uint8_t *copy = mmap((void *)place->address, size + 2 * PAGE, RW, flags, -1, 0);
    NOTE("%s", place->name);
    CHECK(copy != MAP_FAILED && mprotect(copy + size + PAGE, PAGE, PROT_NONE) == 0);
    memcpy(copy + size, (uint8_t *[]){IN(copy, leaf), IN(copy, hop)}, 2 * sizeof copy);
    if (place->is_file) {
        int fd = memfd_create("snippets", 0);
        CHECK(write(fd, snippets, size) == size);
        CHECK(mmap(copy, size, RX, MAP_PRIVATE | MAP_FIXED, fd, 0) == copy && close(fd) == 0);
    } else {
        CHECK(mprotect(memcpy(copy, snippets, size), size, RWX) == 0);
    }
    return copy;
}

static inline void scramble(void *start, size_t size) {
    static uint64_t state = 1;
    for (size_t i = 0; i < size / 8; i++) {
        state = state * 6364136223846793005 + 1442695040888963407;
        ((uint64_t *)start)[i] = state ^ state >> 32;
    }
}

static inline void shuffle_machine(void) {
    scramble(&before, sizeof before);
    before.flags &= STATUS_FLAGS;
}

static inline void check_machine(const struct machine *expected) {
    CHECK(!memcmp(after.general, expected->general, sizeof after.general));
    CHECK(!((after.flags ^ expected->flags) & STATUS_FLAGS));
    CHECK(!memcmp(after.red_zone, expected->red_zone, sizeof after.red_zone));
    CHECK(!memcmp(after.vectors, expected->vectors, sizeof after.vectors));
}
