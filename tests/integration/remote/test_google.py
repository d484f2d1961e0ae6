"""A CI runner's `external_account`, against stand-ins for Google's token service and storage."""

import json
from urllib.parse import parse_qsl

import pytest

from support.web import Server

pytestmark = pytest.mark.isolated

EMPTY = "<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"


@pytest.fixture
def google(scratch):
    pytest.importorskip("google.auth")

    def exchange(handler):
        asked = dict(parse_qsl(b"".join(handler.pieces()).decode()))
        if asked["subject_token"] == "dummy-runner":
            handler.reply(json.dumps({"access_token": "dummy-access", "expires_in": 3600}))
        else:
            handler.reply(json.dumps({"error": "invalid_grant"}), 400)

    with Server(default=lambda handler: handler.reply(EMPTY)) as server:
        server.routes["/token"] = exchange
        url = f"http://127.0.0.1:{server.port}"
        account = {
            "type": "external_account",
            "audience": "dummy-pool",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{url}/token",
            "credential_source": {"file": str(scratch.project / "runner")},
        }
        scratch.write({"account.json": json.dumps(account), "runner": "dummy-runner"})
        scratch.env["GOOGLE_APPLICATION_CREDENTIALS"] = str(scratch.project / "account.json")
        scratch.env |= {"GOOGLE_BASE_URL": url, "GOOGLE_ALLOW_HTTP": "true"}
        yield server


def test_an_external_account_signs_in(scratch, google):
    scratch.chimera("workspace", "list", "gs://bucket/team")

    assert google.requests[-1].path.startswith("/bucket")
    assert google.requests[-1].headers["authorization"] == "Bearer dummy-access"


def test_a_refused_account_is_named(scratch, google):
    scratch.write({"runner": "dummy-stranger"})

    done = scratch.chimera("workspace", "list", "gs://bucket/team", status=None)

    assert done.returncode
    assert "cannot sign in to Google with " in done.stderr
    assert "invalid_grant" in done.stderr
