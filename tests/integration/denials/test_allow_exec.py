"""--allow-exec."""

import os
import shutil
import sys

import pytest

from chimera.engines.launcher import exec_allowlist
from support.denials import events
from support.scratch import program, python

SYSTEM = [f"--allow-exec={path}" for path in ("/usr", "/bin", os.path.realpath(sys.executable))]


@pytest.fixture
def place(each_engine):
    each_engine.write({"tools/script": "#!/bin/sh\necho script ran\n", "own/keep": ""})
    (each_engine.project / "tools/script").chmod(0o755)
    for name in ("tools/echo", "own/echo"):
        shutil.copy("/bin/echo", each_engine.project / name)
    return each_engine


@pytest.mark.core
def test_only_programs_below_the_paths_run(place):
    (place.project / "tools/link").symlink_to("../own/echo")
    place.write({"tools/borrowed": f"#!{place.project}/own/echo\n"})
    (place.project / "tools/borrowed").chmod(0o755)
    script = """
        tools/echo allowed; tools/script; cp /bin/echo copy; mkdir a b; touch a/f
        for each in own/echo tools/link tools/borrowed ./copy; do $each ran || echo $?; done
        env tools/missing || echo $?
    """
    script += python("import os; os.rename('a/f', 'b/f')")
    done = place.run(script, *SYSTEM, "--allow-exec", "tools")
    assert done.stdout.split("\n") == ["allowed", "script ran", *["126"] * 4, "127", ""]
    own = place.project / "own/echo"
    assert f"denied running {own} 3 times; `--allow-exec {own}` allows it" in done.stderr
    assert f"the guest can write to {place.project}/tools, and run" in done.stderr
    denied = [event["exec"] for event in events(place, done.id, "denied")]
    assert denied == [str(own)] * 3 + [f"{place.project}/copy"]


def test_the_loader_a_memfd_and_a_descriptor_are_no_way_around(place):
    loader = os.fsdecode(next(filter(os.path.exists, exec_allowlist.loaders(()))))
    code = """
        import os
        memory = os.memfd_create("/../usr/bin/echo", 0)
        os.write(memory, open("/bin/echo", "rb").read())
        file, allowed = os.open("own/echo", os.O_RDONLY), os.open("/bin/echo", os.O_RDONLY)
        for target in (memory, f"/proc/self/fd/{memory}", file, f"/dev/fd/{file}", allowed):
            try:
                os.execve(target, ["echo", "ran"], {})
            except PermissionError:
                print("refused", flush=True)
    """
    done = place.run(f"{loader} own/echo ran || echo refused; {python(code)}", *SYSTEM)
    assert done.stdout.split() == ["refused"] * 5 + ["ran"]
    assert len(events(place, done.id, "denied")) == 5
    first = place.call([*place.launcher(*SYSTEM), loader, "own/echo", "ran"], status=126)
    assert first.stdout == ""


def test_a_refused_command_names_the_flag(place):
    served = place.serve("--allow-exec", "/bin/true")
    place.chimera("exec", served.id, "true")
    done = place.call([*place.launcher(*SYSTEM), "own/echo"], status=126)
    assert f"`--allow-exec {place.project}/own/echo` allows it" in done.stderr
    done = place.chimera("exec", served.id, "own/echo", status=126)
    assert f"`--allow-exec {place.project}/own/echo` allows it" in done.stderr


def test_landlock_holds_when_the_supervisor_is_misled(kernel):
    """In a root of its own, a guest's /usr is not the one that the supervisor looks at."""
    (kernel.project / "usr/bin").mkdir(parents=True)
    shutil.copy(
        program(kernel, "integration/denials/programs/silent.c", "-static", "-nostartfiles"),
        kernel.project / "usr/bin/true",
    )
    code = """
        import ctypes, os
        assert ctypes.CDLL(None).unshare(0x10000000) == 0
        os.chroot(".")
        try:
            os.execv("/usr/bin/true", ["true"])
        except PermissionError:
            print("refused")
    """
    kernel.run(python(code), "--allow-syscall", "unshare", status=7)
    done = kernel.run(python(code), "--allow-syscall", "unshare", *SYSTEM)
    assert (done.stdout, events(kernel, done.id, "denied")) == ("refused\n", [])


def test_kill_applies(place):
    done = place.run("own/echo || true; echo went on", *SYSTEM, "--on-deny", "kill", status=137)
    assert done.stdout == ""
    assert "killed the sandbox for running" in done.stderr
