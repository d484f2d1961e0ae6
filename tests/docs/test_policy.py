"""The examples of policy.md."""

import re
import subprocess
import sys
import time

import pytest

from support.scratch import need
from support.terminal import Terminal

pytestmark = pytest.mark.isolated


def compile_to(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    words = [need("cc"), "-w", *flags, "-xc", "-", "-o", path]
    subprocess.run(words, input=source, text=True, check=True)


def test_showing_more_of_home(user):
    files = {"../Downloads/sales.csv": "a\n", "../datasets/x": "data\n", "../.netrc": "dummy"}
    user.scratch.write({**files, "Makefile": "train:\n\t@cat ~/datasets/x; ls ~"})
    lines = user.read("policy", "--show ~/datasets")
    assert lines.next().stdout.split()[:3] == ["1", "1", "2"]
    assert lines.next().stdout == "data\ndatasets\nproject\n"
    assert lines.next(input="cat ~/Downloads/*; cat ~/.netrc || true\n").stdout == "a\n"


def test_showing_less(user):
    home = user.scratch.home
    user.scratch.write(
        {"../.rustup/tool": "", "../.cargo/config": "", "../diary": "", "build/a": ""}
    )
    rules = "all:\n\t@touch build/made; touch stray || :\ntest:\n\t@ls -A $$HOME"
    user.scratch.write({"Makefile": rules})
    user.tool("cargo", "ls -A ~; touch ~/.cargo/new; if touch ~/.rustup/new; then exit 1; fi")
    cell, cargo, build = user.read("policy", "--profile cell").each()
    assert cell.stdout == "project\n"
    assert cargo.stdout == ".cargo\n.rustup\nproject\n"
    assert "'stray': Read-only" in build.stderr
    assert "1 added" in build.stderr
    assert not (home / ".cargo/new").exists()


def test_another_root(user):
    image = user.scratch.home / "images/debian"
    user.scratch.write({"../images/debian/etc/motd": "old"})
    source = '#include <stdio.h>\nint main() { return !fputs("new", fopen("/etc/motd", "w")); }'
    compile_to(image / "usr/bin/make", source, "-static")
    lines = user.read("policy", "--rootfs")
    lines.next()
    (user.placeholders["ID"],) = user.scratch.workspaces()
    assert lines.next().stdout == f"M {image}/etc/motd\n"


def test_limits(user):
    user.scratch.write({"Makefile": "test:\n\t@echo passed"})
    assert user.read("policy", "--pids 256").next().stdout == "passed\n"
    hog = [sys.executable, "-c", "import time; held = b'x' * (300 << 20); time.sleep(100)"]
    said = user.scratch.chimera("run", "--mem", "256M", *hog, status=137).stderr
    assert user.read("policy", "peak").take() in re.sub(r"peak \d+M", "peak 289M", said)


def test_a_delegated_cgroup(user):
    user.read("policy", "systemd-run").parse("needs root and systemd")


@pytest.mark.slow
def test_asking_allowing_and_auditing(user):
    need("gdb")
    user.scratch.write({"Makefile": "all:\n\t@cat Makefile"})
    compile_to(user.scratch.project / "a.out", "int main() { return 0; }")
    user.tool("./agent", "exec strace true")
    lines = user.read("policy", "--ask ./agent")
    need("strace")
    terminal = Terminal(user.scratch, ["/bin/bash", "-c", lines.take()])
    terminal.see(user.read("policy", "Allow it?").take())
    # An answer counts only after a pause.
    while terminal.child.isalive():
        time.sleep(0.7)
        terminal.child.send("k")
    assert terminal.child.exitstatus == 137
    assert "exited normally" in lines.next(input="run\n").stdout
    audited = re.search(r"-w (\w+)", lines.next().stderr)[1]
    assert "Makefile" in user.scratch.chimera("events", audited, "--kind", "open").stdout


def test_the_count_of_denials(user):
    calls = "".join(f"syscall(SYS_{name}, -1);" for name in ["ptrace", "bpf"] * 2 + ["keyctl"])
    source = f"#include <sys/syscall.h>\n#include <unistd.h>\nint main() {{ {calls} }}"
    compile_to(user.scratch.project / "a.out", source)
    assert user.read("policy", "2 times").whole() in user.scratch.run("./a.out", "--rm").stderr


def test_watching_and_changing_the_policy(user):
    user.scratch.write({"notes": "private"})
    compile_to(user.scratch.project / "a.out", "int main() { return ptrace(0, 0, 0, 0) < 0; }")
    served = user.sandbox()
    lines = user.read("policy", "policy reset")
    following = lines.start()
    user.scratch.exec(served, "./a.out", status=1)
    assert "ptrace" in following.stdout.readline()
    for status in (1, 0):
        lines.next()
        user.scratch.exec(served, "cat notes", status=status)
    user.scratch.chimera("policy", "deny", served.id, "--path", "notes")
    lines.next()
    user.scratch.exec(served, "cat notes")
    assert "notes" not in lines.next().stdout


def test_a_profile(user):
    path = user.read("policy", "extends").save()
    user.scratch.write({"sub/.env": "dummy", "ci.toml": 'env = ["CI=2"]'})
    user.tool("cargo", "if cat sub/.env; then exit 1; fi; echo $CI")
    assert [done.stdout for done in user.read("policy", "--profile build cargo").each()] == [
        "1\n",
        "2\n",
    ]
    path.write_text(path.read_text().replace("hide", "hdie"))
    user.placeholders["/home/me"] = user.scratch.home
    said = user.scratch.run("true", "--profile", "build", status=125).stderr
    assert said == user.read("policy", "hdie").whole()
