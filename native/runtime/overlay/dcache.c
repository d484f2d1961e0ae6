#include "overlay.h"

/* A guest that is killed in the middle of a change never ends it. */
static const int64_t LONGEST_CHANGE = 32 * TTL_CYCLES;

void dcache_begin_change(bool of_directory) {
    if (!of_directory)
        return;
    __atomic_store_n(&shared->last_change_begun, __builtin_ia32_rdtsc(), __ATOMIC_RELAXED);
    __atomic_add_fetch(&shared->changes_begun, 1, __ATOMIC_SEQ_CST);
}

void dcache_end_change(bool of_directory) {
    if (of_directory)
        __atomic_add_fetch(&shared->changes_ended, 1, __ATOMIC_SEQ_CST);
}

uint32_t dcache_refresh(void) {
    struct dcache *dcache = &this_thread()->dcache;
    uint64_t changes_ended = __atomic_load_n(&shared->changes_ended, __ATOMIC_ACQUIRE),
             changes_begun = __atomic_load_n(&shared->changes_begun, __ATOMIC_ACQUIRE),
             supervisors = __atomic_load_n(&shared->changes, __ATOMIC_ACQUIRE),
             changes = changes_begun + changes_ended + supervisors, now = __builtin_ia32_rdtsc();
    bool is_changing =
        supervisors % 2 || (changes_begun != changes_ended &&
                            (int64_t)(now - shared->last_change_begun) < LONGEST_CHANGE);
    if (is_changing || changes != dcache->changes || now - dcache->since > TTL_CYCLES) {
        for (int i = 0; i < CACHED_DESCRIPTORS; i++)
            dcache->descriptors[i].last_use = 0;
        for (int i = 0; i < CACHED_DIRECTORIES; i++)
            dcache->directories[i].last_use = 0;
        dcache->changes = changes;
        dcache->since = now;
        dcache->uses = 0;
        dcache->generation++;
    }
    return dcache->generation;
}

struct cached_directory *dcache_directory(const char *path, size_t length) {
    struct dcache *dcache = &this_thread()->dcache;
    struct cached_directory *oldest = dcache->directories, *above = NULL;
    for (struct cached_directory *each = oldest; each < dcache->directories + CACHED_DIRECTORIES;
         each++) {
        oldest = each->last_use < oldest->last_use ? each : oldest;
        if (!each->last_use || !is_within(path, length, each->path, each->length))
            continue;
        if (each->length == length) {
            each->last_use = ++dcache->uses;
            return each;
        }
        above = above && above->length > each->length ? above : each;
    }
    if (above)
        above->last_use = ++dcache->uses;
    bool is_beyond_tree = length > 1 && !tree_may_have(path);
    oldest->tree =
        is_beyond_tree || (above && above->tree == DIR_ABSENT) ? DIR_ABSENT : DIR_UNKNOWN;
    oldest->host = above && above->host == DIR_ABSENT ? DIR_ABSENT : DIR_UNKNOWN;
    if (length == 1)
        oldest->tree = oldest->host = DIR_PRESENT;
    oldest->visits = 0;
    oldest->length = length;
    oldest->last_use = length <= CACHED_PATH_SIZE ? ++dcache->uses : 0;
    if (oldest->last_use)
        memcpy(oldest->path, path, length);
    return oldest;
}

/* Its own slot, or else the one to give up. */
static struct cached_descriptor *slot_of(struct dcache *dcache, int fd) {
    struct cached_descriptor *oldest = dcache->descriptors;
    for (struct cached_descriptor *each = oldest; each < dcache->descriptors + CACHED_DESCRIPTORS;
         each++) {
        if (each->last_use && each->fd == fd)
            return each;
        oldest = each->last_use < oldest->last_use ? each : oldest;
    }
    return oldest;
}

/* Processes can share a working directory without sharing memory. */
static uint32_t version_of(int fd) {
    return fd == AT_FDCWD ? __atomic_load_n(&shared->chdirs, __ATOMIC_ACQUIRE)
                          : descriptor_version(fd);
}

static void cache_descriptor(int fd, uint32_t version, const char *path, bool in_workspace) {
    struct dcache *dcache = &this_thread()->dcache;
    size_t size = strlen(path) + 1;
    if (size > CACHED_PATH_SIZE)
        return;
    struct cached_descriptor *known = slot_of(dcache, fd);
    known->last_use = ++dcache->uses;
    known->fd = fd;
    known->version = version;
    known->in_workspace = in_workspace;
    memcpy(known->path, path, size);
}

void dcache_add_opened(int fd, const char *path, bool in_workspace, uint32_t generation) {
    if (generation == this_thread()->dcache.generation)
        cache_descriptor(fd, version_of(fd), path, in_workspace);
}

static struct cached_descriptor *dcache_descriptor(int fd) {
    dcache_refresh();
    struct dcache *dcache = &this_thread()->dcache;
    struct cached_descriptor *known = slot_of(dcache, fd);
    if (!known->last_use || known->fd != fd || known->version != version_of(fd))
        return NULL;
    known->last_use = ++dcache->uses;
    return known;
}

long dcache_duplicate(int fd, int command, long lowest) {
    const struct cached_descriptor *known = fd < 0 ? NULL : dcache_descriptor(fd);
    if (!known)
        return FORWARD;
    long copy = sys(fcntl, fd, command, lowest);
    if (copy >= 0)
        cache_descriptor(copy, version_of(copy), known->path, known->in_workspace);
    return copy;
}

/* Asking /proc costs more than all the rest of a lookup. */
long dirfd_path(int fd, char path[PATH_MAX], bool *in_workspace) {
    const struct cached_descriptor *known = dcache_descriptor(fd);
    if (known) {
        put_text(path, known->path);
        *in_workspace = known->in_workspace;
        return 0;
    }
    uint32_t version = version_of(fd);
    long result = descriptor_path(fd, path, in_workspace);
    struct stat status;
    if (result == 0 &&
        (fd == AT_FDCWD || (sys(fstat, fd, &status) == 0 && S_ISDIR(status.st_mode))))
        cache_descriptor(fd, version, path, *in_workspace);
    return result;
}
