/* Guests for test_handlers.py. `handled NAME` runs one, and exits with 0 if all was as it should
 * be. Linux never implemented `tuxcall`, so that call is free to mean what a test likes. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    if (!(condition))                                                                              \
    fprintf(stderr, "line %d: %s (errno %d)\n", __LINE__, #condition, errno), _exit(1)

enum { PAGE = 4096, LARGE = 1 << 20, THREADS = 8 };

static long ask(long a, long b, long c) {
    return syscall(SYS_tuxcall, a, b, c, 4L, 5L, -6L);
}

static void answers(void) {
    CHECK(ask(1, 2, 3) == 1L << 40);
    CHECK(syscall(999) == 999);
    CHECK(syscall(998) == -1 && errno == ENOSYS);
}

/* A megabyte of letters, a page that is read-only, and a page that is closed. */
static void memory(void) {
    char *area = mmap(0, LARGE + 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    for (int i = 0; i < LARGE + PAGE; i++)
        area[i] = 'a' + i % 23;
    area[LARGE - 1] = 0;
    mprotect(area + LARGE, PAGE, PROT_READ);
    mprotect(area + LARGE + PAGE, PAGE, PROT_NONE);
    CHECK(ask((long)area, LARGE, 0) == 0);
    for (int i = 0; i < LARGE; i++)
        CHECK(area[i] == (char)(i % 251));
}

static void gifts(void) {
    char word[8] = "";
    CHECK(ask(1, 0, 0) == 3 && fcntl(3, F_GETFD) == 0);
    CHECK(ask(0, 0, 0) == 4 && fcntl(4, F_GETFD) == FD_CLOEXEC);
    CHECK(read(4, word, sizeof word) == 4 && !strcmp(word, "gift"));
    close(0);
    CHECK(ask(1, 0, 0) == 0);
}

static void *check_identity(void *unused) {
    for (int i = 0; i < 50; i++)
        CHECK(ask(getpid(), gettid(), i) == gettid() + i);
    return unused;
}

static void reap(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void *become_identity(void *unused) {
    execl("/proc/self/exe", "handled", "identity", NULL);
    CHECK(unused);
    return unused;
}

static void identity(void) {
    check_identity(NULL);
}

/* Thirteen threads call: the first, eight more, two children, and two programs after an exec. */
static void family(void) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, check_identity, NULL) == 0);
    identity();
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    pid_t child = fork();
    if (child == 0)
        identity(), _exit(0);
    reap(child);
    if ((child = vfork()) == 0)
        identity(), become_identity(NULL);
    reap(child);
    CHECK(execl("/nowhere", "nothing", NULL) == -1 && errno == ENOENT);
    pthread_create(&threads[0], NULL, become_identity, NULL);
    for (;;)
        pause();
}

static int ends[2];

static void *wait_in_read(void *unused) {
    char byte;
    CHECK(read(ends[0], &byte, 1) == 1);
    return unused;
}

static void *wait_in_handler(void *unused) {
    CHECK(ask(1, 0, 0) == 0);
    return unused;
}

static void blocked(void) {
    pthread_t reader, asker;
    CHECK(pipe(ends) == 0 && dup2(ends[0], 77) == 77);
    ends[0] = 77;
    pthread_create(&reader, NULL, wait_in_read, NULL);
    pthread_create(&asker, NULL, wait_in_handler, NULL);
    CHECK(ask(2, 0, 0) == 0);
    CHECK(write(ends[1], "", 1) == 1);
    pthread_join(reader, NULL);
    CHECK(ask(3, 0, 0) == 0);
    pthread_join(asker, NULL);
}

/* The child is killed while its handler is at work. */
static void killed(void) {
    int status;
    pid_t child = fork();
    if (child == 0)
        ask(1, 0, 0), _exit(1);
    CHECK(ask(2, 0, 0) == 0);
    kill(child, SIGKILL);
    CHECK(waitpid(child, &status, 0) == child && WTERMSIG(status) == SIGKILL);
    CHECK(ask(3, 0, 0) == 0);
}

static volatile sig_atomic_t caught;
static char other_stack[1 << 16];

static void count(int number) {
    caught += number != 0;
}

static void feed(int number) {
    if (++caught == 3)
        CHECK(write(ends[1], &number, 1) == 1);
}

static void on_other_stack(int number) {
    stack_t now, off = {.ss_flags = SS_DISABLE};
    CHECK((size_t)((char *)&now - other_stack) < sizeof other_stack);
    CHECK(sigaltstack(NULL, &now) == 0 && now.ss_flags == SS_ONSTACK);
    CHECK(sigaltstack(&off, NULL) == -1 && errno == EPERM);
    count(number);
}

static void install(int number, void (*handler)(int), int flags) {
    caught = 0;
    CHECK(!sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
}

static void tick_every(long microseconds) {
    setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL);
}

static void interrupted(void) {
    char byte;
    CHECK(pipe(ends) == 0);
    install(SIGALRM, count, 0);
    tick_every(20000);
    CHECK(read(ends[0], &byte, 1) == -1 && errno == EINTR && caught);
    CHECK(sleep(100) > 0 && pause() == -1);
    tick_every(0);
    install(SIGALRM, feed, SA_RESTART);
    tick_every(20000);
    CHECK(read(ends[0], &byte, 1) == 1 && caught >= 3);
}

static void masks(void) {
    sigset_t one, none, now;
    sigemptyset(&none);
    sigemptyset(&one);
    sigaddset(&one, SIGALRM);
    install(SIGALRM, count, SA_RESTART);
    sigprocmask(SIG_BLOCK, &one, NULL);
    raise(SIGALRM);
    CHECK(caught == 0 && sigsuspend(&none) == -1 && errno == EINTR && caught == 1);
    raise(SIGALRM);
    CHECK(pselect(0, NULL, NULL, NULL, NULL, &none) == -1 && errno == EINTR && caught == 2);
    ualarm(20000, 0);
    CHECK(sigsuspend(&none) == -1 && errno == EINTR && caught == 3);
    ualarm(20000, 0);
    CHECK(pselect(0, NULL, NULL, NULL, NULL, &none) == -1 && errno == EINTR && caught == 4);
    CHECK(sigprocmask(SIG_BLOCK, NULL, &now) == 0 && sigismember(&now, SIGALRM));
}

static void stacks(void) {
    stack_t old, given = {other_stack, 0, sizeof other_stack};
    CHECK(sigaltstack(&given, &old) == 0 && old.ss_flags == SS_DISABLE);
    install(SIGUSR1, on_other_stack, SA_ONSTACK);
    raise(SIGUSR1);
    raise(SIGUSR1);
    CHECK(caught == 2);
    given.ss_flags = SS_DISABLE;
    CHECK(sigaltstack(&given, &old) == 0 && old.ss_flags == 0 && old.ss_sp == other_stack);
    CHECK(sigaltstack(NULL, &old) == 0 && old.ss_flags == SS_DISABLE);
}

/* Wherever a signal comes, each call is made exactly once. */
static void storm(void) {
    int fd = memfd_create("steps", 0);
    install(SIGALRM, count, SA_RESTART);
    tick_every(2000);
    for (long steps = 1; caught < 50; steps++)
        CHECK(lseek(fd, 1, SEEK_CUR) == steps);
}

int main(int argc, char **argv) {
#define GUEST(name)                                                                                \
    if (argc > 1 && !strcmp(argv[1], #name))                                                       \
    return name(), 0
    GUEST(answers);
    GUEST(memory);
    GUEST(gifts);
    GUEST(identity);
    GUEST(family);
    GUEST(blocked);
    GUEST(killed);
    GUEST(interrupted);
    GUEST(masks);
    GUEST(stacks);
    GUEST(storm);
    return 2;
}
