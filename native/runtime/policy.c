#include "policy.h"

#include <sys/un.h>

#include "overlay/overlay.h"

void policy_start_process(void) {
    for (long number = 0; config->settings & SETTING_DENIED_CALLS && number < CALL_COUNT; number++)
        if (policy_denies(number) && call_kinds[number] != KIND_CONTEXT)
            call_kinds[number] = KIND_HANDLED;
}

long policy_check_call(const struct call *call) {
    return broker_ask((struct request){ASK_CALL, .other = call, 7 * sizeof(long)});
}

long policy_check_program(const char *program) {
    return config->settings & SETTING_PROGRAMS ? broker_ask((struct request){ASK_PROGRAM, program})
                                               : 0;
}

void policy_report_hidden(const char *path) {
    broker_tell((struct request){TELL_HIDDEN, path});
}

static long report_path(int dirfd, const char *path, struct request request) {
    char whole[2 * PATH_MAX + 2], *end = whole;
    bool in_workspace;
    if (*path != '/' && dirfd_path(dirfd, whole, &in_workspace) == 0) {
        end += strlen(whole);
        end = put_text(end, *path && end - whole > 1 ? "/" : "");
    }
    put_text(end, path);
    request.path = whole;
    return broker_tell(request);
}

long audit_open(int dirfd, const char *path, int flags) {
    if (!(config->settings & SETTING_AUDIT))
        return 0;
    return report_path(dirfd, path, (struct request){TELL_OPEN, .numbers = {flags}});
}

long audit_exec(int dirfd, const char *path, long argv) {
    if (!(config->settings & SETTING_AUDIT))
        return 0;
    char words[COMMAND_SIZE];
    size_t used = 0;
    for (long word; used < sizeof words && guest_read(&word, argv, sizeof word) == 0 && word;
         argv += sizeof word) {
        long length = guest_string(words + used, word, sizeof words - used);
        if (length < 0 && length != -ENAMETOOLONG)
            break;
        used = length < 0 ? sizeof words : used + length + 1;
    }
    return report_path(dirfd, path,
                       (struct request){TELL_EXEC, .other = used ? words : NULL, used});
}

long audit_connect(const void *address, size_t length, bool is_path) {
    if (!(config->settings & SETTING_AUDIT) || !length)
        return 0;
    struct request request = {TELL_CONNECT, .other = address, length};
    return is_path ? report_path(AT_FDCWD, ((const struct sockaddr_un *)address)->sun_path, request)
                   : broker_tell(request);
}
