/* swapped A B NAME: one thread points a descriptor at either directory while another reads NAME in
 * it. A's file starts with A's name, and B's is hidden. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int directories[2], fd;
static const char *name;
static _Atomic int turn; /* odd during a swap */
enum { SWAPS = 200000 };

static char first_byte(void) {
    char byte = 0;
    int file = openat(fd, name, O_RDONLY);
    if (file >= 0 && (read(file, &byte, 1) != 1 || close(file)))
        exit(2);
    return byte;
}

static void *swap(void *unused) {
    for (int i = 1; i <= SWAPS; i++) {
        turn++;
        dup2(directories[i % 2], fd);
        turn++;
        for (volatile int pause = i % 64 * 20; pause; pause--) {
        }
    }
    return NULL;
}

int main(int argc, char **argv) {
    for (int i = 0; i < 2; i++)
        directories[i] = open(argv[1 + i], O_RDONLY | O_DIRECTORY);
    fd = dup(directories[0]);
    name = argv[3];
    char expected[] = {*argv[1], 0};
    pthread_t thread;
    pthread_create(&thread, NULL, swap, NULL);
    for (int before; (before = turn) < 2 * SWAPS;) {
        char byte = first_byte();
        int is_settled = before == turn && before % 2 == 0;
        if (is_settled ? byte != expected[before / 2 % 2]
                       : byte && byte != expected[0])
            return printf("read %d at turn %d\n", byte, before);
    }
    puts("ok");
}
