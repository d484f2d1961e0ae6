/* From a file up to the root of its mount namespace. bpf_d_path would stop at the task's own root,
 * which a guest with a user namespace can move, and fails on a long path. */
#pragma once
#include "kernel.h"

enum { NAME_SIZE = 256 };

struct path_cursor {
    struct mount *mount;
    struct dentry *dentry;
};

enum step { NAMED, CROSSED, AT_ROOT, DETACHED };

INLINE struct path_cursor cursor_at(struct path *path) {
    char *inner = (char *)READ(path->mnt);
    u32 offset = __builtin_preserve_field_info(((struct mount *)0)->mnt, 0);
    return (struct path_cursor){(struct mount *)(inner - offset), READ(path->dentry)};
}

/* NAMED: it has left a dentry whose name is part of the path. DETACHED: a pipe or a memfd. */
INLINE enum step step_up(struct path_cursor *at) {
    struct mount *mount = at->mount;
    struct dentry *dentry = at->dentry;
    if (dentry == READ(mount->mnt.mnt_root)) {
        at->mount = READ(mount->mnt_parent);
        at->dentry = READ(mount->mnt_mountpoint);
        return at->mount == mount ? AT_ROOT : CROSSED;
    }
    at->dentry = READ(dentry->d_parent);
    return at->dentry == dentry ? DETACHED : NAMED;
}
