#include "cache.h"

#include <cpuid.h>
#include <sys/resource.h>

#include "emit.h"
#include "regions.h"
#include "shared_cache.h"

_Static_assert(sizeof(struct exit) == 32 && sizeof(struct mark) == 12, "");

enum {
    SMALLEST_SIZE = 1 << 20,
    MAX_IN_NARROW = 2000,
    FIRST_SLOTS = 1 << 14,
    AHEAD = 32 << 10,
    EMPTY = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
};

struct cache cache;

static uintptr_t code_ready, exits_ready, marks_ready; /* how far each has its pages */

static size_t max_marks(void) {
    return cache.code_size * 3 / 4 / sizeof(struct mark);
}

static size_t max_exits(void) {
    return cache.code_size / 2 / sizeof(struct exit);
}

static size_t max_literals(void) {
    return cache.code_size / 8 / sizeof(uint64_t);
}

/* A hash table of the marks that are entries finds the translation of an address. */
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

static void clear_entries(uint32_t slot_count) {
    cache.slot_count = slot_count;
    populate(cache.slots, slot_count * sizeof *cache.slots);
    memset(cache.slots, 0, slot_count * sizeof *cache.slots);
}

static void grow_slots(void) {
    size_t more = 4 * cache.slot_count;
    clear_entries(more < cache_max_slots() ? more : cache_max_slots());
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

static void populate_ahead(uintptr_t *ready, const void *used) {
    if ((uintptr_t)used + PAGE / 2 < *ready)
        return;
    uintptr_t start = *ready ?: (uintptr_t)used & -(uintptr_t)PAGE;
    populate((void *)start, AHEAD);
    *ready = start + AHEAD;
}

static void fill(uint64_t *table, size_t count, const void *value) {
    __asm__ volatile("rep stosq" : "+D"(table), "+c"(count) : "a"(value) : "memory");
}

static void clear_tables(void) {
    size_t count = cache_table_length(&cache);
    for (enum entry_kind entry_kind = BY_JUMP_TABLE; entry_kind < ENTRY_KINDS; entry_kind++) {
        populate(cache_table(entry_kind), count * sizeof(uint64_t));
        fill(cache_table(entry_kind), count, cache_miss(entry_kind, false));
    }
    cache.published_count = 0;
}

/* It counts against the limits on address space and data, of which the guest should have nearly
 * all. */
static size_t choose_size(void) {
    struct rlimit space = {RLIM_INFINITY}, data = space;
    sys(prlimit64, 0, RLIMIT_AS, NULL, &space);
    sys(prlimit64, 0, RLIMIT_DATA, NULL, &data);
    size_t size = FULL_SIZE;
    while (size > SMALLEST_SIZE && (size > space.rlim_cur / 64 || size > data.rlim_cur / 64))
        size /= 2;
    return size;
}

static size_t whole_size(void) {
    return cache.code_size * 5 / 2;
}

/* The memory may hold anything, since madvise brings back what came from the shared cache. */
static void lay_out(void) {
    cache.code_end = cache.code;
    cache.exits = (struct exit *)(cache.code + cache.code_size);
    cache.literals = (uint64_t *)(cache.exits + max_exits());
    cache.slots = (uint32_t *)(cache.literals + max_literals());
    cache.marks = (struct mark *)(cache.slots + cache_max_slots());
    cache.mark_count = cache.first_mark = cache.literal_count = cache.exit_count = 0;
    code_ready = exits_ready = marks_ready = 0;
    clear_entries(FIRST_SLOTS);
    for (enum entry_kind entry_kind = BY_JUMP_TABLE; entry_kind < ENTRY_KINDS; entry_kind++)
        cache_add_exit(EXIT_MISS, 0, landing_state(entry_kind))->entry_kind = entry_kind;
    for (enum entry_kind entry_kind = BY_JUMP_TABLE; entry_kind < ENTRY_KINDS; entry_kind++)
        cache_add_exit(EXIT_MISS, 0, landing_state(entry_kind) & ~RSP_IN_RCX)->entry_kind =
            entry_kind;
    cache.ready_exits = cache.first_exit = cache.exit_count;
    clear_tables();
}

/* Code that is in the shared cache names the cache and the tables by their addresses. */
void cache_start(void) {
    enum { LOW_SIZE = TABLES * WIDE_TABLE * sizeof(uint64_t) + PERMITS };
    cache.code_size = choose_size();
    long start = sys(mmap, shared_cache_address(), whole_size(), PROT_NONE, EMPTY, -1, 0);
    long low =
        sys(mmap, shared_cache_table_address(), LOW_SIZE, PROT_NONE, EMPTY | MAP_32BIT, -1, 0);
    if (failed(start) || failed(low))
        die("there is no room for translated code; is `ulimit -v` too low?");
    cache.code = (uint8_t *)start;
    cache.tables = (uint64_t *)low;
    cache.permits = (uint8_t *)(cache.tables + TABLES * WIDE_TABLE);
    bool is_taken = shared_cache_load();
    protect_range(cache.code, whole_size(), PROT_READ | PROT_WRITE | PROT_EXEC);
    protect_range(cache.tables, LOW_SIZE, PROT_READ | PROT_WRITE);
    if (is_taken) {
        code_ready = round_up((uintptr_t)cache.code_end, PAGE) + PAGE;
        exits_ready = round_up((uintptr_t)(cache.exits + cache.exit_count), PAGE) + PAGE;
        marks_ready = round_up((uintptr_t)(cache.marks + cache.mark_count), PAGE) + PAGE;
    } else {
        unsigned level, vendor, more, rest;
        __cpuid(0, level, vendor, more, rest);
        cache.has_fast_loop = vendor == signature_AMD_ebx;
        lay_out();
    }
}

void cache_link(uint32_t site, const void *target) {
    uint8_t *at = cache.code + site;
    uint32_t distance = (const uint8_t *)target - (at + 4);
    __asm__ volatile("mov %1, %0" : "=m"(*(uint32_t *)at) : "r"(distance) : "memory");
}

/* With no link left, each thread comes out at its next branch. */
void cache_invalidate(void) {
    __atomic_add_fetch(&cache.epoch, 1, __ATOMIC_SEQ_CST);
    for (; cache.first_exit < cache.exit_count; cache.first_exit++)
        if (cache.exits[cache.first_exit].kind == EXIT_BRANCH)
            cache_link(cache.exits[cache.first_exit].site, &cache.exits[cache.first_exit]);
    clear_tables();
    clear_entries(cache.slot_count);
    cache.first_mark = cache.mark_count;
    cache.entry_count = cache.stable_size = 0;
    regions_invalidate();
}

void cache_widen(void) {
    if (cache.is_wide)
        return;
    cache.is_wide = true;
    if (cache.code)
        cache_invalidate();
}

static void flush(size_t size) {
    cache_invalidate();
    for (struct thread *each = cache.threads; each; each = each->interceptor.next)
        while (__atomic_load_n(&each->interceptor.in_cache, __ATOMIC_SEQ_CST))
            sys(sched_yield);
    cache.code_size = size;
    protect_shrink(cache.code, whole_size());
    sys(madvise, cache.code, whole_size(), MADV_DONTNEED);
    lay_out();
}

void cache_make_room(void) {
    populate_ahead(&code_ready, cache.code_end);
    populate_ahead(&exits_ready, cache.exits + cache.exit_count);
    populate_ahead(&marks_ready, cache.marks + cache.mark_count);
    if (cache.published_count > MAX_IN_NARROW)
        cache_widen();
    if ((size_t)(cache.code_end - cache.code) + 2 * BLOCK_CODE < cache.code_size &&
        cache.mark_count + 2 * BLOCK_RECORDS < max_marks() &&
        cache.exit_count + 2 * BLOCK_RECORDS < max_exits() &&
        cache.literal_count + 2 * BLOCK_RECORDS < max_literals() &&
        cache.entry_count + 2 * BLOCK_RECORDS < cache_max_slots() / 2)
        return;
    cache_flush();
}

void cache_flush(void) {
    flush(cache.code_size);
}

void cache_fit_limit(void) {
    if (choose_size() < cache.code_size)
        flush(choose_size());
}

struct exit *cache_add_exit(enum exit_kind kind, uintptr_t pc, enum state state) {
    struct exit *exit = &cache.exits[cache.exit_count];
    *exit = (struct exit){.kind = kind, .state = state, .pc = pc};
    emit_jump_by_thread(emit_spill_number(exit->code, SPILL_EXIT, cache.exit_count),
                        INTERCEPTOR_EXIT);
    cache.exit_count++;
    return exit;
}

bool cache_is_current(uint32_t exit) {
    return exit >= cache.first_exit;
}

void cache_publish(struct mark *landing) {
    if (landing->is_published)
        return;
    landing->is_published = true;
    cache.published_count += !cache.is_wide;
    enum entry_kind entry_kind = landing->entry_kind;
    uint64_t *head = &cache_table(entry_kind)[landing->pc % cache_table_length(&cache)];
    unsigned skip = entry_kind == BY_RETURN_TABLE ? RESTORE_RSP_LENGTH : 0;
    unsigned chain = has_short_landing(landing->pc) ? SHORT_LANDING_CHAIN : LANDING_CHAIN;
    if (*head != (uintptr_t)cache_miss(entry_kind, false))
        cache_link(landing->host + skip + chain, (uint8_t *)*head + skip);
    __atomic_store_n(head, (uintptr_t)cache_host(landing), __ATOMIC_RELEASE);
}

struct exit cache_exit(uint32_t number) {
    if (number >= __atomic_load_n(&cache.ready_exits, __ATOMIC_ACQUIRE))
        signals_die(SIGSEGV);
    return cache.exits[number];
}

void cache_unwind(greg_t *registers, uintptr_t pc, enum state state) {
    enum { IN_AH = 0xd5, OVERFLOW = 0x800 };
    static const uint8_t SCRATCH[] = {0, REG_RBP, REG_RSI, REG_RDI};
    registers[REG_RIP] = state & PC_IN_RDX ? registers[REG_RDX] : (greg_t)pc;
    if (state & FLAGS_IN_AX)
        registers[REG_EFL] = (registers[REG_EFL] & ~(IN_AH | OVERFLOW)) |
                             (registers[REG_RAX] >> 8 & IN_AH) |
                             (registers[REG_RAX] & 0xff ? OVERFLOW : 0);
    if (state & RSP_IN_RCX)
        registers[REG_RSP] = registers[REG_RCX];
    if (state & RAX_SPILLED)
        registers[REG_RAX] = SPILLED(RAX);
    if (state & RCX_SPILLED)
        registers[REG_RCX] = SPILLED(RCX);
    if (state & RDX_SPILLED)
        registers[REG_RDX] = SPILLED(RDX);
    if (state & CALL_PUSHED)
        registers[REG_RSP] += 8;
    if (state & RDI_SPILLED)
        registers[SCRATCH[(state & RDI_SPILLED) / RBP_SPILLED]] = SPILLED(SCRATCH);
}

bool cache_unwind_anywhere(greg_t *registers) {
    size_t host = registers[REG_RIP] - (uintptr_t)cache.code;
    if (host - cache.code_size < max_exits() * sizeof(struct exit)) {
        struct exit exit = cache_exit((host - cache.code_size) / sizeof exit);
        cache_unwind(registers, exit.pc, exit.state);
        return true;
    }
    uint32_t low = 0, high = __atomic_load_n(&cache.mark_count, __ATOMIC_ACQUIRE);
    if (host >= cache.code_size || !high)
        return false;
    while (high - low > 1) {
        uint32_t middle = low + (high - low) / 2;
        *(cache.marks[middle].host <= host ? &low : &high) = middle;
    }
    struct mark mark = cache.marks[low];
    cache_unwind(registers, mark.pc + (mark.state & ADVANCES ? host - mark.host : 0), mark.state);
    return true;
}
