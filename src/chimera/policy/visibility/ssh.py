"""Telling ssh's settings, which a guest needs, from its keys, which can have any name."""

import os
from collections.abc import Iterator

from chimera import paths
from chimera.policy.visibility import host_files

_PUBLIC_STARTS = (b"known_hosts", b"authorized_keys", b"allowed_signers")
_MAX_FILES = 1000


def configuration(first: bytes, home: bytes) -> tuple[list[bytes], list[bytes]]:
    """The files that ssh reads when it starts from `first`, and the keys that they name."""
    files, keys = [first], []
    for path in files:
        for line in host_files.read_start(path).splitlines():
            if line.lstrip()[:1] not in (b"i", b"I"):
                continue
            keyword, *values = line.replace(b"=", b" ", 1).split()
            named = [_expand(value, home) for value in _words(b" ".join(values))]
            if keyword.lower() == b"identityfile":
                keys += [key for key in named if key.startswith(b"/")]
            elif keyword.lower() == b"include" and len(files) < _MAX_FILES:
                for pattern in named:
                    found = host_files.matches(os.path.join(os.path.dirname(first), pattern))
                    files += [match for match in found if match not in files]
    return files, keys


def _words(rest: bytes) -> list[bytes]:
    pieces = rest.partition(b" #")[0].split(b'"')
    return [*pieces[1::2], *b" ".join(pieces[::2]).split()]


def _expand(value: bytes, home: bytes) -> bytes:
    for short in (b"~/", b"%d/", b"${HOME}/"):
        if value.startswith(short):
            return os.path.join(home, value[len(short) :])
    return value


def private_files(home: bytes) -> Iterator[bytes]:
    """Every file in ~/.ssh that is not known to be public, and each key that the settings name."""
    directory = os.path.join(home, b".ssh")
    if not os.path.isdir(directory):
        return
    settings, keys = configuration(directory + b"/config", home)
    yield from [paths.normal(key) for key in keys if not key.endswith(b".pub")]
    public = set(map(os.path.realpath, settings))
    pending, visited = [directory], set()
    while pending:
        real = os.path.realpath(pending.pop())
        if real in visited:
            continue
        visited.add(real)
        try:
            names = os.listdir(real)
        except OSError:
            yield real
            continue
        for name in names:
            path = os.path.join(real, name)
            if os.path.isdir(path):
                if len(visited) + len(pending) < _MAX_FILES:
                    pending.append(path)
                else:
                    yield path
            elif name.endswith(b".pub") or name.startswith(_PUBLIC_STARTS):
                continue
            elif os.path.isfile(path) and os.path.realpath(path) not in public:
                yield path
