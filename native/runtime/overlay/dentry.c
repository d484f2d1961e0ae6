/* Finds the zone of a path, and converts between a guest's path and the kernel's. */
#include "overlay.h"

static const char *rule_path(const struct rule *rule) {
    return (const char *)config->rules + rule->path;
}

static enum zone live_zone(const struct live_rule *rule) {
    return __atomic_load_n(&rule->zone, __ATOMIC_ACQUIRE);
}

bool holds_live_rule(const char *directory, size_t length) {
    for (const struct live_rule *rule = config->live; rule < config->live + config->live_count;
         rule++)
        if (live_zone(rule) && is_within(rule->path, rule->length, directory, length))
            return true;
    return false;
}

static enum zone zone_by(const struct rule *rule, bool is_its_own_path) {
    switch (rule->zone) {
    case ZONE_ANCESTOR:
        return is_its_own_path ? ZONE_READ_ONLY : ZONE_ABSENT;
    case ZONE_MASKED_BELOW:
        return is_its_own_path ? ZONE_COW : ZONE_MASKED;
    case ZONE_MASKED_BELOW_READ_ONLY:
        return is_its_own_path ? ZONE_READ_ONLY : ZONE_MASKED_READ_ONLY;
    default:
        return rule->zone;
    }
}

/* The rules are sorted with the longest first. */
enum zone zone_of(const char *path, size_t length) {
    for (const struct live_rule *rule = config->live; rule < config->live + config->live_count;
         rule++) {
        enum zone zone = live_zone(rule);
        if (zone && is_within(path, length, rule->path, rule->length))
            return zone;
    }
    const struct rule *end = config->rules + config->rule_count;
    for (const struct rule *rule = config->rules; rule < end; rule++) {
        size_t size = rule->length;
        if (size > length || (size < length && path[size] != '/'))
            continue;
        if (!size ||
            (path[size - 1] == rule_path(rule)[size - 1] && !memcmp(path, rule_path(rule), size)))
            return zone_by(rule, size == length || length == 1);
    }
    return ZONE_COW;
}

bool zone_varies_in(const char *directory, size_t length) {
    length = length == 1 ? 0 : length;
    const struct rule *end = config->rules + config->rule_count;
    for (const struct rule *rule = config->rules; rule < end && rule->length >= length; rule++) {
        bool is_inner = rule->length > length ? rule_path(rule)[length] == '/'
                                              : zone_by(rule, true) != zone_by(rule, false);
        if (is_inner && !memcmp(directory, rule_path(rule), length))
            return true;
    }
    return holds_live_rule(directory, length);
}

static uint8_t *top_name_slot(const char *path) {
    unsigned sum = 0;
    for (path++; *path && *path != '/'; path++)
        sum = sum * 31 + (uint8_t)*path;
    return &shared->top_names[sum % TOP_NAME_SLOTS];
}

bool tree_may_have(const char *path) {
    return !path[1] || __atomic_load_n(top_name_slot(path), __ATOMIC_ACQUIRE);
}

void tree_expect(const char *path) {
    if (!tree_may_have(path))
        __atomic_store_n(top_name_slot(path), true, __ATOMIC_SEQ_CST);
}

struct real_path dentry_upper(struct dentry *dentry) {
    memcpy(dentry->prefix, dentry->zone == ZONE_PRIVATE ? "work" : "tree", PREFIX_LENGTH);
    return (struct real_path){own(OWN_WORKSPACE), (char *)dentry + offsetof(struct dentry, prefix)};
}

/* Leaves `*list` at the next list. */
static bool is_in_list(const char **list, const char *path, size_t length) {
    bool found = false;
    for (size_t size; (size = strlen(*list)); *list += size + 1)
        found = found || is_within(path, length, *list, size);
    ++*list;
    return found;
}

bool is_pinned(const char *path, size_t length) {
    if (!(config->settings & SETTING_PINNED))
        return false;
    const char *list = config->pin + strlen(config->pin) + 1;
    return is_in_list(&list, path, length) && !is_in_list(&list, path, length);
}

struct real_path lower_real(const char *path) {
    if (config->settings & SETTING_PINNED && is_pinned(path, strlen(path)))
        return (struct real_path){own(OWN_PIN), path + 1};
    return (struct real_path){AT_FDCWD, path};
}

struct real_path dentry_real(struct dentry *dentry) {
    if (dentry->zone == ZONE_CLOSED_FILE)
        return (struct real_path){own(OWN_WORKSPACE), "work/closed-file"};
    if (dentry->zone == ZONE_CLOSED_DIRECTORY)
        return (struct real_path){own(OWN_WORKSPACE), "work/closed-folder"};
    if (dentry->layer == UPPER || dentry->zone == ZONE_PRIVATE)
        return dentry_upper(dentry);
    if (dentry->shortcut.path)
        return dentry->shortcut;
    return is_layered(dentry->zone) ? lower_real(dentry->path)
                                    : (struct real_path){AT_FDCWD, dentry->path};
}

char *real_through_proc(char *out, struct real_path real) {
    char *end = out;
    if (real.dirfd != AT_FDCWD)
        end = put_text(put_number(put_text(out, "/proc/thread-self/fd/"), real.dirfd, 10),
                       *real.path ? "/" : "");
    put_text(end, real.path);
    return out;
}

bool path_to_guest(char *path) {
    const char *pinned = config->settings & SETTING_PINNED ? after(path, config->pin) : NULL;
    if (pinned && *pinned == '/') {
        put_text(path, pinned);
        return false;
    }
    const char *inside = after(path, config->workspace), *rest = NULL;
    if (inside)
        rest = after(inside, "/tree") ?: after(inside, "/work");
    if (!rest || (*rest && *rest != '/'))
        return false;
    put_text(path, *rest ? rest : "/");
    return true;
}

long descriptor_path(int fd, char path[PATH_MAX], bool *in_workspace) {
    static const char deleted[] = " (deleted)";
    long length;
    if (fd == AT_FDCWD) {
        length = sys(getcwd, path, PATH_MAX) - 1;
        if (length < 0)
            return length + 1;
        /* The supervisor's descriptors, the workspace's too, are of another mount namespace. */
        if (after(path, "(unreachable)"))
            put_text(path, after(path, "(unreachable)"));
    } else {
        char link[48];
        put_number(put_text(link, "/proc/thread-self/fd/"), (unsigned)fd, 10);
        length = sys(readlink, link, path, PATH_MAX - 1);
        if (length < 0)
            return length == -ENOENT ? -EBADF : length;
        path[length] = 0;
        struct stat status;
        size_t suffix = sizeof deleted - 1;
        if ((size_t)length > suffix && !strcmp(path + length - suffix, deleted) &&
            (sys(fstat, fd, &status) < 0 || !S_ISDIR(status.st_mode) || !status.st_nlink))
            return -ENOENT;
    }
    if (path[0] != '/')
        return -ENOTDIR;
    *in_workspace = path_to_guest(path);
    return 0;
}

bool is_whiteout(int dirfd, const char *path) {
    char target[sizeof config->whiteout];
    long length = sys(readlinkat, dirfd, path, target, sizeof target - 1);
    if (length < 0)
        return false;
    target[length] = 0;
    return !strcmp(target, config->whiteout);
}

size_t parent_length(const struct dentry *dentry) {
    size_t length = dentry->length;
    while (length > 1 && dentry->path[--length] != '/') {
    }
    return length;
}

static long access_real(struct real_path real, int mode, int flags) {
    long result =
        flags & AT_EACCESS ? sys(faccessat2, real.dirfd, real.path, mode, AT_EACCESS) : -ENOSYS;
    /* Some container profiles answer calls that they don't know with EPERM. */
    if (result == -ENOSYS || result == -EPERM)
        result = sys(faccessat, real.dirfd, real.path, mode);
    return result;
}

long dentry_access(struct dentry *dentry, int mode, int flags) {
    return access_real(dentry_real(dentry), mode, flags);
}

long dentry_access_directory(struct dentry *dentry, int mode) {
    char path[PATH_MAX + 64];
    struct real_path real = dentry_real(dentry);
    put_text(put_text(path, real.path), *real.path ? "/" : "");
    return access_real((struct real_path){real.dirfd, path}, mode, AT_EACCESS);
}

long dentry_copy_up(struct dentry *dentry, int open_flags) {
    int purpose = open_flags & (O_TRUNC | O_APPEND);
    long result = broker_ask((struct request){ASK_COPY_UP, dentry->path, .numbers = {purpose}});
    if (result == 0) {
        dentry->layer = UPPER;
        dentry->parent_upper = true;
    }
    return result;
}
