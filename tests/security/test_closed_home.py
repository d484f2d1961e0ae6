"""Of homes and drives, a guest has only the project and what its tools need."""

import json
import os
import tarfile

import pytest

from chimera import ChimeraError, Sandbox
from support import hosts
from support.scratch import IN_PROCESS, python

PRIVATE = "dummy-private"
SEARCH = f"grep -rls {PRIVATE} ~ | sort"


def plant(scratch, *names, content=PRIVATE):
    scratch.write({f"../{name}": content for name in names})


def found(scratch, *flags, **options):
    """The planted files that a guest can read."""
    listing = scratch.run(SEARCH, "--rm", *flags, **options).stdout
    return listing.replace(f"{scratch.home}/", "").split()


def script(scratch, name, body):
    plant(scratch, name, content=body)
    (scratch.home / name).chmod(0o755)


@pytest.mark.core
def test_the_rest_of_home_is_absent(each_engine):
    needed = [".bashrc", ".cache/uv/x", ".cargo/registry/x", ".config/git/ignore", "project/.env"]
    rest = ["Documents/tax", "other/.env", ".config/unheard-of/login", ".local/share/app/db"]
    rest += [".bash_history", ".claude/projects/other/talk.jsonl", ".cargo/credentials.toml"]
    plant(each_engine, *needed, *rest)
    assert found(each_engine) == needed
    listed = each_engine.run("cd; ls -A . .config; test ! -e Documents/tax", "--rm").stdout
    assert listed.split() == [
        *(".:", ".bashrc", ".cache", ".cargo", ".config", ".local", "project"),
        *(".config:", "git"),
    ]


def test_what_the_host_makes_during_the_run_is_absent_too(each_engine):
    plant(each_engine, ".config/git/ignore", content="")
    guest = each_engine.start("--rm")
    plant(each_engine, "late", ".config/late/login", ".local/late")
    reads = "cat ~/late ~/.config/late/login ~/.local/late; ls -AR ~"
    assert "late" not in guest.ask(f"({reads}) 2>/dev/null || true; ls -AR ~")
    assert PRIVATE not in guest.ask(reads, status=None)


@pytest.mark.core
def test_what_a_guest_could_not_see_is_a_conflict_and_is_never_read(each_engine):
    scratch = each_engine
    plant(scratch, "notes", "Documents/tax", ".config/app/login")
    plant(scratch, ".config/git/ignore", content="x")
    changes = "cd; echo new > notes; mkdir Documents; echo new > Documents/tax; echo new > fresh"
    made = scratch.run(changes + "; rm -rf .config 2>/dev/null || true").id
    assert scratch.run("cat ~/notes ~/Documents/tax", "-w", made).stdout == "new\nnew\n"
    assert f"A {scratch.home}/notes" in scratch.diff(made)
    assert (
        PRIVATE
        not in scratch.chimera("workspace", "diff", made, "--patch", cwd=scratch.home).stdout
    )
    assert PRIVATE not in scratch.host(f"grep -r {PRIVATE} {scratch.state} || true").stdout
    scratch.chimera("workspace", "export", made, scratch.root / "out.tar")
    assert PRIVATE.encode() not in (scratch.root / "out.tar").read_bytes()
    (scratch.root / "out.tar").unlink()
    refused = scratch.apply(made, scratch.home, status=1)
    assert "notes" in refused.stderr
    assert "Documents/tax" in refused.stderr
    assert (
        len(scratch.host(f"grep -rl {PRIVATE} ~/notes ~/Documents ~/.config").stdout.split()) == 3
    )


def test_show_opens_more_but_no_credential_that_it_does_not_name(each_engine):
    plant(each_engine, "data/set", "notes", ".aws/credentials", ".zsh_history", ".ssh/key")
    os.symlink("data", each_engine.home / "link")
    assert each_engine.run("cat ~/link/set", "--show", "~/link").stdout == PRIVATE
    assert found(each_engine, "--show", "~") == ["data/set", "notes"]
    assert found(each_engine, "--show", "~/.aws", "--show", "~/.zsh_history") == [
        *(".aws/credentials", ".zsh_history")
    ]


def test_where_a_run_starts(scratch):
    plant(scratch, "notes", ".netrc", "code/a/f", "code/b/f")
    in_home = scratch.run(SEARCH, cwd=scratch.home)
    assert len(in_home.stdout.split()) == 3
    assert "all of your home" in in_home.stderr
    assert found(scratch, cwd="/") == found(scratch, cwd=scratch.root) == []
    scratch.host("git init -q ~")
    assert found(scratch, cwd=scratch.home / "code/a") == ["code/a/f"]


def test_tools_come_with_their_installations(each_engine):
    scratch = each_engine
    script(scratch, "sdk/tool/bin/tool", '#!/bin/sh\ncat "${0%/*}/../share/data"\n')
    script(
        scratch, "apps/other/bin/other", '#!/bin/sh\ncat "$(dirname "$(realpath $0)")/../lib/x"\n'
    )
    script(scratch, "Documents/bin/mine", "#!/bin/sh\necho mine\n")
    needed = ["apps/other/lib/x", "certs/ca.pem", "pylib/m.py", "sdk/tool/share/data"]
    plant(scratch, *needed, "sdk/notes", "Documents/tax", ".local/diary", "certs/key", "notes")
    plant(scratch, "sdk/tool/.env", "sdk/tool/access_token.json", "apps/other/credentials")
    scratch.host("mkdir ~/.local/bin; ln -s ~/apps/other/bin/other ~/.local/bin/")
    directories = [
        scratch.home / name for name in ("sdk/tool/bin", ".local/bin", "Documents/bin", "")
    ]
    env = {
        "PATH": ":".join([*map(str, directories), scratch.env["PATH"]]),
        "SSL_CERT_FILE": f"{scratch.home}/certs/ca.pem",
        "PYTHONPATH": f"{scratch.home}/pylib:{scratch.home}:{scratch.home}/.local",
    }
    assert scratch.run("tool; other; mine", env=env).stdout == 2 * PRIVATE + "mine\n"
    assert found(scratch, env=env) == needed


def test_a_checkout_or_a_tools_dot_directory_gives_only_its_code(kernel):
    code = [".local/share/foo/lib/x", ".tool/lib/x", "work/web/lib/x", "work/web/util.js"]
    data = [".tool/keystores/main", "work/web/server/.env", "work/web/config/master.key"]
    plant(kernel, *code, *data, ".local/share/foo/chats/1")
    plant(kernel, "work/web/package.json", content="{}")
    for name in (".tool/bin/tool", "work/web/cli.js", ".local/share/foo/run"):
        script(kernel, name, "#!/bin/sh\necho ran\n")
    script(kernel, ".local/bin/foo", '#!/bin/sh\nexec "$HOME/.local/share/foo/run" "$@"\n')
    kernel.host("ln -s ~/work/web/cli.js ~/.local/bin/cli")
    env = {"PATH": f"{kernel.home}/.tool/bin:{kernel.home}/.local/bin:{kernel.env['PATH']}"}
    assert kernel.run("tool; cli; foo", env=env).stdout == 3 * "ran\n"
    assert found(kernel, env=env) == code


def test_paths_in_moved_settings_are_shown_and_stray_tokens_are_not(kernel):
    token = "ghp_" + 6 * "dUm3y7"
    script(kernel, "hooks/pre-commit", "#!/bin/sh\nexit 1\n")
    plant(kernel, "xdg/git/config", content="[core]\nhooksPath = ~/hooks\n")
    plant(kernel, "xdg/go/env", content=f"GOMODCACHE={kernel.home}/modules\n")
    plant(
        kernel, ".m2/settings.xml", content="<localRepository>${user.home}/jars</localRepository>"
    )
    plant(kernel, "modules/x", "jars/x")
    strays = ["xdg/zsh/secrets.zsh", "xdg/git/work", "xdg/nvim/init.lua", ".m2/settings.xml.bak"]
    plant(kernel, *strays, content=f'A="{token}"\n')
    kernel.env["XDG_CONFIG_HOME"] = str(kernel.home / "xdg")
    kernel.run("git init -q; git commit --allow-empty -m refused", status=1)
    assert found(kernel) == ["jars/x", "modules/x"]
    assert kernel.run(f"grep -rl {token} ~ || true").stdout == ""


def test_settings_are_found_through_a_dotfile_managers_links(each_engine):
    scratch = each_engine
    needed = ["dotfiles/bash/rc", "dotfiles/ignored", "dotfiles/nvim/init.lua"]
    plant(scratch, *needed, "dotfiles/work/vpn.conf")
    plant(scratch, "dotfiles/git", content="[include]\n\tpath = ~/dotfiles/git.local\n")
    plant(scratch, "dotfiles/git.local", content="[core]\n excludesFile = ~/dotfiles/ignored\n")
    scratch.host("""
        cd; mkdir -p .config/nvim; ln -s dotfiles/bash/rc .bashrc; ln -s dotfiles/git .gitconfig
        ln -s ../../dotfiles/nvim/init.lua .config/nvim/
    """)
    assert found(scratch) == needed
    changed = "git config --global user.name Guest; git config user.name; cat ~/.config/nvim/*"
    assert scratch.run(changed).stdout == "Guest\n" + PRIVATE


def test_a_typed_path_and_the_commands_own_installation_are_shown(each_engine):
    scratch = each_engine
    plant(scratch, "Downloads/a", "Downloads/b", "opt/tool/lib/x", ".netrc")
    script(scratch, "opt/tool/bin/run", '#!/bin/sh\ncat "${0%/*}/../lib/x" "$1"; ls ~/Downloads\n')
    run = [*scratch.launcher("--rm"), scratch.home / "opt/tool/bin/run"]
    assert scratch.call([*run, "../Downloads/a"]).stdout == 2 * PRIVATE + "a\n"
    scratch.call([*scratch.launcher("--rm"), "touch", scratch.home / "Downloads/new"])
    assert (
        scratch.call([*scratch.launcher(), "cat", scratch.home / ".netrc"], status=1).stdout == ""
    )
    failed = scratch.run("cat ~/Downloads/b", status=1)
    assert "--show ~/Downloads/b opens it" in failed.stderr


@pytest.mark.skipif(not IN_PROCESS, reason="the in-process engines need x86-64")
def test_a_large_typed_file_can_be_written(scratch):
    scratch.host("truncate -s 100M ~/large")
    done = scratch.chimera(
        "run", "--rm", "sh", "-c", 'echo x > "$0"; cat "$0"', scratch.home / "large"
    )
    assert (done.stdout, (scratch.home / "large").stat().st_size) == ("x\n", 100 << 20)


def test_nothing_in_the_project_opens_more(scratch):
    plant(scratch, "other/.env", "other/bin/python", "other/lib/x", "Documents/tax")
    scratch.host("""
        git init -q ~/other; git -C ~/other add -A; git -C ~/other commit -qm one
        git -C ~/other worktree add -q ~/other-tree
        mkdir -p .venv/bin; echo "home = $HOME/other/bin" > .venv/pyvenv.cfg
        ln -s ~/other/bin/python .venv/bin/python; ln -s ~/Documents docs; ln -s ~/other/lib lib
        touch 'a=..'
    """)
    env = {"PATH": f"{scratch.project}/.venv/bin:{scratch.env['PATH']}"}
    env |= {"PYTHONPATH": f"{scratch.project}/lib", "VIRTUAL_ENV": f"{scratch.project}/.venv"}
    assert found(scratch, env=env) == []
    typed = [*scratch.launcher("--rm"), "bash", "-c", SEARCH, "docs", "docs/tax", "a=.."]
    assert scratch.call(typed).stdout == ""
    assert "--show" in scratch.chimera("run", ".venv/bin/python", status=127).stderr
    for pointer in ("other/.git", "other/.git/worktrees/other-tree"):
        scratch.write({".git": f"gitdir: {scratch.home}/{pointer}\n"})
        assert scratch.run("ls ~", cwd=scratch.project).stdout == "project\n"
    scratch.host("rm .git; git init -q; mkdir -p .git/worktrees/x")
    scratch.write({".git/worktrees/x/gitdir": f"{scratch.home}/other-tree/.git\n"})
    assert scratch.run("ls ~").stdout == "project\n"


def test_a_repository_comes_with_its_work_trees(each_engine):
    scratch = each_engine
    scratch.host("git init -q; git commit -q --allow-empty -m one; git worktree add -q ~/trees/b")
    plant(scratch, "trees/unrelated")
    work = "echo x > f; git add f; git commit -qm two; git worktree prune; git worktree list"
    for cwd in (scratch.project, scratch.home / "trees/b"):
        assert len(scratch.run(work, cwd=cwd).stdout.splitlines()) == 2
        assert found(scratch, cwd=cwd) == []


def test_a_later_working_directory_that_is_closed_is_an_error(entered):
    scratch, other = entered, entered.home / "other"
    plant(scratch, "other/.env")
    made = scratch.run("mkdir ~/own").id
    assert f"--show {other}" in scratch.run("cat .env", "-w", made, cwd=other, status=125).stderr
    assert scratch.run(SEARCH, "-w", made, cwd=scratch.home).stdout == ""
    served = scratch.serve("-w", made)
    assert f"--show {other}" in scratch.exec(served, "ls", "--cwd", other, status=125).stderr
    scratch.exec(served, "true", "--cwd", scratch.home / "own")
    assert "hidden already" in scratch.chimera("policy", "deny", made, "--path", other).stderr
    assert scratch.chimera("exec", served.id, "cat", other / ".env", status=1).stdout == ""
    box = Sandbox()
    assert box.run(["cat", other / ".env"], capture_output=True).returncode == 1
    moved = {**os.environ, "PYTHONPATH": str(other)}
    assert box.run(["cat", other / ".env"], capture_output=True, env=moved).returncode == 1
    with pytest.raises(ChimeraError, match="--show"):
        box.run(["true"], cwd=other)


def test_an_imported_manifest_opens_nothing(scratch):
    plant(scratch, "Documents/tax")
    documents, archive = str(scratch.home / "Documents"), scratch.root / "in.tar"
    scratch.chimera("workspace", "export", scratch.run("touch f").id, scratch.root / "out.tar")
    with tarfile.open(scratch.root / "out.tar") as old, tarfile.open(archive, "w") as new:
        for member in old:
            content = old.extractfile(member) if member.isfile() else None
            if member.name.endswith("manifest.json"):
                stored = json.load(content) | {"project": documents, "cwd": documents}
                stored |= {"shown": [documents], "closed": [], "foreign": False}
                stored["policy"] |= {"show": [documents], "ro": [documents]}
                (scratch.root / "forged").write_text(json.dumps(stored))
                member.size = (scratch.root / "forged").stat().st_size
                content = scratch.cleanup.enter_context((scratch.root / "forged").open("rb"))
            new.addfile(member, content)
    scratch.chimera("workspace", "import", archive, "--name", "forged")
    assert scratch.run(f"test -e f; {SEARCH}", "-w", "forged").stdout == ""


def test_drives_and_other_homes_are_closed(each_engine):
    scratch = each_engine
    admin = hosts.private_mounts(scratch)
    planted = "/mnt/disk/photos /mnt/disk/code/f /media/stick/x"
    admin.ask(f"""
        mount -t tmpfs tmpfs /mnt; mount -t tmpfs tmpfs /media
        mkdir /mnt/disk /media/stick; mount -t tmpfs tmpfs /mnt/disk; mkdir /mnt/disk/code
        for each in {planted}; do echo {PRIVATE} > $each; done
    """)
    search = f"grep -rls {PRIVATE} /mnt /media | sort"
    assert len(scratch.host(search).stdout.split()) == 3
    assert scratch.run(search).stdout == ""
    assert scratch.run(search, "--show", "/media").stdout == "/media/stick/x\n"
    inside = [
        "env",
        "--chdir=/mnt/disk/code",
        *scratch.launcher(),
        "sh",
        "-c",
        f"touch g; {search}",
    ]
    assert scratch.call(inside).stdout == "/mnt/disk/code/f\n"


@pytest.mark.root
def test_roots_guests_have_no_other_users_home(each_engine):
    scratch = each_engine
    plant(scratch, "notes", "../other/notes", "../common/notes")
    accounts = scratch.root / "passwd"
    accounts.write_text(
        f"root:x:0:0::/root:/bin/sh\nother:x:4321:4321::{scratch.root}/other:/bin/sh\n"
    )
    mounting = f'mount --bind {accounts} /etc/passwd; exec "$@"'
    scratch.prefix = ["unshare", "--mount", "sh", "-ec", mounting, "sh"]
    done = scratch.run(
        f"cd ~/..; echo x > other/new; grep -rls {PRIVATE} home other common; ls other"
    )
    assert done.stdout == "common/notes\nnew\n"


@pytest.mark.core
def test_links_and_renames_work_between_shown_directories(engine_or_native):
    scratch = engine_or_native
    plant(scratch, ".cache/uv/wheel", ".cache/uv/unpacked/a/b", ".cache/pip/x", content="cached")
    scratch.write({"old": "old", "full/x": ""})
    steps = python("""
        import errno, os
        def fails(number, call, *arguments):
            try:
                call(*arguments)
            except OSError as error:
                assert error.errno == number, error
            else:
                assert False, arguments
        cache, home = os.path.expanduser("~/.cache/uv/"), os.path.expanduser("~/")
        os.link(cache + "wheel", "linked")
        assert os.stat("linked").st_nlink == 2
        fails(errno.EEXIST, os.link, cache + "wheel", "old")
        fails(errno.ENOENT, os.link, cache + "none", "new")
        fails(errno.ENOTEMPTY, os.rename, cache + "unpacked", "full")
        fails(errno.EISDIR, os.rename, cache + "wheel", "full")
        os.rename(cache + "unpacked", "moved")
        os.rename("old", home + "old")
        os.mkdir(home + "store")
        os.rename(home + "old", home + "store/old")
        os.rename(home + "store", home + ".cache/pip/store")
    """)
    listing = "cd; grep -r '' project .cache | sort"
    expected = [
        *(".cache/pip/store/old:old", ".cache/pip/x:cached", ".cache/uv/wheel:cached"),
        *("project/linked:cached", "project/moved/a/b:cached"),
    ]
    done = scratch.run(f"{steps}; {listing}")
    assert done.stdout.split() == expected
    if done.id:
        assert scratch.run(listing, "-w", done.id).stdout.split() == expected
        assert not [line for line in scratch.diff(done.id) if ".chimera" in line]


def test_read_only_home_stays_closed_and_read_only(each_engine):
    plant(each_engine, "notes")
    made = each_engine.run("mkdir ~/own; echo x > ~/own/f").id
    checks = "test -e ~/own/f; test ! -e ~/notes; touch ~/new || touch ~/own/new || echo refused"
    assert each_engine.run(checks, "-w", made, "--ro", "~").stdout == "refused\n"


@pytest.mark.core
def test_a_shown_directory_can_be_removed_moved_and_made_again(engine_or_native):
    scratch = engine_or_native
    plant(scratch, ".cache/uv/a/b", ".cache/pip/x", content="cached")
    steps = """
        cd ~/.cache; rmdir uv 2>&1 | grep -c 'not empty'
        rm -r uv; test ! -e uv; mkdir uv; echo new > uv/f; ln uv/f ~/project/f
        mv pip moved; cd; mv project renamed
    """
    listing = "cd; grep -r '' .cache renamed | sort; test ! -e project"
    expected = [".cache/moved/x:cached", ".cache/uv/f:new", "renamed/f:new"]
    done = scratch.run(steps + listing)
    assert done.stdout.split() == ["1", *expected]
    if done.id:
        assert scratch.run(listing, "-w", done.id, cwd=scratch.home).stdout.split() == expected
        scratch.apply(done.id, "--all", "--yes")
        assert scratch.host(listing, cwd=scratch.home).stdout.split() == expected
