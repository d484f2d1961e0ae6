/* Keeps the runtime's own descriptors out of the guest's way. All others are the guest's, and real,
 * so reads, offsets and fork need no emulation. */
#include <sched.h>

#include "handlers.h"

_Alignas(256) uint8_t descriptors_watched[256];
static uint32_t closings[COUNT(descriptors_watched)], range_closings;
static bool can_close_unseen;

uint32_t descriptor_version(int fd) {
    descriptors_watched[(uint8_t)fd] = true;
    if (can_close_unseen)
        __atomic_add_fetch(&range_closings, 1, __ATOMIC_SEQ_CST);
    return __atomic_load_n(&closings[(uint8_t)fd], __ATOMIC_ACQUIRE) +
           __atomic_load_n(&range_closings, __ATOMIC_ACQUIRE);
}

static void count_closing(int fd) {
    if (descriptors_watched[(uint8_t)fd])
        __atomic_add_fetch(&closings[(uint8_t)fd], 1, __ATOMIC_SEQ_CST);
}

void descriptors_before_fork(uint64_t flags) {
    if (flags & CLONE_FILES)
        can_close_unseen = true;
}

bool is_own(int fd) {
    for (enum own which = 0; which < OWN_COUNT; which++)
        if (own(which) == fd)
            return true;
    return false;
}

void descriptors_update_lowest(void) {
    int lowest = own(0);
    for (enum own which = 1; which < OWN_COUNT; which++)
        lowest = own(which) < lowest ? own(which) : lowest;
    this_thread()->process->lowest_own = lowest;
}

long descriptor_lower(int fd, bool close_on_exec) {
    long lower = sys(fcntl, fd, F_DUPFD_CLOEXEC, 0);
    if (lower >= 0)
        sys(close, lower < fd ? fd : lower);
    fd = lower >= 0 && lower < fd ? lower : fd;
    sys(fcntl, fd, F_SETFD, close_on_exec ? FD_CLOEXEC : 0);
    return fd;
}

long on_descriptor(int fd) {
    return is_own(fd) ? -EBADF : FORWARD;
}

/* Until the kernel has made the call, another thread can still learn the old path. */
long descriptor_replace(const struct call *call, int fd, long answer) {
    bool may_be_learned = call->number != NR_close || descriptors_watched[(uint8_t)fd];
    if (answer != FORWARD || !may_be_learned || !this_thread()->process->sharers)
        return answer;
    long result = sys6(call->number, call->args[0], call->args[1], call->args[2], 0, 0, 0);
    count_closing(fd);
    return result;
}

long on_close(int fd) {
    count_closing(fd);
    return on_descriptor(fd);
}

/* Upwards if there is room, since the guest counts from below. */
static long move_away(int fd) {
    long moved = -EMFILE;
    for (int from = fd; moved < 0 && from > STDERR_FILENO; from--)
        moved = sys(fcntl, fd, F_DUPFD, from);
    return moved;
}

long on_dup3(int old, int new) {
    if (is_own(old))
        return -EBADF;
    count_closing(new);
    for (enum own which = 0; which < OWN_COUNT; which++) {
        if (own(which) != new)
            continue;
        /* Another thread could close it at its new number, and put a program of its own there. */
        if (INTERCEPTOR_TRANSLATES && this_thread()->process->sharers)
            return -EBUSY;
        long moved = move_away(new);
        if (moved < 0)
            return -EMFILE;
        this_thread()->process->own[which] = moved;
        descriptors_update_lowest();
        sys(close, new);
    }
    return FORWARD;
}

long on_close_range(unsigned first, unsigned last, unsigned flags) {
    if (first > last)
        return -EINVAL;
    for (;;) {
        uint64_t spared = (uint64_t)last + 1;
        for (enum own which = 0; which < OWN_COUNT; which++)
            if ((unsigned)own(which) >= first && (unsigned)own(which) < spared)
                spared = own(which);
        long result = spared > first ? sys(close_range, first, spared - 1, flags) : 0;
        __atomic_add_fetch(&range_closings, 1, __ATOMIC_SEQ_CST);
        if (result < 0 || spared >= last)
            return result;
        first = spared + 1;
    }
}
