/* Making, removing and renaming names. */
#include <linux/fs.h>

#include "../handlers.h"
#include "place.h"

/* Like a mount point, an --rw or --tmpfs path keeps its name, which lies in another zone. */
static bool is_fixed(const struct place *place) {
    bool is_mounted = place->zone == ZONE_DIRECT || place->zone == ZONE_PRIVATE;
    return is_closed(place) ||
           (is_mounted && zone_of(place->path, parent_length(place)) != place->zone);
}

/* The supervisor acts with its own rights, so the guest's are checked here first. */
static long may_change_directory(const struct place *place) {
    char path[PATH_MAX];
    size_t length = parent_length(place);
    memcpy(path, place->path, length);
    path[length] = 0;
    struct place directory;
    long result = place_find(&directory, AT_FDCWD, path, 0);
    if (result < 0 || (result = place_access_directory(&directory, W_OK | X_OK)) < 0)
        return result;
    struct stat above = place_status(&directory);
    if (place->layer == NOWHERE || !(above.st_mode & S_ISVTX))
        return 0;
    uid_t user = sys(geteuid);
    return user == 0 || user == above.st_uid || user == place_status(place).st_uid ? 0 : -EPERM;
}

static long ensure_parent(struct place *place) {
    if (place->parent_upper || !is_layered(place->zone))
        return 0;
    long result = may_change_directory(place);
    if (result < 0)
        return result;
    char path[PATH_MAX];
    size_t length = parent_length(place);
    memcpy(path, place->path, length);
    path[length] = 0;
    return broker_ask((struct request){ASK_COPY_UP, path});
}

static struct real where_to_make(struct place *place) {
    if (!is_layered(place->zone))
        return place_real(place);
    tree_expect(place->path);
    return place_upper(place);
}

/* The whiteout must give way in one step, or the host's file would show for a moment. So the
 * entry is made elsewhere, and the supervisor puts it in place. */
static long create_over_whiteout(struct place *place, maker *make, void *details,
                                 bool gives_descriptor) {
    static uint64_t made;
    char spare[80], *name = put_text(spare, "work/spare/");
    char *end = put_text(put_number(name, sys(gettid), 10), "-");
    put_number(end, __atomic_add_fetch(&made, 1, __ATOMIC_RELAXED) ^ __builtin_ia32_rdtsc() << 16,
               16);
    long result = may_change_directory(place);
    if (result < 0 || (result = make((struct real){own(OWN_WORKSPACE), spare}, details)) < 0)
        return result;
    long placed = broker_ask((struct request){ASK_PLACE, name, place->path});
    if (placed < 0 && gives_descriptor)
        sys(close, result);
    return placed < 0 ? placed : result;
}

long place_create(struct place *place, maker *make, void *details, bool gives_descriptor) {
    if (place->layer != NOWHERE)
        return -EEXIST;
    if (is_read_only(place->zone) || place->zone == ZONE_ABSENT)
        return -EROFS;
    if (place->zone == ZONE_SYSTEM || is_fixed(place))
        return after(place->path, "/proc/") ? -ENOENT : -EACCES;
    if (place->deleted)
        return create_over_whiteout(place, make, details, gives_descriptor);
    long result = ensure_parent(place);
    return result < 0 ? result : make(where_to_make(place), details);
}

static long create(int directory, long address, bool is_directory, maker *make, void *details) {
    struct place place;
    long result = place_find_guest(&place, directory, address, FOR_NAME);
    if (result < 0)
        return result;
    if (place.layer == NOWHERE && place.ends_in_slash && !is_directory)
        return -ENOENT;
    return place_create(&place, make, details, false);
}

static long make_directory(struct real where, void *mode) {
    return sys(mkdirat, where.directory, where.path, *(mode_t *)mode);
}

long on_mkdir(int directory, long path, mode_t mode) {
    return create(directory, path, true, make_directory, &mode);
}

static long make_node(struct real where, void *mode) {
    return sys(mknodat, where.directory, where.path, *(mode_t *)mode, 0);
}

long on_mknod(int directory, long path, mode_t mode) {
    return S_ISCHR(mode) || S_ISBLK(mode) ? -EPERM
                                          : create(directory, path, false, make_node, &mode);
}

static long make_symlink(struct real where, void *target) {
    return sys(symlinkat, target, where.directory, where.path);
}

long on_symlink(long address, int directory, long path) {
    char target[PATH_MAX];
    long length = guest_string(target, address, sizeof target);
    if (length <= 0)
        return length ?: -ENOENT;
    return strcmp(target, terms->whiteout) ? create(directory, path, false, make_symlink, target)
                                           : -EINVAL;
}

static long make_link(struct real where, void *details) {
    struct place *old = details;
    struct real real = place_real(old);
    return sys(linkat, real.directory, real.path, where.directory, where.path,
               old->is_magic ? AT_SYMLINK_FOLLOW : 0);
}

/* Zones are as mounts: no link or rename leads from one into another. */
static bool is_same_mount(const struct place *one, const struct place *other) {
    if (is_layered(one->zone) && is_layered(other->zone))
        return is_read_only(one->zone) == is_read_only(other->zone);
    return one->zone == other->zone;
}

/* The kernel follows such a link to the open file itself, which may be the host's. */
static bool is_on_same_side(const struct place *magic, const struct place *new) {
    char target[PATH_MAX];
    long length = sys(readlink, magic->path, target, sizeof target - 1);
    if (length <= 0)
        return false;
    target[length] = 0;
    if (path_to_guest(target))
        return new->zone != ZONE_DIRECT;
    return new->zone == ZONE_DIRECT && zone_of(target, length) == ZONE_DIRECT;
}

long on_link(int old_directory, long old_path, int new_directory, long new_path, int flags) {
    if (flags & ~(AT_SYMLINK_FOLLOW | AT_EMPTY_PATH))
        return -EINVAL;
    enum lookup lookup =
        (flags & AT_SYMLINK_FOLLOW ? FOLLOW : 0) | (flags & AT_EMPTY_PATH ? EMPTY_PATH : 0);
    struct place old, new;
    long result = place_find_guest(&old, old_directory, old_path, lookup | FOR_CHANGE);
    if (result < 0 || (result = place_find_guest(&new, new_directory, new_path, FOR_NAME)) < 0)
        return result;
    if (new.layer != NOWHERE || new.ends_in_slash)
        return new.layer != NOWHERE ? -EEXIST : -ENOENT;
    if (is_read_only(new.zone))
        return -EROFS;
    if (!(old.is_magic ? is_on_same_side : is_same_mount)(&old, &new))
        return -EXDEV;
    if (S_ISDIR(old.status.st_mode))
        return may_change_directory(&new) ?: -EPERM;
    if (old.layer == HOST && old.zone == ZONE_COW) {
        uid_t user = sys(geteuid);
        if (user != 0 && user != old.status.st_uid &&
            place_access(&old, R_OK | W_OK, AT_EACCESS) < 0)
            return -EPERM;
        if ((result = place_copy_up(&old, false)) < 0)
            return result;
    }
    result = place_create(&new, make_link, &old, false);
    /* Landlock's first ABI refuses every link between directories. */
    if (result == -EXDEV && old.layer == UPPER && (result = may_change_directory(&new)) == 0)
        result = broker_ask((struct request){ASK_LINK, old.path, new.path});
    return result;
}

static bool is_private(const struct place *place) {
    return !is_layered(place->zone) || (!place->on_host && !place->deleted);
}

long on_unlink(int directory, long address, int flags) {
    struct place place;
    long result =
        flags & ~AT_REMOVEDIR ? -EINVAL : place_find_guest(&place, directory, address, FOR_NAME);
    if (result < 0)
        return result;
    if (place.dots || place.length == 1)
        return !flags ? -EISDIR : place.dots == 2 ? -ENOTEMPTY : place.dots ? -EINVAL : -EBUSY;
    if (is_read_only(place.zone))
        return -EROFS;
    if (place.layer == NOWHERE)
        return -ENOENT;
    if (place.ends_in_slash && !flags)
        return S_ISDIR(place.status.st_mode) ? -EISDIR : -ENOTDIR;
    if (is_fixed(&place))
        return -EBUSY;
    if (place.zone == ZONE_SYSTEM)
        return -EACCES;
    if (is_private(&place)) {
        struct real real = place_real(&place);
        recall_begin_change(flags);
        result = sys(unlinkat, real.directory, real.path, flags);
        recall_end_change(flags);
        if (result == 0)
            identity_retire(&place.status);
        /* It may hold nothing but whiteouts, if the host's directory has gone since. */
        if (result != -ENOTEMPTY || !is_layered(place.zone))
            return result;
    }
    return may_change_directory(&place)
               ?: broker_ask((struct request){ASK_REMOVE, place.path, .numbers = {flags != 0}});
}

static bool is_below(const struct place *inner, const struct place *outer) {
    return inner->length > outer->length &&
           is_within(inner->path, inner->length, outer->path, outer->length);
}

/* The checks that the kernel makes before it looks at permissions, in its order. */
static long check_rename(const struct place *old, const struct place *new, unsigned flags) {
    bool exchanges = flags & RENAME_EXCHANGE;
    if (!is_same_mount(old, new) && !is_closed(old) && !is_closed(new))
        return -EXDEV;
    if (old->dots || old->length == 1)
        return -EBUSY;
    if (new->dots || new->length == 1)
        return flags & RENAME_NOREPLACE ? -EEXIST : -EBUSY;
    if (is_read_only(old->zone))
        return -EROFS;
    if (old->layer == NOWHERE || (exchanges && new->layer == NOWHERE))
        return -ENOENT;
    if (flags & RENAME_NOREPLACE && new->layer != NOWHERE)
        return -EEXIST;
    if (exchanges && new->ends_in_slash && !S_ISDIR(new->status.st_mode))
        return -ENOTDIR;
    if (!S_ISDIR(old->status.st_mode) && (old->ends_in_slash || (new->ends_in_slash && !exchanges)))
        return -ENOTDIR;
    if (is_below(new, old) || is_below(old, new))
        return is_below(new, old) || exchanges ? -EINVAL : -ENOTEMPTY;
    if (holds_live_rule(old->path, old->length) ||
        (exchanges && holds_live_rule(new->path, new->length)))
        return -EBUSY;
    return is_fixed(old) || is_fixed(new) ? -EBUSY : old->zone == ZONE_SYSTEM ? -EACCES : 0;
}

static long may_rename(struct place *old, struct place *new, bool exchanges) {
    long result = may_change_directory(old) ?: may_change_directory(new);
    bool is_directory = S_ISDIR(old->status.st_mode);
    bool onto_directory = new->layer != NOWHERE && S_ISDIR(new->status.st_mode);
    if (result == 0 && !exchanges && new->layer != NOWHERE && is_directory != onto_directory)
        return is_directory ? -ENOTDIR : -EISDIR;
    size_t length = parent_length(old);
    if (result < 0 || (length == parent_length(new) && !memcmp(old->path, new->path, length)))
        return result;
    /* A directory that gets a new parent has its .. rewritten. */
    result = is_directory ? place_access(old, W_OK, AT_EACCESS) : 0;
    return result == 0 && exchanges && onto_directory ? place_access(new, W_OK, AT_EACCESS)
                                                      : result;
}

/* The supervisor changes the tree in several steps, and waits for the renames that are counted
 * here. Returns -EXDEV, as the kernel may, to leave this one to the supervisor. */
static long rename_alone(struct place *old, struct place *new, unsigned flags, uint64_t changes) {
    struct real from = place_real(old), to = where_to_make(new);
    bool moves_directory = S_ISDIR(old->status.st_mode) || flags == RENAME_EXCHANGE;
    long result = -EXDEV;
    recall_begin_change(moves_directory);
    __atomic_add_fetch(&shared->renaming, 1, __ATOMIC_SEQ_CST);
    if (!is_layered(old->zone) ||
        (changes % 2 == 0 && changes == __atomic_load_n(&shared->changes, __ATOMIC_SEQ_CST)))
        result = sys(renameat2, from.directory, from.path, to.directory, to.path, flags);
    __atomic_sub_fetch(&shared->renaming, 1, __ATOMIC_SEQ_CST);
    recall_end_change(moves_directory);
    return result;
}

long on_rename(int old_directory, long old_path, int new_directory, long new_path, unsigned flags) {
    if (flags > RENAME_EXCHANGE)
        return -EINVAL;
    struct place old, new;
    uint64_t changes = __atomic_load_n(&shared->changes, __ATOMIC_SEQ_CST);
    long result = place_find_guest(&old, old_directory, old_path, FOR_NAME);
    if (result < 0 || (result = place_find_guest(&new, new_directory, new_path, FOR_NAME)) < 0 ||
        (result = check_rename(&old, &new, flags)) < 0)
        return result;
    if (new.layer == old.layer && new.status.st_ino == old.status.st_ino &&
        new.status.st_dev == old.status.st_dev)
        return 0;
    if (is_private(&old) && is_private(&new)) {
        if ((result = ensure_parent(&new)) < 0)
            return result;
        result = rename_alone(&old, &new, flags, changes);
        if (result == 0 && new.layer == UPPER && flags != RENAME_EXCHANGE)
            identity_retire(&new.status);
        /* As in `on_link` and `on_unlink`. */
        if ((result != -EXDEV && result != -ENOTEMPTY) || !is_layered(old.zone))
            return result;
    }
    return may_rename(&old, &new, flags == RENAME_EXCHANGE)
               ?: broker_ask((struct request){ASK_RENAME, old.path, new.path, .numbers = {flags}});
}
