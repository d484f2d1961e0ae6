"""Whenever the host changes, its change survives; and what did not change raises no alarm."""

import mmap

import pytest

from chimera.workspace.bases import revisions
from support.workspaces import LINES, path_of, read, refused, running

SWAP = "mv dir ../away; mv ../other dir"
CLASHES = {
    "edit": ("echo guest > a", "echo mine > a"),
    "edit with the time put back": ("echo g > a", "cp -p a ../t; echo m > a; touch -r ../t a"),
    "edit of what is deleted": ("rm a", "echo mine > a"),
    "deletion": ("echo guest > a", "rm a"),
    "addition": ("echo guest > new", "echo mine > new"),
    "addition to a deleted folder": ("rm -r dir", "echo mine > dir/sub/new"),
    "edit in a deleted folder": ("rm -r dir", "echo mine > dir/sub/c"),
    "chmod of a deleted folder": ("rm -r dir", "chmod 700 dir/sub"),
    "xattr of a deleted folder": ("rm -r dir", "setfattr -n user.k -v mine dir/sub"),
    "edit in a remade folder": ("rm -r dir; mkdir dir", "echo mine > dir/b"),
    "edit in a renamed folder": ("mv dir new", "echo mine > dir/b"),
    "swapped folder": ("echo guest > dir/sub/c", SWAP),
    "swapped directory that is deleted": ("rm -r dir", SWAP),
    "deletion of the directory": ("echo guest > dir/new", "rm -r dir"),
    "symlink for the directory": ("echo guest > dir/b", "rm -r dir; ln -s ../other dir"),
    "chmod": ("chmod 700 dir", "chmod 750 dir"),
    "xattr": ("setfattr -n user.k -v guest dir", "setfattr -n user.k -v mine dir"),
}


@pytest.mark.parametrize("when", ["during", "after", "between", "killed"])
@pytest.mark.parametrize("clash", CLASHES)
def test_a_host_change_is_a_conflict(project, clash, when):
    guests, users = CLASHES[clash]
    project.host("mkdir -p ../other/sub; echo b > ../other/b; echo mine > ../other/sub/c")
    with running(project) as guest:
        guest.do(guests)
        if when == "during":
            project.host(users)
        if when == "killed":
            guest.process.kill()
    if when != "during":
        project.host(users)
    if when == "between":
        project.run("true", "-w", guest.id)

    assert "conflict: " in refused(project, guest.id)


@pytest.mark.parametrize("ending", ["exit", "killed"])
def test_other_work_in_the_same_directories_is_no_alarm(project, ending):
    project.write({"gone/x": ""})
    with running(project) as guest:
        guest.wait_for_survey()
        project.host("echo mine | tee mine dir/mine dir/sub/mine; sed -i s/b/mine/ dir/b; rm notes")
        guest.do("echo guest | tee a new dir/new dir/sub/c; rm -r gone; chmod 700 dir")
        if ending == "killed":
            guest.process.kill()

    project.apply(guest.id)

    assert project.host("cat a new dir/new dir/sub/c").stdout == "guest\n" * 4
    assert project.host("cat mine dir/mine dir/sub/mine dir/b").stdout == "mine\n" * 4
    assert project.host("ls; stat -c %a dir").stdout.split() == ["a", "dir", "mine", "new", "700"]


def test_work_above_the_project_is_no_alarm_after_an_early_kill(project):
    with running(project) as guest:
        guest.do("echo guest | tee a new; rm -r dir")
        guest.process.kill()
    project.host("touch ../meanwhile ../../meanwhile")

    project.apply(guest.id)

    assert project.host("cat a new; ls").stdout.split() == ["guest", "guest", "a", "new", "notes"]


def test_a_project_that_was_swapped_after_an_early_kill_is_a_conflict(project):
    project.host("cp -a . ../other; echo mine > ../other/dir/b")
    with running(project) as guest:
        guest.do("echo guest > dir/b")
        guest.process.kill()
    project.host('mv "$PWD" ../away; mv ../other "$PWD"')

    assert "conflict: " in refused(project, guest.id)


def test_a_directory_that_the_user_changed_during_the_run_keeps_that(project):
    with running(project) as guest:
        guest.wait_for_survey()
        guest.do("echo guest > dir/b")
        project.host("chmod 750 dir; setfattr -n user.k -v mine dir")

    assert project.diff(guest.id) == ["M dir/b"]
    project.apply(guest.id)
    assert (
        project.host("stat -c %a dir; getfattr --only-values -n user.k dir").stdout == "750\nmine"
    )


def test_a_base_recorded_during_the_run_allows_a_merge(project):
    with running(project) as guest:
        guest.do("sed -i s/line.1/guest/ notes")
        guest.wait_for_base("notes")
        project.host("sed -i s/line.9/user/ notes")
        guest.process.kill()

    project.apply(guest.id)

    assert read(project, "notes") == LINES.replace("line 1", "guest").replace("line 9", "user")


def test_without_a_base_equal_sides_are_no_conflict(project):
    with running(project) as guest:
        project.host("echo same | tee a new")
        guest.do("echo same | tee a new dir/b")

    project.apply(guest.id)

    assert project.host("cat a new dir/b").stdout == "same\n" * 3


def test_an_edit_between_runs_is_the_base_of_the_second(project):
    workspace = project.run("echo first > a").id
    project.host("echo mine > dir/b; echo mine > dir/sub/new")
    project.run("echo guest >> dir/b; rm -r dir/sub", "-w", workspace)

    project.apply(workspace)

    assert project.host("ls dir; cat dir/b").stdout == "b\nmine\nguest\n"


def test_a_resumed_run_in_a_directory_whose_listing_is_not_proven(project):
    with running(project) as guest:
        project.host("mkdir ../outside; mkdir ../outside/inner; echo mine > ../outside/inner/f")
        project.host("mv dir ../away; mv ../outside dir")
        guest.do("rm -r dir; mkdir dir")
    project.run("mkdir -p dir/other/deep", "-w", guest.id)

    assert "A dir/other/deep" in project.diff(guest.id)
    assert "conflict: " in refused(project, guest.id)


def test_a_touch_is_no_change_and_no_conflict(project):
    workspace = project.run(
        "touch a dir; cp dir/b t; mv t dir/b; rm notes; echo new > dir/sub/c"
    ).id
    project.host("touch notes; cp dir/sub/c t; mv t dir/sub/c; echo mine > a")

    assert project.diff(workspace) == ["M dir/sub/c", "D notes"]
    project.apply(workspace)
    assert project.host("cat a dir/sub/c; ls").stdout == "mine\nnew\na\ndir\n"


@pytest.mark.parametrize("where", ["project", "linked"])
def test_git_status_on_the_host_during_the_run_is_no_conflict(repository, where):
    repository.host("git worktree add -q ../linked")
    cwd = repository.home / where
    with running(repository, cwd=cwd) as guest:
        guest.wait_for_survey()
        repository.host("touch -d 2001-01-01 dir/b; git status", cwd=cwd)
        guest.do("echo guest > a; git commit -qam second")
    repository.host("touch -d 2002-01-01 dir/b; git status", cwd=cwd)

    repository.apply(guest.id)

    assert (
        repository.host("git status -s; git log --format=%s", cwd=cwd).stdout == "second\nfirst\n"
    )


def test_git_status_in_the_sandbox_is_no_change(repository):
    workspace = repository.run("touch -d 2001-01-01 a; git status").id

    tree = path_of(repository, workspace) / "tree" / repository.project.relative_to("/")
    assert (tree / ".git/index").read_bytes() != (repository.project / ".git/index").read_bytes()
    assert repository.diff(workspace) == []


def test_a_workspace_in_use_can_be_read_and_nothing_else(project):
    with running(project) as guest:
        guest.do("echo guest > a; rm -r dir")
        assert project.diff(guest.id) == ["M a", "D dir"]
        for command in ("apply", "branch", "rm"):
            assert "is in use" in refused(project, guest.id, command=command)
        assert project.chimera("workspace", "prune", "--all").stdout == ""
        assert "[in use]" in project.chimera("workspace", "list").stdout


def test_a_machine_crash_during_a_run_makes_apply_ask(project):
    with running(project) as guest:
        guest.do("echo guest > a")
        guest.process.kill()
    manifest = path_of(project, guest.id) / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"boot":"', '"boot":"earlier'))

    assert "the machine went down" in refused(project, guest.id)
    project.apply(guest.id, "--yes")
    assert read(project, "a") == "guest\n"


STALE_WRITES = {
    "in place": 'printf %s "$new" 1<> notes; truncate -s ${#new} notes',
    "after an append": 'echo x >> notes; printf %s "$new" > notes',
    "after a chmod": 'chmod 644 notes; printf %s "$new" > notes',
    "after a move": 'mv notes old; printf %s "$new" > notes; rm old',
}


@pytest.mark.parametrize("edit", ["echo mine >> notes", "sed -i '$d' notes", "chmod 600 notes"])
def test_a_write_from_an_older_reading_loses_nothing(each_engine, edit):
    for name in STALE_WRITES:
        each_engine.write({f"{name}/notes": LINES})
    with running(each_engine) as guest:
        guest.do('new=$(cat "in place/notes"; echo guest)')
        guest.wait_for_survey()
        for name, write in STALE_WRITES.items():
            each_engine.host(edit, cwd=each_engine.project / name)
            guest.do(f'(cd "{name}"; {write})')
    edited = each_engine.snapshot()

    each_engine.apply(guest.id, "--skip-conflicts")

    if edit.startswith("chmod"):
        assert each_engine.host("stat -c %a 'in place/notes' *move/notes").stdout == "600\n600\n"
    else:
        assert each_engine.snapshot() == edited


def test_a_guest_that_saw_the_hosts_edit_has_no_conflict(each_engine):
    each_engine.write(dict.fromkeys(("appended", "replaced", "moved", "dir/moved"), LINES))
    (each_engine.project / "binary").write_bytes(bytes(300_000))
    with running(each_engine) as guest:
        guest.wait_for_survey()
        each_engine.host("echo mine | tee -a appended moved dir/moved binary new")
        each_engine.host("sed -i s/line.5/mine/ replaced")
        guest.do("echo guest | tee -a appended binary new; sed -i s/line.6/guest/ replaced")
        guest.do("mv moved renamed; mv dir folder")
        guest.wait_for_base("replaced")
        each_engine.host("sed -i s/line.1/later/ replaced")

    each_engine.apply(guest.id)

    assert read(each_engine, "appended") == LINES + "mine\nguest\n"
    assert read(each_engine, "binary") == "\0" * 300_000 + "mine\nguest\n"
    assert read(each_engine, "new") == "mine\nguest\n"
    assert read(each_engine, "renamed") == read(each_engine, "folder/moved") == LINES + "mine\n"
    assert read(each_engine, "replaced").split("\n")[::4] == ["later", "mine", "line 9"]
    assert read(each_engine, "replaced").split("\n")[5] == "guest"


def test_work_that_the_host_put_away_for_a_moment_is_not_lost(each_engine):
    each_engine.write({"notes": LINES})
    with running(each_engine) as guest:
        guest.wait_for_survey()
        each_engine.host("cp notes ../stash; sed -i /line.5/d notes")
        guest.do("new=$(head -n4 notes; echo guest)")
        each_engine.host("cp ../stash notes")
        guest.do('echo "$new" > notes')

    assert "conflict: " in refused(each_engine, guest.id)


@pytest.mark.parametrize("when", ["during", "after"])
def test_a_write_through_a_mapping_is_not_lost(each_engine, when):
    each_engine.write({"db": "\0" * 8192})
    with open(each_engine.project / "db", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:5] = b"first"
        with running(each_engine) as guest:
            guest.wait_for_survey()
            guest.do("echo guest >> db")
            if when == "during":
                mapped[9:13] = b"mine"
        mapped[9:13] = b"mine"

    assert "conflict: " in refused(each_engine, guest.id)


@pytest.mark.parametrize(
    ("before", "after", "guests", "is_included"),
    [
        ("a b c", "a b c d", "A b c d e", True),
        ("a b c", "a b c d", "A b c", False),
        ("a b c d", "a c d", "a c D", True),
        ("a b c d", "a c d", "a B c d", False),
        ("a b c", "a b", "a b c d", False),
        ("a b c", "a B c", "A B C", True),
        ("a b c", "a B c", "a b B c", False),
        ("x x y z", "x y z", "x x y Z", False),
        ("a b c", "c b a", "a b c d", False),
        ("a b", "a b", "a x b", True),
        ("a b", "a b", "a", False),
    ],
)
def test_whether_the_guest_has_an_edit(before, after, guests, is_included):
    texts = ((each + " ").replace(" ", "\n").encode() for each in (before, after, guests))
    assert revisions.includes_edit(*texts) == is_included
