"""A sandbox's rules as the tree of names that the kernel walks, and back. It does no I/O.

A rule is only text to the daemon, which never opens or resolves a path that a client names.
"""

import hashlib
from collections.abc import Mapping
from typing import TypeAlias

from chimera import paths, text
from chimera.errors import UsageError
from chimera.guard import layout

Rules: TypeAlias = Mapping[bytes, int]
"""Paths, each with `layout.DENY` or `layout.EXEMPT`."""
Tree: TypeAlias = dict[tuple[int, bytes], tuple[int, int]]
"""From a directory's id and a name in it, to that name's id and effect. The root's id is 0."""

_MAX_NAME = 255


def id_of(path: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(path, digest_size=8).digest()) or 1


def _check(path: bytes) -> None:
    if path == paths.ROOT or not paths.is_normal(path):
        raise UsageError(f"a rule needs a plain absolute path below /, not {text.quote(path[:80])}")
    if path.count(b"/") > layout.MAX_RULE_DEPTH:
        raise UsageError(
            f"the guard takes no path more than {layout.MAX_RULE_DEPTH} directories deep; "
            "deny a directory above it"
        )
    if max(map(len, paths.parts(path))) > _MAX_NAME:
        raise UsageError(f"no name in a path has more than {_MAX_NAME} bytes")


def tree_of(rules: Rules) -> Tree:
    """Raises UsageError. A directory comes before what is in it."""
    tree: Tree = {}
    for path in rules:
        _check(path)
        so_far, parent = b"", 0
        for name in paths.parts(path):
            so_far += b"/" + name
            if (parent, name) not in tree:
                tree[parent, name] = (id_of(so_far), rules.get(so_far, layout.ANCESTOR))
            parent = tree[parent, name][0]
        if len(tree) > layout.MAX_NAMES:
            raise UsageError(
                f"the guard holds at most {layout.MAX_NAMES:,} names in a sandbox's rules; "
                "deny a directory above some of them"
            )
    return tree


def rules_of(tree: Tree) -> dict[bytes, int]:
    """Passes over branches that lead from nowhere, as a daemon that was killed may leave."""
    inside: dict[int, list[bytes]] = {}
    for parent, name in tree:
        inside.setdefault(parent, []).append(name)
    rules, pending = {}, [(0, b"")]
    while pending:
        parent, directory = pending.pop()
        for name in inside.pop(parent, ()):
            id, effect = tree[parent, name]
            pending.append((id, directory + b"/" + name))
            if effect != layout.ANCESTOR:
                rules[directory + b"/" + name] = effect
    return dict(sorted(rules.items()))
