/* The runtime's memory is open to the guest here, so nothing needs protecting. */
#include "dispatch.h"

void interceptor_prepare(void) {
}

void *map_own(size_t size, int protection, int flags, int fd, off_t offset) {
    long address = sys(mmap, 0, size, protection, flags, fd, offset);
    return failed(address) ? NULL : (void *)address;
}

long on_mmap(uintptr_t start, size_t size, int protection, int flags, int fd, off_t offset) {
    return sys(mmap, start, size, protection, flags, fd, offset);
}

long on_mprotect(uintptr_t start, size_t size, int protection) {
    return sys(mprotect, start, size, protection);
}

bool is_guests(uintptr_t start, size_t size) {
    return start + size >= start;
}

uintptr_t interceptor_load_address(int fd, size_t size) {
    (void)fd, (void)size;
    return 0;
}
