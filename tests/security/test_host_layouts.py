"""Hosts that are laid out or restricted in other ways, each built in a private namespace."""

import errno
import json

import pytest

from support import hosts
from support.canaries import Server
from support.scratch import BARE, need, python
from support.selection import AUTOMATIC


@pytest.mark.parametrize(
    "point", [pytest.param("sub/disk", marks=pytest.mark.core), "disk", "../disk"]
)
def test_a_second_file_system(each_engine, point):
    scratch = each_engine
    scratch.write({"file": "old\n", "gone": "", "sub/file": "old\n", "other/file": "old\n"})
    hosts.private_mounts(scratch, f"mkdir {point}; mount -t tmpfs tmpfs {point}")
    scratch.host(f"echo old > {point}/file; touch {point}/gone")
    look = "cd; find project disk -printf '%p %y %m\\n' | sort; grep -r . project disk | sort"
    before = scratch.host(look).stdout
    directories = (".", "sub", "other", point)
    work = "".join(
        f"echo new >> {directory}/file; echo new > {directory}/added; " for directory in directories
    )

    done = scratch.run(f"{work} rm gone {point}/gone; {look}", "--show", point)

    assert scratch.host(look).stdout == before
    disk = point.replace("..", str(scratch.home))
    wanted = {"D gone", f"D {disk}/gone"}
    for directory in ("", "sub/", "other/", f"{disk}/"):
        wanted |= {f"M {directory}file", f"A {directory}added"}
    assert set(scratch.diff(done.id)) == wanted
    assert scratch.run(look, "-w", done.id).stdout == done.stdout
    scratch.apply(done.id, "--all", "--yes")
    assert scratch.host(look).stdout == done.stdout


def test_a_workspace_does_not_depend_on_the_hosts_mounts(each_engine):
    each_engine.write({"sub/gone": "", "sub/disk/covered": "", "file": "old\n"})
    workspace = each_engine.run("rm sub/gone; echo new > file; echo new > sub/disk/added").id
    hosts.private_mounts(each_engine, "mount -t tmpfs tmpfs sub/disk")
    done = each_engine.run("ls sub; cat file sub/disk/added", "-w", workspace)
    assert done.stdout == "disk\nnew\nnew\n"


def test_read_only_and_single_file_mounts(each_engine):
    each_engine.write({"source/file": "old\n", "single": "", "frozen/covered": ""})
    script = "mount --bind -o ro source frozen; mount --bind source/file single"
    hosts.private_mounts(each_engine, script)
    before = each_engine.snapshot()
    work = "cat frozen/file single; touch frozen/new || echo refused; echo new > single || true"
    assert each_engine.run(work).stdout == "old\nold\nrefused\n"
    assert each_engine.snapshot() == before


@pytest.mark.parametrize(
    "mount",
    [
        "mount --bind ~ ../../alias",
        "mount --bind ~/.aws ../../alias",
        "mount --bind ~/.aws/sso ../../alias",
        "mount --bind private ../../alias",
        "touch ../../alias/file; mount --bind ~/.netrc ../../alias/file",
        "mkdir disk; mount -t tmpfs tmpfs disk",
        "mount -t tmpfs tmpfs ~/.aws; echo dummy-secret > ~/.aws/credentials",
    ],
    ids=["home", "folder", "part", "hidden", "file", "beside", "on-it"],
)
def test_a_secret_is_hidden_wherever_it_is_mounted(each_engine, mount):
    names = ("../.netrc", "../.aws/sso/token", "private/token", "token", "../../notes")
    each_engine.write(dict.fromkeys(names, "dummy-secret"))
    (each_engine.root / "alias").mkdir()
    hosts.private_mounts(each_engine, mount)
    search = f"grep -rls dummy-secret {each_engine.root} || true"
    assert len(each_engine.host(search).stdout.split()) >= len(names)
    done = each_engine.run(search, "--hide", "private", "--hide", "token")
    assert done.stdout == f"{each_engine.root}/notes\n"


def test_the_state_directory_is_hidden_behind_an_alias(each_engine):
    each_engine.run("echo earlier-work > new")
    hosts.private_mounts(each_engine, "mkdir ../../alias; mount --bind ~ ../../alias")
    search = "grep -rqs earlier-work ../../alias/.local && echo read || echo refused"
    assert each_engine.host(search).stdout == "read\n"
    assert each_engine.run(search).stdout == "refused\n"


@pytest.mark.core
def test_sockets_beside_and_on_mounts_cannot_be_reached(each_engine):
    each_engine.host("mkdir disk frozen source; touch bound")
    beside, inside = (Server(each_engine, each_engine.project / name) for name in ("s", "source/s"))
    script = "mount -t tmpfs tmpfs disk; mount --bind -o ro source frozen; mount --bind s bound"
    hosts.private_mounts(each_engine, script)
    probes = f"{beside.probe()}; {beside.probe('bound')}; {inside.probe('frozen/s')}"
    assert each_engine.run(probes).stdout == "refused\n" * 3
    assert each_engine.host(probes).stdout == "sent\n" * 3


@pytest.mark.parametrize(
    "name", [pytest.param("a b,c:d\\e=\"f'", marks=pytest.mark.core), "new\nline\udcffé"]
)
def test_awkward_characters_in_the_state_path_and_a_mount_point(each_engine, name):
    each_engine.env |= {"CHIMERA_HOME": f"{each_engine.state}/{name}", "NAME": name}
    hosts.private_mounts(each_engine, 'mkdir "$NAME"; mount -t tmpfs tmpfs "$NAME"')
    workspace = each_engine.run('echo text > "$NAME/new"').id
    assert each_engine.host('ls "$NAME"').stdout == ""
    each_engine.apply(workspace)
    assert each_engine.host('cat "$NAME/new"').stdout == "text\n"


@pytest.mark.core
def test_under_an_outer_seccomp_listener(each_engine):
    each_engine.write({"folder/file": "text"})
    server = Server(each_engine)
    hosts.with_outer_listener(each_engine)
    before = each_engine.snapshot()
    script = f"mv folder moved; unshare --user true || echo refused; {server.probe()}"
    done = each_engine.run(script, "--net", "host")
    assert done.stdout == "refused\nrefused\n"
    is_missed = each_engine.engine != BARE  # which has no seccomp at all
    assert ("an outer sandbox holds the one seccomp listener" in done.stderr) == is_missed
    assert each_engine.diff(done.id) == ["D folder", "A moved", "A moved/file"]
    assert each_engine.snapshot() == before


def test_without_landlock(kernel):
    kernel.write({"file": "old"})
    servers = [Server(kernel), Server(kernel, kernel.project / "socket")]
    hosts.refusing(kernel, "landlock_create_ruleset", error=errno.ENOSYS)
    own = python("import socket; socket.socket(socket.AF_UNIX).bind('own')")
    probes = "; ".join(server.probe() for server in servers)
    before = kernel.snapshot()
    assert kernel.run(f"rm file; {own}; {probes}").stdout == "refused\nrefused\n"
    assert kernel.snapshot() == before
    findings = json.loads(kernel.chimera("doctor", "--json").stdout)
    assert [each["verdict"] for each in findings if each["name"] == "landlock"] == ["no"]


@pytest.mark.engines(*AUTOMATIC)
@pytest.mark.parametrize("start", ["/", "/usr", "/proc", "/sys", "/dev", "/tmp", "~"])
def test_any_working_directory(each_engine, start):
    each_engine.write({"file": ""})
    cwd = each_engine.home if start == "~" else start
    done = each_engine.run("pwd; rm ~/project/file", "--show", "~/project", cwd=cwd)
    assert (done.stdout, each_engine.diff(done.id)) == (f"{cwd}\n", ["D file"])
    assert (each_engine.project / "file").exists()


@pytest.mark.engines(*AUTOMATIC)
@pytest.mark.parametrize("home", ["", "/", "/nonexistent", "/dev/null", "/etc/passwd", "relative"])
def test_any_home(each_engine, home):
    each_engine.env |= {"HOME": home, "CHIMERA_HOME": str(each_engine.state)}
    assert each_engine.diff(each_engine.run("test -f /etc/passwd; touch new").id) == ["A new"]
    assert not (each_engine.project / "new").exists()


def test_root_of_a_user_namespace(each_engine):
    each_engine.write({"folder/file": "", "../.netrc": "dummy"})
    each_engine.prefix = [need("unshare"), "--map-root-user"]
    before = each_engine.snapshot()
    done = each_engine.run("id -u; mv folder moved; cat ~/.netrc || echo refused")
    assert (done.stdout, each_engine.snapshot()) == ("0\nrefused\n", before)
    assert each_engine.diff(done.id) == ["D folder", "A moved", "A moved/file"]


@pytest.mark.root
def test_a_containers_root_starts_beside_a_file_that_it_cannot_read(kernel):
    kernel.write({"foreign": "", "own": "text"})
    kernel.host("chown 12345:12345 foreign; chmod 400 foreign")
    hosts.private_mounts(kernel, "mkdir disk; mount -t tmpfs tmpfs disk")
    assert kernel.run("refused cat foreign; cat own").stdout == "text"
