/* Keeps the runtime's memory from the guest.
 *
 * A protection key stops writes by guest code, and by the kernel in a forwarded call. The calls
 * that change mappings ask `is_guests`. So that this needs no lock, all that the runtime maps after
 * its start lies in one range, which the common sanitizers leave alone. */
#include "translate.h"

extern char _end[] __attribute__((visibility("hidden")));

static const uintptr_t HEAP_START = 0x561000000000, HEAP_SIZE = 1ul << 36;
static const uint32_t ONLY_COMMON_KEY = 0x55555554; /* what a process starts with */

static struct range {
    uintptr_t start, end;
} ranges[4];
static unsigned range_count;
static long key;
static uintptr_t heap_used;

uint32_t protect_guest_pkru(void) {
    return key > 0 ? ONLY_COMMON_KEY ^ 3u << 2 * key : 0; /* read, but no write */
}

static long protect(void *start, size_t size, int protection) {
    return key > 0 ? sys(pkey_mprotect, start, size, protection, key)
                   : sys(mprotect, start, size, protection);
}

void protect_range(void *start, size_t size, int protection) {
    ranges[range_count++] = (struct range){(uintptr_t)start, (uintptr_t)start + size};
    if (protect(start, size, protection) < 0)
        die("this host refuses the executable memory that translation needs");
}

void protect_shrink(void *start, size_t size) {
    for (struct range *each = ranges; each < ranges + range_count; each++) {
        uintptr_t end = each->start + size;
        if (each->start == (uintptr_t)start && sys(munmap, end, each->end - end) == 0)
            each->end = end;
    }
}

bool unprotect_range(void *start, size_t size) {
    return key <= 0 || sys(pkey_mprotect, start, size, PROT_READ | PROT_WRITE, 0) == 0;
}

void interceptor_prepare(void) {
    key = sys(pkey_alloc, 0, 0);
    this_interceptor()->holds_signals = true; /* as they are at every exec of the runtime */
    ranges[range_count++] = (struct range){HEAP_START, HEAP_START + HEAP_SIZE};
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)__ehdr_start;
    const Elf64_Phdr *segments = (const Elf64_Phdr *)(__ehdr_start + header->e_phoff);
    for (int i = 0; i < header->e_phnum; i++) {
        if (segments[i].p_type != PT_LOAD || !(segments[i].p_flags & PF_W))
            continue;
        char *start = (char *)__ehdr_start + (segments[i].p_vaddr & -(uintptr_t)PAGE);
        protect_range(start, round_up(_end - start, PAGE), PROT_READ | PROT_WRITE);
        ranges[range_count - 1].start = (uintptr_t)__ehdr_start;
    }
}

bool is_guests(uintptr_t start, size_t size) {
    uintptr_t end = start + size;
    for (const struct range *each = ranges; each < ranges + range_count; each++)
        if (start < each->end && end > each->start)
            return false;
    return end >= start;
}

/* It is closed until it has its key, so another thread cannot write first. */
void *map_own(size_t size, int protection, int flags, int fd, off_t offset) {
    enum { MAX_TRIES = 1 << 16 };
    size = round_up(size, PAGE);
    for (int tries = 0; tries < MAX_TRIES && size < HEAP_SIZE; tries++) {
        uintptr_t position = __atomic_fetch_add(&heap_used, size, __ATOMIC_RELAXED) % HEAP_SIZE;
        if (position + size > HEAP_SIZE)
            continue;
        bool needs_key = key > 0 && protection & PROT_WRITE;
        long address = sys(mmap, HEAP_START + position, size, needs_key ? PROT_NONE : protection,
                           flags | MAP_FIXED_NOREPLACE, fd, offset);
        if (address == -EEXIST)
            continue;
        if (failed(address))
            break;
        if (!needs_key || protect((void *)address, size, protection) == 0)
            return (void *)address;
        sys(munmap, address, size);
        break;
    }
    return NULL;
}
