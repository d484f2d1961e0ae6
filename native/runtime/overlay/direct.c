/* Most paths hold no symlink and no dots, and the kernel can walk those whole: once a layer, or in
 * one layer alone if the other is known to lack the directory.
 *
 * That is believed of a layer only while the other has the directory. Any guest can make one that
 * neither has, and a name that is missing must be missing now. */
#include <linux/openat2.h>

#include "names.h"

/* Newer than most headers, and kernels: opens nothing but a regular file. */
static const uint64_t ONLY_REGULAR = 1ul << 32;

static bool lacks_openat2, lacks_only_regular;

/* Fails with ELOOP if a symlink lies on the way. */
static long open_no_symlinks(struct real_path real, uint64_t flags) {
    struct open_how how = {flags, 0, RESOLVE_NO_SYMLINKS};
    long fd = lacks_openat2 ? -ENOSYS : sys(openat2, real.dirfd, real.path, &how, sizeof how);
    if (fd == -ENOSYS)
        lacks_openat2 = true;
    if (fd == -EINVAL && flags & ONLY_REGULAR)
        lacks_only_regular = true;
    return fd;
}

static long probe(struct real_path real, struct stat *status) {
    long fd = open_no_symlinks(real, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return fd;
    long result = sys(fstat, fd, status);
    sys(close, fd);
    return result;
}

static enum presence presence_of(long result, const struct stat *status) {
    if (result == 0 && S_ISDIR(status->st_mode))
        return DIR_PRESENT;
    return result == -ENOENT ? DIR_ABSENT : DIR_UNKNOWN;
}

/* What a layer has at the first `length` bytes of the path. */
static enum presence probe_directory(struct dentry *dentry, size_t length, enum layer layer) {
    struct stat status;
    char kept = dentry->path[length];
    dentry->path[length] = 0;
    long result = probe(layer == UPPER ? dentry_upper(dentry) : lower_real(dentry->path), &status);
    dentry->path[length] = kept;
    return presence_of(result, &status);
}

static enum presence probe_parent(struct dentry *dentry, enum layer layer) {
    return probe_directory(dentry, parent_length(dentry), layer);
}

/* The tree lacks the directory that `dentry` is in. A directory higher up speaks for its neighbours
 * too.
 */
static void cache_topmost_missing(struct dentry *dentry) {
    enum { MAX_STEPS = 4 };
    size_t top = parent_length(dentry);
    for (int steps = 0; steps < MAX_STEPS; steps++) {
        size_t length = top;
        while (dentry->path[--length] != '/') {
        }
        if (!length || probe_directory(dentry, length, UPPER) != DIR_ABSENT)
            break;
        top = length;
    }
    dcache_directory(dentry->path, top)->tree = DIR_ABSENT;
}

static struct real_path dentry_on_host(const struct dentry *dentry) {
    return dentry->shortcut.path ? dentry->shortcut : lower_real(dentry->path);
}

static long probe_host(struct dentry *dentry, const struct cached_directory *above) {
    struct real_path real = dentry_on_host(dentry);
    bool is_one_name = dentry->shortcut.path && !real.path[name_length(real.path)];
    return (is_one_name || above->host == DIR_PRESENT ? stat_real : probe)(real,
                                                                           &dentry->host_status);
}

static long probe_upper(struct dentry *dentry, const struct cached_directory *above) {
    if (!tree_may_have(dentry->path))
        return -ENOENT;
    /* Only the supervisor could have put a symlink on the way to a directory of the host's. */
    bool has_no_link = above->tree == DIR_PRESENT ||
                       (above->tree == DIR_ABSENT && above->host == DIR_PRESENT && lacks_openat2);
    long result = (has_no_link ? stat_real : probe)(dentry_upper(dentry), &dentry->status);
    return result == 0 && has_no_link && above->tree != DIR_PRESENT ? -EAGAIN : result;
}

static void cache_directory(const struct dentry *dentry, enum presence tree, enum presence host) {
    struct cached_directory *found = dcache_directory(dentry->path, dentry->length);
    found->tree = tree;
    found->host = host;
}

/* Only where opening is harmless whatever is there: a host's FIFO or device must stay shut. */
static long open_fast(struct dentry *dentry, struct cached_directory *above) {
    bool is_directory = dentry->open_flags & O_DIRECTORY;
    uint64_t flags = dentry->open_flags | (is_directory ? 0 : ONLY_REGULAR);
    if (!is_directory && (lacks_only_regular || dentry->ends_in_slash))
        return KEEP_WALKING;
    bool asks_tree =
        tree_may_have(dentry->path) && !(above->tree == DIR_ABSENT && above->host != DIR_ABSENT);
    long fd = asks_tree ? open_no_symlinks(dentry_upper(dentry), flags) : -ENOENT;
    enum layer layer = fd == -ENOENT ? HOST : UPPER;
    if (layer == HOST)
        fd = open_no_symlinks(dentry_on_host(dentry), flags);
    if (fd == -ENOENT && !asks_tree && tree_may_have(dentry->path))
        fd = probe_upper(dentry, above) == -ENOENT ? -ENOENT : -EAGAIN;
    if (fd < 0)
        return fd == -ENOENT || fd == -ELOOP ? fd : KEEP_WALKING;
    *(layer == HOST ? &above->host : &above->tree) = DIR_PRESENT;
    if (is_directory && layer == HOST)
        cache_directory(dentry, DIR_ABSENT, DIR_PRESENT);
    dentry->layer = layer;
    dentry->status.st_mode = is_directory ? S_IFDIR : S_IFREG;
    dentry->opened = fd;
    return 0;
}

/* Sets `layer` and what goes with it. */
static long probe_layers(struct dentry *dentry, struct cached_directory *above, enum lookup flags) {
    long upper = -ENOENT, host = KEEP_WALKING;
    if (above->tree == DIR_ABSENT && above->host != DIR_ABSENT)
        host = probe_host(dentry, above);
    if (host < 0 && host != -ENOENT)
        return KEEP_WALKING;
    if (host != 0 && (upper = probe_upper(dentry, above)) < 0 && upper != -ENOENT)
        return KEEP_WALKING;
    above->tree = upper == 0 ? DIR_PRESENT : above->tree;

    bool needs_both = flags & FOR_NAME || (upper == 0 && S_ISDIR(dentry->status.st_mode));
    if (host == KEEP_WALKING && (upper < 0 || needs_both)) {
        if (above->visits > 1 && above->tree == DIR_PRESENT && above->host == DIR_UNKNOWN)
            above->host = probe_parent(dentry, HOST);
        bool is_trees_alone = above->tree == DIR_PRESENT && above->host == DIR_ABSENT;
        host = is_trees_alone && needs_both ? -ENOENT : probe_host(dentry, above);
        if (host < 0 && host != -ENOENT)
            return KEEP_WALKING;
    }
    above->host = host == 0 ? DIR_PRESENT : above->host;

    dentry->on_host = host == 0;
    dentry->layer = upper == 0 ? UPPER : host == 0 ? HOST : NO_LAYER;
    if (dentry->layer == NO_LAYER && flags & FOR_NAME && above->tree != DIR_PRESENT)
        above->tree = probe_parent(dentry, UPPER);
    dentry->parent_upper = above->tree == DIR_PRESENT;
    if (dentry->layer == HOST)
        dentry->status = dentry->host_status;
    if (dentry->layer != NO_LAYER && S_ISDIR(dentry->status.st_mode))
        cache_directory(dentry, presence_of(upper, &dentry->status),
                        presence_of(host, &dentry->host_status));
    return 0;
}

long lookup_fast(struct dentry *dentry, int dirfd, const char *path, enum lookup flags) {
    size_t start = dentry->length;
    for (size_t length; *path; path += length + (path[length] == '/')) {
        length = name_length(path);
        int dots = length ? count_dots(path, length) : 1;
        const char *next = path + length;
        while (*next == '/')
            next++;
        if (dots == 2 || (dots && length && !*next) || (!dots && append(dentry, path, length) < 0))
            return KEEP_WALKING;
        dentry->ends_in_slash = path[length] == '/';
    }
    dentry->zone = zone_of(dentry->path, dentry->length);
    if (dentry->zone != ZONE_COW && dentry->zone != ZONE_READ_ONLY)
        return KEEP_WALKING;
    if (dirfd != NO_DIRFD && trusts_descriptors() && start < dentry->length &&
        !is_pinned(dentry->path, start) && !is_pinned(dentry->path, dentry->length))
        dentry->shortcut = (struct real_path){dirfd, dentry->path + start + (start > 1)};

    struct cached_directory *above = dcache_directory(dentry->path, parent_length(dentry));
    if (++above->visits == 2 && above->tree == DIR_UNKNOWN &&
        (above->tree = probe_parent(dentry, UPPER)) == DIR_ABSENT)
        cache_topmost_missing(dentry);
    long result = flags & OPEN_IF_PLAIN ? open_fast(dentry, above) : KEEP_WALKING;
    if (result != KEEP_WALKING)
        return result == -ELOOP ? KEEP_WALKING : result;
    if (probe_layers(dentry, above, flags) == KEEP_WALKING)
        return KEEP_WALKING;
    if (dentry->layer == NO_LAYER)
        return !(flags & FOR_NAME) ? -ENOENT : dentry->parent_upper ? 0 : KEEP_WALKING;
    bool is_link = S_ISLNK(dentry->status.st_mode);
    if (is_link && (flags & FOLLOW || (dentry->layer == UPPER && is_marked_deleted(dentry))))
        return KEEP_WALKING;
    return dentry->ends_in_slash && !S_ISDIR(dentry->status.st_mode) ? KEEP_WALKING : 0;
}
