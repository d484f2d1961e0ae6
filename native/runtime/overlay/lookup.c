/* Path lookup across the two layers: see path_resolution(7). */
#include "../handlers.h"
#include "names.h"

enum { MAX_LINKS = 40 };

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
