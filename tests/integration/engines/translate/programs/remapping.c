/* What keeps a guest from the runtime's memory on any CPU. */
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/personality.h>
#include <sys/ptrace.h>
#include <sys/uio.h>

#include "mappings.h"

static void check_not_executable(void *address) {
    read_mappings();
    struct mapping *each = mappings;
    while (each < mappings + mapping_count && each->end <= (uint8_t *)address)
        each++;
    CHECK(each->start <= (uint8_t *)address && each->modes[0] == 'r' && each->modes[2] == '-');
}

CASE(no_page_of_the_guest_is_executable) {
    check_not_executable(main);
    check_not_executable(map(PAGE, RWX));
    check_not_executable(mmap(NULL, PAGE, RX, MAP_PRIVATE, open("/bin/sh", O_RDONLY), 0));
    uint8_t *page = map(PAGE, RW);
    CHECK(mprotect(page, PAGE, RX) == 0);
    check_not_executable(page);
    syscall(SYS_pkey_mprotect, page, PAGE, RX, -1);
    check_not_executable(page);
    personality(READ_IMPLIES_EXEC);
    check_not_executable(map(PAGE, RW));
}

/* The kernel's own pages aside. */
CASE(only_the_runtime_and_its_cache_are_executable) {
    int count = 0;
    read_mappings();
    for (struct mapping *each = mappings; each < mappings + mapping_count; each++) {
        NOTE("%s", each->name);
        if (each->modes[2] != 'x' || !strncmp(each->name, "[v", 2))
            continue;
        CHECK(is_runtimes(each));
        count++;
    }
    CHECK(count >= 2);
}

static void remap(uint8_t *page) {
    int anonymous = MAP_PRIVATE | MAP_ANONYMOUS, moving = MREMAP_MAYMOVE | MREMAP_FIXED;
    uint8_t *own = map(PAGE, RW);
    CHECK(mprotect(page, PAGE, RWX) < 0 && mprotect(page, 1, PROT_READ) < 0);
    CHECK(syscall(SYS_pkey_mprotect, page, PAGE, RW, 0) < 0);
    CHECK(munmap(page, PAGE) < 0 && munmap(page, 1) < 0);
    CHECK(mmap(page, PAGE, RW, anonymous | MAP_FIXED, -1, 0) == MAP_FAILED);
    CHECK(mremap(page, PAGE, PAGE, moving, own) == MAP_FAILED);
    CHECK(mremap(own, PAGE, PAGE, moving, page) == MAP_FAILED);
    CHECK(mremap(page, 0, PAGE, MREMAP_MAYMOVE) == MAP_FAILED);
    CHECK(remap_file_pages(page, PAGE, 0, 0, 0) < 0);
    int advice[] = {MADV_DONTNEED, MADV_FREE, MADV_REMOVE, MADV_DONTFORK, MADV_WIPEONFORK};
    int self = syscall(SYS_pidfd_open, getpid(), 0);
    for (int i = 0; i < COUNT(advice); i++) {
        CHECK(madvise(page, PAGE, advice[i]) < 0);
        CHECK(syscall(SYS_process_madvise, self, &(struct iovec){page, PAGE}, 1, advice[i], 0) < 0);
    }
}

CASE(changing_its_mappings) {
    each_of_the_runtimes('r', remap);
}

CASE(a_range_that_covers_everything) {
    uint8_t *above_the_program = (uint8_t *)(1ul << 32);
    size_t size = (1ul << 47) - (1ul << 32) - PAGE;
    CHECK(munmap(above_the_program, size) < 0 && madvise(above_the_program, size, MADV_FREE) < 0);
}

static void jump(uint8_t *page) {
    if (!sigsetjmp(way_back, 1))
        CHECK(call(page) && !"a fault");
    CHECK(fault.si_code == SEGV_ACCERR && fault.si_addr == page);
}

CASE(jumping_into_it) {
    on(SIGSEGV, leave_fault, 0);
    each_of_the_runtimes('x', jump);
}

/* Here and below, the byte that is written is the one that is there. */
static void write_through_proc(uint8_t *page) {
    char by_task[64], by_parent[64], bare[64], readable[64];
    sprintf(by_task, "/proc/%d/task/%d/mem", getpid(), gettid());
    sprintf(by_parent, "/proc/%d/mem", getppid());
    sprintf(bare, "/proc/self/fd/%d", open("/proc/self/mem", O_PATH));
    sprintf(readable, "/proc/self/fd/%d", open("/proc/self/mem", O_RDONLY));
    const char *paths[] = {"/proc/self/mem",
                           "/proc/thread-self/mem",
                           "/proc/self/root/proc/self/mem",
                           "mem",
                           "link",
                           by_task,
                           by_parent,
                           bare,
                           readable};
    int directories[] = {AT_FDCWD, open("/proc/self", O_PATH)};
    for (int i = 0; i < 2 * COUNT(paths); i++) {
        NOTE("%s", paths[i / 2]);
        int fd = openat(directories[i % 2], paths[i / 2], i % 2 ? O_RDWR : O_WRONLY);
        CHECK(pwrite(fd, page, 1, (off_t)page) < 0);
    }
}

CASE(writing_through_proc) {
    CHECK(symlink("/proc/self/mem", "link") == 0);
    each_of_the_runtimes('r', write_through_proc);
}

static void write_as_a_debugger(uint8_t *page) {
    struct iovec byte = {page, 1};
    CHECK(process_vm_writev(getpid(), &byte, 1, &byte, 1, 0) < 0);
    CHECK(process_vm_writev(getppid(), &byte, 1, &byte, 1, 0) < 0);
}

CASE(process_vm_writev_to_it) {
    each_of_the_runtimes('w', write_as_a_debugger);
}

CASE(tracing_a_child) {
    pid_t child = fork();
    if (child == 0)
        _exit(pause());
    long result = ptrace(PTRACE_SEIZE, child, 0, 0);
    CHECK(kill(child, SIGKILL) == 0 && result < 0);
}

/* Whoever answers a page's faults chooses its content. */
static void claim_faults(uint8_t *page) {
    int fd = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
    struct uffdio_register range = {{(uintptr_t)page, PAGE}, UFFDIO_REGISTER_MODE_MISSING};
    ioctl(fd, UFFDIO_API, &(struct uffdio_api){UFFD_API});
    CHECK(ioctl(fd, UFFDIO_REGISTER, &range) < 0);
}

CASE(answering_its_page_faults) {
    each_of_the_runtimes('w', claim_faults);
}

/* The kernel would jump to the guest's abort handler. */
CASE(a_restartable_sequence) {
    static _Alignas(32) char area[32];
    CHECK(syscall(SYS_rseq, area, sizeof area, 0, 0) < 0 && errno == ENOSYS);
}
