/* What a thread remembers of folders, so that a search needs one system call for each name.
 *
 * It forgets everything when the supervisor changes the tree, or a guest moves, removes or closes
 * off a folder. Nothing tells it of the host's changes, so it also forgets after a moment. Nothing
 * is remembered of files. */
#pragma once

#include "../sys.h"

enum { KNOWN_PATH = 240, KNOWN_FOLDERS = 8, KNOWN_DESCRIPTORS = 6 };

/* A layer has a folder or lacks it only if no symlink lies on the way. */
enum presence { UNASKED, HAS_IT, LACKS_IT };

struct known_folder {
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
    struct known_folder folders[KNOWN_FOLDERS];
};

/* Forgets what may be stale. The result differs from the last one if it did. */
uint32_t recall_refresh(void);
/* The folder at the first `length` bytes of a path. Holds until the next call of either. */
struct known_folder *recall_folder(const char *path, size_t length);

/* As `descriptor_path`, for a descriptor that is probably a folder's. */
long folder_path(int fd, char path[PATH_MAX], bool *in_workspace);
/* `fd` has been opened on the folder at `path`, as found since `recall_refresh` gave `era`. */
void recall_opened(int fd, const char *path, bool in_workspace, uint32_t era);
/* Makes an `fcntl` that duplicates. FORWARD if nothing is known of `fd`. */
long recall_duplicate(int fd, int command, long lowest);

/* These two go around whatever could make a memory wrong, and do nothing unless `of_folder`. */
void recall_begin_change(bool of_folder);
void recall_end_change(bool of_folder);
