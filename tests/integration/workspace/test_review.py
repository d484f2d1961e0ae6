"""`review` under tmux, and the progress line."""

import gc
import os
import shlex

import pytest

from chimera import Workspace, cli
from chimera.cli.terminal import console
from support.scratch import eventually, need
from support.workspaces import picture, read


class Tmux:
    def __init__(self, scratch, command):
        self._scratch_host = scratch
        script = f"{command}; echo ended with $?; read"
        self.call("new-session", "-d", "-x", "80", "-y", "24", shlex.join(["bash", "-c", script]))
        scratch.cleanup.callback(self.call, "kill-server")

    def call(self, *words):
        # The socket's path is relative, since an absolute one could be too long.
        tmux = [need("tmux"), "-u", "-f", "/dev/null", "-S", "../../tmux"]
        return self._scratch_host.call([*tmux, *words]).stdout

    def after(self, keys, words):
        """The screen, once these keys have brought these words onto it."""
        if keys:
            self.call("send-keys", *keys.split())

        def look():
            screen = self.call("capture-pane", "-p")
            return words in screen and screen

        return eventually(look, words)


def review(scratch, script):
    workspace = scratch.run(script).id
    return workspace, lambda: Tmux(scratch, f"chimera workspace review {workspace}")


def test_see_pick_and_apply(repository):
    work = "echo guest | tee a dir/b ~/.bashrc; mv notes renamed; git add renamed; rm -r dir/sub"
    workspace, start = review(repository, work)
    repository.host("echo mine > dir/b")
    tmux = start()

    assert tmux.after("", "q quit").splitlines()[:12] == [
        f" workspace {workspace}: 4 of 6 picked",
        "> [x] M a",
        "  [-] M dir/b  [conflict]",
        "  [x] D dir/sub/",
        "  [x] R notes -> renamed",
        "  [x]   git: changes to git's index",
        "  [ ] A ~/.bashrc  [risky]  [outside]",
        " 1 of 6, this project",
        "M a",
        "@@ -1 +1 @@",
        "-a",
        "+guest",
    ]
    tmux.after("G", "risky: shell start-up file\nA ~/.bashrc  (file, mode 644)")
    tmux.after("g", "-a\n+guest")
    tmux.after("Down Space", "\n\ncannot be applied: changed on both sides")
    tmux.after("j Space", "> [ ] D dir/sub/")
    tmux.after("Enter", "Apply 3 items? [y/N]")
    tmux.after("y", "ended with 0")

    assert repository.host("cat a dir/b dir/sub/c; ls").stdout.split() == (
        "guest mine c a dir renamed".split()
    )
    assert repository.diff(workspace) == [f"A {repository.home}/.bashrc", "M dir/b", "D dir/sub"]


def test_a_dropped_change_reaches_no_commit(repository):
    work = "git switch -qc fix; echo guest | tee a unwanted .git/hooks/pre-push; git add -A"
    tmux = review(repository, f"{work}; git commit -qm 'Mend a'")[1]()

    assert tmux.after("", "q quit").splitlines()[1:5] == [
        "> [ ] A .git/hooks/pre-push  [risky]",
        "  [x] M a",
        "  [x] A unwanted",
        "  [x]   git: 1 commit on fix; apply switches from main to fix",
    ]
    tmux.after("G", " Mend a\n")
    tmux.after("k Space Enter", "Apply 2 items, with 1 left out of the commits?")
    tmux.after("y", "ended with 0")

    assert repository.host("git show --format=%s%d --name-only").stdout.split("\n\n") == [
        "Mend a (HEAD -> fix)",
        "a\n",
    ]
    assert repository.host("git status -s; git log --all -- unwanted").stdout == ""
    assert not (repository.project / ".git/hooks/pre-push").exists()


def test_commits_start_unpicked_while_a_file_of_theirs_conflicts(repository):
    start = review(repository, "echo guest | tee a notes; git commit -qam Both")[1]
    repository.host("echo mine > a")
    tmux = start()
    tmux.after("", "q quit")

    assert "> [ ]   git: 1 commit on main" in tmux.after("G", "commits change is in conflict")


def test_a_risky_item_is_only_picked_by_itself_and_quitting_applies_nothing(project):
    _, start = review(project, "echo guest | tee a AGENTS.md")
    before, tmux = picture(project.project), start()

    tmux.after("", "1 of 2 picked")
    tmux.after("n", "0 of 2 picked")
    tmux.after("a", "1 of 2 picked")
    tmux.after("Space Enter", "Apply 2 items, 1 of them risky?")
    assert "nothing was applied" in tmux.after("n q", "ended with 0")
    assert picture(project.project) == before


def test_what_lies_outside_is_only_picked_by_itself(project):
    tmux = review(project, "echo guest | tee a ~/notes")[1]()

    tmux.after("", "[ ] A ~/notes  [outside]")
    tmux.after("n", "0 of 2 picked")
    tmux.after("a", "1 of 2 picked")
    tmux.after("j Space Enter", "Apply 2 items, 1 outside the project?")
    tmux.after("y", "ended with 0")
    assert (project.home / "notes").exists()


def test_nothing_can_be_hidden_off_the_screen(project):
    name = "x" * 90
    work = rf"mkdir {name}; (printf '%200sfar\e[8m\n' ''; seq 100) > {name}/AGENTS.md"
    tmux = review(project, work)[1]()

    screen = tmux.after("", "q quit")
    assert "xx/AGENTS.md  [risky]" in screen
    assert "far\\x1b[8m" in screen
    tmux.after("f f f f f f", "+100")
    tmux.call("resize-window", "-x", "12", "-y", "3")
    tmux.call("send-keys", "Tab", "b", "G")
    tmux.call("resize-window", "-x", "80", "-y", "24")
    tmux.after("q", "ended with 0")


def test_an_edit_made_while_the_user_reads_is_not_overwritten(project):
    tmux = review(project, "echo guest > a")[1]()
    tmux.after("", "q quit")
    project.host("echo mine > a")

    assert "conflict" in tmux.after("Enter y", "ended with 1")
    assert read(project, "a") == "mine\n"


def test_review_needs_a_terminal(project):
    done = project.chimera("workspace", "review", project.run("rm a").id, status=2)

    assert "needs a terminal" in done.stderr


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_progress_on_a_terminal(entered, monkeypatch, capfd, is_terminal):
    kept = Workspace.open(entered.run("touch 1 2 3").id).id
    monkeypatch.setattr(gc, "disable", lambda: None)
    monkeypatch.setattr(os, "isatty", lambda fd: is_terminal)
    monkeypatch.setattr(console, "_QUIET_FOR", 0)
    monkeypatch.setattr(console, "_REDRAW_EVERY", 0)

    for command, shown in (
        (["diff", kept], "comparing 1 of"),
        (["branch", kept], "copying 1 of"),
        (["export", kept, "../work.tar"], "exporting 1 of"),
        (["import", "../work.tar"], "importing 1"),
        (["apply", kept], "applying 2 of 3"),
        (["undo", kept], "restoring 2 of 3"),
    ):
        assert cli.execute(["workspace", *command]) == 0
        words = capfd.readouterr().err
        assert (shown in words) == ("\r" in words) == is_terminal
        # The line is wiped before anything else is printed.
        assert words.rpartition("\r\x1b[K")[2].count("chimera: ") == words.count("\n")
