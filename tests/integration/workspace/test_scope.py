"""A plain apply takes the project and its repository. The rest needs a PATH or --all."""

import json
import os

import pytest

from chimera import Workspace
from support.workspaces import path_of, read, refused

SITE = ".local/lib/python3.11/site-packages"


def edit_manifest(scratch, workspace, **fields):
    file = path_of(scratch, workspace) / "manifest.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **fields}))


def at_home(scratch, workspace):
    return [line.replace(str(scratch.home), "~") for line in scratch.diff(workspace)]


def test_the_rest_is_named_stays_and_blocks_nothing(project):
    project.host("mkdir ../Documents; echo mine | tee ../Documents/thesis ../both")
    script = f"""
        echo guest | tee a ~/both; rm -r ~/Documents; chmod 777 ~
        mkdir -p ~/{SITE} ~/.claude; echo 'import os' > ~/{SITE}/x.pth; echo 1 > ~/.claude/lock
    """
    done = project.run(script, "--show", project.home)
    project.host("echo host > ../both")
    mode = project.home.stat().st_mode

    said = project.apply(done.id).stderr

    assert "chimera: 1 modified; outside the project: " in done.stderr
    assert "1 deleted (~/Documents/)\n" in done.stderr
    assert f"(~/Documents/, ~/, ~/.claude/lock, ~/both, ~/{SITE}/x.pth)" in said
    assert project.host("cat a ../both ../Documents/thesis").stdout == "guest\nhost\nmine\n"
    assert sorted(os.listdir(project.home)) == [".local", "Documents", "both", "project"]
    assert project.home.stat().st_mode == mode
    assert not (project.home / ".local/lib").exists()
    assert {"D ~/Documents", f"A ~/{SITE}/x.pth"} < set(at_home(project, done.id))
    assert "nothing to apply" in project.apply(done.id).stderr

    words = refused(project, done.id, "--all", "--skip-conflicts")
    assert "Documents: a deletion outside the project" in words
    assert "x.pth: runs whenever Python starts" in words
    assert "a deletion" in refused(project, done.id, "../Documents/thesis")
    project.apply(done.id, "--all", "--force", "--yes")
    assert (project.home / SITE / "x.pth").exists() and project.diff(done.id) == []


def test_replacing_what_the_guest_could_not_see_is_a_conflict(project):
    project.host("mkdir ../folder; echo mine | tee ../file ../folder/x")
    workspace = project.run("echo guest | tee ~/file ~/folder").id

    words = refused(project, workspace, "--all", "--yes")

    assert "file: the host has a file here that the guest could not see" in words
    assert "folder: the host has a directory here that the guest could not see" in words


def test_outside_the_project_only_what_is_harmless_needs_no_yes(project):
    asked = """
        .config/new-tool/settings .cache/pip/http/1 .cargo/registry/src/x/lib.rs other/x.py
        other/Makefile other/package.json other/.toolrc conda/share/data other/run other/link
    """.split()
    harmless = "notes out/report.pdf .bash_history .tool/x.log .tool/lock".split()
    script = f"""
        cd; for f in {" ".join(asked + harmless)}; do mkdir -p $(dirname $f); echo x > $f; done
        chmod +x other/run; ln -sf run other/link; : > .tool/lock
    """
    workspace = project.run(script).id
    env = {"PATH": f"{project.env['PATH']}:{project.home}/conda/bin"}

    said = project.apply(workspace, "--all", status=1, env=env).stderr.splitlines()

    assert {line.split(": ")[2] for line in said if "risky: " in line} == {
        f"{project.home}/{name}" for name in asked
    }
    project.apply(workspace, *(project.home / name for name in harmless), env=env)


@pytest.mark.parametrize("layout", ["linked", "bare", "submodule"])
def test_the_repository_comes_along_and_other_work_trees_do_not(repository, layout):
    inner = repository.project / "inner" if layout == "submodule" else repository.home / "inner"
    repository.host(
        {
            "linked": "git worktree add -q ../inner",
            "bare": "git clone -q --bare . ../b.git; git -C ../b.git worktree add -q ../inner",
            "submodule": "GIT_ALLOW_PROTOCOL=file git submodule -q add $PWD inner",
        }[layout]
    )
    script = f"""
        echo guest > a; git commit -qam second; git rev-parse HEAD
        cd {repository.project}; rm -r dir; git add -A
    """
    done = repository.run(script, "--show", repository.home, cwd=inner)

    said = repository.apply(done.id, cwd=inner).stderr

    look = "git fsck --no-dangling; git status -s; git rev-parse HEAD"
    assert repository.host(look, cwd=inner).stdout == done.stdout
    assert read(repository, "dir/b") == "b\n" and "~/project/dir/" in said


@pytest.mark.parametrize("pointer", ["../other/.git", "../other/.git/worktrees/x", ".."])
def test_a_forged_git_file_widens_nothing(project, pointer):
    project.host(f"""
        git init -q ../other; cd ../other; git commit -qm first --allow-empty
        git worktree add -q ../x; echo 'gitdir: {pointer}' > ../project/.git
    """)
    script = "echo guest | tee a ~/other/f ~/other/.git/description ~/other/.git/worktrees/x/f"
    workspace = project.run(script, "--show", project.home).id

    project.apply(workspace)

    assert read(project, "a") == "guest\n" and len(project.diff(workspace)) == 3


@pytest.mark.parametrize("claimed", ["/", "~", "~/Documents"])
def test_an_imported_manifest_widens_nothing(project, claimed):
    project.host("mkdir ../Documents; git init -q ../Documents")
    made = project.run("echo guest | tee a ~/Documents/f", "--show", project.home).id
    forged = claimed.replace("~", str(project.home))
    edit_manifest(project, made, project=forged, cwd=forged, home="/nowhere", foreign=False)
    project.chimera("workspace", "export", made, "../work.tar")
    arrived = project.chimera("workspace", "import", "../work.tar").stdout.strip()
    copy = project.chimera("workspace", "branch", arrived).stdout.strip()

    for cwd in (project.home, "/", project.project):
        said = project.apply(copy, "--yes", cwd=cwd).stderr

    assert "was imported" in said
    assert not (project.home / "Documents/f").exists()
    assert read(project, "a") == ("a\n" if claimed == "~/Documents" else "guest\n")


def test_a_repository_at_home_is_not_the_project(project):
    project.host("git init -q ..")
    workspace = project.run("echo guest | tee a ~/beside").id
    old = project.chimera("workspace", "branch", workspace).stdout.strip()
    edit_manifest(project, old, project=str(project.home))  # as earlier releases wrote it

    for each in (workspace, old):
        project.apply(each)
        assert at_home(project, each) == ["A ~/beside"]


def test_a_run_in_home_leaves_the_dot_files_and_asks_about_deletions(project):
    script = f"echo guest | tee f .bashrc; mkdir -p {SITE}; touch {SITE}/x.py; rm project/a"
    workspace = project.run(script, cwd=project.home).id

    assert refused(project, workspace).count("risky: ") == 1
    project.apply(workspace, "--yes")

    assert sorted(os.listdir(project.home)) == [".local", "f", "project"]
    assert not (project.home / SITE).exists() and not (project.project / "a").exists()


def test_a_run_in_the_root_directory_has_no_project(project):
    done = project.run(f"echo guest > {project.root}/f", cwd="/")

    assert "no changes in the project; outside the project: 1 added" in done.stderr
    assert "nothing to apply" in project.apply(done.id).stderr
    project.apply(done.id, project.root)
    assert (project.root / "f").exists()


def test_what_happened_above_the_project_is_left(project):
    project.host("mkdir -p ../work/app; echo mine > ../work/app/f")
    workspace = project.run(
        "rm -r ~/work", "--show", project.home, cwd=project.home / "work/app"
    ).id

    assert "1 deleted (~/work/)" in project.apply(workspace, "--yes").stderr
    assert (project.home / "work/app/f").exists()


def test_warnings_for_what_depends_on_the_rest(repository, entered, capsys):
    repository.host("mkdir ../data ../same; ln -s ../../data dir/data; ln -s ../same same")
    repository.write({"own": "only here\n"})
    script = """
        mkdir -p ~/.tools/python-3 .venv; touch ~/.tools/python-3/python
        ln -s python-3 ~/.tools/now
        ln -s ~/.tools/now/python .venv/python; ln -s python .venv/python3; ln -s a fine
        echo 1 > dir/data/result; mv own ~/moved; git worktree add -q ../linked
    """
    workspace = repository.run(script, "--show", repository.home).id

    applied = Workspace.open(workspace).apply(dry_run=True)
    said = repository.apply(workspace).stderr

    warnings = capsys.readouterr().err
    assert warnings in said and applied.left
    assert [line.rpartition(": ")[2] for line in warnings.splitlines()] == [
        ".venv/python -> ~/.tools/now, .venv/python3 -> ~/.tools/now, dir/data -> ~/data",
        ".git/worktrees/linked -> ~/linked",
        "own -> ~/moved",
    ]
