"""Which calls a `-e` filter means."""

import difflib
from collections.abc import Iterable

from chimera import syscalls, text
from chimera.errors import UsageError
from chimera.tracing.signatures import SIGNATURES

_ALL = frozenset(SIGNATURES)


def _named(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _having(*kinds: str) -> frozenset[str]:
    """The calls with an argument or a result of one of these kinds."""
    return frozenset(
        name
        for name, signature in SIGNATURES.items()
        if {signature.result, *(kind.lstrip(">") for kind in signature.kinds)}.intersection(kinds)
    )


_NETWORK = _having("family", "address", "message_flags", "level") | _named(
    "listen shutdown sendfile getpmsg putpmsg"
)
# These follow strace's, in which a socket is no descriptor.
CALL_CLASSES = {
    "%file": _having("path") | _named("fsconfig"),
    "%desc": (_having("fd", "at", "fds", "polls") - _NETWORK) | _named("select pselect6 sendfile"),
    "%process": _named(
        "clone clone3 fork vfork execve execveat exit exit_group wait4 waitid kill tkill tgkill "
        "pidfd_send_signal rt_sigqueueinfo rt_tgsigqueueinfo"
    ),
    "%network": _NETWORK,
    "%signal": _having("signal")
    | _named(
        "rt_sigprocmask rt_sigpending rt_sigsuspend rt_sigtimedwait rt_sigreturn sigaltstack "
        "signalfd signalfd4 pause io_uring_enter"
    ),
    "%memory": _named(
        "brk mmap munmap mremap mprotect pkey_mprotect madvise msync mincore mlock mlock2 munlock "
        "mlockall munlockall mseal remap_file_pages map_shadow_stack shmat shmdt mbind "
        "get_mempolicy set_mempolicy set_mempolicy_home_node migrate_pages move_pages io_setup "
        "io_destroy io_uring_register"
    ),
    "%ipc": frozenset(name for name in _ALL if name.startswith(("shm", "sem", "msg"))),
}
_GROUPS = {
    **CALL_CLASSES,
    **{name[1:]: calls for name, calls in CALL_CLASSES.items()},
    "%net": _NETWORK,
    "all": _ALL,
    "none": frozenset[str](),
}


def select_calls(filters: Iterable[str]) -> frozenset[str] | None:
    """What the filters name, less what those with `!` name. None is every call, known or not."""
    wanted: list[frozenset[str]] = []
    unwanted: list[frozenset[str]] = []
    for each in filters:
        words = each.removeprefix("trace=")
        if "=" in words:
            raise UsageError(f"-e {text.quote(each)} is no filter; only trace= chooses calls")
        (unwanted if words.startswith("!") else wanted).extend(
            map(_calls_of, words.removeprefix("!").split(","))
        )
    chosen = (frozenset[str]().union(*wanted) if wanted else _ALL).difference(*unwanted)
    return None if chosen == _ALL else chosen


def _calls_of(word: str) -> frozenset[str]:
    word = word.strip()
    if word in _GROUPS:
        return _GROUPS[word]
    if not word:
        raise UsageError("-e lacks a name; give calls or classes, as in -e openat,%network")
    if word.startswith("!"):
        raise UsageError(f"! negates a whole filter; give {text.quote(word)} an -e of its own")
    if word.startswith("%"):
        near = difflib.get_close_matches(word, CALL_CLASSES, 1)
        hint = f"did you mean {near[0]}?" if near else f"there are {', '.join(CALL_CLASSES)}"
        raise UsageError(f"there is no class of calls {text.quote(word)}; {hint}")
    syscalls.number_of(word)
    return frozenset((word,))
