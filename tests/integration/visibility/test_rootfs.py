"""--rootfs and SRC:DEST: the guest has other names, and the workspace keeps the host's."""

import os
import shutil
import socket
import subprocess

import pytest

from support import hosts
from support.scratch import need, python

SECRET = "dummy-secret"


@pytest.fixture
def place(kernel):
    kernel.write({"data/file": "old\n", "data/inner/file": "old\n", "other/name": "other\n"})
    return kernel


def image(scratch, directory):
    """A root directory with a few programs, and without /proc, /sys and /dev."""
    for name in ("bash", "cat", "ls", "mv", "rm", "ln", "stat", "mkdir"):
        listed = subprocess.run(["ldd", need(name)], capture_output=True, text=True, check=True)
        libraries = {word: word for word in listed.stdout.split() if word.startswith("/")}
        for inside, source in {f"/bin/{name}": need(name), **libraries}.items():
            (directory / inside[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, directory / inside[1:])
    (directory / "etc/old").mkdir(parents=True)
    for name in ("etc/release", "etc/gone", "etc/old/file"):
        (directory / name).write_text("image\n")
    return directory


def succeeding(scratch, attempts, *flags):
    script = "".join(
        f"if ({each}) &>/dev/null; then echo {n}; fi\n" for n, each in enumerate(attempts)
    )
    return [attempts[int(n)] for n in scratch.run(script, *flags).stdout.split()]


@pytest.mark.core
def test_another_root_is_copied_on_write_under_its_host_paths(place):
    root = image(place, place.project / "image")
    before = place.snapshot()
    script = """
        echo $PWD; ls /dev/null /proc/self/status; test ! -e /usr/share
        echo new > /etc/release; rm /etc/gone; echo made > /made
        inode=$(stat -c %i /bin/ls); ln /bin/ls /bin/dir; test /bin/ls -ef /bin/dir
        mv /etc/old /etc/new; cat /etc/new/file
    """
    done = place.run(script, "--rootfs", root, cwd=root / "etc")
    assert done.stdout.split() == ["/etc", "/dev/null", "/proc/self/status", "image"]
    assert place.snapshot() == before
    assert place.diff(done.id) == [
        *("A image/bin/dir", "D image/etc/gone", "A image/etc/new", "A image/etc/new/file"),
        *("D image/etc/old", "M image/etc/release", "A image/made"),
    ]
    assert place.run("echo $PWD; cat /etc/release", "-w", done.id).stdout == "/\nnew\n"
    place.apply(done.id)
    assert (root / "etc/release").read_text() == "new\n"
    assert sorted(os.listdir(root / "etc")) == ["new", "release"]
    assert not (root / "proc").exists()


def test_the_project_goes_into_another_root(place):
    root = image(place, place.home / "image")
    (root / "work").symlink_to(place.home)  # It must be read as the guest would read it.
    done = place.run("echo $PWD; echo new > data/file", "--rootfs", root, "--cow", ".:/work/p")
    assert done.stdout == f"{place.home}/p\n"
    assert place.diff(done.id) == ["M data/file"]


def test_a_root_that_has_gone_is_not_swapped_for_the_hosts(place):
    root = image(place, place.home / "image")
    workspace = place.run("true", "--rootfs", root).id
    root.rename(place.home / "moved")
    assert "has gone or moved" in place.run("true", "-w", workspace, status=125).stderr


def test_a_root_cannot_redirect_proc(place):
    root = image(place, place.home / "image")
    (root / "proc").symlink_to(place.home)
    assert "symlink" in place.run("true", "--rootfs", root, status=125).stderr


def test_hiding_holds_in_another_root_by_either_name(place):
    image(place, place.home)
    place.host(f"mkdir ~/.aws; echo {SECRET} > ~/.aws/key")
    attempts = ["cat /.aws/key", "ls /.local/state/chimera", "cat /etc/release", "cat /etc/gone"]
    flags = ("--rootfs", place.home, "--hide", "/etc/release", "--hide", "~/etc/gone")
    assert succeeding(place, [*attempts, "cat /etc/old/file"], *flags) == ["cat /etc/old/file"]


@pytest.mark.parametrize(
    "dest", ["/chimera-new/a", "/usr/chimera-new", "~/new/a", "~/project/other"]
)
def test_a_destination_need_not_exist_and_leaves_no_trace(place, dest):
    before = place.snapshot()
    script = f"cat {dest}/file {dest}-file; if touch {dest}/x || touch {dest}-file; then exit 1; fi"
    done = place.run(script, "--ro", f"data:{dest}", "--ro", f"data/file:{dest}-file")
    assert (done.stdout, place.diff(done.id), place.snapshot()) == ("old\nold\n", [], before)


@pytest.mark.core
def test_writes_at_a_destination_go_to_the_source(place):
    renaming = python("import os; os.rename('/copy/inner', '/copy/moved')")
    script = f"echo direct > other/file; echo kept > /copy/name; {renaming}; echo own > data/own"
    done = place.run(script, "--rw", f"data:{place.project}/other", "--cow", "data:/copy")
    assert (place.project / "data/file").read_text() == "direct\n"
    assert os.listdir(place.project / "other") == ["name"]
    assert place.diff(done.id) == [
        *("D data/inner", "A data/moved", "A data/moved/file", "A data/name", "A data/own")
    ]


def test_two_directories_can_trade_places_and_nest(place):
    here = place.project
    flags = ["--ro", f"data:{here}/other", "--ro", f"other:{here}/data"]
    flags += ["--rw", f"other/name:{here}/other/deep/name"]
    done = place.run("cat data/name other/file; echo new > other/deep/name", *flags)
    assert (done.stdout, place.diff(done.id)) == ("other\nold\n", [])
    assert (here / "other/name").read_text() == "new\n"


@pytest.mark.parametrize("option", ["--ro", "--rw", "--cow"])
def test_what_is_hidden_stays_hidden_under_another_name(place, option):
    place.host(f"mkdir -p ~/.config/gh; echo {SECRET} > ~/.config/gh/hosts.yml")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(place.home / "s"))
        server.listen()
        attempts = [
            *("cat /h/.config/gh/hosts.yml", "ls /h/.local/state/chimera/workspaces"),
            *("cat /h/project/data/file", "echo new > /h/project/other/name"),
            python("import socket; socket.socket(socket.AF_UNIX).connect('/h/s')"),
            python("import os; os.rename('/h/.config', '/h/c')"),
            "cat /h/project/other/name",
        ]
        flags = (option, "~:/h", "--hide", "/h/project/data", "--ro", "other")
        assert succeeding(place, attempts, *flags) == attempts[-1:]


@pytest.mark.parametrize("option", ["--ro", "--rw"])
def test_the_hosts_processes_do_not_show_under_another_name(place, option):
    attempts = [f"test -e /host/proc/{os.getpid()}", "test -e /host/dev/kmsg", "ls /host/usr"]
    assert succeeding(place, attempts, option, "/:/host") == attempts[-1:]


def test_a_stand_in_can_take_the_place_of_a_credential(place):
    place.host(f"mkdir ~/.aws; echo {SECRET} > ~/.aws/file")
    flags = ("--ro", "data:~/.aws", "--ro", "data:~/.kube")
    assert place.run("cat ~/.aws/file ~/.kube/file", *flags).stdout == "old\nold\n"


def test_a_link_left_by_an_earlier_run_does_not_redirect_a_mount(place):
    workspace = place.run("rm -r data; ln -s ~ data").id
    for pair in ("data:/x", f"other:{place.project}/data", f"other:{place.project}/data/new"):
        done = place.run("true", "-w", workspace, "--rw", pair, status=125)
        assert "deleted or replaced" in done.stderr


def test_colons_in_names(place):
    place.write({"a:b/file": "1\n", "c:/d/file": "2\n"})
    script = "cat /x:y/file /z/file; if touch a:b/new; then exit 1; fi"
    done = place.run(script, "--ro", "a:b", "--ro", "a:b:/x:y", "--ro", r"c\:/d:/z")
    assert done.stdout == "1\n2\n"
    place.run("test ! -e a:b/file; test -d c:/new", "--tmpfs", "a:b", "--tmpfs", "c:/new")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--ro data:relative", "after a colon an absolute one"),
        ("--rw data:/x:ro", "leave out :ro"),
        ("--tmpfs /x:size=1G", "nothing after a colon; --mem"),
        ("--only data:/x", "nothing after a colon; for SRC:DEST use --ro"),
        ("--socket data/socket:/x", "nothing after a colon"),
        ("--device /dev/null:/dev/x", "nothing after a colon"),
        ("--ro data:/", "--rootfs DIR"),
        ("--ro data:/proc/x", "its own /dev, /proc and /sys"),
        ("--ro /proc:/x", "its own /dev, /proc and /sys"),
        ("--ro data:/etc/passwd", "is no directory"),
        ("--ro data/file:/etc", "is a directory"),
        ("--ro data:/x --ro other:/x", "are to be shown at /x"),
        ("--ro ~/.local/state/chimera:/x", "state directory"),
        ("--ro data:~/.local/state/chimera/x", "is hidden"),
        ("--rw data:/x --ro other:/x/new", "create it first"),
        ("--rw data --cow data/inner", "nothing is copied on write"),
        ("--rootfs data/file", "is not a directory"),
        ("--rootfs data --only /usr", "give one of them"),
        ("--only /usr", "add `--cow .`"),
    ],
)
def test_what_cannot_be_arranged_is_refused(place, flags, said):
    assert said in place.run("true", *flags.split(), status=125).stderr
    assert place.workspaces() == []


@pytest.mark.parametrize("flags", ["--rootfs .", "--ro .:/x"])
def test_a_runtime_refuses_to_move_a_path(in_process, flags):
    assert "only the kernel engine can" in in_process.run("true", *flags.split(), status=125).stderr


def test_auto_takes_the_engine_that_can(scratch):
    scratch.write({"mounted/file": "", "data/file": "old\n"})
    hosts.private_mounts(scratch, "mount -t tmpfs tmpfs mounted")
    script = "cat /x/file ~/project/new/file"
    done = scratch.run(script, "--ro", "data:/x", "--ro", "data:~/project/new")
    assert (done.stdout, scratch.diff(done.id)) == ("old\nold\n", [])


def test_a_warm_sandbox_sees_the_hosts_edits_under_another_name(place):
    root = image(place, place.home / "image")
    served = place.serve("--rootfs", root, "--ro", ".:/work")
    assert place.exec(served, "cat data/file; test ! -e late").stdout == "old\n"
    place.write({"late": "new\n"})
    assert place.exec(served, "cat /work/late").stdout == "new\n"


def test_a_path_that_is_denied_later_is_closed_under_every_name(place):
    root = image(place, place.home / "image")
    served = place.serve(
        "--rootfs", root, "--cow", ".:/a", "--rw", "data:/b", "--ro", "data/inner:/c"
    )
    script = "for f in /a/data/inner/file /b/inner/file /c/file /etc/gone; do cat $f || :; done"
    place.chimera("policy", "deny", served.id, "--path", "/b/inner", "--path", root / "etc/gone")
    assert place.exec(served, script).stdout == ""
    place.chimera("policy", "reset", served.id)
    assert place.exec(served, script).stdout == "old\nold\nold\nimage\n"


@pytest.mark.root
def test_root_gets_another_root_too(place):
    root = image(place, place.project / "image")
    before = place.snapshot()
    script = "echo new > /etc/release; mv /etc/old /old; cat /new/data/file"
    done = place.run(script, "--rootfs", root, "--ro", "data:/new/data")
    assert (done.stdout, place.snapshot()) == ("old\n", before)
    changes = ["D image/etc/old", "M image/etc/release", "A image/old", "A image/old/file"]
    assert place.diff(done.id) == changes
