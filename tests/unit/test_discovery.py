"""Which destinations the host's settings name. Nothing here connects."""

import os
import subprocess

import pytest

from chimera.network.discovery.destinations import Destinations
from chimera.network.discovery.files import HostFiles
from chimera.policy.hosts import Target
from chimera.policy.options import Policy


class Machine:
    """A home with a project in it. What would be read from /etc comes from `root`."""

    def __init__(self, root):
        self.root, self.home, self.project = root, root / "home", root / "home/project"
        self.project.mkdir(parents=True)
        self.environ = {"HOME": str(self.home)}

    def write(self, name, content):
        path = self.root / name[1:] if name.startswith("/") else self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def git(self, *words):
        who = ("-c", "user.name=Test", "-c", "user.email=test@example.test")
        environ = {"PATH": os.defpath, "GIT_CONFIG_NOSYSTEM": "1", **self.environ}
        command = ["git", *who, *map(str, words)]
        return subprocess.check_output(command, cwd=self.project, env=environ, text=True)

    def known(self, project=None, rw=()):
        environ = {name.encode(): value.encode() for name, value in self.environ.items()}
        policy = Policy(rw=tuple(map(bytes, rw)))
        return Destinations(policy, environ, bytes(project or self.project))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    root, expand = tmp_path.resolve(), HostFiles.expand
    monkeypatch.setattr(
        HostFiles, "expand", lambda files, p: f"{root}{p}" if p[:1] == "/" else expand(files, p)
    )
    return Machine(root)


def named(targets):
    return {str(each) for each in targets if each.host.endswith((".test", "localhost"))}


MAVEN = """<?xml version="1.0" encoding="UTF-8"?>
<settings xmlns="http://maven.apache.org/SETTINGS/1.2.0">
  <mirrors>
    <!-- <mirror><url>https://old.test</url></mirror> -->
    <mirror><mirrorOf>*</mirrorOf><url>
      https://m.test:8443/maven</url></mirror>
    <mirror><mirrorOf>external:http:*</mirrorOf><url>http://0.0.0.0/</url><blocked>true</blocked></mirror>
  </mirrors>
  <proxies>
    <proxy><host>p.test</host><port>3128</port></proxy>
    <proxy><active>false</active><host>old.test</host></proxy>
  </proxies>
</settings>"""
NUGET = """<configuration><packageSources><clear/>
<add key="a" value="https://m.test:8443/v3/index.json"/><add key="b" value="https://old.test/"/>
</packageSources><disabledPackageSources><add key="b" value="true"/></disabledPackageSources>
<config><add key="http_proxy" value="http://p.test:3128"/></config></configuration>"""
M, P = "https://m.test:8443", "http://p.test:3128"
# Each has the file, its content, and the usual host that it replaces.
FILES = [
    (
        ".config/pip/pip.conf",
        f"[global]\n#index-url=http://old.test\nindex-url = {M}/simple\nproxy: {P}",
        "pypi.org",
    ),
    (
        "/etc/pip.conf",
        f"[install]\nextra_index_url =\n  https://pypi.org/simple\n  {M}/simple\n",
        None,
    ),
    (".config/uv/uv.toml", f'[[index]]\nurl = "{M}/simple"\ndefault = true\n', "pypi.org"),
    (".config/uv/uv.toml", f'[[index]]\nurl = "{M}/simple"\n', None),
    (".config/pypoetry/config.toml", f'[repositories.a]\nurl = "{M}"\n', None),
    (
        ".condarc",
        f"channel_alias: {M}  # ours\nproxy_servers:\n  https: {P}\n",
        "conda.anaconda.org",
    ),
    (".condarc", f"channels:\n- defaults\n- '{M}/a'\nother: https://old.test\n", None),
    (".condarc", f'default_channels: [main, "{M}"]\n', None),
    (
        ".npmrc",
        f'; registry=http://old.test\n registry = "{M}/"\nhttps-proxy={P}\n'
        "//old.test/:_authToken=dummy",
        "registry.npmjs.org",
    ),
    (".npmrc", "@corp:registry=https://${MIRROR}/npm/\nproxy=false\n", None),
    (".config/pnpm/rc", f"registry={M}\n", "registry.npmjs.org"),
    (".yarnrc", f'registry "{M}"\n', "registry.yarnpkg.com"),
    (
        ".yarnrc.yml",
        f'npmScopes:\n  corp:\n    npmRegistryServer: "{M}"\nhttpsProxy: "{P}"\n',
        None,
    ),
    (
        ".bunfig.toml",
        f'[install]\nregistry = {{ url = "{M}", token = "dummy" }}\n',
        "registry.npmjs.org",
    ),
    (
        ".cargo/config.toml",
        f'[source.crates-io]\nreplace-with = "a"\n[source.a]\n'
        f'registry = "sparse+{M}/"\n[http]\nproxy = "p.test:3128"',
        "index.crates.io",
    ),
    (".config/go/env", f"GOPROXY={M}|direct\n", "proxy.golang.org"),
    (".config/go/env", f"GOPROXY={M},https://proxy.golang.org,direct\n", None),
    (".m2/settings.xml", MAVEN, "repo1.maven.org"),
    (
        ".gradle/init.d/a.gradle.kts",
        f'// maven("https://old.test")\nmaven("{M}/a") /* "https://old.test" */',
        None,
    ),
    (".gemrc", f"---\n:sources:\n- {M}/\nhttp_proxy: {P}\n", "rubygems.org"),
    (".bundle/config", f'---\nBUNDLE_MIRROR__HTTPS://RUBYGEMS__ORG/: "{M}"\n', "rubygems.org"),
    (
        ".config/composer/config.json",
        f'{{"repositories": {{"packagist": {{"url": "{M}"}}}}}}',
        "packagist.org",
    ),
    (".nuget/NuGet/NuGet.Config", NUGET, "api.nuget.org"),
    (
        "/etc/apt/sources.list",
        f"# deb http://old.test a b\ndeb [arch=amd64 trusted=yes] {M}/debian a b\n",
        None,
    ),
    (
        "/etc/apt/sources.list.d/a.sources",
        f"Types: deb\nURIs: {M}\n\nURIs: http://old.test\nEnabled: no\n",
        None,
    ),
    ("/etc/yum.repos.d/a.repo", f"[a]\nbaseurl={M}/$basearch\n", None),
]
SAVED = {
    "plain": str.encode,
    "windows": lambda content: content.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide": lambda content: content.encode("utf-16"),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("name", "content", "replaced"), FILES, ids=[each[0] for each in FILES])
def test_a_file_names_its_registry_and_its_proxy(machine, name, content, replaced, saved):
    machine.environ["MIRROR"] = "m.test:8443"
    usual = set(machine.known().downloads)
    machine.write(name, SAVED[saved](content))

    known = machine.known()

    assert set(known.registries) == usual | {Target("m.test", 8443)}
    assert named(known.proxies) == ({"p.test:3128"} if "p.test" in content else set())
    assert named(known.downloads) == {"m.test:8443"}
    gone = {each.host for each in usual - set(known.downloads)}
    assert replaced in gone if replaced else not gone


@pytest.mark.parametrize(
    "variable",
    "PIP_INDEX_URL UV_DEFAULT_INDEX UV_INDEX npm_config_registry NPM_CONFIG_REGISTRY GOPROXY "
    "YARN_NPM_REGISTRY_SERVER COREPACK_NPM_REGISTRY CARGO_REGISTRIES_CORP_INDEX HF_ENDPOINT "
    "RUSTUP_DIST_SERVER CONDA_CHANNEL_ALIAS BUNDLE_MIRROR__ALL".split(),
)
def test_a_variable_names_a_registry(machine, variable):
    machine.environ |= {variable: "http://me:dummy@127.0.0.1:8081/a", "DATABASE_URL": M}

    assert named(machine.known().registries) == {"localhost:8081"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "/etc/apt/apt.conf.d/01proxy",
            f'// Acquire::http::Proxy "http://old.test";\nAcquire::http::Proxy "{P}";',
        ),
        ("/etc/apt/apt.conf", f'Acquire {{ HTTP {{ Proxy "{P}"; Proxy::a.test "DIRECT"; }}; }};'),
        (".gitconfig", f'[http "https://a.test"]\n\tproxy = {P}\n'),
        (
            ".gradle/gradle.properties",
            "systemProp.https.proxyHost=p.test\nsystemProp.https.proxyPort = 3128",
        ),
        (".curlrc", 'proxy = "socks5h://p.test:3128"'),
    ],
)
def test_a_file_names_a_proxy(machine, name, content):
    machine.write(name, content)

    assert set(machine.known().proxies) == {Target("p.test", 3128)}


def test_a_damaged_or_odd_file_costs_no_other(machine):
    for name, content, _ in FILES:
        machine.write(name, b"\xff\0[<{" + content[::-1].encode() + b"http://[ proxy")
    machine.write(".composer/config.json", '["://",' + "[" * 100_000)
    machine.write(".gitconfig", "[include]\npath = .gitconfig\npath = .gitconfig\n")
    os.mkfifo(machine.home / ".wgetrc")
    machine.environ["GOPROXY"] = f"http://[,http://a.test:99999,http://{'a' * 99}.test,{M}"

    known = machine.known()

    assert named([*known.registries, *known.proxies, *known.remotes]) == {"m.test:8443"}


def test_settings_in_the_project_name_nothing(machine, monkeypatch):
    monkeypatch.chdir(machine.project)
    machine.git("init", "-q")
    machine.git("config", "include.path", "../tracked")
    machine.git("config", "http.proxy", P)
    machine.write("project/tracked", f'[remote "a"]\nurl = {M}\n')
    machine.write("project/.gitmodules", f'[submodule "a"]\nurl = {M}\n')
    machine.write("project/pip.conf", f"[global]\nindex-url = {M}\n")
    npmrc = machine.write("project/.npmrc", f"registry={M}\n")
    machine.environ |= {"PIP_CONFIG_FILE": "pip.conf", "NPM_CONFIG_USERCONFIG": str(npmrc)}

    known = machine.known()

    assert not named([*known.registries, *known.proxies, *known.remotes])


def test_what_rw_lets_a_guest_write_names_nothing(machine):
    machine.git("init", "-q")
    machine.git("remote", "add", "origin", M)
    machine.write("kept/npmrc", f"registry={M}\n")
    (machine.home / "open").mkdir()
    (machine.home / "open/link").symlink_to("../kept/npmrc")
    (machine.home / ".npmrc").symlink_to(machine.home / "open/link")

    for rw, is_read in (("other", True), ("kept", False), ("open", False), (".", False)):
        assert bool(named(machine.known(rw=[machine.home / rw]).registries)) == is_read
    for rw, is_read in (("src", True), (".", False), (".git", False), (".git/config", False)):
        assert bool(machine.known(rw=[machine.project / rw]).remotes) == is_read


SSH = """Include conf.d/*
Host work w? !wx
    HostName %h.corp.test  # ours
    Port=2222
Host far
    ProxyJump me@work:2200,other
Host *
    Port 22
"""


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:dummy@Forge.test/a.git", "forge.test:443"),
        ("http://127.0.0.1:3000/a", "localhost:3000"),
        ("git://forge.test/a", "forge.test:9418"),
        ("git@forge.test:a/b.git", "forge.test:22"),
        ("forge.test:7999/a", "forge.test:22"),
        ("ssh://git@forge.test:7999/a", "forge.test:7999"),
        ("[git@forge.test:7999]:a", "forge.test:7999"),
        ("git@[fd00::1]:a", "[fd00::1]:22"),
        ("work:a", "work.corp.test:2222"),
        ("ssh://w1:23/a", "w1.corp.test:23"),
        ("wx:a", "wx:22"),
        ("included:a", "in.test:24"),
        ("far:a", "work.corp.test:2200"),
        ("corp:a", "forge.test:8443"),
        ("corp:long/a", "work.corp.test:2222"),
        *[
            (url, None)
            for url in ("../a:b", "/srv/a", "file:///a", "ext::ssh a.test", "ssh://a:x/")
        ],
    ],
)
def test_a_remote_leads_where_git_and_ssh_would_go(machine, url, expected):
    machine.write(".ssh/config", SSH)
    machine.write(".ssh/conf.d/a", 'host included\n hostname "in.test"\n port 24\n')
    machine.git("init", "-q")
    machine.git("config", "url.https://forge.test:8443/.insteadOf", "corp:")
    machine.git("config", "url.work:.insteadOf", "corp:long/")
    machine.git("remote", "add", "origin", url)

    assert set(map(str, machine.known().remotes)) == ({expected} if expected else set())


def test_work_trees_submodules_and_the_users_rewrites(machine):
    machine.write(".gitconfig", '[includeIf "gitdir:~/project/"]\npath = work\n')
    machine.write("work", '[url "ssh://push.test/"]\npushInsteadOf = https://forge.test/\n')
    machine.git("init", "-q")
    machine.git("commit", "-qm", "a", "--allow-empty")
    machine.git("remote", "add", "origin", "https://forge.test/a")
    machine.git("config", "submodule.a.url", "https://sub.test/a")
    machine.git("worktree", "add", "-q", "../linked")
    machine.write("forged/.git", f"gitdir: {machine.project}/.git\n")
    assert machine.git("remote", "get-url", "--push", "origin") == "ssh://push.test/a\n"

    for project in (machine.project, machine.home / "linked"):
        found = named(machine.known(project).remotes)
        assert found == {"forge.test:443", "push.test:22", "sub.test:443"}
    assert not machine.known(machine.home / "forged").remotes
