#include "network.h"

#include <netinet/in.h>
#include <sys/un.h>

#include "handlers.h"

enum { SOCKET_TYPE = 0xf, MAX_PARTS = 16, DNS_PORT = 53 };
/* musl connects to this port of loopback to learn which families there are. */
enum { PROBED_PORT = 65535 };

union internet {
    struct sockaddr_in four;
    struct sockaddr_in6 six;
};

void network_start_process(void) {
    static const uint16_t switched[] = {NR_socket, NR_setsockopt, NR_recvfrom, NR_recvmsg};
    for (size_t i = 0; is_on_hosts_network() && i < COUNT(switched); i++)
        call_kinds[switched[i]] = KIND_HANDLED;
}

/* What follows the prefix of a resolver's name, or NULL: its IP version, and then '+' unless there
 * is an allowlist. chimera/network/broker.py gives it that name. */
static const char *resolver_traits(int fd, struct sockaddr_un *name) {
    socklen_t length = sizeof *name - 1;
    *name = (struct sockaddr_un){0};
    if (!is_on_hosts_network() || sys(getsockname, fd, name, &length) < 0 ||
        name->sun_family != AF_UNIX || name->sun_path[0])
        return NULL;
    return after(name->sun_path + 1, "chimera-udp");
}

/* The family that a resolver shows, or 0. */
static int resolver_family(int fd) {
    struct sockaddr_un name;
    const char *traits = resolver_traits(fd, &name);
    return !traits ? 0 : *traits == '6' ? AF_INET6 : AF_INET;
}

bool is_resolver(int fd) {
    return resolver_family(fd);
}

bool is_internet(const void *address) {
    int family = ((const struct sockaddr *)address)->sa_family;
    return family == AF_INET || family == AF_INET6;
}

static int port_of(const void *address) {
    return __builtin_bswap16(((const struct sockaddr_in *)address)->sin_port);
}

/* 127.0.0.1 as a socket of this family writes it. Returns the length. */
static int put_loopback(union internet *address, int family, int port) {
    static const uint8_t mapped[16] = {[10] = 255, 255, 127, 0, 0, 1};
    *address = (union internet){.six = {family, __builtin_bswap16(port)}};
    if (family == AF_INET6) {
        memcpy(&address->six.sin6_addr, mapped, sizeof mapped);
        return sizeof address->six;
    }
    memcpy(&address->four.sin_addr, mapped + 12, sizeof address->four.sin_addr);
    return sizeof address->four;
}

long resolver_check(const void *address) {
    union internet server;
    const union internet *given = address;
    put_loopback(&server, given->four.sin_family, DNS_PORT);
    bool is_server = given->four.sin_family == AF_INET
                         ? given->four.sin_addr.s_addr == server.four.sin_addr.s_addr
                         : !memcmp(&given->six.sin6_addr, &server.six.sin6_addr, 16);
    bool is_open = (is_server && port_of(address) == DNS_PORT) || port_of(address) == PROBED_PORT;
    return is_open ? 0 : -ENETUNREACH;
}

/* Programs connect to any IPv4 address to learn their own. Without an allowlist that works, and a
 * send then fails. */
long resolver_connect(int fd, const void *address) {
    const struct sockaddr_in *given = address;
    long result = resolver_check(address);
    bool is_loopback = *(const uint8_t *)&given->sin_addr == 127;
    if (result == 0 || given->sin_family != AF_INET || is_loopback)
        return result;
    struct sockaddr_un name;
    const char *traits = resolver_traits(fd, &name);
    return traits && after(traits, "4+") ? sys(shutdown, fd, SHUT_WR) : result;
}

long network_bind(int fd, const void *address, int length) {
    if (!is_on_hosts_network() || !is_internet(address))
        return FORWARD;
    if (is_resolver(fd))
        return port_of(address) ? -EACCES : 0;
    return sys(fcntl, fd, F_GETFD) < 0
               ? -EBADF
               : broker_ask((struct request){ASK_BIND, .other = address, length, .fd = &fd});
}

long network_address(int fd, void *address, bool of_peer) {
    if (!is_internet(address)) {
        int family = resolver_family(fd);
        return family ? put_loopback(address, family, of_peer ? DNS_PORT : 0) : 0;
    }
    if (!(config->settings & (of_peer ? SETTING_RELAYED : SETTING_HOSTS_NETWORK)))
        return 0;
    return broker_ask((struct request){ASK_ADDRESS, .numbers = {of_peer}, .fd = &fd, address,
                                       sizeof(union internet)});
}

long on_socket(int family, int type, int protocol) {
    if ((family != AF_INET && family != AF_INET6) || (type & SOCKET_TYPE) != SOCK_DGRAM ||
        (protocol && protocol != IPPROTO_UDP))
        return FORWARD;
    long fd = broker_ask((struct request){ASK_RESOLVER, .numbers = {family}});
    if (fd < 0)
        return fd;
    sys(fcntl, fd, F_SETFL, type & SOCK_NONBLOCK);
    return descriptor_lower(fd, type & SOCK_CLOEXEC);
}

/* In a namespace, the supervisor listens only so that it can publish the port. */
long on_listen(int fd, int backlog) {
    struct sockaddr_storage name = {0};
    socklen_t length = sizeof name;
    if (!(config->settings & SETTING_RELAYED))
        return FORWARD;
    if (!is_on_hosts_network() && (sys(getsockname, fd, &name, &length) < 0 || !is_internet(&name)))
        return FORWARD;
    return sys(fcntl, fd, F_GETFD) < 0
               ? -EBADF
               : broker_ask((struct request){ASK_LISTEN, .numbers = {backlog}, .fd = &fd});
}

long on_setsockopt(int fd, int level, int option) {
    return (level != SOL_SOCKET || option == SO_REUSEPORT) && is_resolver(fd) ? 0 : FORWARD;
}

/* Clients drop an answer that does not come from the server that they asked. */
static long receive(struct call *call, int fd, struct msghdr *given, struct iovec *parts,
                    int flags) {
    for (size_t i = 0; i < given->msg_iovlen; i++)
        if (!is_guests((uintptr_t)parts[i].iov_base, parts[i].iov_len))
            return -EFAULT;
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = given->msg_iovlen};
    long size = signals_wait(call, NR_recvmsg, fd, (long)&message, flags, 0, 0, 0);
    if (size < 0)
        return size;
    union internet server;
    socklen_t capacity = given->msg_namelen;
    given->msg_namelen = put_loopback(&server, resolver_family(fd), DNS_PORT);
    given->msg_flags = message.msg_flags;
    given->msg_controllen = 0;
    capacity = capacity < given->msg_namelen ? capacity : given->msg_namelen;
    return guest_write((long)given->msg_name, &server, capacity) ?: size;
}

long on_recvfrom(struct call *call, int fd, long data, size_t size, int flags, long from,
                 long length) {
    struct msghdr message = {(void *)from, .msg_iovlen = 1};
    if (!from || !is_resolver(fd) || guest_read(&message.msg_namelen, length, sizeof(int)) < 0)
        return FORWARD;
    long result = receive(call, fd, &message, &(struct iovec){(void *)data, size}, flags);
    return result < 0 ? result : guest_write(length, &message.msg_namelen, sizeof(int)) ?: result;
}

long on_recvmsg(struct call *call, int fd, long from, int flags) {
    struct msghdr message;
    struct iovec parts[MAX_PARTS];
    if (guest_read(&message, from, sizeof message) < 0 || !message.msg_name || !is_resolver(fd) ||
        message.msg_iovlen > MAX_PARTS ||
        guest_read(parts, (long)message.msg_iov, message.msg_iovlen * sizeof *parts) < 0)
        return FORWARD;
    long result = receive(call, fd, &message, parts, flags);
    return result < 0 ? result : guest_write(from, &message, sizeof message) ?: result;
}
