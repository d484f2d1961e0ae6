/* Gives each file of code one address for the length of a sandbox, within reach of the cache.
 *
 * An address is only a wish to mmap, so it does no harm that guests can write to the table. */
#include <linux/magic.h>
#include <sys/statfs.h>
#include <time.h>

#include "../broker.h"
#include "shelf.h"

/* Above the kernel's places for programs, and still where the common sanitizers allow one. */
static const uintptr_t LOWEST = 0x566100000000, SPREAD = 1ul << 36;

enum {
    CACHE_ROOM = 192 << 20,
    AREA = 5 << 28, /* for settled files above the cache, and for the others below it */
    LOW_START = 1 << 30,
    LOW_SPREAD = 1 << 28,
    PLACE_PAGE = (1 << 20) - 1, /* These bits of a slot have the page, and the rest say whose. */
    PROBES = 32,
    SETTLING_SECONDS = 3,
};

static uint64_t key;
static bool has_key;

uintptr_t shelf_cache_place(void) {
    return terms->shelf_seed ? LOWEST + terms->shelf_seed % (SPREAD / PAGE) * PAGE : 0;
}

uintptr_t shelf_table_place(void) {
    uint64_t seed = terms->shelf_seed;
    return seed ? LOW_START + (seed >> 32) % (LOW_SPREAD / PAGE) * PAGE : 0;
}

bool shelf_is_lasting(uintptr_t address) {
    return address < 1ul << 32 || address - shelf_cache_place() < CACHE_ROOM + AREA;
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
    return hash ^ hash >> 32;
}

/* 0 for a file so new that it could change again and keep its times. */
static uint64_t identity_of(int fd) {
    static struct timespec now;
    struct stat file;
    if (!terms->shelf_seed || sys(fstat, fd, &file) < 0)
        return 0;
    if (file.st_ctime + SETTLING_SECONDS > now.tv_sec)
        sys(clock_gettime, CLOCK_REALTIME, &now);
    if (file.st_ctime + SETTLING_SECONDS > now.tv_sec)
        return 0;
    const uint64_t facts[] = {file.st_dev,         file.st_ino,          file.st_size,
                              file.st_ctime,       file.st_ctim.tv_nsec, file.st_mtime,
                              file.st_mtim.tv_nsec};
    uint64_t hash = terms->shelf_seed;
    for (size_t i = 0; i < COUNT(facts); i++)
        hash = mix(hash, facts[i]);
    return hash;
}

/* On tmpfs, a write through a shared mapping need not change the file's times. */
uint64_t shelf_stamp(int fd, uintptr_t origin) {
    struct statfs system;
    uint64_t identity = identity_of(fd), stamp = 0;
    if (identity && sys(fstatfs, fd, &system) == 0 && system.f_type != TMPFS_MAGIC)
        stamp = mix(identity, origin);
    key = has_key ? key : stamp;
    has_key = true;
    return stamp;
}

uint64_t shelf_key(void) {
    return key;
}

/* A full area is used again from its start. */
static uint64_t next_pages(uint64_t *used, size_t size) {
    uint64_t pages = round_up(size, PAGE) / PAGE;
    uint64_t first = __atomic_fetch_add(used, pages, __ATOMIC_RELAXED) % (AREA / PAGE);
    return first + pages <= AREA / PAGE ? first : 0;
}

uintptr_t catcher_place(int fd, size_t size) {
    static uint64_t used_below;
    if (!terms->shelf_seed || size > AREA)
        return 0;
    uint64_t identity = identity_of(fd), owner = (identity ? mix(identity, size) : 0) & ~PLACE_PAGE;
    for (unsigned probe = 0; owner && probe < PROBES; probe++) {
        uint64_t *slot = &shared->places[(owner / (PLACE_PAGE + 1) + probe) % PLACE_SLOTS];
        uint64_t found = __atomic_load_n(slot, __ATOMIC_RELAXED);
        if (!found) {
            uint64_t made = owner | next_pages(&shared->placed, size);
            found = __sync_val_compare_and_swap(slot, 0, made) ?: made;
        }
        if ((found & ~PLACE_PAGE) == owner)
            return shelf_cache_place() + CACHE_ROOM + (found & PLACE_PAGE) * PAGE;
    }
    return shelf_cache_place() - AREA + next_pages(&used_below, size) * PAGE;
}
