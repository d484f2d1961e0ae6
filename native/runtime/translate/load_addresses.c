/* Gives each file of code one address for the length of a sandbox, within reach of the cache.
 *
 * An address is only a hint to mmap, so it does no harm that guests can write to the table. */
#include <linux/magic.h>
#include <sys/statfs.h>
#include <time.h>

#include "../broker.h"
#include "shared_cache.h"

/* Above the kernel's places for programs, and still where the common sanitizers allow one. */
static const uintptr_t LOWEST = 0x566100000000, SPREAD = 1ul << 36;

enum {
    CACHE_SPAN = 192 << 20,
    AREA = 5 << 28, /* for settled files above the cache, and for the others below it */
    LOW_START = 1 << 30,
    LOW_SPREAD = 1 << 28,
    SLOT_PAGE = (1 << 20) - 1, /* These bits of a slot have the page, and the rest say whose. */
    PROBES = 32,
    SETTLING_SECONDS = 3,
};

static uint64_t key;
static bool has_key;

uintptr_t shared_cache_address(void) {
    return config->cache_seed ? LOWEST + config->cache_seed % (SPREAD / PAGE) * PAGE : 0;
}

uintptr_t shared_cache_table_address(void) {
    uint64_t seed = config->cache_seed;
    return seed ? LOW_START + (seed >> 32) % (LOW_SPREAD / PAGE) * PAGE : 0;
}

bool shared_cache_is_stable(uintptr_t address) {
    return address < 1ul << 32 || address - shared_cache_address() < CACHE_SPAN + AREA;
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
    if (!config->cache_seed || sys(fstat, fd, &file) < 0)
        return 0;
    if (file.st_ctime + SETTLING_SECONDS > now.tv_sec)
        sys(clock_gettime, CLOCK_REALTIME, &now);
    if (file.st_ctime + SETTLING_SECONDS > now.tv_sec)
        return 0;
    const uint64_t fields[] = {file.st_dev,         file.st_ino,          file.st_size,
                               file.st_ctime,       file.st_ctim.tv_nsec, file.st_mtime,
                               file.st_mtim.tv_nsec};
    uint64_t hash = config->cache_seed;
    for (size_t i = 0; i < COUNT(fields); i++)
        hash = mix(hash, fields[i]);
    return hash;
}

/* On tmpfs, a write through a shared mapping need not change the file's times. */
uint64_t shared_cache_fingerprint(int fd, uintptr_t origin) {
    struct statfs system;
    uint64_t identity = identity_of(fd), fingerprint = 0;
    if (identity && sys(fstatfs, fd, &system) == 0 && system.f_type != TMPFS_MAGIC)
        fingerprint = mix(identity, origin);
    key = has_key ? key : fingerprint;
    has_key = true;
    return fingerprint;
}

uint64_t shared_cache_key(void) {
    return key;
}

/* A full area is used again from its start. */
static uint64_t next_pages(uint64_t *used, size_t size) {
    uint64_t pages = round_up(size, PAGE) / PAGE;
    uint64_t first = __atomic_fetch_add(used, pages, __ATOMIC_RELAXED) % (AREA / PAGE);
    return first + pages <= AREA / PAGE ? first : 0;
}

uintptr_t interceptor_load_address(int fd, size_t size) {
    static uint64_t used_below;
    if (!config->cache_seed || size > AREA)
        return 0;
    uint64_t identity = identity_of(fd), owner = (identity ? mix(identity, size) : 0) & ~SLOT_PAGE;
    for (unsigned probe = 0; owner && probe < PROBES; probe++) {
        uint64_t *slot =
            &shared->load_addresses[(owner / (SLOT_PAGE + 1) + probe) % LOAD_ADDRESS_SLOTS];
        uint64_t found = __atomic_load_n(slot, __ATOMIC_RELAXED);
        if (!found) {
            uint64_t made = owner | next_pages(&shared->load_pages_used, size);
            found = __sync_val_compare_and_swap(slot, 0, made) ?: made;
        }
        if ((found & ~SLOT_PAGE) == owner)
            return shared_cache_address() + CACHE_SPAN + (found & SLOT_PAGE) * PAGE;
    }
    return shared_cache_address() - AREA + next_pages(&used_below, size) * PAGE;
}
