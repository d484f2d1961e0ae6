/* The frame of a program that is a list of cases.
 *
 * Each case runs in a process of its own, and gets a line: its name, and `ok`, `failed` or the
 * signal that ended it. Arguments choose among the cases. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

enum { PAGE = 4096, RW = PROT_READ | PROT_WRITE, RX = PROT_READ | PROT_EXEC, RWX = RW | RX };

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    static __attribute__((constructor)) void add_##name(void) {                                    \
        cases[case_count].title = #name;                                                           \
        cases[case_count++].run = name;                                                            \
    }                                                                                              \
    static void name(void)

static struct {
    const char *title;
    void (*run)(void);
} cases[64];
static int case_count;

/* What a case that has several rounds is at, for the message. */
static char subject[256];
#define NOTE(...) snprintf(subject, sizeof subject, __VA_ARGS__)

static inline __attribute__((noreturn)) void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: %s (errno %d) %s\n", file, line, what, errno, subject);
    _exit(1);
}

static inline uint8_t *map(size_t size, int protection) {
    void *start = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return (uint8_t *)start;
}

static inline void on(int number, void (*handler)(int, siginfo_t *, void *), int flags) {
    struct sigaction action = {};
    action.sa_sigaction = handler;
    action.sa_flags = SA_SIGINFO | flags;
    CHECK(sigaction(number, &action, NULL) == 0);
}

static inline greg_t *registers_in(void *context) {
    return ((ucontext_t *)context)->uc_mcontext.gregs;
}

/* mov $value, %eax; ret */
static inline void write_function(uint8_t *at, int value) {
    at[0] = 0xb8;
    memcpy(at + 1, &value, sizeof value);
    at[5] = 0xc3;
}

static inline int call(const void *code) {
    __asm__ volatile("" : "+r"(code) : : "memory");
    return ((int (*)(void))code)();
}

int main(int argc, char **argv) {
    struct rlimit no_core = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    for (int i = 0; i < case_count; i++) {
        bool is_chosen = argc == 1;
        for (int word = 1; word < argc; word++)
            is_chosen |= !strcmp(argv[word], cases[i].title);
        if (!is_chosen)
            continue;
        int status;
        pid_t child = fork();
        if (child == 0) {
            struct rlimit ends_a_spin = {60, 60};
            setrlimit(RLIMIT_CPU, &ends_a_spin);
            cases[i].run();
            _exit(0);
        }
        CHECK(child > 0 && waitpid(child, &status, 0) == child);
        if (WIFSIGNALED(status))
            dprintf(1, "%s SIG%s\n", cases[i].title, sigabbrev_np(WTERMSIG(status)));
        else
            dprintf(1, "%s %s\n", cases[i].title, status ? "failed" : "ok");
    }
}
