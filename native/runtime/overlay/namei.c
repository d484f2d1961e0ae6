/* Calls that create, link, unlink and rename. */
#include <linux/fs.h>

#include "../handlers.h"
#include "overlay.h"

/* Like a mount point, an --rw or --tmpfs path keeps its name, which lies in another zone. */
static bool is_fixed(const struct dentry *dentry) {
    bool is_mounted = dentry->zone == ZONE_DIRECT || dentry->zone == ZONE_PRIVATE;
    return is_closed(dentry) ||
           (is_mounted && zone_of(dentry->path, parent_length(dentry)) != dentry->zone);
}

/* The supervisor acts with its own rights, so the guest's are checked here first. */
static long may_change_directory(const struct dentry *dentry) {
    char path[PATH_MAX];
    size_t length = parent_length(dentry);
    memcpy(path, dentry->path, length);
    path[length] = 0;
    struct dentry parent;
    long result = path_lookup(&parent, AT_FDCWD, path, 0);
    if (result < 0 || (result = dentry_access_directory(&parent, W_OK | X_OK)) < 0)
        return result;
    struct stat above = dentry_stat(&parent);
    if (dentry->layer == NO_LAYER || !(above.st_mode & S_ISVTX))
        return 0;
    uid_t user = sys(geteuid);
    return user == 0 || user == above.st_uid || user == dentry_stat(dentry).st_uid ? 0 : -EPERM;
}

static long ensure_parent(struct dentry *dentry) {
    if (dentry->parent_upper || !is_layered(dentry->zone))
        return 0;
    long result = may_change_directory(dentry);
    if (result < 0)
        return result;
    char path[PATH_MAX];
    size_t length = parent_length(dentry);
    memcpy(path, dentry->path, length);
    path[length] = 0;
    return broker_ask((struct request){ASK_COPY_UP, path});
}

static struct real_path where_to_make(struct dentry *dentry) {
    if (!is_layered(dentry->zone))
        return dentry_real(dentry);
    tree_expect(dentry->path);
    return dentry_upper(dentry);
}

/* The whiteout must give way in one step, or the host's file would show for a moment. So the entry
 * is made elsewhere, and the supervisor puts it in place. */
static long create_over_whiteout(struct dentry *dentry, create_function *make, void *details,
                                 bool gives_descriptor) {
    static uint64_t made;
    char spare[80], *name = put_text(spare, "work/spare/");
    char *end = put_text(put_number(name, sys(gettid), 10), "-");
    put_number(end, __atomic_add_fetch(&made, 1, __ATOMIC_RELAXED) ^ __builtin_ia32_rdtsc() << 16,
               16);
    long result = may_change_directory(dentry);
    if (result < 0 || (result = make((struct real_path){own(OWN_WORKSPACE), spare}, details)) < 0)
        return result;
    long load_pages_used = broker_ask((struct request){ASK_REPLACE_WHITEOUT, name, dentry->path});
    if (load_pages_used < 0 && gives_descriptor)
        sys(close, result);
    return load_pages_used < 0 ? load_pages_used : result;
}

long dentry_create(struct dentry *dentry, create_function *make, void *details,
                   bool gives_descriptor) {
    if (dentry->layer != NO_LAYER)
        return -EEXIST;
    if (is_read_only(dentry->zone) || dentry->zone == ZONE_ABSENT)
        return -EROFS;
    if (dentry->zone == ZONE_SYSTEM || is_fixed(dentry))
        return after(dentry->path, "/proc/") ? -ENOENT : -EACCES;
    if (dentry->deleted)
        return create_over_whiteout(dentry, make, details, gives_descriptor);
    long result = ensure_parent(dentry);
    return result < 0 ? result : make(where_to_make(dentry), details);
}

static long create(int dirfd, long address, bool is_directory, create_function *make,
                   void *details) {
    struct dentry dentry;
    long result = guest_path_lookup(&dentry, dirfd, address, FOR_NAME);
    if (result < 0)
        return result;
    if (dentry.layer == NO_LAYER && dentry.ends_in_slash && !is_directory)
        return -ENOENT;
    return dentry_create(&dentry, make, details, false);
}

static long make_directory(struct real_path where, void *mode) {
    return sys(mkdirat, where.dirfd, where.path, *(mode_t *)mode);
}

long on_mkdir(int dirfd, long path, mode_t mode) {
    return create(dirfd, path, true, make_directory, &mode);
}

static long make_node(struct real_path where, void *mode) {
    return sys(mknodat, where.dirfd, where.path, *(mode_t *)mode, 0);
}

long on_mknod(int dirfd, long path, mode_t mode) {
    return S_ISCHR(mode) || S_ISBLK(mode) ? -EPERM : create(dirfd, path, false, make_node, &mode);
}

static long make_symlink(struct real_path where, void *target) {
    return sys(symlinkat, target, where.dirfd, where.path);
}

long on_symlink(long address, int dirfd, long path) {
    char target[PATH_MAX];
    long length = guest_string(target, address, sizeof target);
    if (length <= 0)
        return length ?: -ENOENT;
    return strcmp(target, config->whiteout) ? create(dirfd, path, false, make_symlink, target)
                                            : -EINVAL;
}

static long make_link(struct real_path where, void *details) {
    struct dentry *old = details;
    struct real_path real = dentry_real(old);
    return sys(linkat, real.dirfd, real.path, where.dirfd, where.path,
               old->is_magic ? AT_SYMLINK_FOLLOW : 0);
}

/* Zones are as mounts: no link or rename leads from one into another. */
static bool is_same_mount(const struct dentry *one, const struct dentry *other) {
    if (is_layered(one->zone) && is_layered(other->zone))
        return is_read_only(one->zone) == is_read_only(other->zone);
    return one->zone == other->zone;
}

/* The kernel follows such a link to the open file itself, which may be the host's. */
static bool is_on_same_side(const struct dentry *magic, const struct dentry *new) {
    char target[PATH_MAX];
    long length = sys(readlink, magic->path, target, sizeof target - 1);
    if (length <= 0)
        return false;
    target[length] = 0;
    if (path_to_guest(target))
        return new->zone != ZONE_DIRECT;
    return new->zone == ZONE_DIRECT && zone_of(target, length) == ZONE_DIRECT;
}

long on_link(int old_dirfd, long old_path, int new_dirfd, long new_path, int flags) {
    if (flags & ~(AT_SYMLINK_FOLLOW | AT_EMPTY_PATH))
        return -EINVAL;
    enum lookup lookup =
        (flags & AT_SYMLINK_FOLLOW ? FOLLOW : 0) | (flags & AT_EMPTY_PATH ? EMPTY_PATH : 0);
    struct dentry old, new;
    long result = guest_path_lookup(&old, old_dirfd, old_path, lookup | FOR_CHANGE);
    if (result < 0 || (result = guest_path_lookup(&new, new_dirfd, new_path, FOR_NAME)) < 0)
        return result;
    if (new.layer != NO_LAYER || new.ends_in_slash)
        return new.layer != NO_LAYER ? -EEXIST : -ENOENT;
    if (is_read_only(new.zone))
        return -EROFS;
    if (!(old.is_magic ? is_on_same_side : is_same_mount)(&old, &new))
        return -EXDEV;
    if (S_ISDIR(old.status.st_mode))
        return may_change_directory(&new) ?: -EPERM;
    if (old.layer == HOST && old.zone == ZONE_COW) {
        uid_t user = sys(geteuid);
        if (user != 0 && user != old.status.st_uid &&
            dentry_access(&old, R_OK | W_OK, AT_EACCESS) < 0)
            return -EPERM;
        if ((result = dentry_copy_up(&old, 0)) < 0)
            return result;
    }
    result = dentry_create(&new, make_link, &old, false);
    /* Landlock's first ABI refuses every link between directories. */
    if (result == -EXDEV && old.layer == UPPER && (result = may_change_directory(&new)) == 0)
        result = broker_ask((struct request){ASK_LINK, old.path, new.path});
    return result;
}

static bool is_private(const struct dentry *dentry) {
    return !is_layered(dentry->zone) || (!dentry->on_host && !dentry->deleted);
}

long on_unlink(int dirfd, long address, int flags) {
    struct dentry dentry;
    long result =
        flags & ~AT_REMOVEDIR ? -EINVAL : guest_path_lookup(&dentry, dirfd, address, FOR_NAME);
    if (result < 0)
        return result;
    if (dentry.dots || dentry.length == 1)
        return !flags ? -EISDIR : dentry.dots == 2 ? -ENOTEMPTY : dentry.dots ? -EINVAL : -EBUSY;
    if (is_read_only(dentry.zone))
        return -EROFS;
    if (dentry.layer == NO_LAYER)
        return -ENOENT;
    if (dentry.ends_in_slash && !flags)
        return S_ISDIR(dentry.status.st_mode) ? -EISDIR : -ENOTDIR;
    if (is_fixed(&dentry))
        return -EBUSY;
    if (dentry.zone == ZONE_SYSTEM)
        return -EACCES;
    if (is_private(&dentry)) {
        struct real_path real = dentry_real(&dentry);
        dcache_begin_change(flags);
        result = sys(unlinkat, real.dirfd, real.path, flags);
        dcache_end_change(flags);
        if (result == 0)
            identity_retire(&dentry.status);
        /* It may hold nothing but whiteouts, if the host's directory has gone since. */
        if (result != -ENOTEMPTY || !is_layered(dentry.zone))
            return result;
    }
    return may_change_directory(&dentry)
               ?: broker_ask((struct request){ASK_REMOVE, dentry.path, .numbers = {flags != 0}});
}

static bool is_below(const struct dentry *inner, const struct dentry *outer) {
    return inner->length > outer->length &&
           is_within(inner->path, inner->length, outer->path, outer->length);
}

/* The checks that the kernel makes before it looks at permissions, in its order. */
static long check_rename(const struct dentry *old, const struct dentry *new, unsigned flags) {
    bool exchanges = flags & RENAME_EXCHANGE;
    if (!is_same_mount(old, new) && !is_closed(old) && !is_closed(new))
        return -EXDEV;
    if (old->dots || old->length == 1)
        return -EBUSY;
    if (new->dots || new->length == 1)
        return flags & RENAME_NOREPLACE ? -EEXIST : -EBUSY;
    if (is_read_only(old->zone))
        return -EROFS;
    if (old->layer == NO_LAYER || (exchanges && new->layer == NO_LAYER))
        return -ENOENT;
    if (flags & RENAME_NOREPLACE && new->layer != NO_LAYER)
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

static long may_rename(struct dentry *old, struct dentry *new, bool exchanges) {
    long result = may_change_directory(old) ?: may_change_directory(new);
    bool is_directory = S_ISDIR(old->status.st_mode);
    bool onto_directory = new->layer != NO_LAYER && S_ISDIR(new->status.st_mode);
    if (result == 0 && !exchanges && new->layer != NO_LAYER && is_directory != onto_directory)
        return is_directory ? -ENOTDIR : -EISDIR;
    size_t length = parent_length(old);
    if (result < 0 || (length == parent_length(new) && !memcmp(old->path, new->path, length)))
        return result;
    /* A directory that gets a new parent has its .. rewritten. */
    result = is_directory ? dentry_access(old, W_OK, AT_EACCESS) : 0;
    return result == 0 && exchanges && onto_directory ? dentry_access(new, W_OK, AT_EACCESS)
                                                      : result;
}

/* The supervisor changes the tree in several steps, and waits for the renames that are counted
 * here. Returns -EXDEV, as the kernel may, to leave this one to the supervisor. */
static long rename_directly(struct dentry *old, struct dentry *new, unsigned flags,
                            uint64_t changes) {
    struct real_path from = dentry_real(old), to = where_to_make(new);
    bool moves_directory = S_ISDIR(old->status.st_mode) || flags == RENAME_EXCHANGE;
    long result = -EXDEV;
    dcache_begin_change(moves_directory);
    __atomic_add_fetch(&shared->renaming, 1, __ATOMIC_SEQ_CST);
    if (!is_layered(old->zone) ||
        (changes % 2 == 0 && changes == __atomic_load_n(&shared->changes, __ATOMIC_SEQ_CST)))
        result = sys(renameat2, from.dirfd, from.path, to.dirfd, to.path, flags);
    __atomic_sub_fetch(&shared->renaming, 1, __ATOMIC_SEQ_CST);
    dcache_end_change(moves_directory);
    return result;
}

long on_rename(int old_dirfd, long old_path, int new_dirfd, long new_path, unsigned flags) {
    if (flags > RENAME_EXCHANGE)
        return -EINVAL;
    struct dentry old, new;
    uint64_t changes = __atomic_load_n(&shared->changes, __ATOMIC_SEQ_CST);
    long result = guest_path_lookup(&old, old_dirfd, old_path, FOR_NAME);
    if (result < 0 || (result = guest_path_lookup(&new, new_dirfd, new_path, FOR_NAME)) < 0 ||
        (result = check_rename(&old, &new, flags)) < 0)
        return result;
    if (new.layer == old.layer && new.status.st_ino == old.status.st_ino &&
        new.status.st_dev == old.status.st_dev)
        return 0;
    if (is_private(&old) && is_private(&new)) {
        if ((result = ensure_parent(&new)) < 0)
            return result;
        result = rename_directly(&old, &new, flags, changes);
        if (result == 0 && new.layer == UPPER && flags != RENAME_EXCHANGE)
            identity_retire(&new.status);
        /* As in `on_link` and `on_unlink`. */
        if ((result != -EXDEV && result != -ENOTEMPTY) || !is_layered(old.zone))
            return result;
    }
    return may_rename(&old, &new, flags == RENAME_EXCHANGE)
               ?: broker_ask((struct request){ASK_RENAME, old.path, new.path, .numbers = {flags}});
}
