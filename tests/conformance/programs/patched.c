/* Makes calls often enough to be patched, while memory goes away and signals come. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d\n", __LINE__), exit(1)))

enum { PAGE = 4096, QUEUED = 2000 };

static long status_of(const char *path, void *out) {
    return syscall(SYS_newfstatat, AT_FDCWD, path, out, 0) ? errno : 0;
}

static void *unmap(void *page) {
    munmap(page, PAGE);
    return NULL;
}

static void memory_that_goes(int way) {
    char *page = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *spare = page + PAGE;
    struct stat status;
    pthread_t thread;
    page = way == 0 ? (char *)sbrk(2 * PAGE) + PAGE + 8 : page;
    CHECK(status_of(strcpy(page, "/"), page + 8) == 0);
    if (way == 0)
        sbrk(-2 * PAGE);
    else if (way == 1)
        munmap(page, PAGE);
    else if (way == 2)
        mprotect(page, PAGE, PROT_NONE);
    else if (way == 3)
        mmap(page, PAGE, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    else if (way == 4)
        mremap(page, PAGE, PAGE, MREMAP_FIXED | MREMAP_MAYMOVE, spare);
    else
        pthread_create(&thread, NULL, unmap, page), pthread_join(thread, NULL);
    CHECK(status_of(page, &status) == EFAULT && status_of("/", page) == EFAULT);
    mprotect(spare, PAGE, PROT_READ);
    CHECK(status_of(spare + 512, &status) == ENOENT && status_of("/", spare) == EFAULT);
}

static void file_that_shrinks(int way) {
    struct stat status;
    int fd = open("mapped", O_RDWR | O_CREAT, 0600);
    CHECK(pwrite(fd, "/", 2, 0) == 2);
    char *page = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0);
    CHECK(status_of(page, &status) == 0);
    if (way == 0)
        CHECK(ftruncate(fd, 0) == 0);
    else
        CHECK((way == 1 ? truncate("mapped", 0) : close(open("mapped", O_WRONLY | O_TRUNC))) == 0);
    CHECK(status_of(page, &status) == EFAULT);
    munmap(page, PAGE);
    close(fd);
}

static void work(void) {
    struct stat status;
    int fd = open("/", O_RDONLY | O_DIRECTORY);
    CHECK(fd >= 0 && fstatat(fd, "etc", &status, 0) == 0 && close(fd) == 0);
}

static volatile int ticks, nested, next;

static void count_nested(int number) {
    volatile char scribble[2048];
    memset((char *)scribble, 0xff, sizeof scribble);
    nested++;
}

/* Works on the signal stack until another handler has come there too. */
static void on_tick(int number) {
    volatile char canary[2048];
    int saved = errno;
    memset((char *)canary, number, sizeof canary);
    for (int before = nested, left = ticks % 8 ? 0 : 500; left && nested == before; left--)
        work();
    for (size_t i = 0; i < sizeof canary; i++)
        CHECK(canary[i] == number);
    ticks++;
    errno = saved;
}

static void every(int number, long nanoseconds, void (*handler)(int), int flags, timer_t *timer) {
    sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL);
    timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = number}, timer);
    timer_settime(*timer, 0, &(struct itimerspec){{0, nanoseconds}, {0, nanoseconds}}, NULL);
}

static void storm(int flags) {
    timer_t timers[2];
    sigset_t mask;
    ticks = 1;
    every(SIGUSR2, 470000, count_nested, flags, &timers[0]);
    every(SIGALRM, 710000, on_tick, flags, &timers[1]);
    while (ticks < 100)
        work();
    timer_delete(timers[1]);
    timer_delete(timers[0]);
    CHECK(sigprocmask(SIG_BLOCK, NULL, &mask) == 0 && sigisemptyset(&mask));
}

/* Each of these timers fires once, so a signal that is lost is waited for in vain. */
static void single_signals(void) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_nested}, NULL);
    for (int i = 0; i < 100; i++) {
        int before = nested;
        time_t began = time(NULL);
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 200}}, NULL);
        while (nested == before) {
            work();
            CHECK(time(NULL) - began < 30 || nested != before);
        }
    }
}

static void in_order(int number, siginfo_t *info, void *context) {
    CHECK(info->si_value.sival_int == next++);
}

static void *queue_up(void *thread) {
    for (int i = 0; i < QUEUED; i++) {
        while (pthread_sigqueue(*(pthread_t *)thread, SIGRTMIN, (union sigval){i}))
            usleep(100);
        if (i % 50 == 0)
            usleep(500);
    }
    return NULL;
}

static void real_time_signals(void) {
    pthread_t self = pthread_self(), sender;
    sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = in_order, .sa_flags = SA_SIGINFO}, 0);
    pthread_create(&sender, NULL, queue_up, &self);
    while (next < QUEUED)
        work();
    pthread_join(sender, NULL);
}

/* syscall(2) is hot by now, and this one needs all of the registers. */
static void fork_by_number(void) {
    int status;
    long pid = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (pid == 0)
        _exit(7);
    CHECK(waitpid(pid, &status, 0) == pid && WEXITSTATUS(status) == 7);
    CHECK(syscall(100000) == -1 && errno == ENOSYS);
}

int main(int argc, char **argv) {
    static char stack[1 << 17];
    for (int i = 0; argc == 1 && i < 6 * 40; i++)
        memory_that_goes(i / 40);
    for (int i = 0; argc == 1 && i < 3 * 20; i++)
        file_that_shrinks(i / 20);
    if (argc == 1 || !strcmp(argv[1], "single"))
        single_signals();
    if (argc == 1) {
        fork_by_number();
        sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
        storm(0);
        storm(SA_ONSTACK);
        real_time_signals();
    }
    puts("ok");
}
