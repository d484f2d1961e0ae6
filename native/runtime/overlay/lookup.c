/* Path lookup across the two layers: see path_resolution(7). */
#include "../handlers.h"
#include "names.h"

enum { MAX_LINKS = 40 };

struct walk {
    struct place *place;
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

/* Looks at the last name of `place`. Its directory has been walked, so nothing above is a link. */
static long examine(struct walk *walk) {
    struct place *place = walk->place;
    size_t parent = parent_length(place);
    place->zone = zone_of(place->path, place->length);
    place->parent_upper = walk->upper_end >= parent;
    place->layer = NOWHERE;
    place->deleted = place->on_host = false;
    bool host_is_open = walk->host_end >= parent;
    walk->upper_end = walk->upper_end < parent ? walk->upper_end : parent;
    walk->host_end = walk->host_end < parent ? walk->host_end : parent;

    walk->is_plain &= place->zone == ZONE_COW || place->zone == ZONE_READ_ONLY;
    if (walk->is_plain && !*walk->rest) { /* Without openat2, nothing else finds this out. */
        struct known_directory *above = recall_directory(place->path, parent);
        above->tree = place->parent_upper ? HAS_IT : LACKS_IT;
        above->host = host_is_open ? HAS_IT : walk->host_lacks ? LACKS_IT : UNASKED;
    }

    long result = -ENOENT;
    if (place->zone == ZONE_ABSENT)
        return 0;
    if (place->zone ==
        ZONE_PRIVATE) /* A layered directory may lie below, so the tree stays open. */
        walk->upper_end = place->length;
    if (!is_layered(place->zone)) {
        if (place->zone == ZONE_SYSTEM && process_is_private(place->path))
            return -EACCES;
        result = look(place_real(place), &place->status);
        place->layer = result == 0 ? HOST : NOWHERE;
        walk->host_end = place->length;
        return result == -ENOENT ? 0 : result;
    }
    if (place->parent_upper && tree_may_have(place->path) &&
        (result = look(place_upper(place), &place->status)) == 0) {
        place->deleted = is_marked_deleted(place);
        place->layer = place->deleted ? NOWHERE : UPPER;
    } else if (result != -ENOENT) {
        return result;
    }
    bool is_directory = place->layer == UPPER && S_ISDIR(place->status.st_mode);
    if (is_directory)
        walk->upper_end = place->length;
    bool shadowed = result == 0;
    if (!host_is_open || is_masked(place->zone) ||
        (shadowed && !is_directory && !(walk->flags & FOR_NAME)))
        return 0;
    result = look(lower_real(place->path), &place->host_status);
    place->on_host = result == 0;
    walk->host_lacks = result == -ENOENT;
    if (place->on_host && S_ISDIR(place->host_status.st_mode))
        walk->host_end = place->length;
    if (place->on_host && !shadowed) {
        place->layer = HOST;
        place->status = place->host_status;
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

/* Returns GO_ON with the target in front of what is left. */
static long follow(struct walk *walk, bool is_last) {
    struct place *place = walk->place;
    long pid;
    const char *magic = process_entry(place->path, &pid);
    if (++walk->links > MAX_LINKS || walk->flags & NO_SYMLINKS ||
        (magic && walk->flags & NO_MAGIC_LINKS))
        return -ELOOP;
    if (magic && walk->flags & (BENEATH | IN_ROOT))
        return -EXDEV;
    if (magic && is_last && process_link_stays(place, magic, walk->flags))
        return 0;
    char target[PATH_MAX];
    long result = place_read_link(place, target);
    if (result == -EINVAL || result == -ENOENT) /* replaced just now: look again */
        put_text(target, place->path + parent_length(place) + (parent_length(place) > 1));
    else if (result < 0)
        return result;
    if (magic && result > 0 && target[0] != '/')
        return -ENOTDIR;
    if (target[0] == '/' && walk->flags & BENEATH)
        return -EXDEV;
    cut(place, target[0] != '/' ? parent_length(place) : walk->flags & IN_ROOT ? walk->floor : 1);
    return (result = push(walk, target)) < 0 ? result : GO_ON;
}

static long go_up(struct walk *walk) {
    struct place *place = walk->place;
    if (place->length > walk->floor)
        cut(place, parent_length(place));
    else if (walk->flags & BENEATH)
        return -EXDEV;
    return 0;
}

static long examine_directory(struct walk *walk) {
    struct place *place = walk->place;
    if (place->length == 1)
        walk->upper_end = walk->host_end = 1;
    long result = examine(walk);
    return result < 0 ? result : place->layer == NOWHERE ? -ENOENT : 0;
}

/* Walks what is left, a name at a time. */
static long walk_on(struct walk *walk) {
    struct place *place = walk->place;
    for (;;) {
        while (*walk->rest == '/')
            walk->rest++;
        if (!*walk->rest)
            return examine_directory(walk);
        const char *name = walk->rest;
        size_t length = name_length(name);
        walk->rest += length;
        const char *next = walk->rest;
        while (*next == '/')
            next++;
        bool is_last = !*next, slash = *walk->rest == '/';
        dev_t device = walk->flags & NO_XDEV ? place_status(place).st_dev : 0;
        long result = 0;
        if ((place->dots = count_dots(name, length))) {
            if (place->length > 1 && (result = examine_directory(walk)) == 0)
                result = place_access(place, X_OK, AT_EACCESS);
            if (result < 0 || (place->dots == 2 && (result = go_up(walk)) < 0))
                return result;
            continue;
        }
        if ((result = append(place, name, length)) < 0 || (result = examine(walk)) < 0)
            return result;
        place->ends_in_slash = is_last && slash;
        if (place->layer == NOWHERE)
            return is_last && walk->flags & FOR_NAME ? 0 : -ENOENT;
        if (walk->flags & NO_XDEV && S_ISDIR(place->status.st_mode) &&
            place_status(place).st_dev != device)
            return -EXDEV;
        /* Calls that make or remove a name never follow it, not even for a slash. */
        bool keeps_name = is_last && !(walk->flags & FOLLOW) && (!slash || walk->flags & FOR_NAME);
        if (S_ISLNK(place->status.st_mode) && !keeps_name) {
            if ((result = follow(walk, is_last && !slash)) != GO_ON)
                return result;
        } else if (is_last && (!slash || walk->flags & FOR_NAME)) {
            return 0;
        } else if (!S_ISDIR(place->status.st_mode)) {
            return -ENOTDIR;
        } else if (place->zone == ZONE_CLOSED_DIRECTORY && !is_last) {
            return -EACCES;
        } else if (is_last) {
            return 0;
        }
    }
}

static bool is_kernels_path(const char *path) {
    return after(path, terms->workspace) ||
           (terms->settings & SETTING_PINNED && after(path, terms->pin));
}

static void reset(struct place *place) {
    place->path[0] = '/';
    cut(place, 1);
    place->on_host = place->deleted = place->parent_upper = place->is_magic = false;
    place->layer = NOWHERE;
    place->dots = 0;
    place->shortcut.path = NULL;
}

/* Not inlined, so that a direct lookup touches none of this stack: a new process pays for each
 * page. */
__attribute__((noinline)) static long walk_from(struct place *place, int directory,
                                                const char *path, enum lookup flags) {
    char start[PATH_MAX];
    struct walk walk;
    bool is_confined = flags & (BENEATH | IN_ROOT), in_workspace;
    long result = 0;
    start[0] = 0;
    if ((*path != '/' || is_confined) &&
        (result = directory_path(directory, start, &in_workspace)) < 0)
        return result;
    walk.place = place;
    walk.flags = flags;
    walk.links = 0;
    walk.is_plain = true;
    walk.host_lacks = false;
    walk.floor = walk.upper_end = walk.host_end = 1;
    walk.rest = walk.pending + sizeof walk.pending - 1;
    *walk.rest = 0;
    reset(place);
    if (flags & (NO_XDEV | BENEATH | IN_ROOT) && start[0]) {
        /* The way to the starting directory is not the caller's concern. */
        walk.flags = FOLLOW;
        push(&walk, "/");
        push(&walk, start);
        if ((result = walk_on(&walk)) < 0)
            return result;
        walk.flags = flags;
        walk.floor = is_confined ? place->length : 1;
        walk.rest += strlen(walk.rest);
        push(&walk, path);
        return walk_on(&walk);
    }
    push(&walk, path);
    if (start[0]) {
        push(&walk, "/");
        push(&walk, start);
    } else if (is_kernels_path(path)) { /* as read in /proc/self/maps */
        path_to_guest(walk.rest);
    }
    place->ends_in_slash = walk.rest[strlen(walk.rest) - 1] == '/';
    if (flags & NO_XDEV)
        examine_directory(&walk);
    return walk_on(&walk);
}

long place_find(struct place *place, int directory, const char *path, enum lookup flags) {
    if (!*path) {
        if (!(flags & EMPTY_PATH))
            return -ENOENT;
        if (directory != AT_FDCWD && (is_own(directory) || sys(fcntl, directory, F_GETFD) < 0))
            return -EBADF;
        char link[48];
        put_number(put_text(link, "/proc/thread-self/fd/"), (unsigned)directory, 10);
        return place_find(place, AT_FDCWD, directory == AT_FDCWD ? "." : link, flags | FOLLOW);
    }
    if (*path == '/' && flags & BENEATH)
        return -EXDEV;
    if ((*path != '/' || flags & IN_ROOT) && is_own(directory))
        return -EBADF;
    place->era = recall_refresh();
    place->opened = -1;
    if (flags & (NO_XDEV | BENEATH | IN_ROOT) || is_kernels_path(path))
        return walk_from(place, directory, path, flags);
    reset(place);
    bool in_workspace = false;
    long result = *path == '/' ? 0 : directory_path(directory, place->path, &in_workspace);
    if (result < 0)
        return result;
    place->length = strlen(place->path);
    result =
        find_directly(place, *path == '/' || in_workspace ? NO_DIRECTORY : directory, path, flags);
    return result == GO_ON ? walk_from(place, directory, path, flags) : result;
}

long place_find_guest(struct place *place, int directory, long address, enum lookup flags) {
    char path[PATH_MAX];
    path[0] = 0;
    long result = address || !(flags & EMPTY_PATH) ? guest_string(path, address, sizeof path) : 0;
    return result < 0 ? result : place_find(place, directory, path, flags);
}
