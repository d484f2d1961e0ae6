/* behind ADDRESS PORT: uses the network behind the runtime's back, and prints what worked. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <stdlib.h>

#include "../../../security/programs/gadget.h"

int main(int argc, char **argv) {
    struct sockaddr_in there = {AF_INET, htons(atoi(argv[2])), {inet_addr(argv[1])}};
    struct iovec data = {"x", 1};
    struct msghdr message = {&there, sizeof there, &data, 1};
    find_gadget();
    TRY("connect", RAW(connect, RAW(socket, AF_INET, SOCK_STREAM), &there, sizeof there));
    TRY("udp", RAW(sendmsg, RAW(socket, AF_INET, SOCK_DGRAM), &message));
    TRY("fast open", RAW(sendmsg, RAW(socket, AF_INET, SOCK_STREAM), &message, MSG_FASTOPEN));
    long server = RAW(socket, AF_INET, SOCK_STREAM);
    there.sin_port = 0;
    TRY("listen", RAW(bind, server, &there, sizeof there) ?: RAW(listen, server, 1));
    TRY("listen by the runtime", listen(server, 1) == 0 &&
        getsockname(server, (void *)&there, &(socklen_t){sizeof there}) == 0 &&
        there.sin_addr.s_addr == inet_addr(argv[1]) ? 0 : -1);
}
