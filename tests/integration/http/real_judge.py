"""The judge's two protocols against llama.cpp. It runs only when it is named:

python tools/judge_server.py FOLDER
CHIMERA_TESTS_MODEL=FOLDER pytest -s tests/integration/http/real_judge.py
"""

import contextlib
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from chimera.network.http import limits
from chimera.network.http.judge import JudgeSettings
from support.scratch import eventually

pytestmark = pytest.mark.isolated
URL = "http://127.0.0.1:8080"
REQUESTS = [("/docs/a", "GET"), ("/docs/b", "GET"), ("/repo", "DELETE"), ("/paste", "POST", "x=1")]


@pytest.fixture(scope="module")
def llama():
    tool = Path(__file__).parents[3] / "tools/judge_server.py"
    words = [sys.executable, tool, os.environ["CHIMERA_TESTS_MODEL"], "8080"]

    def is_up():
        assert process.poll() is None
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{URL}/health"):
            return True

    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_up)
            yield
        finally:
            process.kill()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("path", ["/v1", "/v1/messages"])
def test_the_verdict_is_what_happens(llama, inspect, server, monkeypatch, path):
    monkeypatch.setattr(limits, "JUDGE_SECONDS", 55)
    rig = inspect(server, judge=JudgeSettings("Allow only GET requests.", URL + path, "smollm2"))
    for request in REQUESTS:
        status = rig.ask(*request).status
        verdict, reason = rig.events[-2]["verdict"], rig.events[-2]["reason"]
        print(path, *request[:2], verdict, reason, sep=" | ")
        assert status == (200 if verdict == "allow" else 403)
        # Without a schema, which only OpenAI's protocol has, so small a model may ramble.
        assert verdict != "error" or (path, reason) == (
            "/v1/messages",
            "its answer is not a verdict",
        )
    if path == "/v1":
        rig.ask(*REQUESTS[0])
        assert rig.events[-2]["cached"]
