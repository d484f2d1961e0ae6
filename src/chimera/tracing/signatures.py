"""The arguments of every system call on x86-64, each by its kind. `arguments.KINDS` has the kinds.

A line gives calls that look alike, a colon, and their kinds. `>` marks an argument that the kernel
fills in. A last word that starts with `=` is the kind of the result, if that is no plain number.
"""

from dataclasses import dataclass

_TABLE = """
open: path open_flags new_mode =fd
openat: at path open_flags new_mode =fd
openat2: at path open_how size =fd
creat: path mode =fd
stat lstat: path >stat
fstat: fd >stat
newfstatat: at path >stat at_flags
statx: at path at_flags hex >statx
statfs utime utimes: path ptr
fstatfs: fd ptr
access: path access
faccessat: at path access
faccessat2: at path access access_flags
readlink: path >bytes size
readlinkat: at path >bytes size
getcwd: >path size
chdir rmdir unlink chroot acct swapoff uselib: path
mkdir chmod: path mode
mkdirat fchmodat: at path mode
fchmodat2: at path mode at_flags
fchmod: fd mode
mknod: path file_mode hex
mknodat: at path file_mode hex
rename link symlink pivot_root: path path
renameat: at path at path
renameat2: at path at path rename_flags
linkat: at path at path at_flags
symlinkat: path at path
unlinkat: at path unlink_flags
chown lchown: path int int
fchown: fd int int
fchownat: at path int int at_flags
truncate: path long
ftruncate: fd long
futimesat: at path ptr
utimensat: at path ptr at_flags
setxattr lsetxattr: path string bytes size hex
fsetxattr: fd string bytes size hex
getxattr lgetxattr: path string >bytes size
fgetxattr: fd string >bytes size
listxattr llistxattr: path >bytes size
flistxattr: fd >bytes size
removexattr lremovexattr: path string
fremovexattr: fd string
setxattrat getxattrat: at path at_flags string ptr size
listxattrat: at path at_flags >bytes size
removexattrat: at path at_flags string
file_getattr file_setattr: at path ptr size at_flags
name_to_handle_at: at path ptr ptr at_flags
open_by_handle_at: at ptr open_flags =fd
inotify_init: =fd
inotify_init1 epoll_create1 userfaultfd memfd_secret: fd_flags =fd
inotify_add_watch: fd path hex
inotify_rm_watch listen: fd int
fanotify_init: hex open_flags =fd
fanotify_mark: fd hex hex at path

read: fd >bytes size
write: fd bytes size
pread64: fd >bytes size long
pwrite64: fd bytes size long
readv: fd >vectors size
writev: fd vectors size
preadv: fd >vectors size long
pwritev: fd vectors size long
preadv2: fd >vectors size long hidden hex
pwritev2: fd vectors size long hidden hex
vmsplice: fd vectors size hex
getdents getdents64: fd ptr uint
close fsync fdatasync fchdir syncfs: fd
close_range: uint uint hex
dup: fd =fd
dup2: fd fd =fd
dup3: fd fd fd_flags =fd
lseek: fd long whence
fcntl: fd fcntl fcntl_argument
ioctl: fd ioctl hex
flock: fd lock
pipe: >fd_pair =fds
pipe2: >fd_pair fd_flags =fds
sendfile: fd fd ptr size
splice copy_file_range: fd ptr fd ptr size hex
tee: fd fd size hex
readahead: fd long size
fadvise64: fd long size file_advice
fallocate: fd hex long long
sync_file_range: fd long long hex
cachestat: fd ptr ptr hex
memfd_create: string memfd_flags =fd
eventfd: uint =fd
eventfd2: uint fd_flags =fd
poll: polls uint int
ppoll: polls uint timespec signals size
select: int ptr ptr ptr timeval
pselect6: int ptr ptr ptr timespec ptr
epoll_create: int =fd
epoll_ctl: fd epoll_operation fd ptr
epoll_wait: fd ptr int int
epoll_pwait: fd ptr int int signals size
epoll_pwait2: fd ptr int timespec signals size
io_setup: uint ptr
io_destroy: hex
io_submit: hex long ptr
io_cancel: hex ptr ptr
io_getevents: hex long long ptr timespec
io_pgetevents: hex long long ptr timespec ptr
io_uring_setup: uint ptr =fd
io_uring_enter: fd uint uint hex ptr size
io_uring_register: fd uint ptr uint

socket: family socket_type int =fd
socketpair: family socket_type int >fd_pair
bind connect: fd address int
accept: fd >address >int_at =fd
accept4: fd >address >int_at socket_flags =fd
getsockname getpeername: fd >address >int_at
sendto: fd bytes size message_flags address int
recvfrom: fd >bytes size message_flags >address >int_at
sendmsg: fd message message_flags
recvmsg: fd >message message_flags
sendmmsg: fd ptr uint message_flags
recvmmsg: fd ptr uint message_flags timespec
shutdown: fd shutdown
setsockopt: fd level option_name option_value int
getsockopt: fd level option_name ptr >int_at

mmap: ptr size protection map_flags fd hex =ptr
munmap mlock munlock: ptr size
mprotect: ptr size protection
pkey_mprotect: ptr size protection int
pkey_alloc: hex hex
brk: ptr =ptr
mremap: ptr size size remap_flags new_place =ptr
madvise: ptr size advice
msync mlock2 mseal: ptr size hex
map_shadow_stack: ptr size hex =ptr
mincore: ptr size ptr
mlockall: hex
remap_file_pages: ptr size protection size map_flags
mbind: ptr size int ptr size hex
set_mempolicy: int ptr size
get_mempolicy: ptr ptr size ptr hex
set_mempolicy_home_node: ptr size size hex
migrate_pages: int size ptr ptr
move_pages: int size ptr ptr ptr hex
process_madvise: fd ptr size advice hex
process_mrelease: fd hex
process_vm_readv process_vm_writev: int ptr size ptr size hex
membarrier: int hex int

clone: clone_flags ptr ptr ptr ptr
clone3 set_robust_list: ptr size
execve: path strings environment
execveat: at path strings environment at_flags
exit exit_group: int
wait4: int >status wait_flags ptr
waitid: id_type int ptr wait_flags ptr
unshare: clone_flags
setns: fd clone_flags
pidfd_open: int hex =fd
pidfd_getfd: fd int hex =fd
kcmp: int int int hex hex
prctl: prctl hex hex hex hex
arch_prctl: arch_prctl hex
personality: hex
ptrace: long int ptr ptr
seccomp: uint hex ptr
rseq: ptr hex hex hex
umask: mode =mode
uname sysinfo times set_tid_address set_thread_area get_thread_area _sysctl adjtimex time: ptr
getrlimit: resource >limits
setrlimit: resource limits
prlimit64: int resource limits >limits
getrusage getgroups setgroups sched_setparam sched_getparam getitimer timer_gettime: int ptr
getrandom: >bytes size random_flags
futex: ptr futex uint futex_argument futex_argument futex_argument
futex_waitv: ptr uint hex timespec clock
futex_wake: ptr hex int hex
futex_wait: ptr size hex hex timespec clock
futex_requeue: ptr hex int int
get_robust_list setitimer: int ptr ptr
modify_ldt: int ptr size
fork vfork pause sync sched_yield munlockall vhangup restart_syscall rt_sigreturn:
getpid getppid gettid getuid geteuid getgid getegid getpgrp setsid:
uretprobe uprobe rseq_slice_yield:
setuid setgid setfsuid setfsgid getpgid getsid iopl pkey_free timer_getoverrun timer_delete: int
sched_getscheduler sched_get_priority_max sched_get_priority_min: int
setpgid setreuid setregid getpriority ioprio_get: int int
setresuid setresgid setpriority ioprio_set: int int int
getresuid getresgid: >int_at >int_at >int_at
getcpu: >int_at >int_at ptr
capget capset settimeofday: ptr ptr
sched_setscheduler: int int ptr
sched_rr_get_interval: int >timespec
sched_setaffinity sched_getaffinity: int uint ptr
sched_setattr: int ptr hex
sched_getattr: int ptr uint hex

rt_sigaction: signal action >action size
rt_sigprocmask: how signals >signals size
rt_sigpending: >signals size
rt_sigsuspend: signals size
rt_sigtimedwait: signals ptr timespec size
rt_sigqueueinfo: int signal ptr
rt_tgsigqueueinfo: int int signal ptr
sigaltstack: stack >stack
kill tkill: int signal
tgkill: int int signal
pidfd_send_signal: fd signal ptr hex
signalfd: fd signals size =fd
signalfd4: fd signals size fd_flags =fd

alarm: uint
nanosleep: timespec ptr
clock_nanosleep: clock timer_flags timespec ptr
clock_gettime clock_getres: clock >timespec
clock_settime: clock timespec
clock_adjtime: clock ptr
gettimeofday: >timeval ptr
timer_create: clock ptr >int_at
timer_settime: int timer_flags ptr ptr
timerfd_create: clock fd_flags =fd
timerfd_settime: fd hex ptr ptr
timerfd_gettime: fd ptr

shmget: hex size hex
shmat: int ptr hex =ptr
shmdt: ptr
shmctl msgctl: int int ptr
semget: hex int hex
semop: int ptr uint
semtimedop: int ptr uint timespec
semctl: int int int hex
msgget: hex hex
msgsnd: int ptr size hex
msgrcv: int ptr size long hex
mq_open: string open_flags mode ptr =fd
mq_unlink: string
mq_timedsend: fd bytes size uint timespec
mq_timedreceive: fd >bytes size ptr timespec
mq_notify: fd ptr
mq_getsetattr: fd ptr ptr

mount: path path string hex ptr
umount2 swapon: path hex
open_tree fspick: at path hex =fd
open_tree_attr: at path hex ptr size =fd
mount_setattr: at path at_flags ptr size
move_mount: at path at path hex
fsopen: string hex =fd
fsconfig: fd uint string ptr int
fsmount: fd hex hex =fd
statmount listmount listns: ptr ptr size hex
quotactl: hex path int ptr
quotactl_fd: fd hex int ptr
ustat: hex ptr
sysfs: int hex hex
syslog: int ptr int
reboot: hex hex hex ptr
sethostname setdomainname: bytes size
ioperm: hex hex int
init_module: ptr size string
finit_module: fd string hex
delete_module: string hex
kexec_load: ptr size ptr hex
kexec_file_load: fd fd size string hex
bpf: int ptr uint =fd
perf_event_open: ptr int int fd hex =fd
add_key: string string ptr size int
request_key: string string string int
keyctl: int hex hex hex hex
landlock_create_ruleset: ptr size hex =fd
landlock_add_rule: fd int ptr hex
landlock_restrict_self: fd hex
lsm_get_self_attr: uint ptr ptr hex
lsm_set_self_attr: uint ptr uint hex
lsm_list_modules: ptr ptr hex

get_kernel_syms: hex
create_module: hex hex
nfsservctl lookup_dcookie tuxcall security: hex hex hex
epoll_ctl_old epoll_wait_old: hex hex hex hex
query_module getpmsg putpmsg afs_syscall vserver: hex hex hex hex hex
"""


@dataclass(frozen=True)
class Signature:
    """The kinds of a call's arguments and of its result."""

    kinds: tuple[str, ...]
    result: str = ""

    @property
    def known_before(self) -> int:
        """How many of the first arguments can be shown before the call is made."""
        return next((i for i, kind in enumerate(self.kinds) if kind[0] == ">"), len(self.kinds))


def _parse(words: list[str]) -> Signature:
    if words and words[-1][0] == "=":
        return Signature(tuple(words[:-1]), words[-1][1:])
    return Signature(tuple(words))


SIGNATURES = {
    name: _parse(kinds.split())
    for names, _, kinds in (line.partition(":") for line in _TABLE.splitlines())
    for name in names.split()
}
UNKNOWN = Signature(("hex",) * 6)
