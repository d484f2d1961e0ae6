"""The examples of limits, views, profiles, oversight and handlers."""

import re
import subprocess
import sys
import time

import pytest

from support.terminal import Terminal
from support.world import TRANSLATING, need

pytestmark = pytest.mark.isolated

handlers = pytest.mark.skipif(not TRANSLATING, reason="handlers need x86-64")


def compile_to(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    words = [need("cc"), "-w", *flags, "-xc", "-", "-o", path]
    subprocess.run(words, input=source, text=True, check=True)


def test_limits(user):
    user.world.write({"Makefile": "test:\n\t@echo passed"})
    assert user.read("limits", "--pids 256").next().stdout == "passed\n"
    hog = [sys.executable, "-c", "import time; held = b'x' * (300 << 20); time.sleep(100)"]
    said = user.world.chimera("run", "--mem", "256M", *hog, status=137).stderr
    assert user.read("limits", "peak").take() in re.sub(r"peak \d+M", "peak 289M", said)


def test_doctor_and_a_strict_run(user):
    user.world.write({"Makefile": "test:\n\t@echo passed"})
    doctor, strict = user.read("security", "--strict").each()
    assert "landlock" in doctor.stdout
    assert strict.stdout == "passed\n"


@pytest.mark.skipif(not TRANSLATING, reason="the in-process engines need x86-64")
def test_trying_another_engine(user):
    user.world.write({"Makefile": "test:\n\t@grep -c CHIMERA_RUNTIME /proc/self/environ || true"})
    runs = user.read("differences", "--engine kernel").each()
    assert [done.stdout for done in runs] == ["0\n", "1\n"]


def test_showing_less(user):
    home = user.world.home
    user.world.write({"../.rustup/tool": "", "../.cargo/config": "", "../diary": "", "build/a": ""})
    rules = "all:\n\t@touch build/made; ! touch stray\ntest:\n\t@ls -A $$HOME"
    user.world.write({"Makefile": rules})
    user.tool("cargo", "ls -A ~; touch ~/.cargo/new; ! touch ~/.rustup/new")
    cell, cargo, build = user.read("views", "--profile cell").each()
    assert cell.stdout == "project\n"
    assert cargo.stdout == ".cargo\n.rustup\nproject\n"
    assert "'stray': Read-only" in build.stderr
    assert "1 added" in build.stderr
    assert not (home / ".cargo/new").exists()


def test_another_root(user):
    image = user.world.home / "images/debian"
    user.world.write({"../images/debian/etc/motd": "old"})
    source = '#include <stdio.h>\nint main() { return !fputs("new", fopen("/etc/motd", "w")); }'
    compile_to(image / "usr/bin/make", source, "-static")
    lines = user.read("views", "--rootfs")
    lines.next()
    (user.placeholders["ID"],) = user.world.workspaces()
    assert lines.next().stdout == f"M {image}/etc/motd\n"


def test_a_profile(user):
    path = user.read("profiles", "extends").save()
    user.world.write({"sub/.env": "dummy", "ci.toml": 'env = ["CI=2"]'})
    user.tool("cargo", "! cat sub/.env; echo $CI")
    assert [done.stdout for done in user.read("profiles", "cargo test").each()] == ["1\n", "2\n"]
    path.write_text(path.read_text().replace("hide", "hdie"))
    user.placeholders["/home/me"] = user.world.home
    said = user.world.run("true", "--profile", "build", status=125).stderr
    assert said == user.read("profiles", "hdie").whole()


@pytest.mark.slow
def test_oversight(user):
    need("gdb")
    user.world.write({"Makefile": "all:\n\t@cat Makefile", "notes": "private"})
    compile_to(user.world.project / "a.out", "int main() { return 0; }")
    user.tool("./agent", "exec strace true")
    lines = user.read("oversight", "--ask ./agent")
    need("strace")
    terminal = Terminal(user.world, ["/bin/bash", "-c", lines.take()])
    terminal.see(user.read("oversight", "Allow it?").take())
    # An answer counts only after a pause.
    while terminal.child.isalive():
        time.sleep(0.7)
        terminal.child.send("k")
    assert terminal.child.exitstatus == 137
    assert "exited normally" in lines.next(input="run\n").stdout
    audited = re.search(r"-w (\w+)", lines.next().stderr)[1]
    assert "Makefile" in user.world.chimera("events", audited, "--kind", "open").stdout
    served = user.sandbox()
    following = lines.start()
    user.world.exec(served, "strace true", status=1)
    assert "ptrace" in following.stdout.readline()
    lines.next()
    user.world.exec(served, "cat notes", status=1)


def test_the_count_of_denials(user):
    calls = "".join(f"syscall(SYS_{name}, -1);" for name in ["ptrace", "bpf"] * 2 + ["keyctl"])
    source = f"#include <sys/syscall.h>\n#include <unistd.h>\nint main() {{ {calls} }}"
    compile_to(user.world.project / "a.out", source)
    assert user.read("oversight", "2 times").whole() in user.world.run("./a.out", "--rm").stderr


def test_changing_the_policy(user):
    user.world.write({"notes": "private"})
    served = user.sandbox()
    user.placeholders |= {"PATH": "notes", "[--json]": "--json"}
    lines = user.read("oversight", "policy reset")
    for status in (1, 0):
        lines.next()
        user.world.exec(served, "cat notes", status=status)
    user.world.chimera("policy", "deny", served.id, "--path", "notes")
    lines.next()
    user.world.exec(served, "cat notes")
    assert "notes" not in lines.next().stdout


@handlers
def test_a_handler(user):
    user.world.write({"build.log": "text"})
    done = user.read("handlers", "class NoLogs").python()
    assert "libc.so" in done.stdout
    assert "cat: build.log: Permission denied" in done.stderr


@handlers
def test_trace(user):
    lines = user.read("handlers", "$ chimera trace")
    said = lines.next(status=1).stderr
    assert lines.take() == "..."
    assert lines.take() in said.splitlines()


def test_showing_more_of_home(user):
    files = {"../Downloads/sales.csv": "a\n", "../datasets/x": "data\n", "../.netrc": "dummy"}
    user.world.write({**files, "Makefile": "train:\n\t@cat ~/datasets/x; ls ~"})
    lines = user.read("home", "--show ~/datasets")
    assert lines.next().stdout.split()[:3] == ["1", "1", "2"]
    assert lines.next().stdout == "data\ndatasets\nproject\n"
    assert lines.next(input="cat ~/Downloads/*; cat ~/.netrc || true\n").stdout == "a\n"
