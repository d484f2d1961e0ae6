/* Makes the same calls on every run, with arguments of many kinds, good and bad. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

int main(void) {
    char buffer[100];
    struct stat status;
    int ends[2];
    access("begin", F_OK);
    open("/nowhere/x", O_RDONLY | O_CLOEXEC);
    int fd = open("new", O_RDWR | O_CREAT | O_EXCL, 0640);
    write(fd, "0123456789\t\"quoted\"\\ and then a good deal more\n", 47);
    writev(fd, (struct iovec[]){{"ab", 2}, {"c\n", 2}}, 2);
    lseek(fd, -4, SEEK_END);
    read(fd, buffer, sizeof buffer);
    pread(fd, buffer, 5, 2);
    syscall(SYS_fstat, fd, &status);
    fcntl(fd, F_GETFD);
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    fchmod(fd, 04755);
    syscall(SYS_write, fd, 8L, 3L);
    syscall(SYS_openat, AT_FDCWD, 8L, O_RDONLY);
    syscall(SYS_stat, NULL, NULL);
    mmap(NULL, 0, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    symlink("new", "link");
    readlink("link", buffer, sizeof buffer);
    renameat2(AT_FDCWD, "link", AT_FDCWD, "new", RENAME_NOREPLACE);
    unlinkat(AT_FDCWD, "link", AT_REMOVEDIR);
    access("new", R_OK | W_OK);
    unlink("link");
    unlink("new");
    pipe2(ends, O_CLOEXEC);
    poll(&(struct pollfd){ends[0], POLLIN}, 1, 0);
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGUSR1);
    sigprocmask(SIG_BLOCK, &set, NULL);
    syscall(SYS_tkill, -1, SIGCONT);
    fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_un path = {AF_UNIX, "/nowhere/socket"};
    struct sockaddr_in port = {AF_INET, htons(8080), {htonl(INADDR_LOOPBACK)}};
    connect(fd, (struct sockaddr *)&path, sizeof path);
    connect(-1, (struct sockaddr *)&port, sizeof port); /* No socket, so nothing is reached. */
    nanosleep(&(struct timespec){0, 1000}, NULL);
    return 7;
}
