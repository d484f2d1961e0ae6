"""Which CAs a server is checked against, and which a guest is given."""

import ssl
import subprocess
import sys

import pytest

from chimera.network.http import javastore
from support import web
from support.inspector import HOST
from support.scratch import need

pytestmark = pytest.mark.isolated
VARIABLES = "SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO"
VARIABLES += " CODEX_CA_CERTIFICATE"


@pytest.fixture
def company(server, tmp_path):
    made = web.Authority(tmp_path, "Company")
    server.tls = made.context(HOST)
    return made


@pytest.mark.parametrize("name", VARIABLES.split())
def test_the_hosts_settings_count_on_both_sides(inspect, server, company, tmp_path, name):
    pem, path = company.path.read_bytes(), tmp_path / "0123abcd.0"
    path.write_bytes(company.issue("a.test").read_bytes() + pem.replace(b"\n", b"\r\n"))
    environ = {name.encode(): bytes(tmp_path if name == "SSL_CERT_DIR" else path)}
    rig = inspect(server, allow=[HOST], environ=environ)
    path.unlink()
    assert rig.ask().status == 200
    files, variables = rig.inspector.trust()
    assert pem in files[b"ca-bundle.pem"] and pem in files[b"ca-extra.pem"]
    assert ssl.PEM_cert_to_DER_cert(pem.decode()) in javastore.read(files[b"cacerts"])
    assert not any(b"PRIVATE" in each for each in files.values())
    assert variables[b"SSL_CERT_FILE"] == b"/dev/chimera/ca-bundle.pem"
    assert name == "SSL_CERT_DIR" or variables[name.encode()].startswith(b"/dev/chimera/")


def test_a_damaged_setting_costs_no_other(inspect, server, tmp_path):
    (tmp_path / "bad").write_text(ssl.DER_cert_to_PEM_cert(b"\x30\x82\1\0" + bytes(256)))
    environ = {b"CURL_CA_BUNDLE": bytes(tmp_path / "bad"), b"PIP_CERT": b"/dev/zero"}
    assert (
        inspect(server, allow=[HOST], environ=environ | {b"DENO_CERT": b"/no"}).ask().status == 200
    )


@pytest.mark.parametrize("kind", ["JKS", "PKCS12"])
def test_the_users_own_java_store_is_extended(inspect, server, company, tmp_path, kind):
    store = ["-keystore", tmp_path / "store", "-storetype", kind, "-storepass", "dummy1"]
    words = [need("keytool"), "-importcert", "-noprompt", "-file", company.path, *store]
    subprocess.run(words, check=True, capture_output=True)
    option = "-Djavax.net.ssl.trustStore"
    given = f"-Xss1m {option}={tmp_path}/store {option}Password=dummy1".encode()
    rig = inspect(server, allow=[HOST], environ={b"JAVA_TOOL_OPTIONS": given})
    assert rig.ask().status == 200
    options = rig.inspector.trust()[1][b"JAVA_TOOL_OPTIONS"]
    assert options.startswith(given + f" {option}=/dev/chimera/cacerts".encode())


def test_each_sandbox_has_its_own_ca_and_a_long_name_is_no_obstacle(inspect, server, ca):
    name = f"{'a' * 60}.{HOST}"
    server.tls = ca.context(name)
    one, other = (inspect(server, f"https://{name}", allow=[name]) for _ in range(2))
    assert one.ask().status == 200
    one.context = other.context
    with pytest.raises(ssl.SSLCertVerificationError):
        one.connect()


def test_without_rules_cryptography_is_not_loaded():
    code = (
        "import sys; from chimera.network.http.inspector import Inspector\n"
        "Inspector(allow=[], deny=[], secrets=[], judge=None, record=None, environ={}, backend=0)\n"
        "assert 'cryptography' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
