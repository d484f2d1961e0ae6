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
    enum region_kind kind;
    bool is_translated;
};

/* The first region that ends after `address`, or NULL. */
struct region *regions_from(uintptr_t address);

static inline struct region *regions_at(uintptr_t address) {
    struct region *region = regions_from(address);
    return region && region->start <= address ? region : NULL;
}

/* Forgets the translations that this makes wrong. */
void regions_set(uintptr_t start, size_t size, enum region_kind kind);

/* A byte that is cleared when the page at `address` stops being CHANGING_CODE. Pages share them. */
uint8_t *regions_permit(uintptr_t address);
