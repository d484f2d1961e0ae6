"""A scratch home with a project in it, and ways to run things there."""

import contextlib
import functools
import hashlib
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

from support import filters, fork_server

RESTRICTED = "restricted"
"""The dispatch engine, on a host that refuses namespaces."""
BARE = "bare"
"""The translate engine, on a host that refuses every wall, ptrace and Syscall User Dispatch."""
TRANSLATING = ["translate", BARE] if os.uname().machine == "x86_64" else []
IN_PROCESS = ["dispatch", RESTRICTED, *TRANSLATING] if TRANSLATING else []
NO_NAMESPACES = (RESTRICTED, BARE)
NO_WALLS = (
    "chimera: this host has no Landlock or seccomp, so the translator stands in: "
    "that stops accidents, but may not stop hostile code\n"
)
ENGINES = ["kernel", *IN_PROCESS]
SERVED = [f"exec-{engine}" for engine in ENGINES if engine in ("kernel", RESTRICTED)]
"""Through `chimera exec`, in a sandbox that is up already."""
NATIVE = "native"
CHIMERA = str(Path(sys.executable).parent / "chimera")
_REFUSED = """\
refused() {
    local status=0
    "$@" || status=$?
    case $status in 0 | 127) echo "not refused (status $status): $*" >&2; exit 99 ;; esac
}
"""
# A clone is usually called chimera too, so that name alone does not mean the package.
_OWN_TRACEBACK = re.compile(r'File "[^"]*(-packages|/src)/chimera/')


def _with_functions(script):
    """Scripts can use `refused COMMAND`, which ends them unless the command exists and fails."""
    return _REFUSED + script if "refused " in script else script


def need(tool):
    """The path of a program that the test needs. CI installs them all, so there it must exist."""
    path = shutil.which(tool, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed")
    return path


def python(code, *arguments):
    """A shell command that runs Python code."""
    words = [sys.executable, "-S", "-c", textwrap.dedent(code), *map(str, arguments)]
    return shlex.join(words)


def program(scratch, source, *flags):
    """Compile one of the tests' C programs into the scratch host. Returns its path."""
    built = scratch.root / Path(source).stem
    built.write_bytes(_compiled(Path(__file__).parents[1] / source, flags))
    built.chmod(0o755)
    return built


@functools.cache
def _compiled(source, flags):
    with tempfile.TemporaryDirectory() as directory:
        built = Path(directory, source.stem)
        subprocess.run([need("cc"), "-O1", "-pthread", *flags, "-o", built, source], check=True)
        return built.read_bytes()


def eventually(condition, what="the condition"):
    """Wait for what must come. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} never came about"
        time.sleep(0.02)
    return result


def snapshot(root, *, times=True, skip=()):
    """Everything about a tree that Chimera promises to keep, by relative path."""
    found = {}
    pending = [os.fsencode(root)]
    skipped = set(map(os.fsencode, skip))
    while pending:
        for entry in list(os.scandir(pending.pop())):
            if entry.path in skipped:
                continue
            status = entry.stat(follow_symlinks=False)
            facts = {"mode": stat.filemode(status.st_mode), "owner": status[4:6]}
            if entry.is_symlink():
                facts["target"] = os.readlink(entry.path)
            elif os.access(entry.path, os.R_OK):
                names = os.listxattr(entry.path)
                facts["xattrs"] = {name: os.getxattr(entry.path, name) for name in names}
                if entry.is_dir():
                    pending.append(entry.path)
                elif entry.is_file():
                    with open(entry.path, "rb") as file:
                        facts["content"] = hashlib.file_digest(file, "sha256").hexdigest()
            if times:
                facts["mtime"] = status.st_mtime_ns
            found[os.fsdecode(os.path.relpath(entry.path, os.fsencode(root)))] = facts
    return found


def _call(argv, env, options):
    if "input" not in options:
        options = {"stdin": subprocess.DEVNULL, **options}
    return subprocess.run(
        argv, env=env, capture_output=True, encoding="utf-8", errors="surrogateescape", **options
    )


class ScratchHost:
    """A home, a project and a state directory of one test's own, and the engine that it uses."""

    def __init__(self, root, engine="auto", forked_commands=()):
        self.root = Path(root).resolve()
        self.engine = engine
        self.forked_commands = forked_commands
        """The `chimera` commands that `call` may leave to `support.fork_server`."""
        self.prefix = []
        """What every program is started through, to put it on another kind of host."""
        self.cleanup = contextlib.ExitStack()
        self.home = self.root / "home"
        self.project = self.home / "project"
        self.state = self.home / ".local/state/chimera"
        self.project.mkdir(parents=True)
        self.state.mkdir(parents=True)
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            "SHELL": "/bin/bash",
            "GIT_CONFIG_NOSYSTEM": "1",
            **{f"GIT_{who}_NAME": "Test" for who in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{who}_EMAIL": "test@example.test" for who in ("AUTHOR", "COMMITTER")},
        }

    def write(self, files):
        """Make files in the project, from a mapping of relative paths to text or bytes."""
        for name, content in files.items():
            path = self.project / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def snapshot(self, **options):
        """All of the scratch host but Chimera's state directory."""
        return snapshot(self.root, skip=[self.state], **options)

    def call(self, argv, *, status=0, env=None, **options):
        """Run a program on the host. `status` is what it must exit with, unless None."""
        options = {"cwd": self.project, "timeout": 150, **options}
        argv = [os.fspath(word) for word in (*self.prefix, *argv)]
        env = {**self.env, **(env or {})}
        done = self._call_forked(argv, env, options) or _call(argv, env, options)
        if self.engine == BARE:
            done.stderr = done.stderr.replace(NO_WALLS, "", 1)
        assert not _OWN_TRACEBACK.search(done.stderr), done.stderr
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        return done

    def _call_forked(self, argv, env, options):
        command, _ = fork_server.without_filter(argv)
        is_allowed = command[:2] in ([CHIMERA, name] for name in self.forked_commands)
        if is_allowed and options.keys() == {"cwd", "timeout"} and fork_server.can_run(env):
            return fork_server.run(argv, env=env, **options)
        return None

    def host(self, script, **options):
        return self.call(["bash", "-ec", _with_functions(script)], **options)

    def chimera(self, *arguments, **options):
        return self.call([CHIMERA, *arguments], **options)

    def launcher(self, *flags):
        """The words that go before a command to run it in this host's engine, or natively."""
        if self.engine == NATIVE:
            return []
        if self.engine == RESTRICTED:
            return [*filters.no_namespaces(), CHIMERA, "run", *map(os.fspath, flags)]
        if self.engine == BARE:
            return [*filters.no_features(), CHIMERA, "run", *map(os.fspath, flags)]
        return [CHIMERA, "run", "--engine", self.engine, *map(os.fspath, flags)]

    def server(self, *flags):
        """The words that start a sandbox that stays, in this host's engine."""
        words = self.launcher(*flags)
        words[words.index(CHIMERA) + 1] = "serve"
        return words

    def serve(self, *flags):
        """Start a sandbox that stays until the test ends. The result is its process, with `id`."""
        process = self.spawn(self.server(*flags))
        process.id = process.stdout.readline().strip()
        assert process.id, process.stderr.read()
        self.cleanup.callback(lambda: (process.terminate(), process.wait()))
        return process

    def exec(self, sandbox, script, *flags, **options):
        return self.chimera(
            "exec", *flags, sandbox.id, "bash", "-ec", _with_functions(script), **options
        )

    def refuses_nested_grant(self, *flags):
        """Only mounts can keep a path inside --rw hidden or read-only. Others must say so."""
        if self.engine not in IN_PROCESS:
            return False
        before = self.snapshot()
        assert "only the kernel engine can keep" in self.run("touch ran", *flags, status=125).stderr
        assert self.snapshot() == before
        return True

    def run(self, script, *flags, **options):
        """Run a shell script in a sandbox. The result's `id` is its workspace, if that is kept."""
        done = self.call(
            [*self.launcher(*flags), "bash", "-ec", _with_functions(script)], **options
        )
        _, kept, rest = done.stderr.rpartition("\n  chimera run -w ")
        done.id = rest[:8] if kept else None
        return done

    def spawn(self, argv, **options):
        """Start a program on the host, with pipes. It is killed when the test ends."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"cwd": self.project, "env": self.env, "text": True, **pipes, **options}
        process = self.cleanup.enter_context(subprocess.Popen([*self.prefix, *argv], **options))
        self.cleanup.callback(process.kill)
        return process

    def start(self, *flags):
        """A sandbox that stays up, to be given one script after another."""
        return Guest(self.spawn([*self.launcher(*flags), "bash"]))

    def workspaces(self):
        return sorted(path.name for path in self.state.glob("workspaces/*"))

    def diff(self, workspace, *arguments):
        """The lines of `workspace diff`, with paths in the project made relative."""
        listing = self.chimera("workspace", "diff", workspace, *arguments).stdout
        return listing.replace(f"{self.project}/", "").splitlines()

    def apply(self, workspace, *arguments, **options):
        return self.chimera("workspace", "apply", workspace, *arguments, **options)


class ServedHost(ScratchHost):
    """Its commands go to a sandbox that is up already."""

    def launcher(self, *flags):
        if "--name" in flags:
            return super().launcher(*flags)
        return [CHIMERA, "exec", self.serve("--name", "served", *flags).id]


class Guest:
    """A shell that reads its scripts from a pipe."""

    def __init__(self, process):
        self.process = process
        self.id = self.ask("echo $CHIMERA_WORKSPACE").strip()

    def tell(self, script):
        self.process.stdin.write(script + "\n")
        self.process.stdin.flush()

    def ask(self, script, status=0):
        """What the script prints on both streams. `status` is as for `ScratchHost.call`."""
        self.tell(
            f"(set -e\n{_with_functions(script)}\n) 2>&1 </dev/null; printf '\\n--status %d\\n' $?"
        )
        output = ""
        while not (line := self.process.stdout.readline()).startswith("--status "):
            assert line, f"the shell ended: {output}{self.process.stderr.read()}"
            output += line
        assert status in (None, int(line.split()[1])), (line, output)
        return output[:-1]

    def finish(self):
        """Returns what Chimera said."""
        _, said = self.process.communicate("exit 0\n")
        assert self.process.returncode == 0, said
        return said
