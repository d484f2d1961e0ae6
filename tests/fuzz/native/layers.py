"""Random scenes for harnesses/lookup.c: a host, a workspace, rules, and the view that they make.

A directory is a dict, a symlink its target, and a file its size.
"""

import os
import random

from chimera.engines.inprocess import wire

COUNT = STARTS = 8
WHITEOUT = b"deleted here"
LONG = b"n" * 255
NAMES = [b"a", b"ab", b"...", b"\xff \n", b"a (deleted)", LONG]
WORDS = [*NAMES, *NAMES[:3], b".", b"..", b"..", b"", b"deep", b"masked", b"tree", LONG + b"n"]
HOSTS, TREES, PLACEHOLDER = 1, 2, 0
CLOSED = {}


def _directory(chance, depth, size):
    def entry():
        lot = chance.random()
        if lot < 0.55 and depth:
            return _directory(chance, depth - 1, size)
        if lot > 0.85 and size == TREES:
            return WHITEOUT
        if chance.random() < 0.4:
            return size
        words = chance.choices(WORDS[:-1], k=chance.choice((1, 1, 2, 3)))
        return chance.choice((b"", b"", b"/")) + b"/".join(words) or b"/"

    return {name: entry() for name in NAMES if chance.random() < 0.7}


def _rule(chance, above, host, tree):
    """A zone that a policy could give to this entry, or None."""
    if above == wire.ZONE_ANCESTOR:
        return wire.ZONE_READ_ONLY if host and chance.random() < 0.6 else None
    if above in (wire.ZONE_MASKED, wire.ZONE_DIRECT) or chance.random() < 0.75:
        return None
    zones, shown = [wire.ZONE_MASKED], tree or host
    if isinstance(shown, dict):
        zones += [wire.ZONE_CLOSED_DIRECTORY, wire.ZONE_READ_ONLY, wire.ZONE_ANCESTOR]
        zones += [wire.ZONE_DIRECT] * (tree is None)
    elif isinstance(shown, int):
        zones += [wire.ZONE_CLOSED_FILE]
    return chance.choice(zones)


def _merged(chance, path, above, hosts, trees, rules, directories):
    view = {}
    directories.append(path or b"/")
    if above == wire.ZONE_ANCESTOR:  # A way always leads to some rule.
        rules[path + b"/goal"] = wire.ZONE_READ_ONLY
    for name in NAMES:
        host, tree, here = hosts.get(name), trees.get(name), path + b"/" + name
        zone = _rule(chance, above, host, tree)
        if zone is not None:
            rules[here] = zone
        elif (zone := above) == wire.ZONE_ANCESTOR:
            continue
        host = None if zone == wire.ZONE_MASKED else host
        shown = host if tree is None else tree
        if zone in (wire.ZONE_CLOSED_FILE, wire.ZONE_CLOSED_DIRECTORY):
            view[name] = PLACEHOLDER if zone == wire.ZONE_CLOSED_FILE else CLOSED
        elif isinstance(shown, dict):
            below = host if isinstance(host, dict) else {}
            view[name] = _merged(chance, here, zone, below, tree or {}, rules, directories)
        elif shown not in (None, WHITEOUT):
            view[name] = shown
    return view


def _write(name, entry, directory=None):
    if isinstance(entry, bytes):
        os.symlink(entry, name, dir_fd=directory)
    elif isinstance(entry, int):
        fd = os.open(name, os.O_CREAT | os.O_WRONLY, 0o644, dir_fd=directory)
        os.ftruncate(fd, entry)
        os.close(fd)
    else:
        os.mkdir(name, 0 if entry is CLOSED else 0o755, dir_fd=directory)
        fd = os.open(name, os.O_PATH, dir_fd=directory)
        for each in entry.items():
            _write(*each, fd)
        os.close(fd)


def _scene(top, chance):
    host, tree, rules, directories = (
        _directory(chance, 2, HOSTS),
        _directory(chance, 2, TREES),
        {},
        [],
    )
    view = _merged(chance, b"", wire.ZONE_COW, host, tree, rules, directories)
    chain = {}
    for _ in range(17):  # past PATH_MAX
        chain = {LONG: chain}
    deep = {b"chain": chain, b"deep": b"/".join([b"chain", *[LONG] * 14])}
    chance.choice((host, tree)).update(deep)
    if chance.random() < 0.5:  # A directory in both layers, of which only the tree's is to be seen.
        host[b"masked"], tree[b"masked"], view[b"masked"] = {b"a": HOSTS}, {}, {}
        rules[b"/masked"] = wire.ZONE_MASKED
    work = {b"closed-file": PLACEHOLDER, b"closed-folder": CLOSED}
    workspace = {b"tree": tree, b"work": work}
    _write(top, {b"host": host, b"workspace": workspace, b"merged": view | deep})

    plan = [WHITEOUT]
    for path in sorted(rules, key=len, reverse=True):
        is_closed = rules[path] in (wire.ZONE_CLOSED_FILE, wire.ZONE_CLOSED_DIRECTORY)
        is_live = is_closed and chance.random() < 0.5
        plan.append(b"%s%d%s" % (b"L" if is_live else b"R", rules[path], path))
    plan += [b"", *(b"=" + word for word in WORDS), b"", *(b"/" + name for name in tree), b""]
    plan += [b"/", *chance.choices(directories, k=STARTS - 1), b""]
    (top / "plan").write_bytes(b"\0".join(plan))


def make(directory, seed):
    directory.mkdir()
    for number in range(COUNT):
        _scene(directory / str(number), random.Random(f"{seed} {number}"))
