"""Changes that act outside the sandbox later are pointed out, and need a yes."""

import json

import pexpect
import pytest

from chimera.workspace.review import gitconfig
from support.world import CHIMERA
from workspace.shared import refused

RISKY = """
    ~/.bashrc ~/.zshenv ~/.profile ~/.config/fish/conf.d/x.fish ~/.ssh/authorized_keys
    ~/.config/autostart/x.desktop ~/.config/systemd/user/x.service ~/.local/bin/ls ~/tools/ls
    ~/.claude/settings.json ~/.codex/config.toml ~/.config/Code/User/settings.json ~/.vimrc
    ~/.config/chimera/default.toml .git/hooks/post-checkout .vscode/tasks.json AGENTS.md
    dir/CLAUDE.md .claude/commands/x.md .mcp.json .envrc
""".split()
HARMLESS = ".git/hooks/x.sample dir/config ~/notes ~/tools/doc/x node_modules/x/AGENTS.md".split()


def risky(world, workspace, **options):
    rows = json.loads(world.chimera("workspace", "diff", workspace, "--json", **options).stdout)
    return {
        row["path"].replace(f"{world.project}/", "").replace(str(world.home), "~")
        for row in rows
        if row["risk"]
    }


def test_well_known_places(repository):
    script = f"for f in {' '.join(RISKY + HARMLESS)}; do mkdir -p $(dirname $f); echo x > $f; done"
    path = f"{repository.home}/tools:{repository.env['PATH']}"

    assert risky(repository, repository.run(script).id, env={"PATH": path}) == set(RISKY)


@pytest.mark.parametrize(
    ("host", "guest", "flagged"),
    [
        ("true", "git config core.fsmonitor ./x", ".git/config"),
        ("true", "git config --global alias.st '!x'", "~/.gitconfig"),
        ("true", "rm -r .git/hooks; ln -s ../dir .git/hooks", ".git/hooks"),
        ("true", "echo ../dir > .git/commondir", ".git/commondir"),
        ("true", "echo 'gitdir: ../x' > dir/.git", "dir/.git"),
        ("true", "git init -q x; git -C x config core.pager ./x", "x/.git/config"),
        ("true", "ln -s project/dir ~/.config", "~/.config"),
        ("git config core.hooksPath dir", "echo x > dir/pre-push", "dir/pre-push"),
        ("git config include.path ../common", "echo '[core] editor = x' > common", "common"),
        ("ln -s ../../a .git/hooks/pre-commit", "echo x > a", "a"),
        ("ln -s project/a ~/.bashrc", "echo x >> ~/.bashrc", "a"),
        ("git config core.editor vi", "git config user.name Other", None),
    ],
)
def test_roundabout_ways(repository, host, guest, flagged):
    repository.host(host)

    assert risky(repository, repository.run(guest).id) == {flagged} - {None}


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (b'[CORE]\r\n\tSSHcommand = "x"\r\n', ["core.sshcommand"]),
        (b"\xef\xbb\xbf[user]name=a\\\n b\n[core]pager", ["core.pager"]),
        (b'[filter "a]b"] clean = x ; note', ["filter.a]b.clean"]),
        (b'[remote "o"]\nurl = e"xt::"x', ["remote.o.url"]),
        (b'[submodule "s"]\nupdate = !x\npath = s', ["submodule.s.update"]),
        (b"# [core] pager = x\n[core]\nworktree = ../../../v1.2\nbare = false", []),
    ],
)
def test_git_settings_in_any_spelling(config, keys):
    assert gitconfig.new_programs(b"", config) == keys


def test_without_a_terminal_apply_needs_yes(project):
    workspace = project.run("echo x | tee a dir/b ~/.bashrc").id

    words = refused(project, workspace)
    assert ".bashrc: shell start-up file" in words and "--yes" in words
    assert "`apply ID .`" in words
    project.apply(workspace, input="y\n", status=1)
    project.apply(workspace, "--force", status=1)
    project.apply(workspace, "a")
    assert not (project.home / ".bashrc").exists()
    project.apply(workspace, "--yes")
    assert (project.home / ".bashrc").exists()


@pytest.mark.parametrize(("answer", "status"), [("y\n", 0), ("\n", 1), ("no\n", 1), ("\x04", 1)])
def test_on_a_terminal_apply_asks(project, answer, status):
    workspace = project.run("echo x | tee a ~/.bashrc").id
    script = f"read; exec {CHIMERA} workspace apply {workspace}"

    with pexpect.spawn("bash", ["-c", script], env=project.env, timeout=120) as child:
        child.send("\ny\n")  # typed ahead, which must not count
        child.expect_exact("[y/N]")
        child.send(answer)
        child.expect(pexpect.EOF)
        assert child.wait() == status

    assert (project.home / ".bashrc").exists() == (status == 0)
    assert (project.project / "a").read_text() == ("a\n" if status else "x\n")
