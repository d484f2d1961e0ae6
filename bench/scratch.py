"""The directory that a benchmark works in, and the projects that it makes there."""

import os
import shutil
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from unittest import mock

from bench import packages
from chimera.linux import dirfd

FILES, CHECKED_OUT = 5000, 50_000
NEEDLE, NEEDLE_EVERY = "needle", 50
C_UNITS, C_FUNCTIONS = 24, 8
NUMBERS = 3_000_000

_FILES_IN_A_DIRECTORY = 25
_MAKEFILE = """\
program: $(patsubst %.c,%.o,$(wildcard *.c))
\t$(CC) -o $@ $^
%.o: %.c
\t$(CC) -O2 -c -o $@ $<
"""
_CALLER = """\
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int made = 0;
    for (int left = atoi(argv[1]); left > 0; left--)
        made += getppid() >= 0;
    printf("%d\\n", made);
}
"""


class Scratch:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.area = root / "area"
        """All that a workload writes to. The peers make this directory copy-on-write."""
        self.temporary = self._directory("tmp")

    def _directory(self, name: str) -> Path:
        directory = self.area / name
        directory.mkdir(parents=True)
        return directory

    @cached_property
    def small(self) -> Path:
        """A git project of one file."""
        project = self._directory("small")
        (project / "README").write_text("A small project.\n")
        return _commit(project)

    @cached_property
    def large(self) -> Path:
        """A git project of FILES files, of about 1 kB each."""
        project = self._directory("large")
        for number in range(FILES):
            name, text = _source(number)
            file = project / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        return _commit(project)

    @cached_property
    def repository(self) -> Path:
        """A bare git repository whose one commit has CHECKED_OUT such files."""
        path = self.root / "huge.git"
        git(self.root, "init", "-q", "--bare", "--initial-branch=main", path.name)
        stream = ["commit refs/heads/main\ncommitter bench <> 0 +0000\ndata 0\n"]
        for name, text in map(_source, range(CHECKED_OUT)):
            stream.append(f"M 644 inline {name}\ndata {len(text)}\n{text}")
        load = ["git", "fast-import", "--quiet"]
        subprocess.run(load, cwd=path, input="".join(stream), text=True, check=True)
        return path

    @cached_property
    def node_project(self) -> Path:
        """A git project with a lock file, and npm's cache of all that it names."""
        return _commit(Path(shutil.copytree(packages.NPM.directory(), self.area / "node")))

    @cached_property
    def archive(self) -> Path:
        """A tar file of the large project's sources, which unpacks to `unpacked`."""
        path = self.root / "sources.tar"
        with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
            archive.add(self.large / "src", "unpacked")
        return path

    @cached_property
    def numbers(self) -> Path:
        """A file of NUMBERS lines."""
        path = self.root / "numbers"
        path.write_text("".join(f"{number}\n" for number in range(NUMBERS)))
        return path

    @cached_property
    def caller(self) -> Path:
        """A program that calls getppid as often as its argument says, and prints how often."""
        path = self.root / "caller"
        subprocess.run(["cc", "-O1", "-xc", "-o", path, "-"], input=_CALLER, text=True, check=True)
        return path

    @cached_property
    def c_program(self) -> Path:
        """A git project whose program prints how many of its functions ran."""
        project = self._directory("c")
        (project / "Makefile").write_text(_MAKEFILE)
        headers = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "string"))
        names = []
        for unit in range(C_UNITS):
            own = [f"count_{unit}_{number}" for number in range(C_FUNCTIONS)]
            (project / f"unit{unit}.c").write_text(headers + "".join(map(_c_function, own)))
            names += own
        declarations = "".join(f"int {name}(int);\n" for name in names)
        calls = " + ".join(f"{name}(9)" for name in names)
        main = f'int main(void) {{ printf("%d\\n", {calls}); }}\n'
        (project / "main.c").write_text(headers + declarations + main)
        return _commit(project)


def _source(number: int) -> tuple[str, str]:
    """The name and text of a file of a large project."""
    directory = number // _FILES_IN_A_DIRECTORY
    lines = [f"line {line} of file {number} in a large project\n" for line in range(25)]
    text = "".join(lines) + f"{NEEDLE}\n" * (number % NEEDLE_EVERY == 0)
    return f"src/part{directory // 10}/unit{directory}/file{number}.txt", text


def _c_function(name: str) -> str:
    return f"""
int {name}(int rounds) {{
    char text[64];
    size_t length = 0;
    for (int i = 0; i < rounds; i++) {{
        snprintf(text, sizeof text, "{name} %d", i * rounds);
        length += strlen(text) + strtoul(strchr(text, ' '), NULL, 10);
    }}
    return length > 0;
}}
"""


def git(project: Path, *words: str) -> str:
    identity = ("-c", "user.name=bench", "-c", "user.email=bench@example.invalid")
    command = ["git", "-c", "gc.auto=0", "-c", "maintenance.auto=false", *identity, *words]
    return subprocess.run(command, cwd=project, check=True, capture_output=True, text=True).stdout


def _commit(project: Path) -> Path:
    # Git reads a file again at every status if it is no older than the index.
    earlier = time.time() - 60
    for path in project.rglob("*"):
        os.utime(path, (earlier, earlier))
    git(project, "init", "-q")
    git(project, "add", ".")
    git(project, "commit", "-qm", "Start")
    clean(project)  # Git does not know of empty directories.
    return project


def clean(project: Path) -> list[str]:
    """Remove all that is not committed, and return the names. `git clean` takes much longer."""
    strays = git(project, "ls-files", "--others", "--directory", "-z").split("\0")[:-1]
    with dirfd.DirCache(bytes(project)) as top:
        for name in strays:
            dirfd.remove_tree(*top.locate(b"/" + os.fsencode(name.rstrip("/"))))
    return strays


def state_directory(path: Path) -> AbstractContextManager[object]:
    return mock.patch.dict(os.environ, CHIMERA_HOME=str(path))


@contextmanager
def directory() -> Iterator[Path]:
    """Below $TMPDIR, or else /var/tmp: /tmp is often in memory, and projects are on disks."""
    parent = os.environ.get("TMPDIR", "/var/tmp")
    root = Path(tempfile.mkdtemp(prefix="chimera-bench-", dir=parent)).resolve()
    try:
        yield root
    finally:
        # A workspace holds read-only directories, which shutil.rmtree cannot empty.
        with dirfd.DirCache(bytes(root.parent)) as above:
            dirfd.remove_tree(*above.locate(b"/" + os.fsencode(root.name)))


@contextmanager
def made() -> Iterator[Scratch]:
    with directory() as root:
        scratch = Scratch(root)
        variables = {
            "TMPDIR": str(scratch.temporary),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "PIP_CONFIG_FILE": os.devnull,
            "LC_ALL": "C",
        }
        with mock.patch.dict(os.environ, variables), state_directory(scratch.root / "state"):
            # An outer make would lend its job slots, and a git hook its repository.
            for name in ("MAKEFLAGS", "MFLAGS", "MAKELEVEL", "GIT_DIR", "GIT_INDEX_FILE"):
                os.environ.pop(name, None)
            yield scratch
