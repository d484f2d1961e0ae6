"""The patch route says what it leaves out."""

import pytest

pytestmark = pytest.mark.isolated


def test_a_header_names_the_ignored_files(gateway):
    gateway.scratch.write({".gitignore": "*.log\n"})
    gateway.scratch.host("git init -q . && git add -A && git commit -qm first")
    box = gateway.create()
    box.run(r"echo kept > a; echo noise > $(printf '\342\202\254\r').log")
    route = f"/api/sandboxes/{box.id}/patch"

    plain, whole = gateway.http.get(route), gateway.http.get(route, params={"ignored": True})

    assert b"+kept" in plain.content
    assert b"+noise" not in plain.content
    assert plain.headers["Chimera-Warning"] == (
        r"left out of the patch, as ignored by git: 1 change (\u20ac\r.log); "
        "ignored=true or a path adds them"
    )
    assert b"+noise" in whole.content
    assert "Chimera-Warning" not in whole.headers
