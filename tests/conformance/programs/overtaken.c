/* overtaken A B NAME: one thread points a descriptor at either directory, over and over. Another,
 * on the same processor, wakes at some point of that and reads NAME through the descriptor. Once
 * the swap has ended, NAME must be the new directory's. Each file starts with its directory's name.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { ROUNDS = 2000 };

static int directories[2], fd;
static _Atomic int swaps, must_pause;
static sem_t paused, resumed;

static char first_byte(const char *name) {
    char byte;
    int file = openat(fd, name, O_RDONLY);
    if (file < 0 || read(file, &byte, 1) != 1 || close(file))
        exit(2);
    return byte;
}

static void *swap(void *unused) {
    for (;;) {
        dup2(directories[++swaps % 2], fd);
        if (must_pause) {
            sem_post(&paused);
            sem_wait(&resumed);
        }
    }
}

int main(int argc, char **argv) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    if (sched_setaffinity(0, sizeof one, &one))
        return 3;
    for (int i = 0; i < 2; i++)
        directories[i] = open(argv[1 + i], O_RDONLY | O_DIRECTORY);
    fd = dup(directories[0]);
    sem_init(&paused, 0, 0);
    sem_init(&resumed, 0, 0);
    pthread_t thread;
    pthread_create(&thread, NULL, swap, NULL);
    for (int round = 0; round < ROUNDS; round++) {
        usleep(100);
        must_pause = 1;
        first_byte(argv[3]);
        sem_wait(&paused);
        if (first_byte(argv[3]) != *argv[1 + swaps % 2])
            return printf("read the old directory in round %d\n", round);
        must_pause = 0;
        sem_post(&resumed);
    }
    puts("ok");
}
