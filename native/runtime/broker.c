#include "broker.h"

#include <sys/socket.h>

#include "interceptor.h"

const struct config *config;
struct shared *shared;

union control {
    struct cmsghdr header;
    char space[CMSG_SPACE(2 * sizeof(int))];
};

static long send_request(const struct request *request, int answer_end) {
    struct request_header request_header = {
        request->ask, request->path ? strlen(request->path) : 0, {0}};
    memcpy(request_header.numbers, request->numbers, sizeof request_header.numbers);
    bool is_string = request->other && !request->other_length;
    struct iovec parts[] = {
        {&request_header, sizeof request_header},
        {(void *)request->path, request_header.path_length},
        {(void *)request->other, is_string ? strlen(request->other) : request->other_length},
    };
    int fds[] = {answer_end, request->fd ? *request->fd : -1};
    size_t size = ((answer_end >= 0) + !!request->fd) * sizeof *fds;
    union control control = {
        .header = {.cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), fds + (answer_end < 0), size);
    struct msghdr message = {.msg_iov = parts,
                             .msg_iovlen = COUNT(parts),
                             .msg_control = &control,
                             .msg_controllen = size ? CMSG_SPACE(size) : 0};
    return sys(sendmsg, own(OWN_BROKER), &message, MSG_NOSIGNAL);
}

long broker_tell(struct request request) {
    long result;
    while ((result = send_request(&request, -1)) == -EINTR) {
    }
    return result < 0 ? -EIO : 0;
}

static long receive_answer(const struct request *request, int end) {
    int64_t result;
    union control control;
    struct iovec parts[] = {{&result, sizeof result}, {request->reply, request->reply_length}};
    struct msghdr message = {.msg_iov = parts,
                             .msg_iovlen = COUNT(parts),
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    if (sys(recvmsg, end, &message, MSG_CMSG_CLOEXEC) < (long)sizeof result)
        return -EIO;
    if (message.msg_flags & MSG_CTRUNC)
        return -EMFILE;
    return message.msg_controllen ? *(int *)CMSG_DATA(&control.header) : result;
}

/* Every process shares one channel, so each request brings its own way back. */
long broker_ask(struct request request) {
    signals_hold();
    /* Unpacking an archive asks this for every file, and seccomp's listener is the faster way. */
    if (request.ask >= ASK_CHMOD && request.ask <= ASK_UTIMENS && !config->filter_length) {
        const int64_t *n = request.numbers;
        long result = sys(security, request.ask, *request.fd, n[0], n[1], n[2], n[3]);
        if (result != -ENOSYS && result != -EPERM) /* as a container's own filter may say */
            return result;
    }
    int ends[2];
    long result = sys(socketpair, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends);
    if (result < 0)
        return result;
    result = send_request(&request, ends[1]);
    sys(close, ends[1]);
    if (result >= 0)
        result = receive_answer(&request, ends[0]);
    sys(close, ends[0]);
    return result;
}
