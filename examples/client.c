/* Runs a command in a running sandbox, through its control socket. See docs/spec/protocol.md.
 *
 *     cc -o client examples/client.c
 *     id=$(chimera serve -d)
 *     ./client ~/.local/state/chimera/workspaces/$id make test
 */
#define _GNU_SOURCE
#include <endian.h>
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FAILURE = 125 };

/* Through the directory's descriptor, since an address has room for only 107 bytes. */
static int connect_to(const char *workspace) {
    int directory = open(workspace, O_PATH | O_DIRECTORY), sandbox = socket(AF_UNIX, SOCK_STREAM, 0);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/control", directory);
    if (directory < 0 || connect(sandbox, (struct sockaddr *)&address, sizeof address) < 0)
        err(FAILURE, "no sandbox is running in %s", workspace);
    return sandbox;
}

static void put(FILE *body, const char *key, const char *value) {
    fprintf(body, "%s=%s%c", key, value, 0);
}

static void send_request(int sandbox, char **command) {
    char *bytes, *cwd = getcwd(NULL, 0);
    size_t size;
    FILE *body = open_memstream(&bytes, &size);
    if (!cwd || !body)
        err(FAILURE, "cannot make the request");
    put(body, "chimera", "1");
    put(body, "do", "exec");
    put(body, "cwd", cwd);
    for (; *command; command++)
        put(body, "arg", *command);
    for (char **variable = environ; *variable; variable++)
        put(body, "env", *variable);
    put(body, "fd", "0");
    put(body, "fd", "1");
    put(body, "fd", "2");
    fclose(body);

    int streams[] = {0, 1, 2};
    uint32_t length = htole32(size);
    struct iovec parts[] = {{&length, sizeof length}, {bytes, size}};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof streams)] = {0};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    message.msg_control = control;
    message.msg_controllen = sizeof control;
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(sizeof streams);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(rights), streams, sizeof streams);
    if (sendmsg(sandbox, &message, MSG_NOSIGNAL) != (ssize_t)(sizeof length + size))
        err(FAILURE, "cannot send the request");
}

/* The fields of the next reply. An empty one follows the last. */
static char *receive(int sandbox) {
    uint32_t length;
    if (recv(sandbox, &length, sizeof length, MSG_WAITALL) != sizeof length)
        errx(FAILURE, "the sandbox has ended");
    length = le32toh(length);
    char *reply = calloc(length + 1, 1);
    if (!reply || recv(sandbox, reply, length, MSG_WAITALL) != length)
        errx(FAILURE, "the sandbox has ended");
    return reply;
}

static const char *field(const char *reply, const char *key) {
    for (size_t length = strlen(key); *reply; reply += strlen(reply) + 1)
        if (!strncmp(reply, key, length) && reply[length] == '=')
            return reply + length + 1;
    return "";
}

int main(int count, char **arguments) {
    if (count < 3)
        errx(FAILURE, "usage: client WORKSPACE-FOLDER COMMAND [ARG...]");
    int sandbox = connect_to(arguments[1]);
    send_request(sandbox, arguments + 2);
    for (;;) {
        char *reply = receive(sandbox);
        const char *event = field(reply, "event");
        if (!strcmp(event, "error"))
            errx(FAILURE, "%s", field(reply, "message"));
        if (!strcmp(event, "failed"))
            errx(127, "%s: %s", field(reply, "step"), strerror(atoi(field(reply, "errno"))));
        if (!strcmp(event, "exited")) {
            int status = atoi(field(reply, "status"));
            return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
        }
        free(reply);
    }
}
