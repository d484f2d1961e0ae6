"""Promise 3: credentials are unreadable and secret variables withheld. All are dummies."""

import errno

import pytest

from support.scratch import IN_PROCESS, eventually, python

SECRET = "dummy-secret"
WELL_KNOWN = [
    *(".ssh/id_ed25519", ".ssh/any-name", ".ssh/keys/work", ".gnupg/private-keys-v1.d/A.key"),
    *(".aws/credentials", ".config/gcloud/credentials.db", ".azure/token", ".kube/config"),
    *(".config/gh/hosts.yml", ".docker/config.json", ".netrc", ".git-credentials", ".pypirc"),
    *(".config/git/credentials", ".local/share/keyrings/login.keyring", ".cargo/credentials.toml"),
    *(".mozilla/firefox/p/logins.json", ".config/google-chrome/Default/Cookies"),
    *(".local/share/uv/credentials/credentials.toml", ".cache/huggingface/token", ".op/config"),
    *(".m2/settings-security.xml", ".config/pypoetry/auth.toml", ".config/Bitwarden CLI/data.json"),
    *(".bash_history", ".local/share/fish/fish_history", ".local/state/nvim/shada/main.shada"),
    *(".claude/projects/other/1.jsonl", ".codex/history.jsonl", ".gemini/tmp/other/logs.json"),
]
SEARCH = f"grep -Rls {SECRET} ~ | sort"


def plant(scratch, *names):
    scratch.write({f"../{name}": SECRET for name in names})


def found(scratch, *flags, **options):
    """The files in home in which a guest can read the secret, though home is open."""
    listing = scratch.run(SEARCH, "--show", "~", *flags, **options).stdout
    return listing.replace(f"{scratch.home}/", "").split()


@pytest.mark.core
def test_well_known_credentials_are_unreadable(each_engine):
    public = [".ssh/config", ".ssh/id_ed25519.pub", ".ssh/known_hosts", "notes"]
    plant(each_engine, *WELL_KNOWN, *public)
    assert len(each_engine.host(SEARCH).stdout.splitlines()) == len(WELL_KNOWN) + len(public)
    assert found(each_engine) == public


def test_credentials_that_live_elsewhere(each_engine):
    plant(each_engine, "dotfiles/netrc", "dotfiles/aws/credentials", "dotfiles/kube", "deploy-key")
    plant(each_engine, "moved/gh/hosts.yml", "service.json", "other-key", "notes")
    plant(each_engine, "hf/token", "cache/huggingface/token", "typed")
    keys = f"IdentityFile ~/deploy-key\nIdentityFile /{each_engine.home}/other-key\n"
    each_engine.write({"../.ssh/config": keys, "../.npmrc": f"_auth={SECRET}"})
    each_engine.host("""
        cd; ln -s dotfiles/netrc .netrc; ln -s dotfiles/aws .aws
        mkdir .kube; ln -s ../dotfiles/kube .kube/config; ln -s ~/.netrc project/link
    """)
    env = {
        "XDG_CONFIG_HOME": f"{each_engine.home}/moved",
        "HF_HOME": f"{each_engine.home}/hf",
        "XDG_CACHE_HOME": f"{each_engine.home}/cache",
        "HISTFILE": f"{each_engine.home}/typed",
        "GOOGLE_APPLICATION_CREDENTIALS": f"{each_engine.home}/service.json",
    }
    assert found(each_engine, env=env) == ["notes"]


@pytest.mark.parametrize(
    "attempt",
    [
        "ln -s ~/.netrc mine",
        "ln ~/.netrc mine",
        "mv ~/.netrc mine",
        "chmod 644 ~/.netrc; cp ~/.netrc mine",
        "chmod 755 ~/.aws; cp -r ~/.aws mine",
        "mv ~/.aws mine",
        "mv ~/.ssh mine",
        "cp /proc/self/root$HOME/.netrc mine",
    ],
)
def test_a_secret_does_not_get_into_the_workspace(each_engine, attempt):
    plant(each_engine, ".netrc", ".aws/credentials", ".ssh/id_rsa")
    script = f"{attempt} || true; grep -Rqs {SECRET} . && echo read || echo refused"
    assert each_engine.run(f"set +e; {script}").stdout == "refused\n"
    each_engine.host(f"chmod -R u+rX {each_engine.state}")
    each_engine.host(f"grep -rqsx {SECRET} {each_engine.state}", status=1)
    assert each_engine.host(script).stdout == "read\n"


def test_renaming_a_directory_above_a_secret_is_refused(each_engine):
    plant(each_engine, "project/a/b/token", "project/other/file")
    code = "import os\ntry: os.rename('a', 'n')\nexcept OSError as error: print(error.errno)"
    done = each_engine.run(python(code), "--hide", "a/b/token")
    assert int(done.stdout) in (errno.EBUSY, errno.EACCES)
    assert each_engine.diff(done.id) == []


def test_apply_never_deletes_or_replaces_a_secret(each_engine):
    plant(each_engine, ".ssh/id_rsa", ".ssh/known_hosts", ".aws/credentials", "project/a/token")
    script = "rm -rf ~/.ssh ~/.aws a; echo x > ~/.ssh/id_rsa; echo x > a/token; touch done"
    workspace = each_engine.run(f"set +e; {script}", "--hide", "a/token").id
    each_engine.apply(workspace, "--all", "--yes")
    assert (each_engine.project / "done").exists()
    for name in (".ssh/id_rsa", ".aws/credentials", "project/a/token"):
        assert (each_engine.home / name).read_text() == SECRET


@pytest.mark.parametrize(
    ("shown", "visible"),
    [
        ("~/.netrc", [".netrc"]),
        ("~/.aws", [".aws/config", ".aws/credentials"]),
        ("~/.aws/config", [".aws/config"]),
        ("~/.ssh", []),
        ("~/.ssh/id_rsa", [".ssh/id_rsa"]),
    ],
)
def test_show_reveals_just_that(each_engine, shown, visible):
    plant(each_engine, ".netrc", ".aws/config", ".aws/credentials", ".ssh/id_rsa")
    assert found(each_engine, "--show", shown) == visible


def test_hide_wins_over_show(each_engine):
    plant(each_engine, ".aws/config", ".aws/credentials")
    assert found(each_engine, "--hide", "~/.aws/credentials", "--show", "~/.aws") == [".aws/config"]


@pytest.mark.parametrize("grant", ["--ro", "--rw"])
def test_a_grant_reveals_no_secret_below_it(each_engine, grant):
    plant(each_engine, ".netrc", ".aws/credentials", "notes", "project/a/token")
    if grant == "--rw" and each_engine.refuses_nested_grant(grant, "~"):
        return
    assert found(each_engine, grant, "~", "--hide", "a/token") == ["notes"]


@pytest.mark.parametrize("hidden", ["folder", "folder/", "folder/token", "link", "to-folder/token"])
def test_hide(each_engine, hidden):
    plant(each_engine, "project/folder/token", "notes")
    each_engine.host("ln -s folder/token link; ln -s folder to-folder")
    assert found(each_engine, "--hide", hidden) == ["notes"]


@pytest.mark.parametrize(
    "path",
    [
        "/etc/passwd",
        "/usr/share",
        "/var",
        "/proc/cpuinfo",
        "/proc/sys",
        "/sys",
        "/sys/kernel",
        "/dev/zero",
        "/dev",
        "/proc",
    ],
)
def test_a_system_path_is_hidden_or_the_run_refused(each_engine, path):
    script = f"find {path} -readable ! -type d -print -quit 2>/dev/null || true"
    assert each_engine.host(script).stdout != ""
    done = each_engine.run(script, "--hide", path, status=None)
    assert done.stdout == ""
    beyond = ("/dev", "/proc") if each_engine.engine in IN_PROCESS else "/dev"
    assert done.returncode == 0 or (path.startswith(beyond) and f"--hide {path}" in done.stderr)


def test_hiding_what_an_earlier_run_changed_or_made(each_engine):
    plant(each_engine, "project/edited", "project/folder/old", "project/remade/old", "notes")
    script = "echo >> edited; cp edited made; cp edited folder; rm -r remade; cp -r folder remade"
    workspace = each_engine.run(script).id
    flags = [
        f"--hide={name}" for name in ("edited", "made", "folder", "remade/old", "remade/edited")
    ]
    assert found(each_engine, "-w", workspace, *flags) == ["notes"]


def test_a_link_made_by_an_earlier_run_does_not_uncover_a_secret(each_engine):
    plant(each_engine, ".aws/credentials", ".kube/config", "notes")
    workspace = each_engine.run("mkdir -p ~/.config; ln -s ~/.aws ~/.config/gh").id
    plant(each_engine, ".config/gh/hosts.yml")
    assert found(each_engine, "-w", workspace) == ["notes"]


def test_hide_takes_any_name(each_engine):
    name = "a b,c:d\\e\n\udcff"
    plant(each_engine, f"project/{name}/{name}", "notes")
    assert found(each_engine, "--hide", f"{name}/{name}") == ["notes"]


@pytest.mark.core
def test_what_the_host_puts_at_a_hidden_path_later_is_hidden_too(each_engine):
    plant(each_engine, "project/replaced", "project/folder/old")
    (each_engine.project / "dangling").symlink_to("target")
    hidden = ("missing", "deep/er/missing", "dangling", "replaced", "folder")
    guest = each_engine.start("--show", "~", *(f"--hide={path}" for path in hidden))
    assert guest.ask(SEARCH) == ""

    each_engine.host(f"echo {SECRET} > draft; mv draft replaced; rm -r folder")
    plant(each_engine, "project/missing", "project/deep/er/missing", "project/target")
    plant(each_engine, "project/folder/new", ".netrc", ".aws/credentials", "project/notes")

    assert eventually(lambda: guest.ask(SEARCH)) == f"{each_engine.project}/notes\n"
    assert guest.ask("cat missing dangling deep/er/* folder/new ~/.netrc", None).count(SECRET) == 0


def test_hiding_is_kept_on_resuming(each_engine):
    plant(each_engine, "project/first", "project/second", "notes")
    workspace = each_engine.run("true", "--hide", "first", "--hide", "later").id
    plant(each_engine, "project/later", ".netrc")
    assert found(each_engine, "-w", workspace, "--hide", "second") == ["notes"]
    assert found(each_engine, "--from", workspace) == ["notes"]


def test_a_hidden_path_that_cannot_be_kept_hidden_is_named(each_engine):
    done = each_engine.run("true", "--rw", ".", "--hide", "missing")
    assert f"--hide {each_engine.project}/missing" in done.stderr


VARIABLES = {
    "GITHUB_TOKEN": SECRET,
    "OPENAI_API_KEY": SECRET,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "PGPASSWORD": SECRET,
    "DATABASE_URL": f"postgres://user:{SECRET}@db.test/name",
    "INNOCENT": f"ghp_{SECRET}-0123456789",
}


@pytest.mark.core
def test_secret_variables_are_in_no_process_that_the_guest_can_read(each_engine):
    script = "env; cat /proc/[0-9]*/environ || true"
    env = {**VARIABLES, "EDITOR": "plain"}
    seen = each_engine.run(script, env=env).stdout
    assert SECRET not in seen
    assert "EDITOR=plain\n" in seen


def test_env_passes_and_sets(each_engine):
    flags = ("--env", "GITHUB_TOKEN", "--env", "SET=a=b", "--env", "EMPTY=", "--env", "UNSET")
    script = 'echo "$GITHUB_TOKEN|$SET|${EMPTY-unset}|${UNSET-unset}|$PGPASSWORD"'
    done = each_engine.run(script, *flags, env=VARIABLES)
    assert done.stdout == f"{SECRET}|a=b||unset|\n"
    assert each_engine.run(script, "-w", done.id, env=VARIABLES).stdout == done.stdout
    each_engine.host(f"grep -rqs {SECRET} {each_engine.state}", status=1)


def test_a_failed_run_says_what_was_withheld(each_engine):
    plant(each_engine, ".netrc")
    env = {"GITHUB_TOKEN": SECRET}
    said = each_engine.run("false", env=env, status=1).stderr
    assert "--env GITHUB_TOKEN" in said
    assert "~/.netrc" in said
    assert "--show" in said
    assert SECRET not in said
    assert "GITHUB_TOKEN" not in each_engine.run("true", env=env).stderr


def test_what_a_hidden_directory_links_to_is_hidden(each_engine):
    plant(each_engine, "disk/profile/logins", "dotfiles/token", "notes")
    each_engine.host("cd; mkdir -p .mozilla .aws/sso; ln -s ~/disk/profile .mozilla/firefox")
    each_engine.host("ln -s ~/dotfiles/token ~/.aws/sso/token; ln -s ~ ~/.aws/home")
    assert found(each_engine) == ["notes"]
