"""Plain TCP servers, and a guest's probe of them."""

import socket

from support.scratch import python
from support.web import Server


class Greeter(Server):
    """Speaks first, as SSH and SMTP do, and then sends back what it gets."""

    def talk(self, peer):
        peer.sendall(b"hello %s:%d\n" % (self.address.encode(), self.port))
        while data := peer.recv(1 << 16):
            peer.sendall(data)
        peer.shutdown(socket.SHUT_WR)


_PROBE = """
    import errno, socket, sys
    for target in sys.argv[1:]:
        host, _, port = target.rpartition(":")
        try:
            with socket.create_connection((host.strip("[]"), int(port))) as line:
                assert line.getpeername()[1] == int(port), line.getpeername()
                line.sendall(b"ping\\n")
                stream = line.makefile()
                said = (stream.readline() + stream.readline()).split()
                print(target, said[1] if said[2:] == ["ping"] else said, flush=True)
        except socket.gaierror:
            print(target, "unknown", flush=True)
        except OSError as error:
            print(target, errno.errorcode[error.errno], flush=True)
"""


def probing(*targets):
    """A command that prints, for each HOST:PORT, the `Greeter` that it reaches or the error."""
    return python(_PROBE, *targets)


def reached(output):
    return dict(line.split(" ", 1) for line in output.splitlines())
