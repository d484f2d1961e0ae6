#include "cache.h"

#include <sys/resource.h>

#include "emit.h"

_Static_assert(sizeof(struct exit) == 32 && sizeof(struct mark) == 12, "");

enum {
    FULL_SIZE = 64 << 20, /* of the code. The records take one and a half times as much again */
    SMALLEST_SIZE = 1 << 20,
    WIDE_TABLE = 1 << 16,
    NARROW_TABLE = 1 << 13,
    MOST_IN_NARROW = 2000,
    FIRST_SLOTS = 1 << 14,
    SLOT_MARK = (1 << 22) - 1,
    AHEAD = 32 << 10,
    MISSES = 2, /* The first exits are those at the end of each table's chains. */
};

struct cache cache;

static size_t code_size;
static uintptr_t code_ready, exits_ready, marks_ready; /* how far each has its pages */
static uint32_t first_mark, first_exit;                /* of this epoch */
static uint32_t *slots; /* In SLOT_MARK, each has a mark's number plus one. */
static uint32_t slot_count, entry_count, published_count;

static size_t most_marks(void) {
    return code_size * 3 / 4 / sizeof(struct mark);
}

static size_t most_exits(void) {
    return code_size / 2 / sizeof(struct exit);
}

static size_t most_literals(void) {
    return code_size / 8 / sizeof(uint64_t);
}

static size_t most_slots(void) {
    return code_size / 8 / sizeof *slots;
}

/* Much cheaper than a fault for each page. An older kernel refuses, and the faults follow. */
static void populate(void *start, size_t size) {
    enum { POPULATE_WRITE = 23 };
    sys(madvise, start, size, POPULATE_WRITE);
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
    size_t count = cache.is_wide ? WIDE_TABLE : NARROW_TABLE;
    populate(cache.jump_table, count * sizeof(uint64_t));
    populate(cache.return_table, count * sizeof(uint64_t));
    fill(cache.jump_table, count, &cache.exits[0]);
    fill(cache.return_table, count, &cache.exits[1]);
    published_count = 0;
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
    return code_size * 5 / 2;
}

/* For memory that is all zeros. */
static void lay_out(void) {
    cache.code_end = cache.code;
    cache.exits = (struct exit *)(cache.code + code_size);
    cache.literals = (uint64_t *)(cache.exits + most_exits());
    slots = (uint32_t *)(cache.literals + most_literals());
    cache.marks = (struct mark *)(slots + most_slots());
    cache.mark_count = first_mark = cache.literal_count = cache.exit_count = 0;
    code_ready = exits_ready = marks_ready = 0;
    slot_count = FIRST_SLOTS;
    populate(slots, slot_count * sizeof *slots);
    cache_add_exit(EXIT_MISS, 0, LOOKING_UP)->way = BY_JUMP_TABLE;
    cache_add_exit(EXIT_MISS, 0, LOOKING_UP | RSP_SPILLED)->way = BY_RETURN_TABLE;
    cache.ready_exits = first_exit = MISSES;
    clear_tables();
}

void cache_start(void) {
    code_size = choose_size();
    size_t size = whole_size(), tables = 2 * WIDE_TABLE * sizeof(uint64_t);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    long start = sys(mmap, 0, size, PROT_NONE, flags, -1, 0);
    long low = sys(mmap, 0, tables, PROT_NONE, flags | MAP_32BIT, -1, 0);
    if (failed(start) || failed(low) || !is_near(start, (uintptr_t)exit_begin))
        die("there is no room for translated code; is `ulimit -v` too low?");
    guard_forever((void *)start, size, PROT_READ | PROT_WRITE | PROT_EXEC);
    guard_forever((void *)low, tables, PROT_READ | PROT_WRITE);
    cache.code = (uint8_t *)start;
    cache.jump_table = (uint64_t *)low;
    cache.return_table = cache.jump_table + WIDE_TABLE;
    lay_out();
}

void cache_link(uint32_t site, const void *target) {
    uint8_t *at = cache.code + site;
    uint32_t distance = (const uint8_t *)target - (at + 4);
    __asm__ volatile("mov %1, %0" : "=m"(*(uint32_t *)at) : "r"(distance) : "memory");
}

/* With no link left, each thread comes out at its next branch. */
void cache_forget(void) {
    __atomic_add_fetch(&cache.epoch, 1, __ATOMIC_SEQ_CST);
    for (; first_exit < cache.exit_count; first_exit++)
        if (cache.exits[first_exit].kind == EXIT_BRANCH)
            cache_link(cache.exits[first_exit].site, &cache.exits[first_exit]);
    clear_tables();
    memset(slots, 0, slot_count * sizeof *slots);
    first_mark = cache.mark_count;
    entry_count = 0;
}

void cache_widen(void) {
    if (cache.is_wide)
        return;
    cache.is_wide = true;
    if (cache.code)
        cache_forget();
}

static void start_anew(size_t size) {
    cache_forget();
    for (struct thread *each = cache.threads; each; each = each->catcher.next)
        while (__atomic_load_n(&each->catcher.in_cache, __ATOMIC_SEQ_CST))
            sys(sched_yield);
    code_size = size;
    guard_shrink(cache.code, whole_size());
    if (sys(madvise, cache.code, whole_size(), MADV_DONTNEED) < 0) /* after mlockall */
        memset(cache.code, 0, whole_size());
    lay_out();
}

void cache_make_room(void) {
    populate_ahead(&code_ready, cache.code_end);
    populate_ahead(&exits_ready, cache.exits + cache.exit_count);
    populate_ahead(&marks_ready, cache.marks + cache.mark_count);
    if (published_count > MOST_IN_NARROW)
        cache_widen();
    if ((size_t)(cache.code_end - cache.code) + 2 * BLOCK_CODE < code_size &&
        cache.mark_count + 2 * BLOCK_RECORDS < most_marks() &&
        cache.exit_count + 2 * BLOCK_RECORDS < most_exits() &&
        cache.literal_count + 2 * BLOCK_RECORDS < most_literals() &&
        entry_count + 2 * BLOCK_RECORDS < most_slots() / 2)
        return;
    cache_start_anew();
}

void cache_start_anew(void) {
    start_anew(code_size);
}

void cache_fit_limit(void) {
    if (choose_size() < code_size)
        start_anew(choose_size());
}

static uint64_t hash_of(uintptr_t pc, enum way way) {
    uint64_t mixed = (4 * pc + way) * 0x9e3779b97f4a7c15;
    return (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
}

/* With some bits of the hash in each slot, a search seldom has to look at another's mark. */
static uint32_t *slot_for(uintptr_t pc, enum way way, uint32_t *tag) {
    uint64_t hash = hash_of(pc, way);
    *tag = (hash >> 32) & ~SLOT_MARK;
    for (uint32_t index = hash >> 32;; index++) {
        uint32_t *slot = &slots[index & (slot_count - 1)];
        if (!*slot)
            return slot;
        const struct mark *mark = &cache.marks[(*slot & SLOT_MARK) - 1];
        if ((*slot & ~SLOT_MARK) == *tag && mark->pc == pc && mark->way == way)
            return slot;
    }
}

struct mark *cache_find(uintptr_t pc, enum way way) {
    uint32_t tag, found = *slot_for(pc, way, &tag);
    return found ? &cache.marks[(found & SLOT_MARK) - 1] : NULL;
}

static bool insert(struct mark *mark) {
    uint32_t tag, *slot = slot_for(mark->pc, mark->way, &tag);
    if (*slot)
        return false;
    *slot = tag | (mark - cache.marks + 1);
    mark->is_entry = true;
    return true;
}

static void grow_slots(void) {
    size_t old_size = slot_count * sizeof *slots;
    slot_count = 4 * slot_count < most_slots() ? 4 * slot_count : most_slots();
    memset(slots, 0, old_size);
    populate(slots, slot_count * sizeof *slots);
    for (uint32_t i = first_mark; i < cache.mark_count; i++)
        if (cache.marks[i].is_entry)
            insert(&cache.marks[i]);
}

bool cache_add_entry(struct mark *mark) {
    if (!insert(mark))
        return false;
    if (++entry_count > slot_count / 2)
        grow_slots();
    return true;
}

struct exit *cache_add_exit(enum exit_kind kind, uintptr_t pc, enum state state) {
    struct exit *exit = &cache.exits[cache.exit_count];
    *exit = (struct exit){.kind = kind, .state = state, .pc = pc};
    emit_jump(emit_spill_number(exit->code, SPILL_EXIT, cache.exit_count), exit_begin);
    cache.exit_count++;
    return exit;
}

bool cache_is_current(uint32_t exit) {
    return exit >= first_exit;
}

void cache_publish(struct mark *landing) {
    if (landing->is_published)
        return;
    landing->is_published = true;
    published_count += !cache.is_wide;
    uint64_t *table = landing->way == BY_JUMP_TABLE ? cache.jump_table : cache.return_table;
    uint64_t *head = &table[landing->pc % (cache.is_wide ? WIDE_TABLE : NARROW_TABLE)];
    unsigned chain = has_short_landing(landing->pc) ? SHORT_LANDING_CHAIN : LANDING_CHAIN;
    cache_link(landing->host + chain, (void *)*head);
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
    if (state & RAX_SPILLED)
        registers[REG_RAX] = SPILLED(RAX);
    if (state & RCX_SPILLED)
        registers[REG_RCX] = SPILLED(RCX);
    if (state & RDX_SPILLED)
        registers[REG_RDX] = SPILLED(RDX);
    if (state & RSP_SPILLED)
        registers[REG_RSP] = SPILLED(RSP);
    if (state & CALL_PUSHED)
        registers[REG_RSP] += 8;
    if (state & RDI_SPILLED)
        registers[SCRATCH[(state & RDI_SPILLED) / RBP_SPILLED]] = SPILLED(SCRATCH);
}

bool cache_unwind_anywhere(greg_t *registers) {
    size_t host = registers[REG_RIP] - (uintptr_t)cache.code;
    if (host - code_size < most_exits() * sizeof(struct exit)) {
        struct exit exit = cache_exit((host - code_size) / sizeof exit);
        cache_unwind(registers, exit.pc, exit.state);
        return true;
    }
    uint32_t low = 0, high = __atomic_load_n(&cache.mark_count, __ATOMIC_ACQUIRE);
    if (host >= code_size || !high)
        return false;
    while (high - low > 1) {
        uint32_t middle = low + (high - low) / 2;
        *(cache.marks[middle].host <= host ? &low : &high) = middle;
    }
    struct mark mark = cache.marks[low];
    cache_unwind(registers, mark.pc + (mark.state & ADVANCES ? host - mark.host : 0), mark.state);
    return true;
}
