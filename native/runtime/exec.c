#include "exec.h"

#include "elf_image.h"
#include "handlers.h"
#include "overlay/overlay.h"
#include "policy.h"
#include "signals.h"

enum { SCRIPT_LINE = 256, MAX_SCRIPTS = 5 };

struct launch {
    int program, interpreter;
    struct dentry dentry;
    const char *name;
    char lines[MAX_SCRIPTS][SCRIPT_LINE];
    /* What takes the place of argv[0] for a script, filled from the end. */
    const char *words[2 * MAX_SCRIPTS + 2];
    size_t word_count;
};

static void prepend(struct launch *launch, const char *word) {
    launch->words[COUNT(launch->words) - ++launch->word_count] = word;
}

static long open_program(struct dentry *dentry) {
    if (dentry->layer == NO_LAYER)
        return -ENOENT;
    if (S_ISLNK(dentry->status.st_mode))
        return -ELOOP;
    if (!S_ISREG(dentry->status.st_mode))
        return -EACCES;
    long result = dentry_access(dentry, X_OK, AT_EACCESS);
    return result < 0 ? result : dentry_open(dentry, O_RDONLY, 0);
}

static bool is_blank(char byte) {
    return byte == ' ' || byte == '\t';
}

/* Splits `#!interpreter argument` in place. Returns the interpreter, or NULL. As in Linux, a long
 * line may lose the end of its argument but not of its interpreter, and only the blanks before a
 * newline or that cut are dropped. */
static char *parse_script(char line[SCRIPT_LINE], char **argument) {
    char *limit = line + SCRIPT_LINE, *interpreter = line + 2;
    while (interpreter < limit && is_blank(*interpreter))
        interpreter++;
    char *rest = interpreter;
    while (rest < limit && *rest && *rest != '\n' && !is_blank(*rest))
        rest++;
    if (rest == interpreter || rest == limit)
        return NULL;
    char *end = rest;
    while (end < limit - 1 && *end != '\n')
        end++;
    while (is_blank(end[-1]))
        end--;
    *end = 0;
    bool has_argument = *rest;
    while (is_blank(*rest))
        *rest++ = 0;
    *argument = has_argument ? rest : NULL;
    return interpreter;
}

static long open_interpreter(struct launch *launch) {
    struct elf elf;
    char path[PATH_MAX];
    long result = elf_read(launch->program, &elf);
    if (result < 0 || (result = elf_interpreter(launch->program, &elf, path)) < 0 || !path[0])
        return result;
    struct dentry dentry;
    if ((result = path_lookup(&dentry, AT_FDCWD, path, FOLLOW)) < 0 ||
        (result = open_program(&dentry)) < 0)
        return result;
    launch->interpreter = result;
    return elf_read(launch->interpreter, &elf) < 0 ? -ELIBBAD : 0;
}

static const char *path_of_program(struct dentry *dentry, char target[PATH_MAX]) {
    return dentry->is_magic && dentry_read_link(dentry, target) > 0 ? target : dentry->path;
}

/* Follows scripts from `launch->dentry` to the ELF program that will run. */
static long open_chain(struct launch *launch, bool name_will_close) {
    for (int depth = 0;; depth++) {
        long result = open_program(&launch->dentry);
        if (result < 0)
            return result;
        launch->program = result;
        char target[PATH_MAX];
        if ((result = policy_check_program(path_of_program(&launch->dentry, target))) < 0)
            return result;
        char *line = launch->lines[depth % MAX_SCRIPTS], head[2] = {0};
        sys(pread64, launch->program, head, sizeof head, 0);
        if (head[0] != '#' || head[1] != '!')
            return open_interpreter(launch);
        if (depth == MAX_SCRIPTS)
            return -ELOOP;
        memset(line, 0, SCRIPT_LINE);
        sys(pread64, launch->program, line, SCRIPT_LINE, 0);
        char *argument, *interpreter = parse_script(line, &argument);
        if (!interpreter)
            return -ENOEXEC;
        if (name_will_close)
            return -ENOENT;
        if (!launch->word_count)
            prepend(launch, launch->name);
        if (argument)
            prepend(launch, argument);
        prepend(launch, interpreter);
        sys(close, launch->program);
        launch->program = -1;
        if ((result = path_lookup(&launch->dentry, AT_FDCWD, interpreter, FOLLOW)) < 0)
            return result;
    }
}

static void write_handover(char *out, struct launch *launch, uint64_t mask) {
    out = put_text(out, HANDOVER_VARIABLE);
    for (enum own which = 0; which < OWN_COUNT; which++)
        out = put_text(put_number(out, own(which), 16), ",");
    uint64_t numbers[HANDOVER_COUNT] = {launch->program + 1, launch->interpreter + 1, mask,
                                        strlen(launch->name)};
    for (enum handover which = 0; which < HANDOVER_COUNT; which++)
        out = put_text(put_number(out, numbers[which], 16), ",");
    out = put_text(out, launch->name);
    if (!launch->dentry.is_magic || dentry_read_link(&launch->dentry, out) < 0)
        put_text(out, launch->dentry.path);
}

static long hand_over(struct launch *launch, long argv, long envp, uint64_t mask) {
    char variable[2 * PATH_MAX + 256];
    write_handover(variable, launch, mask);
    struct arena *arena = &this_thread()->arena;
    arena->used = 0;
    const char *const last[] = {variable, NULL};
    long result = arena_extend(arena, sizeof launch->words) ? 0 : -ENOMEM;
    if (result == 0)
        result = guest_append_vector(arena, argv);
    size_t argument_count = (arena->used - sizeof launch->words) / sizeof(char *);
    size_t environment = arena->used + 2 * sizeof(char *);
    if (result == 0)
        result =
            arena_extend(arena, 2 * sizeof(char *)) ? guest_append_vector(arena, envp) : -ENOMEM;
    void *end = result == 0 ? arena_extend(arena, sizeof last) : NULL;
    if (!end)
        return result < 0 ? result : -ENOMEM;
    memcpy(end, last, sizeof last);

    const char **arguments = (const char **)(arena->start + sizeof launch->words);
    arguments[argument_count] = argument_count ? NULL : "";
    arguments[argument_count + 1] = NULL;
    if (launch->word_count) {
        arguments -= launch->word_count - 1;
        memcpy(arguments, launch->words + COUNT(launch->words) - launch->word_count,
               launch->word_count * sizeof *arguments);
    }
    sys(fcntl, launch->program, F_SETFD, 0);
    if (launch->interpreter >= 0)
        sys(fcntl, launch->interpreter, F_SETFD, 0);
    this_thread()->has_reached_exec = true;
    result = interceptor_exec(own(OWN_RUNTIME), arguments, arena->start + environment);
    this_thread()->has_reached_exec = false;
    return result;
}

static long execute(struct launch *launch, bool name_will_close, long argv, long envp,
                    uint64_t mask) {
    launch->program = launch->interpreter = -1;
    long result = open_chain(launch, name_will_close);
    if (result == 0)
        result = hand_over(launch, argv, envp, mask);
    sys(close, launch->program);
    sys(close, launch->interpreter);
    return result;
}

long on_exec(struct call *call, int dirfd, long address, long argv, long envp, int flags) {
    if (flags & ~(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW))
        return -EINVAL;
    if (!signals_hold())
        return RESTART;
    char name[PATH_MAX + 32], *path = name;
    if (dirfd != AT_FDCWD)
        path = put_text(put_number(put_text(name, "/dev/fd/"), (unsigned)dirfd, 10), "/");
    long result = guest_string(path, address, PATH_MAX);
    if (result < 0 || (result = audit_exec(dirfd, path, argv)) < 0)
        return result;
    struct launch launch;
    launch.word_count = 0;
    launch.name = *path == '/' ? path : name;
    if ((result = path_lookup(&launch.dentry, dirfd, path, lookup_flags(flags))) < 0)
        return result;
    if (!*path && path != name)
        path[-1] = 0;
    bool will_close = launch.name != path && sys(fcntl, dirfd, F_GETFD) & FD_CLOEXEC;
    uint64_t mask = *call->mask | (this_thread()->sigsys_blocked ? SIGNAL_BIT(SIGSYS) : 0);
    return execute(&launch, will_close, argv, envp, mask);
}

/* A file in no known format is taken for a shell script. */
static long try_path(const char *path, char **argv, char **envp, uint64_t mask) {
    struct launch launch;
    launch.word_count = 0;
    launch.name = path;
    long result = path_lookup(&launch.dentry, AT_FDCWD, path, FOLLOW);
    if (result == 0)
        result = audit_exec(AT_FDCWD, path, (long)argv)
                     ?: execute(&launch, false, (long)argv, (long)envp, mask);
    if (result != -ENOEXEC || path_lookup(&launch.dentry, AT_FDCWD, "/bin/sh", FOLLOW) < 0)
        return result;
    launch.word_count = 0;
    prepend(&launch, path);
    prepend(&launch, "/bin/sh");
    return execute(&launch, false, (long)argv, (long)envp, mask);
}

long exec_search(char **argv, char **envp, uint64_t mask) {
    const char *name = argv[0], *directories = "/bin:/usr/bin";
    size_t length = strlen(name);
    if (length == 0 || length >= PATH_MAX)
        return length ? -ENAMETOOLONG : -ENOENT;
    for (size_t i = 0; i < length; i++)
        if (name[i] == '/')
            return try_path(name, argv, envp, mask);
    for (char **variable = envp; *variable; variable++)
        if (after(*variable, "PATH="))
            directories = after(*variable, "PATH=");
    long failure = -ENOENT;
    for (const char *start = directories, *end = start;; start = ++end) {
        while (*end && *end != ':')
            end++;
        char path[PATH_MAX];
        if (end - start + length + 2 <= sizeof path) {
            memcpy(path, start, end - start);
            put_text(put_text(path + (end - start), end > start ? "/" : ""), name);
            long result = try_path(path, argv, envp, mask);
            if (result != -ENOENT && result != -ENOTDIR && result != -EACCES)
                return result;
            failure = result == -EACCES ? result : failure;
        }
        if (!*end)
            return failure;
    }
}
