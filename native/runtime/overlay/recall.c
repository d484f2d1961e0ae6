#include "place.h"

/* A guest that is killed in the middle of a change never ends it. */
static const int64_t LONGEST_CHANGE = 32 * MOMENT;

void recall_begin_change(bool of_directory) {
    if (!of_directory)
        return;
    __atomic_store_n(&shared->last_begun, __builtin_ia32_rdtsc(), __ATOMIC_RELAXED);
    __atomic_add_fetch(&shared->begun, 1, __ATOMIC_SEQ_CST);
}

void recall_end_change(bool of_directory) {
    if (of_directory)
        __atomic_add_fetch(&shared->ended, 1, __ATOMIC_SEQ_CST);
}

uint32_t recall_refresh(void) {
    struct recall *recall = &this_thread()->recall;
    uint64_t ended = __atomic_load_n(&shared->ended, __ATOMIC_ACQUIRE),
             begun = __atomic_load_n(&shared->begun, __ATOMIC_ACQUIRE),
             supervisors = __atomic_load_n(&shared->changes, __ATOMIC_ACQUIRE),
             changes = begun + ended + supervisors, now = __builtin_ia32_rdtsc();
    bool is_changing =
        supervisors % 2 || (begun != ended && (int64_t)(now - shared->last_begun) < LONGEST_CHANGE);
    if (is_changing || changes != recall->changes || now - recall->since > MOMENT) {
        for (int i = 0; i < KNOWN_DESCRIPTORS; i++)
            recall->descriptors[i].last_use = 0;
        for (int i = 0; i < KNOWN_DIRECTORIES; i++)
            recall->directories[i].last_use = 0;
        recall->changes = changes;
        recall->since = now;
        recall->uses = 0;
        recall->era++;
    }
    return recall->era;
}

struct known_directory *recall_directory(const char *path, size_t length) {
    struct recall *recall = &this_thread()->recall;
    struct known_directory *oldest = recall->directories, *above = NULL;
    for (struct known_directory *each = oldest; each < recall->directories + KNOWN_DIRECTORIES;
         each++) {
        oldest = each->last_use < oldest->last_use ? each : oldest;
        if (!each->last_use || !is_within(path, length, each->path, each->length))
            continue;
        if (each->length == length) {
            each->last_use = ++recall->uses;
            return each;
        }
        above = above && above->length > each->length ? above : each;
    }
    if (above)
        above->last_use = ++recall->uses;
    bool is_beyond_tree = length > 1 && !tree_may_have(path);
    oldest->tree = is_beyond_tree || (above && above->tree == LACKS_IT) ? LACKS_IT : UNASKED;
    oldest->host = above && above->host == LACKS_IT ? LACKS_IT : UNASKED;
    if (length == 1)
        oldest->tree = oldest->host = HAS_IT;
    oldest->visits = 0;
    oldest->length = length;
    oldest->last_use = length <= KNOWN_PATH ? ++recall->uses : 0;
    if (oldest->last_use)
        memcpy(oldest->path, path, length);
    return oldest;
}

/* Its own slot, or else the one to give up. */
static struct known_descriptor *slot_of(struct recall *recall, int fd) {
    struct known_descriptor *oldest = recall->descriptors;
    for (struct known_descriptor *each = oldest; each < recall->descriptors + KNOWN_DESCRIPTORS;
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

static void remember(int fd, uint32_t version, const char *path, bool in_workspace) {
    struct recall *recall = &this_thread()->recall;
    size_t size = strlen(path) + 1;
    if (size > KNOWN_PATH)
        return;
    struct known_descriptor *known = slot_of(recall, fd);
    known->last_use = ++recall->uses;
    known->fd = fd;
    known->version = version;
    known->in_workspace = in_workspace;
    memcpy(known->path, path, size);
}

void recall_opened(int fd, const char *path, bool in_workspace, uint32_t era) {
    if (era == this_thread()->recall.era)
        remember(fd, version_of(fd), path, in_workspace);
}

static struct known_descriptor *recall_descriptor(int fd) {
    recall_refresh();
    struct recall *recall = &this_thread()->recall;
    struct known_descriptor *known = slot_of(recall, fd);
    if (!known->last_use || known->fd != fd || known->version != version_of(fd))
        return NULL;
    known->last_use = ++recall->uses;
    return known;
}

long recall_duplicate(int fd, int command, long lowest) {
    const struct known_descriptor *known = fd < 0 ? NULL : recall_descriptor(fd);
    if (!known)
        return FORWARD;
    long copy = sys(fcntl, fd, command, lowest);
    if (copy >= 0)
        remember(copy, version_of(copy), known->path, known->in_workspace);
    return copy;
}

/* Asking /proc costs more than all the rest of a lookup. */
long directory_path(int fd, char path[PATH_MAX], bool *in_workspace) {
    const struct known_descriptor *known = recall_descriptor(fd);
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
        remember(fd, version, path, *in_workspace);
    return result;
}
