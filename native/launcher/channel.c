#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

union control {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int) * (MAX_PASSED + 1))];
};

static int map_program(int fd, struct order *order) {
    struct stat status;
    if (fstat(fd, &status) < 0)
        return errno;
    char *start = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    if (start == MAP_FAILED)
        return errno;
    order->program = (struct program *)start;
    order->size = status.st_size;
    const uint64_t *relocations = (uint64_t *)(start + order->program->relocations);
    for (uint64_t i = 0; i < order->program->relocation_count; i++)
        *(uint64_t *)(start + relocations[i]) += (uintptr_t)start;
    return 0;
}

bool channel_receive(int channel, struct order *order) {
    *order = (struct order){0};
    union control control;
    struct iovec body = {&order->request, sizeof order->request};
    struct msghdr message = {.msg_iov = &body,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    if (recvmsg(channel, &message, MSG_CMSG_CLOEXEC) != sizeof order->request)
        return false;

    int fds[MAX_PASSED + 1];
    int count = 0;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header) {
        count = (header->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(fds, CMSG_DATA(header), count * sizeof(int));
    }
    bool whole = count > 0 && !(message.msg_flags & MSG_CTRUNC);
    order->error = whole ? map_program(fds[0], order) : EMFILE;
    for (int i = 1; i < count && !order->error; i++) {
        if (dup3(fds[i], order->request.base + order->passed, O_CLOEXEC) < 0)
            order->error = errno;
        else
            order->passed++;
    }
    for (int i = 0; i < count; i++)
        close(fds[i]);
    return true;
}

void channel_release(struct order *order) {
    if (order->program)
        munmap(order->program, order->size);
    for (int i = 0; i < order->passed; i++)
        close(order->request.base + i);
}

int channel_report(int channel, struct report report, int fd) {
    union control control = {0};
    struct iovec body = {&report, sizeof report};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1};
    if (fd >= 0) {
        control.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(sizeof fd);
    }
    return sendmsg(channel, &message, MSG_NOSIGNAL) < 0 ? -1 : 0;
}
