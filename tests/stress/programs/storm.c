// storm ROUNDS: threads compute, copy through pipes and start children under a hail of signals.
// Prints "storm ok" if every result is what it is in the calm, and no queued signal was lost.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (fprintf(stderr, "storm: %s: %m\n", #condition), _exit(1)))

enum { THREADS = 3 };

static atomic_long heard, working = THREADS;
static long rounds;
static double in_the_calm;

static double compute(void) {
    volatile unsigned long start = 1;
    unsigned long state = start;
    double sum = 0;
    for (int step = 0; step < 20000; step++) {
        state = state * 6364136223846793005 + 1442695040888963407;
        sum += (double)(state >> 40) / (step + 1);
    }
    return sum;
}

static void on_signal(int number) {
    int saved = errno;
    heard += number == SIGRTMIN;
    CHECK(access("Makefile", R_OK) == 0);
    errno = saved;
}

static void start_a_child(void) {
    int status;
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        execl("/bin/true", "true", NULL);
        _exit(1);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void *work(void *name) {
    int ends[2];
    CHECK(pipe2(ends, O_CLOEXEC) == 0);
    for (long round = 0; round < rounds; round++) {
        long back = -1;
        CHECK(compute() == in_the_calm);
        CHECK(write(ends[1], &round, sizeof round) == sizeof round);
        CHECK(read(ends[0], &back, sizeof back) == sizeof back && back == round);
        int file = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        CHECK(file >= 0);
        CHECK(close(file) == 0);
        CHECK(rename(name, (char *)name + 1) == 0);
        CHECK(unlink((char *)name + 1) == 0);
        if (round % 32 == 0)
            start_a_child();
    }
    working--;
    while (working >= 0) // It may still have signals to hear.
        usleep(1000);
    return NULL;
}

int main(int count, char **words) {
    CHECK(count == 2);
    rounds = atol(words[1]);
    in_the_calm = compute();
    // In overlayfs a signal can interrupt a copy-up, even with SA_RESTART.
    CHECK(utimes(".", NULL) == 0);
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    int numbers[] = {SIGRTMIN, SIGUSR1, SIGALRM, SIGCHLD};
    for (int each = 0; each < 4; each++)
        CHECK(sigaction(numbers[each], &action, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL) == 0);

    pthread_t threads[THREADS];
    char names[THREADS][40];
    unsigned long mark; // A killed storm leaves files behind, and pids repeat.
    CHECK(getentropy(&mark, sizeof mark) == 0);
    for (int each = 0; each < THREADS; each++) {
        sprintf(names[each], "_storm-%lx-%d", mark, each);
        CHECK(pthread_create(&threads[each], NULL, work, names[each]) == 0);
    }
    long sent = 0;
    while (working) {
        for (int each = 0; each < THREADS && sent - heard < 16; each++) {
            CHECK(pthread_sigqueue(threads[each], SIGRTMIN, (union sigval){0}) == 0);
            sent++;
        }
        CHECK(kill(getpid(), SIGUSR1) == 0);
        usleep(500);
    }
    for (int patience = 60000; heard < sent && patience; patience--)
        usleep(1000);
    CHECK(heard == sent);
    working--;
    for (int each = 0; each < THREADS; each++)
        CHECK(pthread_join(threads[each], NULL) == 0);
    puts("storm ok");
}
