"""A profile that an earlier release read must mean the same today."""

from pathlib import Path

from chimera.policy import parsing
from chimera.policy.options import Policy

STORED = Path(__file__).parent / "stored"
AIDERS_MODEL_LIST = (
    "GET raw.githubusercontent.com/BerriAI/litellm/main/model_prices_and_context_window.json"
)
"""It comes with the agent, not from the profile."""


def test_every_key_of_the_first_release(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    read = parsing.parse({"profile": str(STORED / "profile-1.toml")}, b"/work", b"/home/me")
    assert (read.rm, read.engine) == (True, "kernel")
    assert read.policy == Policy(
        agent=("aider",),
        strict=True,
        hide=(b"/home/me/Documents",),
        hide_patterns=((b"/work", b"**/.env"),),
        show=(b"/home/me/.npmrc",),
        ro=(b"/work/vendor",),
        mapped=(("ro", b"/opt/data", b"/data"),),
        rw=(b"/home/me/.cache/pip",),
        cow=(b"/srv/site",),
        only=(b"/usr",),
        tmpfs=(b"/scratch",),
        socket=(b"/run/db.sock",),
        rootfs=b"/srv/root",
        device=(b"/dev/kvm",),
        net="nat",
        allow_host=("*.example.test", "192.0.2.0/24:22"),
        deny_host=("ads.example.test",),
        publish=("8080:3000",),
        allow_http=("GET api.example.test/v1/*", AIDERS_MODEL_LIST),
        deny_http=("DELETE api.example.test/*",),
        secret=("TOKEN@api.example.test",),
        judge="Only reading.",
        judge_url="https://judge.example.test/v1",
        judge_model="small",
        record=b"/work/traffic.har",
        timeout=600,
        mem=2 << 30,
        cpu=0.5,
        pids=200,
        disk=1 << 30,
        io_rbps=10 << 20,
        io_wbps=65536,
        deny_syscall=("mincore", "personality"),
        allow_syscall=("ptrace",),
        allow_exec=(b"/usr/bin",),
        on_deny="ask",
        audit=True,
        guard=True,
        env=(b"CI=1",),
    )
