/* Modes, owners, times and extended attributes.
 *
 * Landlock has no say over these, so seccomp refuses the calls that change them. The supervisor
 * makes the change instead, on a descriptor that it has found to be the guest's to change. */
#include <sys/time.h>

#include "../handlers.h"
#include "place.h"

enum { KNOWN_FLAGS = AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH };

enum right { OWNER, OWNER_OR_WRITER, WRITER, ANYONE };

static bool is_usable(int fd) {
    long flags = is_own(fd) ? -EBADF : sys(fcntl, fd, F_GETFL);
    return flags >= 0 && !(flags & O_PATH);
}

static long check_right(const struct stat *status, struct place *place, enum right right) {
    uid_t user = sys(geteuid);
    if (right == ANYONE || (right != WRITER && (user == 0 || user == status->st_uid)))
        return 0;
    return right == OWNER ? -EPERM : place ? place_access(place, W_OK, AT_EACCESS) : 0;
}

static long change_place(struct place *place, int *fd, enum right right, struct request request) {
    if (is_read_only(place->zone) || is_closed(place))
        return -EROFS;
    struct stat status = place_status(place);
    long result = check_right(&status, place, right);
    if (result == 0 && fd)
        result = descriptor_promote(*fd, place);
    else if (result == 0 && place->layer == HOST && place->zone == ZONE_COW)
        result = place_copy_up(place, false);
    if (result < 0 || (result = place_open(place, O_PATH, 0)) < 0)
        return result;
    int handle = result;
    request.fd = &handle;
    bool may_close_directory = S_ISDIR(status.st_mode) && request.ask != ASK_UTIMENS;
    recall_begin_change(may_close_directory);
    result = broker_ask(request);
    recall_end_change(may_close_directory);
    sys(close, handle);
    return result;
}

static long change_descriptor(int fd, enum right right, struct request request) {
    char path[PATH_MAX];
    bool in_workspace = false;
    struct stat status;
    struct place place;
    long flags = sys(fcntl, fd, F_GETFL);
    if (flags < 0 || sys(fstat, fd, &status) < 0)
        return -EBADF;
    /* What is open for writing is in the tree already, or was given to the guest as it is. */
    if ((flags & O_ACCMODE) == O_RDONLY && descriptor_path(fd, path, &in_workspace) == 0 &&
        (!in_workspace || S_ISDIR(status.st_mode))) {
        long result = place_find(&place, AT_FDCWD, path, 0);
        return result < 0 ? result : change_place(&place, &fd, right, request);
    }
    identity_restore(&status);
    request.fd = &fd;
    return check_right(&status, NULL, right) ?: broker_ask(request);
}

static long change(int directory, long address, int flags, enum right right,
                   struct request request) {
    if (flags & ~KNOWN_FLAGS)
        return -EINVAL;
    if (address == BY_DESCRIPTOR)
        return is_usable(directory) ? change_descriptor(directory, right, request) : -EBADF;
    char path[PATH_MAX];
    long result =
        address || !(flags & AT_EMPTY_PATH) ? guest_string(path, address, sizeof path) : 0;
    if (result == 0 && flags & AT_EMPTY_PATH && directory != AT_FDCWD)
        return is_own(directory) ? -EBADF : change_descriptor(directory, right, request);
    struct place place;
    if (result < 0 || (result = place_find(&place, directory, result ? path : "",
                                           lookup_flags(flags) | FOR_CHANGE)) < 0)
        return result;
    if (request.ask == ASK_CHMOD && S_ISLNK(place.status.st_mode))
        return -EOPNOTSUPP;
    return change_place(&place, NULL, right, request);
}

long on_chmod(int directory, long path, mode_t mode, int flags) {
    return change(directory, path, flags, OWNER,
                  (struct request){ASK_CHMOD, .numbers = {mode & 07777}});
}

long on_chown(int directory, long path, uid_t uid, gid_t gid, int flags) {
    uid_t user = sys(geteuid);
    bool gives_away = uid != (uid_t)-1 && uid != user && user != 0;
    struct request request = {
        ASK_CHOWN, .numbers = {uid == (uid_t)-1 ? -1l : uid, gid == (gid_t)-1 ? -1l : gid}};
    if (gives_away) {
        struct place place;
        return path == BY_DESCRIPTOR ? -EPERM : place_find_guest(&place, directory, path, lookup_flags(flags)) ?: -EPERM;
    }
    return change(directory, path, flags, uid == (uid_t)-1 && gid == (gid_t)-1 ? ANYONE : OWNER,
                  request);
}

static long set_times(int directory, long path, const struct timespec times[2], int flags) {
    if (times[0].tv_nsec == UTIME_OMIT && times[1].tv_nsec == UTIME_OMIT)
        return 0;
    if (!path && directory != AT_FDCWD && flags)
        return -EINVAL;
    bool now = times[0].tv_nsec == UTIME_NOW && times[1].tv_nsec == UTIME_NOW;
    struct request request = {.ask = ASK_UTIMENS};
    memcpy(request.numbers, times, sizeof request.numbers);
    return change(directory, !path && directory != AT_FDCWD ? BY_DESCRIPTOR : path, flags,
                  now ? OWNER_OR_WRITER : OWNER, request);
}

long on_utimens(int directory, long path, long address, int flags) {
    struct timespec times[2] = {{0, UTIME_NOW}, {0, UTIME_NOW}};
    long result = address ? guest_read(times, address, sizeof times) : 0;
    return result ?: set_times(directory, path, times, flags);
}

long on_utimes(int directory, long path, long address, bool in_microseconds) {
    long given[4];
    if (!address)
        return on_utimens(directory, path, 0, 0);
    if (guest_read(given, address, sizeof given / (in_microseconds ? 1 : 2)) < 0)
        return -EFAULT;
    if (!in_microseconds)
        return set_times(directory, path, (struct timespec[]){{given[0], 0}, {given[1], 0}}, 0);
    if ((unsigned long)given[1] >= 1000000 || (unsigned long)given[3] >= 1000000)
        return -EINVAL;
    return set_times(directory, path,
                     (struct timespec[]){{given[0], given[1] * 1000}, {given[2], given[3] * 1000}},
                     0);
}

static long change_xattr(int directory, long path, int flags, long address,
                         struct request request) {
    char name[XATTR_NAME_MAX + 1];
    long length = guest_string(name, address, sizeof name);
    if (length <= 0)
        return length == -EFAULT ? length : -ERANGE;
    request.path = name;
    return change(directory, path, flags, after(name, "user.") ? WRITER : OWNER, request);
}

long on_setxattr(int directory, long path, int flags, long name, long value, size_t size, int how) {
    if (size > XATTR_SIZE_MAX)
        return -E2BIG;
    struct request request = {ASK_SETXATTR, .other = size ? (void *)value : NULL, size, {how}};
    return change_xattr(directory, path, flags, name, request);
}

long on_removexattr(int directory, long path, int flags, long name) {
    return change_xattr(directory, path, flags, name, (struct request){.ask = ASK_REMOVEXATTR});
}

long on_getxattr(int directory, long address, int flags, const long *name, long out, size_t room) {
    struct place place;
    if (flags & ~KNOWN_FLAGS)
        return -EINVAL;
    if (address == BY_DESCRIPTOR && !is_usable(directory))
        return -EBADF;
    long result = address == BY_DESCRIPTOR
                      ? place_find(&place, directory, "", EMPTY_PATH)
                      : place_find_guest(&place, directory, address, lookup_flags(flags));
    if (result < 0)
        return address == BY_DESCRIPTOR ? FORWARD : result;
    if (!is_guests(out, room))
        return -EFAULT;
    char path[PATH_MAX + 48];
    real_through_proc(path, place_real(&place));
    if (name)
        return sys6(place.is_magic ? NR_getxattr : NR_lgetxattr, (long)path, *name, out, room, 0,
                    0);
    return sys6(place.is_magic ? NR_listxattr : NR_llistxattr, (long)path, out, room, 0, 0, 0);
}

long on_xattrat(int directory, long path, int flags, long name, long more, size_t size, bool sets) {
    struct {
        uint64_t value;
        uint32_t size, how;
    } given;
    if (size != sizeof given)
        return size < sizeof given ? -EINVAL : -E2BIG;
    if (guest_read(&given, more, sizeof given) < 0)
        return -EFAULT;
    if (sets)
        return on_setxattr(directory, path, flags, name, given.value, given.size, given.how);
    return given.how ? -EINVAL
                     : on_getxattr(directory, path, flags, &name, given.value, given.size);
}
