import pytest

from support.isolated import PUBLIC, PUBLIC6
from support.name_server import NameServer
from support.tcp import Greeter

ONE, TWO = PUBLIC[:2]


@pytest.fixture
def names():
    records = {
        "one.example.test": [ONE, ("TXT", "first"), ("MX", "10 mail.example.test.")],
        "deep.sub.example.test": [ONE],
        "two.other.test": [TWO, ("TXT", "second")],
        "six.example.test": [PUBLIC6],
        "loop.example.test": ["127.0.0.1"],
    }
    with NameServer(records) as server:
        yield server


@pytest.fixture
def greeters():
    """By ADDRESS:PORT."""
    places = [(each, port) for each in (ONE, TWO, PUBLIC6, "127.0.0.1") for port in (443, 7000)]
    servers = {f"{address}:{port}": Greeter(address, port) for address, port in places}
    yield servers
    for server in servers.values():
        server.close()
