/* Patches hot call sites. Only three shapes are touched, in which the instruction boundaries follow
 * from the `syscall` that has just trapped. Everything else keeps trapping.
 *
 *     mov $number, %eax      becomes   jmp stub     (likewise for the last move of syscall(2))
 *     syscall                          syscall      (still there for any jump to it)
 *
 *     syscall                becomes   jmp padding
 *     cmp $-4096, %rax; ja; ret        (unchanged)
 *     padding                          jmp stub
 *
 *     syscall                becomes   nop; test $0xf9, %al
 *     cmp $-4096, %rax                 jmp stub
 *
 * In the last, the comparison's old address has the byte 0xf9, which is `stc`. So the carry flag
 * tells the stub whether to make the call or, for whoever comes back from one, the comparison. */
#include "dispatch.h"

enum {
    HOT = 16, /* a patch costs about as much as this many traps */
    COUNTERS = 256,
    MAX_PAGES = 32,
    JUMP_LENGTH = 5,
    REACH = 0x7ff00000,
    MOV_EAX = 0xb8,
    JUMP = 0xe9,
    SHORT_JUMP = 0xeb,
    JUMP_IF_CARRY = 0x72,
    REX_B = 0x41,
    COMPARE_LENGTH = 6,
    FORK_LENGTH = 3,   /* of what sets or clears the carry flag */
    BRANCH_LENGTH = 2, /* of a stub's `jc` */
    CALL_LENGTH = 13,  /* of what `emit_call` writes */
};

struct stub {
    uint8_t code[31];
    bool compares; /* the third shape */
    uint8_t *origin;
};

struct page {
    struct stub stubs[PAGE / sizeof(struct stub) - 1];
    void *entry;
    size_t used;
};

static struct {
    uint16_t tag, traps;
} counters[COUNTERS];
static struct page *pages[MAX_PAGES];
static int patching;
bool patch_is_threaded;

uint8_t *patch_origin(uintptr_t address) {
    for (int i = 0; i < MAX_PAGES && pages[i]; i++) {
        size_t offset = address - (uintptr_t)pages[i];
        if (offset >= sizeof pages[i]->stubs)
            continue;
        const struct stub *stub = &pages[i]->stubs[offset / sizeof *stub];
        offset %= sizeof *stub;
        if (stub->compares && offset == 0)
            return stub->origin + FORK_LENGTH;
        return stub->origin +
               (stub->compares && offset >= BRANCH_LENGTH + CALL_LENGTH ? SYSCALL_LENGTH : 0);
    }
    return NULL;
}

/* Whether the bytes lie in a private, read-only mapping of a file's code: a JIT's is left alone. */
static bool is_plain_code(uintptr_t first, uintptr_t last) {
    long fd = sys(open, "/proc/self/maps", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    char chunk[1024], line[128];
    size_t length = 0;
    uintptr_t start = 0, end = 0;
    const char *rest = "";
    for (long size; end <= first && (size = sys(read, fd, chunk, sizeof chunk)) > 0;) {
        for (long i = 0; i < size && end <= first; i++) {
            if (chunk[i] != '\n') {
                line[length] = chunk[i];
                length += length < sizeof line - 1;
                continue;
            }
            line[length] = 0;
            length = 0;
            rest = line;
            start = take_number(&rest, 16);
            rest++;
            end = take_number(&rest, 16);
        }
    }
    sys(close, fd);
    if (start > first || last >= end || !after(rest, " r-xp "))
        return false;
    while (*rest && *rest != '/')
        rest++;
    return *rest;
}

static bool is_near(const void *one, const void *other) {
    return (uintptr_t)one - (uintptr_t)other + REACH < 2ul * REACH;
}

static struct page *map_page_near(uint8_t *site) {
    /* Below the program: above it lies the room for brk. */
    for (uintptr_t distance = 1 << 20; distance < REACH && distance < (uintptr_t)site;
         distance *= 2) {
        uintptr_t hint = ((uintptr_t)site - distance) & -(uintptr_t)PAGE;
        long page = sys(mmap, hint, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
        if (!failed(page))
            return (struct page *)page;
    }
    return NULL;
}

static struct page *page_near(uint8_t *site) {
    for (int i = 0; i < MAX_PAGES; i++) {
        if (!pages[i] && (pages[i] = map_page_near(site)))
            pages[i]->entry = patched_entry;
        if (!pages[i] || (is_near(pages[i], site) && pages[i]->used < COUNT(pages[i]->stubs)))
            return pages[i];
    }
    return NULL;
}

static uint8_t *emit(uint8_t *at, const char *opcode, uint32_t operand) {
    at = (uint8_t *)put_text((char *)at, opcode);
    memcpy(at, &operand, sizeof operand);
    return at + sizeof operand;
}

static uint8_t *emit_relative(uint8_t *at, const char *opcode, const void *target) {
    return emit(at, opcode, (const uint8_t *)target - (at + strlen(opcode) + 4));
}

static uint8_t *emit_jump(uint8_t *at, const void *target) {
    return emit_relative(at, "\xe9", target);
}

/* lea after(%rip), %rcx; jmp *entry(%rip) */
static uint8_t *emit_call(uint8_t *at, const uint8_t *site, const struct page *page) {
    at = emit_relative(at, "\x48\x8d\x0d", site + SYSCALL_LENGTH);
    return emit_relative(at, "\xff\x25", &page->entry);
}

static uint8_t *emit_copy(uint8_t *at, const uint8_t *code, size_t size) {
    return (uint8_t *)memcpy(at, code, size) + size;
}

/* One store within one cache line, so that another thread runs the old bytes or the new. */
static void store(uint8_t *at, const uint8_t *bytes, size_t size) {
    if (!patch_is_threaded) {
        memcpy(at, bytes, size);
        return;
    }
    uintptr_t line_end = round_up((uintptr_t)at + 1, 64);
    uint8_t *start = (uintptr_t)at + 8 <= line_end ? at : (uint8_t *)line_end - 8;
    uint64_t word;
    memcpy(&word, start, sizeof word);
    memcpy((uint8_t *)&word + (at - start), bytes, size);
    __asm__ volatile("xchg %0, (%1)" : "+r"(word) : "r"(start) : "memory");
}

static bool can_store(const uint8_t *at, size_t size) {
    return !patch_is_threaded || (uintptr_t)at % 64 + size <= 64;
}

static bool follows_move(const uint8_t *site, uint32_t number) {
    /* mov %r9, %r8; mov 8(%rsp), %r9 */
    static const uint8_t last_arguments[] = {0x4d, 0x89, 0xc8, 0x4c, 0x8b, 0x4c, 0x24, 0x08};
    const uint8_t *mov = site - JUMP_LENGTH;
    return can_store(mov, JUMP_LENGTH) &&
           ((mov[0] == MOV_EAX && mov[-1] != REX_B && !memcmp(mov + 1, &number, sizeof number)) ||
            !memcmp(site - sizeof last_arguments, last_arguments, sizeof last_arguments));
}

/* A site that takes any number could be asked to clone, and then needs its `syscall`. */
static bool has_fixed_number(const uint8_t *site, uint32_t number) {
    for (const uint8_t *at = site - PATCH_BEFORE; at <= site - JUMP_LENGTH; at++)
        if (at[0] == MOV_EAX && !memcmp(at + 1, &number, sizeof number))
            return true;
    for (const uint8_t *at = site - 8; number == 0 && at <= site - 2; at++)
        if (at[0] == 0x31 && at[1] == 0xc0) /* xor %eax, %eax */
            return true;
    return false;
}

/* The alignment after the `ret` of a C library's wrapper, if a jump fits there. */
static uint8_t *find_padding(uint8_t *site) {
    static const uint8_t compare[] = {0x48, 0x3d, 0x00, 0xf0, 0xff, 0xff, 0x77};
    uint8_t *ret = site + SYSCALL_LENGTH + sizeof compare + 1, *padding = ret + 1, *nop = padding;
    if (memcmp(site + SYSCALL_LENGTH, compare, sizeof compare) || *ret != 0xc3)
        return NULL;
    while (nop < padding + 3 && (*nop == 0x66 || *nop == 0x2e))
        nop++;
    bool long_nop =
        nop[0] == 0x0f && nop[1] == 0x1f && (nop[2] == 0x44 || nop[2] == 0x80 || nop[2] == 0x84);
    return long_nop && can_store(site, SYSCALL_LENGTH) ? padding : NULL;
}

/* Where the jump to a stub can go, or NULL. */
static uint8_t *find_jump_site(uint8_t *site, uint32_t number) {
    if (site[0] != 0x0f) /* Another thread has patched it since the trap. */
        return NULL;
    if (follows_move(site, number))
        return site - JUMP_LENGTH;
    if (!has_fixed_number(site, number))
        return NULL;
    bool compares =
        site[2] == 0x48 && site[3] == 0x3d && can_store(site, SYSCALL_LENGTH + COMPARE_LENGTH);
    return find_padding(site) ?: compares ? site + FORK_LENGTH : NULL;
}

void patch_writable(uint8_t *site, uint32_t number) {
    uint8_t *from = find_jump_site(site, number);
    struct page *page = from ? page_near(site) : NULL;
    if (!page)
        return;
    struct stub *stub = &page->stubs[page->used++];
    stub->origin = from < site ? from : site;
    stub->compares = from == site + FORK_LENGTH;
    uint8_t bytes[] = {0x90, 0xa8, 0xf9, JUMP, 0, 0, 0, 0}, *jump = bytes + FORK_LENGTH;
    memcpy(jump + 1, &(uint32_t){stub->code - (from + JUMP_LENGTH)}, sizeof(uint32_t));
    if (from < site) {
        emit_call(emit_copy(stub->code, from, JUMP_LENGTH), site, page);
        store(from, jump, JUMP_LENGTH);
    } else if (stub->compares) {
        uint8_t *code =
            emit_copy(stub->code, (uint8_t[]){JUMP_IF_CARRY, CALL_LENGTH}, BRANCH_LENGTH);
        code = emit_copy(emit_call(code, site, page), site + SYSCALL_LENGTH, COMPARE_LENGTH);
        emit_jump(code, site + sizeof bytes);
        store(site, bytes, sizeof bytes);
    } else {
        emit_call(stub->code, site, page);
        memcpy(from, jump, JUMP_LENGTH);
        store(site, (uint8_t[]){SHORT_JUMP, from - (site + SYSCALL_LENGTH)}, SYSCALL_LENGTH);
    }
}

static void patch(uint8_t *site, uint32_t number) {
    uintptr_t start = ((uintptr_t)site - PATCH_BEFORE) & -(uintptr_t)PAGE;
    size_t size = (uintptr_t)site + PATCH_AFTER - start;
    if (!is_plain_code((uintptr_t)site - PATCH_BEFORE, (uintptr_t)site + PATCH_AFTER) ||
        !find_jump_site(site, number) ||
        sys(mprotect, start, size, PROT_READ | PROT_WRITE | PROT_EXEC) < 0)
        return;
    patch_writable(site, number);
    sys(mprotect, start, size, PROT_READ | PROT_EXEC);
}

void patch_count_trap(uint8_t *site, long number) {
    uint64_t hash = (uintptr_t)site * 0x9e3779b97f4a7c15;
    __auto_type counter = &counters[hash >> 56];
    uint16_t tag = hash >> 40;
    if (__atomic_exchange_n(&counter->tag, tag, __ATOMIC_RELAXED) != tag)
        counter->traps = 0;
    if (counter->traps > HOT || ++counter->traps != HOT ||
        __atomic_exchange_n(&patching, 1, __ATOMIC_ACQUIRE))
        return;
    patch(site, number);
    unlock(&patching);
}
