"""Workspaces from elsewhere. One is refused and leaves nothing, or every review of it works."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import sqlite3
import struct
import tarfile
import zlib

from chimera import ChimeraError, Workspace, cli
from chimera.linux import dirfd
from chimera.workspace.store import Store
from fuzz.python import jail, mutations, samples
from fuzz.python.jail import PROJECT
from fuzz.python.targets import is_refused

_MAX_EXPORTED = 1 << 20


def _chimera(*words):
    """What a command prints, on both streams."""
    out = io.TextIOWrapper(io.BytesIO(), "utf-8", "surrogateescape", write_through=True)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        try:
            cli._dispatch(list(words))
        except ChimeraError as error:
            is_refused(error)
    return out.buffer.getvalue()


def _open_files():
    """obstore keeps descriptors of other kinds."""
    links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    return sum(os.path.isfile(each) or os.path.isdir(each) for each in links)


class _Import:
    is_structured = True
    again = "again.tar"
    """What it is exported as, and imported from once more."""

    def __init__(self):
        Store().prepare()
        self._clear()

    def _clear(self):
        for directory in (jail.INPUTS, jail.STATE / "workspaces", jail.STATE / "names"):
            with dirfd.DirCache(bytes(directory)) as top:
                for name in os.listdir(bytes(directory)):
                    dirfd.remove_tree(top.at(b"/"), name)

    def take(self, given):
        descriptors = _open_files()
        try:
            with mutations.building():
                source = self._build(given)
            with contextlib.redirect_stderr(io.StringIO()):
                is_accepted = self._check(source, given)
        finally:
            self._clear()
        assert sorted(os.listdir(jail.STATE)) == ["names", "stage", "workspaces"]
        assert _open_files() == descriptors
        return is_accepted

    def _check(self, source, given):
        try:
            arrived = self._bring(source, given)
        except ChimeraError as error:
            assert not os.listdir(jail.STATE / "workspaces") + os.listdir(jail.STATE / "names")
            return is_refused(error)
        assert os.listdir(jail.STATE / "workspaces") == [arrived.id]
        changes = arrived.diff()
        shown = _chimera("workspace", "list") + _chimera("events", arrived.id)
        shown += _chimera("workspace", "diff", arrived.id, "--stat")
        shown += _chimera("workspace", "apply", arrived.id, "--all", "--dry-run")
        shown += _chimera("policy", "show", arrived.id)
        assert b"\x1b" not in shown and b"\0" not in shown
        with Store().open(arrived.id) as stored:
            is_small = stored.manifest.size < _MAX_EXPORTED
        if is_small:
            _chimera("workspace", "diff", arrived.id, "--patch")
            arrived.export(jail.INPUTS / self.again)
            again = Workspace.import_(jail.INPUTS / self.again).diff()
            # Only --map makes an imported project the user's, so the groups may differ.
            assert list(map(str, again)) == list(map(str, changes)), (again, changes)
        return True

    def _bring(self, source, _):
        return Workspace.import_(source, name="it")


class Archive(_Import):
    """The damage comes before the headers' checksums."""

    watched = ("chimera.workspace.archive.reader", "chimera.workspace.archive.foreign")

    def seeds(self):
        def member(name, kind, content="", link="", **headers):
            return [f"tree{PROJECT}/{name}", kind, 0o644, 5, link, content, headers]

        holes = {"GNU.sparse.size": "9000", "GNU.sparse.map": "8192,2,9000,0"}
        members = [
            *([f"tree{path}", "5", 0o755, 5, "", "", {}] for path in samples.WAY),
            member("notes", "0", "1\nguest\n3\n", **{"CHIMERA.xattrs": '{"user.a":"YQ=="}'}),
            member("twin", "1", link=f"tree{PROJECT}/notes"),
            member("link", "2", link="../..", **{"CHIMERA.mtime": "5000000001"}),
            member("gone", "3"),
            member("remade", "5", **{"CHIMERA.opaque": "y"}),
            member("fifo", "6"),
            member("holes", "0", "ab", **holes),
        ]
        own = {"manifest": samples.MANIFEST, "bases": samples.BASES, "events": samples.EVENTS}
        bare = {"bases": [], "events": [], "damage": [[257, "u"]], "zip": True}
        whole = own | {"members": members, "damage": [], "zip": False}
        return [whole, whole | bare | {"manifest": samples.MANIFEST | {"policy": {}}}]

    def _build(self, given):
        files = {
            "manifest.json": mutations.spell(given["manifest"]).decode(),
            "bases.jsonl": mutations.lines(given["bases"]).decode(),
            "copies": samples.COPY,
            "events.jsonl": mutations.lines(given["events"]).decode(),
        }
        rows = [[name, "0", 0o600, 0, "", content, {}] for name, content in files.items()]
        tar = b""
        for name, kind, mode, mtime, link, content, headers in (
            *(*rows, *given["members"]),
            ["end", "0", 0, 0, "", "", {}],
        ):
            info, body = tarfile.TarInfo(name), mutations.raw(content)
            info.type, info.mode, info.mtime, info.linkname = kind.encode()[:1], mode, mtime, link
            info.size, info.pax_headers = len(body), headers
            tar += info.tobuf(tarfile.PAX_FORMAT, "utf-8") + body + bytes(-len(body) % 512)
        starts = [at for at in range(0, len(tar), 512) if tar[at + 257 : at + 262] == b"ustar"]
        tar = bytearray(mutations.damaged(tar + bytes(1024), given["damage"]))
        for at in (at for at in starts if at + 512 <= len(tar)):
            tar[at + 148 : at + 156] = b" " * 8
            tar[at + 148 : at + 155] = b"%06o\0" % sum(tar[at : at + 512])
        (jail.INPUTS / "in").write_bytes(gzip.compress(tar, 1, mtime=0) if given["zip"] else tar)
        return jail.INPUTS / "in"


def _sha(content):
    return hashlib.sha256(content).hexdigest()


class Remote(_Import):
    """Hashes are made last, so they match whatever the chunks and the index have become."""

    watched = tuple(
        f"chimera.remote.{name}"
        for name in ("builder", "entries", "path_map", "packs", "pull", "revisions", "streams")
    )

    def seeds(self):
        def entry(name, kind, size=0, target="", xattrs=None, parts=()):
            path = name if name.startswith("/") else f"{PROJECT}/{name}"
            return [path, kind, 0o755, 5, -1, -1, size, target, xattrs or {}, list(parts)]

        new = "guest\n" * 9
        entries = [
            *(entry(path, "folder") for path in samples.WAY),
            entry("notes", "file", 99, "", {"user.a": "YQ=="}, [[0, _sha(new.encode())]]),
            entry("twin", "twin", target=f"{PROJECT}/notes"),
            entry("link", "link", target="../.."),
            *(entry("gone", "deleted"), entry("remade", "opaque"), entry("fifo", "fifo")),
        ]
        whole = {"manifest": samples.MANIFEST, "bases": samples.BASES, "events": samples.EVENTS}
        whole |= {"entries": entries, "chunks": [new, samples.COPY], "fields": {"format": 1}}
        whole |= {"depth": 0, "damage": {"index": [], "pack": [], "revision": []}, "map": False}
        damage = {"index": [[32, "\0"]], "pack": [[32, "\0"]], "revision": [[0, "{"]]}
        return [whole, whole | {"depth": 1, "damage": damage, "map": True, "events": []}]

    def _build(self, given):
        chunks, damage = list(map(mutations.raw, given["chunks"])), given["damage"]
        revision = {"workspace": given["manifest"]}
        for name in ("entries", "bases", "events"):
            content, depth = mutations.lines(given[name]), given["depth"] % 10
            for _ in range(depth if content else 0):
                chunks.append(content)
                content = _sha(content).encode() + b"\n"
            chunks.append(content)
            revision[name] = [depth, [_sha(content)] if content else []]
        held = [(each, min(each, zlib.compress(each, 1), key=len)) for each in chunks if each]
        rows = [struct.pack(">32sII", bytes.fromhex(_sha(a)), len(b), len(a)) for a, b in held]
        index = mutations.damaged(b"".join(rows), damage["index"])
        revision["packs"] = [f"{_sha(index)}-{len(rows)}"]
        pack = index + b"".join(stored for _, stored in held)
        spelled = mutations.damaged(mutations.spell(revision | given["fields"]), damage["revision"])
        for name, content in (
            (f"_chimera/packs/{revision['packs'][0]}", mutations.damaged(pack, damage["pack"])),
            ("work/000001.revision", gzip.compress(spelled, 1, mtime=0)),
        ):
            (jail.INPUTS / name).parent.mkdir(parents=True)
            (jail.INPUTS / name).write_bytes(content)
        return f"file://{jail.INPUTS}/work"

    def _bring(self, url, given):
        moved = {PROJECT: jail.HOME / "new/place"} if given.get("map") else None
        return Workspace.pull(url, name="it", map=moved)


class AgentFs(_Import):
    watched = tuple(f"chimera.remote.agentfs.{name}" for name in ("reader", "database", "calls"))
    again = "again.db"
    _COLUMNS = (
        "fs_config (key, value)",
        "fs_overlay_config (key, value)",
        "fs_inode (ino, mode, uid, gid, size, mtime, mtime_nsec)",
        "fs_dentry (name, parent_ino, ino)",
        "fs_data (ino, chunk_index, data)",
        "fs_symlink (ino, target)",
        "fs_whiteout (path)",
        "tool_calls (id, name, parameters, error, started_at, completed_at)",
        "chimera_config (key, value)",
        "chimera_file (name, start, data)",
        "chimera_xattr (ino, name, value)",
    )

    def seeds(self):
        modes = (0o40755, 0o100644, 0o120777, 0o40700, 0o10644)
        plain = {
            "fs_config": [["chunk_size", "4"], ["schema_version", "0.4"]],
            "fs_overlay_config": [["base_path", str(PROJECT)]],
            "fs_inode": [[n, mode, 0, 0, 6, 5, 1] for n, mode in enumerate(modes, 1)],
            "fs_dentry": [["notes", 1, 2], ["l", 1, 3], ["d", 1, 4], ["twin", 4, 2], ["f", 4, 5]],
            "fs_data": [[2, 0, "gues"], [2, 1, "t\n"]],
            "fs_symlink": [[3, "../.."]],
            "fs_whiteout": [["/gone"]],
            "tool_calls": [[1, "run", "{}", None, 5, 6]],
            "damage": [[0, "S"]],
        }
        own = {
            "chimera_config": [["format", "1"], ["owners", "1"], ["last_call", "0"]],
            "chimera_file": [["copies", 0, samples.COPY]],
            "chimera_xattr": [[2, "user.a", "a"]],
        }
        return [plain, plain | own | {"manifest": samples.MANIFEST, "bases": samples.BASES}]

    def _build(self, given):
        rows = {name: given.get(name, []) for name in (each.split()[0] for each in self._COLUMNS)}
        if "manifest" in given:
            spelled, bases = json.dumps(given["manifest"]), mutations.lines(given["bases"]).decode()
            rows["chimera_config"] = [*rows["chimera_config"], ["manifest", spelled]]
            rows["chimera_file"] = [*rows["chimera_file"], ["bases", 0, bases]]
        with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
            db.execute("PRAGMA page_size = 512")
            for table, name in zip(self._COLUMNS, rows, strict=True):
                db.execute(f"CREATE TABLE {table}")
                for row in rows[name]:
                    values = [
                        mutations.raw(each) if isinstance(each, str) else each for each in row
                    ]
                    db.execute(f"INSERT INTO {name} VALUES ({','.join('?' * len(row))})", values)
            (jail.INPUTS / "in").write_bytes(mutations.damaged(db.serialize(), given["damage"]))
        return jail.INPUTS / "in"
