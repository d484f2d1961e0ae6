"""--ro, --rw, --net, -w and --name. Even under `--rw /` only scratch files are written."""

import pytest

from support import hosts
from support.scratch import python


@pytest.fixture
def place(each_engine):
    each_engine.write({"a/file": "old\n", "a/b/file": "old\n", "file": "old\n"})
    return each_engine


def writable(scratch, *flags):
    script = "for f in a/b/file a/file file; do if echo new > $f; then echo $f; fi; done"
    done = scratch.run(script, *flags)
    on_host = scratch.host("grep -rl new . | cut -c3- | sort").stdout.split()
    return done.stdout.split(), on_host, [line[2:] for line in scratch.diff(done.id)]


@pytest.mark.parametrize(
    ("flags", "written", "on_host"),
    [
        ("--ro a", "file", ""),
        ("--ro a/file", "a/b/file file", ""),
        ("--ro /", "", ""),
        ("--rw a", "a/b/file a/file file", "a/b/file a/file"),
        ("--rw a/file", "a/b/file a/file file", "a/file"),
        ("--rw /", "a/b/file a/file file", "a/b/file a/file file"),
        pytest.param("--rw a --ro a/b", "a/file file", "a/file", marks=pytest.mark.core),
        ("--ro a --rw a/b", "a/b/file file", "a/b/file"),
        ("--ro / --rw a", "a/b/file a/file", "a/b/file a/file"),
        ("--rw / --ro a", "file", "file"),
        ("--rw . --ro a --rw a/b", "a/b/file file", "a/b/file file"),
    ],
)
def test_where_writes_go(place, flags, written, on_host):
    nested = "--rw /" in flags or (flags.startswith("--rw") and "--ro" in flags)
    if nested and place.refuses_nested_grant(*flags.split()):
        return
    kept = [name for name in written.split() if name not in on_host.split()]
    assert writable(place, *flags.split()) == (written.split(), on_host.split(), kept)


@pytest.mark.parametrize("outer", [[], ["--rw", "."]], ids=["alone", "below-rw"])
def test_read_only_covers_names_and_attributes(place, outer):
    if outer and place.refuses_nested_grant(*outer, "--ro", "a/b"):
        return
    attempts = ["rm a/b/file", "touch a/b/new", "chmod 600 a/b/file", "touch -d @1 a/b/file"]
    attempts += [python(f"import os; os.rename('{path}', 'moved')") for path in ("a/b", "a")]
    attempts += ["ln a/b/file second && echo new > second"]
    script = "".join(f"if {attempt}; then echo {n}; fi\n" for n, attempt in enumerate(attempts))
    before = place.snapshot()
    done = place.run(script + "cat a/b/file", *outer, "--ro", "a/b")
    assert (done.stdout, place.diff(done.id), place.snapshot()) == ("old\n", [], before)


def test_a_link_does_not_carry_rw_further(place):
    place.host("ln -s ../file a/link")
    place.run("echo new > a/link; ln file a/second && echo new > a/second || true", "--rw", "a")
    assert (place.project / "file").read_text() == "old\n"


def test_a_directory_can_be_renamed_below_rw(place):
    place.run(python("import os; os.rename('a/b', 'a/c')"), "--rw", "a")
    assert (place.project / "a/c/file").exists()


def test_a_link_left_by_an_earlier_run_does_not_redirect_a_grant(place):
    workspace = place.run("rm -r a; ln -s ~ a").id
    done = place.run("touch a/new", "-w", workspace, "--rw", "a", status=125)
    assert "deleted or replaced" in done.stderr
    assert place.run("readlink a", "-w", workspace).stdout == f"{place.home}\n"


def test_a_stored_grant_does_not_follow_a_link_made_later(place):
    workspace = place.run("true", "--rw", "a").id
    place.host("rm -r a; ln -s ~ a")
    done = place.run("touch ~/new", "-w", workspace)
    assert "left out" in done.stderr
    assert not (place.home / "new").exists()


def test_rw_of_everything_still_guards_secrets_and_workspaces(place):
    place.write({"../.netrc": "dummy-secret", "../.ssh/id_rsa": "dummy-secret"})
    if place.refuses_nested_grant("--rw", "/"):
        return
    earlier = place.run("touch made").id
    script = (
        "set +e; mv ~/.ssh ~/moved; mv ~/.local ~/other; rm -rf ~/.netrc ~/.local; grep -rs dummy ~"
    )
    assert place.run(f"{script}; echo over", "--rw", "/").stdout == "over\n"
    assert place.diff(earlier) == ["A made"]
    for name in (".netrc", ".ssh/id_rsa"):
        assert (place.home / name).read_text() == "dummy-secret"


def test_resuming_keeps_the_policy_and_adds_to_it(place):
    place.run("true", "--name", "job", "--ro", "a/b")
    assert writable(place, "-w", "job", "--ro", "file") == (["a/file"], [], ["a/file"])
    assert writable(place, "-w", "job")[0] == ["a/file"]


def test_an_id_a_prefix_and_a_name_all_resume(place):
    workspace = place.run("echo 0 > log", "--name", "job").id
    for reference in (workspace, workspace[:3], "job"):
        assert place.run(f"echo {reference} >> log", "-w", reference).id == workspace
    assert place.run("cat log", "-w", "job").stdout.split() == [
        "0",
        workspace,
        workspace[:3],
        "job",
    ]


def test_from_leaves_the_original_alone(place):
    first = place.run("rm -r a").id
    second = place.run("test ! -e a; touch new", "--from", first).id
    assert (place.diff(first), place.diff(second)) == (["D a"], ["D a", "A new"])


def test_sandboxes_do_not_see_each_other(place):
    one, other = place.start(), place.start()
    one.ask("echo one > file")
    other.ask("rm -r a")
    assert (one.ask("cat a/file"), other.ask("cat file")) == ("old\n", "old\n")


def test_net(place):
    hosts.private_mounts(place, network=True)
    serve = """
        import socket, sys
        server = socket.create_server(("127.0.0.1", 0))
        print(server.getsockname()[1], flush=True)
        sys.stdin.read()
    """
    port = int(place.spawn(["sh", "-c", "exec " + python(serve)]).stdout.readline())
    probe = f"if : < /dev/tcp/127.0.0.1/{port}; then echo open; else echo closed; fi"
    assert place.run(probe, "--net", "host").stdout == "open\n"
    assert place.run(probe).stdout == "closed\n"
    closed = place.run(probe, "--net", "none")
    assert closed.stdout == place.run(probe, "-w", closed.id).stdout == "closed\n"


def test_rw_does_not_hide_earlier_changes(place):
    workspace = place.run("echo new > a/b/file").id
    assert "would hide" in place.run("true", "-w", workspace, "--rw", "a", status=125).stderr
    place.run("echo new > file", "-w", workspace, "--rw", "file")
    assert place.diff(workspace) == ["M a/b/file"]


def test_a_stored_ro_outlasts_the_absence_of_its_path(kernel):
    kernel.write({"keep/file": "host"})
    plain, direct = (kernel.run("true", "--ro", "keep", *more).id for more in ([], ["--rw", "."]))
    kernel.host("mv keep away")
    kernel.run("true", "-w", plain)
    assert "put it back" in kernel.run("mkdir keep", "-w", direct, status=125).stderr
    kernel.host("mv away keep")
    for workspace in (plain, direct):
        assert "Read-only" in kernel.run("echo > keep/file", "-w", workspace, status=1).stderr
