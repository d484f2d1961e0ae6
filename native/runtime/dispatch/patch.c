/* Patches hot call sites. Only two shapes are touched, in which the instruction boundaries follow
 * from the `syscall` that has just trapped. Everything else keeps trapping.
 *
 *     mov $number, %eax      becomes   jmp stub
 *     syscall                          syscall      (still there for any jump to it)
 *
 *     syscall                becomes   jmp padding
 *     cmp $-4096, %rax; ja; ret        (unchanged)
 *     padding                          jmp stub
 */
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
    REX_B = 0x41,
};

struct stub {
    uint8_t code[24];
    uint8_t *origin;
};

struct page {
    struct stub stubs[PAGE / sizeof(struct stub) - 1];
    void *entry;
    size_t used;
};

static struct {
    uint8_t *site;
    unsigned traps;
} counters[COUNTERS];
static struct page *pages[MAX_PAGES];
static int patching;

uint8_t *patch_origin(uintptr_t address) {
    for (int i = 0; i < MAX_PAGES && pages[i]; i++)
        if (address - (uintptr_t)pages[i] < sizeof pages[i]->stubs)
            return pages[i]->stubs[(address - (uintptr_t)pages[i]) / sizeof(struct stub)].origin;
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

static uint8_t *emit_mov_eax(uint8_t *at, uint32_t value) {
    return emit(at, "\xb8", value);
}

static uint8_t *emit_lea_rcx(uint8_t *at, const void *target) {
    return emit_relative(at, "\x48\x8d\x0d", target);
}

static uint8_t *emit_jump_through(uint8_t *at, void *const *pointer) {
    return emit_relative(at, "\xff\x25", pointer);
}

/* One store within one cache line, so that another thread runs the old bytes or the new. */
static void store(uint8_t *at, const uint8_t *bytes, size_t size) {
    uintptr_t line_end = round_up((uintptr_t)at + 1, 64);
    uint8_t *start = (uintptr_t)at + 8 <= line_end ? at : (uint8_t *)line_end - 8;
    uint64_t word;
    memcpy(&word, start, sizeof word);
    memcpy((uint8_t *)&word + (at - start), bytes, size);
    __asm__ volatile("xchg %0, (%1)" : "+r"(word) : "r"(start) : "memory");
}

static bool fits_line(const uint8_t *at, size_t size) {
    return (uintptr_t)at % 64 + size <= 64;
}

static bool loads_number(const uint8_t *site, uint32_t number) {
    const uint8_t *mov = site - JUMP_LENGTH;
    return mov[0] == MOV_EAX && mov[-1] != REX_B && !memcmp(mov + 1, &number, sizeof number) &&
           fits_line(mov, JUMP_LENGTH);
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
    return long_nop && fits_line(site, SYSCALL_LENGTH) ? padding : NULL;
}

static void patch(uint8_t *site, uint32_t number) {
    enum { BEFORE = JUMP_LENGTH + 1, AFTER = 24 };
    if (!is_plain_code((uintptr_t)site - BEFORE, (uintptr_t)site + AFTER))
        return;
    bool by_mov = loads_number(site, number);
    /* A site that takes any number, such as syscall(2)'s, could be asked to clone. */
    bool zeroes_eax = number == 0 && site[-2] == 0x31 && site[-1] == 0xc0;
    bool is_fixed = zeroes_eax || !memcmp(site - sizeof number, &number, sizeof number);
    uint8_t *from = by_mov ? site - JUMP_LENGTH : is_fixed ? find_padding(site) : NULL;
    struct page *page = from ? page_near(site) : NULL;
    uintptr_t start = ((uintptr_t)site - BEFORE) & -(uintptr_t)PAGE;
    size_t size = (uintptr_t)site + AFTER - start;
    if (!page || sys(mprotect, start, size, PROT_READ | PROT_WRITE | PROT_EXEC) < 0)
        return;

    struct stub *stub = &page->stubs[page->used++];
    stub->origin = by_mov ? from : site;
    uint8_t *code = by_mov ? emit_mov_eax(stub->code, number) : stub->code;
    emit_jump_through(emit_lea_rcx(code, site + SYSCALL_LENGTH), &page->entry);
    uint8_t jump[JUMP_LENGTH] = {JUMP};
    memcpy(jump + 1, &(uint32_t){stub->code - (from + JUMP_LENGTH)}, 4);
    if (by_mov) {
        store(from, jump, sizeof jump);
    } else {
        memcpy(from, jump, sizeof jump);
        store(site, (uint8_t[]){SHORT_JUMP, from - (site + SYSCALL_LENGTH)}, SYSCALL_LENGTH);
    }
    sys(mprotect, start, size, PROT_READ | PROT_EXEC);
}

void patch_consider(uint8_t *site, long number) {
    __auto_type counter = &counters[((uintptr_t)site * 0x9e3779b97f4a7c15) >> 56];
    if (counter->site != site) {
        counter->site = site;
        counter->traps = 0;
    }
    if (++counter->traps != HOT || __atomic_exchange_n(&patching, 1, __ATOMIC_ACQUIRE))
        return;
    patch(site, number);
    unlock(&patching);
}
