"""Works out what a guest is shown of homes and drives: the project, and what its tools need.

Only what the user wrote counts: options, variables and the files in home. A guest can write in the
project and below --rw, so no symlink there is followed, and no file there is read.
"""

import os
import stat
import sys
from collections.abc import Container, Mapping
from typing import NamedTuple

from chimera import paths
from chimera.linux import dirfd, mounts
from chimera.policy.options import Policy
from chimera.policy.visibility import homes, host_files, project, ssh, tool_paths
from chimera.policy.visibility.closed import Visibility

MAX_SHOWN = 2000
_MAX_LINKS = 40
_MAX_SETTINGS_ENTRIES = 400
_MAX_PROGRAMS = 5000
_MAX_INCLUDES = 50
_MAX_WRAPPER_SIZE = 2048
# The distribution's own, whose symlinks are many and never lead into a home.
_PACKAGED = (b"/usr/bin", b"/usr/sbin", b"/bin", b"/sbin", b"/nix/store", b"/gnu/store")
_PACKAGE = os.fsencode(os.path.abspath(__file__)).rsplit(b"/", 3)[0]


class RunContext(NamedTuple):
    """What a run is for."""

    project: bytes
    cwd: bytes
    home: bytes
    variables: Mapping[bytes, bytes]
    program: bytes = b""
    typed: tuple[bytes, ...] = ()
    """The words of a command that the user typed. Any of them may be a path."""
    included: tuple[bytes, ...] = ()
    """The files that the user's settings source or include."""
    needed: tuple[bytes, ...] = ()
    """What the policy's agent needs."""


def find(policy: Policy, context: RunContext, table: dict[bytes, mounts.Mount]) -> Visibility:
    private = homes.private(table)
    granted = {*policy.show, *policy.sources("rw")}
    private = {directory for directory in private if not paths.enclosing(directory, granted)}
    own = (context.project, *project.repository(context.project, context.home))
    finder = _ShownPaths(private, context, writable={*own, *policy.sources("rw")})
    finder.shown.update(own, granted, _granted(policy, private))
    finder.add_tools(dict(context.variables) | _assigned(policy))
    for path in context.needed:
        finder.add_settings(path)
    for path in context.included:
        finder.add(path)
    for word in context.typed:
        finder.add_typed(word)
    for path in (*policy.tmpfs, *(dest for _, _, dest in policy.mapped)):
        finder.add_mount_point(path)
    finder.shown.discard(os.path.realpath(homes.ALL_HOMES))  # Only --show and --rw open that.
    found = Visibility.of(private, finder.shown, finder.kept)
    return Visibility(found.closed, found.shown, finder.installations)


def _granted(policy: Policy, private: set[bytes]) -> list[bytes]:
    """The paths that options name. `--ro ~` is a restriction, and opens nothing."""
    named = [*policy.only, *policy.cow, *policy.socket, *(src for _, src, _ in policy.mapped)]
    named += [path for path in (*policy.ro, *policy.allow_exec) if path not in private]
    named += [policy.rootfs] if policy.rootfs else []
    return [path for path in named if path not in policy.imported]


def _assigned(policy: Policy) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in policy.env)
    return {name: value for name, is_assigned, value in entries if is_assigned}


class _ShownPaths:
    """Collects the paths to show, following only the symlinks that no guest can have made."""

    def __init__(self, private: set[bytes], context: RunContext, writable: set[bytes]) -> None:
        self.shown: set[bytes] = set()
        self.kept: set[bytes] = set()
        self.installations: set[bytes] = set()
        self._private, self._context = private, context
        # A project such as `/` holds the homes, but no guest of its can write in those.
        self._writable = {path for path in writable if not paths.within(context.home, path)}
        self._known: dict[bytes, tuple[bytes, int] | None] = {b"": (paths.ROOT, stat.S_IFDIR)}
        self._shared: set[bytes] = set()
        self._program_directories: set[bytes] = set()
        self._visited: set[bytes] = set()

    def _resolve(self, path: bytes, links: int = 0) -> tuple[bytes, int] | None:
        """The real path and its type, or None. The symlinks on the way are shown."""
        path = path.rstrip(b"/")
        if path not in self._known:
            above, _, name = path.rpartition(b"/")
            directory = self._resolve(above, links)
            if directory and stat.S_ISDIR(directory[1]):
                self._known[path] = self._step(directory[0], name, links)
            else:
                self._known[path] = None
        return self._known[path]

    def _step(self, directory: bytes, name: bytes, links: int) -> tuple[bytes, int] | None:
        if name in (b".", b".."):
            if name == b"..":
                self.kept.add(directory)
            return directory if name == b"." else paths.parent(directory), stat.S_IFDIR
        path = paths.join(directory, name)
        try:
            mode = os.lstat(path).st_mode
            if not stat.S_ISLNK(mode):
                return path, mode
            if links == _MAX_LINKS or paths.enclosing(directory, self._writable):
                return None
            target = os.path.join(directory, os.readlink(path))
        except (OSError, ValueError):
            return None
        self.shown.add(path)
        return self._resolve(target, links + 1)

    def _real(self, path: bytes) -> bytes | None:
        is_sound = path.startswith(b"/") and path.count(b"/") < 200
        found = self._resolve(path) if is_sound else None
        return found[0] if found else None

    def _is_shared(self, path: bytes) -> bool:
        """Whether it holds much more than one tool's files."""
        top = paths.enclosing(path, self._private)
        if top is None or path in self._shared:
            return top is not None
        rest = paths.relative(path, top)
        if top == homes.ALL_HOMES:  # another user's
            rest = rest.partition(b"/")[2]
        return not rest or rest in tool_paths.SHARED or paths.within(self._context.home, path)

    def add(self, path: bytes) -> bytes | None:
        """Show one thing that a tool needs. Returns its real path, if that is now shown."""
        real = self._real(path)
        if real is None or self._is_shared(real) or len(self.shown) >= MAX_SHOWN:
            return None
        if paths.enclosing(real, self._private):
            self.shown.add(real)
        return real

    def add_tools(self, variables: Mapping[bytes, bytes]) -> None:
        home = self._context.home
        for name in (b"HOME", b"PWD"):  # for the symlinks by which the user knows these
            self._real(variables.get(name, b""))
        bases = {tool_paths.HOME: [home]}
        for base in (tool_paths.CONFIG, tool_paths.CACHE, tool_paths.DATA, tool_paths.STATE):
            given = (paths.join(home, base[1]), variables.get(base[0], b""))
            bases[base] = list({real for real in map(self._real, given) if real})
            self._shared.update(bases[base])
        self.kept |= self._shared
        for table, add in (
            (tool_paths.TOOLCHAINS, self.add),
            (tool_paths.SETTINGS, self.add_settings),
        ):
            for base, names in table.items():
                for directory in bases[base]:
                    for path in host_files.present(directory, host_files.words(names)):
                        add(path)
        for places, variable, keys in tool_paths.PATH_KEYS:
            files = [paths.join(top, name) for base, name in places for top in bases[base]]
            self._add_named_in([*files, variables.get(variable, b"")], keys.split())
        self._add_ssh_settings(home)
        self._add_named_by(variables)
        for path in (*tool_paths.SYSTEM_LINKS, _PACKAGE):
            self.add(path)
        search_path = variables.get(b"PATH", b"").split(b":")
        for directory in (*search_path, paths.join(home, b".local/bin")):
            self._add_program_directory(directory)
        self._add_program(os.fsencode(sys.executable))
        self.add(os.fsencode(sys.base_prefix))
        if b"/" in self._context.program:
            self._add_program(os.path.join(self._context.cwd, self._context.program))

    def _add_named_by(self, variables: Mapping[bytes, bytes]) -> None:
        for name in tool_paths.PATH_VARIABLES.intersection(variables):
            for path in variables[name].split(b":"):
                self.add(path)
        for name, parts in tool_paths.PARTS_OF.items():
            for path in filter(None, variables.get(name, b"").split(b":")):
                for part in parts:
                    self.add(paths.join(path, part))
        for name in tool_paths.PROGRAM_VARIABLES:
            self._add_program(variables.get(name, b"").partition(b" ")[0])

    def add_settings(self, path: bytes) -> None:
        """A dotfile manager makes a symlink of a directory, or of each file in it."""
        pending, budget = [self.add(path)], _MAX_SETTINGS_ENTRIES
        for directory in pending:
            if directory is None or budget <= 0 or paths.enclosing(directory, self._writable):
                continue
            entries = dirfd.entries(directory)[:budget]
            budget -= len(entries) + 1
            for entry in entries:
                if entry.is_symlink():
                    pending.append(self.add(entry.path))
                elif entry.is_dir() and entry.name != b".git":
                    pending.append(entry.path)

    def _add_named_in(self, files: list[bytes], keys: list[bytes]) -> None:
        for file in files:
            real = self._real(file)
            if real is None or paths.enclosing(real, self._writable):
                continue
            for key, value in _assignments(host_files.read_start(real), keys):
                path = _expanded(value, self._context.home)
                if key == b"path" and len(files) < _MAX_INCLUDES:  # git's include
                    files.append(path := os.path.join(paths.parent(file), path))
                self.add(path)

    def _add_ssh_settings(self, home: bytes) -> None:
        directory = paths.join(home, b".ssh")
        if self._real(directory):
            included, _ = ssh.configuration(directory + b"/config", home)
            public_keys = [e.path for e in dirfd.entries(directory) if e.name.endswith(b".pub")]
            for path in (*included, *public_keys):
                self.add(path)

    def _add_program_directory(self, given: bytes) -> None:
        """One on the PATH, with the installations of the programs in it."""
        directory = self.add(given)
        if directory is None or directory in self._program_directories:
            return
        self._program_directories.add(directory)
        top = paths.enclosing(directory, self._private)
        if paths.enclosing(directory, (*self._writable, *_PACKAGED)):
            return
        is_installed = self._add_installation(directory)
        if top in tool_paths.DRIVES and not is_installed:
            return  # Under WSL the PATH has Windows's directories, which take seconds to list.
        for entry in dirfd.entries(directory)[:_MAX_PROGRAMS]:
            if entry.is_symlink():
                if not is_installed or _leads_out(entry.path):
                    self._add_program(entry.path)
            elif top and not is_installed:
                self._add_run_by(entry.path)

    def _add_program(self, given: bytes) -> None:
        real = self._real(given)
        if real is None or paths.enclosing(real, (*self._writable, *_PACKAGED)):
            return
        # A virtual environment's interpreter is a symlink to another installation's.
        beside = self._real(os.path.dirname(given))
        if real in self._visited or not os.path.isfile(real):
            if beside:
                self._add_installation(beside)
            return
        self._visited.add(real)
        self.add(real)
        for directory in {beside or real, paths.parent(real)}:
            self._add_installation(directory)
        if paths.enclosing(real, self._private):
            self._add_package(real)
            self._add_run_by(real)

    def _add_package(self, program: bytes) -> None:
        """An npm package needs those beside it, and an unpacked archive its whole directory."""
        top, found, _ = program.partition(b"/node_modules/")
        directory = paths.parent(program)
        if found:
            self.add(top + b"/node_modules")
        elif os.access(program, os.X_OK):
            self._add_if_installation(directory)

    def _add_if_installation(self, directory: bytes) -> bool:
        is_dotted = _is_in_dot_directory(directory, self._context.home)
        if self._is_shared(directory) or not (
            is_dotted or _has(directory, tool_paths.INSTALLATION_MARKS)
        ):
            return False
        is_tools_top = is_dotted and self._is_shared(paths.parent(directory))
        is_mixed = is_tools_top or _has(directory, tool_paths.CHECKOUT_MARKS)
        if is_mixed and not _has(directory, (b"pyvenv.cfg", b"conda-meta")):
            for entry in dirfd.entries(directory)[:_MAX_PROGRAMS]:
                is_code = entry.name.endswith(tool_paths.CODE_ENDINGS)
                is_code = is_code or os.access(entry.path, os.X_OK)
                if entry.name in tool_paths.INSTALLATION_PARTS or (is_code and not entry.is_dir()):
                    self.add(entry.path)
        else:
            self.add(directory)
            self.installations.add(directory)
        return True

    def _add_run_by(self, script: bytes) -> None:
        """Its interpreter, and for a short wrapper the programs that it names."""
        try:
            fd = os.open(script, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                start = os.read(fd, _MAX_WRAPPER_SIZE)
            finally:
                os.close(fd)
        except OSError:
            return
        first, _, rest = start.partition(b"\n")
        if not first.startswith(b"#!") or not (words := first[2:].split()):
            return
        self._add_program(words[0])
        if words[-1].endswith(b"sh") and len(start) < _MAX_WRAPPER_SIZE:
            for word in rest.translate(None, b"\"'").replace(b"\0", b" ").split():
                path = _expanded(word, self._context.home)
                if path.startswith(b"/") and os.access(path, os.X_OK) and os.path.isfile(path):
                    self._add_program(path)

    def _add_installation(self, directory: bytes) -> bool:
        """The one that a directory of programs belongs to. Returns whether there is one."""
        prefix, name = paths.split(directory)
        if prefix in self._visited:
            return True
        if name not in tool_paths.PROGRAM_DIRECTORIES or paths.enclosing(directory, self._writable):
            return False
        if not paths.enclosing(prefix, self._private) or self._is_shared(prefix):
            return self._add_base_python(prefix)
        if not self._add_if_installation(prefix):
            return False
        self._visited.add(prefix)
        self._add_base_python(prefix)
        return True

    def _add_base_python(self, prefix: bytes) -> bool:
        settings = host_files.read_start(paths.join(prefix, b"pyvenv.cfg"))
        self._visited.update([prefix] if settings else ())
        for _, directory in _assignments(settings, (b"home",)):
            if real := self.add(directory):
                self._add_installation(real)
        return bool(settings)

    def add_typed(self, word: bytes) -> None:
        """A whole word, or what follows `=` or `@` in one."""
        # A glob brings the names of a guest's files, such as `a=..`, but those hold no slash.
        inner = [word.partition(mark)[2] for mark in (b"=", b"@")]
        for given in (word, *(_expanded(w, self._context.home) for w in inner if b"/" in w)):
            if not given or b"\n" in given:
                continue
            path = os.path.join(self._context.cwd, given)
            if real := self._real(path):
                self.shown.add(real)
            elif directory := self._real(os.path.dirname(path.rstrip(b"/"))):
                self.kept.add(directory)  # A file is to be made there.

    def add_mount_point(self, path: bytes) -> None:
        """The mount covers whatever the host has there."""
        real = next(filter(None, map(self._real, (path, *paths.ancestors(path)))))
        (self.kept if os.path.isdir(real) else self.shown).add(real)


def _is_in_dot_directory(directory: bytes, home: bytes) -> bool:
    """Installers make such as ~/.tool and ~/.local/share/tool. People make the others."""
    if not (paths.within(directory, home) and paths.relative(directory, home).startswith(b".")):
        return False
    inside = (each for each in (directory, *paths.ancestors(directory)) if len(each) > len(home))
    return not any(_has(each, (b".git",)) for each in inside)


def _has(directory: bytes, names: tuple[bytes, ...]) -> bool:
    return any(os.path.lexists(paths.join(directory, name)) for name in names)


def _leads_out(link: bytes) -> bool:
    """Of the installation that holds the link's directory."""
    try:
        return os.readlink(link).startswith((b"/", b"../.."))
    except OSError:
        return False


def _assignments(settings: bytes, keys: Container[bytes]) -> list[tuple[bytes, bytes]]:
    found = []
    for line in settings.splitlines():
        key, _, value = line.partition(b"=")
        if line.lstrip().startswith(b"<"):
            key, _, value = line.lstrip()[1:].partition(b"</")[0].partition(b">")
        if (key := key.strip().lower()) in keys:
            found.append((key, value.partition(b" #")[0].partition(b" ;")[0].strip().strip(b"\"'")))
    return found


def _expanded(path: bytes, home: bytes) -> bytes:
    for short in (b"~/", b"$HOME/", b"${HOME}/", b"${user.home}/"):
        if path.startswith(short):
            return paths.join(home, path[len(short) :])
    return path
