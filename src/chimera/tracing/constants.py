"""The names of the kernel's flags and numbers on x86-64. A test checks them against its headers."""

import signal


class Names:
    """Formats a number that is made of one choice, flags, or both.

    Each word is NAME=VALUE, in hex. Without a value it is the next number, or the next bit.
    """

    def __init__(self, prefix: str, *, choices: str = "", flags: str = "", field: int = -1) -> None:
        """`field` is the mask of the bits that hold the choice."""
        self.choices = {value: name for name, value in _numbered(prefix, choices, bits=False)}
        self.flags = _numbered(prefix, flags, bits=True)
        self._field = field if choices else 0

    def __call__(self, value: int) -> str:
        value &= 0xFFFFFFFF
        words = []
        if (choice := self.choices.get(value & self._field)) is not None:
            words.append(choice)
            value &= ~self._field
        for name, bits in self.flags:
            if value & bits == bits:
                words.append(name)
                value &= ~bits
        if value or not words:
            words.append(f"{value:#x}" if value else "0")
        return "|".join(words)


def _numbered(prefix: str, words: str, *, bits: bool) -> list[tuple[str, int]]:
    found = []
    following = int(bits)
    for word in words.split():
        name, _, given = word.partition("=")
        value = int(given, 16) if given else following
        found.append((prefix + name, value))
        following = value * 2 if bits else value + 1
    return found


_AT = "SYMLINK_NOFOLLOW=100 SYMLINK_FOLLOW=400 NO_AUTOMOUNT EMPTY_PATH"
_SOCKET = "CLOEXEC=80000 NONBLOCK=800"

NAMES = {
    "open_flags": Names(
        "O_",
        choices="RDONLY WRONLY RDWR",
        field=3,
        flags="CREAT=40 EXCL NOCTTY TRUNC APPEND NONBLOCK SYNC=101000 DSYNC=1000 DIRECT=4000 "
        "LARGEFILE NOFOLLOW=20000 NOATIME CLOEXEC PATH=200000 TMPFILE=410000 DIRECTORY=10000",
    ),
    "fd_flags": Names("O_", flags="NONBLOCK=800 DIRECT=4000 CLOEXEC=80000"),
    "descriptor_flags": Names("FD_", flags="CLOEXEC"),
    "at_flags": Names("AT_", flags=f"{_AT} STATX_FORCE_SYNC STATX_DONT_SYNC RECURSIVE"),
    "access_flags": Names("AT_", flags=f"{_AT} EACCESS=200"),
    "unlink_flags": Names("AT_", flags="REMOVEDIR=200"),
    "rename_flags": Names("RENAME_", flags="NOREPLACE EXCHANGE WHITEOUT"),
    "access": Names("", choices="F_OK", flags="R_OK=4 W_OK=2 X_OK=1"),
    "file_type": Names(
        "S_IF", choices="IFO=1000 CHR=2000 DIR=4000 BLK=6000 REG=8000 LNK=a000 SOCK=c000"
    ),
    "whence": Names("SEEK_", choices="SET CUR END DATA HOLE"),
    "lock": Names("LOCK_", flags="SH EX NB UN"),
    "fcntl": Names(
        "F_",
        choices="DUPFD GETFD SETFD GETFL SETFL GETLK SETLK SETLKW SETOWN GETOWN SETSIG GETSIG "
        "OFD_GETLK=24 OFD_SETLK OFD_SETLKW SETLEASE=400 GETLEASE NOTIFY DUPFD_CLOEXEC=406 "
        "SETPIPE_SZ GETPIPE_SZ ADD_SEALS GET_SEALS",
    ),
    "ioctl": Names(
        "",
        choices="TCGETS=5401 TCSETS TCSETSW TCSETSF TCSBRK=5409 TCXONC TCFLSH TIOCSCTTY=540e "
        "TIOCGPGRP TIOCSPGRP TIOCOUTQ TIOCSTI TIOCGWINSZ TIOCSWINSZ FIONREAD=541b FIONBIO=5421 "
        "TIOCNOTTY FIONCLEX=5450 FIOCLEX FIOASYNC TIOCGPTN=80045430 TIOCSPTLCK=40045431 "
        "FICLONE=40049409",
    ),
    "file_advice": Names("POSIX_FADV_", choices="NORMAL RANDOM SEQUENTIAL WILLNEED DONTNEED"),
    "memfd_flags": Names("MFD_", flags="CLOEXEC ALLOW_SEALING HUGETLB"),
    "poll_events": Names("POLL", flags="IN PRI OUT ERR HUP NVAL RDNORM RDBAND WRNORM RDHUP=2000"),
    "epoll_operation": Names("EPOLL_CTL_", choices="ADD=1 DEL MOD"),
    "family": Names("AF_", choices="UNSPEC UNIX INET INET6=a NETLINK=10 PACKET VSOCK=28"),
    "socket_type": Names(
        "SOCK_", choices="STREAM=1 DGRAM RAW RDM SEQPACKET", field=0xF, flags=_SOCKET
    ),
    "socket_flags": Names("SOCK_", flags=_SOCKET),
    "message_flags": Names(
        "MSG_",
        flags="OOB PEEK DONTROUTE CTRUNC TRUNC=20 DONTWAIT EOR WAITALL ERRQUEUE=2000 NOSIGNAL "
        "MORE WAITFORONE FASTOPEN=20000000 CMSG_CLOEXEC",
    ),
    "shutdown": Names("SHUT_", choices="RD WR RDWR"),
    "level": Names("SOL_", choices="IP SOCKET TCP=6 UDP=11 IPV6=29"),
    "socket_option": Names(
        "SO_",
        choices="DEBUG=1 REUSEADDR TYPE ERROR DONTROUTE BROADCAST SNDBUF RCVBUF KEEPALIVE "
        "OOBINLINE LINGER=d REUSEPORT=f PASSCRED PEERCRED RCVLOWAT SNDLOWAT RCVTIMEO SNDTIMEO",
    ),
    "protection": Names("PROT_", choices="NONE", flags="READ WRITE EXEC GROWSDOWN=1000000"),
    "map_flags": Names(
        "MAP_",
        choices="SHARED=1 PRIVATE SHARED_VALIDATE",
        field=0xF,
        flags="FIXED=10 ANONYMOUS 32BIT GROWSDOWN=100 DENYWRITE=800 EXECUTABLE LOCKED NORESERVE "
        "POPULATE NONBLOCK STACK HUGETLB SYNC FIXED_NOREPLACE",
    ),
    "remap_flags": Names("MREMAP_", flags="MAYMOVE FIXED DONTUNMAP"),
    "advice": Names(
        "MADV_",
        choices="NORMAL RANDOM SEQUENTIAL WILLNEED DONTNEED FREE=8 REMOVE DONTFORK DOFORK "
        "MERGEABLE UNMERGEABLE HUGEPAGE NOHUGEPAGE DONTDUMP DODUMP WIPEONFORK KEEPONFORK",
    ),
    "clone_flags": Names(
        "CLONE_",
        flags="VM=100 FS FILES SIGHAND PIDFD PTRACE VFORK PARENT THREAD NEWNS SYSVSEM SETTLS "
        "PARENT_SETTID CHILD_CLEARTID DETACHED UNTRACED CHILD_SETTID NEWCGROUP NEWUTS NEWIPC "
        "NEWUSER NEWPID NEWNET IO",
    ),
    "wait_flags": Names(
        "", flags="WNOHANG WSTOPPED WEXITED WCONTINUED WNOWAIT=1000000 __WALL=40000000 __WCLONE"
    ),
    "id_type": Names("P_", choices="ALL PID PGID"),
    "prctl": Names(
        "PR_",
        choices="SET_PDEATHSIG=1 GET_PDEATHSIG GET_DUMPABLE SET_DUMPABLE SET_NAME=f GET_NAME "
        "GET_SECCOMP=15 SET_SECCOMP CAPBSET_READ CAPBSET_DROP SET_CHILD_SUBREAPER=24 "
        "GET_CHILD_SUBREAPER SET_NO_NEW_PRIVS GET_NO_NEW_PRIVS CAP_AMBIENT=2f",
    ),
    "arch_prctl": Names("ARCH_", choices="SET_GS=1001 SET_FS GET_FS GET_GS"),
    "resource": Names(
        "RLIMIT_",
        choices="CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING MSGQUEUE "
        "NICE RTPRIO RTTIME",
    ),
    "random_flags": Names("GRND_", flags="NONBLOCK RANDOM INSECURE"),
    "futex": Names(
        "FUTEX_",
        choices="WAIT WAKE FD REQUEUE CMP_REQUEUE WAKE_OP LOCK_PI UNLOCK_PI TRYLOCK_PI "
        "WAIT_BITSET WAKE_BITSET WAIT_REQUEUE_PI CMP_REQUEUE_PI",
        field=0x7F,
        flags="PRIVATE_FLAG=80 CLOCK_REALTIME",
    ),
    "how": Names("SIG_", choices="BLOCK UNBLOCK SETMASK"),
    "action_flags": Names(
        "SA_",
        flags="NOCLDSTOP NOCLDWAIT SIGINFO ONSTACK=8000000 RESTART NODEFER=40000000 RESETHAND",
    ),
    "stack_flags": Names("SS_", flags="ONSTACK DISABLE"),
    "clock": Names(
        "CLOCK_",
        choices="REALTIME MONOTONIC PROCESS_CPUTIME_ID THREAD_CPUTIME_ID MONOTONIC_RAW "
        "REALTIME_COARSE MONOTONIC_COARSE BOOTTIME",
    ),
    "timer_flags": Names("TIMER_", flags="ABSTIME"),
}

_FIRST_REAL_TIME, LAST_SIGNAL = 32, 64


def signal_name(number: int) -> str:
    if 0 < number < _FIRST_REAL_TIME:
        return signal.Signals(number).name
    if _FIRST_REAL_TIME <= number <= LAST_SIGNAL:
        return f"SIGRT_{number - _FIRST_REAL_TIME}"
    return str(number)
