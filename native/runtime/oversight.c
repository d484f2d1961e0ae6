#include "oversight.h"

#include <sys/un.h>

#include "overlay/place.h"

void oversight_start_process(void) {
    for (long number = 0; terms->settings & SETTING_DENIED_CALLS && number < CALL_COUNT; number++)
        if (oversight_denies(number) && call_kinds[number] != KIND_CONTEXT)
            call_kinds[number] = KIND_HANDLED;
}

long oversight_call(const struct call *call) {
    return broker_ask((struct request){ASK_CALL, .other = call, 7 * sizeof(long)});
}

long oversight_program(const char *program) {
    return terms->settings & SETTING_PROGRAMS ? broker_ask((struct request){ASK_PROGRAM, program})
                                              : 0;
}

void oversight_hidden(const char *path) {
    broker_tell((struct request){TELL_HIDDEN, path});
}

static long tell_of(int directory, const char *path, struct request request) {
    char whole[2 * PATH_MAX + 2], *end = whole;
    bool in_workspace;
    if (*path != '/' && directory_path(directory, whole, &in_workspace) == 0) {
        end += strlen(whole);
        end = put_text(end, *path && end - whole > 1 ? "/" : "");
    }
    put_text(end, path);
    request.path = whole;
    return broker_tell(request);
}

long audit_open(int directory, const char *path, int flags) {
    if (!(terms->settings & SETTING_AUDIT))
        return 0;
    return tell_of(directory, path, (struct request){TELL_OPEN, .numbers = {flags}});
}

long audit_exec(int directory, const char *path, long argv) {
    if (!(terms->settings & SETTING_AUDIT))
        return 0;
    char words[COMMAND_ROOM];
    size_t used = 0;
    for (long word; used < sizeof words && guest_read(&word, argv, sizeof word) == 0 && word;
         argv += sizeof word) {
        long length = guest_string(words + used, word, sizeof words - used);
        if (length < 0 && length != -ENAMETOOLONG)
            break;
        used = length < 0 ? sizeof words : used + length + 1;
    }
    return tell_of(directory, path,
                   (struct request){TELL_EXEC, .other = used ? words : NULL, used});
}

long audit_connect(const void *address, size_t length, bool is_path) {
    if (!(terms->settings & SETTING_AUDIT) || !length)
        return 0;
    struct request request = {TELL_CONNECT, .other = address, length};
    return is_path ? tell_of(AT_FDCWD, ((const struct sockaddr_un *)address)->sun_path, request)
                   : broker_tell(request);
}
