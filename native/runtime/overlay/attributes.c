/* Modes, owners, times and extended attributes.
 *
 * Landlock has no say over these, so seccomp refuses the calls that change them. The supervisor
 * makes the change instead, on a descriptor that it has found to be the guest's to change. */
#include <sys/time.h>

#include "../handlers.h"
#include "overlay.h"

enum { KNOWN_FLAGS = AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH };

enum right { OWNER, OWNER_OR_WRITER, WRITER, ANYONE };

static bool is_usable(int fd) {
    long flags = is_own(fd) ? -EBADF : sys(fcntl, fd, F_GETFL);
    return flags >= 0 && !(flags & O_PATH);
}

static long check_right(const struct stat *status, struct dentry *dentry, enum right right) {
    uid_t user = sys(geteuid);
    if (right == ANYONE || (right != WRITER && (user == 0 || user == status->st_uid)))
        return 0;
    return right == OWNER ? -EPERM : dentry ? dentry_access(dentry, W_OK, AT_EACCESS) : 0;
}

static long change_dentry(struct dentry *dentry, int *fd, enum right right,
                          struct request request) {
    if (is_read_only(dentry->zone) || is_closed(dentry))
        return -EROFS;
    struct stat status = dentry_stat(dentry);
    long result = check_right(&status, dentry, right);
    if (result == 0 && fd)
        result = descriptor_promote(*fd, dentry);
    else if (result == 0 && dentry->layer == HOST && dentry->zone == ZONE_COW)
        result = dentry_copy_up(dentry, 0);
    if (result < 0 || (result = dentry_open(dentry, O_PATH, 0)) < 0)
        return result;
    int handle = result;
    request.fd = &handle;
    bool may_close_directory = S_ISDIR(status.st_mode) && request.ask != ASK_UTIMENS;
    dcache_begin_change(may_close_directory);
    result = broker_ask(request);
    dcache_end_change(may_close_directory);
    sys(close, handle);
    return result;
}

static long change_descriptor(int fd, enum right right, struct request request) {
    char path[PATH_MAX];
    bool in_workspace = false;
    struct stat status;
    struct dentry dentry;
    long flags = sys(fcntl, fd, F_GETFL);
    if (flags < 0 || sys(fstat, fd, &status) < 0)
        return -EBADF;
    /* What is open for writing is in the tree already, or was given to the guest as it is. */
    if ((flags & O_ACCMODE) == O_RDONLY && descriptor_path(fd, path, &in_workspace) == 0 &&
        (!in_workspace || S_ISDIR(status.st_mode))) {
        long result = path_lookup(&dentry, AT_FDCWD, path, 0);
        return result < 0 ? result : change_dentry(&dentry, &fd, right, request);
    }
    identity_restore(&status);
    request.fd = &fd;
    return check_right(&status, NULL, right) ?: broker_ask(request);
}

static long change(int dirfd, long address, int flags, enum right right, struct request request) {
    if (flags & ~KNOWN_FLAGS)
        return -EINVAL;
    if (address == BY_DESCRIPTOR)
        return is_usable(dirfd) ? change_descriptor(dirfd, right, request) : -EBADF;
    char path[PATH_MAX];
    long result =
        address || !(flags & AT_EMPTY_PATH) ? guest_string(path, address, sizeof path) : 0;
    if (result == 0 && flags & AT_EMPTY_PATH && dirfd != AT_FDCWD)
        return is_own(dirfd) ? -EBADF : change_descriptor(dirfd, right, request);
    struct dentry dentry;
    if (result < 0 || (result = path_lookup(&dentry, dirfd, result ? path : "",
                                            lookup_flags(flags) | FOR_CHANGE)) < 0)
        return result;
    if (request.ask == ASK_CHMOD && S_ISLNK(dentry.status.st_mode))
        return -EOPNOTSUPP;
    return change_dentry(&dentry, NULL, right, request);
}

long on_chmod(int dirfd, long path, mode_t mode, int flags) {
    return change(dirfd, path, flags, OWNER,
                  (struct request){ASK_CHMOD, .numbers = {mode & 07777}});
}

long on_chown(int dirfd, long path, uid_t uid, gid_t gid, int flags) {
    uid_t user = sys(geteuid);
    bool gives_away = uid != (uid_t)-1 && uid != user && user != 0;
    struct request request = {
        ASK_CHOWN, .numbers = {uid == (uid_t)-1 ? -1l : uid, gid == (gid_t)-1 ? -1l : gid}};
    if (gives_away) {
        struct dentry dentry;
        return path == BY_DESCRIPTOR ? -EPERM : guest_path_lookup(&dentry, dirfd, path, lookup_flags(flags)) ?: -EPERM;
    }
    return change(dirfd, path, flags, uid == (uid_t)-1 && gid == (gid_t)-1 ? ANYONE : OWNER,
                  request);
}

static long set_times(int dirfd, long path, const struct timespec times[2], int flags) {
    if (times[0].tv_nsec == UTIME_OMIT && times[1].tv_nsec == UTIME_OMIT)
        return 0;
    if (!path && dirfd != AT_FDCWD && flags)
        return -EINVAL;
    bool now = times[0].tv_nsec == UTIME_NOW && times[1].tv_nsec == UTIME_NOW;
    struct request request = {.ask = ASK_UTIMENS};
    memcpy(request.numbers, times, sizeof request.numbers);
    return change(dirfd, !path && dirfd != AT_FDCWD ? BY_DESCRIPTOR : path, flags,
                  now ? OWNER_OR_WRITER : OWNER, request);
}

long on_utimens(int dirfd, long path, long address, int flags) {
    struct timespec times[2] = {{0, UTIME_NOW}, {0, UTIME_NOW}};
    long result = address ? guest_read(times, address, sizeof times) : 0;
    return result ?: set_times(dirfd, path, times, flags);
}

long on_utimes(int dirfd, long path, long address, bool in_microseconds) {
    long given[4];
    if (!address)
        return on_utimens(dirfd, path, 0, 0);
    if (guest_read(given, address, sizeof given / (in_microseconds ? 1 : 2)) < 0)
        return -EFAULT;
    if (!in_microseconds)
        return set_times(dirfd, path, (struct timespec[]){{given[0], 0}, {given[1], 0}}, 0);
    if ((unsigned long)given[1] >= 1000000 || (unsigned long)given[3] >= 1000000)
        return -EINVAL;
    return set_times(dirfd, path,
                     (struct timespec[]){{given[0], given[1] * 1000}, {given[2], given[3] * 1000}},
                     0);
}

static long change_xattr(int dirfd, long path, int flags, long address, struct request request) {
    char name[XATTR_NAME_MAX + 1];
    long length = guest_string(name, address, sizeof name);
    if (length <= 0)
        return length == -EFAULT ? length : -ERANGE;
    request.path = name;
    return change(dirfd, path, flags, after(name, "user.") ? WRITER : OWNER, request);
}

long on_setxattr(int dirfd, long path, int flags, long name, long value, size_t size, int how) {
    if (size > XATTR_SIZE_MAX)
        return -E2BIG;
    struct request request = {ASK_SETXATTR, .other = size ? (void *)value : NULL, size, {how}};
    return change_xattr(dirfd, path, flags, name, request);
}

long on_removexattr(int dirfd, long path, int flags, long name) {
    return change_xattr(dirfd, path, flags, name, (struct request){.ask = ASK_REMOVEXATTR});
}

long on_getxattr(int dirfd, long address, int flags, const long *name, long out, size_t capacity) {
    struct dentry dentry;
    if (flags & ~KNOWN_FLAGS)
        return -EINVAL;
    if (address == BY_DESCRIPTOR && !is_usable(dirfd))
        return -EBADF;
    long result = address == BY_DESCRIPTOR
                      ? path_lookup(&dentry, dirfd, "", EMPTY_PATH)
                      : guest_path_lookup(&dentry, dirfd, address, lookup_flags(flags));
    if (result < 0)
        return address == BY_DESCRIPTOR ? FORWARD : result;
    if (!is_guests(out, capacity))
        return -EFAULT;
    char path[PATH_MAX + 48];
    real_through_proc(path, dentry_real(&dentry));
    if (name)
        return sys6(dentry.is_magic ? NR_getxattr : NR_lgetxattr, (long)path, *name, out, capacity,
                    0, 0);
    return sys6(dentry.is_magic ? NR_listxattr : NR_llistxattr, (long)path, out, capacity, 0, 0, 0);
}

long on_xattrat(int dirfd, long path, int flags, long name, long more, size_t size, bool sets) {
    struct {
        uint64_t value;
        uint32_t size, how;
    } given;
    if (size != sizeof given)
        return size < sizeof given ? -EINVAL : -E2BIG;
    if (guest_read(&given, more, sizeof given) < 0)
        return -EFAULT;
    if (sets)
        return on_setxattr(dirfd, path, flags, name, given.value, given.size, given.how);
    return given.how ? -EINVAL : on_getxattr(dirfd, path, flags, &name, given.value, given.size);
}
