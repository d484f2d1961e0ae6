/* What the programs use of the kernel. Only the fields that are read are declared, and libbpf finds
 * their offsets in the running kernel's BTF, so compiling needs no header of the machine's. */
#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long s64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

enum { EPERM = 1, EACCES = 13, EINVAL = 22, ENOSYS = 38 };
enum { O_WRONLY = 01, O_CREAT = 0100, O_TRUNC = 01000, O_PATH = 010000000, AT_FDCWD = -100 };
enum { SIGSYS = 31, SYS_SECCOMP = 1, PFA_NO_NEW_PRIVS = 1, TS_COMPAT = 2, TIF_32BIT = 1 << 22 };
enum { HASH = 1, ARRAY = 2, PERCPU_ARRAY = 6, CGROUP_ARRAY = 8, HASH_OF_MAPS = 13 };
enum { RINGBUF = 27, TASK_STORAGE = 29, NO_PREALLOC = 1, CREATE = 1 };

static void *(*const map_lookup_elem)(void *map, const void *key) = (void *)1;
static u64 (*const get_current_pid_tgid)(void) = (void *)14;
static u64 (*const get_current_uid_gid)(void) = (void *)15;
static u64 (*const get_current_task)(void) = (void *)35;
static long (*const current_task_under_cgroup)(void *map, u32 index) = (void *)37;
static u64 (*const get_current_cgroup_id)(void) = (void *)80;
static long (*const probe_read_user)(void *to, u32 size, u64 from) = (void *)112;
static long (*const probe_read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*const probe_read_user_str)(void *to, u32 size, u64 from) = (void *)114;
static long (*const probe_read_kernel_str)(void *to, u32 size, const void *from) = (void *)115;
static long (*const ringbuf_output)(void *ring, void *data, u64 size, u64 flags) = (void *)130;
static void *(*const task_storage_get)(void *map, void *task, void *value, u64 flags) = (void *)156;
static void *(*const get_current_task_btf)(void) = (void *)158;
static long (*const loop)(u32 times, void *step, void *state, u64 flags) = (void *)181;

#define READ(field)                                                                                \
    ({                                                                                             \
        __typeof__(field) value_;                                                                  \
        probe_read_kernel(&value_, sizeof value_, &(field));                                       \
        value_;                                                                                    \
    })

/* Keeps the compiler from dropping a check on `value` that the verifier needs to see. */
#define OPAQUE(value) __asm__ volatile("" : "+r"(value))

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct qstr {
    const unsigned char *name;
};

struct dentry {
    struct dentry *d_parent;
    struct qstr d_name;
};

struct vfsmount {
    struct dentry *mnt_root;
};

struct mount {
    struct mount *mnt_parent;
    struct dentry *mnt_mountpoint;
    struct vfsmount mnt;
    struct mnt_namespace *mnt_ns;
};

struct path {
    struct vfsmount *mnt;
    struct dentry *dentry;
};

struct file {
    struct path f_path;
    unsigned int f_flags;
};

struct fdtable {
    unsigned int max_fds;
    struct file **fd;
};

struct files_struct {
    struct fdtable *fdt;
};

struct fs_struct {
    struct path pwd;
};

struct mm_struct {
    unsigned long arg_start, arg_end;
};

struct thread_info {
    unsigned long flags;
    u32 status;
};

struct seccomp {
    int mode;
};

struct task_struct {
    struct thread_info thread_info;
    unsigned long atomic_flags;
    struct mm_struct *mm;
    struct fs_struct *fs;
    struct files_struct *files;
    struct seccomp seccomp;
};

struct linux_binprm {
    struct file *file;
};

struct pt_regs {
#if defined(MACHINE_x86_64)
    unsigned long di, si, dx, orig_ax;
#elif defined(MACHINE_aarch64)
    u64 regs[31], orig_x0;
    int syscallno;
#else
#error "the guard runs on x86-64 and aarch64"
#endif
};

#pragma clang attribute pop

/* The start of a siginfo for SIGSYS, which is ABI. */
struct sigsys {
    int number, error, code;
    u64 address;
    int call;
    u32 arch;
};

struct call {
    s64 number;
    u64 args[3];
};

INLINE struct task_struct *current(void) {
    return (struct task_struct *)get_current_task();
}

/* Also right on the way out, when the result has taken a register's place. */
INLINE struct call call_in(struct pt_regs *regs) {
#if defined(MACHINE_x86_64)
    /* The kernel itself ignores the upper half of the number. */
    int number = READ(regs->orig_ax);
    return (struct call){number, {READ(regs->di), READ(regs->si), READ(regs->dx)}};
#else
    int number = READ(regs->syscallno);
    return (struct call){number, {READ(regs->orig_x0), READ(regs->regs[1]), READ(regs->regs[2])}};
#endif
}

INLINE int is_32_bit_call(void) {
#if defined(MACHINE_x86_64)
    return READ(current()->thread_info.status) & TS_COMPAT;
#else
    return READ(current()->thread_info.flags) & TIF_32BIT;
#endif
}
