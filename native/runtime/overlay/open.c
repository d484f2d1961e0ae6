/* Opens files, copying them up if they are to be written, and answers the calls on an open file
 * that depend on its layer. */
#include <features.h>
#include <linux/openat2.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>

#include "../handlers.h"
#include "../policy.h"
#include "overlay.h"

enum { MAX_TRIES = 64, TEMPORARY = O_TMPFILE & ~O_DIRECTORY };
enum { LARGE_FILE = 0100000 }; /* which a 64-bit C library defines as 0 */
enum { PLAIN_FLAGS = O_CLOEXEC | O_DIRECTORY | O_NOCTTY | O_NOFOLLOW | O_NONBLOCK | LARGE_FILE };

static bool needs_copy_up(const struct dentry *dentry) {
    return dentry->layer == HOST && dentry->zone == ZONE_COW;
}

/* Landlock grants whole directories, so near a hidden path it refuses some that are not hidden. It
 * also refuses every terminal but the caller's. The supervisor knows better. */
static long open_by_broker(struct dentry *dentry, int flags) {
    char target[PATH_MAX];
    const char *path =
        dentry->is_magic && dentry_read_link(dentry, target) > 0 ? target : dentry->path;
    long fd = broker_ask((struct request){ASK_OPEN, path, .numbers = {flags}});
    if (fd >= 0 && !(flags & O_NOCTTY) && after(path, "/dev/pts/") && sys(getsid, 0) == sys(getpid))
        sys(ioctl, fd, TIOCSCTTY, 0);
    return fd < 0 ? fd : descriptor_lower(fd, flags & O_CLOEXEC);
}

static long open_real(struct call *call, struct dentry *dentry, int flags, mode_t mode) {
    struct real_path real = dentry_real(dentry);
    int real_flags = dentry->is_magic ? flags : flags | O_NOFOLLOW;
    bool may_wait = S_ISFIFO(dentry->status.st_mode) && !(flags & (O_NONBLOCK | O_PATH));
    long fd = call && may_wait ? signals_wait(call, NR_openat, real.dirfd, (long)real.path,
                                              real_flags, mode, 0, 0)
                               : sys(openat, real.dirfd, real.path, real_flags, mode);
    int needed = (flags & O_ACCMODE) == O_RDONLY ? R_OK : W_OK;
    if (fd == -EACCES && dentry->layer == HOST && dentry_access(dentry, needed, AT_EACCESS) == 0)
        return open_by_broker(dentry, flags);
    return fd;
}

long dentry_open(struct dentry *dentry, int flags, mode_t mode) {
    return open_real(NULL, dentry, flags | O_CLOEXEC, mode);
}

struct opening {
    int flags;
    mode_t mode;
};

static long make_file(struct real_path where, void *details) {
    const struct opening *how = details;
    return sys(openat, where.dirfd, where.path, how->flags | O_EXCL, how->mode);
}

static long open_existing(struct call *call, struct dentry *dentry, int flags, mode_t mode) {
    mode_t type = dentry->status.st_mode & S_IFMT;
    bool writes = (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC;
    if (flags & O_DIRECTORY && type != S_IFDIR)
        return -ENOTDIR;
    if (flags & O_PATH)
        return open_real(call, dentry, flags, 0);
    if (type == S_IFLNK)
        return -ELOOP;
    if (type == S_IFDIR && (flags & O_CREAT || (writes && !(flags & TEMPORARY))))
        return -EISDIR;
    if (dentry->ends_in_slash && type != S_IFDIR)
        return flags & O_CREAT ? -EISDIR : -ENOTDIR;
    if (is_closed(dentry))
        return -EACCES;
    /* That includes /proc/self/mem, through which the kernel would write past any protection. */
    if (dentry->zone == ZONE_SYSTEM && writes && !dentry->is_magic && !after(dentry->path, "/dev/"))
        return -EACCES;
    if (config->settings & SETTING_NO_LANDLOCK && type == S_IFCHR && after(dentry->path, "/dev/pt"))
        return open_by_broker(dentry, flags);
    if (is_read_only(dentry->zone) && (writes || type == S_IFIFO) &&
        !(dentry->layer == UPPER && type == S_IFIFO))
        return -EROFS;
    if ((type == S_IFCHR || type == S_IFBLK) && !dentry->is_magic && !after(dentry->path, "/dev/"))
        return -EACCES;
    /* A FIFO is copied too, since the host's would lead to the host's processes. */
    if (needs_copy_up(dentry) && type != S_IFSOCK && (writes || type == S_IFIFO)) {
        int needed =
            (writes ? W_OK : 0) | ((flags & O_ACCMODE) != O_WRONLY && type != S_IFDIR ? R_OK : 0);
        long result = dentry_access(dentry, needed, AT_EACCESS);
        if (result < 0 || (result = dentry_copy_up(dentry, flags)) < 0)
            return result;
    }
    return open_real(call, dentry, flags & ~O_CREAT, mode);
}

static long open_path(struct call *call, int dirfd, const char *path, int flags, mode_t mode,
                      enum lookup lookup) {
    if (flags & O_PATH)
        flags &= O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
    if (flags & O_CREAT && flags & O_DIRECTORY)
        return -EINVAL;
    bool exclusive = flags & O_CREAT && flags & O_EXCL;
    lookup |= flags & O_NOFOLLOW || exclusive ? 0 : FOLLOW;
    lookup |= FOR_OPEN | (flags & O_CREAT ? FOR_NAME : 0);
    lookup |= (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC ? FOR_CHANGE : 0;
    struct dentry dentry;
    dentry.zone = ZONE_COW;
    dentry.open_flags = flags;
    lookup |= flags & ~PLAIN_FLAGS ? 0 : OPEN_IF_PLAIN;
    long result;
    /* Another process can make or remove the file between the lookup and the open. */
    for (int tries = 0;; tries++) {
        if ((result = path_lookup(&dentry, dirfd, path, lookup)) < 0)
            break;
        if (flags & O_CREAT && dentry.ends_in_slash)
            return -EISDIR;
        bool raced;
        if (dentry.opened >= 0) {
            result = dentry.opened;
            break;
        } else if (dentry.layer == NO_LAYER) {
            result = dentry_create(&dentry, make_file, &(struct opening){flags, mode}, true);
            raced = result == -EEXIST && !exclusive;
        } else if (exclusive) {
            return -EEXIST;
        } else {
            result = open_existing(call, &dentry, flags, mode);
            raced = !S_ISLNK(dentry.status.st_mode) && (result == -ENOENT || result == -ELOOP);
        }
        if (!raced || tries == MAX_TRIES)
            break;
    }
    if (result >= 0 && dentry.layer != NO_LAYER && S_ISDIR(dentry.status.st_mode) &&
        is_layered(dentry.zone) && !(flags & TEMPORARY))
        dcache_add_opened(result, dentry.path, dentry.layer == UPPER, dentry.generation);
    if (flags & O_TRUNC)
        count_remapping();
    if (result == -EACCES && is_closed(&dentry))
        policy_report_hidden(dentry.path);
    return result;
}

long on_open(struct call *call, int dirfd, long address, int flags, mode_t mode, uint64_t resolve) {
    char path[PATH_MAX];
    long result = guest_string(path, address, sizeof path);
    if (result < 0)
        return result;
    return audit_open(dirfd, path, flags) ?: open_path(call, dirfd, path, flags, mode, resolve);
}

long on_openat2(struct call *call, int dirfd, long path, long address, size_t size) {
    union {
        struct open_how how;
        char bytes[PAGE];
    } given;
    struct open_how *how = &given.how;
    if (size < sizeof *how || size > PAGE)
        return size > PAGE ? -E2BIG : -EINVAL;
    if (guest_read(&given, address, size) < 0)
        return -EFAULT;
    for (size_t i = sizeof *how; i < size; i++)
        if (given.bytes[i])
            return -E2BIG;
    bool creates = how->flags & (O_CREAT | TEMPORARY);
    if (how->flags >> 23 || how->resolve >= 2 * CACHED || how->mode & ~(creates ? 07777ul : 0) ||
        (how->resolve & BENEATH && how->resolve & IN_ROOT) ||
        (how->flags & O_PATH && how->flags & ~(O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)))
        return -EINVAL;
    return how->resolve & CACHED ? -EAGAIN
                                 : on_open(call, dirfd, path, how->flags, how->mode, how->resolve);
}

/* Before Landlock's ABI 3, seccomp has to refuse truncate(2) itself. */
long on_truncate(long address, off_t length) {
    struct dentry dentry;
    long fd =
        length < 0 ? -EINVAL : guest_path_lookup(&dentry, AT_FDCWD, address, FOLLOW | FOR_CHANGE);
    if (fd < 0)
        return fd;
    if (!S_ISREG(dentry.status.st_mode))
        return S_ISDIR(dentry.status.st_mode) ? -EISDIR : -EINVAL;
    count_remapping();
    char path[PATH_MAX + 48];
    /* Closing a descriptor, as the long way does, releases the caller's locks on the file. */
    if (dentry.layer == UPPER && dentry.zone == ZONE_COW &&
        (fd = sys(truncate, real_through_proc(path, dentry_real(&dentry)), length)) != -ENOSYS)
        return fd;
    if ((fd = open_existing(NULL, &dentry, O_WRONLY | O_CLOEXEC, 0)) < 0)
        return fd;
    long result = sys(ftruncate, fd, length);
    sys(close, fd);
    return result;
}

long descriptor_promote(int fd, struct dentry *dentry) {
    struct stat held;
    sys(fstat, fd, &held);
    if (S_ISREG(held.st_mode) && held.st_ino != dentry_stat(dentry).st_ino)
        return -ENOENT; /* Another file has taken its name. */
    long result = needs_copy_up(dentry) ? dentry_copy_up(dentry, 0) : 0;
    long flags = sys(fcntl, fd, F_GETFL);
    if (result < 0 || !S_ISREG(dentry->status.st_mode) || flags & O_PATH)
        return result;
    long copy = dentry_open(dentry, flags, 0);
    if (copy >= 0) {
        long offset = sys(lseek, fd, 0, SEEK_CUR), closes = sys(fcntl, fd, F_GETFD) & FD_CLOEXEC;
        sys(lseek, copy, offset, SEEK_SET);
        sys(dup3, copy, fd, closes ? O_CLOEXEC : 0);
        sys(close, copy);
    }
    return 0;
}

/* Guests that opened a file before and after its copy-up hold different files. A lock on the host's
 * is taken there, and one on the copy first waits until the host's is free. */
long on_flock(struct call *call, int fd, int operation) {
    char path[PATH_MAX];
    bool in_workspace;
    struct dentry dentry;
    if (operation & LOCK_UN || descriptor_path(fd, path, &in_workspace) < 0 ||
        path_lookup(&dentry, AT_FDCWD, path, FOR_NAME) < 0 || dentry.layer != UPPER ||
        !dentry.on_host)
        return FORWARD;
    if (!in_workspace) {
        if ((sys(fcntl, fd, F_GETFL) & O_ACCMODE) == O_RDONLY)
            descriptor_promote(fd, &dentry);
        return FORWARD;
    }
    if (dentry_stat(&dentry).st_ino != dentry.host_status.st_ino)
        return FORWARD; /* It is no copy of the host's. */
    dentry.layer = HOST;
    long original = dentry_open(&dentry, O_RDONLY | O_NONBLOCK, 0);
    if (original < 0)
        return FORWARD;
    long result = signals_wait(call, NR_flock, original, operation, 0, 0, 0, 0);
    sys(close, original);
    return result ?: FORWARD;
}

long on_fcntl(int fd, int command, long argument) {
    if (INTERCEPTOR_TRANSLATES && command == F_SETSIG && (int)argument == SHARED_CACHE_SIGNAL)
        return -EINVAL; /* see translate/shared_cache.h */
    if (!is_own(fd) && (command == F_DUPFD || command == F_DUPFD_CLOEXEC))
        return dcache_duplicate(fd, command, argument);
    return on_descriptor(fd);
}

long on_ioctl(int fd, unsigned request, long flags) {
    if (request != TIOCGPTPEER)
        return on_descriptor(fd);
    unsigned number;
    long result = sys(ioctl, fd, TIOCGPTN, &number);
    if (result < 0)
        return result;
    char path[32];
    put_number(put_text(path, "/dev/pts/"), number, 10);
    return open_path(NULL, AT_FDCWD, path, flags, 0, 0);
}

/* What guests change, they change in the tree, so that is where the watch has to be. */
long on_inotify_add_watch(int fd, long address, uint32_t mask) {
    struct dentry dentry;
    long result = guest_path_lookup(&dentry, AT_FDCWD, address, mask & IN_DONT_FOLLOW ? 0 : FOLLOW);
    if (result < 0)
        return result;
    if (needs_copy_up(&dentry) && dentry_access(&dentry, R_OK | W_OK, AT_EACCESS) == 0)
        dentry_copy_up(&dentry, 0);
    char path[PATH_MAX + 48];
    return sys(inotify_add_watch, fd, real_through_proc(path, dentry_real(&dentry)), mask);
}

/* A directory may have been opened on the host before the tree had it. The names that the guest has
 * since made or renamed there are in the tree's. */
long on_fsync(int fd) {
    struct stat status;
    if (is_own(fd) || sys(fstat, fd, &status) < 0 || !S_ISDIR(status.st_mode))
        return on_descriptor(fd);
    char path[PATH_MAX];
    bool in_workspace;
    struct dentry dentry;
    if (descriptor_path(fd, path, &in_workspace) < 0 || in_workspace ||
        path_lookup(&dentry, AT_FDCWD, path, 0) < 0 || dentry.layer != UPPER ||
        !S_ISDIR(dentry.status.st_mode))
        return FORWARD;
    long copy = dentry_open(&dentry, O_RDONLY | O_DIRECTORY, 0);
    if (copy < 0)
        return copy;
    long result = sys(fsync, copy);
    sys(close, copy);
    return result ?: FORWARD;
}
