/* The guest's mappings. They stay off the runtime's, and what it takes for executable is only
 * readable. The cache's lock keeps code from going away while it is being translated. */
#include "calls.h"

#include <linux/magic.h>
#include <sys/personality.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>

#include "../broker.h"
#include "../handlers.h"
#include "cache.h"
#include "regions.h"
#include "shared_cache.h"

static int without_exec(int protection) {
    return protection & PROT_EXEC ? (protection & ~PROT_EXEC) | PROT_READ : protection;
}

/* A call that fails may have done part of its work. */
static long update_regions(long result, uintptr_t start, size_t size, enum region_kind kind) {
    if (failed(result))
        regions_clear_fingerprints(start, size);
    else
        regions_set(start, size, kind, 0);
    unlock(&cache.lock);
    return result;
}

/* What mapping a file for execution gives, or a failure. One with no name is a JIT's. */
static long kind_of_file(int fd, int protection, int flags) {
    struct statfs system = {0};
    struct stat status;
    sys(fstatfs, fd, &system);
    if (system.f_flags & ST_NOEXEC)
        return -EPERM;
    if ((flags & MAP_TYPE) != MAP_PRIVATE || protection & PROT_WRITE ||
        (system.f_type == TMPFS_MAGIC && sys(fstat, fd, &status) == 0 && !status.st_nlink))
        return CHANGING_CODE;
    return FIXED_CODE;
}

long on_mmap(uintptr_t start, size_t size, int protection, int flags, int fd, off_t offset) {
    /* A huge page reaches further than `size` says. */
    if (start && !is_guests(start, flags & MAP_HUGETLB ? round_up(size, 1 << 30) : size)) {
        if (flags & (MAP_FIXED | MAP_FIXED_NOREPLACE))
            return flags & MAP_FIXED_NOREPLACE ? -EEXIST : -ENOMEM;
        start = 0;
    }
    long kind = !(protection & PROT_EXEC) ? NO_CODE
                : flags & MAP_ANONYMOUS   ? CHANGING_CODE
                                          : kind_of_file(fd, protection, flags);
    if (kind < 0)
        return kind;
    lock(&cache.lock);
    long address = sys(mmap, start, size, without_exec(protection), flags, fd, offset);
    if (!failed(address))
        regions_set(address, size, kind,
                    kind == FIXED_CODE ? shared_cache_fingerprint(fd, address - offset) : 0);
    else if (flags & MAP_FIXED)
        regions_clear_fingerprints(start, size);
    unlock(&cache.lock);
    return address;
}

/* A loader begins by mapping all of a library, wherever there is room. */
static bool is_library(int flags, int fd, off_t offset) {
    char magic[SELFMAG];
    return !offset && (flags & ~MAP_DENYWRITE) == MAP_PRIVATE &&
           (flags & MAP_DENYWRITE ||
            (sys(pread64, fd, magic, SELFMAG, 0) == SELFMAG && !memcmp(magic, ELFMAG, SELFMAG)));
}

long on_guest_mmap(uintptr_t start, size_t size, int protection, int flags, int fd, off_t offset) {
    if (!start && config->cache_seed && is_library(flags, fd, offset))
        return on_mmap(interceptor_load_address(fd, size), size, protection, flags, fd, offset);
    if (!(protection & PROT_EXEC) && !(flags & MAP_FIXED) && (!start || is_guests(start, size)))
        return FORWARD;
    return on_mmap(start, size, protection, flags, fd, offset);
}

long on_mprotect(uintptr_t start, size_t size, int protection) {
    enum { USUAL_STACK = 8 << 20 };
    if (!is_guests(start, size))
        return -ENOMEM;
    lock(&cache.lock);
    long result = sys(mprotect, start, size, without_exec(protection));
    const struct region *region = regions_at(start);
    if (region && start + size <= region->end && protection == (PROT_READ | PROT_EXEC))
        size = 0; /* It is code already, and stays the kind that it was. */
    else if (protection & PROT_GROWSDOWN && start > USUAL_STACK)
        start -= USUAL_STACK, size += USUAL_STACK;
    return update_regions(result, start, size, protection & PROT_EXEC ? CHANGING_CODE : NO_CODE);
}

long on_munmap(struct call *call, uintptr_t start, size_t size) {
    (void)call;
    if (!is_guests(start, size))
        return -EINVAL;
    lock(&cache.lock);
    return update_regions(sys(munmap, start, size), start, size, NO_CODE);
}

long on_mremap(uintptr_t start, size_t size, size_t new_size, int flags, uintptr_t new_start) {
    enum { KEEPS_OLD = 4 };
    if (!is_guests(start, size ?: 1) || (flags & MREMAP_FIXED && !is_guests(new_start, new_size)))
        return -EINVAL;
    lock(&cache.lock);
    enum region_kind kind = regions_at(start) ? CHANGING_CODE : NO_CODE;
    long address = sys(mremap, start, size, new_size, flags, new_start);
    if (!failed(address) && !(flags & KEEPS_OLD))
        regions_set(start, size, NO_CODE, 0);
    if (failed(address))
        regions_clear_fingerprints(start, size);
    return update_regions(address, failed(address) ? new_start : (uintptr_t)address, new_size,
                          kind);
}

long on_range(uintptr_t start, size_t size) {
    return is_guests(start, size) ? FORWARD : -ENOMEM;
}

long on_madvise(uintptr_t start, size_t size, int advice) {
    if (advice == MADV_DONTFORK) { /* A child could put other code in the hole. */
        lock(&cache.lock);
        regions_clear_fingerprints(start, size);
        unlock(&cache.lock);
    }
    return on_range(start, size);
}

long on_shmat(struct call *call, int id, uintptr_t start, int flags) {
    struct shmid_ds segment;
    long result = filter_check(call) ?: sys(shmctl, id, IPC_STAT, &segment);
    if (result < 0)
        return result;
    if (flags & SHM_REMAP)
        return -EINVAL;
    lock(&cache.lock);
    result = sys(shmat, id, start, flags & ~SHM_EXEC);
    return update_regions(result, result, segment.shm_segsz,
                          flags & SHM_EXEC ? CHANGING_CODE : NO_CODE);
}

long on_limit(struct call *call, int resource, long new_limit) {
    if ((resource != RLIMIT_AS && resource != RLIMIT_DATA) || !new_limit)
        return FORWARD;
    long result = interceptor_forward(call);
    lock(&cache.lock);
    cache_fit_limit();
    unlock(&cache.lock);
    return result;
}

long on_personality(unsigned persona) {
    return persona != ~0u && persona & READ_IMPLIES_EXEC ? -EINVAL : FORWARD;
}
