/* Code that changes runs as it is now. */
#include <dlfcn.h>
#include <sched.h>

#include "cases.h"

enum { ROUNDS = 100 };

static void check_is(const uint8_t *code, int value) {
    for (int i = 0; i < 3; i++)
        CHECK(call(code) == value);
}

static int file_with_function(int value) {
    uint8_t page[PAGE] = {0};
    int fd = memfd_create("code", 0);
    write_function(page, value);
    CHECK(write(fd, page, PAGE) == PAGE);
    return fd;
}

CASE(rewritten_in_place) {
    uint8_t *code = map(PAGE, RWX);
    for (int i = 0; i < ROUNDS; i++) {
        write_function(code, i);
        check_is(code, i);
    }
}

CASE(every_byte_counts) {
    enum { STEPS = 100 };
    uint8_t *code = map(PAGE, RWX), *steps = mempcpy(code, "\x31\xc0", 2);
    for (int i = 0; i < STEPS; i++)
        memcpy(steps + 3 * i, "\x83\xc0\x00\xc3", 4); /* add $0, %eax; ret */
    for (int i = 0; i < STEPS; i++) {
        check_is(code, i);
        steps[3 * i + 2] = 1;
    }
}

CASE(behind_a_direct_call_or_jump) {
    uint8_t *code = map(2 * PAGE, RWX);
    memcpy(code, "\xe8\xfb\x0f\0\0\xc3\xe9\xf5\x0f\0\0", 11); /* both lead to the next page */
    for (int i = 0; i < ROUNDS; i++) {
        write_function(code + PAGE, i);
        check_is(code, i);
        check_is(code + 6, i);
    }
}

CASE(a_jump_is_redirected) {
    uint8_t *code = map(PAGE, RWX);
    for (int i = 0; i < 10; i++)
        write_function(code + 2 + 8 * i, i);
    code[0] = 0xeb;
    for (int i = 0; i < ROUNDS; i++) {
        code[1] = i % 10 * 8;
        check_is(code, i % 10);
    }
}

static uint8_t *caller;

static void patch_the_caller(void) {
    static int count;
    write_function(caller + 4, ++count);
}

CASE(where_a_call_returns_to) {
    caller = memcpy(map(PAGE, RWX), "\x50\xff\xd7\x58", 4); /* push; call *%rdi; pop */
    for (int i = 1; i < ROUNDS; i++)
        CHECK(((int (*)(void (*)(void)))caller)(patch_the_caller) == i);
}

CASE(by_the_instruction_before) {
    uint8_t *code = map(PAGE, RWX);
    write_function(mempcpy(code, "\x89\x3d\x01\0\0\0", 6), -1); /* mov %edi, 1(%rip) */
    for (int i = 0; i < ROUNDS; i++)
        CHECK(((int (*)(int))code)(i) == i);
}

CASE(by_a_system_call) {
    uint8_t *code = map(PAGE, RWX);
    for (int i = 0; i < 10; i++) {
        CHECK(pread(file_with_function(i), code, 6, 0) == 6);
        check_is(code, i);
    }
}

CASE(writable_or_executable_in_turn) {
    uint8_t *pages = map(3 * PAGE, RX);
    for (int i = 0; i < ROUNDS; i++) {
        uint8_t *code = pages + i % 3 * PAGE;
        CHECK(mprotect(code, PAGE, RW) == 0);
        write_function(code, i);
        CHECK(mprotect(code, PAGE, RX) == 0);
        check_is(code, i);
    }
}

CASE(through_a_second_mapping) {
    int fd = file_with_function(0);
    uint8_t *code = mmap(NULL, PAGE, RX, MAP_SHARED, fd, 0);
    uint8_t *data = mmap(NULL, PAGE, RW, MAP_SHARED, fd, 0);
    for (int i = 0; i < ROUNDS; i++) {
        write_function(data, i);
        check_is(code, i);
    }
}

static __attribute__((noipa, aligned(16))) int patched(void) {
    return 1;
}

CASE(in_the_program_itself) {
    void *page = (void *)((uintptr_t)patched & -PAGE);
    check_is((uint8_t *)patched, 1);
    for (int i = 2; i < 5; i++) {
        CHECK(mprotect(page, PAGE, RWX) == 0);
        write_function((uint8_t *)patched, i);
        CHECK(mprotect(page, PAGE, RX) == 0);
        check_is((uint8_t *)patched, i);
    }
}

static int turn;

static void await(int value) {
    while (__atomic_load_n(&turn, __ATOMIC_ACQUIRE) != value)
        sched_yield();
}

static void *rewrite_in_turn(void *code) {
    for (int i = 0; i < 20; i++) {
        await(2 * i);
        write_function(code, i);
        __atomic_add_fetch(&turn, 1, __ATOMIC_RELEASE);
    }
    return NULL;
}

CASE(by_another_thread) {
    uint8_t *code = map(PAGE, RWX);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, rewrite_in_turn, code) == 0);
    for (int i = 0; i < 20; i++) {
        await(2 * i + 1);
        check_is(code, i);
        __atomic_add_fetch(&turn, 1, __ATOMIC_RELEASE);
    }
}

static void *spin(void *code) {
    return (void *)(long)((int (*)(int *))code)(&turn);
}

CASE(under_a_thread_that_spins_in_it) {
    uint8_t *code = map(PAGE, RWX);
    write_function(mempcpy(code, "\xff\x07\xeb\xfc", 4), 5); /* 1: incl (%rdi); jmp 1b */
    pthread_t thread;
    void *result;
    CHECK(pthread_create(&thread, NULL, spin, code) == 0);
    while ((unsigned)__atomic_load_n(&turn, __ATOMIC_ACQUIRE) < 1000)
        sched_yield();
    __atomic_store_n(code + 3, 0, __ATOMIC_RELEASE);
    CHECK(pthread_join(thread, &result) == 0 && result == (void *)5);
}

CASE(unmapped_and_mapped_again) {
    uint8_t *code = map(PAGE, RW);
    for (int i = 0; i < 24; i++) {
        NOTE("round %d", i);
        CHECK(i % 2 || munmap(code, PAGE) == 0);
        int protection = i % 3 ? RX : RWX, fd = file_with_function(i);
        CHECK(mmap(code, PAGE, protection, MAP_PRIVATE | MAP_FIXED, fd, 0) == code);
        check_is(code, i);
    }
}

CASE(moved_over_other_code) {
    uint8_t *first = mmap(NULL, PAGE, RX, MAP_PRIVATE, file_with_function(1), 0);
    uint8_t *second = mmap(NULL, PAGE, RX, MAP_PRIVATE, file_with_function(2), 0);
    check_is(first, 1);
    check_is(second, 2);
    CHECK(mremap(second, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, first) == first);
    check_is(first, 2);
}

CASE(discarded) {
    uint8_t *code = mmap(NULL, PAGE, RWX, MAP_PRIVATE, file_with_function(1), 0);
    write_function(code, 2);
    CHECK(mprotect(code, PAGE, RX) == 0);
    check_is(code, 2);
    CHECK(madvise(code, PAGE, MADV_DONTNEED) == 0);
    check_is(code, 1);
}

CASE(in_a_child_alone) {
    uint8_t *code = map(PAGE, RWX);
    int status;
    write_function(code, 1);
    check_is(code, 1);
    if (fork() == 0) {
        write_function(code, 2);
        _exit(call(code));
    }
    CHECK(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) == 2);
    check_is(code, 1);
}

CASE(one_library_after_another) {
    for (int i = 0; i < 6; i++) {
        void *library = dlopen(getenv(i % 2 ? "LIBRARY_1" : "LIBRARY_0"), RTLD_NOW);
        CHECK(library);
        check_is(dlsym(library, "number"), i % 2);
        CHECK(dlclose(library) == 0);
    }
}
