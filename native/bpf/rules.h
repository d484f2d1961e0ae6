/* The LSM hooks, which deny paths to one sandbox. Its rules are a tree of names, and the deepest
 * one on a file's path decides. These hooks can be preempted, so they keep all on the stack. */
#pragma once
#include "path_walk.h"
#include "subscribers.h"

enum effect { ANCESTOR, DENY, EXEMPT };

struct branch {
    u64 cgroup, parent;
    char name[NAME_SIZE];
};

struct node {
    u64 id, effect;
};

struct {
    NUMBER(type, HASH);
    NUMBER(max_entries, MAX_BRANCHES);
    NUMBER(map_flags, NO_PREALLOC);
    TYPE(key, struct branch);
    TYPE(value, struct node);
} rules SECTION(".maps");

struct ascent {
    struct path_cursor at;
    struct dentry *named;
    u64 names, wanted, is_over;
};

/* From Linux 6.7 the verifier would follow a count that it knows through every turn of the loop. */
INLINE u64 unknown_zero(void) {
    u64 zero = 0;
    return READ(zero);
}

static long ascend(u32 index, struct ascent *ascent) {
    struct dentry *from = ascent->at.dentry;
    enum step step = step_up(&ascent->at);
    if (step == NAMED) {
        ascent->named = from;
        return ++ascent->names == ascent->wanted;
    }
    ascent->is_over = step != CROSSED;
    return step != CROSSED;
}

struct descent {
    struct path_cursor file;
    u64 depth, denied_by, is_above_rule;
    struct branch branch;
};

/* There is no room for a list of the names, so each is walked up to again. Few levels match. */
static long descend(u32 level, struct descent *descent) {
    struct ascent ascent = {.at = descent->file, .names = unknown_zero()};
    ascent.wanted = descent->depth - level;
    loop(MAX_STEPS, ascend, &ascent, 0);
    __builtin_memset(descent->branch.name, 0, NAME_SIZE);
    probe_read_kernel_str(descent->branch.name, NAME_SIZE, READ(ascent.named->d_name.name));
    struct node *node = map_lookup_elem(&rules, &descent->branch);
    descent->is_above_rule = 0;
    if (!node)
        return 1;
    descent->is_above_rule = 1;
    descent->branch.parent = node->id;
    if (node->effect != ANCESTOR)
        descent->denied_by = node->effect == DENY ? node->id : 0;
    return 0;
}

/* With `moves`, a directory above a rule is refused too, since the rule would stay behind. */
static __attribute__((noinline)) int is_denied(struct path *path, struct dentry *entry, int moves) {
    struct descent descent = {.file = cursor_at(path), .branch.cgroup = get_current_cgroup_id()};
    if (entry)
        descent.file.dentry = entry;
    /* overlayfs opens its layers through mounts of its own, where a path means something else. */
    if ((long)READ(descent.file.mount->mnt_ns) == -EINVAL)
        return 0;
    u64 is_known;
    {
        struct ascent ascent = {.at = descent.file, .names = unknown_zero()};
        loop(MAX_STEPS, ascend, &ascent, 0);
        descent.depth = ascent.names;
        is_known = ascent.is_over;
    }
    if (is_known) {
        loop(descent.depth, descend, &descent, 0);
        if (!descent.denied_by && !(moves && descent.is_above_rule))
            return 0;
    }
    struct header *event = (struct header *)descent.branch.name;
    *event = (struct header){.result = -EACCES, .detail = descent.denied_by};
    if (descent.denied_by)
        emit(REFUSED_PATH, event, sizeof *event);
    return 1;
}

#define PATH(index) ((struct path *)args[index])
#define ENTRY(index) ((struct dentry *)args[index])

SECTION("lsm/file_open") int deny_open(u64 *args) {
    struct file *file = (struct file *)args[0];
    return own_sandbox() && is_denied(&file->f_path, 0, 0) ? -EACCES : 0;
}

SECTION("lsm/path_truncate") int deny_truncate(u64 *args) {
    return own_sandbox() && is_denied(PATH(0), 0, 0) ? -EACCES : 0;
}

SECTION("lsm/path_unlink") int deny_unlink(u64 *args) {
    return own_sandbox() && is_denied(PATH(0), ENTRY(1), 0) ? -EACCES : 0;
}

/* The kernel has checked that the old name is on the new directory's mount. */
SECTION("lsm/path_link") int deny_link(u64 *args) {
    return own_sandbox() && is_denied(PATH(1), ENTRY(0), 0) ? -EACCES : 0;
}

SECTION("lsm/path_rename") int deny_rename(u64 *args) {
    if (!own_sandbox())
        return 0;
    return is_denied(PATH(0), ENTRY(1), 1) || is_denied(PATH(2), ENTRY(3), 1) ? -EACCES : 0;
}
