/* Checks that signals and calls behave as the kernel's. Exits with the line of a failed check. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d\n", __LINE__), exit(1)))

static volatile int caught;
static int wake[2];

static void count(int number) {
    caught++;
}

static void count_and_call(int number) {
    int saved = errno;
    struct stat status;
    CHECK(stat("/", &status) == 0 && getppid() >= 0);
    caught++;
    errno = saved;
}

static void feed(int number) {
    CHECK(write(wake[1], "x", 1) == 1);
}

static void on(int number, void (*handler)(int), int flags) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags};
    CHECK(sigaction(number, &action, NULL) == 0);
}

static void tick(long microseconds, long again) {
    setitimer(ITIMER_REAL, &(struct itimerval){{0, again}, {0, microseconds}}, NULL);
}

#ifdef __x86_64__
extern char faulting[];

static void skip_fault(int number, siginfo_t *info, void *raw) {
    greg_t *registers = ((ucontext_t *)raw)->uc_mcontext.gregs;
    CHECK(info->si_addr == (void *)16 && registers[REG_RIP] == (greg_t)faulting);
    registers[REG_RIP] += 2;
    registers[REG_RAX] = 42;
}

static __attribute__((noinline)) void faults(void) {
    struct sigaction action = {.sa_sigaction = skip_fault, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, NULL);
    long value = 16;
    __asm__ volatile("faulting: movl (%%rax), %%eax" : "+a"(value));
    CHECK(value == 42);
}
#else
static void faults(void) {
}
#endif

/* Often enough for the call sites to be patched on the way. */
static void interruptions(void) {
    char byte;
    CHECK(pipe(wake) == 0);
    for (int i = 0; i < 40; i++) {
        on(SIGALRM, feed, SA_RESTART);
        tick(500, 0);
        CHECK(read(wake[0], &byte, 1) == 1);
        on(SIGALRM, count, 0);
        tick(500, 500);
        CHECK(read(wake[0], &byte, 1) == -1 && errno == EINTR);
        tick(0, 0);
    }
    CHECK(mkfifo("fifo", 0600) == 0);
    tick(2000, 2000);
    CHECK(open("fifo", O_RDONLY) == -1 && errno == EINTR);
    tick(0, 0);
    unlink("fifo");
}

static void masks(void) {
    sigset_t all, none, old;
    sigfillset(&all);
    sigemptyset(&none);
    on(SIGUSR1, count_and_call, 0);
    on(SIGSYS, count_and_call, 0);
    sigprocmask(SIG_SETMASK, &all, NULL);
    sigprocmask(SIG_SETMASK, NULL, &old);
    CHECK(sigismember(&old, SIGSYS) && access("/", F_OK) == 0);
    sigdelset(&all, SIGUSR1);
    for (int i = 0; i < 40; i++) {
        caught = 0;
        raise(SIGUSR1);
        CHECK(caught == 0 && (i % 2 ? sigsuspend(&all) : ppoll(NULL, 0, NULL, &all)) == -1 && caught == 1);
        sigprocmask(SIG_SETMASK, NULL, &old);
        CHECK(sigismember(&old, SIGUSR1) && sigismember(&old, SIGSYS));
    }
    sigprocmask(SIG_SETMASK, &none, NULL);
    raise(SIGSYS);
    CHECK(caught == 2);
    struct sigaction seen;
    on(SIGUSR2, count, SA_RESETHAND);
    CHECK(sigaction(SIGUSR2, NULL, &seen) == 0 && seen.sa_handler == count);
    raise(SIGUSR2);
    CHECK(sigaction(SIGUSR2, NULL, &seen) == 0 && seen.sa_handler == SIG_DFL);
}

/* Signals land on every instruction of the way into and out of the runtime. */
static void *storm(void *unused) {
    static __thread char stack[65536];
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    pid_t parent = getppid();
    for (int i = 0; i < 30000; i++) {
        struct stat status;
        CHECK(getppid() == parent && stat("/usr", &status) == 0 && S_ISDIR(status.st_mode));
        CHECK(close(-1) == -1 && errno == EBADF);
    }
    return NULL;
}

static void storms(void) {
    on(SIGALRM, count_and_call, SA_RESTART | SA_ONSTACK);
    caught = 0;
    tick(200, 200);
    pthread_t threads[2];
    for (int i = 0; i < 2; i++)
        pthread_create(&threads[i], NULL, storm, NULL);
    storm(NULL);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    tick(0, 0);
    CHECK(caught > 0);
}

static void *block_forever(void *unused) {
    char byte;
    CHECK(read(wake[0], &byte, 1) == 2);
    return NULL;
}

static void children(void) {
    volatile int shared = 0;
    int status;
    pid_t pid = vfork();
    if (pid == 0) {
        shared = 1;
        execl("/bin/sh", "sh", "-c", "exit 7", NULL);
        _exit(1);
    }
    CHECK(shared == 1 && waitpid(pid, &status, 0) == pid && WEXITSTATUS(status) == 7);
    CHECK(posix_spawn(&pid, "/missing", NULL, NULL, (char *[]){"x", NULL}, NULL) == ENOENT);
    pthread_t thread;
    void *result;
    pthread_create(&thread, NULL, block_forever, NULL);
    usleep(10000);
    CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
}

static void descriptors(void) {
    struct stat status;
    CHECK(syscall(SYS_openat, AT_FDCWD, 8, O_RDONLY) == -1 && errno == EFAULT);
    CHECK(syscall(SYS_newfstatat, AT_FDCWD, "/", "constant", 0) == -1 && errno == EFAULT);
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    for (int fd = 3; fd < 1100 && fd < limit.rlim_cur; fd++)
        CHECK(dup2(0, fd) == fd && close(fd) == 0 && fcntl(fd, F_GETFD) == -1);
    CHECK(syscall(436, 3, ~0u, 0) == 0);
    CHECK(open("made", O_CREAT | O_WRONLY, 0600) == 3 && fchmod(3, 0640) == 0);
    CHECK(stat("made", &status) == 0 && status.st_mode == (S_IFREG | 0640) && system("rm made") == 0);
}

int main(int argc, char **argv) {
    CHECK(strcmp((char *)getauxval(AT_EXECFN), argv[0]) == 0);
    faults();
    interruptions();
    masks();
    storms();
    children();
    descriptors();
    puts("ok");
}
