"""What push and pull mean, on file:// URLs."""

import json
import os
import shutil
import sys

import pexpect
import pytest

from chimera import ChimeraError, ConflictError, Sandbox, Workspace
from chimera.remote import address, credentials
from integration.remote.shared import CHANGES, WORK, moved, pull, push, refused, workspace
from support.scratch import CHIMERA, IN_PROCESS, ScratchHost
from support.workspaces import read

# Put together here, so that no scanner takes this file for a leak.
TOKEN = "ghp_" + "dummy0" * 6
KEY = "-----BEGIN OPENSSH PRIVATE " + "KEY-----\n" + "ZHVtbXk0" * 8 + "\n"


@pytest.mark.slow
def test_another_machine_finds_the_true_conflicts(here, there, remote_dir):
    for scratch in (here, there):
        scratch.host("for f in edited touched gone-edited gone; do echo old > $f; done")
    work = "; echo guest | tee edited touched both > /dev/null; rm gone gone-edited"
    url = push(here, here.run(WORK + work).id, f"file://{remote_dir}/work").stdout.strip()
    there.host(
        "echo user | tee edited gone-edited both dir/sub/added; touch touched gone;"
        "sed -i s/line.9/user/ notes"
    )
    arrived = pull(there, url, *moved(here, there))

    said = refused(there, "apply", arrived).replace(f"{there.project}/", "")

    assert [line for line in said.splitlines() if "conflict: " in line] == [
        "chimera: conflict: both: made on the host too, with other content",
        "chimera: conflict: dir/sub: the host has added dir/sub/added",
        "chimera: conflict: edited: changed on both sides",
        "chimera: conflict: gone-edited: changed on the host",
    ]
    there.apply(arrived, "--skip-conflicts")
    assert read(there, "notes").split("\n")[0:9:8] == ["guest", "user"]
    assert [read(there, name) for name in ("touched", "edited")] == ["guest\n", "user\n"]
    assert not (there.project / "gone").exists()
    assert read(here, "gone") == "old\n"


@pytest.mark.slow
def test_a_moved_workspace_resumes_under_every_engine(each_engine, remote_dir):
    scratch = each_engine
    source = ScratchHost(scratch.root / "source")
    for place in (source, scratch):
        place.write({"notes": "line 1\n", "a": "", "dir/b": "", "dir/sub/c": "", "x/.env": "dummy"})
    original = source.run(WORK, "--hide", "**/.env", "--ro", "x").id
    push(source, original, f"file://{remote_dir}/work")
    shutil.rmtree(source.project)

    arrived = pull(scratch, f"file://{remote_dir}/work", "--map", f"{source.project}/=.")
    done = scratch.run(
        "ls dir; cat notes; refused grep -s . x/.env; refused touch x/y; "
        f"refused ls {source.project}",
        "-w",
        arrived,
    )

    assert done.stdout == "new\nguest\n"
    assert scratch.diff(arrived) == CHANGES


def test_a_pulled_workspace_keeps_restrictions_and_no_grants(here, remote_dir):
    (here.home / "common").mkdir()
    flags = ["--rw", "../common", "--env", "TOKEN=dummy-value", "--net", "none", "--hide", "notes"]
    push(here, here.run("touch new", *flags).id, f"file://{remote_dir}/work")

    script = (
        "grep -c : /proc/net/dev; echo ${TOKEN-none}; refused grep -s . notes; touch ../common/x"
    )
    done = here.run(script, "--from", f"file://{remote_dir}/work", "--show", "../common")

    assert done.stdout == "1\nnone\n"
    assert os.listdir(here.home / "common") == []
    assert "dummy-value" not in here.host(f"zcat < {remote_dir}/work/000001.revision").stdout
    assert here.chimera("events", done.id, "--kind", "start").stdout.count("\n") == 2


@pytest.mark.slow
def test_a_push_buries_no_revision_that_it_has_not_seen(here, remote_dir):
    url, original = f"file://{remote_dir}/work", here.run("touch first").id
    push(here, original, url)
    push(here, here.run("touch second", "--from", original).id, url)

    assert "does not come from" in refused(here, "push", original, url)
    assert "pushed revision 3" in push(here, original, url, "--force").stderr
    assert here.diff(url) == ["A first"]
    assert here.diff(f"{url}@2") == ["A first", "A second"]
    assert "takes no URL" in refused(here, "apply", url, status=2)
    assert "the newest is @3" in refused(here, "pull", f"{url}@4")


def test_odd_names_in_a_local_directory_are_passed_over(here, remote_dir):
    url, job = f"file://{remote_dir}/one", here.run("echo work > made").id
    push(here, job, url)
    for directory in (remote_dir, remote_dir / "one", remote_dir / "_chimera/packs"):
        here.host(
            r"touch $'\xff' $'a\nb' %zz '#1'; mkdir $'\xfe' $'\x01'; mkfifo pipe;"
            "ln -s loop loop; ln -s gone dangling; ln -s ../_chimera/packs up",
            cwd=directory,
        )
    lines = workspace(here, "list", f"file://{remote_dir}").stdout.splitlines()
    assert [line.split()[0] for line in lines[1:]] == [url]
    here.run("echo more > other", "-w", job)
    push(here, job, url)
    assert here.diff(pull(here, url)) == ["A made", "A other"]


def test_unrelated_workspaces_share_contents_and_are_listed(here, remote_dir):
    here.host("head -c 2M /dev/urandom > ../data")
    for name in ("one", "two"):
        push(
            here,
            here.run(f"cp ../data {name}", "--show", "../data").id,
            f"file://{remote_dir}/{name}",
        )
    (remote_dir / "broken").mkdir()
    (remote_dir / "broken/000001.revision").write_text("damaged")
    (remote_dir / "other things").mkdir()

    assert sum(pack.stat().st_size for pack in remote_dir.glob("_chimera/packs/*")) < 2.1 * 2**20
    lines = workspace(here, "list", f"file://{remote_dir}").stdout.splitlines()
    assert lines[0].split() == ["URL", "REV", "AGE", "SIZE", "COMMAND"]
    assert [line.split()[0] for line in lines[1:]] == [
        f"file://{remote_dir}/{name}" for name in ("one", "two", "broken")
    ]
    assert lines[1].endswith("2.0M  bash -ec 'cp ../data one'")
    assert "cannot be opened" in lines[3]
    assert f"list file://{remote_dir}/`" in refused(here, "pull", f"file://{remote_dir}")


def test_push_warns_before_it_sends_credentials(here, remote_dir):
    here.write({"old.txt": KEY})
    url = f"file://{remote_dir}/work"
    script = f"echo API_KEY=dummy > .env; echo clean > old.txt; : {TOKEN}"
    original = here.run(script).id

    said = refused(here, "push", original, url).replace(f"{here.project}/", "")

    assert said.splitlines()[:3] == [
        "chimera: looks like a credential: .env: it sets API_KEY",
        "chimera: looks like a credential: old.txt: its old content goes too, and it holds a "
        "private key",
        "chimera: looks like a credential: the commands that were run: they hold a GitHub token",
    ]
    assert os.listdir(remote_dir) == []
    for answer, status in (("", 1), ("y", 0)):
        with pexpect.spawn(CHIMERA, ["workspace", "push", original, url], env=here.env) as child:
            child.expect_exact("[y/N]")
            child.sendline(answer)
            child.expect(pexpect.EOF)
        assert child.exitstatus == status
    # What is there already is not asked about again.
    assert "credential" not in push(here, original, f"{url}-copy").stderr


@pytest.mark.parametrize(
    ("name", "content", "is_one"),
    [
        (".aws/credentials", "x", True),
        ("deploy/id_ed25519", "x", True),
        ("deploy/id_ed25519.pub", "ssh-ed25519 AAAA", False),
        ("tls.pem", KEY, True),
        ("account.json", json.dumps({"private_key": KEY}), True),
        ("ca.pem", KEY.replace("OPENSSH PRIVATE KEY", "CERTIFICATE"), False),
        ("parser.py", 'MARK = "-----BEGIN RSA PRIVATE ' + 'KEY-----"\n', False),
        ("config.yml", f"token: {TOKEN}", True),
        ("config.yml", "key: AKIA" + "IOSFODNN7EXAMPLE", False),
        ("style.css", ".task-" + "a" * 48, False),
        (".env.local", "export DB='postgres://me:dummy@db/x'", True),
        (".env", "DEBUG=1\nAPI_KEY=\nTOKEN=$OTHER\n", False),
        (".env.example", "API_KEY=changeme", False),
        (".npmrc", "//registry.example.test/:_authToken=dummy", True),
        (".npmrc", "save-exact=true", False),
        (".git/config", "url = https://me:dummy@example.test/x", True),
        (".git/config", "url = ssh://git@example.test:22/x", False),
    ],
)
def test_what_looks_like_a_credential(name, content, is_one):
    assert bool(credentials.in_file(f"/p/{name}".encode(), content.encode())) == is_one


def test_python(entered, tmp_path):
    scratch = entered
    with Sandbox() as box:
        box.run(["sh", "-c", "echo SECRET=dummy > .env"], check=True)
    url = (tmp_path / "a b/work").as_uri()

    with pytest.raises(ConflictError) as refusal:
        box.workspace.push(url)
    assert list(refusal.value.paths) == [str(scratch.project / ".env")]
    assert box.workspace.push(url, yes=True) == f"{url}@1"

    (scratch.home / "new").mkdir()
    copy = Workspace.pull(url, name="copy", map={scratch.project: scratch.home / "new"})
    assert (copy.name, list(map(str, copy.diff()))) == ("copy", [f"A {scratch.home}/new/.env"])
    done = Sandbox(from_=f"{url}@1", rm=True).run(["cat", ".env"], capture_output=True)
    assert done.stdout == b"SECRET=dummy\n"
    with pytest.raises(ChimeraError, match="is taken"):
        Workspace.pull(url, name="copy")
    assert len(Workspace.all()) == len(scratch.workspaces()) == 2


def test_maps_that_make_no_sense(here, there, remote_dir):
    url = f"file://{remote_dir}/work"
    push(here, here.run(WORK + "; mkdir dir/in; touch ../other").id, url)

    for word, cause in {
        "plain": "takes OLD=NEW",
        "relative=.": "absolute path",
        f"{here.project}=": "absolute path",
        "/no/such/place=.": f"its project is {here.project}",
        f"{here.project}={here.home}/other": "two of the workspace's entries",
    }.items():
        assert cause in refused(there, "pull", url, "--map", word, status=2)
    shutil.rmtree(here.project)
    assert f"--map {here.project}=NEW" in workspace(there, "pull", url).stderr


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("/a/path", "is no URL"),
        ("https://example.test/x", "cannot be kept at https://"),
        ("file://relative/x", "absolute path"),
        ("s3:///x", "no name of a bucket"),
        ("s3://key:dummy@bucket/x", "^the URL has a login or a query; [^:]*$"),
        ("az://container/x?sig=dummy", "^the URL has a login or a query; [^:]*$"),
        ("s3://bucket/../x", "cannot be part"),
        ("s3://bucket/a%2Fb/x", "cannot be part"),
        ("s3://bucket/\x1b[2J/x", r"\\x1b\[2J' cannot be part"),
        ("s3://bucket/_chimera", "cannot be a workspace's name"),
        ("s3://bucket/x@0", "cannot be a workspace's name"),
        ("s3://bucket/x@" + "9" * 99, "cannot be a workspace's name"),
    ],
)
def test_urls_that_are_refused(url, cause):
    with pytest.raises(ChimeraError, match=cause):
        address.parse(url)


def test_without_the_extra_the_error_names_it(entered, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ChimeraError, match=r"pip install '.\[s3\]'"):
        Workspace.pull(f"file://{tmp_path}/work")


@pytest.mark.skipif(not IN_PROCESS, reason="it needs an engine that runs without namespaces")
def test_a_state_directory_that_cannot_hold_deletions(entered, monkeypatch, tmp_path):
    scratch = entered
    scratch.write({"notes": "line 1\n", "a": "", "dir/b": "", "dir/sub/c": ""})
    url = Workspace.open(scratch.run(WORK).id).push(f"file://{tmp_path}/work")
    monkeypatch.setattr("chimera.workspace.archive.foreign.can_hold_deletions", lambda *_: False)

    arrived = Workspace.pull(url)

    assert scratch.diff(arrived.id) == CHANGES
    assert scratch.diff(arrived.push(f"file://{tmp_path}/again")) == CHANGES
    done = scratch.chimera("run", "--engine", "dispatch", "-w", arrived.id, "ls", ".", "dir")
    assert done.stdout.split() == [".:", "dir", "notes", "dir:", "new"]


@pytest.mark.root
def test_root_gives_an_ordinary_users_changes_to_the_projects_owner(
    here, there, remote_dir, monkeypatch
):
    monkeypatch.setenv("CHIMERA_HOME", str(here.state))
    original = Workspace.open(here.run(WORK).id)
    with monkeypatch.context() as patch:
        patch.setattr("chimera.remote.entries.keeps_owners", lambda: False)
        url = original.push(f"file://{remote_dir}/work")
    there.host("chown -R 1234:1234 .")

    there.apply(pull(there, url, *moved(here, there)))

    assert {(there.project / name).stat()[4:6] for name in ("notes", "dir/new")} == {(1234, 1234)}
