"""Settings are shown with their secrets blanked, and that copy is no change. All are dummies."""

import json
import sys
import tarfile

import pytest

from support.scratch import need

SECRET = "dummy0secret0value"
NPMRC = f"registry=http://r.test/\nignore-scripts=true\n//r.test/:_authToken={SECRET}\n"
BLANKED = NPMRC.replace(SECRET, "")
REMOTE = f"git init -q; git remote add origin https://me:{SECRET}@h.test/r"


def nowhere_stored(scratch):
    scratch.host(f"chmod -R u+rX {scratch.state}")
    scratch.host(f"grep -rqs {SECRET} {scratch.state}", status=1)


def stored_files(scratch, workspace):
    tree = scratch.state / "workspaces" / workspace / "tree"
    return sorted(path.name for path in tree.rglob("*") if path.is_file())


@pytest.mark.core
def test_the_settings_hold_and_the_copy_leaves_no_trace(each_engine):
    each_engine.write({"../.npmrc": NPMRC})
    done = each_engine.run("cat ~/.npmrc; touch made")
    assert done.stdout == BLANKED
    assert stored_files(each_engine, done.id) == ["made"]
    assert each_engine.run("cat ~/.npmrc", "-w", done.id).stdout == BLANKED
    assert "no changes" in each_engine.run("true").stderr
    assert each_engine.run("cat ~/.npmrc", "--show", "~").stdout == BLANKED
    assert each_engine.run("cat ~/.npmrc", "--ro", "~").stdout == BLANKED
    assert each_engine.run("cat ~/.npmrc", "--show", "~/.npmrc").stdout == NPMRC
    nowhere_stored(each_engine)


def test_npm_keeps_its_registry(kernel):
    kernel.write({"../.npmrc": NPMRC})
    script = f"{need('npm')} config get registry ignore-scripts"
    assert kernel.run(script).stdout == "registry=http://r.test/\nignore-scripts=true\n"


def test_an_edited_copy_is_never_applied(each_engine):
    edit = "echo a=1 >> ~/.npmrc; sed -i 1d ~/.npmrc; rm ~/.pip/pip.conf"
    each_engine.write({"../.pip/pip.conf": NPMRC})
    each_engine.write({"../.npmrc": NPMRC})
    workspace = each_engine.run(f"{edit}; touch made").id
    assert SECRET not in "".join(each_engine.diff(workspace, "--patch", each_engine.home))
    each_engine.apply(workspace, "--all", "--yes", "--force")
    assert (each_engine.project / "made").exists()
    for name in (".npmrc", ".pip/pip.conf"):
        assert (each_engine.home / name).read_text() == NPMRC
    nowhere_stored(each_engine)


def test_resuming_after_the_guest_put_a_directory_in_its_place(each_engine):
    each_engine.write({"../.npmrc": NPMRC})
    workspace = each_engine.run("rm ~/.npmrc; mkdir ~/.npmrc").id
    each_engine.run("test -d ~/.npmrc", "-w", workspace)


def test_a_login_shell_does_not_bring_a_secret_back(each_engine):
    profile = f"export A_TOKEN={SECRET} EDITOR=ed\n. ~/.more\n"
    each_engine.write({"../dotfiles/profile": profile, "../.more": f"export B=b ODD={SECRET}"})
    each_engine.host("ln -s dotfiles/profile ~/.profile")
    script = (
        "bash -lc 'echo $EDITOR $B ${A_TOKEN-unset} $ODD'; refused grep -Rs dummy ~/.??* ~/dotfiles"
    )
    assert each_engine.run(script, env={"A_TOKEN": SECRET}).stdout == "ed b unset\n"
    done = each_engine.run(script, "--env", "A_TOKEN=given", env={"A_TOKEN": SECRET})
    assert done.stdout == "ed b given\n"


def test_moved_included_and_utf16_files(kernel):
    nuget = f'<c><add key="ClearTextPassword" value="{SECRET}"/></c>'
    kernel.write(
        {
            "../.gitconfig": "[include]\npath = work/git\n",
            "../work/git": f"[user]\nname = Me\n[github]\ntoken = {SECRET}\n",
            "../work/npmrc": NPMRC,
            "../.config/NuGet/nuget.config": nuget.encode("utf-16"),
        }
    )
    script = "git config user.name; cat ~/work/*; iconv -f utf-16 ~/.config/NuGet/*"
    seen = kernel.run(script, env={"NPM_CONFIG_USERCONFIG": f"{kernel.home}/work/npmrc"}).stdout
    assert seen == "Me\n[user]\nname = Me\n[github]\ntoken = \n" + BLANKED + nuget.replace(
        SECRET, ""
    )


def test_a_repository_with_a_token_in_its_remote(each_engine):
    each_engine.host(REMOTE)
    script = "git remote get-url origin; touch a; git add a; git commit -qm a; git config a.b c"
    done = each_engine.run(script)
    assert done.stdout == "https://h.test/r\n"
    assert ".git/config" in each_engine.apply(done.id, "--yes").stderr
    assert each_engine.host("git log --format=%s; git status -s").stdout == "a\n"
    assert SECRET in each_engine.host("git remote get-url origin").stdout
    nowhere_stored(each_engine)


def test_below_rw_the_copy_is_read_only(each_engine):
    each_engine.host(REMOTE)
    if not each_engine.refuses_nested_grant("--rw", "."):
        script = "git remote get-url origin; refused git config a.b c; refused tee -a .git/config"
        assert each_engine.run(script, "--rw", ".").stdout == "https://h.test/r\n"
        assert SECRET in each_engine.host("git remote get-url origin").stdout


@pytest.mark.parametrize("grant", ["--ro", "--rw", "--cow"])
def test_showing_it_elsewhere_does_not_reveal_it(kernel, grant):
    kernel.write({"../.pip/pip.conf": NPMRC})
    for source in ("~/.pip", "~/.pip/pip.conf"):
        done = kernel.run("grep -rh = ~/x", grant, f"{source}:~/x", status=None)
        if grant != "--rw":
            assert done.stdout == BLANKED, done.stderr
        else:
            assert done.stdout == ""
            assert "--show" in done.stderr


def test_a_running_or_killed_sandbox_shows_no_change(each_engine):
    each_engine.write({"../.npmrc": NPMRC, ".env": SECRET})
    each_engine.host("git init -q; git add .; git commit -qm 1")
    sandbox = each_engine.serve("--hide", ".env")
    each_engine.exec(sandbox, "git status -s; touch made")
    assert each_engine.diff(sandbox.id) == ["A made"]
    each_engine.chimera("workspace", "checkpoint", sandbox.id)
    assert each_engine.exec(sandbox, "cat ~/.npmrc; git status -s").stdout == BLANKED + "?? made\n"
    checkpoint = each_engine.state / "workspaces" / sandbox.id / "checkpoints"
    assert [path.name for path in checkpoint.glob("1/tree/**/*") if path.is_file()] == ["made"]
    sandbox.kill()
    sandbox.wait()
    archive = each_engine.root / "exported.tar"
    each_engine.chimera("workspace", "export", sandbox.id, archive)
    with tarfile.open(archive) as tar:
        files = [each.name for each in tar if each.isfile() and each.name.startswith("tree")]
    assert files == [f"tree{each_engine.project}/made"]
    assert each_engine.diff(sandbox.id) == ["A made"]
    nowhere_stored(each_engine)


def test_an_agent_keeps_its_own_key_and_no_other(kernel):
    stored = {"primaryApiKey": "its-own", "mcpServers": {"a": {"env": {"A_TOKEN": SECRET}}}}
    kernel.write({"../.claude.json": json.dumps(stored)})
    seen = kernel.run("cat ~/.claude.json", "--profile", "claude", "--show", "~").stdout
    assert seen == json.dumps(stored).replace(SECRET, "")


GIT_WORK = """
    git status -s; git diff; git diff HEAD
    echo 2 >> a; git stash -q; git checkout -q other; git checkout -q -; git stash pop -q
    git add -A; git commit -qam 2; git reset -q --hard; git show --name-only --format=
    refused cat .env 2>/dev/null
"""
LAYOUTS = {
    "plain": ("", "true"),
    "version 4": ("", "git update-index --index-version 4"),
    "sha256": ("--object-format=sha256", "true"),
    "split": ("", "git update-index --split-index; touch .env; git add .env"),
    "linked": (
        "",
        "mkdir ../main; mv .git ../main; rm -r * .env; git -C ../main worktree add -q $PWD",
    ),
}


def track(scratch, options="", then="true"):
    scratch.write({".env": SECRET, "a": "1\n", "deep/er/.env": SECRET, "deep/er/.envy": ""})
    scratch.host(f"git init -q {options}; git add .; git commit -qm 1; git branch other; {then}")


@pytest.mark.parametrize("layout", ["plain", "linked"])
def test_a_hidden_file_that_git_tracks(each_engine, layout):
    work_with_git(each_engine, layout)


@pytest.mark.parametrize("layout", ["version 4", "sha256", "split"])
def test_each_form_of_index(kernel, layout):
    work_with_git(kernel, layout)


def work_with_git(scratch, layout):
    track(scratch, *LAYOUTS[layout])
    flags = ("--hide", "**/.env")
    assert "no changes" in scratch.run("git status -s", *flags).stderr
    done = scratch.run(GIT_WORK, *flags)
    assert done.stdout == "a\n"
    assert scratch.run("git status -s", "-w", done.id).stdout == ""
    scratch.apply(done.id, "--yes")
    listed = scratch.host("git fsck --no-dangling; git status -s; git ls-files -v").stdout
    assert listed == "H .env\nH a\nH deep/er/.env\nH deep/er/.envy\n"


def test_the_users_own_marks_stay(kernel):
    track(kernel, then="git update-index --skip-worktree .env")
    kernel.apply(kernel.run("touch b; git add b", "--hide", "**/.env").id, "--yes")
    assert kernel.host("git ls-files -v '*.env' b").stdout == "S .env\nH b\nH deep/er/.env\n"


def test_staging_on_the_host_meanwhile_is_kept(kernel):
    track(kernel)
    sandbox = kernel.serve("--hide", ".env")
    kernel.host("touch mine; git add mine")
    kernel.exec(sandbox, "touch b; git add b")
    kernel.apply(sandbox.id, "--yes")
    assert kernel.host("git status -s; git ls-files -v .env").stdout == "A  b\nA  mine\nH .env\n"


def test_a_repository_of_dotfiles(each_engine):
    each_engine.write({"npmrc": NPMRC, "netrc": SECRET})
    each_engine.host("git init -q; git add .; git commit -qm 1; cd; ln -s project/npmrc .npmrc")
    each_engine.host("ln -s project/netrc ~/.netrc")
    done = each_engine.run("git status -s; git add -A; git diff HEAD; cat npmrc; refused cat netrc")
    assert done.stdout == BLANKED
    assert "no changes" in done.stderr


def test_env_stores_no_secret(kernel):
    flags = (f"--env=A_TOKEN={SECRET}", f"--env=I=http://me:{SECRET}@h", "--env=B=1", "--audit")
    done = kernel.run(f"touch a; /bin/echo $A_TOKEN; : {SECRET}", *flags)
    assert done.stdout == SECRET + "\n"
    sandbox = kernel.serve("-w", done.id)
    kernel.exec(sandbox, "/bin/echo $C_TOKEN", f"--env=C_TOKEN={SECRET}")
    kernel.chimera("stop", sandbox.id)
    nowhere_stored(kernel)
    again = kernel.run("echo ${A_TOKEN-unset} $I $B", "-w", done.id, env={"A_TOKEN": "the host's"})
    assert again.stdout == "unset http://h 1\n"
    assert "give --env A_TOKEN=VALUE again" in again.stderr
    assert "A_TOKEN" not in kernel.run("true", "-w", done.id, "--env=A_TOKEN=x").stderr


def test_a_mistyped_hide_stops_the_run(kernel):
    kernel.write({".env": SECRET, "secrets/key": SECRET, "../p.toml": 'hide = ["~/project/.evn"]'})
    for typed, near in ((".evn", ".env"), ("secret/key", "secrets/key"), ("secret/*", "secrets")):
        assert (
            f"{kernel.project}/{near} does"
            in kernel.run("true", "--hide", typed, status=125).stderr
        )
    workspace = kernel.run("touch a", "--hide", ".evn", "--hide", ".evn").id
    kernel.run("true", "-w", workspace)
    kernel.run("true", "--hide", ".evn", "--hide", ".env")
    kernel.run("true", "--profile", kernel.home / "p.toml")
    code = "import chimera\ntry: chimera.Sandbox(hide='.evn')\nexcept Exception as e: print(e)"
    assert "/.env does" in kernel.call([sys.executable, "-c", code]).stdout
