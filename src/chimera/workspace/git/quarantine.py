"""Fetches a guest's objects into a temporary repository, which borrows the host's.

The guest's side is `git upload-pack` in a sandbox with no network. It serves a repository that
holds the guest's object files and nothing else of the guest's, so no git reads the guest's
settings, hooks or alternates. The receiving side checks each object as `git fsck` does.
"""

import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress

from chimera import paths
from chimera.linux import dirfd
from chimera.workspace.git import formats, layout, worktrees
from chimera.workspace.git.command import NO_USER_SETTINGS, GitError, GitRunner, UnfetchableError
from chimera.workspace.git.guest import GuestRepository
from chimera.workspace.git.objects import Objects
from chimera.workspace.state import FILE
from chimera.workspace.tree import copying

_OBJECT_FILE = re.compile(rb"objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/[\w-]+\.(pack|idx))")
_TIMEOUT = "30m"
_MAX_STORES = 100
_SETTINGS = """\
[core]
repositoryformatversion = 1
bare = true
alternateRefsCommand = true
commitGraph = false
multiPackIndex = false
fsync = none
[pack]
useBitmaps = false
[fetch]
fsckObjects = true
unpackLimit = 1
[uploadpack]
allowFilter = true
[protocol]
allow = never
[protocol "file"]
allow = always
"""
# In a partial clone, a commit may lead to objects that only its remote has.
_PARTIAL = '[remote "absent"]\npromisor = true\nurl = none://\n'


@contextmanager
def opened(guest: GuestRepository) -> Iterator[Objects]:
    """Empty, until `fetch`."""
    with tempfile.TemporaryDirectory(prefix=b"chimera-git-") as top:
        directory = os.path.realpath(top) + b"/quarantine"
        _create(directory, guest, guest.host_refs)
        git = GitRunner(directory, env=NO_USER_SETTINGS)
        with closing(Objects(directory, git, guest.repository.object_format)) as objects:
            yield objects


def offer(objects: Objects, refs: Mapping[bytes, str], head: bytes) -> None:
    """Gives it just these references."""
    shutil.rmtree(objects.directory + b"/refs/guest", ignore_errors=True)
    _write_refs(objects.directory, refs)
    if head != b"ref: HEAD":
        _write(objects.directory + b"/HEAD", head + b"\n")


def _write_refs(directory: bytes, refs: Mapping[bytes, str]) -> None:
    lines = (b"%s %s\n" % (id.encode(), name) for name, id in sorted(refs.items()))
    _write(directory + b"/packed-refs", b"".join(lines))


def _write(path: bytes, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)


def _create(directory: bytes, guest: GuestRepository, refs: Mapping[bytes, str]) -> None:
    source = guest.repository.directory
    for name in (b"refs", b"objects/info", b"objects/pack"):
        os.makedirs(paths.join(directory, name))
    settings = _SETTINGS + (_PARTIAL if layout.is_partial(source) else "")
    if guest.repository.object_format != "sha1":
        settings += f"[extensions]\nobjectFormat = {guest.repository.object_format}\n"
    _write(directory + b"/config", settings.encode())
    _write(directory + b"/HEAD", b"ref: refs/heads/none\n")
    _borrow(directory, source + b"/objects")
    if shallow := guest.on_host(source + b"/shallow"):
        _write(directory + b"/shallow", shallow)
    _write_refs(directory, refs)


def _borrow(directory: bytes, store: bytes) -> None:
    quoted = re.sub(rb'["\\\n]', lambda found: b"\\%03o" % found[0][0], store)
    with open(directory + b"/objects/info/alternates", "ab") as file:
        file.write(b'"%s"\n' % quoted)


def _stores(repository: bytes) -> list[bytes]:
    """The host's directory of objects, and those that it borrows from."""
    found = [os.path.realpath(repository + b"/objects")]
    for store in found:
        for line in worktrees.read(store + b"/info/alternates").splitlines():
            other = os.path.realpath(os.path.join(store, line.replace(b"\0", b"")))
            if other not in found and os.path.isdir(other) and len(found) < _MAX_STORES:
                found.append(other)
    return found


def fetch(objects: Objects, guest: GuestRepository, wanted: Iterable[str | None]) -> None:
    """An id that neither side has is passed over. Raises GitError for a broken history."""
    size = len(objects.name(b"blob", b""))
    missing = sorted(id for id in set(wanted) if id and len(id) == size and not objects.kind(id))
    if not missing:
        return
    top = paths.parent(objects.directory)
    served = tempfile.mkdtemp(dir=top)
    _create(served, guest, {b"refs/guest/" + id.encode(): id for id in missing})
    _copy_objects(guest, served)
    options = ["--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules"]
    remote: list[str | bytes] = [served]
    if layout.is_partial(guest.repository.directory):
        # Only with a filter does git accept a pack that leads to absent objects. This drops none.
        objects.git.run("config", "remote.guest.url", served)
        objects.git.run("config", "remote.guest.promisor", "true")
        remote = ["--filter=blob:limit=1000g", "guest"]
    stores = _stores(guest.repository.directory)
    if guest.pin:  # It has what the host has pruned since, and what the guest made earlier.
        stores.append(guest.pin.real(guest.repository.directory + b"/objects"))
        _borrow(served, stores[-1])
    server = _server(top, served, stores)
    try:
        objects.git.run(
            "fetch", *options, f"--upload-pack={server}", *remote, "+refs/guest/*:refs/guest/*"
        )
    except GitError as error:
        why = "the guest's commits are damaged, or rest on objects that the host has pruned"
        raise UnfetchableError(f"{why} ({error})") from None
    finally:
        shutil.rmtree(served)
        objects.close()  # Its readers do not know the new pack.


def _copy_objects(guest: GuestRepository, served: bytes) -> None:
    tree = guest.changes.tree
    for path, delta in guest.deltas.items():
        name = paths.relative(path, guest.repository.directory)
        if delta.new.kind == FILE and _OBJECT_FILE.fullmatch(name):
            copy = paths.join(served, name)
            os.makedirs(paths.parent(copy), exist_ok=True)
            with (
                suppress(*dirfd.MISSING),
                open(tree.open(path), "rb") as source,
                open(copy, "wb") as target,
            ):
                copying.copy_content(source.fileno(), target.fileno(), delta.new.size)
    roots = (guest.read(guest.repository.directory + b"/shallow") or b"").split()
    if known := [root + b"\n" for root in roots if formats.object_id(root)]:
        with open(served + b"/shallow", "ab") as file:
            file.writelines(known)


def _server(top: bytes, served: bytes, stores: list[bytes]) -> str:
    """A shell command, to which git adds the repository's path."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(paths.__file__)))
    variables = {
        "PATH": os.environ.get("PATH", os.defpath),
        "HOME": os.fsdecode(top) + "/home",
        "CHIMERA_HOME": os.fsdecode(top) + "/state",
        "PYTHONPATH": package,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_REF_PARANOIA": "0",
    }
    os.makedirs(variables["HOME"], exist_ok=True)
    words = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
    words += [sys.executable, "-P", "-m", "chimera", "run", "--rm", "--net", "none"]
    words += ["--timeout", _TIMEOUT]
    for store in stores:
        words += ["--show", os.fsdecode(store)]
    words += ["--", "git", "upload-pack"]
    return f"cd {shlex.quote(os.fsdecode(served))} && exec {shlex.join(words)}"
