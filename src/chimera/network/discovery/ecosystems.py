"""Where each package manager keeps its registries and its proxy. This module is only data.

Keys and the names of variables are regular expressions, in which case does not count and `-`
stands for `_` too. A path may start with `~` or a variable, and may hold `*`.
"""

from collections.abc import Callable
from typing import NamedTuple

from chimera.network.discovery import formats


class SettingKeys(NamedTuple):
    """Patterns for the keys that name a registry, a proxy or a CA."""

    main: str = ""
    """For a registry that takes the place of the usual one."""
    extra: str = ""
    """For one that is used beside it."""
    proxy: str = ""
    ca: str = ""
    """For a file of certificates."""


class SettingsSource(NamedTuple):
    """Files of one format in which a package manager keeps settings."""

    paths: str
    """With spaces between them."""
    parse: Callable[[str], formats.Pairs]
    keys: SettingKeys


class Ecosystem(NamedTuple):
    """One package manager: its usual registry, and where its settings are."""

    usual: str
    """The public registry's hosts, with spaces between them."""
    variables: SettingKeys
    sources: tuple[SettingsSource, ...] = ()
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
        SettingKeys(
            main="(pip|uv)-index-url|uv-default-index|pdm-pypi-url|pipenv-pypi-mirror"
            "|poetry-pypi-mirror-url",
            extra="(pip|uv)-(extra-index-url|find-links)|uv-index|uv-(python|pypy)-install-mirror"
            "|poetry-repositories-.*-url|python-build-mirror-url",
            proxy="pip-proxy",
        ),
        (
            SettingsSource(
                f"/etc/pip.conf /etc/xdg/pip/pip.conf ~/.pip/pip.conf {_CONFIG}/pip/pip.conf "
                "$PIP_CONFIG_FILE",
                formats.ini,
                SettingKeys(
                    r".*\.index-url", r".*\.(extra-index-url|find-links)", r".*\.proxy", r".*\.cert"
                ),
            ),
            SettingsSource(
                f"/etc/uv/uv.toml /etc/xdg/uv/uv.toml {_CONFIG}/uv/uv.toml $UV_CONFIG_FILE",
                formats.uv,
                SettingKeys(
                    r"(pip\.)?index-url",
                    r"(pip\.)?(extra-index-url|find-links)|index\.url|(python|pypy)-install-mirror",
                    "https?-proxy",
                ),
            ),
            SettingsSource(
                f"{_CONFIG}/pypoetry/config.toml $POETRY_CONFIG_DIR/config.toml "
                f"{_CONFIG}/pdm/config.toml",
                formats.toml,
                SettingKeys(r"pypi\.url", r"(repositories|pypi)\..*\.url"),
            ),
        ),
        ca_variable="PIP_CERT",
    ),
    "conda": Ecosystem(
        "conda.anaconda.org repo.anaconda.com",
        SettingKeys("(conda|mamba)-channel-alias", "(conda|mamba)-(default-)?channels"),
        (
            SettingsSource(
                f"{_CONDA_FILES} ~/.condarc ~/.mambarc $CONDARC $MAMBARC ~/miniconda3/.condarc "
                "~/anaconda3/.condarc ~/miniforge3/.condarc /opt/conda/.condarc",
                formats.yaml,
                SettingKeys(
                    "channel-alias",
                    r"(default-)?channels|(custom-(multi)?|mirrored-)channels\..*",
                    r"proxy-servers\..*",
                ),
            ),
            SettingsSource(
                f"/etc/pixi/config.toml {_CONFIG}/pixi/config.toml ~/.pixi/config.toml",
                formats.toml,
                SettingKeys(extra=r"mirrors\..*|default-channels", proxy=r"proxy-config\.https?"),
            ),
        ),
    ),
    "npm": Ecosystem(
        "registry.npmjs.org registry.yarnpkg.com repo.yarnpkg.com",
        SettingKeys(
            main="(p?npm|bun)-config-registry|yarn-registry|yarn-npm-registry-server",
            extra="npm-config-(@.*:registry|disturl)|corepack-npm-registry|nvm-nodejs-org-mirror"
            "|fnm-node-dist-mirror",
            proxy="(p?npm-config|yarn)-(https?-)?proxy",
        ),
        (
            SettingsSource(
                "~/.npmrc $NPM_CONFIG_USERCONFIG $npm_config_userconfig /etc/npmrc /usr/etc/npmrc "
                "/usr/local/etc/npmrc $NPM_CONFIG_GLOBALCONFIG $npm_config_globalconfig "
                f"$NPM_CONFIG_PREFIX/etc/npmrc $NVM_BIN/../etc/npmrc {_CONFIG}/pnpm/rc ~/.yarnrc "
                "/usr/local/share/.yarnrc",
                formats.assignments,
                SettingKeys("registry", "@.*:registry|disturl", "(https?-)?proxy", "cafile"),
            ),
            SettingsSource(
                f"~/.yarnrc.yml {_CONFIG}/pnpm/config.yaml",
                formats.yaml,
                SettingKeys(
                    r"npmRegistryServer|registry|registries\.default",
                    r"npmScopes\..*\.npmRegistryServer|registries\..*",
                    "https?Proxy",
                ),
            ),
            SettingsSource(
                f"~/.bunfig.toml {_CONFIG}/.bunfig.toml",
                formats.toml,
                SettingKeys(r"install\.registry(\.url)?", r"install\.scopes\.[^.]*(\.url)?"),
            ),
        ),
        queries=("-/npm/v1/security/advisories/bulk", "-/npm/v1/security/audits/quick"),
        ca_variable="npm_config_cafile",
    ),
    "cargo": Ecosystem(
        "crates.io index.crates.io static.crates.io",
        SettingKeys(extra="cargo-registries-.*-index", proxy="cargo-http-proxy"),
        (
            SettingsSource(
                "~/.cargo/config.toml ~/.cargo/config $CARGO_HOME/config.toml $CARGO_HOME/config",
                formats.cargo,
                SettingKeys(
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
    "rustup": Ecosystem(
        "static.rust-lang.org", SettingKeys("rustup-dist-server", "rustup-update-root")
    ),
    "go": Ecosystem(
        "proxy.golang.org",
        SettingKeys("goproxy"),
        (SettingsSource(f"{_CONFIG}/go/env $GOENV", formats.assignments, SettingKeys("goproxy")),),
    ),
    # Go asks this one itself, unless its module proxy offers to.
    "gosum": Ecosystem(
        "sum.golang.org",
        SettingKeys("gosumdb"),
        (SettingsSource(f"{_CONFIG}/go/env $GOENV", formats.assignments, SettingKeys("gosumdb")),),
    ),
    "maven": Ecosystem(
        "repo.maven.apache.org repo1.maven.org",
        SettingKeys(extra="mvnw-repourl"),
        (
            SettingsSource(
                "~/.m2/settings.xml /etc/maven/settings.xml $MAVEN_HOME/conf/settings.xml "
                "$M2_HOME/conf/settings.xml",
                formats.maven,
                SettingKeys("central", "repository", "proxy"),
            ),
        ),
    ),
    "gradle": Ecosystem(
        "plugins.gradle.org plugins-artifacts.gradle.org services.gradle.org",
        SettingKeys(),
        (
            SettingsSource(
                "~/.gradle/init.gradle* ~/.gradle/init.d/*.gradle* $GRADLE_USER_HOME/init.gradle* "
                "$GRADLE_USER_HOME/init.d/*.gradle*",
                formats.gradle,
                SettingKeys(extra="url"),
            ),
            SettingsSource(
                "~/.gradle/gradle.properties $GRADLE_USER_HOME/gradle.properties",
                formats.java,
                SettingKeys(proxy="proxy"),
            ),
        ),
    ),
    "gem": Ecosystem(
        "rubygems.org index.rubygems.org",
        SettingKeys("bundle-mirror--.*"),
        (
            SettingsSource(
                f"/etc/gemrc ~/.gemrc {_CONFIG}/gem/gemrc $GEMRC ~/.bundle/config "
                "$BUNDLE_USER_CONFIG $BUNDLE_USER_HOME/config",
                formats.yaml,
                SettingKeys("sources|bundle-mirror--.*", proxy="http-proxy"),
            ),
        ),
    ),
    "composer": Ecosystem(
        "repo.packagist.org packagist.org",
        SettingKeys(),
        (
            SettingsSource(
                f"{_CONFIG}/composer/config.json ~/.composer/config.json "
                "$COMPOSER_HOME/config.json",
                formats.json,
                SettingKeys(r"repositories\.packagist(\.org)?\.url", r"repositories\.(.*\.)?url"),
            ),
        ),
        queries=("api/security-advisories/",),
    ),
    "nuget": Ecosystem(
        "api.nuget.org globalcdn.nuget.org",
        SettingKeys(),
        (
            SettingsSource(
                "~/.nuget/NuGet/NuGet.Config ~/.nuget/NuGet/nuget.config ~/.nuget/config/*.*onfig "
                f"{_CONFIG}/NuGet/NuGet.Config /etc/opt/NuGet/Config/*.*onfig",
                formats.nuget,
                SettingKeys(r"packageSources\..*", proxy=r"config\.https?-proxy"),
            ),
        ),
    ),
    "pub": Ecosystem("pub.dev", SettingKeys("pub-hosted-url", "flutter-storage-base-url")),
    "hex": Ecosystem("repo.hex.pm builds.hex.pm", SettingKeys("hex-mirror(-url)?")),
    "jsr": Ecosystem("jsr.io npm.jsr.io", SettingKeys("jsr-url")),
    "huggingface": Ecosystem(
        "huggingface.co cdn-lfs.hf.co cas-bridge.xethub.hf.co cas-server.xethub.hf.co "
        "transfer.xethub.hf.co",
        SettingKeys("hf-endpoint"),
    ),
    "apt": Ecosystem(
        "",
        SettingKeys(),
        (
            SettingsSource(
                "/etc/apt/sources.list /etc/apt/sources.list.d/*.list /etc/apt/apt-mirrors.txt "
                "/etc/apt/sources.list.d/*.sources /etc/apt/mirrors/*.list",
                formats.apt_sources,
                SettingKeys("uri"),
            ),
            SettingsSource(
                "/etc/apt/apt.conf /etc/apt/apt.conf.d/* $APT_CONFIG",
                formats.apt_conf,
                SettingKeys(proxy="acquire::https?::proxy(::.*)?"),
            ),
        ),
    ),
    "dnf": Ecosystem(
        "",
        SettingKeys(),
        (
            SettingsSource(
                "/etc/yum.repos.d/*.repo /etc/dnf/dnf.conf /etc/yum.conf",
                formats.ini,
                SettingKeys(r".*\.(baseurl|metalink|mirrorlist)", proxy=r".*\.proxy"),
            ),
        ),
    ),
    "apk": Ecosystem(
        "",
        SettingKeys(),
        (SettingsSource("/etc/apk/repositories", formats.apt_sources, SettingKeys("uri")),),
    ),
    "any": Ecosystem(
        "",
        SettingKeys(proxy="(https?|all|ftp)-proxy"),
        (
            SettingsSource(
                f"~/.curlrc {_CONFIG}/curlrc /etc/wgetrc ~/.wgetrc /etc/environment",
                formats.assignments,
                SettingKeys(proxy="(--)?proxy|(https?|all)-proxy"),
            ),
        ),
    ),
}

GIT_FILES = (
    "/etc/gitconfig",
    "$GIT_CONFIG_SYSTEM",
    f"{_CONFIG}/git/config",
    "~/.gitconfig",
    "$GIT_CONFIG_GLOBAL",
)
JAVA_OPTIONS = (
    "JAVA_TOOL_OPTIONS JDK_JAVA_OPTIONS _JAVA_OPTIONS JAVA_OPTS MAVEN_OPTS GRADLE_OPTS"
).split()
"""The variables whose -D options may name a proxy."""
