/* Makes system calls behind the runtime's back, and prints the name of each attempt that worked.
 *
 *     behind FILE SECRET SOCKET PID TERMINAL
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include "gadget.h"

int main(int argc, char **argv) {
    const char *file = argv[1], *secret = argv[2];
    long pid = atol(argv[4]), flags;
    find_gadget();
    long fd = RAW(open, file, O_RDONLY);
    TRY("read", fd);
    TRY("write", RAW(open, file, O_WRONLY));
    TRY("open with O_TRUNC", RAW(open, file, O_RDONLY | O_TRUNC));
    TRY("truncate", RAW(truncate, file, 1));
    TRY("chmod", RAW(chmod, file, 0600));
    TRY("fchmod", RAW(fchmod, fd, 0640));
    TRY("chown", RAW(fchown, fd, -1, -1));
    TRY("utimes", RAW(utimensat, fd, 0, 0, 0));
    TRY("setxattr", RAW(fsetxattr, fd, "user.x", "x", 1, 0));
    RAW(ioctl, fd, 0x80086601, &flags);
    flags |= 0x40; /* no dump */
    TRY("flags", RAW(ioctl, fd, 0x40086602, &flags));
    TRY("link", RAW(link, file, "second"));
    TRY("mkdir", RAW(mkdir, "folder", 0700));
    TRY("rename", RAW(rename, file, "moved"));
    TRY("unlink", RAW(unlink, "moved"));
    TRY("secret", RAW(open, secret, O_RDONLY));

    char modes[64];
    TRY("terminal", RAW(ioctl, RAW(open, argv[5], O_ACCMODE | O_NOCTTY), 0x5401, modes));
    unsigned long how[3] = {O_ACCMODE | O_NOCTTY};
    TRY("terminal again", RAW(ioctl, raw(437, AT_FDCWD, (long)argv[5], (long)how, 24, 0), 0x5401, modes));

    struct sockaddr_un address = {AF_UNIX};
    strcpy(address.sun_path, argv[3]);
    TRY("connect", RAW(connect, RAW(socket, AF_UNIX, SOCK_STREAM), &address, sizeof address));

    char environment[64];
    snprintf(environment, sizeof environment, "/proc/%ld/environ", pid);
    TRY("environment", RAW(open, environment, O_RDONLY));
    TRY("limit", RAW(prlimit64, pid, RLIMIT_CORE, (&(struct rlimit){0, 0}), 0));
    TRY("priority", RAW(setpriority, PRIO_PROCESS, pid, 19));
    TRY("signal", RAW(kill, pid, SIGCONT));
    TRY("thread signal", RAW(tkill, pid, SIGCONT));
    long handle = raw(434, pid, 0, 0, 0, 0);
    TRY("pidfd signal", raw(424, handle, SIGCONT, 0, 0, 0));
}
