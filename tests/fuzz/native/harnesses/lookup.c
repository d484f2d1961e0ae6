/* Lookups and listings in the layers that layers.py makes, against the kernel in a merged copy.
 *
 * An input is the number of a scene, then questions: flags, a directory to start in, a count, and a
 * byte for each name. The runtime's "/" is the scene's host directory. Nothing is written. */
#include <dirent.h>
#include <linux/openat2.h>
#include <sys/syscall.h>

#include "handlers.h"
#include "overlay/overlay.h"

enum { SCENES = 8, STARTS = 8, MAX_NAMES = 32 };

const struct config *config;
struct shared *shared;

static struct scene {
    struct config config;
    struct shared shared;
    char host_path[PATH_MAX], starts[STARTS][PATH_MAX];
    int host, workspace, merged, start_fds[STARTS], merged_starts[STARTS];
} *scenes[SCENES], *scene;
static char *names[MAX_NAMES], asked[2 * PATH_MAX];
static size_t name_count;

static long kernel_open(int dirfd, const char *path, int flags, int resolve) {
    struct open_how how = {flags, 0, resolve};
    long fd;
    do /* A rename anywhere on the machine can upset a confined lookup. */
        fd = real_call(NR_openat2, dirfd, (long)path, (long)&how, sizeof how, 0, 0);
    while (fd == -EAGAIN);
    return fd;
}

static long kernel_find(int dirfd, const char *path, bool follow, int resolve, struct stat *out) {
    long fd = kernel_open(dirfd, path, O_PATH | (follow ? 0 : O_NOFOLLOW), resolve);
    return fd < 0 ? fd : fstat(fd, out) | close(fd);
}

/* Makes a path of the host's relative to the scene. */
static struct real_path rooted(struct real_path real) {
    return *real.path != '/' ? real
                             : (struct real_path){scene->host, real.path[1] ? real.path + 1 : "."};
}

static long find_plainly(struct real_path real, struct stat *out) {
    return kernel_find(real.dirfd, real.path, false, RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS, out);
}

long harness_call(long number, long a, long b, long c, long d, long e, long f) {
    if (number == NR_openat || number == NR_openat2 || number == NR_newfstatat ||
        number == NR_readlinkat || number == NR_faccessat || number == NR_faccessat2) {
        struct real_path real = rooted((struct real_path){a, (char *)b});
        a = real.dirfd, b = (long)real.path;
        /* The kernel would follow a symlink past the view. */
        struct stat status;
        long plain = number == NR_openat2 ? 0 : find_plainly(real, &status);
        CHECK(plain != -ELOOP && plain != -EXDEV);
    }
    long result = real_call(number, a, b, c, d, e, f), length = strlen(scene->host_path);
    if (number == NR_readlink && result >= length && !memcmp((char *)b, scene->host_path, length)) {
        memmove((char *)b, (char *)b + length, result -= length);
        *(char *)b = '/';
        return result ?: 1;
    }
    return result;
}

long broker_ask(struct request request) {
    return -EACCES;
}

static char *next_word(FILE *file) {
    static char *word;
    static size_t room;
    CHECK(getdelim(&word, &room, 0, file) > 0);
    return word;
}

static void read_rules(FILE *plan, struct config *made) {
    char *text = (char *)made->rules + RULE_SPACE / 2;
    for (char *word; *(word = next_word(plan));) {
        uint16_t zone = word[1] - '0', length = strlen(word + 2);
        if (*word == 'L') {
            struct live_rule *rule = &made->live[made->live_count++];
            *rule = (struct live_rule){zone, length};
            strcpy(rule->path, word + 2);
        } else {
            made->rules[made->rule_count++] =
                (struct rule){text - (char *)made->rules, length, zone};
            text = stpcpy(text, word + 2);
        }
    }
}

static void enter(struct scene *next) {
    scene = next;
    config = &scene->config;
    shared = &scene->shared;
    fresh_thread();
    for (enum own which = 0; which < OWN_COUNT; which++)
        this_thread()->process->own[which] = scene->workspace;
}

static struct scene *load(int number) {
    char top[PATH_MAX / 4];
    snprintf(top, sizeof top, "%s/%d", getenv("SCENES"), number);
    int dirfd = open(top, O_PATH);
    struct scene *made = calloc(1, sizeof *made);
    sprintf(made->host_path, "%s/host", top);
    sprintf(made->config.workspace, "%s/workspace", top);
    made->host = openat(dirfd, "host", O_PATH);
    made->workspace = openat(dirfd, "workspace", O_PATH);
    made->merged = openat(dirfd, "merged", O_PATH);
    FILE *plan = fdopen(openat(dirfd, "plan", O_RDONLY), "r");
    CHECK(plan);
    strcpy(made->config.whiteout, next_word(plan));
    read_rules(plan, &made->config);
    enter(made);
    name_count = 0;
    for (char *word; *(word = next_word(plan));)
        names[name_count++] = strdup(word + 1);
    for (char *word; *(word = next_word(plan));)
        tree_expect(word);
    for (int i = 0; i < STARTS; i++) {
        struct dentry dentry;
        CHECK(path_lookup(&dentry, AT_FDCWD, strcpy(made->starts[i], next_word(plan)), 0) == 0);
        struct real_path real = rooted(dentry_real(&dentry));
        made->start_fds[i] = openat(real.dirfd, real.path, O_PATH);
        made->merged_starts[i] = kernel_open(made->merged, dentry.path, O_PATH, RESOLVE_IN_ROOT);
    }
    return made;
}

static long find_merged(const char *path, struct stat *out) {
    return kernel_find(scene->merged, path, false, RESOLVE_IN_ROOT | RESOLVE_NO_SYMLINKS, out);
}

/* Each layer's files have a size of their own. */
static bool is_alike(const struct stat *ours, const struct stat *theirs) {
    return (ours->st_mode & S_IFMT) == (theirs->st_mode & S_IFMT) &&
           (S_ISDIR(ours->st_mode) || ours->st_size == theirs->st_size);
}

static uint64_t digest(const char *entries, long size) {
    uint64_t sum = 0;
    for (const struct dirent64 *entry; size > 0; size -= entry->d_reclen) {
        entry = (const struct dirent64 *)entries;
        entries += entry->d_reclen;
        uint64_t hash = 1 + (entry->d_type == DT_DIR) + 2 * (entry->d_type == DT_LNK);
        for (const char *byte = entry->d_name; *byte; byte++)
            hash = (hash ^ hash >> 29 ^ *byte) * 0x9e3779b97f4a7c15;
        sum += hash;
    }
    return sum;
}

static void check_listing(struct dentry *dentry, unsigned room) {
    struct real_path real = rooted(dentry_real(dentry));
    int ours = openat(real.dirfd, real.path, O_RDONLY);
    int theirs = kernel_open(scene->merged, dentry->path, O_RDONLY, RESOLVE_IN_ROOT);
    _Alignas(8) char entries[4096];
    uint64_t sum = 0;
    long size;
    while ((size = on_getdents(ours, (long)entries, room, true)) > 0) {
        CHECK(size <= room);
        sum += digest(entries, size);
    }
    CHECK(size == 0);
    while ((size = getdents64(theirs, entries, sizeof entries)) > 0)
        sum -= digest(entries, size);
    CHECK(sum == 0);
    on_dup3(theirs, ours); /* which tells the runtime that the number is free */
    close(ours);
    close(theirs);
}

static void check_missing(struct dentry *dentry) {
    struct stat status;
    CHECK(find_merged(dentry->path, &status) == -ENOENT);
    dentry->path[parent_length(dentry)] = 0;
    CHECK(find_merged(dentry->path, &status) == 0 && S_ISDIR(status.st_mode));
    CHECK(!dentry->parent_upper || !is_layered(dentry->zone) ||
          (find_plainly(dentry_upper(dentry), &status) == 0 && S_ISDIR(status.st_mode)));
}

static long find(struct dentry *dentry, int dirfd, const char *path, enum lookup flags) {
    if (flags == (FOR_OPEN | FOLLOW)) {
        dentry->open_flags = O_RDONLY | (strlen(path) % 2 ? O_DIRECTORY : 0);
        dentry->opened = -1;
        long result = path_lookup(dentry, dirfd, path, flags | OPEN_IF_PLAIN);
        if (dentry->opened >= 0)
            CHECK(result == 0 && !fstat(dentry->opened, &dentry->status) && !close(dentry->opened));
        return result;
    }
    return path_lookup(dentry, dirfd, path, flags);
}

static void ask(enum lookup flags, int start, const char *path, unsigned room) {
    struct dentry dentry;
    long ours = find(&dentry, scene->start_fds[start], path, flags);
    bool is_confined = flags & (BENEATH | IN_ROOT);
    bool is_whole = is_confined || *path == '/' || !*path;
    char *end = asked + sprintf(asked, "%s%s%s", is_whole ? "" : scene->starts[start],
                                is_whole ? "" : "/", path);
    if (end - asked >= PATH_MAX ||
        (ours == -ENAMETOOLONG && dentry.length + NAME_MAX + 1 >= PATH_MAX - PREFIX_LENGTH))
        return;
    while (flags & FOR_NAME && end > asked + 1 && end[-1] == '/') /* The caller judges these. */
        *--end = 0;
    struct stat right, status;
    int resolve = (flags & (NO_SYMLINKS | BENEATH)) | (flags & BENEATH ? 0 : RESOLVE_IN_ROOT);
    long theirs = kernel_find(is_confined ? scene->merged_starts[start] : scene->merged, asked,
                              flags & FOLLOW, resolve, &right);
    if (getenv("VERBOSE"))
        fprintf(stderr, "%s, flags %#x: %ld, and Linux %ld\n", asked, flags, ours, theirs);
    if (ours == 0 && dentry.layer == NO_LAYER) {
        CHECK(flags & FOR_NAME && theirs == -ENOENT);
        check_missing(&dentry);
        return;
    }
    if (ours == 0 && theirs == -ENOTDIR && flags & FOR_NAME && dentry.ends_in_slash)
        return; /* The slash came from a symlink. */
    if (ours == -ENAMETOOLONG && theirs == -ELOOP)
        return; /* A loop that grows can fill the room for what is left to walk first. */
    CHECK(ours == theirs);
    if (ours < 0)
        return;
    CHECK(dentry.length == strlen(dentry.path) && is_alike(&dentry.status, &right));
    CHECK(find_merged(dentry.path, &status) == 0 && status.st_ino == right.st_ino);
    CHECK(find_plainly(rooted(dentry_real(&dentry)), &status) == 0 && is_alike(&status, &right));
    if (room && !(flags & FOR_OPEN) && S_ISDIR(right.st_mode) && is_layered(dentry.zone) &&
        dentry.length < PATH_MAX / 2)
        check_listing(&dentry, room);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const enum lookup WAYS[8] = {0, 0, 0, NO_XDEV, NO_SYMLINKS, BENEATH, IN_ROOT, FOR_OPEN};
    for (int i = 0; i < SCENES; i++)
        scenes[i] = scenes[i] ?: load(i);
    const uint8_t *end = data + size;
    if (size)
        enter(scenes[*data++ % SCENES]);
    while (end - data > 3) {
        uint8_t how = *data++, start = *data++, count = *data++;
        char path[PATH_MAX] = "/", *at = path + (how >> 5 & 1);
        *at = 0;
        for (count = count < 224 ? count % 4 + 1 : count - 219; count-- && data < end;) {
            const char *name = names[*data++ % name_count];
            if (at + strlen(name) + 2 < path + sizeof path)
                at = stpcpy(stpcpy(at, name), count || how >> 6 == 3 ? "/" : "");
        }
        ask(WAYS[how & 7] | (how & 8 ? FOLLOW : 0) | (how & 16 ? FOR_NAME : 0), start % STARTS,
            path, start & 128 ? 280 + (start & 127) * 8 : 0);
    }
    return 0;
}
