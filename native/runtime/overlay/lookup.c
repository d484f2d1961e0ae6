/* Path lookup across the two layers: see path_resolution(7).
 *
 * Most paths hold no symlink and no dots, and `lookup_fast` has the kernel walk those whole: once a
 * layer, or in one layer alone if the other is known to lack the directory. That is believed of a
 * layer only while the other has the directory. Any guest can make one that neither has, and a name
 * that is missing must be missing now.
 *
 * `lookup_slow` walks every other path, a name at a time. */
#include <linux/openat2.h>

#include "../handlers.h"
#include "overlay.h"

enum { KEEP_WALKING = 1, NO_DIRFD = -1, MAX_LINKS = 40 };

static void cut(struct dentry *dentry, size_t length) {
    dentry->length = length;
    dentry->path[length] = 0;
}

static long append(struct dentry *dentry, const char *name, size_t length) {
    if (length > NAME_MAX || dentry->length + length + 1 >= PATH_MAX - PREFIX_LENGTH)
        return -ENAMETOOLONG;
    if (dentry->length > 1)
        dentry->path[dentry->length++] = '/';
    memcpy(dentry->path + dentry->length, name, length);
    cut(dentry, dentry->length + length);
    return 0;
}

static size_t name_length(const char *text) {
    size_t length = 0;
    while (text[length] && text[length] != '/')
        length++;
    return length;
}

static int count_dots(const char *name, size_t length) {
    return length <= 2 && name[0] == '.' && name[length - 1] == '.' ? length : 0;
}

static bool is_marked_deleted(struct dentry *dentry) {
    struct real_path upper = dentry_upper(dentry);
    return S_ISLNK(dentry->status.st_mode) &&
           (size_t)dentry->status.st_size == strlen(config->whiteout) &&
           is_whiteout(upper.dirfd, upper.path);
}

static long stat_real(struct real_path real, struct stat *status) {
    return sys(newfstatat, real.dirfd, real.path, status, AT_SYMLINK_NOFOLLOW);
}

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

/* The tree lacks the parent of `dentry`. A directory higher up speaks for its neighbours too. */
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

/* Looks up `path` below the directory at `dentry`, or returns KEEP_WALKING. `dirfd` is open on
 * that, on the host, unless it is NO_DIRFD. */
static long lookup_fast(struct dentry *dentry, int dirfd, const char *path, enum lookup flags) {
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

struct walk {
    struct dentry *dentry;
    enum lookup flags;
    char *rest; /* what is left to walk. It lies at the end of `pending`, so links fit before it */
    char pending[3 * PATH_MAX];
    size_t floor;     /* the length of the directory that BENEATH and IN_ROOT keep to */
    size_t upper_end; /* how much of the path is known to be directories in the tree */
    size_t host_end;  /* likewise on the host */
    bool host_lacks;  /* it has nothing at all at the name after `host_end` */
    int links;
    bool is_plain; /* both layers have counted at every name so far */
};

enum lookup lookup_flags(int at_flags) {
    return (at_flags & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW) |
           (at_flags & AT_EMPTY_PATH ? EMPTY_PATH : 0);
}

/* Looks at the last name of `dentry`. Its directory has been walked, so nothing above is a link. */
static long lookup_component(struct walk *walk) {
    struct dentry *dentry = walk->dentry;
    size_t parent = parent_length(dentry);
    dentry->zone = zone_of(dentry->path, dentry->length);
    dentry->parent_upper = walk->upper_end >= parent;
    dentry->layer = NO_LAYER;
    dentry->deleted = dentry->on_host = false;
    bool host_is_open = walk->host_end >= parent;
    walk->upper_end = walk->upper_end < parent ? walk->upper_end : parent;
    walk->host_end = walk->host_end < parent ? walk->host_end : parent;

    walk->is_plain &= dentry->zone == ZONE_COW || dentry->zone == ZONE_READ_ONLY;
    if (walk->is_plain && !*walk->rest) { /* Without openat2, nothing else finds this out. */
        struct cached_directory *above = dcache_directory(dentry->path, parent);
        above->tree = dentry->parent_upper ? DIR_PRESENT : DIR_ABSENT;
        above->host = host_is_open ? DIR_PRESENT : walk->host_lacks ? DIR_ABSENT : DIR_UNKNOWN;
    }

    long result = -ENOENT;
    if (dentry->zone == ZONE_ABSENT)
        return 0;
    if (dentry->zone ==
        ZONE_PRIVATE) /* A layered directory may lie below, so the tree stays open. */
        walk->upper_end = dentry->length;
    if (!is_layered(dentry->zone)) {
        if (dentry->zone == ZONE_SYSTEM && process_is_private(dentry->path))
            return -EACCES;
        result = stat_real(dentry_real(dentry), &dentry->status);
        dentry->layer = result == 0 ? HOST : NO_LAYER;
        walk->host_end = dentry->length;
        return result == -ENOENT ? 0 : result;
    }
    if (dentry->parent_upper && tree_may_have(dentry->path) &&
        (result = stat_real(dentry_upper(dentry), &dentry->status)) == 0) {
        dentry->deleted = is_marked_deleted(dentry);
        dentry->layer = dentry->deleted ? NO_LAYER : UPPER;
    } else if (result != -ENOENT) {
        return result;
    }
    bool is_directory = dentry->layer == UPPER && S_ISDIR(dentry->status.st_mode);
    if (is_directory)
        walk->upper_end = dentry->length;
    bool shadowed = result == 0;
    if (!host_is_open || is_masked(dentry->zone) ||
        (shadowed && !is_directory && !(walk->flags & FOR_NAME)))
        return 0;
    result = stat_real(lower_real(dentry->path), &dentry->host_status);
    dentry->on_host = result == 0;
    walk->host_lacks = result == -ENOENT;
    if (dentry->on_host && S_ISDIR(dentry->host_status.st_mode))
        walk->host_end = dentry->length;
    if (dentry->on_host && !shadowed) {
        dentry->layer = HOST;
        dentry->status = dentry->host_status;
    }
    return result == -ENOENT || shadowed ? 0 : result;
}

static long push(struct walk *walk, const char *text) {
    size_t length = strlen(text);
    if (length + 1 > (size_t)(walk->rest - walk->pending))
        return -ENAMETOOLONG;
    walk->rest -= length;
    memcpy(walk->rest, text, length);
    return 0;
}

/* Returns KEEP_WALKING with the target in front of what is left. */
static long follow(struct walk *walk, bool is_last) {
    struct dentry *dentry = walk->dentry;
    long pid;
    const char *magic = process_entry(dentry->path, &pid);
    if (++walk->links > MAX_LINKS || walk->flags & NO_SYMLINKS ||
        (magic && walk->flags & NO_MAGIC_LINKS))
        return -ELOOP;
    if (magic && walk->flags & (BENEATH | IN_ROOT))
        return -EXDEV;
    if (magic && is_last && process_link_stays(dentry, magic, walk->flags))
        return 0;
    char target[PATH_MAX];
    long result = dentry_read_link(dentry, target);
    if (result == -EINVAL || result == -ENOENT) /* replaced just now: look again */
        put_text(target, dentry->path + parent_length(dentry) + (parent_length(dentry) > 1));
    else if (result < 0)
        return result;
    if (magic && result > 0 && target[0] != '/')
        return -ENOTDIR;
    if (target[0] == '/' && walk->flags & BENEATH)
        return -EXDEV;
    cut(dentry, target[0] != '/' ? parent_length(dentry) : walk->flags & IN_ROOT ? walk->floor : 1);
    return (result = push(walk, target)) < 0 ? result : KEEP_WALKING;
}

static long go_up(struct walk *walk) {
    struct dentry *dentry = walk->dentry;
    if (dentry->length > walk->floor)
        cut(dentry, parent_length(dentry));
    else if (walk->flags & BENEATH)
        return -EXDEV;
    return 0;
}

static long lookup_directory(struct walk *walk) {
    struct dentry *dentry = walk->dentry;
    if (dentry->length == 1)
        walk->upper_end = walk->host_end = 1;
    long result = lookup_component(walk);
    return result < 0 ? result : dentry->layer == NO_LAYER ? -ENOENT : 0;
}

/* Walks what is left, a name at a time. */
static long walk_components(struct walk *walk) {
    struct dentry *dentry = walk->dentry;
    for (;;) {
        while (*walk->rest == '/')
            walk->rest++;
        if (!*walk->rest)
            return lookup_directory(walk);
        const char *name = walk->rest;
        size_t length = name_length(name);
        walk->rest += length;
        const char *next = walk->rest;
        while (*next == '/')
            next++;
        bool is_last = !*next, slash = *walk->rest == '/';
        dev_t device = walk->flags & NO_XDEV ? dentry_stat(dentry).st_dev : 0;
        long result = 0;
        if ((dentry->dots = count_dots(name, length))) {
            if (dentry->length > 1 && (result = lookup_directory(walk)) == 0)
                result = dentry_access(dentry, X_OK, AT_EACCESS);
            if (result < 0 || (dentry->dots == 2 && (result = go_up(walk)) < 0))
                return result;
            continue;
        }
        if ((result = append(dentry, name, length)) < 0 || (result = lookup_component(walk)) < 0)
            return result;
        dentry->ends_in_slash = is_last && slash;
        if (dentry->layer == NO_LAYER)
            return is_last && walk->flags & FOR_NAME ? 0 : -ENOENT;
        if (walk->flags & NO_XDEV && S_ISDIR(dentry->status.st_mode) &&
            dentry_stat(dentry).st_dev != device)
            return -EXDEV;
        /* Calls that make or remove a name never follow it, not even for a slash. */
        bool keeps_name = is_last && !(walk->flags & FOLLOW) && (!slash || walk->flags & FOR_NAME);
        if (S_ISLNK(dentry->status.st_mode) && !keeps_name) {
            if ((result = follow(walk, is_last && !slash)) != KEEP_WALKING)
                return result;
        } else if (is_last && (!slash || walk->flags & FOR_NAME)) {
            return 0;
        } else if (!S_ISDIR(dentry->status.st_mode)) {
            return -ENOTDIR;
        } else if (dentry->zone == ZONE_CLOSED_DIRECTORY && !is_last) {
            return -EACCES;
        } else if (is_last) {
            return 0;
        }
    }
}

static bool is_kernels_path(const char *path) {
    return after(path, config->workspace) ||
           (config->settings & SETTING_PINNED && after(path, config->pin));
}

static void reset(struct dentry *dentry) {
    dentry->path[0] = '/';
    cut(dentry, 1);
    dentry->on_host = dentry->deleted = dentry->parent_upper = dentry->is_magic = false;
    dentry->layer = NO_LAYER;
    dentry->dots = 0;
    dentry->shortcut.path = NULL;
}

/* Not inlined, so that a direct lookup touches none of this stack: a new process pays for each
 * page. */
__attribute__((noinline)) static long lookup_slow(struct dentry *dentry, int dirfd,
                                                  const char *path, enum lookup flags) {
    char start[PATH_MAX];
    struct walk walk;
    bool is_confined = flags & (BENEATH | IN_ROOT), in_workspace;
    long result = 0;
    start[0] = 0;
    if ((*path != '/' || is_confined) && (result = dirfd_path(dirfd, start, &in_workspace)) < 0)
        return result;
    walk.dentry = dentry;
    walk.flags = flags;
    walk.links = 0;
    walk.is_plain = true;
    walk.host_lacks = false;
    walk.floor = walk.upper_end = walk.host_end = 1;
    walk.rest = walk.pending + sizeof walk.pending - 1;
    *walk.rest = 0;
    reset(dentry);
    if (flags & (NO_XDEV | BENEATH | IN_ROOT) && start[0]) {
        /* The way to the starting directory is not the caller's concern. */
        walk.flags = FOLLOW;
        push(&walk, "/");
        push(&walk, start);
        if ((result = walk_components(&walk)) < 0)
            return result;
        walk.flags = flags;
        walk.floor = is_confined ? dentry->length : 1;
        walk.rest += strlen(walk.rest);
        push(&walk, path);
        return walk_components(&walk);
    }
    push(&walk, path);
    if (start[0]) {
        push(&walk, "/");
        push(&walk, start);
    } else if (is_kernels_path(path)) { /* as read in /proc/self/maps */
        path_to_guest(walk.rest);
    }
    dentry->ends_in_slash = walk.rest[strlen(walk.rest) - 1] == '/';
    if (flags & NO_XDEV)
        lookup_directory(&walk);
    return walk_components(&walk);
}

long path_lookup(struct dentry *dentry, int dirfd, const char *path, enum lookup flags) {
    if (!*path) {
        if (!(flags & EMPTY_PATH))
            return -ENOENT;
        if (dirfd != AT_FDCWD && (is_own(dirfd) || sys(fcntl, dirfd, F_GETFD) < 0))
            return -EBADF;
        char link[48];
        put_number(put_text(link, "/proc/thread-self/fd/"), (unsigned)dirfd, 10);
        return path_lookup(dentry, AT_FDCWD, dirfd == AT_FDCWD ? "." : link, flags | FOLLOW);
    }
    if (*path == '/' && flags & BENEATH)
        return -EXDEV;
    if ((*path != '/' || flags & IN_ROOT) && is_own(dirfd))
        return -EBADF;
    dentry->generation = dcache_refresh();
    dentry->opened = -1;
    if (flags & (NO_XDEV | BENEATH | IN_ROOT) || is_kernels_path(path))
        return lookup_slow(dentry, dirfd, path, flags);
    reset(dentry);
    bool in_workspace = false;
    long result = *path == '/' ? 0 : dirfd_path(dirfd, dentry->path, &in_workspace);
    if (result < 0)
        return result;
    dentry->length = strlen(dentry->path);
    result = lookup_fast(dentry, *path == '/' || in_workspace ? NO_DIRFD : dirfd, path, flags);
    return result == KEEP_WALKING ? lookup_slow(dentry, dirfd, path, flags) : result;
}

long guest_path_lookup(struct dentry *dentry, int dirfd, long address, enum lookup flags) {
    char path[PATH_MAX];
    path[0] = 0;
    long result = address || !(flags & EMPTY_PATH) ? guest_string(path, address, sizeof path) : 0;
    return result < 0 ? result : path_lookup(dentry, dirfd, path, flags);
}
