/* Reaches the guest's memory. A fault in the runtime would be fatal, so each page is first offered
 * to a system call that does nothing but touch it. The answer is cached for TTL_CYCLES, unless the
 * guest changes its mappings. */
#include "interceptor.h"

uintptr_t guest_stack_top;
uint64_t guest_remappings;

/* The part of the first thread's stack that is in use needs no asking. */
static bool is_on_stack(uintptr_t address) {
    enum { NEAR = 8 << 20 };
    uintptr_t pointer = this_thread()->guest_stack;
    return guest_stack_top - pointer < NEAR && address >= pointer && address < guest_stack_top;
}

static bool try_reading(uintptr_t address) {
    enum { NO_SUCH_HOW = -1 };
    return address >= PAGE && sys(rt_sigprocmask, NO_SUCH_HOW, address & -8ul, 0, 8) == -EINVAL;
}

/* Adds zero to a word, atomically, and wakes nobody. */
static bool try_writing(uintptr_t address) {
    enum { WAKE_OP_PRIVATE = 5 | 128, ADD_ZERO = 1 << 28 | 1 << 24 | 1 };
    int unused = 0;
    return sys(futex, &unused, WAKE_OP_PRIVATE, 0, 0, address & -4ul, ADD_ZERO) >= 0;
}

static bool allows(uintptr_t address, int use) {
    if (is_on_stack(address))
        return true;
    struct known_pages *known = &this_thread()->known_pages;
    uint64_t remappings = __atomic_load_n(&guest_remappings, __ATOMIC_ACQUIRE),
             now = __builtin_ia32_rdtsc();
    if (remappings != known->remappings || now - known->since > TTL_CYCLES)
        *known = (struct known_pages){remappings, now};
    uintptr_t *page = &known->pages[address / PAGE % COUNT(known->pages)];
    if ((*page ^ address) < PAGE && *page & use)
        return true;
    if (!(use == PROT_READ ? try_reading : try_writing)(address))
        return false;
    *page = (address & -(uintptr_t)PAGE) | PROT_READ | use;
    return true;
}

static bool every_page(uintptr_t address, size_t size, int use) {
    if (address + size < address)
        return false;
    for (uintptr_t at = address; at < address + size; at = round_up(at + 1, PAGE))
        if (!allows(at, use))
            return false;
    return true;
}

long guest_read(void *to, long address, size_t size) {
    if (!every_page(address, size, PROT_READ))
        return -EFAULT;
    memcpy(to, (void *)address, size);
    return 0;
}

long guest_write(long address, const void *from, size_t size) {
    if (!is_guests(address, size) || !every_page(address, size, PROT_WRITE))
        return -EFAULT;
    memcpy((void *)address, from, size);
    return 0;
}

long guest_string(char *to, long address, size_t capacity) {
    for (size_t length = 0; length < capacity; length++) {
        uintptr_t at = address + length;
        if ((length == 0 || at % PAGE == 0) && !allows(at, PROT_READ))
            return -EFAULT;
        if (!(to[length] = *(char *)at))
            return length;
    }
    return -ENAMETOOLONG;
}

long guest_append_vector(struct arena *arena, long address) {
    for (uintptr_t at = address; at; at += sizeof(long)) {
        bool new_page = at == (uintptr_t)address || (at + 7) % PAGE < sizeof(long);
        if (new_page && !every_page(at, sizeof(long), PROT_READ))
            return -EFAULT;
        if (!*(long *)at)
            break;
        long *slot = arena_extend(arena, sizeof *slot);
        if (!slot)
            return -ENOMEM;
        *slot = *(long *)at;
    }
    return 0;
}
