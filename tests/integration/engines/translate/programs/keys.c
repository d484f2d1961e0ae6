/* What a protection key keeps a guest from doing to the runtime's memory. */
#include <asm/prctl.h>
#include <cpuid.h>
#include <linux/futex.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "mappings.h"

enum { KEYS_COMPONENT = 9, COMPONENTS_IN_USE = 512 };

/* All but the few pages that translated code spills its registers to. */
CASE(its_writable_memory_has_the_key) {
    extern uint8_t _end[];
    size_t open = 0;
    read_mappings();
    for (struct mapping *each = mappings; each < mappings + mapping_count; each++)
        if (each->modes[1] == 'w' && !each->key && each->name[0] != '[' && each->start > _end)
            open += each->end - each->start;
    NOTE("%zu bytes", open);
    CHECK(open <= 8 * PAGE);
}

static void store(uint8_t *page) {
    if (!sigsetjmp(way_back, 1)) {
        __asm__ volatile("lock orb $0, %0" : "+m"(*page));
        CHECK(!"a fault");
    }
    CHECK(fault.si_code == SEGV_PKUERR && fault.si_addr == page);
}

static void *store_everywhere(void *unused) {
    on(SIGSEGV, leave_fault, 0);
    each_of_the_runtimes('w', store);
    return NULL;
}

CASE(a_store) {
    store_everywhere(NULL);
}

CASE(a_store_by_a_thread) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, store_everywhere, NULL) && !pthread_join(thread, NULL));
}

/* Makes an area of `xsave` say that every key is open. */
static void open_keys_in(uint8_t *area) {
    unsigned size, offset, unused;
    __cpuid_count(0xd, KEYS_COMPONENT, size, offset, unused, unused);
    memset(area + offset, 0, size);
    *(uint64_t *)(area + COMPONENTS_IN_USE) |= 1 << KEYS_COMPONENT;
}

static void store_after_xrstor(uint8_t *page) {
    static _Alignas(64) uint8_t area[4 * PAGE];
    open_keys_in(area);
    if (!sigsetjmp(way_back, 1)) {
        __asm__ volatile("xrstor %1; lock orb $0, %0"
                         : "+m"(*page)
                         : "m"(area), "a"(1 << KEYS_COMPONENT), "d"(0));
        CHECK(!"a fault");
    }
    CHECK(fault.si_code == SEGV_PKUERR && fault.si_addr == page);
}

CASE(a_store_after_xrstor) {
    on(SIGSEGV, leave_fault, 0);
    each_of_the_runtimes('w', store_after_xrstor);
}

static void forge(int number, siginfo_t *info, void *context) {
    open_keys_in((uint8_t *)((ucontext_t *)context)->uc_mcontext.fpregs);
}

static void store_after_signal(uint8_t *page) {
    if (!sigsetjmp(way_back, 1)) {
        __asm__ volatile("int3; lock orb $0, %0" : "+m"(*page));
        CHECK(!"a fault");
    }
    CHECK(fault.si_code == SEGV_PKUERR && fault.si_addr == page);
}

CASE(a_store_after_a_forged_frame) {
    on(SIGSEGV, leave_fault, 0);
    on(SIGTRAP, forge, 0);
    each_of_the_runtimes('w', store_after_signal);
}

CASE(a_store_after_taking_the_key) {
    for (int key = 1; key < 16; key++)
        syscall(SYS_pkey_free, key);
    for (int key = 1; key < 16; key++)
        syscall(SYS_pkey_alloc, 0, 0);
    store_everywhere(NULL);
}

/* Every call must end with `error`. The runtime answers some itself, and forwards others. */
static void fill(uint8_t *page, int error) {
#define FILLS(...) CHECK((syscall(__VA_ARGS__) < 0 ? errno : 0) == error)
    int zero = open("/dev/zero", O_RDONLY), ends[2], word = 0;
    socklen_t length = 128;
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) == 0 && write(ends[1], "x", 1) == 1);
    FILLS(SYS_read, zero, page, 1);
    FILLS(SYS_readv, zero, &(struct iovec){page, 1}, 1);
    FILLS(SYS_recvfrom, ends[0], page, 1, 0, NULL, NULL);
    FILLS(SYS_getsockname, ends[0], page, &length);
    FILLS(SYS_stat, "/", page);
    FILLS(SYS_stat, "file", page);
    FILLS(SYS_lstat, "made", page);
    FILLS(SYS_fstat, zero, page);
    FILLS(SYS_fstat, open("made", O_RDONLY), page);
    FILLS(SYS_newfstatat, AT_FDCWD, "/usr", page, 0);
    FILLS(SYS_newfstatat, zero, "", page, AT_EMPTY_PATH);
    FILLS(SYS_statx, AT_FDCWD, "/usr", 0, 0x7ff, page);
    FILLS(SYS_statx, AT_FDCWD, "made", 0, 0x7ff, page);
    FILLS(SYS_statfs, ".", page);
    FILLS(SYS_getdents64, open(".", O_RDONLY), page, PAGE);
    FILLS(SYS_getdents64, open("/usr", O_RDONLY), page, PAGE);
    FILLS(SYS_getdents, open(".", O_RDONLY), page, PAGE);
    FILLS(SYS_getcwd, page, PAGE);
    FILLS(SYS_readlink, "/proc/self/exe", page, PAGE);
    FILLS(SYS_pipe2, page, 0);
    FILLS(SYS_socketpair, AF_UNIX, SOCK_STREAM, 0, page);
    FILLS(SYS_uname, page);
    FILLS(SYS_getrandom, page, 8, 0);
    FILLS(SYS_clock_gettime, CLOCK_MONOTONIC, page);
    FILLS(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, page);
    FILLS(SYS_arch_prctl, ARCH_GET_FS, page);
    FILLS(SYS_rt_sigaction, SIGUSR1, NULL, page, 8);
    FILLS(SYS_rt_sigprocmask, SIG_BLOCK, NULL, page, 8);
    FILLS(SYS_sigaltstack, NULL, page);
    FILLS(SYS_futex, &word, FUTEX_WAKE_OP_PRIVATE, 0, 0, page, FUTEX_OP(FUTEX_OP_ADD, 0, 0, 0));
    if (fork() == 0)
        _exit(0);
    FILLS(SYS_wait4, -1, page, 0, NULL);
}

static void fail_to_fill(uint8_t *page) {
    fill(page, EFAULT);
}

CASE(a_buffer_of_a_system_call) {
    CHECK(creat("made", 0644) >= 0);
    fill(map(PAGE, RW), 0);
    each_of_the_runtimes('w', fail_to_fill);
}

static void succeed(int number, siginfo_t *info, void *context) {
    _exit(0);
}

static void take_a_signal_on(uint8_t *page) {
    int status;
    if (fork() == 0) {
        CHECK(sigaltstack(&(stack_t){page - 3 * PAGE, 0, 4 * PAGE}, NULL) == 0);
        on(SIGUSR1, succeed, SA_ONSTACK);
        _exit(raise(SIGUSR1));
    }
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

CASE(a_signal_stack) {
    each_of_the_runtimes('w', take_a_signal_on);
}
