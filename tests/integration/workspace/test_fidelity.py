"""All that a file is reaches the host, by every road, and `undo` restores all that it was."""

import os

import pytest

from support.workspaces import picture, refused, undo

BEFORE = """
mkdir -p to-file/inner to-link locked/inner tagged; touch to-file/inner/x locked/inner/x
for f in to-folder to-fifo retag plain same1 same2 unreadable; do echo old > $f; done
ln -s plain was-link; setfattr -n user.old -v 1 retag tagged
chmod 555 locked/inner locked; chmod 0 unreadable; touch -d @1000 same1 same2
"""
WORK = r"""
rm -r to-file to-link to-folder to-fifo was-link
echo file > to-file; ln -s plain to-link; mkdir to-folder was-link; mkfifo to-fifo
setfattr -x user.old retag tagged; setfattr -n user.new -v 0x00ff retag to-folder
ln plain second-name; ln -f same1 same2; echo new > one; ln one to-folder/two
truncate -s 9M sparse; echo middle >> sparse; truncate -s 20M sparse
echo odd | tee $'\xff\xfe' $'new\nline' $'\e[2J' 'back\slash' ' ' $(printf %0255d 0) >/dev/null
ln -s $'\xff/' odd-link
chmod 755 locked/inner; echo new > locked/inner/x; echo new > locked/inner/y; chmod 555 locked/inner
chmod 600 unreadable; echo new > unreadable
mkdir -m 1777 sticky; mkdir -p read-only/inner; touch read-only/inner/x; chmod -R a-w read-only
find . -type f ! -name plain ! -name 'se*' ! -name 'same*' -exec touch -d @981173106.123456789 {} +
"""


def _carry(scratch, workspace, road):
    if road == "branch":
        return scratch.chimera("workspace", "branch", workspace).stdout.strip()
    if road == "archive":
        scratch.chimera("workspace", "export", workspace, "../work.tar")
        assert (scratch.home / "work.tar").stat().st_size < 1 << 20
        return scratch.chimera("workspace", "import", "../work.tar").stdout.strip()
    return workspace


@pytest.mark.parametrize("road", ["direct", "branch", "archive"])
def test_everything_survives(each_engine, road):
    scratch, native = each_engine, each_engine.root / "native"
    native.mkdir()
    # In an archive only its content identifies a file, and only overlayfs can copy what its owner
    # cannot read.
    is_read = road == "archive" or scratch.engine != "kernel"
    for place in (scratch.project, native):
        scratch.host(BEFORE + "touch -d @5 plain; " + "chmod 400 unreadable" * is_read, cwd=place)
    scratch.host(
        WORK.replace("ln -f same1 same2", "true") if road == "archive" else WORK, cwd=native
    )
    before = picture(scratch.project)
    workspace = _carry(scratch, scratch.run(WORK).id, road)

    scratch.apply(workspace)

    assert picture(scratch.project) == picture(native)
    assert (scratch.project / "sparse").stat().st_blocks < 100
    undo(scratch, workspace)
    assert picture(scratch.project) == before


@pytest.mark.parametrize("road", ["direct", "branch", "archive"])
def test_what_the_guest_closed_to_itself(project, road):
    script = """
        mkdir -p x/y; echo inner > x/y/f; echo new | tee f dir/sub/c; touch -d @7 x/y
        chmod 0 x/y/f x/y x f dir/sub dir
    """
    before = picture(project.project)
    workspace = _carry(project, project.run(script).id, road)
    changes = ["M dir", "M dir/sub", "M dir/sub/c", "A f", "A x", "A x/y", "A x/y/f"]
    assert project.diff(workspace) == changes
    assert "+inner" in project.diff(workspace, "--patch")

    project.apply(workspace)
    undo(project, workspace)
    assert picture(project.project) == before
    assert project.diff(workspace) == changes
    project.apply(workspace)

    opened = "for p in f x x/y x/y/f dir dir/sub; do stat -c %a $p; chmod 700 $p; done"
    assert project.host(opened).stdout == "0\n" * 6
    assert project.host("cat f x/y/f dir/sub/c; stat -c %Y x/y").stdout == "new\ninner\nnew\n7\n"


def test_a_directory_that_the_host_closed_can_be_opened(project):
    project.host("chmod 0 dir")

    project.apply(project.run("chmod 755 dir").id)

    assert project.host("cat dir/b").stdout == "b\n"


def test_a_read_only_tree_can_be_deleted(project):
    project.host("chmod -R a-w dir")
    before = picture(project.project)
    workspace = project.run("chmod -R u+w dir; rm -r dir").id

    project.apply(workspace)
    assert not (project.project / "dir").exists()
    undo(project, workspace)
    assert picture(project.project) == before


def test_paths_longer_than_the_kernel_takes_at_once(project):
    descend = "for i in $(seq 30); do n=$(printf %0200d $i); mkdir -p $n; cd $n; done; "
    workspace = project.run(descend + "echo one > f").id
    project.apply(workspace)
    project.run(descend + "echo two >> f", "-w", workspace)
    project.apply(workspace)

    assert project.host(descend + "cat f").stdout == "one\ntwo\n"


def test_no_setuid_bit_reaches_the_host(project):
    script = "mkdir x shared; touch x/f g; chmod 4755 a x/f x dir; chmod 2755 g shared"

    words = project.apply(project.run(script).id).stderr

    assert project.host("find . -perm /6000").stdout == "./shared\n"
    assert "without their setuid or setgid bit" in words


def test_a_socket_stays_behind(project):
    workspace = project.run(
        "python3 -c \"import socket as s; s.socket(s.AF_UNIX).bind('sock')\"; rm a"
    ).id

    assert project.diff(workspace) == ["D a"]


def test_a_replaced_file_keeps_its_acl(project):
    project.host(f"setfacl -m u:{os.getuid()}:r a")
    before = project.host("getfacl a").stdout

    project.apply(project.run("echo guest > a").id)

    assert project.host("getfacl a; cat a").stdout == before + "guest\n"


@pytest.mark.slow
def test_a_file_too_large_to_hash(project):
    project.host("truncate -s 300M touched edited clash")
    workspace = project.run("touch touched; for f in edited clash; do printf g 1<> $f; done").id
    project.host("printf m 1<> clash")

    assert project.diff(workspace) == ["M clash", "M edited"]
    assert "clash: changed on both sides" in refused(project, workspace)
    project.apply(workspace, "edited")
    assert project.host("head -c1 edited").stdout == "g"


@pytest.mark.root
def test_roots_apply_keeps_owners_and_gives_no_privilege(project):
    project.host("chown 1234:4321 a dir")
    before = picture(project.project)
    script = """
        echo guest > a; chown 7:8 notes dir/sub; cp a tool; chmod 6755 tool
        mkdir x; ln -s a x/link; chown -h 5:6 x x/link
    """
    workspace = project.run(script).id
    assert project.diff(workspace) == ["M a", "M dir/sub", "M notes", "A tool", "A x", "A x/link"]

    project.apply(workspace)

    owners = project.host("stat -c %u:%g a dir notes dir/sub x x/link; stat -c %a tool").stdout
    assert owners.split() == ["1234:4321", "1234:4321", "7:8", "7:8", "5:6", "5:6", "755"]
    undo(project, workspace)
    assert picture(project.project) == before


@pytest.mark.root
def test_a_chown_on_the_host_is_not_lost_to_roots_apply(project):
    workspace = project.run("echo guest > a").id
    project.host("chown 1234 a")

    project.apply(workspace)

    assert project.host("stat -c %u a; cat a").stdout == "1234\nguest\n"


@pytest.mark.parametrize("road", ["direct", "archive"])
def test_changing_engines_leaves_no_ghosts_or_xattrs(project, road):
    project.write({"gone/x": "", "gone/y": ""})
    script = "rm dir/b gone/x; mv dir moved"
    workspace = _carry(project, project.run(script, "--engine", "dispatch").id, road)
    project.host("rm -r gone")

    script = "echo more >> a; chmod 400 a; ls -A gone moved"
    listed = project.run(script, "--engine", "kernel", "-w", workspace).stdout
    assert listed.split() == ["gone:", "moved:", "sub"]
    script = "getfattr -Rdm- .; ls -A gone moved"
    assert project.run(script, "--engine", "dispatch", "-w", workspace).stdout == listed
