/* A thread's cache of directory lookups, so that a lookup needs one system call for each name.
 *
 * It forgets everything when the supervisor changes the tree, or a guest moves, removes or closes
 * off a directory. Nothing tells it of the host's changes, so it also forgets after TTL_CYCLES.
 * Nothing is remembered of files. */
#pragma once

#include "../sys.h"

enum { CACHED_PATH_SIZE = 240, CACHED_DIRECTORIES = 8, CACHED_DESCRIPTORS = 6 };

/* A layer has a directory or lacks it only if no symlink lies on the way. */
enum presence { DIR_UNKNOWN, DIR_PRESENT, DIR_ABSENT };

struct cached_directory {
    uint32_t last_use; /* 0 marks a free slot */
    uint32_t length, visits;
    uint8_t tree, host; /* enum presence */
    char path[CACHED_PATH_SIZE];
};

struct cached_descriptor {
    uint32_t last_use;
    int fd; /* or AT_FDCWD */
    uint32_t version;
    bool in_workspace;
    char path[CACHED_PATH_SIZE];
};

struct dcache {
    uint64_t changes, since;
    uint32_t generation, uses;
    struct cached_descriptor descriptors[CACHED_DESCRIPTORS];
    struct cached_directory directories[CACHED_DIRECTORIES];
};

/* Forgets what may be stale. The result differs from the last one if it did. */
uint32_t dcache_refresh(void);
/* The directory at the first `length` bytes of a path. Holds until the next call of either. */
struct cached_directory *dcache_directory(const char *path, size_t length);

/* As `descriptor_path`, for a descriptor that is probably a directory's. */
long dirfd_path(int fd, char path[PATH_MAX], bool *in_workspace);
/* `fd` has been opened on the directory at `path`, as found since `dcache_refresh` gave
 * `generation`. */
void dcache_add_opened(int fd, const char *path, bool in_workspace, uint32_t generation);
/* Makes an `fcntl` that duplicates. FORWARD if nothing is known of `fd`. */
long dcache_duplicate(int fd, int command, long lowest);

/* These two go around whatever could make an entry stale, and do nothing unless `of_directory`. */
void dcache_begin_change(bool of_directory);
void dcache_end_change(bool of_directory);
