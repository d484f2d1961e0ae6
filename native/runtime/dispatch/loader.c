/* Every process begins with the same few dozen calls of the dynamic loader's, and no site of those
 * gets hot. So the sandbox's first processes note where they trap, and later ones that map the same
 * file patch those sites before it runs. */
#include "../broker.h"
#include "dispatch.h"

/* musl's loader is its whole library, and each patched page is a copy. */
enum { MAX_TRAPS = 48, NUMBER_BITS = 16 };

static uint8_t *code;
static size_t code_size;
static unsigned traps;

static bool is_the_shared_one(int fd) {
    struct stat status;
    if (sys(fstat, fd, &status) < 0)
        return false;
    uint64_t fields[] = {status.st_dev, status.st_ino, status.st_size, status.st_ctim.tv_sec,
                         status.st_ctim.tv_nsec};
    uint64_t file = 0, first = 0;
    for (size_t i = 0; i < COUNT(fields); i++)
        file = ((file ^ file >> 32) + fields[i]) * 0x9e3779b97f4a7c15;
    return __atomic_compare_exchange_n(&shared->loader.file, &first, file | 1, false,
                                       __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE) ||
           first == (file | 1);
}

void loader_mapped(int fd, void *start, size_t size) {
    if (size <= PATCH_BEFORE + PATCH_AFTER || !is_the_shared_one(fd))
        return;
    code = start;
    code_size = size;
    const uint64_t *sites = shared->loader.sites;
    if (!sites[0] || sys(mprotect, code, size, PROT_READ | PROT_WRITE | PROT_EXEC) < 0)
        return;
    for (int i = 0; i < LOADER_SITES; i++) {
        uint64_t site = __atomic_load_n(&sites[i], __ATOMIC_RELAXED), offset = site >> NUMBER_BITS;
        uint16_t number = site;
        if (offset >= PATCH_BEFORE && offset < size - PATCH_AFTER && can_patch(number) &&
            !memcmp(code + offset, "\x0f\x05", SYSCALL_LENGTH))
            patch_writable(code + offset, number);
    }
    sys(mprotect, code, size, PROT_READ | PROT_EXEC);
}

void loader_record_trap(const uint8_t *site, long number) {
    if (traps >= MAX_TRAPS || (traps++, (size_t)(site - code) >= code_size))
        return;
    uint64_t found = (uint64_t)(site - code) << NUMBER_BITS | number;
    for (int i = 0; i < LOADER_SITES; i++) {
        uint64_t held = 0;
        if (__atomic_compare_exchange_n(&shared->loader.sites[i], &held, found, false,
                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED) ||
            held == found)
            return;
    }
}
