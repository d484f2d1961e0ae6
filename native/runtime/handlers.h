/* The handlers that the table names. Each takes the arguments of the newest call of its family. */
#pragma once

#include "interceptor.h"

/* sigaction.c */
long on_sigaction(int number, long action, long old, size_t size);
long on_signalling(struct call *call);

/* filter.c. What seccomp would say, on a host without it: 0 to go ahead, or the failure. */
long filter_check(const struct call *call);

/* threads.c */
long on_arch_prctl(int code, long address);
long on_prctl(int option);

/* exec.c */
long on_exec(struct call *call, int dirfd, long path, long argv, long envp, int flags);

/* descriptors.c */
bool is_own(int fd);
void descriptors_update_lowest(void);
/* Gives `fd`, which came from the broker, the lowest free number. */
long descriptor_lower(int fd, bool close_on_exec);
long on_descriptor(int fd);
/* Makes a call that closes or replaces `fd`, if its `answer` is FORWARD and that would not do. */
long descriptor_replace(const struct call *call, int fd, long answer);
long on_close(int fd);
long on_dup3(int old, int new);
long on_close_range(unsigned first, unsigned last, unsigned flags);

/* overlay/open.c */
long on_open(struct call *call, int dirfd, long path, int flags, mode_t mode, uint64_t resolve);
long on_openat2(struct call *call, int dirfd, long path, long how, size_t size);
long on_truncate(long path, off_t length);
long on_flock(struct call *call, int fd, int operation);
long on_fcntl(int fd, int command, long argument);
long on_fsync(int fd);
long on_ioctl(int fd, unsigned request, long argument);
long on_inotify_add_watch(int fd, long path, uint32_t mask);

/* overlay/stat.c */
long on_stat(int dirfd, long path, long out, int flags);
long on_fstat(int fd, long out);
long on_statx(int dirfd, long path, int flags, unsigned wanted, long out);
long on_statfs(long path, long out);
long on_access(int dirfd, long path, int mode, int flags);
long on_readlink(int dirfd, long path, long out, int capacity);
long on_chdir(long path);
long on_fchdir(int fd);
long on_getcwd(long out, size_t capacity);

/* overlay/readdir.c */
long on_getdents(int fd, long out, unsigned capacity, bool wide);
void listings_after_fork(void);
void listings_after_child(const struct thread *child);

/* overlay/namei.c */
long on_mkdir(int dirfd, long path, mode_t mode);
long on_mknod(int dirfd, long path, mode_t mode);
long on_symlink(long target, int dirfd, long path);
long on_link(int old_dirfd, long old, int new_dirfd, long new, int flags);
long on_unlink(int dirfd, long path, int flags);
long on_rename(int old_dirfd, long old, int new_dirfd, long new, unsigned flags);

/* overlay/attributes.c. A `path` of BY_DESCRIPTOR means the open file `folder` itself. */
enum { BY_DESCRIPTOR = -1 };
long on_chmod(int dirfd, long path, mode_t mode, int flags);
long on_chown(int dirfd, long path, uid_t uid, gid_t gid, int flags);
long on_utimens(int dirfd, long path, long times, int flags);
long on_utimes(int dirfd, long path, long times, bool in_microseconds);
long on_setxattr(int dirfd, long path, int flags, long name, long value, size_t size, int how);
long on_removexattr(int dirfd, long path, int flags, long name);
/* With no name, lists them. */
long on_getxattr(int dirfd, long path, int flags, const long *name, long out, size_t capacity);
long on_xattrat(int dirfd, long path, int flags, long name, long more, size_t size, bool sets);

/* overlay/sockets.c */
long on_socketpair(int family, int type, int protocol, long out);
long on_bind(int fd, long address, int length);
long on_connect(struct call *call, int fd, long address, int length);
long on_sendto(struct call *call);
long on_sendmsg(struct call *call, int fd, long message, int flags);
long on_sendmmsg(struct call *call, int fd, long messages, unsigned count, int flags);
long on_getname(long number, int fd, long out, long length);
