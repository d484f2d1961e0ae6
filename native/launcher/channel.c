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

static int map_program(int fd, struct received_request *received) {
    struct stat status;
    if (fstat(fd, &status) < 0)
        return errno;
    char *start = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    if (start == MAP_FAILED)
        return errno;
    received->program = (struct program *)start;
    received->size = status.st_size;
    const uint64_t *relocations = (uint64_t *)(start + received->program->relocations);
    for (uint64_t i = 0; i < received->program->relocation_count; i++)
        *(uint64_t *)(start + relocations[i]) += (uintptr_t)start;
    return 0;
}

bool channel_receive(int channel, struct received_request *received) {
    *received = (struct received_request){0};
    union control control;
    struct iovec body = {&received->request, sizeof received->request};
    struct msghdr message = {.msg_iov = &body,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    if (recvmsg(channel, &message, MSG_CMSG_CLOEXEC) != sizeof received->request)
        return false;

    int fds[MAX_PASSED + 1];
    int count = 0;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header) {
        count = (header->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(fds, CMSG_DATA(header), count * sizeof(int));
    }
    bool whole = count > 0 && !(message.msg_flags & MSG_CTRUNC);
    received->error = whole ? map_program(fds[0], received) : EMFILE;
    for (int i = 1; i < count && !received->error; i++) {
        if (dup3(fds[i], received->request.base + received->passed, O_CLOEXEC) < 0)
            received->error = errno;
        else
            received->passed++;
    }
    for (int i = 0; i < count; i++)
        close(fds[i]);
    return true;
}

void channel_release(struct received_request *received) {
    if (received->program)
        munmap(received->program, received->size);
    for (int i = 0; i < received->passed; i++)
        close(received->request.base + i);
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
