"""What git ignores stays out of a patch, by the host's rules and never by the guest's."""

import re

import pytest


def patched(scratch, workspace, *more):
    """The files in a patch, and the notes."""
    done = scratch.chimera("workspace", "diff", workspace, "--patch", *more)
    return set(re.findall(r"^\+\+\+ b/(.*?)\t?$", done.stdout, re.MULTILINE)), done.stderr


def test_every_source_of_rules_counts_as_it_does_for_git(repository):
    repository.write(
        {
            ".gitignore": "\ufeff*.log\r\n!keep.log\r\nbuild/\n/top\nlogs/*\n!logs/.keep\n",
            "dir/.gitignore": "*.o\n",
            ".git/info/exclude": "private\n",
            "../.config/git/ignore": "*.swp\n",
            "tracked.log": "old\n",
        }
    )
    repository.host("git add -f tracked.log")
    script = """
        mkdir build logs dir/sub/build
        echo x | tee a x.log keep.log tracked.log build/out dir/build dir/sub/build/x top dir/top \\
            logs/1 logs/.keep dir/x.o x.o private .a.swp ':(top)y.log' ':!z' '*'
    """
    workspace = repository.run(script).id
    files, notes = patched(repository, workspace)

    assert "ignored by git: 11 changes (.a.swp, :(top)y.log, build, dir/sub/build, " in notes
    assert len(patched(repository, workspace, "--ignored")[0]) == 18
    assert patched(repository, workspace, "build", "x.log") == ({"build/out", "x.log"}, "")
    assert patched(repository, workspace, "dir")[0] == {"dir/build", "dir/top"}
    repository.host("git add -A; git commit -qm rules")
    repository.host(script + "git add -A")
    assert files == set(repository.host("git diff --cached --name-only").stdout.splitlines())


@pytest.mark.parametrize(
    "hiding",
    [
        "echo work >> .gitignore",
        "echo '*' > dir/.gitignore",
        "echo work >> .git/info/exclude",
        "echo work > ~/rules; git config core.excludesFile ~/rules",
    ],
)
def test_a_guest_cannot_hide_its_work(repository, hiding):
    repository.write({".gitignore": "*.log\n"})
    script = f"{hiding}; mkdir new; echo '*' > new/.gitignore; echo x | tee dir/work new/x a.log"
    files, _ = patched(repository, repository.run(script).id)

    assert files >= {"dir/work", "new/x"}
    assert "a.log" not in files


def test_the_directories_that_tools_ignore_themselves(repository):
    repository.write({"dir/venv/mine": "mine\n"})
    script = r"""
        mkdir -p .venv/lib .pytest_cache
        printf '# made by a tool\n*\n' | tee {.venv,.pytest_cache,dir/venv}/.gitignore
        echo x | tee .venv/lib/x.py .pytest_cache/ids dir/venv/mine
    """
    files, notes = patched(repository, repository.run(script).id)

    assert files == {"dir/venv/mine", "dir/venv/.gitignore"}
    assert "(.pytest_cache, .venv)" in notes


def test_what_the_guest_tracks_and_what_is_risky_stay_in(repository):
    repository.write({".gitignore": "*.log\n.envrc\n"})
    workspace = repository.run("echo x | tee a.log b.log .envrc; git add -f a.log").id

    assert patched(repository, workspace)[0] == {"a.log", ".envrc"}


def test_many_files(repository):
    repository.host("mkdir out; touch out/kept; git add out; echo out/ > .gitignore")
    script = """
        mkdir out/sub dir/out; touch out/sub/{1..1000}; echo x | tee out/{kept,x} dir/{b,out/x}
    """
    files, notes = patched(repository, repository.run(script).id)

    assert files == {"out/kept", "dir/b"}
    assert "1,004 changes (dir/out, out/sub, out/x)" in notes


def test_a_later_rule_of_the_hosts_hides_nothing(repository):
    repository.host("echo '*.log' > .gitignore; git add -A; git commit -qm rules")
    workspace = repository.run("echo x | tee a.log work").id
    repository.write({".gitignore": "work\n"})

    assert patched(repository, workspace)[0] == {"work"}


def test_a_nested_repository_has_its_own_rules(repository):
    repository.host("echo '*.log' > .gitignore; git init -q inner; echo '*.o' > inner/.gitignore")
    workspace = repository.run("echo x | tee inner/a.log inner/a.o a.o").id

    assert patched(repository, workspace)[0] == {"inner/a.log", "a.o"}


def test_without_a_repository_nothing_is_ignored(project):
    project.write({".gitignore": "*.log\n"})

    assert patched(project, project.run("echo x > a.log").id) == ({"a.log"}, "")


def test_ignored_files_do_not_crowd_the_work_out_of_mcps_patch(entered):
    from chimera.mcp import changes

    entered.host("git init -q; echo build > .gitignore")
    workspace = entered.run("mkdir build; echo x | tee build/{1..600} work").id

    found = changes.diff(workspace, bytes(entered.project), (), patch=True)

    assert re.findall(r"\+\+\+ b/(.*)", found.patch) == ["work"]
    assert "ignored by git: 601 changes (build)" in found.notes[-1]
