/* The launcher's outer process. It makes the namespaces and starts init in them. It stays outside
 * the pid namespace and the isolation, where no guest can see it, to do privileged work for the
 * supervisor and to end the sandbox when the supervisor goes, however that happens. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "init.h"
#include "orphans.h"
#include "steps.h"

/* The same on every architecture, and newer than some C libraries' headers. */
enum { NR_PIDFD_OPEN = 434, NR_CLOSE_RANGE = 436 };

static void close_from(int first) {
    if (syscall(NR_CLOSE_RANGE, first, ~0U, 0) == 0)
        return;
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    for (rlim_t fd = first; fd < limit.rlim_cur; fd++)
        close(fd);
}

/* Init keeps the descriptors that the keeper's program opened, but not the keeper's own. */
static pid_t start_init(const struct pollfd *own, int count, mode_t file_mask) {
    pid_t pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (int i = 0; i < count; i++)
            close(own[i].fd);
        init_main(file_mask);
    }
    close(INIT_CHANNEL);
    return pid;
}

int main(void) {
    sigset_t set;
    sigfillset(&set);
    sigprocmask(SIG_SETMASK, &set, NULL);
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    close_from(INIT_CHANNEL + 1);
    if (fcntl(KEEPER_CHANNEL, F_SETFD, FD_CLOEXEC) < 0 ||
        fcntl(INIT_CHANNEL, F_SETFD, FD_CLOEXEC) < 0)
        return 2;
    mode_t file_mask = umask(0);

    /* A fork of the supervisor may keep the channel open, so watch the process as well. */
    enum { CHANNEL, CHILDREN, SUPERVISOR, SOURCES };
    struct pollfd sources[SOURCES] = {
        [CHANNEL] = {KEEPER_CHANNEL, POLLIN, 0},
        [CHILDREN] = {signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK), POLLIN, 0},
        [SUPERVISOR] = {syscall(NR_PIDFD_OPEN, getppid(), 0), POLLIN, 0},
    };
    pid_t init = 0;
    for (;;) {
        poll(sources, SOURCES, -1);
        if (sources[SUPERVISOR].revents)
            break;
        struct signalfd_siginfo info;
        if (sources[CHILDREN].revents && read(sources[CHILDREN].fd, &info, sizeof info) > 0 &&
            init > 0 && waitpid(init, NULL, WNOHANG) == init) {
            init = 0;
            break;
        }
        if (!sources[CHANNEL].revents)
            continue;
        struct received_request received;
        if (!channel_receive(KEEPER_CHANNEL, &received))
            break;
        struct report report = steps_run(KEEPER_CHANNEL, &received);
        channel_release(&received);
        if (received.request.kind == REQUEST_FORK && report.kind == REPORT_DONE) {
            init = start_init(sources, SOURCES, file_mask);
            if (init < 0)
                report = (struct report){REPORT_FAILED, report.id, -1, errno};
        }
        channel_report(KEEPER_CHANNEL, report, -1);
    }

    if (init > 0) {
        kill(init, SIGKILL);
        waitpid(init, NULL, 0);
    }
    orphans_end();
    channel_report(KEEPER_CHANNEL, (struct report){REPORT_ENDED, 0, -1, 0}, -1);
    return 0;
}
