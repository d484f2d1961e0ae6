/* exec, up to where the kernel would take over, against a model of how Linux reads `#!`.
 * The input is the file ./self. Every other name is a sound program. */
#include "exec.h"
#include "overlay/overlay.h"

enum { HEAD = 256, STARTED = -1000 };

static int input, program, open_files;
static char started[8 * HEAD];

long harness_call(long number, long a, long b, long c, long d, long e, long f) {
    if (number == NR_pread64)
        return pread(a, (void *)b, c, d);
    CHECK(number == NR_close || number == NR_fcntl);
    open_files -= number == NR_close && a >= 0;
    return 0;
}

long path_lookup(struct dentry *dentry, int dirfd, const char *path, enum lookup flags) {
    *dentry = (struct dentry){.layer = HOST, .status.st_mode = S_IFREG};
    dentry->length = put_text(dentry->path, path) - dentry->path;
    return strcmp(path, "/bin/sh") ? 0 : -ENOENT; /* so that ENOEXEC is final */
}

long dentry_open(struct dentry *dentry, int flags, mode_t mode) {
    open_files++;
    return strcmp(dentry->path, "./self") ? program : input;
}

long dentry_access(struct dentry *dentry, int mode, int flags) {
    return 0;
}

long policy_check_program(const char *path) {
    return 0;
}

long audit_exec(int dirfd, const char *path, long argv) {
    return 0;
}

long interceptor_exec(int fd, const void *argv, const void *envp) {
    char *end = started;
    for (char *const *word = argv; *word; word++)
        end = put_text(put_text(end, *word), "\n");
    return STARTED;
}

static long as_linux(char head[HEAD + 1], char *words) {
    char *name = head + 2 + strspn(head + 2, " \t");
    size_t length = strcspn(name, " \t\n");
    if (!length || name + length == head + HEAD)
        return -ENOEXEC;
    char *end = strchr(head, '\n') ?: head + HEAD - 1;
    while (end[-1] == ' ' || end[-1] == '\t')
        end--;
    *end = 0;
    words += sprintf(words, "%.*s\n", (int)length, name);
    if (name[length])
        words += sprintf(words, "%s\n", name + length + strspn(name + length, " \t"));
    strcpy(words, "./self\nlast\n");
    name[length] = 0;
    return !strcmp(name, "./self") ? -ELOOP : !strcmp(name, "/bin/sh") ? -ENOENT : STARTED;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    program = program ?: open("/proc/self/exe", O_RDONLY);
    fresh_thread();
    fill(&input, data, size);
    long result = exec_search((char *[]){"./self", "last", NULL}, (char *[]){NULL}, 0);
    CHECK(open_files == 0);
    char head[HEAD + 1] = {0}, words[2 * HEAD];
    memcpy(head, data, size < HEAD ? size : HEAD);
    if (after(head, "#!")) {
        CHECK(result == as_linux(head, words));
        CHECK(result != STARTED || !strcmp(started, words));
    }
    return 0;
}
