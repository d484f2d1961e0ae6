/* What the guest believes to be executable. Call these with `cache.lock` held. */
#pragma once

#include "translate.h"

enum region_kind {
    NO_CODE,
    FIXED_CODE, /* a private mapping of a file, never writable: it changes only with the mapping */
    CHANGING_CODE, /* anything else. Its blocks compare themselves with it each time they run */
};

struct region {
    uintptr_t start, end;
    uint64_t fingerprint; /* The same in two processes only if their code here is. 0 if that is
                             unknown. */
    enum region_kind kind;
    bool is_translated;
};

/* The first region that ends after `address`, or NULL. */
struct region *regions_from(uintptr_t address);

static inline struct region *regions_at(uintptr_t address) {
    struct region *region = regions_from(address);
    return region && region->start <= address ? region : NULL;
}

/* Invalidates the translations that this makes wrong. */
void regions_set(uintptr_t start, size_t size, enum region_kind kind, uint64_t fingerprint);
/* The code there may now differ from its file, so it is not for other processes. */
void regions_clear_fingerprints(uintptr_t start, size_t size);
/* No translation is left. */
void regions_invalidate(void);

/* The code that a cache was translated from. */
struct sources {
    size_t count;
    struct source {
        uintptr_t start, end;
        uint64_t fingerprint;
    } each[160];
};

/* False if there are too many, or one has no fingerprint. */
bool regions_list_sources(struct sources *sources);
/* The cache is to hold translations of these, some of which are yet to be mapped. False if other
 * code lies in the place of one. */
bool regions_expect(const struct sources *sources);

/* A byte that is cleared when the page at `address` stops being CHANGING_CODE. Pages share them. */
uint8_t *regions_permit(uintptr_t address);
