/* The directories of processes in /proc, whose links lead past the view. */
#include "../exec.h"
#include "overlay.h"

const char *process_entry(const char *path, long *pid) {
    const char *start = after(path, "/proc/"), *rest = start;
    if (!rest)
        return NULL;
    *pid = take_number(&rest, 10);
    const char *task = after(rest, "/task/");
    if (task) {
        take_number(&task, 10);
        rest = task;
    }
    return rest > start && *rest == '/' ? rest + 1 : NULL;
}

/* The program that another guest process runs. Returns the length, or -ENOENT. */
static long program_of(long pid, char path[PATH_MAX]) {
    put_text(put_number(put_text(path, "/proc/"), pid, 10), "/environ");
    long fd = sys(open, path, O_RDONLY | O_CLOEXEC), size = 1, result = -ENOENT;
    if (fd < 0)
        return -ENOENT;
    struct arena all = {0};
    for (char *chunk; size > 0 && (chunk = arena_extend(&all, PAGE));) {
        size = sys(read, fd, chunk, PAGE);
        all.used -= PAGE - (size > 0 ? size : 0);
    }
    sys(close, fd);
    const char *text = all.start + all.used - (all.used > 0);
    while (text > all.start && text[-1])
        text--;
    if (size == 0 && (text = after(text, HANDOVER_VARIABLE))) {
        uint64_t name_length = 0;
        for (int i = 0; i < OWN_COUNT + HANDOVER_COUNT && *text; i++, text += *text == ',')
            name_length = take_number(&text, 16);
        if (name_length < strlen(text) && strlen(text) - name_length < PATH_MAX)
            result = put_text(path, text + name_length) - path;
    }
    arena_release(&all);
    return result;
}

long dentry_read_link(struct dentry *dentry, char target[PATH_MAX]) {
    long pid, length;
    const char *name = process_entry(dentry->path, &pid);
    if (name && !strcmp(name, "exe") && pid == sys(getpid))
        return put_text(target, this_thread()->process->executable) - target;
    if (name && !strcmp(name, "exe") && (length = program_of(pid, target)) > 0)
        return length;
    struct real_path real = dentry_real(dentry);
    if ((length = sys(readlinkat, real.dirfd, real.path, target, PATH_MAX - 1)) < 0)
        return length;
    target[length] = 0;
    if (name)
        path_to_guest(target);
    return strlen(target);
}

/* A descriptor's link leads to the open file itself, which may have no path, or not this one any
 * more. But a host file that is open only for reading must be changed through its path. */
bool process_link_stays(struct dentry *dentry, const char *name, enum lookup flags) {
    struct stat file;
    if (!after(name, "fd/") && !after(name, "ns/"))
        return false;
    if (sys(stat, dentry->path, &file) < 0 || S_ISDIR(file.st_mode))
        return false;
    /* The descriptor was checked for no more than its own mode, and a bare path's for nothing. */
    bool asks_more = (flags & FOR_CHANGE && !(dentry->status.st_mode & S_IWUSR)) ||
                     (flags & FOR_OPEN && !(dentry->status.st_mode & (S_IRUSR | S_IWUSR)) &&
                      !S_ISREG(file.st_mode));
    char first = 0;
    if (asks_more && file.st_nlink && !S_ISLNK(file.st_mode) &&
        sys(readlink, dentry->path, &first, 1) == 1 && first == '/')
        return false;
    dentry->status = file;
    return dentry->is_magic = true;
}

bool process_is_private(const char *path) {
    static const char *const PUBLIC[] = {"stat", "statm",  "status", "cmdline", "comm",
                                         "task", "cgroup", "limits", "wchan"};
    long pid;
    const char *name = config->settings & SETTING_NO_LANDLOCK ? process_entry(path, &pid) : NULL;
    if (!name || after(name, "task/") || pid == sys(getpid))
        return false;
    for (size_t i = 0; i < COUNT(PUBLIC); i++)
        if (!strcmp(name, PUBLIC[i]))
            return false;
    return broker_ask((struct request){ASK_IS_GUEST, .numbers = {pid}}) < 0;
}
