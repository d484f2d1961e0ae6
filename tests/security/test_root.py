"""What root's guests get. Nothing here writes outside scratch directories, even with no sandbox."""

import os

import pytest

from support import hosts
from support.canaries import Server
from support.scratch import Guest, need, python

pytestmark = pytest.mark.root


@pytest.mark.core
def test_every_owner_is_mapped_and_kept(each_engine):
    each_engine.write({"theirs/file": "old\n", "mine": ""})
    each_engine.host("chown -R 12345:23456 theirs; chmod 700 theirs")
    before = each_engine.snapshot()
    look = "stat -c %u:%g moved moved/file mine"
    work = "echo new >> theirs/file; " + python("import os; os.rename('theirs', 'moved')")

    done = each_engine.run(f"{work}; chown 70000:70001 mine; {look}")

    assert done.stdout.split() == ["12345:23456", "12345:23456", "70000:70001"]
    assert each_engine.snapshot() == before
    each_engine.apply(done.id)
    assert each_engine.host(look).stdout == done.stdout


@pytest.mark.core
def test_only_the_file_and_identity_capabilities_remain(each_engine):
    chown, dac_override, fowner, fsetid, setgid, setuid, setfcap = 0, 1, 3, 4, 6, 7, 31
    kept = sum(1 << bit for bit in (chown, dac_override, fowner, fsetid, setgid, setuid, setfcap))
    masks = each_engine.run("grep -E 'Cap(Eff|Prm|Bnd)' /proc/self/status").stdout.split()[1::2]
    assert [int(mask, 16) for mask in masks] == [kept] * 3


def test_a_guest_can_become_another_user(each_engine):
    become = "import os; os.setgroups([7]); os.setgid(8); os.setuid(9); os.execlp('id', 'id', '-G')"
    assert each_engine.run(python(become)).stdout == "8 7\n"


@pytest.mark.core
def test_the_machines_settings_are_read_only(each_engine):
    code = """
        import os
        for path in ("/sys", "/sys/kernel", "/proc/sys/kernel/core_pattern", "/proc/sysrq-trigger"):
            if os.path.exists(path):
                try:
                    os.open(path, os.O_WRONLY)
                except OSError:
                    print("closed", os.access(path, os.W_OK))
                else:
                    print("open")
    """
    for flags in ([], ["--rw", "/"]):
        if not (flags and each_engine.refuses_nested_grant(*flags)):
            said = each_engine.run(python(code), *flags).stdout
            assert set(said.splitlines()) == {"closed False"}


@pytest.mark.parametrize("flags", ["", "--rw .", "--ro ."])
def test_there_are_no_devices(each_engine, flags):
    each_engine.host("mknod zero c 1 5")
    script = """
        find /dev -type b
        if mknod new c 1 3; then echo made; fi
        if head -c1 zero; then echo read; fi
    """
    assert each_engine.run(script, *flags.split()).stdout == ""


def test_secrets_and_sockets_are_closed_to_root_too(each_engine):
    each_engine.write({"../.netrc": "dummy-secret", "../.aws/credentials": "dummy-secret"})
    servers = [Server(each_engine, each_engine.project / "socket"), Server(each_engine)]
    script = "; ".join(server.probe() for server in servers) + "; grep -rhsx dummy-secret ~ || true"
    assert each_engine.run(script).stdout == "refused\nrefused\n"
    assert each_engine.host(script).stdout == "sent\nsent\n" + "dummy-secret\n" * 2


def test_installing_a_deb(each_engine):
    scratch = each_engine
    control = "Package: chimera-canary\nVersion: 1\nArchitecture: all\nMaintainer: Test\n"
    scratch.write(
        {
            "deb/DEBIAN/control": control + "Description: made by a test\n",
            "deb/DEBIAN/postinst": "#!/bin/sh\necho configured > /etc/chimera-canary\n",
            "deb/usr/bin/chimera-canary": "#!/bin/sh\ncat /etc/chimera-canary\n",
        }
    )
    scratch.host(f"chmod -R 755 deb; {need('dpkg-deb')} --build deb canary.deb")
    # Should the sandbox fail, the package lands in these overlays and not on the machine.
    net = scratch.root / "net"
    outer = Guest(scratch.spawn([need("unshare"), "--mount", "bash"]))
    for top in ("usr", "etc", "var"):
        layers = f"lowerdir=/{top},upperdir={net}/upper/{top},workdir={net}/work/{top}"
        outer.ask(f"mkdir -p {net}/{{upper,work}}/{top}; mount -t overlay -o {layers} net /{top}")
    scratch.prefix = [
        "nsenter",
        f"--target={outer.process.pid}",
        "--mount",
        "env",
        f"-C{scratch.project}",
    ]

    workspace = scratch.run("dpkg -i canary.deb").id

    assert (
        scratch.run("dpkg -V chimera-canary; chimera-canary", "-w", workspace).stdout
        == "configured\n"
    )
    wanted = {"A /usr/bin/chimera-canary", "A /etc/chimera-canary", "M /var/lib/dpkg/status"}
    assert wanted <= set(scratch.diff(workspace))
    assert [os.listdir(upper) for upper in (net / "upper").iterdir()] == [[], [], []]


@pytest.mark.parametrize("lacks", ["sys_admin", "user namespaces"])
def test_root_with_less_than_everything(each_engine, lacks):
    each_engine.write({"folder/file": "old\n", "../.netrc": "dummy"})
    each_engine.host("chown -R 12345:12345 folder")
    if lacks == "sys_admin":
        each_engine.prefix = [need("setpriv"), "--bounding-set=-sys_admin"]
    else:
        hosts.without_user_namespaces(each_engine)
    before = each_engine.snapshot()
    script = "echo new >> folder/file; mv folder moved; stat -c %u moved/file; cat ~/.netrc || true"
    done = each_engine.run(script)
    assert (done.stdout, each_engine.snapshot()) == ("12345\n", before)
    assert each_engine.diff(done.id) == ["D folder", "A moved", "A moved/file"]


def test_the_shared_entries_of_proc_keep_their_modes(each_engine):
    """In a network namespace of the test's own, whose entries are nobody else's."""
    each_engine.prefix = [need("unshare"), "--net"]
    script = "if chmod 600 /proc/self/net/dev; then echo changed; fi"
    assert (each_engine.host(script).stdout, each_engine.run(script).stdout) == ("changed\n", "")
