"""Where each package manager keeps its registries and its proxy. This module is only data.

Keys and the names of variables are regular expressions, in which case does not count and `-`
stands for `_` too. A path may start with `~` or a variable, and may hold `*`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from chimera.network.discovery import formats


class Keys(NamedTuple):
    main: str = ""
    """For a registry that takes the place of the usual one."""
    extra: str = ""
    """For one that is used beside it."""
    proxy: str = ""
    ca: str = ""
    """For a file of certificates."""


class Source(NamedTuple):
    paths: str
    """With spaces between them."""
    parse: Callable[[str], formats.Pairs]
    keys: Keys


class Ecosystem(NamedTuple):
    usual: str
    """The public registry's hosts, with spaces between them."""
    variables: Keys
    sources: tuple[Source, ...] = ()
    queries: tuple[str, ...] = ()
    """The paths below a registry's URL at which an install asks something by POST."""
    ca_variable: str = ""
    """The variable that does what the key for certificates does."""


_CONFIG = "$XDG_CONFIG_HOME"
_CONDA_DIRECTORIES = f"/etc/conda /var/lib/conda $CONDA_ROOT $CONDA_PREFIX {_CONFIG}/conda ~/.conda"
_CONDA_FILES = " ".join(
    f"{directory}/{name}"
    for directory in _CONDA_DIRECTORIES.split()
    for name in (".condarc", "condarc", "condarc.d/*.y*ml")
)

ECOSYSTEMS = {
    "pip": Ecosystem(
        "pypi.org files.pythonhosted.org",
        Keys(
            main="(pip|uv)-index-url|uv-default-index|pdm-pypi-url|pipenv-pypi-mirror"
            "|poetry-pypi-mirror-url",
            extra="(pip|uv)-(extra-index-url|find-links)|uv-index|uv-(python|pypy)-install-mirror"
            "|poetry-repositories-.*-url|python-build-mirror-url",
            proxy="pip-proxy",
        ),
        (
            Source(
                f"/etc/pip.conf /etc/xdg/pip/pip.conf ~/.pip/pip.conf {_CONFIG}/pip/pip.conf "
                "$PIP_CONFIG_FILE",
                formats.ini,
                Keys(
                    r".*\.index-url", r".*\.(extra-index-url|find-links)", r".*\.proxy", r".*\.cert"
                ),
            ),
            Source(
                f"/etc/uv/uv.toml /etc/xdg/uv/uv.toml {_CONFIG}/uv/uv.toml $UV_CONFIG_FILE",
                formats.uv,
                Keys(
                    r"(pip\.)?index-url",
                    r"(pip\.)?(extra-index-url|find-links)|index\.url|(python|pypy)-install-mirror",
                    "https?-proxy",
                ),
            ),
            Source(
                f"{_CONFIG}/pypoetry/config.toml $POETRY_CONFIG_DIR/config.toml "
                f"{_CONFIG}/pdm/config.toml",
                formats.toml,
                Keys(r"pypi\.url", r"(repositories|pypi)\..*\.url"),
            ),
        ),
        ca_variable="PIP_CERT",
    ),
    "conda": Ecosystem(
        "conda.anaconda.org repo.anaconda.com",
        Keys("(conda|mamba)-channel-alias", "(conda|mamba)-(default-)?channels"),
        (
            Source(
                f"{_CONDA_FILES} ~/.condarc ~/.mambarc $CONDARC $MAMBARC ~/miniconda3/.condarc "
                "~/anaconda3/.condarc ~/miniforge3/.condarc /opt/conda/.condarc",
                formats.yaml,
                Keys(
                    "channel-alias",
                    r"(default-)?channels|(custom-(multi)?|mirrored-)channels\..*",
                    r"proxy-servers\..*",
                ),
            ),
            Source(
                f"/etc/pixi/config.toml {_CONFIG}/pixi/config.toml ~/.pixi/config.toml",
                formats.toml,
                Keys(extra=r"mirrors\..*|default-channels", proxy=r"proxy-config\.https?"),
            ),
        ),
    ),
    "npm": Ecosystem(
        "registry.npmjs.org registry.yarnpkg.com repo.yarnpkg.com",
        Keys(
            main="(p?npm|bun)-config-registry|yarn-registry|yarn-npm-registry-server",
            extra="npm-config-(@.*:registry|disturl)|corepack-npm-registry|nvm-nodejs-org-mirror"
            "|fnm-node-dist-mirror",
            proxy="(p?npm-config|yarn)-(https?-)?proxy",
        ),
        (
            Source(
                "~/.npmrc $NPM_CONFIG_USERCONFIG $npm_config_userconfig /etc/npmrc /usr/etc/npmrc "
                "/usr/local/etc/npmrc $NPM_CONFIG_GLOBALCONFIG $npm_config_globalconfig "
                f"$NPM_CONFIG_PREFIX/etc/npmrc $NVM_BIN/../etc/npmrc {_CONFIG}/pnpm/rc ~/.yarnrc "
                "/usr/local/share/.yarnrc",
                formats.assignments,
                Keys("registry", "@.*:registry|disturl", "(https?-)?proxy", "cafile"),
            ),
            Source(
                f"~/.yarnrc.yml {_CONFIG}/pnpm/config.yaml",
                formats.yaml,
                Keys(
                    r"npmRegistryServer|registry|registries\.default",
                    r"npmScopes\..*\.npmRegistryServer|registries\..*",
                    "https?Proxy",
                ),
            ),
            Source(
                f"~/.bunfig.toml {_CONFIG}/.bunfig.toml",
                formats.toml,
                Keys(r"install\.registry(\.url)?", r"install\.scopes\.[^.]*(\.url)?"),
            ),
        ),
        queries=("-/npm/v1/security/advisories/bulk", "-/npm/v1/security/audits/quick"),
        ca_variable="npm_config_cafile",
    ),
    "cargo": Ecosystem(
        "crates.io index.crates.io static.crates.io",
        Keys(extra="cargo-registries-.*-index", proxy="cargo-http-proxy"),
        (
            Source(
                "~/.cargo/config.toml ~/.cargo/config $CARGO_HOME/config.toml $CARGO_HOME/config",
                formats.cargo,
                Keys(
                    "crates-io",
                    r"source\..*\.registry|registries\..*\.index",
                    r"http\.proxy",
                    r"http\.cainfo",
                ),
            ),
        ),
        queries=("git-upload-pack",),  # for an index that is a git repository
        ca_variable="CARGO_HTTP_CAINFO",
    ),
    "rustup": Ecosystem("static.rust-lang.org", Keys("rustup-dist-server", "rustup-update-root")),
    "go": Ecosystem(
        "proxy.golang.org",
        Keys("goproxy"),
        (Source(f"{_CONFIG}/go/env $GOENV", formats.assignments, Keys("goproxy")),),
    ),
    # Go asks this one itself, unless its module proxy offers to.
    "gosum": Ecosystem(
        "sum.golang.org",
        Keys("gosumdb"),
        (Source(f"{_CONFIG}/go/env $GOENV", formats.assignments, Keys("gosumdb")),),
    ),
    "maven": Ecosystem(
        "repo.maven.apache.org repo1.maven.org",
        Keys(extra="mvnw-repourl"),
        (
            Source(
                "~/.m2/settings.xml /etc/maven/settings.xml $MAVEN_HOME/conf/settings.xml "
                "$M2_HOME/conf/settings.xml",
                formats.maven,
                Keys("central", "repository", "proxy"),
            ),
        ),
    ),
    "gradle": Ecosystem(
        "plugins.gradle.org plugins-artifacts.gradle.org services.gradle.org",
        Keys(),
        (
            Source(
                "~/.gradle/init.gradle* ~/.gradle/init.d/*.gradle* $GRADLE_USER_HOME/init.gradle* "
                "$GRADLE_USER_HOME/init.d/*.gradle*",
                formats.gradle,
                Keys(extra="url"),
            ),
            Source(
                "~/.gradle/gradle.properties $GRADLE_USER_HOME/gradle.properties",
                formats.java,
                Keys(proxy="proxy"),
            ),
        ),
    ),
    "gem": Ecosystem(
        "rubygems.org index.rubygems.org",
        Keys("bundle-mirror--.*"),
        (
            Source(
                f"/etc/gemrc ~/.gemrc {_CONFIG}/gem/gemrc $GEMRC ~/.bundle/config "
                "$BUNDLE_USER_CONFIG $BUNDLE_USER_HOME/config",
                formats.yaml,
                Keys("sources|bundle-mirror--.*", proxy="http-proxy"),
            ),
        ),
    ),
    "composer": Ecosystem(
        "repo.packagist.org packagist.org",
        Keys(),
        (
            Source(
                f"{_CONFIG}/composer/config.json ~/.composer/config.json "
                "$COMPOSER_HOME/config.json",
                formats.json,
                Keys(r"repositories\.packagist(\.org)?\.url", r"repositories\.(.*\.)?url"),
            ),
        ),
        queries=("api/security-advisories/",),
    ),
    "nuget": Ecosystem(
        "api.nuget.org globalcdn.nuget.org",
        Keys(),
        (
            Source(
                "~/.nuget/NuGet/NuGet.Config ~/.nuget/NuGet/nuget.config ~/.nuget/config/*.*onfig "
                f"{_CONFIG}/NuGet/NuGet.Config /etc/opt/NuGet/Config/*.*onfig",
                formats.nuget,
                Keys(r"packageSources\..*", proxy=r"config\.https?-proxy"),
            ),
        ),
    ),
    "pub": Ecosystem("pub.dev", Keys("pub-hosted-url", "flutter-storage-base-url")),
    "hex": Ecosystem("repo.hex.pm builds.hex.pm", Keys("hex-mirror(-url)?")),
    "jsr": Ecosystem("jsr.io npm.jsr.io", Keys("jsr-url")),
    "huggingface": Ecosystem(
        "huggingface.co cdn-lfs.hf.co cas-bridge.xethub.hf.co cas-server.xethub.hf.co "
        "transfer.xethub.hf.co",
        Keys("hf-endpoint"),
    ),
    "apt": Ecosystem(
        "",
        Keys(),
        (
            Source(
                "/etc/apt/sources.list /etc/apt/sources.list.d/*.list /etc/apt/apt-mirrors.txt "
                "/etc/apt/sources.list.d/*.sources /etc/apt/mirrors/*.list",
                formats.apt_sources,
                Keys("uri"),
            ),
            Source(
                "/etc/apt/apt.conf /etc/apt/apt.conf.d/* $APT_CONFIG",
                formats.apt_conf,
                Keys(proxy="acquire::https?::proxy(::.*)?"),
            ),
        ),
    ),
    "dnf": Ecosystem(
        "",
        Keys(),
        (
            Source(
                "/etc/yum.repos.d/*.repo /etc/dnf/dnf.conf /etc/yum.conf",
                formats.ini,
                Keys(r".*\.(baseurl|metalink|mirrorlist)", proxy=r".*\.proxy"),
            ),
        ),
    ),
    "apk": Ecosystem(
        "", Keys(), (Source("/etc/apk/repositories", formats.apt_sources, Keys("uri")),)
    ),
    "any": Ecosystem(
        "",
        Keys(proxy="(https?|all|ftp)-proxy"),
        (
            Source(
                f"~/.curlrc {_CONFIG}/curlrc /etc/wgetrc ~/.wgetrc /etc/environment",
                formats.assignments,
                Keys(proxy="(--)?proxy|(https?|all)-proxy"),
            ),
        ),
    ),
}

GIT_FILES = (
    *("/etc/gitconfig", "$GIT_CONFIG_SYSTEM"),
    *(f"{_CONFIG}/git/config", "~/.gitconfig", "$GIT_CONFIG_GLOBAL"),
)
JAVA_OPTIONS = (
    *("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"),
    *("JAVA_OPTS", "MAVEN_OPTS", "GRADLE_OPTS"),
)
"""The variables whose -D options may name a proxy."""
