"""--deny-syscall, --allow-syscall and --on-deny kill."""

import re
from pathlib import Path

import pytest

from chimera.engines.inprocess.confinement import NETWORK_CALLS, RUNTIME_CALLS
from chimera.engines.launcher.confinement import LAUNCHER_CALLS
from chimera.linux import abi
from support import filters
from support.denials import calling, events, results
from support.scratch import BARE, CHIMERA, ENGINES, IN_PROCESS, need, program

RUNTIME = Path(__file__).parents[3] / "native/runtime"


@pytest.mark.core
def test_a_denied_call_is_refused_logged_and_counted(each_engine):
    """The kernel refuses the first, a runtime answers the second, and the third is trapped."""
    names = ["getitimer", "mkdirat", "renameat2"]
    flags = [word for name in names for word in ("--deny-syscall", name)]
    done = each_engine.run(calling(*names, *["getitimer"] * 40, "setitimer"), *flags)
    assert results(done.stdout) == ["EPERM"] * 43 + ["EFAULT"]
    assert "denied the system call getitimer 41 times; --deny-syscall refuses it" in done.stderr
    logged = events(each_engine, done.id, "denied")
    assert [event["call"] for event in logged] == names + ["getitimer"] * 40
    assert all(event["rule"] == "--deny-syscall" and event["pid"] > 1 for event in logged)
    is_noted = "only the runtime enforces --deny-syscall mkdirat, renameat2:" in done.stderr
    assert is_noted == (each_engine.engine in IN_PROCESS and each_engine.engine != BARE)


def test_a_runtime_refuses_the_guest_what_it_still_needs_itself(in_process):
    script = calling(*[("getpid",)] * 40) + "; echo x > made; cat made"
    done = in_process.run(script, "--deny-syscall", "getpid", "--deny-syscall", "sendmsg")
    assert (results(done.stdout), done.stdout[-2:]) == (["EPERM"] * 40, "x\n")


def test_what_cannot_be_denied_is_refused_with_the_reason(kernel):
    said = kernel.run("true", "--deny-syscall", "sendmsg", status=125).stderr
    assert "the kernel engine needs sendmsg to start commands" in said
    assert "no program can go" in kernel.run("true", "--deny-syscall", "exit", status=125).stderr


def test_the_launcher_needs_no_other_calls_than_those_listed(kernel):
    silent = program(kernel, "integration/denials/programs/silent.c", "-static", "-nostartfiles")
    spared = {*LAUNCHER_CALLS, "exit", "exit_group", "rt_sigreturn", "restart_syscall"}
    flags = [f"--deny-syscall={name}" for name in abi.SYSCALLS if name not in spared]
    kernel.call([*kernel.launcher("--name", "once", *flags), silent], status=7)
    served = kernel.serve(*flags)
    kernel.chimera("exec", served.id, silent, status=7)
    assert events(kernel, "once", "denied") == events(kernel, served.id, "denied") == []


def test_the_runtimes_own_calls_are_listed():
    table = (RUNTIME / "table.inc").read_text()
    used = set(re.findall(r"(?:GUARDED|HANDLED|IN_CONTEXT|SWITCHED|TRANSLATED)\((\w+)", table))
    used.update(re.findall(r"REMAPPING\((\w+), (?!FORWARD)", table))
    for source in RUNTIME.rglob("*.[chS]"):
        if source.name != "numbers.h":
            used.update(re.findall(r"(?:\bsys\(\s*|\bNR_)(\w+)", source.read_text()))
    shelfs = {"clock_gettime", "memfd_create"}  # There is no shelf when any call is denied.
    assert used - {"name", *shelfs} == RUNTIME_CALLS.union(NETWORK_CALLS)


def test_the_summary_gives_the_flag_and_the_flag_works(each_engine):
    script = calling("ptrace", "ptrace", "keyctl")
    done = each_engine.run(script)
    if each_engine.engine == BARE:
        assert "denied the system calls keyctl, ptrace 3 times; no option" in done.stderr
        refused = each_engine.run(script, "--allow-syscall", "ptrace", status=125)
        assert "it would defeat the translator" in refused.stderr
        return
    assert "the system call ptrace 2 times; `--allow-syscall ptrace` allows it" in done.stderr
    assert "denied the system call keyctl once; no option allows that" in done.stderr
    allowed = each_engine.run(script, "--allow-syscall", "ptrace")
    assert results(allowed.stdout) == ["ESRCH", "ESRCH", "EPERM"]


@pytest.mark.parametrize("name", ["mount", "keyctl", "io_uring_setup", "ioctl", "socket"])
def test_a_refusal_that_a_promise_needs_cannot_be_lifted(scratch, name):
    done = scratch.run("echo ran", "--allow-syscall", name, status=125)
    assert f"--allow-syscall {name} is refused, since" in done.stderr
    assert (done.stdout, scratch.workspaces()) == ("", [])


def test_gdb_works_and_cannot_attach_to_init(kernel):
    gdb = f"{need('gdb')} -nx -q -batch"
    script = f"{gdb} -ex run --args /bin/sh -c 'exit 3'; {calling(('ptrace', 16, 1))}"
    done = kernel.run(script, "--allow-syscall", "ptrace")
    assert "exited with code 03" in done.stdout
    assert results(done.stdout) == ["EPERM"]


@pytest.mark.core
@pytest.mark.parametrize("each_engine", [e for e in ENGINES if e != BARE], indirect=True)
def test_with_ptrace_a_host_process_stays_out_of_reach(each_engine):
    host = each_engine.spawn(["sleep", "600"])
    seize = ("ptrace", 0x4206, host.pid, 0, 0)
    done = each_engine.run(calling(seize), "--allow-syscall", "ptrace")
    assert results(done.stdout) in (["EPERM"], ["ESRCH"])
    assert "denied" not in done.stderr


def test_namespaces_can_be_allowed_but_never_one_for_mounts(kernel):
    user, mounts = ("unshare", abi.CLONE_NEWUSER), ("unshare", abi.CLONE_NEWNS)
    done = kernel.run(calling(user, mounts), "--allow-syscall", "unshare")
    assert results(done.stdout) == ["OK", "EPERM"]
    assert "the system call unshare once; no option allows that" in done.stderr


@pytest.mark.core
def test_kill_ends_every_guest_at_once_and_keeps_the_work(each_engine):
    script = f"echo x > before; {calling('keyctl')} || true; echo x > after"
    done = each_engine.run(script, "--on-deny", "kill", status=137)
    assert "killed the sandbox for the system call keyctl, as --on-deny kill says" in done.stderr
    assert (done.stdout, each_engine.diff(done.id)) == ("", ["A before"])


def test_kill_spares_a_program_that_tries_io_uring_unless_that_is_named(scratch):
    script, flags = calling("io_uring_setup"), ("--on-deny", "kill")
    assert results(scratch.run(script, *flags).stdout) == ["EPERM"]
    scratch.run(script, *flags, "--deny-syscall", "io_uring_setup", status=137)


def test_kill_is_reported_to_the_client_of_a_warm_sandbox(scratch):
    served = scratch.serve("--on-deny", "kill")
    assert "killed the sandbox" in scratch.exec(served, calling("keyctl"), status=137).stderr
    served.wait()


def test_strict_refuses_what_only_the_runtime_enforces(in_process):
    done = in_process.run("true", "--strict", "--deny-syscall", "mkdirat", status=125)
    assert "only the runtime enforces --deny-syscall mkdirat" in done.stderr


def test_without_the_listener_nothing_is_asked_or_killed_in_silence(scratch):
    new_listener = 8
    outer = [*filters.under({}, new_listener), CHIMERA, "run", "--rm"]
    done = scratch.call([*outer, "--on-deny", "kill", "true"], status=125)
    assert "--on-deny kill needs the one seccomp listener" in done.stderr
    done = scratch.call([*outer, "--deny-syscall", "getitimer", "sh", "-c", calling("getitimer")])
    assert results(done.stdout) == ["EPERM"]
