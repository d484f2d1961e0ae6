/* Finds the translation of an address: a hash table of the marks that are entries. */
#include "cache.h"

enum { SLOT_MARK = (1 << 22) - 1 }; /* These bits of a slot have a mark's number plus one. */
enum { NEAR = 128 };

static uint64_t hash_of(uintptr_t pc, enum entry_kind entry_kind) {
    uint64_t mixed = (ENTRY_KINDS * pc + entry_kind) * 0x9e3779b97f4a7c15;
    return (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
}

/* With some bits of the hash in each slot, a search seldom has to look at another's mark. */
static uint32_t *slot_for(uintptr_t pc, enum entry_kind entry_kind, uint32_t *tag) {
    uint64_t hash = hash_of(pc, entry_kind);
    *tag = (hash >> 32) & ~SLOT_MARK;
    /* Neighbours in the code are neighbours here, since most of a search's cost is a cache miss. */
    uint32_t line = hash_of(pc / NEAR, 0) >> 32;
    for (uint32_t index = line + pc % NEAR / 4;; index++) {
        uint32_t *slot = &cache.slots[index & (cache.slot_count - 1)];
        if (!*slot)
            return slot;
        const struct mark *mark = &cache.marks[(*slot & SLOT_MARK) - 1];
        if ((*slot & ~SLOT_MARK) == *tag && mark->pc == pc && mark->entry_kind == entry_kind)
            return slot;
    }
}

struct mark *cache_find(uintptr_t pc, enum entry_kind entry_kind) {
    uint32_t tag, found = *slot_for(pc, entry_kind, &tag);
    return found ? &cache.marks[(found & SLOT_MARK) - 1] : NULL;
}

static bool insert(struct mark *mark) {
    uint32_t tag, *slot = slot_for(mark->pc, mark->entry_kind, &tag);
    if (*slot)
        return false;
    *slot = tag | (mark - cache.marks + 1);
    mark->is_entry = true;
    return true;
}

void cache_clear_entries(uint32_t slot_count) {
    cache.slot_count = slot_count;
    populate(cache.slots, slot_count * sizeof *cache.slots);
    memset(cache.slots, 0, slot_count * sizeof *cache.slots);
}

static void grow_slots(void) {
    size_t more = 4 * cache.slot_count;
    cache_clear_entries(more < cache_max_slots() ? more : cache_max_slots());
    for (uint32_t i = cache.first_mark; i < cache.mark_count; i++)
        if (cache.marks[i].is_entry)
            insert(&cache.marks[i]);
}

bool cache_add_entry(struct mark *mark) {
    if (!insert(mark))
        return false;
    if (++cache.entry_count > cache.slot_count / 2)
        grow_slots();
    return true;
}
