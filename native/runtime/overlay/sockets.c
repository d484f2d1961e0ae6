/* Unix socket addresses are paths, and so go through the view.
 *
 * Where Landlock cannot tell the host's sockets from the guests', seccomp refuses connect(2) and
 * Unix datagram sockets, and the supervisor connects for the guest. */
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "../handlers.h"
#include "../network.h"
#include "../policy.h"
#include "overlay.h"

enum { PATH_OFFSET = offsetof(struct sockaddr_un, sun_path), MAX_NAMES = 32, SOCKET_TYPE = 0xf };

struct address {
    union {
        struct sockaddr_un local;
        char bytes[sizeof(struct sockaddr_storage) + 1];
    };
    int length;
};

/* What this process's latest sockets were bound to, as the guest gave it. */
static struct name {
    ino_t socket;
    struct address address;
} names[MAX_NAMES];
static unsigned name_count;

static bool is_brokered(void) {
    return config->settings & SETTING_BROKER_CONNECT;
}

static long read_address(struct address *address, long from, int length) {
    if (length < 0 || (size_t)length > sizeof(struct sockaddr_storage))
        return -EINVAL;
    *address = (struct address){.length = length};
    return guest_read(address->bytes, from, length);
}

static bool is_named(const struct address *address) {
    return address->length > PATH_OFFSET && address->local.sun_family == AF_UNIX &&
           (size_t)address->length <= sizeof address->local;
}

static bool is_path(const struct address *address) {
    return is_named(address) && address->local.sun_path[0];
}

static const char *path_of(const struct address *address) {
    return address->bytes + PATH_OFFSET;
}

/* The supervisor connects only to abstract names that start with this sandbox's own prefix. */
static long prefix_abstract(struct address *address) {
    size_t prefix = strlen(config->abstract);
    char *name = address->bytes + PATH_OFFSET + 1;
    while (address->length + prefix > sizeof address->local && !address->bytes[address->length - 1])
        address->length--; /* Many programs pass the whole structure, padding and all. */
    if (address->length + prefix > sizeof address->local)
        return -ENAMETOOLONG;
    memmove(name + prefix, name, address->length - PATH_OFFSET - 1);
    memcpy(name, config->abstract, prefix);
    address->length += prefix;
    return 0;
}

static long set_path(struct address *address, struct real_path real) {
    char path[PATH_MAX + 48];
    size_t length = strlen(real_through_proc(path, real));
    if (length >= sizeof address->local.sun_path)
        return -ENAMETOOLONG;
    *address = (struct address){.local.sun_family = AF_UNIX, .length = PATH_OFFSET + length + 1};
    put_text(address->bytes + PATH_OFFSET, path);
    return 0;
}

static long make_socket(struct real_path where, void *fd) {
    struct address address;
    if (set_path(&address, where) == 0)
        return sys(bind, *(int *)fd, &address, address.length);
    /* Too long for an address: go by a descriptor of its directory. */
    char parent[PATH_MAX + PREFIX_LENGTH];
    char *name = put_text(parent, where.path);
    while (*name != '/')
        name--;
    *name++ = 0;
    long result = sys(openat, where.dirfd, parent, O_PATH | O_CLOEXEC), handle = result;
    if (result >= 0 && (result = set_path(&address, (struct real_path){handle, name})) == 0)
        result = sys(bind, *(int *)fd, &address, address.length);
    sys(close, handle);
    return result;
}

long on_bind(int fd, long from, int length) {
    struct address address;
    if (read_address(&address, from, length) < 0)
        return FORWARD;
    if (!is_named(&address))
        return network_bind(fd, &address, length);
    if (!is_path(&address))
        return is_brokered() ? prefix_abstract(&address) ?: sys(bind, fd, &address, address.length)
                             : FORWARD;
    struct dentry dentry;
    struct stat socket;
    long result = sys(fstat, fd, &socket);
    if (result < 0 || (result = path_lookup(&dentry, AT_FDCWD, path_of(&address), FOR_NAME)) < 0 ||
        (result = dentry_create(&dentry, make_socket, &fd, false)) < 0)
        return result == -EEXIST ? -EADDRINUSE : result;
    address.length = PATH_OFFSET + strlen(path_of(&address)) + 1;
    names[__atomic_fetch_add(&name_count, 1, __ATOMIC_RELAXED) % MAX_NAMES] =
        (struct name){socket.st_ino, address};
    return 0;
}

/* Finds a socket file. The host's are out of reach, but for those that --socket grants. */
static long find_socket(struct dentry *dentry, const struct address *address) {
    const char *path = path_of(address);
    long result = path_lookup(dentry, AT_FDCWD, path, FOLLOW);
    if (result == -ENOENT && *path == '/' && is_masked(dentry->zone))
        broker_tell((struct request){TELL_SOCKET, path}); /* The host may have one there. */
    if (result < 0 || (result = dentry_access(dentry, W_OK, AT_EACCESS)) < 0)
        return result;
    if (dentry->layer != HOST || !is_layered(dentry->zone))
        return 0;
    broker_tell((struct request){TELL_SOCKET, dentry->path});
    return -ECONNREFUSED;
}

/* Points `address` at the real socket file. Returns a descriptor to close after its use. */
static long redirect(struct address *address) {
    struct dentry dentry;
    long handle = find_socket(&dentry, address) ?: dentry_open(&dentry, O_PATH, 0);
    if (handle >= 0)
        set_path(address, (struct real_path){handle, ""});
    return handle;
}

/* Unlike connect, poll is never restarted by the kernel. */
static long poll_as_connect(struct call *call, struct pollfd *wanted, long milliseconds,
                            bool restarts) {
    struct thread *thread = this_thread();
    long result = signals_wait(call, NR_poll, (long)wanted, wanted != NULL, milliseconds, 0, 0, 0);
    restarts &=
        result == -EINTR && thread->process->actions[thread->interrupted].flags & SA_RESTART;
    return restarts ? RESTART : result;
}

static long await_connection(struct call *call, int fd) {
    struct timeval limit = {0};
    int error, size = sizeof limit;
    sys(getsockopt, fd, SOL_SOCKET, SO_SNDTIMEO, &limit, &size);
    long milliseconds = limit.tv_sec * 1000 + (limit.tv_usec + 999) / 1000;
    struct pollfd wanted = {fd, POLLOUT, 0};
    long ready = poll_as_connect(call, &wanted, milliseconds ?: -1, !milliseconds);
    if (ready <= 0)
        return ready ?: -EINPROGRESS;
    size = sizeof error;
    return sys(getsockopt, fd, SOL_SOCKET, SO_ERROR, &error, &size) ?: -error;
}

/* The supervisor never waits, so for a blocking socket the waiting is done here. */
static long connect_by_broker(struct call *call, int fd, struct address *address) {
    struct dentry dentry;
    struct request request = {ASK_CONNECT, .fd = &fd};
    long result = is_path(address)    ? find_socket(&dentry, address)
                  : is_named(address) ? prefix_abstract(address)
                                      : 0;
    long flags = sys(fcntl, fd, F_GETFL);
    if (result < 0 || flags < 0 || address->length == 0)
        return flags < 0 ? flags : result ?: -EINVAL;
    if (is_path(address)) {
        request.path = dentry.path;
    } else {
        request.other = address;
        request.other_length = address->length;
    }
    while ((result = broker_ask(request)) == -EAGAIN && !(flags & O_NONBLOCK)) {
        if ((result = poll_as_connect(call, NULL, 10, true)) < 0)
            return result;
    }
    bool under_way = result == -EINPROGRESS || result == -EALREADY;
    return under_way && !(flags & O_NONBLOCK) ? await_connection(call, fd) : result;
}

/* Landlock refuses a host's abstract name with EPERM. Clients such as X11's go on to the socket
 * file only if nobody seems to listen there. */
static long as_absent(long result) {
    return result == -EPERM ? -ECONNREFUSED : result;
}

long on_connect(struct call *call, int fd, long from, int length) {
    struct address address;
    long result = read_address(&address, from, length);
    if (result < 0 || (result = audit_connect(&address, length, is_path(&address))) < 0)
        return result;
    if (is_path(&address) && sys(fcntl, fd, F_GETFD) < 0)
        return -EBADF;
    if (is_internet(&address) && is_resolver(fd))
        return resolver_connect(fd, &address);
    if (is_brokered() || (is_internet(&address) && config->settings & SETTING_RELAYED))
        return connect_by_broker(call, fd, &address);
    if (!is_named(&address))
        return FORWARD;
    if (!is_path(&address))
        return as_absent(signals_wait(call, NR_connect, fd, (long)&address, length, 0, 0, 0));
    long handle = redirect(&address);
    if (handle < 0)
        return handle;
    result = signals_wait(call, NR_connect, fd, (long)&address, address.length, 0, 0, 0);
    sys(close, handle);
    return result;
}

static long send_to(struct call *call, int fd, struct msghdr *message, int flags) {
    struct address address;
    if (!message->msg_name ||
        read_address(&address, (long)message->msg_name, message->msg_namelen) < 0)
        return FORWARD;
    if (!is_path(&address))
        return is_resolver(fd) ? resolver_check(&address) ?: FORWARD : FORWARD;
    long handle = redirect(&address);
    if (handle < 0)
        return handle;
    message->msg_name = &address;
    message->msg_namelen = address.length;
    long result = signals_wait(call, NR_sendmsg, fd, (long)message, flags, 0, 0, 0);
    sys(close, handle);
    return result;
}

long on_sendto(struct call *call) {
    const long *args = call->args;
    struct iovec data = {(void *)args[1], args[2]};
    struct msghdr message = {
        .msg_name = (void *)args[4], .msg_namelen = args[5], .msg_iov = &data, .msg_iovlen = 1};
    return send_to(call, args[0], &message, args[3]);
}

long on_sendmsg(struct call *call, int fd, long from, int flags) {
    struct msghdr message;
    return guest_read(&message, from, sizeof message) ?: send_to(call, fd, &message, flags);
}

/* A message to a path is sent by itself, and the caller comes again with the others. */
long on_sendmmsg(struct call *call, int fd, long from, unsigned count, int flags) {
    enum { MAX_MESSAGES = 1024 };
    struct mmsghdr *given = (struct mmsghdr *)from;
    for (unsigned i = 0; i < count && i < MAX_MESSAGES; i++) {
        struct msghdr message;
        struct address address;
        if (guest_read(&message, (long)&given[i], sizeof message) < 0)
            break;
        if (!message.msg_name ||
            read_address(&address, (long)message.msg_name, message.msg_namelen) < 0 ||
            !is_path(&address))
            continue;
        if (i > 0)
            return is_guests(from, i * sizeof *given)
                       ? signals_wait(call, NR_sendmmsg, fd, from, i, flags, 0, 0)
                       : -EFAULT;
        long sent = send_to(call, fd, &message, flags);
        return sent < 0 ? sent : guest_write((long)&given->msg_len, &sent, sizeof given->msg_len) ?: 1;
    }
    return FORWARD;
}

/* A connected pair behaves much the same with either type. */
long on_socketpair(int family, int type, int protocol, long out) {
    if (!is_brokered() || family != AF_UNIX || (type & SOCKET_TYPE) != SOCK_DGRAM)
        return FORWARD;
    if (!is_guests(out, 2 * sizeof(int)))
        return -EFAULT;
    return sys(socketpair, family, (type & ~SOCKET_TYPE) | SOCK_SEQPACKET, protocol, out);
}

static void restore_name(struct address *address, int fd, bool is_own_name) {
    struct stat socket;
    char *name = address->bytes + PATH_OFFSET;
    const char *rest = is_brokered() && !*name ? after(name + 1, config->abstract) : NULL;
    if (rest) {
        address->length -= rest - (name + 1);
        memmove(name + 1, rest, address->length - PATH_OFFSET - 1);
    }
    if (!*name)
        return;
    if ((rest = after(name, "/proc/thread-self/fd/"))) {
        take_number(&rest, 10);
        if ((rest = after(rest, "/tree") ?: after(rest, "/work")) && *rest == '/')
            address->length = put_text(name, rest) + 1 - address->bytes;
    }
    for (int i = 0; is_own_name && i < MAX_NAMES && (i || sys(fstat, fd, &socket) == 0); i++)
        if (names[i].socket == socket.st_ino)
            *address = names[i].address;
}

long on_getname(long number, int fd, long out, long length_address) {
    struct address address = {.length = sizeof(struct sockaddr_storage)};
    int capacity;
    if (sys6(number, fd, (long)&address, (long)&address.length, 0, 0, 0) < 0 ||
        guest_read(&capacity, length_address, sizeof capacity) < 0 || capacity < 0)
        return FORWARD;
    long length = network_address(fd, &address, number == NR_getpeername);
    if (length > 0)
        address.length = length;
    else if (is_named(&address))
        restore_name(&address, fd, number == NR_getsockname);
    else
        return FORWARD;
    return guest_write(out, &address, capacity < address.length ? capacity : address.length)
               ?: guest_write(length_address, &address.length, sizeof address.length);
}
