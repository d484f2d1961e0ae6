"""Changes that act outside the sandbox later are pointed out, and need a yes."""

import json

import pexpect
import pytest

from chimera.workspace.git import gitconfig
from support.scratch import CHIMERA
from support.workspaces import refused

RISKY = """
    ~/.bashrc ~/.zshenv ~/.profile ~/.config/fish/conf.d/x.fish ~/.ssh/authorized_keys
    ~/.config/autostart/x.desktop ~/.config/systemd/user/x.service ~/.local/bin/ls ~/tools/ls
    ~/.claude/settings.json ~/.codex/config.toml ~/.config/Code/User/settings.json ~/.vimrc
    ~/.config/chimera/default.toml .git/hooks/post-checkout .vscode/tasks.json AGENTS.md
    dir/CLAUDE.md .claude/commands/x.md .mcp.json .envrc
    .npmrc dir/.npmrc .gitmodules .lfsconfig .cargo/config.toml .yarnrc.yml .pnpmfile.cjs
    bunfig.toml .mvn/extensions.xml .github/workflows/ci.yml .github/hooks/x.json
    .github/agents/x.md .github/instructions/x.md .gitlab-ci.yml .opencode/plugin/x.js
    .kiro/steering/x.md .roo/mcp.json .qwen/settings.json .lefthook.yaml lefthook-local.toml
    mise.local.toml .config/mise/config.toml .mise/tasks/x .devcontainer.json x.code-workspace
    .helix/languages.toml .lazy.lua .venv/lib/python3.11/site-packages/x.pth
    .venv/lib/python3.11/site-packages/sitecustomize.py .git/remotes/origin
""".split()
HARMLESS = """
    .git/hooks/x.sample dir/config ~/notes ~/tools/doc/x node_modules/x/AGENTS.md
    node_modules/x/.npmrc .github/CODEOWNERS workflows/x.yml dir/config.toml model.pth promise.toml
    .venv/bin/activate .venv/lib/python3.11/site-packages/_virtualenv.pth
""".split()
VENV = "mkdir -p e/bin e/lib/site-packages; touch e/pyvenv.cfg e/bin/activate"
ORIGIN = "git remote add origin https://example.test/x"


def risky(scratch, workspace, **options):
    rows = json.loads(scratch.chimera("workspace", "diff", workspace, "--json", **options).stdout)
    return {
        row["path"].replace(f"{scratch.project}/", "").replace(str(scratch.home), "~")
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
        ("git config core.fsmonitor ./a", "echo x > a", "a"),
        (
            "git init -q dir; git -C dir config core.hooksPath sub",
            "echo x > dir/sub/x",
            "dir/sub/x",
        ),
        (
            "echo '[core] hooksPath = dir' > .git/more; git config include.path more",
            "echo x > dir/pre-push",
            "dir/pre-push",
        ),
        ("ln -s a CLAUDE.md", "echo x > a", "a"),
        ("true", "ln -s dir .github", ".github"),
        ("true", "git config lfs.extension.x.clean ./x", ".git/config"),
        ("true", ORIGIN, ".git/config"),
        ("true", "git config submodule.x.url http://localhost/x", ".git/config"),
        (
            "true",
            "mkdir -p .git/modules/x; git config -f .git/modules/x/config remote.o.url h:x",
            ".git/modules/x/config",
        ),
        (ORIGIN, "git remote set-url origin http://10.0.0.1/x", ".git/config"),
        (ORIGIN, "git remote set-url --push origin http://10.0.0.1/x", ".git/config"),
        (ORIGIN, "git config url.http://10.0.0.1/.insteadOf https://example.test/", ".git/config"),
        (ORIGIN, "git config branch.main.remote origin", None),
        ("true", f"git init -q x; cd x; {ORIGIN}", "x/.git/config"),
        ("true", "git init -q x; git -C x remote add origin https://github.com/a/b.git", None),
        (VENV, "echo x >> e/bin/activate", "e/bin/activate"),
        (VENV, "echo $PWD/dir > e/lib/site-packages/app.pth; echo x > e/bin/pytest", None),
        (
            VENV,
            "echo 'import x' > e/lib/site-packages/_virtualenv.pth",
            "e/lib/site-packages/_virtualenv.pth",
        ),
        ("true", "mkdir -p {.,~}/.cache/uv/sdists-v9; touch {.,~}/.cache/uv/sdists-v9/.git", None),
    ],
)
def test_roundabout_ways(repository, host, guest, flagged):
    repository.host(host)

    workspace = repository.run(guest, "--show", repository.home).id

    assert risky(repository, workspace) == {flagged} - {None}


def test_the_hooks_of_a_linked_work_tree(repository):
    repository.host("git config core.hooksPath dir; git worktree add -q ../linked")
    workspace = repository.run("echo x | tee a dir/pre-push", cwd=repository.home / "linked").id

    assert risky(repository, workspace) == {"~/linked/dir/pre-push"}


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
    workspace = project.run("echo x | tee a dir/b .envrc").id

    words = refused(project, workspace)
    assert ".envrc: shell start-up file" in words and "--yes" in words
    project.apply(workspace, input="y\n", status=1)
    project.apply(workspace, "--force", status=1)
    project.apply(workspace, "a")
    assert not (project.project / ".envrc").exists()
    project.apply(workspace, "--yes")
    assert (project.project / ".envrc").exists()


@pytest.mark.parametrize(("answer", "status"), [("y\n", 0), ("\n", 1), ("no\n", 1), ("\x04", 1)])
def test_on_a_terminal_apply_asks(project, answer, status):
    workspace = project.run("echo x | tee a ~/.bashrc").id
    script = f"read; exec {CHIMERA} workspace apply --all {workspace}"

    with pexpect.spawn("bash", ["-c", script], env=project.env, timeout=120) as child:
        child.send("\ny\n")  # typed ahead, which must not count
        child.expect_exact("[y/N]")
        child.send(answer)
        child.expect(pexpect.EOF)
        assert child.wait() == status

    assert (project.home / ".bashrc").exists() == (status == 0)
    assert (project.project / "a").read_text() == ("a\n" if status else "x\n")


@pytest.mark.parametrize("meanwhile", ["true", "echo other > .envrc"])
def test_a_sandbox_runs_on_during_the_question_and_the_yes_is_for_one_version(project, meanwhile):
    box = project.serve()
    project.exec(box, "echo x > .envrc")
    words = ["workspace", "apply", box.id]

    with pexpect.spawn(CHIMERA, words, env=project.env, timeout=120) as child:
        child.expect_exact("[y/N]")
        project.exec(box, meanwhile)
        child.send("y\n")
        if asked_again := child.expect_exact(["applied: 1 added", "[y/N]"]):
            child.send("n\n")
        child.expect(pexpect.EOF)

    assert asked_again == (meanwhile != "true")
    assert (project.project / ".envrc").exists() != asked_again
