/* The tracepoints, which report execs, opens, connects and what seccomp refused. They cannot be
 * preempted, so each processor has one event to fill. */
#pragma once
#include "path_walk.h"
#include "subscribers.h"

enum { PATH_SIZE = 4096, ADDRESS_SIZE = 128 };

/* After the header come the names of a path, last first and each with a NUL, and then the rest: a
 * command, an address, or a path as it was given. */
struct event {
    struct header header;
    char data[PATH_SIZE + NAME_SIZE + COMMAND_SIZE];
};

struct {
    NUMBER(type, PERCPU_ARRAY);
    NUMBER(max_entries, 1);
    TYPE(key, u32);
    TYPE(value, struct event);
} scratch SECTION(".maps");

/* Whether a task's call has passed the entry tracepoint, which comes after seccomp. */
struct {
    NUMBER(type, TASK_STORAGE);
    NUMBER(map_flags, NO_PREALLOC);
    TYPE(key, int);
    TYPE(value, u32);
} entered SECTION(".maps");

INLINE struct event *scratch_event(void) {
    u32 first = 0;
    return map_lookup_elem(&scratch, &first);
}

static long add_name(u32 index, struct path_cursor *at) {
    struct event *event = scratch_event();
    if (!event)
        return 1;
    struct dentry *from = at->dentry;
    enum step step = event->header.path_end = step_up(at);
    u64 size = event->header.path_size;
    if (step == CROSSED)
        return 0;
    if (step == AT_ROOT || size >= PATH_SIZE)
        return 1;
    long added = probe_read_kernel_str(event->data + size, NAME_SIZE, READ(from->d_name.name));
    if (added > 0)
        event->header.path_size = size + added;
    return step == DETACHED;
}

INLINE void add_path(struct path *path) {
    struct path_cursor at = cursor_at(path);
    loop(PATH_SIZE, add_name, &at, 0);
}

INLINE char *rest_of(struct event *event) {
    u64 size = event->header.path_size;
    OPAQUE(size);
    return event->data + (size < PATH_SIZE + NAME_SIZE ? size : 0);
}

INLINE void send(enum kind kind, struct event *event, long rest) {
    u64 size = sizeof event->header + event->header.path_size + (rest > 0 ? rest : 0);
    OPAQUE(size);
    if (size <= sizeof *event)
        emit(kind, &event->header, size);
}

INLINE long add_memory(struct event *event, u64 from, u64 size, u64 limit) {
    OPAQUE(size);
    if (size > limit)
        size = limit;
    return probe_read_user(rest_of(event), size, from) ? 0 : size;
}

INLINE struct file *file_at(u32 fd) {
    struct files_struct *files = READ(current()->files);
    struct fdtable *table = READ(files->fdt);
    struct file **all = READ(table->fd);
    return fd < READ(table->max_fds) ? READ(all[fd]) : 0;
}

INLINE void add_directory(int fd) {
    struct fs_struct *fs = READ(current()->fs);
    struct file *file = file_at(fd);
    if (fd == AT_FDCWD || file)
        add_path(file ? &file->f_path : &fs->pwd);
}

INLINE long add_user_path(struct event *event, int dirfd, u64 path) {
    char first = 0;
    probe_read_user(&first, 1, path);
    if (first != '/')
        add_directory(dirfd);
    return probe_read_user_str(rest_of(event), PATH_SIZE, path);
}

/* What was opened is taken from the kernel, and not from memory that the guest can change. */
INLINE void report_open(struct event *event, int dirfd, u64 path, u64 flags) {
    struct file *file = event->header.result < 0 ? 0 : file_at(event->header.result);
    if (file)
        flags = READ(file->f_flags) | (flags & (O_CREAT | O_TRUNC));
    if (flags & O_PATH)
        return;
    event->header.detail = flags;
    if (file)
        add_path(&file->f_path);
    send(OPEN, event, file ? 0 : add_user_path(event, dirfd, path));
}

INLINE void report_refusal(s64 number, s64 result) {
    struct header event = {.result = result, .detail = number};
    emit(REFUSED_CALL, &event, sizeof event);
}

SECTION("tp_btf/sys_enter") int audit_entry(u64 *args) {
    if (is_audited()) {
        u32 *has_entered = task_storage_get(&entered, get_current_task_btf(), 0, CREATE);
        if (has_entered)
            *has_entered = 1;
    }
    return 0;
}

SECTION("tp_btf/sys_exit") int audit_exit(u64 *args) {
    if (!is_audited())
        return 0;
    u32 *has_entered = task_storage_get(&entered, get_current_task_btf(), 0, CREATE);
    u32 was_skipped = has_entered && !*has_entered;
    if (has_entered)
        *has_entered = 0;
    struct event *event = scratch_event();
    if (!event || is_32_bit_call())
        return 0;
    struct call call = call_in((struct pt_regs *)args[0]);
    s64 result = args[1];
    /* Any other error of a skipped call is the supervisor's, which has made it for the guest. */
    if (was_skipped && (result == -EPERM || result == -ENOSYS) && READ(current()->seccomp.mode))
        report_refusal(call.number, result);

    event->header = (struct header){.result = result};
    int dirfd = AT_FDCWD;
    u64 path = call.args[0], flags = call.args[1];
    switch (call.number) {
    case NR_connect:
        add_directory(AT_FDCWD);
        send(CONNECT, event, add_memory(event, call.args[1], (u32)call.args[2], ADDRESS_SIZE));
        return 0;
    case NR_execveat:
        dirfd = call.args[0], path = call.args[1];
        __attribute__((fallthrough));
    case NR_execve:
        if (result < 0)
            send(EXEC, event, add_user_path(event, dirfd, path));
        return 0;
    case NR_openat:
    case NR_openat2:
        dirfd = call.args[0], path = call.args[1], flags = call.args[2];
        if (call.number == NR_openat2)
            probe_read_user(&flags, sizeof flags, call.args[2]);
        break;
#ifdef NR_open
    case NR_creat:
        flags = O_WRONLY | O_CREAT | O_TRUNC;
        break;
    case NR_open:
        break;
#endif
    default:
        return 0;
    }
    report_open(event, dirfd, path, flags);
    return 0;
}

/* The new program has not run yet, so its arguments are as the kernel has put them. */
SECTION("tp_btf/sched_process_exec") int audit_exec(u64 *args) {
    struct event *event = scratch_event();
    if (!event || !is_audited())
        return 0;
    struct file *program = READ(((struct linux_binprm *)args[2])->file);
    struct mm_struct *memory = READ(current()->mm);
    u64 start = READ(memory->arg_start), size = READ(memory->arg_end) - start;
    event->header = (struct header){.detail = size};
    add_path(&program->f_path);
    send(EXEC, event, add_memory(event, start, size, COMMAND_SIZE));
    return 0;
}

/* A filter that kills or traps leaves no error to see on the way out. */
SECTION("tp_btf/signal_generate") int audit_signal(u64 *args) {
    if ((int)args[0] != SIGSYS || !is_audited())
        return 0;
    struct sigsys info;
    probe_read_kernel(&info, sizeof info, (void *)args[1]);
    if (info.code == SYS_SECCOMP)
        report_refusal(is_32_bit_call() ? -1 : info.call, 0);
    return 0;
}
