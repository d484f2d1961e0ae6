"""Hosts under --ask, --on-deny kill and `chimera policy`."""

import json
import subprocess
import sys

import pytest

from chimera import Sandbox
from support import canaries
from support.denials import events
from support.isolated import PUBLIC
from support.scratch import NO_NAMESPACES, eventually, python
from support.tcp import probing, reached
from support.terminal import Terminal

pytestmark = [pytest.mark.isolated, pytest.mark.usefixtures("names", "greeters")]
ONE, TWO = PUBLIC[:2]
FIRST, SECOND = "one.example.test:443", "two.other.test:443"


@pytest.mark.parametrize("each_engine", ["kernel", *NO_NAMESPACES[1:]], indirect=True)
def test_the_user_is_asked_about_each_host(each_engine, names):
    script = probing(FIRST, FIRST, SECOND, SECOND, "localhost:7000", "six.example.test:443")
    terminal = Terminal(each_engine, [*each_engine.launcher("--ask", "--rm"), "bash", "-c", script])

    def answer(key):
        before = terminal.see("[k]ill: ")
        terminal.child.send(key)
        return before

    assert f"wants a connection to {FIRST}" in answer("o")
    assert f"{FIRST} {ONE}:443" in answer("n")
    assert f"{FIRST} EACCES" in answer("a")
    assert answer("o").count(f"{SECOND} {TWO}:443") == 2
    assert "localhost:7000 127.0.0.1:7000" in answer("k")
    terminal.see("killed the sandbox for a connection to six.example.test:443")
    assert terminal.end() == 137
    assert "six.example.test" not in names.asked


def test_a_denied_host_can_kill(scratch):
    flags = ("--on-deny", "kill", "--allow-host", "one.example.test")

    done = scratch.run(probing(FIRST, "localhost:7000", SECOND, FIRST), *flags, status=137)

    assert list(reached(done.stdout)) == [FIRST, "localhost:7000"]
    assert "killed the sandbox for a connection to two.other.test" in done.stderr


def test_the_policy_changes_while_the_sandbox_runs(scratch):
    box = scratch.serve("--allow-host", "one.example.test", "--deny-host", "six.example.test")

    def policy(*words, **options):
        return scratch.chimera("policy", words[0], box.id, *words[1:], **options)

    def now():
        return list(reached(scratch.exec(box, probing(FIRST, SECOND)).stdout).values())

    holding = """
        import socket
        line = socket.create_connection(("one.example.test", 443))
        print(line.recv(99).split()[0], flush=True)
        line.recv(99)
    """
    held = scratch.spawn(
        [sys.executable, "-m", "chimera", "exec", box.id, "sh", "-c", python(holding)]
    )
    assert held.stdout.readline() == "b'hello'\n"

    policy("allow", "--host", "*.other.test")
    assert now() == [f"{ONE}:443", f"{TWO}:443"]
    assert held.poll() is None
    policy("deny", "--host", "one.example.test")
    assert "ConnectionResetError" in held.communicate()[1]
    assert now() == ["unknown", f"{TWO}:443"]
    assert policy("show").stdout.splitlines()[-2:] == [
        "allow --host '*.other.test'",
        "deny --host one.example.test",
    ]
    assert "holds until" in policy("allow", "--host", "six.example.test", status=2).stderr
    assert "cannot take the host" in policy("deny", "--host", "a b", status=2).stderr
    policy("allow", "--host", "one.example.test")
    assert json.loads(policy("show", "--json").stdout)["hosts"] == [
        {"action": "allow", "host": "*.other.test"}
    ]
    policy("reset")
    assert now() == [f"{ONE}:443", "unknown"]
    assert len(events(scratch, box.id, "policy")) == 4


def test_the_hosts_network_cannot_be_ruled_later(scratch):
    box = scratch.serve("--net", "host")

    done = scratch.chimera("policy", "deny", box.id, "--host", "one.example.test", status=2)

    assert "start it with neither --net host nor --net none" in done.stderr
    joining = scratch.run(":", "-w", box.id, "--allow-host", "one.example.test", status=125)
    assert "cannot change" in joining.stderr


def test_python_decides_and_nothing_is_left(entered):
    asked = []

    def decide(denial):
        asked.append((denial.kind, denial.subject))
        return "no"

    def run(box):
        done = box.run(probing(FIRST, SECOND), shell=True, stdout=subprocess.PIPE, text=True)
        assert reached(done.stdout) == {FIRST: f"{ONE}:443", SECOND: "EACCES"}

    before = canaries.held()
    with Sandbox(allow_host=["one.example.test"], publish=8080, ask=decide) as box:
        run(box)
    run(box)

    assert asked == [("host", SECOND)] * 2
    eventually(lambda: canaries.held() <= before, "the end of the test's servers' threads")
