#include "init.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "orphans.h"
#include "steps.h"

enum { FAILURE = 125 };

struct command {
    pid_t pid; /* also its process group; 0 marks a free slot */
    pid_t sentinel;
    uint32_t id, flags;
};

static struct command commands[MAX_COMMANDS];

static void send_report(enum report_kind kind, uint32_t id, int value) {
    channel_report(INIT_CHANNEL, (struct report){kind, id, -1, value}, -1);
}

static struct command *find_command(pid_t pid) {
    for (int i = 0; i < MAX_COMMANDS; i++)
        if (commands[i].pid == pid)
            return &commands[i];
    return NULL;
}

static _Noreturn void become_command(const struct received_request *received, mode_t file_mask) {
    /* The program may put any number below `base` to use, the channel's included. */
    int channel = fcntl(INIT_CHANNEL, F_DUPFD_CLOEXEC, received->request.base + received->passed);
    if (channel < 0 || (received->request.flags & SPAWN_SESSION ? setsid() : setpgid(0, 0)) < 0)
        _exit(FAILURE);
    umask(file_mask);
    channel_report(channel, (struct report){REPORT_STARTED, received->request.id, -1, 0}, -1);
    channel_report(channel, steps_run(channel, received), -1);
    _exit(FAILURE);
}

/* The kernel drops Ctrl-Z for a session leader's group, so the command is this one's child, as it
 * would be a shell's. A terminal that some session has already stays a plain descriptor. */
static _Noreturn void lead_session(struct received_request *received, mode_t file_mask) {
    setsid();
    ioctl(received->request.base, TIOCSCTTY, 0);
    pid_t pid = fork();
    if (pid == 0)
        become_command(received, file_mask);
    if (pid < 0)
        send_report(REPORT_FAILED, received->request.id, errno);
    channel_release(received);
    int status;
    while (pid > 0 && waitpid(pid, &status, WUNTRACED) == pid)
        send_report(REPORT_STATUS, received->request.id, status);
    _exit(FAILURE);
}

/* Sits in the command's process group and reports what the terminal sends there. A guest cannot
 * forge SI_KERNEL. Init cannot do this itself: as a member it would keep the group's pid allocated,
 * and a pid namespace does not end until every pid in it is free. */
static _Noreturn void become_sentinel(const struct command *command) {
    sigset_t all;
    sigfillset(&all);
    siginfo_t info;
    for (;;) {
        int number = sigwaitinfo(&all, &info);
        if (number == SIGRTMAX)
            _exit(0);
        if (number > 0 && info.si_code == SI_KERNEL)
            send_report(REPORT_HEARD, command->id, number);
    }
}

/* SIGRTMAX is delivered last, so whatever the sentinel has heard is reported first. */
static void dismiss_sentinel(pid_t sentinel) {
    kill(sentinel, SIGCONT);
    if (kill(sentinel, SIGRTMAX) == 0)
        waitpid(sentinel, NULL, WUNTRACED);
}

static void spawn(struct received_request *received, mode_t file_mask) {
    struct command *command = find_command(0);
    errno = EAGAIN;
    pid_t pid = command ? fork() : -1;
    if (pid == 0 && received->request.flags & SPAWN_TERMINAL)
        lead_session(received, file_mask);
    if (pid == 0)
        become_command(received, file_mask);
    if (pid < 0)
        send_report(REPORT_FAILED, received->request.id, errno);
    channel_release(received);
    if (pid < 0)
        return;
    *command = (struct command){pid, 0, received->request.id, received->request.flags};
    if (!(command->flags & (SPAWN_SESSION | SPAWN_TERMINAL)))
        setpgid(pid, pid);
    if (command->flags & SPAWN_SENTINEL) {
        command->sentinel = fork();
        if (command->sentinel == 0)
            become_sentinel(command);
        if (command->sentinel > 0)
            setpgid(command->sentinel, pid);
    }
}

static void reap(void) {
    int status;
    pid_t pid;
    while ((pid = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0) {
        bool ended = !WIFSTOPPED(status);
        for (struct command *command = commands; command < commands + MAX_COMMANDS; command++) {
            if (command->sentinel == pid && ended)
                command->sentinel = 0;
            if (command->pid != pid)
                continue;
            if (ended && command->sentinel > 0)
                dismiss_sentinel(command->sentinel);
            send_report(REPORT_STATUS, command->id, status);
            if (ended)
                *command = (struct command){0};
        }
    }
}

/* Init stays in the caller's process group, so it hears what the terminal sends there even while
 * the caller is stopped. */
static void relay(int number) {
    for (int i = 0; i < MAX_COMMANDS; i++)
        if (commands[i].flags & SPAWN_RELAY)
            kill(-commands[i].pid, number);
}

/* The keeper does this too, but it may have been killed. For pid 1 the kernel does it. */
static _Noreturn void end_sandbox(void) {
    if (getpid() != 1)
        orphans_end();
    _exit(0);
}

static void take_signal(int signals) {
    struct signalfd_siginfo info;
    if (read(signals, &info, sizeof info) != sizeof info)
        return;
    if (info.ssi_signo == SIGCHLD)
        reap();
    else if (info.ssi_signo == KEEPER_GONE && getpid() != 1)
        end_sandbox();
    else if (info.ssi_code == SI_KERNEL || info.ssi_signo == SIGCONT)
        relay(info.ssi_signo);
}

_Noreturn void init_main(mode_t file_mask) {
    static const int watched[] = {SIGCHLD, SIGHUP,  SIGINT,   SIGQUIT,
                                  SIGTSTP, SIGCONT, SIGWINCH, KEEPER_GONE};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < sizeof watched / sizeof *watched; i++)
        sigaddset(&set, watched[i]);
    int signals = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    if (signals < 0)
        _exit(FAILURE);

    for (;;) {
        struct pollfd sources[] = {{INIT_CHANNEL, POLLIN, 0}, {signals, POLLIN, 0}};
        poll(sources, 2, -1);
        if (sources[1].revents)
            take_signal(signals);
        if (!sources[0].revents)
            continue;
        struct received_request received;
        if (!channel_receive(INIT_CHANNEL, &received))
            end_sandbox();
        if (received.request.kind == REQUEST_SPAWN) {
            spawn(&received, file_mask);
            continue;
        }
        struct report report = steps_run(INIT_CHANNEL, &received);
        channel_release(&received);
        channel_report(INIT_CHANNEL, report, -1);
        if (report.kind == REPORT_FAILED)
            _exit(FAILURE); /* half a sandbox must never start a command */
    }
}
