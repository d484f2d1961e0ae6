/* What the two ways of looking a path up share: lookup.c walks it, and direct.c tries not to. */
#pragma once

#include "overlay.h"

enum { KEEP_WALKING = 1 };

static inline void cut(struct dentry *dentry, size_t length) {
    dentry->length = length;
    dentry->path[length] = 0;
}

static inline long append(struct dentry *dentry, const char *name, size_t length) {
    if (length > NAME_MAX || dentry->length + length + 1 >= PATH_MAX - PREFIX_LENGTH)
        return -ENAMETOOLONG;
    if (dentry->length > 1)
        dentry->path[dentry->length++] = '/';
    memcpy(dentry->path + dentry->length, name, length);
    cut(dentry, dentry->length + length);
    return 0;
}

static inline size_t name_length(const char *text) {
    size_t length = 0;
    while (text[length] && text[length] != '/')
        length++;
    return length;
}

static inline int count_dots(const char *name, size_t length) {
    return length <= 2 && name[0] == '.' && name[length - 1] == '.' ? length : 0;
}

static inline bool is_marked_deleted(struct dentry *dentry) {
    struct real_path upper = dentry_upper(dentry);
    return S_ISLNK(dentry->status.st_mode) &&
           (size_t)dentry->status.st_size == strlen(config->whiteout) &&
           is_whiteout(upper.dirfd, upper.path);
}

static inline long stat_real(struct real_path real, struct stat *status) {
    return sys(newfstatat, real.dirfd, real.path, status, AT_SYMLINK_NOFOLLOW);
}

/* Looks up `path` below the directory at `dentry`, or returns KEEP_WALKING. `folder` is open on
 * that, on the host, unless it is NO_DIRFD. */
enum { NO_DIRFD = -1 };
long lookup_fast(struct dentry *dentry, int dirfd, const char *path, enum lookup flags);
