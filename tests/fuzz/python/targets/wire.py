"""Bytes from a socket or from a guest's file: DNS, TLS, the control protocol, git's index, JSON."""

import hashlib
import json
import os
import socket
import ssl
import struct
from contextlib import closing, suppress

import dns.message

from chimera import ChimeraError, jsontext
from chimera.control import client
from chimera.control import messages as protocol
from chimera.control.commands import CommandRequest
from chimera.network import dns as names
from chimera.network import sniffing
from chimera.policy import hosts
from chimera.workspace import gitindex
from fuzz.python import mutations
from fuzz.python.targets import is_refused


class Dns:
    """dnspython must read each reply, and see the same question in it."""

    watched = ("chimera.network.dns", "chimera.policy.hosts")
    is_structured = False

    def seeds(self):
        asked = [("Example.test", "A"), ("_a._tcp.x.test", "SRV"), (("a" * 62 + ".") * 4, "AAAA")]
        return [dns.message.make_query(*each, id=7, use_edns=0).to_wire() for each in asked]

    def take(self, data):
        try:
            asked = names.question(data)
        except ValueError:
            return False
        found = [bytes(4)] if asked.kind == names.A and asked.name else []
        reply = dns.message.from_wire(names.reply(asked, names.NO_ERROR, found))
        (question,) = reply.question
        assert (reply.id, question.rdtype, len(reply.answer)) == (asked.id, asked.kind, len(found))
        if asked.name:
            assert question.name.to_text().lower() == asked.name + "."
            assert hosts.canonical(asked.name) == asked.name
            sent = names.query(9, asked)
            again = names.question(sent)
            assert (again.name, again.kind) == (asked.name, asked.kind)
            answer = names.reply(again, names.NO_ERROR, found)
            assert names.passed_on(answer, sent, asked) == names.reply(asked, names.NO_ERROR, found)
            names.passed_on(data, sent, asked)
        return True


def _sized(width, body):
    return len(body).to_bytes(width) + body


class Tls:
    """If OpenSSL finds a server's name, it is the one that the rules were held against."""

    watched = ("chimera.network.sniffing",)
    is_structured = False

    def __init__(self):
        self._context, self._heard = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
        self._context.sni_callback = lambda _, name, __: self._heard.append(name)

    def seeds(self):
        name = b"\0\0" + _sized(2, _sized(2, b"\0" + _sized(2, b"example.test")))
        rest = b"\0\x0a" + _sized(2, _sized(2, b"\0\x17")) + b"\0\x0d\0\4\0\2\4\3"
        start = b"\3\3" + bytes(33) + _sized(2, b"\xc0\x2b") + b"\1\0"
        hello = b"\1" + _sized(3, start + _sized(2, name + rest))
        cuts = ([hello], [hello[:2], hello[2:60], hello[60:]], [b"\1" + _sized(3, start)])
        records = [b"".join(b"\x16\3\1" + _sized(2, part) for part in each) for each in cuts]
        assert self._openssl(records[0]) == ["example.test"]
        return [*records, b"GET / HTTP/1.1\r\n", b"SSH-2.0-x\r\n"]

    def _openssl(self, data):
        incoming, self._heard[:] = ssl.MemoryBIO(), []
        incoming.write(data)
        with suppress(ssl.SSLError):
            self._context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
        return self._heard

    def take(self, data):
        kind, half = sniffing.protocol(data), data[: len(data) // 2]
        sniffing.is_greeting(data)
        if len(half) > 1 and sniffing.is_decisive(half):
            assert sniffing.protocol(half) == kind
        if kind != sniffing.TLS:
            return kind != sniffing.OTHER
        is_whole = sniffing.has_hello(data)
        try:
            name = sniffing.server_name(data)
        except ValueError:
            return False
        assert is_whole
        if name is None or name.isascii():
            assert self._openssl(data) in ([], [name and name.decode()])
        return True


def _over_a_socket(data, read):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        return read(ours)


class Framing:
    watched = ("chimera.control.messages",)
    is_structured = False

    def seeds(self):
        first = protocol.encode([(b"do", b"exec"), (b"fd", b"1"), (b"fd", b"2"), (b"env", b"A=b")])
        return [first, first + protocol.encode([]) + protocol.encode([(b"number", b"9")])]

    def take(self, data):
        try:
            messages = _over_a_socket(data, self._all)
            for message in messages:
                fields = [(key, value) for key in message for value in message[key]]
                assert _over_a_socket(protocol.encode(fields), self._all) == [message]
                assert all(0 <= each <= 9 for each in message.numbers(b"fd", 9))
        except ChimeraError as error:
            return is_refused(error)
        return bool(messages)

    def _all(self, connection):
        with closing(protocol.MessageReader(connection)) as reader:
            while reader.fill():
                pass
            return list(iter(reader.take, None))


class Replies:
    """What a client makes of a sandbox's answers."""

    watched = ("chimera.control.messages", "chimera.control.client")
    is_structured = True

    def seeds(self):
        exited = {"event": "exited", "status": "256", "timeout": "1.5", "remark": "x"}
        return [
            [{"event": "started", "pid": "2"}, exited | {"withheld": "A", "hidden": "/a"}],
            [exited | {"status": "9", "ended": "1", "restarts": "apply"}],
            [exited, {"event": "failed", "step": "execve", "errno": "2", "remark": "x"}],
            [exited, {"event": "failed", "step": "chdir", "errno": "13"}],
            [exited, {"event": "error", "kind": "usage", "message": "no"}],
        ]

    def take(self, replies):
        with mutations.building():
            rows = [
                [tuple(map(mutations.raw, field)) for field in each.items()] for each in replies
            ]
        try:
            return _over_a_socket(b"".join(map(protocol.encode, rows)), self._follow)
        except ChimeraError:
            return False

    def _follow(self, connection):
        line = client.ControlClient.__new__(client.ControlClient)
        line.id, line.reader = "0" * 8, protocol.MessageReader(connection)
        while not (end := client.outcome(line.receive(), CommandRequest((b"x",), b"/", {}, None))):
            pass
        os.waitstatus_to_exitcode(end.status)
        return True


class GitIndex:
    """An essence leaves out cached stat data, and never what is staged."""

    watched = ("chimera.workspace.gitindex",)
    is_structured = False

    def seeds(self):
        return [self._index(version, size) for version in (2, 3, 4) for size in (20, 32)]

    def _index(self, version, size):
        content = struct.pack(">4sII", b"DIRC", version, 2)
        for name in (b"a", b"dir/file"):
            flags = struct.pack(">H", len(name) | 0x4000 * (version == 3)) + b"\0\0" * (
                version == 3
            )
            row = (
                struct.pack(">10I", *[0o100644] * 10) + hashlib.sha256(name).digest()[:size] + flags
            )
            row += b"\0" + name + b"\0" if version == 4 else name
            content += row + (b"" if version == 4 else bytes(8 - len(row) % 8))
        return content + b"TREE" + _sized(4, b"cache") + b"link" + _sized(4, b"x") + bytes(size)

    def take(self, data):
        essence = gitindex.without_stat_data(data)
        assert len(essence) <= len(data) + 8
        if essence == b"raw " + data:
            return False
        if data[8:12] != bytes(4):
            for place, matters in ((12, False), (36, True), (52, True)):  # ctime, mode and hash
                other = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
                assert (gitindex.without_stat_data(other) != essence) == matters
        return True


def _no_constant(name):
    raise ValueError(name)


class Json:
    """Against the standard library's, held to RFC 8259."""

    watched = ("chimera.jsontext", "json.decoder")
    is_structured = False

    def seeds(self):
        return [b'{"a":[1,-2.5e300,true,false,null],"\\udcff\\n":{"":"\xc3\x9f"}}', b"[[1e30],[]]"]

    def take(self, data):
        assert os.fsencode(json.loads(jsontext.dumps(data))) == data
        try:
            value = jsontext.loads(data)
        except ValueError:
            return False
        assert value == json.loads(data, parse_constant=_no_constant)
        with suppress(RecursionError):  # Chimera writes nothing that is nested deeply.
            assert jsontext.dumps(value) == json.dumps(
                value, separators=(",", ":"), allow_nan=False
            )
        return True
