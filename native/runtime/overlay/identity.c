/* Keeps a file's device and inode number the same across its copy-up. */
#include "overlay.h"

enum { NOBODY = 65534 };

static struct identity *find(const struct stat *status) {
    if (status->st_dev != config->tree_device)
        return NULL;
    for (unsigned probe = 0; probe < IDENTITY_PROBES; probe++) {
        unsigned slot = (status->st_ino + probe) % IDENTITY_SLOTS;
        if (!(shared->used[slot / 8] >> slot % 8 & 1))
            break;
        if (shared->identities[slot].copy == status->st_ino)
            return &shared->identities[slot];
    }
    return NULL;
}

void identity_restore(struct stat *status) {
    const struct identity *identity = find(status);
    if (identity && !(identity->unlinked && status->st_nlink)) {
        status->st_ino = identity->inode;
        status->st_dev = identity->device;
        if (identity->uid != (uint32_t)-1)
            status->st_uid = identity->uid;
    }
    /* Nearly all such files are root's, and ssh, for one, trusts no other stranger. */
    if (config->settings & SETTING_ONE_USER && status->st_uid == NOBODY) {
        status->st_uid = 0;
        status->st_gid = status->st_gid == NOBODY ? 0 : status->st_gid;
    }
}

void identity_retire(const struct stat *status) {
    struct identity *identity = find(status);
    if (identity && (S_ISDIR(status->st_mode) || status->st_nlink == 1))
        identity->unlinked = true;
}

struct stat dentry_stat(const struct dentry *dentry) {
    struct stat status = dentry->status;
    const struct stat *host = &dentry->host_status;
    if (dentry->layer == UPPER && dentry->on_host && S_ISDIR(status.st_mode) &&
        S_ISDIR(host->st_mode)) {
        bool host_is_later = host->st_ctim.tv_sec != status.st_ctim.tv_sec
                                 ? host->st_ctim.tv_sec > status.st_ctim.tv_sec
                                 : host->st_ctim.tv_nsec > status.st_ctim.tv_nsec;
        if (host_is_later) {
            status.st_mtim = host->st_mtim;
            status.st_ctim = host->st_ctim;
        }
        /* The tree's directory only stands in for someone else's. Root's is a true copy. */
        if (host->st_uid != status.st_uid && sys(geteuid) != 0 && status.st_uid != 0) {
            status.st_uid = host->st_uid;
            status.st_gid = host->st_gid;
            status.st_mode = host->st_mode;
        }
        status.st_dev = host->st_dev;
        status.st_ino = host->st_ino;
        status.st_nlink = 1; /* as overlayfs says "unknown" */
    }
    identity_restore(&status);
    return status;
}
