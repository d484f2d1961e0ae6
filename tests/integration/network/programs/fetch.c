/* fetch HOST PORT: prints what the server says first. Built with musl, which has its own resolver. */
#include <netdb.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct addrinfo wanted = {.ai_flags = AI_ADDRCONFIG, .ai_socktype = SOCK_STREAM}, *found;
    if (getaddrinfo(argv[1], argv[2], &wanted, &found))
        return puts("unknown"), 0;
    char said[99];
    int fd = socket(found->ai_family, SOCK_STREAM, 0);
    if (connect(fd, found->ai_addr, found->ai_addrlen))
        return 1;
    return write(1, said, read(fd, said, sizeof said)) < 0;
}
