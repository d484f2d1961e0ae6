#include "shared_cache.h"

#include <sys/resource.h>

#include "../broker.h"
#include "../handlers.h"
#include "cache.h"
#include "regions.h"

enum { PARTS = 5 + TABLES, MAX_VERSION = 8 };

/* The first page of a copy. The parts follow, each in whole pages. */
struct cache_header {
    uint64_t key; /* first, for the supervisor */
    uint32_t version;
    struct cache cache;
    struct sources sources;
};

_Static_assert(sizeof(struct cache_header) <= PAGE, "");

struct part {
    const void *start;
    size_t size;
};

static uint64_t taken; /* where in the config's file this cache was loaded from, or 0 */
static uint32_t version, counted_size;

/* Returns their whole size. */
static size_t list_parts(const struct cache *of, struct part parts[PARTS]) {
    size_t table_size = cache_table_length(of) * sizeof(uint64_t), size = 0;
    parts[0] = (struct part){of->code, of->code_end - of->code};
    parts[1] = (struct part){of->exits, of->exit_count * sizeof *of->exits};
    parts[2] = (struct part){of->literals, of->literal_count * sizeof *of->literals};
    parts[3] = (struct part){of->slots, of->slot_count * sizeof *of->slots};
    parts[4] = (struct part){of->marks, of->mark_count * sizeof *of->marks};
    for (int i = 0; i < TABLES; i++)
        parts[5 + i] = (struct part){of->tables + i * WIDE_TABLE, table_size};
    for (int i = 0; i < PARTS; i++)
        size += parts[i].size = round_up(parts[i].size, PAGE);
    return size;
}

static bool can_share(void) {
    return shared_cache_key() && cache.code_size == FULL_SIZE &&
           (uintptr_t)cache.code == shared_cache_address() &&
           (uintptr_t)cache.tables == shared_cache_table_address();
}

/* Where the latest copy for this program lies in the config, or 0. */
static uint64_t latest(void) {
    for (uint64_t probe = 0; probe < SHARED_CACHE_SLOTS; probe++) {
        const struct shared_cache_slot *slot =
            &config->shared_caches[(shared_cache_key() + probe) % SHARED_CACHE_SLOTS];
        uint64_t key = __atomic_load_n(&slot->key, __ATOMIC_ACQUIRE);
        if (!key || key == shared_cache_key())
            return key ? __atomic_load_n(&slot->offset, __ATOMIC_ACQUIRE) : 0;
    }
    return 0;
}

static bool map_parts(const struct part parts[PARTS], int flags, int fd, uint64_t offset) {
    flags |= MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    for (const struct part *part = parts; part < parts + PARTS; offset += part++->size) {
        int protection = PROT_READ | PROT_WRITE | (part < parts + 2 ? PROT_EXEC : 0);
        if (part->size && failed(sys(mmap, part->start, part->size, protection, flags, fd, offset)))
            return false;
    }
    return true;
}

bool shared_cache_load(void) {
    struct cache_header header;
    struct part parts[PARTS];
    uint64_t offset = can_share() ? latest() : 0;
    if (!offset || sys(pread64, own(OWN_CONFIG), &header, sizeof header, offset) != sizeof header ||
        header.cache.is_wide < cache.is_wide || !regions_expect(&header.sources))
        return false;
    list_parts(&header.cache, parts);
    if (!map_parts(parts, 0, own(OWN_CONFIG), offset + PAGE)) { /* as SELinux may refuse */
        if (!map_parts(parts, MAP_ANONYMOUS, -1, 0))
            die("memory is short");
        regions_invalidate();
        return false;
    }
    cache = header.cache;
    taken = offset;
    version = header.version + 1;
    counted_size = cache.stable_size;
    return true;
}

void shared_cache_after_fork(void) {
    counted_size = cache.stable_size;
}

/* A program that runs once is not published, and each new version waits for more waste than the
 * last, since the shared cache's space is never used again. */
bool shared_cache_is_due(void) {
    uint64_t size = cache.stable_size, fresh = size > counted_size ? size - counted_size : 0;
    counted_size = size;
    if (!fresh || !can_share() || version > MAX_VERSION)
        return false;
    uint64_t *spent = &shared->spent[shared_cache_key() % SHARED_CACHE_SLOTS];
    uint64_t enough = taken ? (size << version) / 32 : size * 3 / 2;
    if (__atomic_add_fetch(spent, fresh, __ATOMIC_RELAXED) < enough || latest() != taken ||
        3 * size < (size_t)(cache.code_end - cache.code))
        return false;
    return __atomic_exchange_n(spent, 0, __ATOMIC_RELAXED) >= enough;
}

/* Another process could open the file through /proc and write to it, until it is sealed. */
static bool write_sealed(int fd, const struct part *parts, int count, size_t size) {
    for (int i = 0; i < count; i++)
        if (sys(write, fd, parts[i].start, parts[i].size) != (long)parts[i].size)
            return false;
    if (sys(fcntl, fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE) < 0 ||
        sys(lseek, fd, 0, SEEK_END) != (long)size)
        return false;
    const char *copy = map_own(size, PROT_READ, MAP_PRIVATE, fd, 0), *next = copy;
    bool is_same = copy;
    for (int i = 0; is_same && i < count; next += parts[i++].size)
        is_same = !memcmp(next, parts[i].start, parts[i].size);
    if (copy)
        sys(munmap, copy, size);
    return is_same;
}

void shared_cache_publish(void) {
    union {
        struct cache_header header;
        char page[PAGE];
    } first = {0};
    struct part parts[1 + PARTS] = {{&first, PAGE}};
    struct rlimit limit = {0};
    sys(prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
    lock(&cache.lock);
    first.header = (struct cache_header){shared_cache_key(), version, cache};
    first.header.cache.lock = 0;
    size_t size = PAGE + list_parts(&cache, parts + 1);
    int fd = can_share() && size <= config->cache_space && size <= limit.rlim_cur &&
                     regions_list_sources(&first.header.sources)
                 ? sys(memfd_create, "chimera", MFD_CLOEXEC | MFD_ALLOW_SEALING)
                 : -1;
    bool is_whole = fd >= 0 && write_sealed(fd, parts, COUNT(parts), size);
    unlock(&cache.lock);
    if (is_whole && sys(fcntl, fd, F_SETSIG, SHARED_CACHE_SIGNAL) == 0)
        broker_tell((struct request){TELL_TRANSLATIONS, .fd = &fd});
    sys(close, fd);
}
