"""`serve`, `exec`, `ps` and `stop`, and the control socket behind them."""

import asyncio
import json
import os
import signal
import socket
import struct
import sys

import pytest

from support import canaries
from support.scratch import CHIMERA, eventually, program, python


@pytest.mark.core
def test_a_sandbox_from_serve_to_stop(each_engine):
    scratch, mark = each_engine, canaries.marker()
    scratch.write({"gone": "", "sub/file": ""})
    before = scratch.snapshot()
    served = scratch.serve("--name", "up")
    done = scratch.exec(
        served, "rm gone; cat > made; echo out; echo err >&2; exit 3", input="in", status=3
    )
    assert (done.stdout, done.stderr) == ("out\n", "err\n")
    scratch.exec(served, f"sleep {mark} &>/dev/null &")
    assert scratch.chimera("run", "-w", "up", "cat", "made").stdout == "in"
    assert scratch.exec(served, "ls; echo $A", "-C", "sub", "--env", "A=b").stdout == "file\nb\n"
    (row,) = json.loads(scratch.chimera("ps", "--json").stdout)
    assert (row["id"], row["name"], row["pid"], row["running"]) == (served.id, "up", served.pid, 0)
    eventually(lambda: canaries.sleepers(mark))
    scratch.chimera("stop", "up")
    assert (canaries.sleepers(mark), served.wait(), scratch.snapshot()) == ([], 0, before)
    assert f"chimera serve -w {served.id}" in served.stderr.read()
    assert scratch.diff("up") == ["D gone", "A made"]
    assert "chimera serve -w" in scratch.exec(served, "true", status=125).stderr
    assert scratch.chimera("ps").stdout.count("\n") == 1


def test_detaching(scratch):
    name = scratch.host("id=$(chimera serve -d --rm); chimera exec $id touch made; echo $id").stdout
    scratch.cleanup.callback(scratch.chimera, "stop", name.strip(), status=None)
    assert scratch.chimera("exec", name.strip(), "ls").stdout == "made\n"
    scratch.chimera("stop", name.strip())
    assert scratch.workspaces() == []
    assert "hidden" in scratch.chimera("serve", "-d", "--hide", ".", status=125).stderr


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["sh", "-c", "kill -SEGV $$"], 139),
        (["missing"], 127),
        (["/etc/passwd"], 126),
        (["--timeout", "0.1", "sleep", "600"], 124),
        (["-C", "missing", "true"], 125),
        (["--net", "none", "true"], 125),
    ],
)
def test_statuses(scratch, words, status):
    served = scratch.serve("--rm")
    assert scratch.chimera("exec", served.id, *words, status=status).stdout == ""
    assert scratch.exec(served, "echo on").stdout == "on\n"


def test_a_stdin_that_stays_open_holds_nothing_up(each_engine):
    client = each_engine.spawn([CHIMERA, "exec", each_engine.serve().id, "echo", "done"])
    assert (client.stdout.read(), client.wait()) == ("done\n", 0)


def test_the_command_has_the_clients_own_descriptors(each_engine):
    scratch = each_engine
    scratch.write({"input": "one\ntwo\n"})
    served = scratch.serve()
    script = f"""
        {{ chimera exec {served.id} sh -c 'read l; echo $l >/dev/stdout'; cat; }} <input >>../out
        chimera exec {served.id} cat <(echo three) >>../out
        readlink /proc/self/fd/1; chimera exec {served.id} readlink /proc/self/fd/1
        umask 027; chimera exec {served.id} sh -c umask"""
    ours, theirs, mask = scratch.host(script).stdout.split()
    assert ((scratch.home / "out").read_text(), theirs, mask) == ("one\ntwo\nthree\n", ours, "0027")


def test_a_file_given_for_reading_cannot_be_changed(each_engine):
    scratch = each_engine
    scratch.write({"input": "text"})
    served, before = scratch.serve(), scratch.snapshot()
    script = "cat; chmod 0 /dev/stdin || true; echo x > /dev/stdin || true"
    with open(scratch.project / "input") as given:
        assert scratch.exec(served, script, stdin=given).stdout == "text"
    assert scratch.snapshot() == before


def test_secrets_are_withheld_from_each_command(scratch):
    served, env = (
        scratch.serve("--env", "KEPT_TOKEN"),
        dict.fromkeys(("A_TOKEN", "KEPT_TOKEN"), "x"),
    )
    assert scratch.exec(served, "echo $A_TOKEN/$KEPT_TOKEN", env=env).stdout == "/x\n"
    assert scratch.exec(served, "echo $A_TOKEN", "--env", "A_TOKEN", env=env).stdout == "x\n"


def test_a_signal_to_the_client_reaches_the_command(each_engine):
    script = "trap 'exit 7' USR1; echo READY; while sleep 0.02; do :; done; sleep 99"
    client = each_engine.spawn([CHIMERA, "exec", each_engine.serve().id, "sh", "-c", script])
    assert client.stdout.readline() == "READY\n"
    client.send_signal(signal.SIGUSR1)
    assert client.wait() == 7


def test_a_command_can_end_what_another_has_left_and_nothing_else(each_engine):
    scratch, mark = each_engine, canaries.marker()
    served, outsider = scratch.serve(), scratch.spawn(["sleep", "600"])
    pid, init = scratch.exec(served, f"sleep {mark} &>/dev/null & echo $! $PPID").stdout.split()
    eventually(lambda: canaries.sleepers(mark))
    scratch.exec(served, f"kill -9 {outsider.pid} {init}", status=None)
    scratch.exec(served, f"kill {pid}")
    eventually(lambda: not canaries.sleepers(mark))
    assert outsider.poll() is None


def test_a_killed_client_takes_its_command_along(each_engine):
    scratch, mark = each_engine, canaries.marker()
    served = scratch.serve()
    client = scratch.spawn([CHIMERA, "exec", served.id, "sh", "-c", f"touch made; sleep {mark}; :"])
    eventually(lambda: canaries.sleepers(mark))
    client.kill()
    eventually(lambda: not canaries.sleepers(mark))
    assert scratch.exec(served, "ls").stdout == "made\n"


@pytest.mark.core
def test_a_killed_supervisor_leaves_a_whole_workspace_and_nothing_else(each_engine):
    scratch, mark = each_engine, canaries.marker()
    scratch.write({"edited": "old\n"})
    served = scratch.serve()
    script = f"echo new >> edited; setsid sleep {mark} & sleep {mark}"
    client = scratch.spawn([CHIMERA, "exec", served.id, "sh", "-c", script])
    eventually(lambda: len(canaries.sleepers(mark)) == 2)
    served.kill()
    assert "has ended, or was killed" in client.stderr.read()
    assert (client.wait(), canaries.sleepers(mark)) == (125, [])
    assert scratch.chimera("ps", "--json").stdout == "[]\n"
    assert scratch.run("cat edited", "-w", served.id).stdout == "old\nnew\n"
    scratch.apply(served.id)
    assert (scratch.project / "edited").read_text() == "old\nnew\n"


def test_joining_a_one_off_run(each_engine):
    scratch = each_engine
    guest = scratch.start("--net", "none")
    scratch.chimera("run", "-w", guest.id, "--net", "none", "touch", "made")
    assert (
        "--hide" in scratch.chimera("run", "-w", guest.id, "--hide", "x", "true", status=125).stderr
    )
    assert "chimera stop" in scratch.apply(guest.id, status=1).stderr
    assert guest.ask("ls") == "made\n"
    scratch.chimera("stop", guest.id)
    assert (guest.process.wait(), scratch.diff(guest.id)) == (137, ["A made"])


def test_no_guest_reaches_a_control_socket(each_engine):
    scratch = each_engine
    served, other = scratch.serve(), scratch.serve()
    code = "import socket; print(socket.socket(socket.AF_UNIX).connect_ex('link') == 0)"
    assert scratch.state.stat().st_mode & 0o077 == 0
    for target in (served, other):
        scratch.host(f"ln -sf {scratch.state}/workspaces/{target.id}/control link")
        assert scratch.host(python(code)).stdout == "True\n"
        assert scratch.exec(served, python(code)).stdout == "False\n"


MCP_SERVER = """
from mcp.server import MCPServer
server = MCPServer("notes")

@server.tool()
def note(words: str) -> str:
    with open("note", "w") as file:
        file.write(words)
    return words.upper()

server.run()
"""


@pytest.mark.slow
def test_a_stdio_mcp_server(scratch):
    import mcp

    served, words = scratch.serve(), "large " * 100_000
    argv = ["exec", served.id, sys.executable, "-c", MCP_SERVER]
    server = mcp.StdioServerParameters(
        command=CHIMERA, args=argv, env=scratch.env, cwd=scratch.project
    )

    async def converse():
        with open(scratch.root / "log", "w") as log:
            async with mcp.stdio_client(server, log) as ends, mcp.ClientSession(*ends) as session:
                await session.initialize()
                return await session.call_tool("note", {"words": words})

    assert asyncio.run(converse()).content[0].text == words.upper()
    assert (scratch.diff(served.id), os.listdir(scratch.project)) == (["A note"], [])


def test_the_c_client(scratch):
    client = program(scratch, "../examples/client.c", "-Wall", "-Wextra", "-Werror")
    served = scratch.serve()
    directory = scratch.state / "workspaces" / served.id
    done = scratch.call([client, directory, "sh", "-c", "tee made; exit 3"], input="text", status=3)
    assert (done.stdout, scratch.diff(served.id)) == ("text", ["A made"])
    assert "No such file" in scratch.call([client, directory, "missing"], status=127).stderr


def message(*fields):
    body = b"".join(field + b"\0" for field in fields)
    return struct.pack("<I", len(body)) + body


EXEC = (b"chimera=1", b"do=exec", b"cwd=/", b"arg=true")
WRONG = {
    b"speaks version 1": message(b"chimera=2", b"do=exec"),
    b"no request": message(b"chimera=1", b"do=dance"),
    b"lacks the field do": message(b"chimera=1"),
    b"KEY=VALUE": message(b"chimera"),
    b"at most 8 MiB": b"GET / HTTP/1.1\r\n\r\n",
    b"needs an fd field": message(*EXEC, b"fd=0"),
    b"takes a number": message(*EXEC, b"umask=-1"),
    b"positive time": message(*EXEC, b"timeout=nan"),
    b"absolute cwd": message(*EXEC, b"cwd=here"),
    b"policy is wrong": message(*EXEC, b"policy=" + b"[" * 100_000),
}


def test_wrong_requests_are_refused_and_the_sandbox_goes_on(scratch, monkeypatch):
    served = scratch.serve()
    monkeypatch.chdir(scratch.state / "workspaces" / served.id)

    def connect():
        connection = scratch.cleanup.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect("control")
        return connection

    connect().sendall(message(*EXEC)[:9])  # It stays silent, and holds nobody up.
    for reason, raw in WRONG.items():
        connection = connect()
        connection.sendall(raw)
        with connection.makefile("rb") as replies:
            reply = replies.read()
        assert reply[4:].startswith(b"event=error\0kind=usage\0") and reason in reply
    assert scratch.exec(served, "echo on").stdout == "on\n"


def test_joining_takes_the_options_in_force_and_refuses_what_it_cannot_keep(scratch):
    def join(sandbox, *flags, status=125):
        return scratch.chimera("run", "-w", sandbox.id, *flags, "true", status=status).stderr

    served = scratch.serve("--hide", "**/.env")
    join(served, "--net", "nat", "--on-deny", "refuse", "--hide", "**/.env", status=0)
    assert "cannot change --hide;" in join(served, "--hide", "**/other")
    shown = scratch.chimera("policy", "show", served.id).stdout
    assert f"--hide '{scratch.project}/**/.env'" in shown
    scratch.write({".env": "dummy"})
    assert ".env has appeared" in join(served, "--hide", "**/.env")
    assert "would be discarded" in join(scratch.serve("--rm"))


def test_a_variable_that_serve_passes_needs_no_client_to_bring_it(scratch):
    scratch.env["A_TOKEN"] = "served"
    served = scratch.serve("--env", "A_TOKEN")
    del scratch.env["A_TOKEN"]
    assert scratch.exec(served, "echo $A_TOKEN").stdout == "served\n"
