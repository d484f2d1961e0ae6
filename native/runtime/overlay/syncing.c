/* fsync of a directory that was opened on the host, before the tree had it. */
#include "../handlers.h"
#include "overlay.h"

/* The names that the guest has since made or renamed there are in the tree's directory. */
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
