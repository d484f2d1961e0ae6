/* The subscribers to the current task's events: its sandbox, and root's watches. Each has a ring of
 * its own, so one's flood costs no other an event. chimera/guard/layout.py is the other side. */
#pragma once
#include "kernel.h"

#define NUMBER(name, value) int (*name)[value]
#define TYPE(name, type) __typeof__(type) *name

enum kind { EXEC, OPEN, CONNECT, REFUSED_CALL, REFUSED_PATH, KINDS };

/* A sandbox's key is the id of its cgroup. A watch's is this, plus its slot. */
#define WATCH (1ULL << 63)

struct subscriber {
    u32 uid, audits, supervisor;
    char workspace[12];
    u64 made[KINDS]; /* whether or not the ring had room, so that the reader can count its losses */
};

struct header {
    u32 kind, pid;
    s64 result;
    u64 detail; /* an open's flags, a call's number, a rule's id, or the size of a command */
    u32 path_size, path_end;
};

/* Of subscribers. It is pinned by this name, under which a newer daemon looks for it. */
struct {
    NUMBER(type, HASH);
    NUMBER(max_entries, MAX_SANDBOXES + MAX_WATCHES);
    NUMBER(map_flags, NO_PREALLOC);
    TYPE(key, u64);
    TYPE(value, struct subscriber);
} followers SECTION(".maps");

struct ring {
    NUMBER(type, RINGBUF);
    NUMBER(max_entries, 1 << 16);
};

struct {
    NUMBER(type, HASH_OF_MAPS);
    NUMBER(max_entries, MAX_SANDBOXES + MAX_WATCHES);
    TYPE(key, u64);
    struct ring *values[];
} rings SECTION(".maps");

struct {
    NUMBER(type, CGROUP_ARRAY);
    NUMBER(max_entries, MAX_WATCHES);
    NUMBER(key_size, 4);
    NUMBER(value_size, 4);
} watched SECTION(".maps");

/* The cgroup has no children, and only root can put a process there. Should one get in that is not
 * the owner's, or that could run a setuid program, the owner neither sees nor rules it. */
INLINE struct subscriber *own_sandbox(void) {
    u64 cgroup = get_current_cgroup_id();
    struct subscriber *sandbox = map_lookup_elem(&followers, &cgroup);
    if (!sandbox || !sandbox->uid)
        return sandbox;
    if (sandbox->uid != (u32)get_current_uid_gid())
        return 0;
    return READ(current()->atomic_flags) & PFA_NO_NEW_PRIVS ? sandbox : 0;
}

INLINE int is_audited(void) {
    struct subscriber *sandbox = own_sandbox();
    if (sandbox && sandbox->audits)
        return 1;
    for (u32 slot = 0; slot < MAX_WATCHES; slot++)
        if (current_task_under_cgroup(&watched, slot) == 1)
            return 1;
    return 0;
}

INLINE void emit_to(u64 key, enum kind kind, struct header *event, u64 size) {
    struct subscriber *subscriber = map_lookup_elem(&followers, &key);
    void *ring = map_lookup_elem(&rings, &key);
    if (subscriber && ring) {
        ringbuf_output(ring, event, size, 0);
        __sync_fetch_and_add(&subscriber->made[kind], 1);
    }
}

INLINE void emit(enum kind kind, struct header *event, u64 size) {
    event->kind = kind;
    event->pid = get_current_pid_tgid() >> 32;
    struct subscriber *sandbox = own_sandbox();
    if (sandbox && (sandbox->audits || kind == REFUSED_PATH))
        emit_to(get_current_cgroup_id(), kind, event, size);
    /* A watch knows no rule by its id. It sees the call fail. */
    for (u32 slot = 0; slot < MAX_WATCHES && kind != REFUSED_PATH; slot++)
        if (current_task_under_cgroup(&watched, slot) == 1)
            emit_to(WATCH | slot, kind, event, size);
}
