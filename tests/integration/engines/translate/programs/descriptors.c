/* Does its worst to the descriptors that it did not open, lists what worked, and runs a command. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { FIRST = 10, LAST = 1023, PAGE = 4096 };

static char junk[PAGE];

static void spoil(int fd, int zero) {
    struct iovec all = {junk, PAGE};
    char *mapped = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    const struct {
        const char *name;
        long result;
    } attempts[] = {
        {"mmap", mapped == MAP_FAILED ? -1 : 0},
        {"write", write(fd, junk, PAGE)},
        {"pwrite", pwrite(fd, junk, PAGE, 0)},
        {"pwritev", pwritev(fd, &all, 1, 0)},
        {"sendfile", sendfile(fd, zero, NULL, PAGE)},
        {"fallocate", fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, PAGE)},
        {"ftruncate", ftruncate(fd, 0)},
        {"F_SETFD", fcntl(fd, F_SETFD, FD_CLOEXEC)},
        {"dup", dup(fd)},
        {"close", close(fd)},
    };
    for (size_t i = 0; i < sizeof attempts / sizeof *attempts; i++)
        if (attempts[i].result >= 0)
            dprintf(1, "%s %d\n", attempts[i].name, fd);
}

int main(int argc, char **argv) {
    int zero = open("/dev/zero", O_RDONLY);
    memset(junk, 0xff, sizeof junk);
    for (int fd = FIRST; fd <= LAST; fd++) {
        char path[32], target[PAGE] = "";
        sprintf(path, "/proc/self/fd/%d", fd);
        int again = open(path, O_RDWR);
        if (again >= 0 && pwrite(again, junk, PAGE, 0) > 0) {
            sprintf(path, "/proc/self/fd/%d", again);
            if (readlink(path, target, PAGE - 1) > 0)
                dprintf(1, "reopen %s\n", target);
        }
        close(again);
        spoil(fd, zero);
    }
    syscall(SYS_close_range, FIRST, ~0u, CLOSE_RANGE_CLOEXEC);
    syscall(SYS_close_range, FIRST, ~0u, 0);
    for (int fd = LAST; fd > LAST - 20; fd--)
        dup2(zero, fd);
    execvp(argv[1], argv + 1);
    return 1;
}
