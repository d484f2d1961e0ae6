/* The ELF loader, in an address space that is only written down: nothing is mapped or run.
 * It must keep to the room that it reserved, and write only where a write cannot fault. */
#include "interceptor.h"
#include "elf_image.h"

static void *clear(void *start, int byte, size_t size);
#define memset clear
#include "elf_image.c"

static const uintptr_t TOP = (1ul << 47) - PAGE, BOTTOM = 1 << 16;

static struct mapping {
    uintptr_t start, end, offset;
    int protection;
} room, latest;
static size_t file_size;

long harness_call(long number, long a, long b, long c, long d, long e, long f) {
    if (number != NR_mmap) {
        CHECK(number == NR_pread64);
        long result = pread(a, (void *)b, c, d);
        return result < 0 ? -errno : result;
    }
    CHECK(!room.end && c == PROT_NONE && !(d & MAP_FIXED) && a % PAGE == 0);
    if (!b || (uintptr_t)b > TOP - BOTTOM)
        return b ? -ENOMEM : -EINVAL;
    uintptr_t size = round_up(b, PAGE), start = d & MAP_FIXED_NOREPLACE ? a : TOP - size;
    if (start < BOTTOM || start + size > TOP)
        return -ENOMEM;
    room = (struct mapping){start, start + size};
    return start;
}

uintptr_t interceptor_load_address(int fd, size_t size) {
    (void)fd, (void)size;
    return 0;
}

long on_mmap(uintptr_t start, size_t size, int protection, int flags, int fd, off_t offset) {
    CHECK(size && start % PAGE == 0 && offset % PAGE == 0);
    CHECK(start >= room.start && start < room.end && size <= room.end - start);
    if (offset < 0)
        return -EOVERFLOW;
    latest = (struct mapping){start, round_up(start + size, PAGE), offset, protection};
    return start;
}

static void *clear(void *start, int byte, size_t size) {
    uintptr_t at = (uintptr_t)start;
    if (size) {
        CHECK(latest.protection & PROT_WRITE && at >= latest.start && at + size == latest.end);
        CHECK(latest.offset + (latest.end - PAGE - latest.start) < file_size); /* or SIGBUS */
    }
    return start;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static int fd;
    fill(&fd, data, file_size = size);
    room = latest = (struct mapping){0};
    struct elf elf;
    struct image image;
    char path[PATH_MAX];
    if (elf_read(fd, &elf) < 0 || elf_interpreter(fd, &elf, path) < 0)
        return 0;
    bool wants_interpreter = false;
    for (int i = 0; i < elf.header.e_phnum; i++)
        wants_interpreter |= elf.segments[i].p_type == PT_INTERP;
    CHECK(wants_interpreter == (strlen(path) > 0));
    if (elf_map(fd, &elf, &image) < 0)
        return 0;
    CHECK(image.bias % PAGE == 0 && (elf.header.e_type == ET_DYN || !image.bias));
    CHECK(!image.segments || (image.segments >= room.start && image.segments < room.end));
    return 0;
}
