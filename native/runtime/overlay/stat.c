/* stat, access, readlink and the working directory: calls that change no file. */
#include <sys/statfs.h>

#include "../handlers.h"
#include "overlay.h"

enum {
    STATX_SYNC_BITS = 0x6000,
    STAT_FLAGS = AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH | AT_NO_AUTOMOUNT | STATX_SYNC_BITS
};

/* An open directory is one layer of it, so its path says more. */
static long descriptor_status(int fd, struct stat *status) {
    long result = is_own(fd) ? -EBADF : sys(newfstatat, fd, "", status, AT_EMPTY_PATH);
    if (result < 0)
        return result;
    char path[PATH_MAX];
    bool in_workspace;
    struct dentry dentry;
    if (S_ISDIR(status->st_mode) && dirfd_path(fd, path, &in_workspace) == 0 &&
        (in_workspace || dcache_directory(path, strlen(path))->tree != DIR_ABSENT) &&
        path_lookup(&dentry, AT_FDCWD, path, 0) == 0 && S_ISDIR(dentry.status.st_mode) &&
        is_layered(dentry.zone))
        *status = dentry_stat(&dentry);
    else
        identity_restore(status);
    return 0;
}

/* `*real` is left naming the file, for a second look. */
static long find_status(int dirfd, long address, int flags, struct dentry *dentry,
                        struct real_path *real, struct stat *status) {
    if (flags & ~STAT_FLAGS)
        return -EINVAL;
    char path[PATH_MAX];
    long result =
        address || !(flags & AT_EMPTY_PATH) ? guest_string(path, address, sizeof path) : 0;
    if (result == 0 && flags & AT_EMPTY_PATH) {
        *real = (struct real_path){dirfd, ""};
        return descriptor_status(dirfd, status);
    }
    if (result < 0 || (result = path_lookup(dentry, dirfd, path, lookup_flags(flags))) < 0)
        return result;
    *real = dentry_real(dentry);
    *status = dentry_stat(dentry);
    return 0;
}

long on_stat(int dirfd, long address, long out, int flags) {
    struct dentry dentry;
    struct real_path real;
    struct stat status;
    long result = find_status(dirfd, address, flags, &dentry, &real, &status);
    return result < 0 ? result : guest_write(out, &status, sizeof status);
}

long on_fstat(int fd, long out) {
    struct stat status;
    long result = fd < 0 ? -EBADF : descriptor_status(fd, &status);
    return result < 0 ? result : guest_write(out, &status, sizeof status);
}

long on_statx(int dirfd, long address, int flags, unsigned wanted, long out) {
    struct dentry dentry;
    struct real_path real;
    struct stat status;
    long result = find_status(dirfd, address, flags, &dentry, &real, &status);
    if (result < 0)
        return result;
    flags |= *real.path && !dentry.is_magic ? AT_SYMLINK_NOFOLLOW : 0;
    if (!is_guests(out, sizeof(struct statx)))
        return -EFAULT;
    if ((result = sys(statx, real.dirfd, real.path, flags, wanted, out)) < 0)
        return result;
    struct statx *given = (struct statx *)out;
    given->stx_ino = status.st_ino;
    given->stx_dev_major = (status.st_dev >> 8 & 0xfff) | (status.st_dev >> 32 & ~0xfffu);
    given->stx_dev_minor = (status.st_dev & 0xff) | (status.st_dev >> 12 & 0xffffff00u);
    given->stx_uid = status.st_uid;
    given->stx_gid = status.st_gid;
    if (S_ISDIR(status.st_mode)) {
        given->stx_mode = status.st_mode;
        given->stx_nlink = status.st_nlink;
        given->stx_mtime = (struct statx_timestamp){.tv_sec = status.st_mtim.tv_sec,
                                                    .tv_nsec = status.st_mtim.tv_nsec};
        given->stx_ctime = (struct statx_timestamp){.tv_sec = status.st_ctim.tv_sec,
                                                    .tv_nsec = status.st_ctim.tv_nsec};
    }
    return 0;
}

long on_statfs(long address, long out) {
    struct dentry dentry;
    char path[PATH_MAX + 48];
    long result = guest_path_lookup(&dentry, AT_FDCWD, address, FOLLOW);
    if (result < 0)
        return result;
    if (!is_guests(out, sizeof(struct statfs)))
        return -EFAULT;
    if (dentry.on_host && S_ISDIR(dentry.host_status.st_mode))
        dentry.layer = HOST;
    return sys(statfs, real_through_proc(path, dentry_real(&dentry)), out);
}

long on_access(int dirfd, long address, int mode, int flags) {
    if (mode & ~7 || flags & ~(AT_EACCESS | AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH))
        return -EINVAL;
    struct dentry dentry;
    long result = guest_path_lookup(&dentry, dirfd, address, lookup_flags(flags));
    if (result < 0 || mode == F_OK || S_ISLNK(dentry.status.st_mode))
        return result;
    result = dentry_access(&dentry, mode, flags);
    bool is_settings = !strcmp(dentry.path, "/sys") || after(dentry.path, "/sys/") ||
                       after(dentry.path, "/proc/sys");
    return result == 0 && mode & W_OK && (is_read_only(dentry.zone) || is_settings) ? -EROFS
                                                                                    : result;
}

long on_readlink(int dirfd, long address, long out, int capacity) {
    char target[PATH_MAX];
    struct dentry dentry;
    long result = capacity <= 0 ? -EINVAL : guest_string(target, address, sizeof target);
    if (result == 0)
        return FORWARD; /* of a descriptor that is open on the link itself */
    if (result < 0 || (result = path_lookup(&dentry, dirfd, target, 0)) < 0)
        return result;
    long length = S_ISLNK(dentry.status.st_mode) ? dentry_read_link(&dentry, target) : -EINVAL;
    if (length < 0)
        return length;
    length = length < capacity ? length : capacity;
    return guest_write(out, target, length) ?: length;
}

static long count_chdir(long result) {
    __atomic_add_fetch(&shared->chdirs, 1, __ATOMIC_SEQ_CST);
    return result;
}

/* The kernel's working directory is one layer of the guest's, and serves to remember its path. */
long on_chdir(long address) {
    struct dentry dentry;
    char path[PATH_MAX + 48];
    long result = guest_path_lookup(&dentry, AT_FDCWD, address, FOLLOW);
    if (result == 0 && dentry.zone == ZONE_CLOSED_DIRECTORY)
        return -EACCES;
    return result < 0 ? result
                      : count_chdir(sys(chdir, real_through_proc(path, dentry_real(&dentry))));
}

long on_fchdir(int fd) {
    return is_own(fd) ? -EBADF : count_chdir(sys(fchdir, fd));
}

long on_getcwd(long out, size_t capacity) {
    char path[PATH_MAX];
    bool in_workspace;
    struct dentry dentry;
    long result = descriptor_path(AT_FDCWD, path, &in_workspace);
    if (result < 0)
        return result;
    if (!in_workspace && path_lookup(&dentry, AT_FDCWD, path, 0) == -ENOENT)
        return -ENOENT;
    size_t size = strlen(path) + 1;
    return size > capacity ? -ERANGE : guest_write(out, path, size) ?: (long)size;
}
