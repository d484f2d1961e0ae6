/* What the runtime and the supervisor share. The other side of this file is
 * chimera/engines/inprocess/wire.py; a test keeps the two equal.
 *
 * There are two files in memory. The config is sealed against every writer but the supervisor. A
 * guest can write to the shared one, which can confuse guests; the supervisor trusts none of it. */
#pragma once

#include <stdint.h>

/* What holds below a path. The longest rule that matches decides. */
enum zone {
    ZONE_COW = 0,              /* the tree over the host */
    ZONE_READ_ONLY = 1,        /* the same, but nothing can be changed */
    ZONE_MASKED = 2,           /* the tree alone: the host's side is hidden */
    ZONE_DIRECT = 3,           /* the host itself */
    ZONE_PRIVATE = 4,          /* the same path below the workspace's work directory */
    ZONE_CLOSED_FILE = 5,      /* a placeholder that cannot be opened */
    ZONE_CLOSED_DIRECTORY = 6, /* likewise */
    ZONE_SYSTEM = 7,   /* the host's devices, sockets, /proc and /sys: their names stay put */
    ZONE_ABSENT = 8,   /* nothing is there, and nothing can be made */
    ZONE_ANCESTOR = 9, /* only in a rule: the directory is read-only, and all below it absent */
    ZONE_MASKED_READ_ONLY = 10,
    /* Only in a rule: the directory is ZONE_COW or ZONE_READ_ONLY, and all below it masked. */
    ZONE_MASKED_BELOW = 11,
    ZONE_MASKED_BELOW_READ_ONLY = 12,
};

enum setting {
    SETTING_BROKER_CONNECT = 1, /* the kernel cannot tell the host's sockets from the guests' */
    SETTING_ONE_USER = 2,       /* in a user namespace, where everyone else shows as nobody */
    SETTING_NO_LANDLOCK = 4, /* only the runtime keeps guests from the host's terminals and /proc */
    SETTING_HANDLERS = 8,    /* some bit of `wanted` is set */
    SETTING_DENIED_CALLS = 16, /* some bit of `denied` is set */
    SETTING_PROGRAMS = 32,     /* the supervisor says which programs may run */
    SETTING_AUDIT = 64,
    SETTING_RELAYED = 128,          /* the supervisor makes every connection to an IP address */
    SETTING_HOSTS_NETWORK = 256,    /* and there is no network namespace behind that */
    SETTING_FILTERED_SIGNALS = 512, /* the filter may refuse even a signal to oneself */
    SETTING_PINNED = 1024,          /* `pin` is filled in */
};

enum { RULE_SPACE = 1048576, IDENTITY_SLOTS = 65536, IDENTITY_PROBES = 16, FILTER_SLOTS = 1024 };
enum { LIVE_SLOTS = 256, COMMAND_SIZE = 32769, TOP_NAME_SLOTS = 256, LOADER_SITES = 32 };
/* See translate/shared_cache.h. The signal is one that C libraries keep for themselves. */
enum { SHARED_CACHE_SLOTS = 512, SHARED_CACHE_SIGNAL = 33, LOAD_ADDRESS_SLOTS = 2048 };
enum { PIN_SIZE = 65536 };

struct rule {
    uint32_t path; /* a position in `rules`, counted in bytes */
    uint16_t length, zone;
};

/* A path that was closed during the run. It goes before every rule. */
struct live_rule {
    uint32_t zone; /* written last. 0 marks a free slot */
    uint32_t length;
    char path[4096];
};

/* What a copied-up inode is to look like. */
struct identity {
    uint64_t copy, inode, device;
    uint32_t uid;      /* -1 leaves it alone */
    uint32_t unlinked; /* then it holds only until the last descriptor is closed */
};

/* One instruction of a seccomp program. */
struct filter_instruction {
    uint16_t code;
    uint8_t yes, no;
    uint32_t operand;
};

/* A program's translations, which lie further on in the config's file. */
struct shared_cache_slot {
    uint64_t key; /* written last. 0 marks a free slot */
    uint64_t offset;
};

/* The policy and the settings of a sandbox, which only the supervisor can write. */
struct config {
    uint32_t settings, rule_count;
    uint64_t tree_device;
    char whiteout[64]; /* the target of the symlinks that mark a deletion */
    char abstract[16]; /* put before abstract socket names, if the broker connects */
    char workspace[1024];
    uint8_t wanted[64];  /* a bit for each call that goes to Python. The last is for all others */
    uint8_t denied[64];  /* likewise, for each that needs the supervisor's permission */
    uint64_t live_count; /* no later slot of `live` is in use */
    uint64_t filter_length; /* 0 if the kernel applies the filter */
    struct rule rules[RULE_SPACE / sizeof(struct rule)];
    struct filter_instruction filter[FILTER_SLOTS];
    struct live_rule live[LIVE_SLOTS];
    uint64_t cache_seed;  /* 0 if there is no shared cache */
    uint64_t cache_space; /* the most that it would take now */
    struct shared_cache_slot shared_caches[SHARED_CACHE_SLOTS];
    /* Strings: the pin's tree; the directories that it stands in for, and an empty one; the
     * directories in those that are the host's again, and an empty one. */
    char pin[PIN_SIZE];
};

/* Where the first dynamic loader of a sandbox makes its calls: see dispatch/loader.c. */
struct loader {
    uint64_t file;                /* a hash of its identity */
    uint64_t sites[LOADER_SITES]; /* an offset in its code, above 16 bits of the call's number */
};

/* Counters and caches that every guest can write. */
struct shared {
    uint64_t changes_begun,
        changes_ended;          /* count the guests' changes to directories: overlay/dcache.h */
    uint64_t last_change_begun; /* in cycles */
    uint64_t chdirs;            /* counts the guests' changes of working directory */
    uint64_t changes;           /* the supervisor's to the tree, twice each: odd meanwhile */
    uint64_t renaming;          /* how many guests are in the middle of a rename */
    uint8_t top_names[TOP_NAME_SLOTS]; /* set at a hash of each name in the tree's top directory */
    struct loader loader;
    uint8_t used[IDENTITY_SLOTS / 8]; /* a bit a slot, so that a miss touches no other page */
    struct identity identities[IDENTITY_SLOTS];
    uint64_t load_pages_used,
        load_addresses[LOAD_ADDRESS_SLOTS]; /* see translate/load_addresses.c */
    uint64_t spent[SHARED_CACHE_SLOTS]; /* on translating each program, since it was published */
};

/* Paths are absolute, as the guest sees them, and hold no symlink. */
enum ask {
    ASK_COPY_UP = 1,          /* path; numbers[0]: O_TRUNC or O_APPEND, if it is for that */
    ASK_REMOVE = 2,           /* path; numbers[0]: it must be a directory */
    ASK_RENAME = 3,           /* path, other; numbers[0]: renameat2's flags */
    ASK_REPLACE_WHITEOUT = 4, /* move the spare named `path` to `other`, which was deleted */
    ASK_LINK = 5,             /* path, other */
    ASK_OPEN = 6,             /* path; numbers[0]: flags. Answered with a descriptor */
    ASK_CHMOD = 7,            /* descriptor; numbers[0]: mode */
    ASK_CHOWN = 8,            /* descriptor; numbers: uid, gid */
    ASK_UTIMENS = 9,          /* descriptor; numbers: two timespecs */
    ASK_SETXATTR = 10,        /* descriptor; path: the name; other: the value; numbers[0]: flags */
    ASK_REMOVEXATTR = 11,     /* descriptor; path: the name */
    ASK_CONNECT = 12,         /* descriptor; other: the address, or else path: a socket file */
    ASK_FILTER = 13,     /* other: the number and arguments of a call that the filter would trap */
    ASK_IS_GUEST = 14,   /* numbers[0]: a pid. 0 if it is a guest's */
    ASK_MAILBOX = 15,    /* numbers: pid, thread id, whether after exec. Gives a mailbox's number */
    ASK_DESCRIPTOR = 16, /* numbers[0]: a mailbox. Answered with what its handler hands over */
    ASK_CALL = 17,       /* as ASK_FILTER, for a call that is in `denied` */
    ASK_PROGRAM = 18,    /* path: 0 if it may run */
    ASK_RESOLVER = 19,   /* numbers[0]: a family. Answered with what stands in for a UDP socket */
    ASK_BIND = 20,       /* descriptor; other: the address */
    ASK_LISTEN = 21,     /* descriptor; numbers[0]: the backlog */
    ASK_ADDRESS = 22,    /* descriptor; numbers[0]: its peer's. Gives a length, then the address */

    /* These get no answer. The audit's paths are absolute, but otherwise as the guest gave them. */
    TELL_OPEN = 23,    /* path; numbers[0]: flags */
    TELL_EXEC = 24,    /* path; other: the arguments, each with its NUL unless it is cut short */
    TELL_CONNECT = 25, /* other: the address; path: its socket file, if it names one */
    TELL_HIDDEN = 26,  /* path: a closed one that the guest tried to open */
    TELL_SOCKET = 27,  /* path: a file of the host's that the guest tried to connect to */
    TELL_TRANSLATIONS = 28, /* descriptor */
};

/* From MAILBOX_OFFSET on, each file has one message for each mailbox: the guest thread's in the
 * shared one, and its handler's in the config. The two take turns. */
enum { MAILBOX_OFFSET = 4194304, MAILBOX_COUNT = 4096, MESSAGE_SIZE = 131072 };

enum message_kind {
    MESSAGE_CALL = 1,       /* from the guest: number, args */
    MESSAGE_RESULT = 2,     /* from the guest: value, of what it was told to do */
    MESSAGE_FINISH = 3,     /* value is the call's result */
    MESSAGE_PROCEED = 4,    /* make the call with args, and go on */
    MESSAGE_PERFORM = 5,    /* make it, and report */
    MESSAGE_READ = 6,       /* args: an address and a size. The report has the data */
    MESSAGE_STRING = 7,     /* likewise, up to a NUL */
    MESSAGE_WRITE = 8,      /* likewise, from the data */
    MESSAGE_DESCRIPTOR = 9, /* ask for one; args[0]: close it on exec */
    MESSAGE_EXIT = 10,      /* from the guest: the thread ends */
};

struct message {
    uint32_t sequence; /* written last. The handler's message repeats the guest's */
    uint32_t asleep;   /* its writer waits on the other's sequence, as a futex */
    uint32_t kind;
    uint32_t in_data; /* a bit for each of args that is a position in this message's data */
    int64_t value, number, args[6];
    int64_t echo[7]; /* the handler repeats the call that it was shown, which could be forged */
    char data[MESSAGE_SIZE - 136];
};

/* Followed by the two strings. An ASK comes with a socket for the answer, an int64_t, and then any
 * descriptor that the request is about.
 *
 * ASK_CHMOD to ASK_UTIMENS can also come as the unused system call `security`, with the ask, the
 * descriptor and the numbers as its arguments. ENOSYS or EPERM means: ask the other way. */
struct request_header {
    uint32_t ask, path_length;
    int64_t numbers[4];
};
