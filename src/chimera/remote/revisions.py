"""A revision: the manifest of one push, which goes last and is never written twice."""

import json
import re
import zlib
from typing import Any, NamedTuple

from chimera import jsontext, text
from chimera.errors import WorkspaceError
from chimera.policy import options
from chimera.remote import packs, streams
from chimera.remote.address import Address, parse
from chimera.remote.bucket import Bucket, ListedObject, ObjectMissingError, StorageError
from chimera.remote.streams import ChunkTree
from chimera.workspace import manifest
from chimera.workspace.manifest import Manifest, NewerFormatError

FORMAT = 1
MAX_SIZE = 16 << 20
_GZIP = 31
_STREAMS = ("entries", "bases", "events")
_NAME = re.compile(r"([0-9]{6}|[1-9][0-9]{6,11})\.revision")


class Revision(NamedTuple):
    """One pushed state of a workspace: its manifest, its lists, and the packs that they need."""

    workspace: Manifest
    """Its `created` is the time of the push."""
    entries: ChunkTree
    bases: ChunkTree
    events: ChunkTree
    packs: list[str]

    def encode(self) -> bytes:
        fields = {"format": FORMAT, **self._asdict()}
        fields["workspace"] = json.loads(self.workspace.encode())
        content = jsontext.dumps(fields).encode() + b"\n"
        if len(content) > MAX_SIZE:
            raise WorkspaceError("the workspace's manifest is too large to push; hide fewer paths")
        return zlib.compress(content, wbits=_GZIP)


def decode(raw: bytes) -> Revision:
    """Raises ValueError, with the flaw as its text."""
    unpacker = zlib.decompressobj(_GZIP)
    try:
        content = unpacker.decompress(raw, MAX_SIZE + 1)
    except zlib.error:
        raise ValueError("its revision does not match its checksum") from None
    if not unpacker.eof or unpacker.unused_data:
        raise ValueError("its revision is cut short or too long")
    fields = jsontext.loads(content)
    version = fields.get("format") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("its revision names no format")
    if version > FORMAT:
        raise NewerFormatError(f"remote format {version}")
    names = fields.get("packs")
    if not isinstance(names, list) or not all(map(packs.is_name, names)):
        raise ValueError("its list of packs is wrong")
    try:
        described = manifest.decode(json.dumps(fields.get("workspace")).encode())
    except RecursionError:
        raise ValueError("its revision is nested too deeply") from None
    entries, bases, events = (_stream(fields.get(name)) for name in _STREAMS)
    return Revision(described, entries, bases, events, list(dict.fromkeys(names)))


def _stream(value: Any) -> ChunkTree:
    match value:
        case [int(depth), list(top)] if 0 <= depth <= streams.MAX_DEPTH:
            if all(isinstance(key, str) for key in top):
                return ChunkTree(depth, top)
    raise ValueError("its revision has a list that makes no sense")


def key_of(name: str, number: int) -> str:
    return f"{name}/{number:06}.revision"


def numbered(bucket: Bucket, name: str) -> dict[int, ListedObject]:
    found = ((_NAME.fullmatch(each.name), each) for each in bucket.listing(name)[0])
    return {int(match[1]): each for match, each in found if match and int(match[1])}


def read(bucket: Bucket, name: str, listed: ListedObject) -> bytes:
    """Empty if it cannot be a revision."""
    if not 0 < listed.size <= MAX_SIZE:
        return b""
    return bytes(bucket.read(f"{name}/{listed.name}", 0, listed.size))


def find(bucket: Bucket, address: Address) -> tuple[int, bytes]:
    """The number and content of the revision that an address names."""
    found = numbered(bucket, address.name) if address.name else {}
    if not found:
        is_directory = not address.name or bucket.listing(address.name)[1]
        directory = address.as_directory() if is_directory else bucket.address
        raise WorkspaceError(
            f"there is no workspace at {address}; `chimera workspace list {directory}` shows those "
            "in the directory"
        )
    number = address.revision or max(found)
    if number not in found:
        raise WorkspaceError(f"there is no revision {address}; the newest is @{max(found)}")
    return number, read(bucket, address.name, found[number])


def refusal(address: Address, flaw: Exception) -> WorkspaceError:
    if isinstance(flaw, NewerFormatError):
        return WorkspaceError(
            f"{address} uses {flaw}, which is newer than this Chimera; "
            "upgrade chimera-sandbox to open it"
        )
    if isinstance(flaw, packs.DamagedPackError):
        where = f"{address._replace(name='', revision=0)}{flaw.key}"
        return WorkspaceError(
            f"{address} is damaged: {where} {flaw}; to mend it, see that this object is deleted "
            "and push the workspace again"
        )
    return WorkspaceError(
        f"{address} is damaged: {text.escape(str(flaw)[:500])}; push it again with --force, "
        "or pull an earlier revision as URL@NUMBER"
    )


class RevisionRow(NamedTuple):
    """A workspace in a remote's listing, by its newest revision."""

    address: Address
    pushed: float
    workspace: Manifest | None
    problem: str | None = None


def rows(url: str) -> list[RevisionRow]:
    """The workspaces in the directory at `url`, and the one at `url` itself, oldest first."""
    address = parse(url, any_name=True)
    with Bucket(address) as above:
        itself = _row(above, address.name) if address.name else None
    with Bucket(address.as_directory()) as bucket:
        names = filter(options.is_name, bucket.listing("")[1])
        found = [itself, *bucket.each(lambda name: _row(bucket, name), names)]
    return sorted(filter(None, found), key=lambda row: row.pushed)


def _row(bucket: Bucket, name: str) -> RevisionRow | None:
    address = bucket.address._replace(name=name)
    try:
        found = numbered(bucket, name)
        if not found:
            return None
        newest = found[max(found)]
        address = address._replace(revision=max(found))
        raw = read(bucket, name, newest)
    except ObjectMissingError:
        return None
    except StorageError as error:
        return RevisionRow(address, 0, None, str(error))
    try:
        return RevisionRow(address, newest.modified, decode(raw).workspace)
    except ValueError as flaw:
        return RevisionRow(address, newest.modified, None, str(refusal(address, flaw)))
