"""The host's name server, for tests that are `isolated`."""

import contextlib
import socket
import threading

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from support.isolated import NAMESERVER


class NameServer:
    """`records[NAME]` is a list of addresses, or of pairs such as ("TXT", "text")."""

    def __init__(self, records=()):
        self.records, self.asked = dict(records), []
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind((NAMESERVER, 53))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        while (received := self._socket.recvfrom(4096))[0]:
            query = dns.message.from_wire(received[0])
            (question,) = query.question
            name, reply = question.name.to_text(True).lower(), dns.message.make_response(query)
            self.asked.append(name)
            if name not in self.records:
                reply.set_rcode(dns.rcode.NXDOMAIN)
            for each in self.records.get(name, ()):
                kind, value = (
                    each if isinstance(each, tuple) else ("A" + "AAA" * (":" in each), each)
                )
                if dns.rdatatype.from_text(kind) == question.rdtype:
                    reply.answer.append(dns.rrset.from_text(question.name, 60, "IN", kind, value))
            self._socket.sendto(reply.to_wire(), received[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # It wakes the reader, though it reports ENOTCONN. A late query must still be answerable.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)
        self._thread.join()
        self._socket.close()
