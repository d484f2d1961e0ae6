/* Runs far more code than a small cache holds, while other threads are at various things. */
#include <sys/time.h>

#include "cases.h"

enum { FUNCTIONS = 30000, SPACING = 16, WORKERS = 3 };

static uint8_t *code;
static int channel[2];
static volatile bool is_done;

static void *run_all(void *start) {
    for (int i = 0; i < 2 * FUNCTIONS; i++) {
        int number = ((long)start + i) % FUNCTIONS;
        CHECK(call(code + number * SPACING) == number);
    }
    return NULL;
}

static void *spin(void *unused) {
    while (!is_done)
        continue;
    return NULL;
}

static void *sleep_in_a_call(void *unused) {
    char byte;
    CHECK(read(channel[0], &byte, 1) == 1 && byte == 'x');
    return NULL;
}

static void run_one(int number, siginfo_t *info, void *context) {
    CHECK(call(code + 77 * SPACING) == 77);
}

static void crowd(int protection) {
    int fd = memfd_create("code", 0);
    code = map(FUNCTIONS * SPACING, RW);
    for (int i = 0; i < FUNCTIONS; i++) /* call 1f; ret; 1: */
        write_function(mempcpy(code + i * SPACING, "\xe8\x01\0\0\0\xc3", 6), i);
    CHECK(write(fd, code, FUNCTIONS * SPACING) == FUNCTIONS * SPACING && pipe(channel) == 0);
    code = mmap(NULL, FUNCTIONS * SPACING, protection, MAP_PRIVATE, fd, 0);
    on(SIGALRM, run_one, SA_RESTART);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL) == 0);

    pthread_attr_t small;
    pthread_t spinner, sleeper, workers[WORKERS];
    CHECK(!pthread_attr_init(&small) && !pthread_attr_setstacksize(&small, 1 << 18));
    CHECK(pthread_create(&spinner, &small, spin, NULL) == 0);
    CHECK(pthread_create(&sleeper, &small, sleep_in_a_call, NULL) == 0);
    for (long i = 0; i < WORKERS; i++)
        CHECK(pthread_create(&workers[i], &small, run_all, (void *)(i * 7001)) == 0);
    int status;
    if (fork() == 0)
        _exit(run_all(NULL) != NULL);
    CHECK(wait(&status) > 0 && status == 0);
    for (int i = 0; i < WORKERS; i++)
        CHECK(pthread_join(workers[i], NULL) == 0);
    is_done = true;
    CHECK(write(channel[1], "x", 1) == 1);
    CHECK(pthread_join(spinner, NULL) == 0 && pthread_join(sleeper, NULL) == 0);
}

CASE(with_fixed_code) {
    crowd(RX);
}

CASE(with_writable_code) {
    crowd(RWX);
}
