#include "regions.h"

#include "cache.h"

/* Programs with more code than this soon outgrow the narrow tables. */
enum { MUCH_CODE = 3 << 20, FIRST_CAPACITY = 64 };

static struct region first_regions[FIRST_CAPACITY], *regions = first_regions;
static size_t count, capacity = FIRST_CAPACITY, fixed_size;
static struct sources expected;

uint8_t *regions_permit(uintptr_t address) {
    return &cache.permits[address / PAGE % PERMITS];
}

static size_t index_from(uintptr_t address) {
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (regions[middle].end <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct region *regions_from(uintptr_t address) {
    size_t index = index_from(address);
    return index < count ? &regions[index] : NULL;
}

/* Puts `added` regions in the place of those from `first` up to `last`. */
static void replace(size_t first, size_t last, const struct region *with, size_t added) {
    if (count + added > capacity) {
        struct region *more = allocate(4 * capacity * sizeof *more);
        if (!more)
            die("memory is short");
        memcpy(more, regions, count * sizeof *more);
        if (regions != first_regions)
            sys(munmap, regions, capacity * sizeof *more);
        regions = more;
        capacity *= 4;
    }
    memmove(regions + first + added, regions + last, (count - last) * sizeof *regions);
    memcpy(regions + first, with, added * sizeof *regions);
    count += added - (last - first);
}

static void revoke_permits(uintptr_t start, uintptr_t end) {
    for (size_t page = 0; cache.permits && page < (end - start) / PAGE && page < PERMITS; page++)
        *regions_permit(start + page * PAGE) = 0;
}

static bool contradicts(const struct sources *sources, struct source new) {
    for (const struct source *each = sources->each; each < sources->each + sources->count; each++)
        if (new.start < each->end && new.end > each->start &&
            (new.fingerprint != each->fingerprint || new.start > each->start ||
             new.end < each->end))
            return true;
    return false;
}

bool regions_expect(const struct sources *sources) {
    for (const struct region *each = regions; each < regions + count; each++)
        if (contradicts(sources, (struct source){each->start, each->end, each->fingerprint}))
            return false;
    memcpy(&expected, sources, (const char *)(sources->each + sources->count) - (char *)sources);
    return true;
}

bool regions_list_sources(struct sources *sources) {
    *sources = expected;
    for (const struct region *each = regions; each < regions + count; each++) {
        struct source source = {each->start, each->end, each->fingerprint};
        bool is_listed = each->kind != FIXED_CODE || !each->is_translated;
        for (size_t i = 0; i < expected.count; i++)
            is_listed |= !memcmp(&expected.each[i], &source, sizeof source);
        if (!is_listed && (!source.fingerprint || sources->count == COUNT(sources->each)))
            return false;
        if (!is_listed)
            sources->each[sources->count++] = source;
    }
    return true;
}

void regions_clear_fingerprints(uintptr_t start, size_t size) {
    for (size_t i = index_from(start); i < count && regions[i].start < start + size; i++)
        regions[i].fingerprint = 0;
}

void regions_invalidate(void) {
    expected.count = 0;
    for (size_t i = 0; i < count; i++)
        regions[i].is_translated = false;
}

void regions_set(uintptr_t start, size_t size, enum region_kind kind, uint64_t fingerprint) {
    uintptr_t end = start + round_up(size, PAGE);
    size_t first = index_from(start), last = first, added = 0;
    bool invalidates = false;
    for (; last < count && regions[last].start < end && start < end; last++) {
        const struct region *old = &regions[last];
        invalidates |= old->kind == FIXED_CODE && old->is_translated;
        if (old->kind == CHANGING_CODE && kind != CHANGING_CODE)
            revoke_permits(old->start > start ? old->start : start,
                           old->end < end ? old->end : end);
    }
    if (start == end || (first == last && kind == NO_CODE))
        return;
    if (invalidates || contradicts(&expected, (struct source){start, end, fingerprint}))
        cache_invalidate();
    /* A JIT opens and closes single pages, which must join up again. */
    if (kind == CHANGING_CODE) {
        first -= first > 0 && regions[first - 1].end == start && regions[first - 1].kind == kind;
        last += last < count && regions[last].start == end && regions[last].kind == kind;
        if (first < last && regions[first].kind == kind && regions[first].start < start)
            start = regions[first].start;
        if (first < last && regions[last - 1].kind == kind && regions[last - 1].end > end)
            end = regions[last - 1].end;
    }
    struct region with[3];
    if (first < last && regions[first].start < start) {
        with[added] = regions[first];
        with[added++].end = start;
    }
    if (kind != NO_CODE)
        with[added++] = (struct region){start, end, fingerprint, kind};
    if (first < last && regions[last - 1].end > end) {
        with[added] = regions[last - 1];
        with[added++].start = end;
    }
    replace(first, last, with, added);
    if (kind == FIXED_CODE && (fixed_size += size) > MUCH_CODE)
        cache_widen();
}
