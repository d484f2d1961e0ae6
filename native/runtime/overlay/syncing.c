/* fsync of a directory that was opened on the host, before the tree had it. */
#include "../handlers.h"
#include "place.h"

/* The names that the guest has since made or renamed there are in the tree's directory. */
long on_fsync(int fd) {
    struct stat status;
    if (is_own(fd) || sys(fstat, fd, &status) < 0 || !S_ISDIR(status.st_mode))
        return on_descriptor(fd);
    char path[PATH_MAX];
    bool in_workspace;
    struct place place;
    if (descriptor_path(fd, path, &in_workspace) < 0 || in_workspace ||
        place_find(&place, AT_FDCWD, path, 0) < 0 || place.layer != UPPER ||
        !S_ISDIR(place.status.st_mode))
        return FORWARD;
    long copy = place_open(&place, O_RDONLY | O_DIRECTORY, 0);
    if (copy < 0)
        return copy;
    long result = sys(fsync, copy);
    sys(close, copy);
    return result ?: FORWARD;
}
