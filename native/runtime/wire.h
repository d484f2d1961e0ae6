/* What the runtime and the supervisor share. The other side of this file is
 * chimera/engines/inprocess/wire.py; a test keeps the two equal.
 *
 * A guest can write to all of it. That can confuse guests, but the supervisor never reads the
 * shared memory and checks each request for itself. */
#pragma once

#include <stdint.h>

/* What holds below a path. The longest rule that matches decides. */
enum zone {
    ZONE_COW = 0,           /* the tree over the host */
    ZONE_READ_ONLY = 1,     /* the same, but nothing can be changed */
    ZONE_MASKED = 2,        /* the tree alone: the host's side is hidden */
    ZONE_DIRECT = 3,        /* the host itself */
    ZONE_PRIVATE = 4,       /* the same path below the workspace's work folder */
    ZONE_CLOSED_FILE = 5,   /* a placeholder that cannot be opened */
    ZONE_CLOSED_FOLDER = 6, /* likewise */
};

enum setting {
    SETTING_BROKER_CONNECT = 1, /* the kernel cannot tell the host's sockets from the guests' */
    SETTING_ONE_USER = 2,       /* in a user namespace, where everyone else shows as nobody */
};

enum { RULE_SPACE = 1048576, IDENTITY_SLOTS = 65536, IDENTITY_PROBES = 16 };

struct rule {
    uint32_t path; /* a position in `rules`, counted in bytes */
    uint16_t length, zone;
};

/* What a copied-up inode is to look like. */
struct identity {
    uint64_t copy, inode, device;
    uint32_t uid;      /* -1 leaves it alone */
    uint32_t unlinked; /* then it holds only until the last descriptor is closed */
};

struct shared {
    uint32_t settings, rule_count;
    uint64_t tree_device;
    uint64_t renames;  /* counts the guests' renames */
    char whiteout[64]; /* the target of the symlinks that mark a deletion */
    char abstract[16]; /* put before abstract socket names, if the broker connects */
    char workspace[1024];
    uint8_t used[IDENTITY_SLOTS / 8]; /* a bit a slot, so that a miss touches no other page */
    struct rule rules[RULE_SPACE / sizeof(struct rule)];
    struct identity identities[IDENTITY_SLOTS];
};

/* Paths are absolute, as the guest sees them, and hold no symlink. */
enum ask {
    ASK_COPY_UP = 1,       /* path; numbers[0]: leave the content out */
    ASK_REMOVE = 2,        /* path; numbers[0]: it must be a folder */
    ASK_RENAME = 3,        /* path, other; numbers[0]: renameat2's flags */
    ASK_PLACE = 4,         /* move the spare named `path` to `other`, which was deleted */
    ASK_LINK = 5,          /* path, other */
    ASK_OPEN = 6,          /* path; numbers[0]: flags. Answered with a descriptor */
    ASK_CHMOD = 7,         /* descriptor; numbers[0]: mode */
    ASK_CHOWN = 8,         /* descriptor; numbers: uid, gid */
    ASK_UTIMENS = 9,       /* descriptor; numbers: two timespecs */
    ASK_SETXATTR = 10,     /* descriptor; path: the name; other: the value; numbers[0]: flags */
    ASK_REMOVEXATTR = 11,  /* descriptor; path: the name */
    ASK_CONNECT = 12,      /* descriptor; other: the address, or else path: a socket file */
    ASK_START_FAILED = 13, /* numbers: errno, and whether it was the chdir that failed */
};

/* Followed by the two strings. Comes with a socket for the answer, an int64_t, and then any
 * descriptor that the request is about.
 *
 * ASK_CHMOD to ASK_UTIMENS can also come as the unused system call `security`, with the ask, the
 * descriptor and the numbers as its arguments. ENOSYS means: ask the other way. */
struct question {
    uint32_t ask, path_length;
    int64_t numbers[4];
};
