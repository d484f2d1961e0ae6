/* Internet sockets on any network but the host's. The supervisor connects them, and has them
 * listen.
 *
 * Without a network namespace it also binds them, and seccomp refuses UDP. A guest that asks for
 * that gets a *resolver*: a Unix socket to the sandbox's name server, which shows as a UDP socket
 * as far as DNS clients look. */
#pragma once

#include "broker.h"
#include "call.h"

static inline bool is_on_hosts_network(void) {
    return config->settings & SETTING_HOSTS_NETWORK;
}

void network_start_process(void);
bool is_resolver(int fd);

/* An address is the runtime's own copy, in a whole sockaddr_storage. */
bool is_internet(const void *address);
/* 0 if a resolver can send to the address, or else a negated errno. */
long resolver_check(const void *address);
long resolver_connect(int fd, const void *address);
long network_bind(int fd, const void *address, int length);
/* Turns the kernel's address into the one that the guest believes in. Returns its length, or 0. */
long network_address(int fd, void *address, bool of_peer);

long on_socket(int family, int type, int protocol);
long on_listen(int fd, int backlog);
long on_setsockopt(int fd, int level, int option);
long on_recvfrom(struct call *call, int fd, long data, size_t size, int flags, long from,
                 long length);
long on_recvmsg(struct call *call, int fd, long message, int flags);
