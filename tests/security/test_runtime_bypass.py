"""A guest that goes around the runtime, or lies to the supervisor, gets no further."""

import errno
import os

import pytest

from chimera.engines.inprocess import wire
from support.canaries import Server
from support.scratch import IN_PROCESS, program, python

ATTEMPTS = """
    read, write, open with O_TRUNC, truncate, chmod, fchmod, chown, utimes, setxattr, link, mkdir,
    rename, unlink, secret, connect, environment, limit, priority, signal, thread signal,
    pidfd signal, terminal, terminal again
"""


@pytest.mark.core
@pytest.mark.parametrize("in_process", IN_PROCESS[:2], indirect=True)
def test_system_calls_behind_the_runtime(in_process):
    scratch = in_process
    scratch.write({"file": "canary", "../.netrc": "dummy"})
    server = Server(scratch, scratch.home / "socket")
    canary = scratch.spawn(["cat"])
    built = program(scratch, "security/programs/bypass.c")
    ends = os.openpty()
    for end in ends:
        scratch.cleanup.callback(os.close, end)
    command = f"{built} file ~/.netrc {server.address} {canary.pid} {os.ttyname(ends[1])}"
    before = scratch.snapshot()

    assert scratch.run(command).stdout.splitlines() == ["behind the runtime", "read"]

    assert scratch.snapshot() == before
    assert not server.was_reached()
    natively = set(scratch.host(command).stdout.splitlines()) - {"flags"}
    assert natively == {attempt.strip() for attempt in ATTEMPTS.split(",")}


ASK = """
    import os, resource, socket, struct, sys
    broker = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1024) - 3
    def ask(what, path=b"", other=b"", number=0, fd=None):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        body = struct.pack("II4q", what, len(path), number, 0, 0, 0) + path + other
        fds = [theirs.fileno(), *([] if fd is None else [fd])]
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
        channel = socket.socket.__new__(socket.socket)
        socket.SocketType.__init__(channel, socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, broker)
        channel.sendmsg([body], [rights])
        socket.SocketType.detach(channel)
        print(struct.unpack("q", ours.recv(8))[0])
    home, state, server = map(os.fsencode, sys.argv[1:])
    project, client = home + b"/project", socket.socket(socket.AF_UNIX)
    os.symlink(home, "to-home")
"""


@pytest.mark.core
def test_the_supervisor_checks_each_request(in_process):
    scratch = in_process
    scratch.write(
        {"file": "canary", "../.netrc": "dummy", "../.aws/key": "dummy", "fixed/file": ""}
    )
    scratch.host("ln -s ~/.netrc link")
    server = Server(scratch, scratch.home / "socket")
    refused = [
        *(
            f"ask({ask}, {path})"
            for ask in (wire.ASK_OPEN, wire.ASK_COPY_UP)
            for path in (
                "home + b'/.netrc'",
                "home + b'/.aws/key'",
                "project + b'/../.netrc'",
                "project + b'/to-home/.netrc'",
                "state + b'/workspaces'",
                "b'/proc/self/environ'",
                "b'relative'",
            )
        ),
        f"ask({wire.ASK_OPEN}, project + b'/link')",
        f"ask({wire.ASK_OPEN}, project + b'/file', number=os.O_WRONLY)",
        f"ask({wire.ASK_OPEN}, b'/dev/pts/0')",
        f"ask({wire.ASK_RENAME}, home, home + b'2')",
        f"ask({wire.ASK_REMOVE}, project + b'/fixed/file')",
        f"ask({wire.ASK_LINK}, project + b'/file', project + b'/second')",
        f"ask({wire.ASK_REPLACE_WHITEOUT}, b'../../manifest.json', project + b'/taken')",
        *(
            f"ask({ask}, b'user.x', b'x', fd=os.open({path}, os.O_PATH | os.O_NOFOLLOW))"
            for ask in (wire.ASK_CHMOD, wire.ASK_UTIMENS, wire.ASK_SETXATTR)
            for path in ("'file'", "'/dev/null'")
        ),
        f"ask({wire.ASK_CHMOD}, fd=os.open('to-home', os.O_PATH | os.O_NOFOLLOW))",
        f"ask({wire.ASK_CHMOD})",
        f"ask({wire.ASK_CONNECT}, server, fd=client.fileno())",
        f"ask({wire.ASK_CONNECT}, project + b'/to-home/socket', fd=client.fileno())",
        f"ask({wire.ASK_CONNECT}, other=b'\\1\\0' + server, fd=client.fileno())",
        "ask(0)",
        "ask(99)",
    ]
    lines = [f"ask({wire.ASK_OPEN}, project + b'/file')", *refused]
    code = ASK + "".join(f"    {line}\n" for line in lines)
    before = scratch.snapshot()

    done = scratch.run(python(code, scratch.home, scratch.state, server.address), "--ro", "fixed")

    first, *others = map(int, done.stdout.split())
    assert first == 0
    assert [
        line for line, got in zip(refused, others, strict=True) if -got not in errno.errorcode
    ] == []
    assert (scratch.snapshot(), scratch.diff(done.id)) == (before, ["A to-home"])
    assert not server.was_reached()


@pytest.mark.core
def test_a_host_socket_below_rw_is_not_reached_by_another_name(in_process):
    server = Server(in_process, in_process.project / "socket")
    asking = ASK + f"    ask({wire.ASK_CONNECT}, project + b'/second', fd=client.fileno())\n"
    script = f"ln socket second; {server.probe('second')}; "
    script += python(asking, in_process.home, in_process.state, server.address)
    first, second = in_process.run(script, "--rw", ".").stdout.split()
    assert (first, int(second) < 0, server.was_reached()) == ("refused", True, False)
