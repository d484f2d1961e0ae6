"""What a command inherits, and how it ends."""

import os
import shlex
import signal

import pytest

from support.scratch import NATIVE, NO_WALLS, eventually, python


def through_shell(scratch, script, **options):
    """`RUN` in the script stands for the words that start a sandbox."""
    return scratch.host(script.replace("RUN", shlex.join(scratch.launcher("--rm"))), **options)


@pytest.mark.parametrize("status", [0, 1, 42, 255])
def test_exit_status(engine_or_native, status):
    engine_or_native.run(f"exit {status}", status=status)


@pytest.mark.parametrize("name", ["TERM", "KILL", "SEGV", "INT", "PIPE"])
def test_death_by_a_signal(engine_or_native, name):
    done = through_shell(engine_or_native, f"ulimit -c 0; RUN sh -c 'kill -{name} $$' || echo $?")
    assert int(done.stdout) == 128 + signal.Signals[f"SIG{name}"]


@pytest.mark.parametrize(
    ("program", "status"),
    [("no-such-program", 127), ("./missing", 127), ("./plain", 126), ("./folder", 126)],
)
def test_a_program_that_cannot_run(engine_or_native, program, status):
    engine_or_native.write({"plain": "text", "folder/file": ""})
    assert through_shell(engine_or_native, f"RUN {program} || echo $?").stdout == f"{status}\n"


def test_a_script_without_an_interpreter_line(engine_or_native):
    assert (
        through_shell(engine_or_native, "echo 'echo ran' > s; chmod +x s; RUN ./s").stdout
        == "ran\n"
    )


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "QUIT", "USR1", "USR2"])
def test_a_signal_reaches_the_command(engine_or_native, name):
    code = f"""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIG{name}])
        print("ready", flush=True)
        raise SystemExit(signal.sigwait([signal.SIG{name}]))
    """
    process = engine_or_native.spawn([*engine_or_native.launcher(), *shlex.split(python(code))])
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert process.wait() == signal.Signals[f"SIG{name}"]


@pytest.mark.core
def test_identity_limits_and_signal_dispositions_are_inherited(engine_or_native):
    look = "id -u; id -g; pwd; umask; ulimit -n; nice; hostname; trap -p; echo $HOME $PATH"
    look += "; grep -E '^Sig(Blk|Ign)' /proc/self/status"
    script = f"umask 027; ulimit -n 500; trap '' HUP; nice -n 3 RUN bash -c {shlex.quote(look)}"
    *native, ignored = engine_or_native.host(script.replace("RUN", "")).stdout.split()
    *inside, ignored_inside = through_shell(engine_or_native, script).stdout.split()
    assert inside == native
    private = 0b11 << 31  # glibc's two, which whatever started the tests may have left ignored
    assert int(ignored_inside, 16) in (int(ignored, 16), int(ignored, 16) & ~private)


@pytest.mark.core
def test_permissions_are_the_users(engine_or_native):
    engine_or_native.write({"read-only": "", "closed": ""})
    engine_or_native.host("chmod 444 read-only; chmod 0 closed")
    code = """
        import os
        for path, flags in [("read-only", os.O_WRONLY), ("closed", 0), ("/etc/passwd", os.O_RDWR)]:
            try:
                os.open(path, flags)
            except OSError:
                print("refused")
        print([os.access(path, os.W_OK) for path in ("/", "/usr", "/etc", "/var", "/tmp", ".")])
    """
    expected = "refused\n" * 3 + "[False, False, False, False, True, True]\n"
    assert engine_or_native.run(python(code)).stdout == expected


def test_streams_stay_apart_and_binary(engine_or_native):
    data = os.urandom(300_000)
    engine_or_native.write({"in": data})
    through_shell(engine_or_native, "cat in | RUN sh -c 'cat; echo error >&2' 2> err | cat > out")
    assert (engine_or_native.project / "out").read_bytes() == data
    assert (engine_or_native.project / "err").read_text().removeprefix(NO_WALLS) == "error\n"


@pytest.mark.core
def test_redirected_files_and_their_offsets(engine_or_native):
    engine_or_native.write({"in": "1\n2\n3\n", "out": "0\n"})
    through_shell(
        engine_or_native, "{ read a; RUN sh -c 'read b; echo $b >> /dev/stdout'; cat; } <in >>out"
    )
    assert (engine_or_native.project / "out").read_text() == "0\n2\n3\n"


def test_process_substitution(engine_or_native):
    script = "RUN cat <(echo one) <(echo two); RUN sh -c 'echo three > $0' >(cat); wait $!"
    assert through_shell(engine_or_native, script).stdout == "one\ntwo\nthree\n"


def test_named_pipes(engine_or_native):
    """The writer has gone before the reader starts, which must still see the end."""
    read = python(
        "import os, select\n"
        "while select.select([0], [], []) and (got := os.read(0, 9)): os.write(1, got)"
    )
    script = f"""
        mkfifo in out; echo one > in & exec 3< in; wait; RUN {read} <&3
        RUN sh -c 'echo two > /dev/stdout' > out & cat out
    """
    assert through_shell(engine_or_native, script).stdout == "one\ntwo\n"


def test_here_documents(engine_or_native):
    script = "RUN cat <<< small; RUN wc -c <<< $(printf %100000s x | tr ' ' x)"
    assert through_shell(engine_or_native, script).stdout == "small\n100001\n"


def test_a_reader_that_leaves_ends_the_writer_quietly(engine_or_native):
    done = through_shell(engine_or_native, "RUN yes | head -1; echo ${PIPESTATUS[0]}")
    assert (done.stdout, done.stderr) == ("y\n141\n", "")


def test_a_stdin_that_stays_open_holds_nothing_up(engine_or_native):
    process = engine_or_native.spawn([*engine_or_native.launcher(), "echo", "done"])
    assert (process.wait(), process.stdout.read()) == (0, "done\n")


def test_closed_standard_streams(engine_or_native):
    through_shell(engine_or_native, "RUN sh -c 'exit 7' <&- >&- 2>&-", status=7)


def test_orphans_are_reaped(each_engine):
    each_engine.run("pid=$(sh -c 'true & echo $!'); while kill -0 $pid; do sleep 0.01; done")


def test_devices_and_new_terminals(engine_or_native):
    code = """
        import os, pty
        assert open("/dev/zero", "rb").read(2) == bytes(2) and open("/dev/urandom", "rb").read(1)
        open("/dev/null", "w").write("x")
        leader, follower = pty.openpty()
        os.write(os.open(os.ttyname(follower), os.O_WRONLY | os.O_NOCTTY), b"echo")
        print(os.read(leader, 4).decode())
    """
    assert engine_or_native.run(python(code)).stdout == "echo\n"


@pytest.mark.core
def test_the_guest_sees_what_the_host_edits_meanwhile(engine_or_native):
    engine_or_native.write(
        {"edited": "old", "replaced": "old", "deleted": "old", "sub/replaced": "old"}
    )
    guest = engine_or_native.start()
    look = "grep -r . . | sort; test ! -e added || echo found"
    guest.ask(look)

    engine_or_native.host("""
        printf new > edited; rm deleted; printf new > added; mkdir made; printf new > made/file
        for file in replaced sub/replaced; do printf new > draft; mv draft $file; done
    """)
    eventually(lambda: guest.ask(look, None) == engine_or_native.host(look).stdout, "the edits")
    engine_or_native.host("printf newer > draft; mv draft made/file")
    eventually(lambda: guest.ask("cat made/file", None) == "newer", "the edit in a new directory")

    guest.finish()
    assert engine_or_native.engine == NATIVE or engine_or_native.diff(guest.id) == []
