/* The code cache, and the records that lead into and out of it.
 *
 * Everything is appended and stays, so a thread can run old code while another invalidates it.
 * Invalidating starts a new *epoch*: no branch leads from one epoch's code into another's. Only a
 * full cache is flushed and reused, once every thread has left it.
 *
 * Call these with `cache.lock` held, unless one says otherwise. */
#pragma once

#include "translate.h"

/* Where the guest's registers are at some place in the cache, if not where they belong. */
enum state {
    ADVANCES = 1 << 0, /* the code from here on is the guest's, byte for byte as long */
    PC_IN_RDX = 1 << 1,
    RAX_SPILLED = 1 << 2,
    RCX_SPILLED = 1 << 3,
    RDX_SPILLED = 1 << 4,
    RSP_IN_RCX = 1 << 5,
    FLAGS_IN_AX = 1 << 6,
    CALL_PUSHED = 1 << 7, /* the cache's own return address lies on the guest's stack */
    RBP_SPILLED = 1 << 8, /* these three share SPILL_SCRATCH */
    RSI_SPILLED = 2 << 8,
    RDI_SPILLED = 3 << 8,
    LOOKING_UP = PC_IN_RDX | RCX_SPILLED | RDX_SPILLED,
};

/* How code is entered. Each kind has its own prologue. */
enum entry_kind {
    BY_BRANCH,
    BY_CALL,
    BY_JUMP_TABLE, /* These three are the indirect ones. */
    BY_CALL_TABLE,
    BY_RETURN_TABLE,
    ENTRY_KINDS,
};

enum { TABLES = ENTRY_KINDS - BY_JUMP_TABLE };

/* At the start of a landing. */
static inline enum state landing_state(enum entry_kind entry_kind) {
    return LOOKING_UP | (entry_kind == BY_CALL_TABLE     ? CALL_PUSHED
                         : entry_kind == BY_RETURN_TABLE ? RSP_IN_RCX
                                                         : 0);
}

/* Holds from `host` up to the next mark. Some are also entries, which `cache_find` knows. */
struct __attribute__((packed)) mark {
    uint32_t host; /* counted from `cache.code` */
    uint64_t pc : 48, state : 10, entry_kind : 3;
    uint64_t is_entry : 1;
    uint64_t is_published : 1; /* in its table */
    uint64_t is_checked : 1;   /* starts with room for a jump to a newer translation */
};

enum exit_kind {
    EXIT_BRANCH, /* `site` can be pointed at the translation of `pc` */
    EXIT_MISS,
    EXIT_SYSCALL, /* the code goes on after `site` */
    EXIT_RESUME,  /* only to have the keys set again */
    EXIT_STALE,
    EXIT_FOREIGN_CALL,
};

struct exit {
    uint8_t code[20];
    uint32_t site; /* of the displacement that leads here, counted from `cache.code` */
    uint64_t pc : 48, state : 10, entry_kind : 3, kind : 3;
};

/* No block has more. */
enum { BLOCK_BYTES = 256, BLOCK_CODE = 128 * BLOCK_BYTES, BLOCK_RECORDS = 4 * BLOCK_BYTES };

/* A landing is the prologue of an entry in a table: it compares the target, and goes on to the next
 * in its chain through the displacement that lies this far into it. A return's landing first takes
 * back the stack, which the rest of its chain then skips. */
enum { LANDING_CHAIN = 20, SHORT_LANDING_CHAIN = 13, RESTORE_RSP_LENGTH = 3 };

static inline bool has_short_landing(uintptr_t pc) {
    return pc < 1ul << 31;
}

/* Of the code. The records take one and a half times as much again. */
enum { FULL_SIZE = 64 << 20 };
enum { WIDE_TABLE = 1 << 16, NARROW_TABLE = 1 << 13, PERMITS = 1 << 16 };

extern struct cache {
    int lock;
    uint32_t epoch;
    struct thread *threads;
    size_t code_size;
    uint8_t *code, *code_end;
    struct mark *marks;
    struct exit *exits;
    uint64_t *literals;
    uint32_t *slots; /* the hash table of entries */
    uint32_t mark_count, exit_count, literal_count, slot_count, entry_count, published_count;
    uint32_t ready_exits;            /* those of whole blocks */
    uint32_t first_mark, first_exit; /* of this epoch */
    uint32_t stable_size;            /* of this epoch's code that another process could use */
    /* In the lowest 2 GiB, where an instruction can name them without a register. */
    uint64_t *tables;
    uint8_t *permits;
    bool has_fast_loop;
    bool is_wide; /* The tables go by the target's low 16 bits, and not by 13. */
} cache;

static inline size_t cache_max_slots(void) {
    return cache.code_size / 8 / sizeof *cache.slots;
}

static inline size_t cache_table_length(const struct cache *of) {
    return of->is_wide ? WIDE_TABLE : NARROW_TABLE;
}

static inline uint64_t *cache_table(enum entry_kind entry_kind) {
    return cache.tables + (entry_kind - BY_JUMP_TABLE) * WIDE_TABLE;
}

/* The first exits are those for an empty slot of each table, and then for the end of its chains. */
static inline struct exit *cache_miss(enum entry_kind entry_kind, bool is_chained) {
    return &cache.exits[entry_kind - BY_JUMP_TABLE + is_chained * TABLES];
}

/* Much cheaper than a fault for each page. An older kernel refuses, and the faults follow. */
static inline void populate(void *start, size_t size) {
    enum { POPULATE_WRITE = 23 };
    sys(madvise, start, size, POPULATE_WRITE);
}

void cache_start(void);
/* Call before each block, and before anything that is to last until that is made. */
void cache_make_room(void);
/* Gives up address space, if the limit on that has fallen. */
void cache_fit_limit(void);
void cache_flush(void);
void cache_invalidate(void);
void cache_widen(void);

static inline uint8_t *cache_host(const struct mark *mark) {
    return cache.code + mark->host;
}

struct exit *cache_add_exit(enum exit_kind kind, uintptr_t pc, enum state state);
/* Points the displacement at `site`, which no 32-byte boundary divides, at `target`. */
void cache_link(uint32_t site, const void *target);
bool cache_is_current(uint32_t exit);
void cache_publish(struct mark *landing);

struct mark *cache_find(uintptr_t pc, enum entry_kind entry_kind);
/* False if its address and kind have an entry already, which stays. */
bool cache_add_entry(struct mark *mark);

/* These need no lock, from a thread that is `in_cache`. The number may be any. */
struct exit cache_exit(uint32_t number);
void cache_unwind(greg_t *registers, uintptr_t pc, enum state state);
/* Makes the registers the guest's own. False if their RIP is not in the cache. */
bool cache_unwind_anywhere(greg_t *registers);

/* block.c. Returns the entry, or NULL if the guest cannot execute `pc`. */
struct mark *block_translate(uintptr_t pc, enum entry_kind entry_kind);
/* The code at an entry that `is_checked` has changed. Returns false as `block_translate` does. */
bool block_renew(struct mark *entry);
/* A thread was killed in the middle of a block. */
void block_abandon(void);
