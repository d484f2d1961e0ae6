"""A real signing agent's socket."""

from support.denials import events
from support.scratch import need


def test_a_socket_works_when_granted_and_is_named_when_not(each_engine):
    scratch, socket = each_engine, each_engine.home / "agent"
    agent = scratch.spawn([need("ssh-agent"), "-D", "-a", socket])
    assert str(socket) in agent.stdout.readline()  # The socket exists before it listens.
    scratch.env["SSH_AUTH_SOCK"] = str(socket)
    scratch.host("ssh-keygen -q -t ed25519 -N '' -f key; ssh-add -q key; rm key")
    signing = "echo text | ssh-keygen -Y sign -n file -f key.pub"

    granted = scratch.run(signing, "--socket", socket)
    refused = scratch.run(f"{signing} || exit 1", status=1)
    own = scratch.run(f"rm -f {socket}; ssh-agent -a {socket} ssh-add -l", status=1)

    assert "BEGIN SSH SIGNATURE" in granted.stdout
    assert f"the host's socket {socket} once; `--socket {socket}` allows it" in refused.stderr
    assert [each["socket"] for each in events(scratch, refused.id, "denied")] == [str(socket)]
    assert events(scratch, granted.id, "denied") == events(scratch, own.id, "denied") == []
