"""A guest's network settings: files in /etc, and which variables it does not get.

Every run loads this, so it imports next to nothing.
"""

import os

from chimera.isolation.spec import PROVIDED, ProvidedFile

PROXY_VARIABLES = frozenset(
    case(kind)
    for kind in (b"http_proxy", b"https_proxy", b"all_proxy", b"ftp_proxy")
    for case in (bytes.lower, bytes.upper)
)
"""Chimera goes through the host's proxy in the guest's place.

`no_proxy` stays, for tools whose own settings name a proxy.
"""

# It has no search domains, since the host's resolver applies those.
_RESOLV_CONF = b"nameserver 127.0.0.1\noptions timeout:15 attempts:1\n"
_MAX_HOSTS_READ = 1 << 16
"""Lists that block advertising are far longer. The name server answers for the rest."""
_COVERED = {
    b"resolv.conf": (b"/etc/resolv.conf",),
    b"hosts": (b"/etc/hosts",),
    b"ca-bundle.pem": (
        b"/etc/ssl/certs/ca-certificates.crt",
        b"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        b"/etc/ca-certificates/extracted/tls-ca-bundle.pem",
        b"/var/lib/ca-certificates/ca-bundle.pem",
    ),
    b"cacerts": (b"/etc/ssl/certs/java/cacerts", b"/etc/pki/ca-trust/extracted/java/cacerts"),
}


def loopback_names(hosts_file: bytes, hostname: bytes) -> list[list[bytes]]:
    """The rows of the guest's /etc/hosts, each an address and its names.

    Other names are left to the name server, which thus learns what an address stands for.
    """
    lines = hosts_file.removeprefix(b"\xef\xbb\xbf").splitlines()
    rows = [row for line in lines if len(row := line.partition(b"#")[0].split()) > 1]
    kept = [row for row in rows if row[0].startswith(b"127.") or row[0] == b"::1"]
    if not any(b"localhost" in row for row in kept):
        kept[:0] = [[b"127.0.0.1", b"localhost"], [b"::1", b"localhost"]]
    if hostname and not any(hostname in row for row in kept):
        aliases = next((row[1:] for row in rows if hostname in row), [hostname])
        kept.append([b"127.0.1.1", *aliases])
    return kept


def read_loopback_names() -> list[list[bytes]]:
    try:
        with open("/etc/hosts", "rb") as file:
            content = file.read(_MAX_HOSTS_READ)
    except OSError:
        content = b""
    if len(content) == _MAX_HOSTS_READ:
        content = content.rpartition(b"\n")[0]
    return loopback_names(content, os.fsencode(os.uname().nodename))


def provided(rows: list[list[bytes]], trusted: dict[bytes, bytes]) -> tuple[ProvidedFile, ...]:
    """`rows` are from `loopback_names`, and `trusted` has certificate stores by name."""
    hosts = b"".join(b" ".join(row) + b"\n" for row in rows)
    files = {b"resolv.conf": _RESOLV_CONF, b"hosts": hosts, **trusted}
    return tuple(
        ProvidedFile(PROVIDED + b"/" + name, content, _covered(name))
        for name, content in files.items()
    )


def _covered(name: bytes) -> tuple[bytes, ...]:
    """A symlink is covered itself, since what it leads to may be replaced at any time."""
    there = filter(os.path.lexists, _COVERED.get(name, ()))
    found = (os.path.join(os.path.realpath(os.path.dirname(p)), os.path.basename(p)) for p in there)
    return tuple(dict.fromkeys(path for path in found if not os.path.isdir(path)))
