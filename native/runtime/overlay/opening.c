/* Opening files, and copying them up when they are to be written. */
#include <features.h>
#include <linux/openat2.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>

#include "../handlers.h"
#include "../oversight.h"
#include "place.h"

enum { MAX_TRIES = 64, TEMPORARY = O_TMPFILE & ~O_DIRECTORY };
enum { LARGE_FILE = 0100000 }; /* which a 64-bit C library spells 0 */
enum { PLAIN_FLAGS = O_CLOEXEC | O_DIRECTORY | O_NOCTTY | O_NOFOLLOW | O_NONBLOCK | LARGE_FILE };

static long copy_up_for(struct place *place, int open_flags) {
    int purpose = open_flags & (O_TRUNC | O_APPEND);
    long result = broker_ask((struct request){ASK_COPY_UP, place->path, .numbers = {purpose}});
    if (result == 0) {
        place->layer = UPPER;
        place->parent_upper = true;
    }
    return result;
}

long place_copy_up(struct place *place, bool without_content) {
    return copy_up_for(place, without_content ? O_TRUNC : 0);
}

static bool is_to_copy(const struct place *place) {
    return place->layer == HOST && place->zone == ZONE_COW;
}

/* Landlock grants whole directories, so near a hidden path it refuses some that are not hidden. It
 * also refuses every terminal but the caller's. The supervisor knows better. */
static long open_past_walls(struct place *place, int flags) {
    char target[PATH_MAX];
    const char *path = place->is_magic && place_read_link(place, target) > 0 ? target : place->path;
    long fd = broker_ask((struct request){ASK_OPEN, path, .numbers = {flags}});
    if (fd >= 0 && !(flags & O_NOCTTY) && after(path, "/dev/pts/") && sys(getsid, 0) == sys(getpid))
        sys(ioctl, fd, TIOCSCTTY, 0);
    return fd < 0 ? fd : descriptor_lower(fd, flags & O_CLOEXEC);
}

static long open_real(struct call *call, struct place *place, int flags, mode_t mode) {
    struct real real = place_real(place);
    int real_flags = place->is_magic ? flags : flags | O_NOFOLLOW;
    bool may_wait = S_ISFIFO(place->status.st_mode) && !(flags & (O_NONBLOCK | O_PATH));
    long fd = call && may_wait ? signals_wait(call, NR_openat, real.directory, (long)real.path,
                                              real_flags, mode, 0, 0)
                               : sys(openat, real.directory, real.path, real_flags, mode);
    int needed = (flags & O_ACCMODE) == O_RDONLY ? R_OK : W_OK;
    if (fd == -EACCES && place->layer == HOST && place_access(place, needed, AT_EACCESS) == 0)
        return open_past_walls(place, flags);
    return fd;
}

long place_open(struct place *place, int flags, mode_t mode) {
    return open_real(NULL, place, flags | O_CLOEXEC, mode);
}

struct opening {
    int flags;
    mode_t mode;
};

static long make_file(struct real where, void *details) {
    const struct opening *how = details;
    return sys(openat, where.directory, where.path, how->flags | O_EXCL, how->mode);
}

static long open_existing(struct call *call, struct place *place, int flags, mode_t mode) {
    mode_t type = place->status.st_mode & S_IFMT;
    bool writes = (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC;
    if (flags & O_DIRECTORY && type != S_IFDIR)
        return -ENOTDIR;
    if (flags & O_PATH)
        return open_real(call, place, flags, 0);
    if (type == S_IFLNK)
        return -ELOOP;
    if (type == S_IFDIR && (flags & O_CREAT || (writes && !(flags & TEMPORARY))))
        return -EISDIR;
    if (place->ends_in_slash && type != S_IFDIR)
        return flags & O_CREAT ? -EISDIR : -ENOTDIR;
    if (is_closed(place))
        return -EACCES;
    /* That includes /proc/self/mem, through which the kernel would write past any protection. */
    if (place->zone == ZONE_SYSTEM && writes && !place->is_magic && !after(place->path, "/dev/"))
        return -EACCES;
    if (terms->settings & SETTING_NO_LANDLOCK && type == S_IFCHR && after(place->path, "/dev/pt"))
        return open_past_walls(place, flags);
    if (is_read_only(place->zone) && (writes || type == S_IFIFO) &&
        !(place->layer == UPPER && type == S_IFIFO))
        return -EROFS;
    if ((type == S_IFCHR || type == S_IFBLK) && !place->is_magic && !after(place->path, "/dev/"))
        return -EACCES;
    /* A FIFO is copied too, since the host's would lead to the host's processes. */
    if (is_to_copy(place) && type != S_IFSOCK && (writes || type == S_IFIFO)) {
        int needed =
            (writes ? W_OK : 0) | ((flags & O_ACCMODE) != O_WRONLY && type != S_IFDIR ? R_OK : 0);
        long result = place_access(place, needed, AT_EACCESS);
        if (result < 0 || (result = copy_up_for(place, flags)) < 0)
            return result;
    }
    return open_real(call, place, flags & ~O_CREAT, mode);
}

static long open_path(struct call *call, int directory, const char *path, int flags, mode_t mode,
                      enum lookup lookup) {
    if (flags & O_PATH)
        flags &= O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
    if (flags & O_CREAT && flags & O_DIRECTORY)
        return -EINVAL;
    bool exclusive = flags & O_CREAT && flags & O_EXCL;
    lookup |= flags & O_NOFOLLOW || exclusive ? 0 : FOLLOW;
    lookup |= FOR_OPEN | (flags & O_CREAT ? FOR_NAME : 0);
    lookup |= (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC ? FOR_CHANGE : 0;
    struct place place;
    place.zone = ZONE_COW;
    place.open_flags = flags;
    lookup |= flags & ~PLAIN_FLAGS ? 0 : OPEN_IF_PLAIN;
    long result;
    /* Another process can make or remove the file between the lookup and the open. */
    for (int tries = 0;; tries++) {
        if ((result = place_find(&place, directory, path, lookup)) < 0)
            break;
        if (flags & O_CREAT && place.ends_in_slash)
            return -EISDIR;
        bool raced;
        if (place.opened >= 0) {
            result = place.opened;
            break;
        } else if (place.layer == NOWHERE) {
            result = place_create(&place, make_file, &(struct opening){flags, mode}, true);
            raced = result == -EEXIST && !exclusive;
        } else if (exclusive) {
            return -EEXIST;
        } else {
            result = open_existing(call, &place, flags, mode);
            raced = !S_ISLNK(place.status.st_mode) && (result == -ENOENT || result == -ELOOP);
        }
        if (!raced || tries == MAX_TRIES)
            break;
    }
    if (result >= 0 && place.layer != NOWHERE && S_ISDIR(place.status.st_mode) &&
        is_layered(place.zone) && !(flags & TEMPORARY))
        recall_opened(result, place.path, place.layer == UPPER, place.era);
    if (flags & O_TRUNC)
        count_remapping();
    if (result == -EACCES && is_closed(&place))
        oversight_hidden(place.path);
    return result;
}

long on_open(struct call *call, int directory, long address, int flags, mode_t mode,
             uint64_t resolve) {
    char path[PATH_MAX];
    long result = guest_string(path, address, sizeof path);
    if (result < 0)
        return result;
    return audit_open(directory, path, flags)
               ?: open_path(call, directory, path, flags, mode, resolve);
}

long on_openat2(struct call *call, int directory, long path, long address, size_t size) {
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
    return how->resolve & CACHED
               ? -EAGAIN
               : on_open(call, directory, path, how->flags, how->mode, how->resolve);
}

/* Before Landlock's ABI 3, seccomp has to refuse truncate(2) itself. */
long on_truncate(long address, off_t length) {
    struct place place;
    long fd =
        length < 0 ? -EINVAL : place_find_guest(&place, AT_FDCWD, address, FOLLOW | FOR_CHANGE);
    if (fd < 0)
        return fd;
    if (!S_ISREG(place.status.st_mode))
        return S_ISDIR(place.status.st_mode) ? -EISDIR : -EINVAL;
    count_remapping();
    char path[PATH_MAX + 48];
    /* Closing a descriptor, as the long way does, releases the caller's locks on the file. */
    if (place.layer == UPPER && place.zone == ZONE_COW &&
        (fd = sys(truncate, real_through_proc(path, place_real(&place)), length)) != -ENOSYS)
        return fd;
    if ((fd = open_existing(NULL, &place, O_WRONLY | O_CLOEXEC, 0)) < 0)
        return fd;
    long result = sys(ftruncate, fd, length);
    sys(close, fd);
    return result;
}

long descriptor_promote(int fd, struct place *place) {
    struct stat held;
    sys(fstat, fd, &held);
    if (S_ISREG(held.st_mode) && held.st_ino != place_status(place).st_ino)
        return -ENOENT; /* Another file has taken its name. */
    long result = is_to_copy(place) ? place_copy_up(place, false) : 0;
    long flags = sys(fcntl, fd, F_GETFL);
    if (result < 0 || !S_ISREG(place->status.st_mode) || flags & O_PATH)
        return result;
    long copy = place_open(place, flags, 0);
    if (copy >= 0) {
        long offset = sys(lseek, fd, 0, SEEK_CUR), closes = sys(fcntl, fd, F_GETFD) & FD_CLOEXEC;
        sys(lseek, copy, offset, SEEK_SET);
        sys(dup3, copy, fd, closes ? O_CLOEXEC : 0);
        sys(close, copy);
    }
    return 0;
}

/* Guests that opened a file before and after its copy-up hold different files. A lock on the
 * host's is taken there, and one on the copy first waits until the host's is free. */
long on_flock(struct call *call, int fd, int operation) {
    char path[PATH_MAX];
    bool in_workspace;
    struct place place;
    if (operation & LOCK_UN || descriptor_path(fd, path, &in_workspace) < 0 ||
        place_find(&place, AT_FDCWD, path, FOR_NAME) < 0 || place.layer != UPPER || !place.on_host)
        return FORWARD;
    if (!in_workspace) {
        if ((sys(fcntl, fd, F_GETFL) & O_ACCMODE) == O_RDONLY)
            descriptor_promote(fd, &place);
        return FORWARD;
    }
    if (place_status(&place).st_ino != place.host_status.st_ino)
        return FORWARD; /* It is no copy of the host's. */
    place.layer = HOST;
    long original = place_open(&place, O_RDONLY | O_NONBLOCK, 0);
    if (original < 0)
        return FORWARD;
    long result = signals_wait(call, NR_flock, original, operation, 0, 0, 0, 0);
    sys(close, original);
    return result ?: FORWARD;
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
    struct place place;
    long result = place_find_guest(&place, AT_FDCWD, address, mask & IN_DONT_FOLLOW ? 0 : FOLLOW);
    if (result < 0)
        return result;
    if (is_to_copy(&place) && place_access(&place, R_OK | W_OK, AT_EACCESS) == 0)
        place_copy_up(&place, false);
    char path[PATH_MAX + 48];
    return sys(inotify_add_watch, fd, real_through_proc(path, place_real(&place)), mask);
}
