"""`workspace sync` brings the host's later work into a pinned workspace."""

import pytest

from chimera import ConflictError, Sandbox
from support.workspaces import LINES


def sync(scratch, workspace, **options):
    return scratch.chimera("workspace", "sync", workspace, **options)


@pytest.mark.parametrize("engine", ["kernel", "dispatch"])
def test_files_merge_and_apply_afterwards(project, engine):
    work = "echo guest >> notes; touch a; rm dir/b; mkdir both; echo g > both/g"
    workspace = project.run(work, "--pin", "--engine", engine).id
    project.host("sed -i 1ihost notes; echo later > a; rm dir/b; mkdir both; echo h > both/h")

    assert "merged" in sync(project, workspace).stderr

    project.host("echo unseen > new")
    done = project.run("cat notes a both/*; ls dir; test ! -e new", "-w", workspace)
    assert done.stdout == f"host\n{LINES}guest\nlater\ng\nh\nsub\n"
    assert [line.split()[-1] for line in project.diff(workspace)] == ["both/g", "notes"]
    project.apply(workspace)
    assert (project.project / "notes").read_text() == f"host\n{LINES}guest\n"


@pytest.mark.parametrize("branch", ["main", "agent"])
def test_commits_go_on_top_and_staged_work_stays_staged(repository, branch):
    workspace = repository.run(f"""
        git checkout -qB {branch}; echo stashed > a; git stash -q
        echo guest >> notes; git commit -qam guest; echo staged > dir/b; git add dir/b; echo 1 > a
    """).id
    repository.host("sed -i 1ihost notes; git commit -qam host; git tag v1; echo 2 > dir/sub/c")

    sync(repository, workspace)

    look = "git fsck --no-dangling; git log --format=%s; git status -sb; git tag; git stash list"
    seen = repository.run(look + " | wc -l", "-w", workspace).stdout
    assert seen == f"guest\nhost\nfirst\n## {branch}\n M a\nM  dir/b\n M dir/sub/c\nv1\n1\n"
    repository.apply(workspace)
    assert repository.host(f"git log --format=%s {branch}").stdout == "guest\nhost\nfirst\n"


@pytest.mark.parametrize(
    ("guest", "host"),
    [
        ("echo guest > a", "echo host > a"),
        ("rm -r dir", "echo host > dir/sub/new"),
        ("git commit -qm guest --allow-empty", "git checkout -qb other"),
    ],
)
def test_a_conflict_changes_nothing(repository, guest, host):
    workspace = repository.run(guest, "--pin").id
    before = repository.diff(workspace)
    repository.host(host + "; echo later > notes")

    assert "nothing was synced" in sync(repository, workspace, status=1).stderr

    assert repository.diff(workspace) == before
    assert repository.run("cat notes", "-w", workspace).stdout == LINES


def test_from_python_in_a_sandbox_that_is_up(entered):
    entered.write({"a": "a\n", "b": "b\n"})
    with Sandbox(pin=True) as box:
        box.run(["sh", "-c", "echo guest > b"], check=True)
        entered.write({"a": "later\n"})
        box.workspace.sync()
        assert box.run(["cat", "a", "b"], capture_output=True).stdout == b"later\nguest\n"
        entered.write({"b": "host\n"})
        with pytest.raises(ConflictError):
            box.workspace.sync()
