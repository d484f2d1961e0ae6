"""`diff` in all its forms, for programs and for people."""

import json
import os
import random

import pexpect
import pytest

from support.scratch import CHIMERA, need, snapshot
from support.workspaces import LINES

HOSTILE = r"printf '\e]0;x\a\r\xc2\x9b\xe2\x80\xae\xff\n' > $'bad\e[2J\n\xff'"


def on_terminal(scratch, *arguments, **env):
    """All that a command prints to a terminal of 24 lines."""
    with pexpect.spawn(
        CHIMERA,
        ["workspace", *arguments],
        cwd=scratch.project,
        env={**scratch.env, **env},
        timeout=120,
    ) as child:
        return child.read().decode().replace("\r\n", "\n")


def test_listing_is_sorted_and_filtered(project):
    workspace = project.run("rm -r dir; echo x > a; mkdir x x.y; touch x/z").id

    assert project.diff(workspace) == ["M a", "D dir", "A x", "A x.y", "A x/z"]
    assert project.diff(workspace, "x/", "dir/sub") == ["D dir/sub", "A x", "A x/z"]
    assert project.diff(workspace, "notes") == []
    assert project.diff(workspace[:6], "--", "a") == ["M a"]


def test_json(project):
    workspace = project.run(r"rm -r dir; touch $'\xff' ~/.bashrc").id

    def row(kind, path, type, group, risk=None):
        return {"kind": kind, "path": str(path), "type": type, "group": group, "risk": risk}

    assert json.loads(project.chimera("workspace", "diff", workspace, "--json").stdout) == [
        row("A", project.home / ".bashrc", "file", "elsewhere", "shell start-up file"),
        row("D", project.project / "dir", "folder", "project"),
        row("A", project.project / "\udcff", "file", "project"),
    ]
    assert json.loads(project.chimera("workspace", "diff", workspace, "--json", "a").stdout) == []


def test_stat_groups_and_counts(repository):
    repository.write({"node_modules/old/index.js": ""})
    script = """
        echo x > a; git add a; rm -r dir node_modules/old; mkdir node_modules/new ~/.cache
        touch node_modules/new/{1..99}
        echo x | tee ~/.cache/{1,2} ~/.bashrc ~/.bash_history ~/other
    """

    assert repository.diff(repository.run(script).id, "--stat") == [
        f"this project ({repository.project}): 1 modified, 1 deleted",
        "  D dir/  (with 3 paths in it)",
        "  M a",
        "git: changes to git's index",
        "dependencies and caches: 100 added, 1 deleted",
        "  D node_modules/old/  (with 1 path in it)",
        "    node_modules/  100 added",
        "outside the project, and left by a plain apply: 6 added",
        "  risky, so apply asks about them: 3",
        "    A ~/.bashrc  (shell start-up file)",
        "    2 files that could be run or loaded: ~/.cache/",
        "  elsewhere: 2 added",
        "    A ~/.bashrc",
        "    A ~/other",
        "  dependencies and caches: 3 added",
        "      ~/.cache/  3 added",
        "  scratch: 1 added",
        "    A ~/.bash_history",
    ]


def test_a_binary_patch_for_a_sha256_repository(project):
    project.write({"dir/old": b"\0old", "dir/gone": b"\0gone"})
    project.host("git init -q --object-format=sha256; git add -A; git commit -qm first")
    project.host("git worktree add -q ../linked")
    script = r"printf '\0new' | tee dir/old > dir/new; rm dir/gone; echo text > a"

    for cwd in (project.project, project.home / "linked"):
        workspace = project.run(script, cwd=cwd).id
        project.host(f"chimera workspace diff {workspace} --patch | git apply", cwd=cwd)
        said = project.host("cat a dir/old dir/new; ls dir", cwd=cwd).stdout
        assert said == "text\n\0new\0newb\nnew\nold\nsub\n"


def _as_git_sees(root):
    return {
        name: (facts["mode"][0], facts["mode"][3], facts.get("content"), facts.get("target"))
        for name, facts in snapshot(root, skip=[root / ".git"]).items()
        if facts["mode"][0] in "-l"
    }


def _check_patch(scratch, workspace):
    """`git apply` on a copy must give what `apply` gives."""
    need("git")
    scratch.host(f"cp -a . ../copy; chimera workspace diff {workspace} --patch > ../patch")
    scratch.host("git apply --whitespace=nowarn ../patch", cwd=scratch.home / "copy")
    scratch.apply(workspace)
    assert _as_git_sees(scratch.home / "copy") == _as_git_sees(scratch.project)
    return (scratch.home / "patch").read_bytes()


def test_git_applies_the_patch(repository):
    repository.write({"moved": "m\n" * 9, "edited/name": LINES, "crlf": "a\r\nb\r\n", "empty": ""})
    repository.write({"binary": b"\0old", "gone.bin": b"\0x", "no end": "x", "to-link": "t\n"})
    repository.write({"to-folder": "f\n", "to-file/x": "x\n", "mode": "", "emptied": "e\n"})
    repository.host("ln -s a link; ln -s a to-plain")
    script = r"""
        sed -i 2d notes; chmod +x a mode; rm -r dir empty gone.bin; mv moved 'mo ved'; : > emptied
        mv edited elsewhere; echo more >> elsewhere/name; printf 'c\r\n' >> crlf
        printf y >> 'no end'
        head -c 3000 /dev/urandom >> binary; cp binary new.bin; touch new-empty
        ln -sf notes link; ln -sf a to-link; rm to-plain; echo p > to-plain; ln -s /none dangling
        rm -r to-folder to-file; mkdir to-folder; echo i > to-folder/inner; echo file > to-file
        for n in $'\xff' $'t\tab' $'new\nline' 'quo"te' 'back\slash' ' lead' 'trail ' é; do
            echo "-- $n" > "$n"
        done
        git add -A; touch ~/outside
    """

    patch = _check_patch(repository, repository.run(script).id)

    assert b"rename from moved\nrename to mo ved\n" in patch
    assert b"rename from edited/name\nrename to elsewhere/name\n" in patch
    assert b"old mode 100644\nnew mode 100755\n" in patch
    assert b".git/" not in patch and b"outside" not in patch


def test_git_applies_patches_of_random_edits(project):
    rng = random.Random(0)
    for number in range(150):
        lines = rng.choices(["a\n", "b\n", "\n", *LINES.splitlines(True)], k=rng.randrange(40))
        project.write({f"f{number}": "".join(lines) + rng.choice(["", "end"])})
        for _ in range(rng.randrange(5)):
            place = rng.randrange(len(lines) + 1)
            lines[place : place + rng.randrange(4)] = rng.choices(
                ["a\n", "new\n"], k=rng.randrange(4)
            )
        project.write({f"../edited/f{number}": "".join(lines) + rng.choice(["", "end"])})

    workspace = project.run("cp ../edited/* .", "--show", "../edited").id
    assert _check_patch(project, workspace).count(b"diff --git") > 100


def test_the_patch_shows_the_guests_edit_alone(project):
    workspace = project.run("echo guest >> a").id
    project.host("echo mine > a")

    assert project.diff(workspace, "--patch")[-3:] == ["@@ -1 +1,2 @@", " a", "+guest"]


def test_a_patch_made_in_a_subdirectory_says_what_it_lacks_and_needs(repository):
    workspace = repository.run("echo guest | tee a dir/b; mkfifo dir/fifo").id
    below = repository.project / "dir"

    done = repository.chimera("workspace", "diff", workspace, "--patch", cwd=below)

    assert done.stdout.startswith("diff --git a/b b/b\n")
    assert "1 outside this directory; 1 that a patch cannot express" in done.stderr
    assert "needs --directory=dir" in done.stderr
    repository.call(["git", "apply", "--directory=dir"], input=done.stdout, cwd=below)
    assert repository.host("git status -s").stdout == " M dir/b\n"


def test_colour_on_a_terminal_alone(project):
    workspace = project.run("rm a; touch ~/.zshrc").id

    shown = on_terminal(project, "diff", workspace)

    assert f"\x1b[31mD {project.project}/a\x1b[m" in shown
    assert ".zshrc  (risky: shell start-up file)" in shown
    assert "\x1b[31m" not in on_terminal(project, "diff", workspace, NO_COLOR="1")


def test_long_output_goes_to_the_pager_with_the_workspace_unlocked(project):
    workspace = project.run("touch {1..50}").id
    pager = f"wc -l; chimera workspace apply {workspace} 2>/dev/null"

    assert on_terminal(project, "diff", workspace, PAGER="no-such-pager").count("A /") == 50
    assert on_terminal(project, "diff", workspace, "1", PAGER=pager).count("A /") == 1
    assert on_terminal(project, "diff", workspace, PAGER=pager).endswith("50\n")
    assert (project.project / "50").exists()


@pytest.mark.parametrize(
    "command", ["diff", "diff --stat", "diff --patch", "diff --json", "apply --dry-run", "apply"]
)
def test_names_and_contents_cannot_drive_the_terminal(project, command):
    workspace = project.run(HOSTILE).id
    project.write({os.fsdecode(b"bad\x1b[2J\n\xff"): "mine"} if "apply" in command else {})

    shown = on_terminal(project, *command.split(), workspace, NO_COLOR="1").replace("\r\x1b[K", "")

    assert "bad\\" in shown
    assert shown.replace("\n", "").isprintable()


def test_a_reader_that_stops_early(project):
    workspace = project.run("touch $(seq -f %0200g 1000)").id

    assert project.host(f"chimera workspace diff {workspace} | head -c1").stderr == ""
