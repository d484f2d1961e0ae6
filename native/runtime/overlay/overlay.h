/* The copy-on-write view: where a guest's path really is.
 *
 * The *upper* layer is the workspace's tree, which mirrors host paths. A symlink with the target
 * `config->whiteout` marks a deletion. A directory that both layers have shows the entries of both.
 *
 * The runtime shares only counts of changes, so any number of processes can work at once. A name
 * that the host does not have is made and removed right here, by the kernel's own atomic calls. Any
 * change to a name that the host has goes to the supervisor, which takes them in turn. */
#pragma once

#include "../broker.h"
#include "../call.h"

enum layer { NO_LAYER, HOST, UPPER };

enum lookup {
    /* The first six are openat2's RESOLVE_*. */
    NO_XDEV = 1,
    NO_MAGIC_LINKS = 2,
    NO_SYMLINKS = 4,
    BENEATH = 8,
    IN_ROOT = 16,
    CACHED = 32,
    FOLLOW = 1 << 8,      /* a symlink at the end */
    EMPTY_PATH = 1 << 9,  /* an empty path means the descriptor itself */
    FOR_NAME = 1 << 10,   /* the name is to be made or removed, and need not exist */
    FOR_CHANGE = 1 << 11, /* the file is to be changed */
    FOR_OPEN = 1 << 12,
    OPEN_IF_PLAIN = 1 << 13, /* with `open_flags`, if that takes no more calls than finding it */
};

enum { PREFIX_LENGTH = 4 };

/* A directory and a path to give to the kernel. */
struct real_path {
    int dirfd;
    const char *path;
};

/* The result of a lookup: a name, and what each layer has there. */
struct dentry {
    char prefix[PREFIX_LENGTH]; /* makes `path` relative to the workspace's directory */
    char path[PATH_MAX];        /* as the guest sees it: absolute, with no symlink */
    size_t length;
    enum zone zone;
    enum layer layer;
    struct stat status; /* of the entry in `layer` */
    bool on_host;       /* the host has the name too. Known for FOR_NAME, and for directories */
    struct stat host_status;
    struct real_path shortcut; /* if it has a path: a shorter way to the host's entry */
    bool deleted;              /* a whiteout stands here */
    bool parent_upper;         /* its directory is known to be in the tree */
    bool is_magic; /* a link in /proc to something that has no path: the kernel follows it */
    bool ends_in_slash;
    int dots;            /* 1 or 2 if it ends in . or .. */
    uint32_t generation; /* of `dcache_refresh`, before the lookup */
    int open_flags;
    int opened; /* or -1. If it was, no more of `status` is known than the type */
};

/* lookup.c. Only with FOR_NAME is a missing last name no failure. */
long path_lookup(struct dentry *dentry, int dirfd, const char *path, enum lookup flags);
long guest_path_lookup(struct dentry *dentry, int dirfd, long address, enum lookup flags);
enum lookup lookup_flags(int at_flags);

/* procfs.c */
/* For /proc/PID/NAME and /proc/PID/task/TID/NAME, returns NAME. */
const char *process_entry(const char *path, long *pid);
/* Whether this is something of a host process's that Landlock would have kept closed. */
bool process_is_private(const char *path);
/* Whether the kernel is to follow this link by itself. If so, `dentry` becomes what it leads to. */
bool process_link_stays(struct dentry *dentry, const char *name, enum lookup flags);
/* Returns the length. Links in /proc read as the guest would see them. */
long dentry_read_link(struct dentry *dentry, char target[PATH_MAX]);

/* dentry.c */
/* Whether the first `length` bytes of a path are the first `size` of `folder`, or lie below. */
static inline bool is_within(const char *path, size_t length, const char *directory, size_t size) {
    return size <= length && (size == length || path[size] == '/') &&
           !memcmp(path, directory, size);
}
enum zone zone_of(const char *path, size_t length);
/* Whether some rule is for a name directly in this directory. */
bool zone_varies_in(const char *directory, size_t length);
/* Whether a path that was closed during the run lies here, and would move along. */
bool holds_live_rule(const char *directory, size_t length);
static inline bool is_masked(enum zone zone) {
    return zone == ZONE_MASKED || zone == ZONE_MASKED_READ_ONLY;
}
static inline bool is_read_only(enum zone zone) {
    return zone == ZONE_READ_ONLY || zone == ZONE_MASKED_READ_ONLY;
}
static inline bool is_layered(enum zone zone) {
    return zone == ZONE_COW || zone == ZONE_READ_ONLY || is_masked(zone);
}
/* Another thread can swap a descriptor once its path is checked, and then only Landlock is left. */
static inline bool trusts_descriptors(void) {
    return !(config->settings & SETTING_NO_LANDLOCK);
}
static inline bool is_closed(const struct dentry *dentry) {
    return dentry->zone == ZONE_CLOSED_FILE || dentry->zone == ZONE_CLOSED_DIRECTORY;
}
/* False if the tree has nothing at the first name of this path, as is usual for /usr and /etc. */
bool tree_may_have(const char *path);
/* Call before a name is made in the tree. */
void tree_expect(const char *path);
/* Whether the workspace's pin stands in for the host at the first `length` bytes of a path. */
bool is_pinned(const char *path, size_t length);
/* The lower layer's entry: the pin's or the host's. */
struct real_path lower_real(const char *path);
struct real_path dentry_real(struct dentry *dentry);
struct real_path dentry_upper(struct dentry *dentry);
/* A path to the same, for calls that take no directory. `out` needs 48 bytes more than the path. */
char *real_through_proc(char *out, struct real_path real);
/* Turns a path that the kernel gave into the guest's. Returns whether it was in the workspace,
 * which a pin is not. */
bool path_to_guest(char *path);
/* The guest's path of an open descriptor, or of AT_FDCWD. -ENOTDIR if it has none. */
long descriptor_path(int fd, char path[PATH_MAX], bool *in_workspace);
bool is_whiteout(int dirfd, const char *path);
size_t parent_length(const struct dentry *dentry);
long dentry_access(struct dentry *dentry, int mode, int flags);
/* ENOTDIR, and not EACCES, if another guest has just put a file in its place. */
long dentry_access_directory(struct dentry *dentry, int mode);
/* Has the supervisor copy it into the tree, for an open with these flags. */
long dentry_copy_up(struct dentry *dentry, int open_flags);

/* identity.c */
/* Makes the status of a file look as it did before it was copied up. */
void identity_restore(struct stat *status);
/* Call when the last name of a file in the tree goes, since its inode will be used again. */
void identity_retire(const struct stat *status);
struct stat dentry_stat(const struct dentry *dentry);

/* open.c. Opens what exists, where it is. The result is close-on-exec. */
long dentry_open(struct dentry *dentry, int flags, mode_t mode);
/* Copies up the host file that `fd` has open at `dentry`, and points `fd` at the copy. */
long descriptor_promote(int fd, struct dentry *dentry);

/* namei.c. Makes a new entry with `make`, and returns its result. */
typedef long create_function(struct real_path where, void *details);
long dentry_create(struct dentry *dentry, create_function *make, void *details,
                   bool gives_descriptor);
