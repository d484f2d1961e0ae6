"""One small workspace of the jail's project, in parts that the targets put together."""

import hashlib

from chimera.workspace.state import State
from fuzz.python.jail import FILES, HOME, PROJECT

WAY = [str(each) for each in (*PROJECT.parents[-2::-1], PROJECT)]
COPY = FILES["notes"]

MANIFEST = {
    **{"format": 1, "created": 1.5, "cwd": str(PROJECT), "project": str(PROJECT)},
    **{"home": str(HOME), "command": ["sh", "-c"], "name": None, "spelling": "overlay"},
    **{"hidden": [f"{HOME}/.aws"], "boot": "", "suspect": False},
    **{"began": 0, "since": 0, "entries": 0, "size": 0},
    "policy": {
        **{"hide": [f"{HOME}/a"], "hide_patterns": [[str(PROJECT), "**/.env"]], "ro": ["/usr"]},
        **{"deny_host": ["a.test"], "deny_http": ["* a.test/*"], "deny_syscall": ["bpf"]},
        **{"timeout": 9.5, "mem": 1 << 30, "on_deny": "kill", "strict": True},
    },
}


def _file(name, **more):
    digest = hashlib.sha256(FILES[name].encode()).hexdigest()
    return [f"{PROJECT}/{name}", *State("file", 0o644, len(FILES[name]), digest=digest, **more)]


BASES = [
    *([path, *State("folder", 0o755)] for path in WAY),
    [f"{PROJECT}/gone", *State("folder", 0o755, rest="absent")],
    _file("gone/x"),
    [f"{PROJECT}/link", *State("absent")],
    _file("notes", copy=0),
]
EVENTS = [
    {"time": 1.5, "kind": "start", "command": ["sh", "-c"], "cwd": "/", "engine": "kernel"},
    {"time": 2, "kind": "denied", "call": "bpf", "program": "/bin/x", "pid": 3},
    {"time": 3, "kind": "exit", "status": 0, "timeout": False},
]
