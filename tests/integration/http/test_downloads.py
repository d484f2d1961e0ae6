"""An agent's profile lets real package managers download, and nothing upload."""

import hashlib
import io
import json
import shlex
import sys
import tarfile
import zipfile

import pytest

from support import web
from support.isolated import LAN, PUBLIC
from support.name_server import NameServer
from support.scratch import eventually, need

pytestmark = pytest.mark.isolated
AGENT = ("--profile", "claude")
USUAL, MIRROR = ("pypi.org", "registry.npmjs.org"), "mirror.corp.test"
WHEEL = "tiny-1.0-py3-none-any.whl"
MANIFEST = json.dumps({"name": "tiny", "version": "1.0.0"})
GET = "get() { curl -s -o /dev/null -w '%{http_code} ' \"$@\" || :; }\n"


def _wheel():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        info = "tiny-1.0.dist-info/"
        archive.writestr(info + "METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr(info + "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(info + "RECORD", "")
    return buffer.getvalue()


def _tarball():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("package/package.json")
        member.size = len(MANIFEST)
        archive.addfile(member, io.BytesIO(MANIFEST.encode()))
    return buffer.getvalue()


def registry(address, tls, npm):
    """For pip and npm at once. `npm` is its URL for the latter."""
    server, tarball = web.Server(address, 443, tls=tls), _tarball()
    dist = {"tarball": f"{npm}/tiny.tgz", "shasum": hashlib.sha1(tarball).hexdigest()}
    versions = {"1.0.0": json.loads(MANIFEST) | {"dist": dist}}
    base = npm.removeprefix("https://").partition("/")[2]
    base = "/" + base if base else ""
    for path, body, kind in (
        ("/simple/tiny/", f'<a href="/{WHEEL}">{WHEEL}</a>', "text/html"),
        (f"/{WHEEL}", _wheel(), "application/zip"),
        (f"{base}/tiny", json.dumps({"name": "tiny", "versions": versions}), "application/json"),
        (f"{base}/tiny.tgz", tarball, "application/gzip"),
    ):
        server.routes[path] = lambda h, b=body, k=kind: h.reply(b, headers={"Content-Type": k})
    server.routes[f"{base}/-/npm/v1/security/advisories/bulk"] = lambda h: (
        list(h.pieces()),
        h.reply("{}"),
    )
    return server


@pytest.fixture
def servers(ca, cleanup):
    cleanup.enter_context(NameServer({MIRROR: [LAN[0]], **dict.fromkeys(USUAL, PUBLIC[:1])}))
    usual = registry(PUBLIC[0], ca.context(*USUAL), f"https://{USUAL[1]}")
    mirror = registry(LAN[0], ca.context(MIRROR), f"https://{MIRROR}/npm")
    return cleanup.enter_context(usual), cleanup.enter_context(mirror)


@pytest.fixture
def mirrored(scratch, ca):
    """The mirror's CA is named only in these files."""
    (scratch.home / ".pip").mkdir()
    pip = f"[global]\nindex-url = https://{MIRROR}/simple\ncert = {ca.path}\n"
    (scratch.home / ".pip/pip.conf").write_text(pip)
    (scratch.home / ".npmrc").write_text(f"registry=https://{MIRROR}/npm/\ncafile={ca.path}\n")


@pytest.mark.slow
def test_pip_and_npm_install_from_a_private_mirror_and_cannot_publish(scratch, servers, mirrored):
    usual, mirror = servers
    scratch.write({"package.json": json.dumps({"name": "mine", "version": "1.0.0"})})
    script = f"""
        {sys.executable} -m pip -q download --disable-pip-version-check tiny
        {need("npm")} install --no-update-notifier tiny
        ls {WHEEL} node_modules/tiny/package.json
        refused npm publish --no-update-notifier --//{MIRROR}/npm/:_authToken=dummy
    """

    done = scratch.run(script, *AGENT)

    assert "found 0 vulnerabilities" in done.stdout
    assert f"PUT https://{MIRROR}/npm/mine once; `--allow-host {MIRROR}`" in done.stderr
    sent = [each.path for each in mirror.requests if each.method != "GET"]
    assert sent == ["/npm/-/npm/v1/security/advisories/bulk"]
    assert not usual.connections


def test_nothing_that_could_upload_reaches_a_registry(scratch, servers, ca):
    usual, url = servers[0], f"https://{USUAL[1]}"
    audit = "/-/npm/v1/security/advisories/bulk"
    uploads = [
        *(f"-X {method} {url}/a" for method in ("POST", "PUT", "DELETE", "get")),
        f"-X GET -d x {url}/a",
        f"-X GET -d x --http1.1 -H 'Transfer-Encoding: chunked' {url}/a",
        f"-H 'X-HTTP-Method-Override: PUT' {url}/a",
        f"'{url}/a?_method=PUT'",
        f"--http1.1 -H 'Connection: Upgrade' -H 'Upgrade: websocket' {url}/a",
        *(f"-d x '{url}{path}'" for path in (f"/a{audit}", f"{audit}/a", f"{audit}?a")),
    ]
    script = GET + "".join(f"get {each}\n" for each in (f"{url}/a", f"-I {url}/a", *uploads))
    scratch.env["SSL_CERT_FILE"] = str(ca.path)

    done = scratch.run(script, *AGENT)

    assert done.stdout.split() == ["200", "200", *["403"] * len(uploads)]
    assert [each.method for each in usual.requests] == ["GET", "HEAD"]
    hint = shlex.split(done.stderr.split("`")[1])
    script = GET + f"get -d x {url}/a; get -d x https://pypi.org/; get https://pypi.org/"
    assert scratch.run(script, *AGENT, *hint).stdout == "200 403 200 "
    assert scratch.run(script, *AGENT, "--net", "none").stdout == "000 000 000 "


def test_a_mirror_takes_the_place_of_the_usual_registry(scratch, servers, mirrored):
    script = GET + f"get https://{MIRROR}/; get https://pypi.org/; get http://{MIRROR}/"

    assert scratch.run(script, *AGENT).stdout == "200 000 000 "


@pytest.mark.slow
def test_the_limit_holds_through_a_real_proxy_that_only_pips_settings_name(scratch, servers, ca):
    log, settings = scratch.root / "proxy.log", scratch.root / "proxy.conf"
    settings.write_text(f'Listen 127.0.0.1\nPort 3129\nLogFile "{log}"\nBasicAuth me dummy\n')
    scratch.spawn([need("tinyproxy"), "-d", "-c", settings])
    eventually(lambda: log.exists() and "Accepting" in log.read_text(), "the proxy")
    (scratch.home / ".pip").mkdir()
    pip = f"[global]\nproxy = http://me:dummy@127.0.0.1:3129\ncert = {ca.path}\n"
    (scratch.home / ".pip/pip.conf").write_text(pip)
    script = f"""{GET}
        {sys.executable} -m pip -q download --disable-pip-version-check tiny
        get -x localhost:3129 -d x https://pypi.org/legacy/
    """

    assert scratch.run(script, *AGENT).stdout == "403 "

    assert [each.path for each in servers[0].requests] == ["/simple/tiny/", f"/{WHEEL}"]
    assert "CONNECT pypi.org:443" in log.read_text()
