import contextlib
import subprocess
from pathlib import Path

import pytest

from support import web
from support.inspector import HOST, Inspected
from support.scratch import need


@pytest.fixture(scope="session")
def ca(tmp_path_factory):
    return web.Authority(tmp_path_factory.mktemp("ca"))


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def server(ca, cleanup):
    return cleanup.enter_context(web.Server(tls=ca.context(HOST, "127.0.0.1")))


@pytest.fixture
def plain(cleanup):
    return cleanup.enter_context(web.Server())


@pytest.fixture
def inspect(ca, cleanup):
    def inspect(server, *arguments, **options):
        made = Inspected(ca, server.port, *arguments, **options)
        cleanup.callback(made.close)
        return made

    return inspect


@pytest.fixture(scope="session")
def node(ca):
    """A server that prefers HTTP/2. `port` has TLS, and `bare.port` needs prior knowledge."""
    words = [need("node"), Path(__file__).with_name("server.js"), ca.issue(HOST, "localhost")]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.port, bare = map(int, process.stdout.readline().split())
        process.bare = type("Bare", (), {"port": bare})
        yield process
