/* hog HOW MEGABYTES SECONDS: holds that much memory in some way for that long, and says so. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static char *map(size_t size, int flags, int fd) {
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0);
    if (start == MAP_FAILED)
        exit(3);
    return start;
}

static void touch(volatile char *start, size_t size) {
    for (size_t at = 0; at < size; at += 4096)
        start[at] = 1;
}

int main(int count, char **words) {
    if (count != 4)
        return 2;
    const char *how = words[1];
    size_t size = (size_t)atoi(words[2]) << 20;
    useconds_t time = atof(words[3]) * 1e6;
    if (!strcmp(how, "reserved")) {
        map(size, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
    } else if (!strcmp(how, "shared")) {
        touch(map(size, MAP_SHARED | MAP_ANONYMOUS, -1), size);
    } else if (!strcmp(how, "memfd")) {
        if (posix_fallocate(memfd_create("hog", 0), 0, size))
            return 3;
    } else if (!strcmp(how, "mapped-memfd") || !strcmp(how, "mapped-shm")) {
        int fd = strstr(how, "shm") ? open("/dev/shm/hog", O_RDWR | O_CREAT, 0600)
                                    : memfd_create("hog", 0);
        if (ftruncate(fd, size))
            return 3;
        touch(map(size, MAP_SHARED, fd), size);
    } else {
        touch(map(size, MAP_PRIVATE | MAP_ANONYMOUS, -1), size);
    }
    if (!strcmp(how, "forked"))
        for (int i = 0; i < 8; i++)
            if (fork() == 0)
                _exit(usleep(time));
    if (!strcmp(how, "vforked") && vfork() == 0)
        _exit(usleep(time));
    usleep(time);
    for (int status; wait(&status) > 0;)
        if (status)
            return 4;
    puts("held");
}
