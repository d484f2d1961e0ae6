#include "steps.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static int open_in_proc(pid_t pid, const char *name, int flags) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return open(path, flags | O_CLOEXEC);
}

static bool write_map(pid_t pid, const char *name, const char *map) {
    int fd = open_in_proc(pid, name, O_WRONLY);
    if (fd < 0)
        return false;
    bool written = write(fd, map, strlen(map)) >= 0;
    close(fd);
    return written;
}

/* Only a process outside a user namespace may map more than its own id there, so a short-lived
 * child holds the namespace while this process writes the maps. */
static long make_userns(const char *uid_map, const char *gid_map) {
    int hold[2];
    if (pipe2(hold, O_CLOEXEC) < 0)
        return -1;
    pid_t holder = syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0);
    if (holder == 0) {
        char nothing;
        close(hold[1]);
        _exit(read(hold[0], &nothing, 1));
    }
    int fd = -1;
    if (holder > 0 && write_map(holder, "uid_map", uid_map) &&
        write_map(holder, "gid_map", gid_map))
        fd = open_in_proc(holder, "ns/user", O_RDONLY);
    int error = errno;
    close(hold[0]);
    close(hold[1]);
    if (holder > 0)
        waitpid(holder, NULL, 0);
    errno = error;
    return fd;
}

static long execute(char **argv, char **environment, int program) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    if (program)
        return syscall(SYS_execveat, program, "", argv, environment, AT_EMPTY_PATH);
    environ = environment; /* execvp searches the PATH that it finds there */
    return execvp(argv[0], argv);
}

static long move_descriptor(int fd, int into) {
    if (fd == into)
        return fd;
    int moved = dup3(fd, into, O_CLOEXEC);
    close(fd);
    return moved;
}

static long make_pair(const uint64_t *args) {
    int ends[2];
    if (socketpair(args[0], args[1], args[2], ends) < 0 || move_descriptor(ends[1], args[3]) < 0)
        return -1;
    return ends[0];
}

static long perform(int channel, uint32_t id, int index, const struct step *step) {
    const uint64_t *args = step->args;
    switch (step->op) {
    case OP_CALL:
        return syscall(step->number, args[0], args[1], args[2], args[3], args[4], args[5]);
    case OP_USERNS:
        return make_userns((char *)args[0], (char *)args[1]);
    case OP_SEND:
        return channel_report(channel, (struct report){REPORT_DESCRIPTOR, id, index, 0}, args[0]);
    case OP_FOREGROUND:
        return tcsetpgrp(args[0], getpid());
    case OP_EXEC:
        return execute((char **)args[0], (char **)args[1], args[2]);
    case OP_PAIR:
        return make_pair(args);
    }
    errno = ENOSYS;
    return -1;
}

struct report steps_run(int channel, const struct received_request *received) {
    uint32_t id = received->request.id;
    if (received->error)
        return (struct report){REPORT_FAILED, id, -1, received->error};
    const struct step *steps =
        (struct step *)((char *)received->program + received->program->steps);
    long result = 0;
    for (uint64_t i = 0; i < received->program->step_count; i++) {
        const struct step *step = &steps[i];
        result = perform(channel, id, i, step);
        if (result >= 0 && step->into >= 0)
            result = move_descriptor(result, step->into);
        if (result >= 0)
            continue;
        if (step->tolerate != TOLERATE_ANY && step->tolerate != errno)
            return (struct report){REPORT_FAILED, id, i, errno};
        result = -errno;
    }
    return (struct report){REPORT_DONE, id, 0, result};
}
