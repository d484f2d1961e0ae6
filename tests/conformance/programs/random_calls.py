"""random_calls.py SEED COUNT: random file system calls below the working directory, as a log.

With a COUNT of 0 it makes the tree that the calls start from.
"""

import ctypes
import errno
import os
import random
import stat
import sys

NAMES = ["a", "b", "c", "d"]
libc = ctypes.CDLL(None, use_errno=True)
seed, count = map(int, sys.argv[1:])
chance = random.Random(seed)
os.umask(0o022)


def plain():
    return "/".join(chance.choices(NAMES, k=chance.choice([1, 1, 2, 2, 2, 3, 3])))


def path():
    """Never leads above the top, since symlinks only lead further down."""
    return plain() + chance.choices(["", "/", "/.", "/../a"], [40, 2, 1, 1])[0]


def syscall(number, *args):
    args = [ctypes.c_long(arg) if isinstance(arg, int) else os.fsencode(arg) for arg in args]
    result = libc.syscall(number, *args)
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


def describe(status):
    own = not stat.S_ISDIR(status.st_mode)
    return stat.filemode(status.st_mode), own and status.st_size, own and status.st_nlink


def use(name, flags):
    fd = os.open(name, flags | os.O_NONBLOCK, 0o666)
    try:
        kind = stat.S_IFMT(os.fstat(fd).st_mode)
        if kind == stat.S_IFREG and flags & os.O_ACCMODE and not flags & os.O_PATH:
            os.write(fd, b"written")
        return describe(os.fstat(fd))
    finally:
        os.close(fd)


def through_directory(directory, name):
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        before = sorted(os.listdir(fd))
        os.close(os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600, dir_fd=fd))
        return before, sorted(os.listdir(fd))
    finally:
        os.close(fd)


def change_open(name, mode):
    fd = os.open(name, os.O_RDONLY | os.O_NONBLOCK)
    try:
        inode = os.fstat(fd).st_ino
        os.chmod(fd, mode)
        return describe(os.fstat(fd)), inode == os.fstat(fd).st_ino == os.stat(name).st_ino
    finally:
        os.close(fd)


def confined(directory, name, resolve):
    how = (ctypes.c_uint64 * 3)(os.O_PATH, 0, resolve)
    fd = os.open(directory, os.O_PATH)
    try:
        opened = syscall(437, fd, name, ctypes.addressof(how), 24)
    finally:
        os.close(fd)
    try:
        return describe(os.fstat(opened))
    finally:
        os.close(opened)


def visit(name):
    top = os.getcwd()
    os.chdir(name)
    try:
        return os.path.relpath(os.getcwd(), top), sorted(os.listdir())
    finally:
        os.chdir(top)


def stamp(name):
    os.utime(name, ns=(5, 7 * 10**9), follow_symlinks=False)
    return os.lstat(name).st_mtime_ns


def read(name):
    with open(os.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb", closefd=True) as file:
        return file.read()


def open_flags():
    extras = [os.O_CREAT, os.O_CREAT, os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW, os.O_PATH]
    flags = chance.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR])
    for extra in chance.sample(extras, chance.randrange(3)):
        flags |= extra
    return flags


def mode():
    return chance.choice([0o755, 0o755, 0o700, 0o750, 0o555])


CALLS = {
    "open": lambda: (use, path(), open_flags()),
    "read": lambda: (lambda name: read(name) if not os.path.isdir(name) else None, path()),
    "mkdir": lambda: (os.mkdir, path()),
    "mkdir again": lambda: (os.mkdir, plain()),
    "rmdir": lambda: (os.rmdir, path()),
    "unlink": lambda: (os.unlink, path()),
    "rename": lambda: (os.rename, path(), path()),
    "renameat2": lambda: (syscall, 316, -100, path(), -100, path(), chance.choice([1, 2])),
    "symlink": lambda: (os.symlink, plain(), path()),
    "link": lambda: (os.link, path(), path()),
    "mkfifo": lambda: (os.mkfifo, path()),
    "stat": lambda: (lambda name: describe(os.stat(name)), path()),
    "lstat": lambda: (lambda name: describe(os.lstat(name)), path()),
    "readlink": lambda: (os.readlink, path()),
    "list": lambda: (lambda name: sorted(os.listdir(name)), path()),
    "access": lambda: (os.access, path(), chance.randrange(8)),
    "chmod": lambda: (os.chmod, path(), mode()),
    "fchmod": lambda: (change_open, path(), mode()),
    "truncate": lambda: (os.truncate, path(), chance.randrange(20)),
    "utime": lambda: (stamp, path()),
    "setxattr": lambda: (os.setxattr, path(), "user.x", b"value"),
    "getxattr": lambda: (os.getxattr, path(), "user.x"),
    "at": lambda: (through_directory, path(), chance.choice(NAMES)),
    "openat2": lambda: (
        confined,
        plain(),
        chance.choice(["", "../", "/"]) + path(),
        chance.choice([8, 16, 12]),
    ),
    "chdir": lambda: (visit, path()),
}


def plant(directory, depth):
    for name in chance.sample(NAMES, 3):
        place = os.path.join(directory, name)
        kind = chance.choices(["folder", "file", "link"], [5 if depth < 2 else 1, 3, 1])[0]
        if kind == "folder":
            os.mkdir(place)
            if depth < 2:
                plant(place, depth + 1)
        elif kind == "link":
            os.symlink(plain(), place)
        else:
            with open(place, "w") as file:
                file.write(place)


if not count:
    plant(".", 0)
for _ in range(count):
    name = chance.choice(list(CALLS))
    function, *args = CALLS[name]()
    try:
        result = function(*args)
    except OSError as error:
        result = errno.errorcode[error.errno]
        # Kernels differ in which of two faults they name first.
        if name.startswith("rename") and any(str(arg).endswith("/") for arg in args):
            result = "refused" if result in ("ENOTDIR", "EINVAL", "ENOTEMPTY") else result
    print(name, args, result)
