/* What a thread remembers of directories, so that a search needs one system call for each name.
 *
 * It forgets everything when the supervisor changes the tree, or a guest moves, removes or closes
 * off a directory. Nothing tells it of the host's changes, so it also forgets after a moment.
 * Nothing is remembered of files. */
#pragma once

#include "../sys.h"

enum { KNOWN_PATH = 240, KNOWN_DIRECTORIES = 8, KNOWN_DESCRIPTORS = 6 };

/* A layer has a directory or lacks it only if no symlink lies on the way. */
enum presence { UNASKED, HAS_IT, LACKS_IT };

struct known_directory {
    uint32_t last_use; /* 0 marks a free slot */
    uint32_t length, visits;
    uint8_t tree, host; /* enum presence */
    char path[KNOWN_PATH];
};

struct known_descriptor {
    uint32_t last_use;
    int fd; /* or AT_FDCWD */
    uint32_t version;
    bool in_workspace;
    char path[KNOWN_PATH];
};

struct recall {
    uint64_t changes, since;
    uint32_t era, uses;
    struct known_descriptor descriptors[KNOWN_DESCRIPTORS];
    struct known_directory directories[KNOWN_DIRECTORIES];
};

/* Forgets what may be stale. The result differs from the last one if it did. */
uint32_t recall_refresh(void);
/* The directory at the first `length` bytes of a path. Holds until the next call of either. */
struct known_directory *recall_directory(const char *path, size_t length);

/* As `descriptor_path`, for a descriptor that is probably a directory's. */
long directory_path(int fd, char path[PATH_MAX], bool *in_workspace);
/* `fd` has been opened on the directory at `path`, as found since `recall_refresh` gave `era`. */
void recall_opened(int fd, const char *path, bool in_workspace, uint32_t era);
/* Makes an `fcntl` that duplicates. FORWARD if nothing is known of `fd`. */
long recall_duplicate(int fd, int command, long lowest);

/* These two go around whatever could make a memory wrong, and do nothing unless `of_directory`. */
void recall_begin_change(bool of_directory);
void recall_end_change(bool of_directory);
