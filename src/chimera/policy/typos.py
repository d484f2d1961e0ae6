"""Stops a --hide that misses by a slip of the hand, and would leave the real path readable."""

import os

from chimera import paths, text
from chimera.errors import UsageError
from chimera.policy.options import Policy

MAX_NAMES = 20_000
_TEMPLATES = (b"example", b"sample", b"template", b"dist", b"pub")
# These lie side by side in many projects, and nobody types one for the other.
_UNRELATED = ({b".env", b".venv"}, {b"env", b"venv"})


def check_hidden(typed: Policy) -> None:
    """A path that is given twice is meant as it stands."""
    wanted = [*typed.hide, *(top for top, _ in typed.hide_patterns)]
    given = [*typed.hide, *typed.hide_patterns]
    for path, entry in zip(wanted, given, strict=True):
        if os.path.lexists(path) or given.count(entry) > 1:
            continue
        near = [each for each in _near_paths(path) if not paths.enclosing(each, typed.hide)]
        if near:
            raise UsageError(
                f"--hide {text.show(path)} does not exist, but {text.show(near[0])} does, and "
                "would stay readable; correct the name, or give this --hide twice if you mean it"
            )


def _near_paths(path: bytes) -> list[bytes]:
    """Existing paths that differ from it only in the first name that is missing."""
    missing = path
    while not os.path.lexists(paths.parent(missing)):
        missing = paths.parent(missing)
    directory, name = paths.split(missing)
    try:
        names = sorted(os.listdir(directory))[:MAX_NAMES]
    except OSError:
        return []
    found = (paths.join(directory, n) + path[len(missing) :] for n in names if is_near(name, n))
    return [each for each in found if os.path.lexists(each)]


def is_near(typed: bytes, real: bytes) -> bool:
    """Another case, a forgotten extension, or one slip; two in a long name."""
    if {typed, real} in _UNRELATED:
        return False
    one, other = (os.fsdecode(name).strip().casefold() for name in (typed, real))
    stem, _, extension = real.rpartition(b".")
    if one == other or (stem == typed and extension not in _TEMPLATES):
        return True
    shorter = min(len(one), len(other))
    return shorter >= 3 and _is_within(one, other, 2 if shorter >= 10 else 1)


def _is_within(one: str, other: str, slips: int) -> bool:
    """A slip adds, drops or replaces a character, or swaps two."""
    if one == other:
        return True
    if not slips or abs(len(one) - len(other)) > slips:
        return False
    same = len(os.path.commonprefix((one, other)))
    one, other = one[same:], other[same:]
    mended = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[1::-1]:
        mended.append((one[2:], other[2:]))
    return any(_is_within(left, right, slips - 1) for left, right in mended)
