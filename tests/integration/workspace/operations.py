"""Random file operations. Run as a program, it repeats those that it reads."""

import ast
import os
import shutil
import sys

NAMES = ["a", "b", "c", "d", "a.b", "sp ace", "new\nline", "\udcff\udcfe", "-rf", ".wh.a"]


def entries():
    found = []
    for directory, directories, files in os.walk("."):
        found += [os.path.join(directory, name) for name in directories + files]
    return sorted(found)


def is_directory(path):
    return os.path.isdir(path) and not os.path.islink(path)


def is_file(path):
    return os.path.isfile(path) and not os.path.islink(path)


def _remove(path):
    if is_directory(path):
        for directory, _, _ in os.walk(path):
            os.chmod(directory, 0o700)
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _write(path, stamp, place=None):
    """A new file, or with `place` one more line in an old one."""
    if place is None:
        lines = [f"{stamp} line {number}\n" for number in range(8)]
    else:
        with open(path) as file:
            lines = file.readlines()
        lines.insert(place, f"{stamp} edit\n")
    with open(path, "w") as file:
        file.writelines(lines)
    os.utime(path, ns=(stamp, stamp))


def perform(name, path, *rest):
    """A read-only directory is opened for the moment, as a user would."""
    directories = {os.path.dirname(each) for each in (path, *rest[: name in ("rename", "link")])}
    closed = [directory for directory in sorted(directories) if not os.access(directory, os.W_OK)]
    for directory in closed:
        os.chmod(directory, 0o755)
    if name in ("create", "mkdir", "symlink", "mkfifo", "remove"):
        _remove(path)
    if name in ("create", "edit"):
        _write(path, *rest)
    elif name == "symlink":
        os.symlink(rest[0], path)
    elif name == "setxattr":
        os.setxattr(path, "user.tag", str(rest[0]).encode())
    elif name != "remove":
        getattr(os, name)(path, *rest)
    for directory in closed:
        os.chmod(directory, 0o555)


def choose(rng, *, links=True):
    """An operation that works in the current directory."""
    every = entries()
    directories = [".", *filter(is_directory, every)]
    files = list(filter(is_file, every))
    writable = [path for path in files + directories[1:] if os.access(path, os.W_OK)]
    stamp = rng.randrange(10**18, 15 * 10**17)
    while True:
        path = os.path.join(rng.choice(directories), rng.choice(NAMES))
        name = rng.choices(
            "create mkdir edit remove rename link symlink mkfifo chmod setxattr".split(),
            [5, 4, 4, 2, 3, links, 1, 0.5, 2, 1],
        )[0]
        if name == "create":
            return name, path, stamp
        if name in ("mkdir", "mkfifo"):
            return name, path
        if name == "symlink":
            return name, path, f"../{stamp}"
        old = rng.choice(every) if every else None
        if name == "edit" and old in files and old in writable:
            return name, old, stamp, rng.randrange(9)
        if name == "setxattr" and old in writable:
            return name, old, stamp
        if name == "remove" and old:
            return name, old
        if name == "chmod" and old in files + directories:
            modes = [0o644, 0o600, 0o755, 0o444] if old in files else [0o755, 0o700, 0o555]
            return name, old, rng.choice(modes)
        if name == "link" and old in files and not os.path.lexists(path):
            return name, old, path
        if name == "rename" and old and not (path + "/").startswith(old + "/"):
            fits = not is_directory(path) and not is_directory(old)
            if (fits or not os.path.lexists(path)) and (old in writable or old not in directories):
                return name, old, path


if __name__ == "__main__":
    for operation in ast.literal_eval(sys.stdin.read()):
        perform(*operation)
