"""What ordinary tools need of home, and so what a guest is shown there without being asked.

Credentials, histories and the secrets in settings stay hidden inside all of these.
"""

DRIVES = (b"/mnt", b"/media", b"/run/media")

# Each stands for a directory that many programs share: its variable, and its usual place in home.
CONFIG = (b"XDG_CONFIG_HOME", b".config")
CACHE = (b"XDG_CACHE_HOME", b".cache")
DATA = (b"XDG_DATA_HOME", b".local/share")
STATE = (b"XDG_STATE_HOME", b".local/state")
HOME = (b"", b"")

# Toolchains, package caches and plug-ins.
TOOLCHAINS = {
    HOME: b"""
        .local/bin .local/lib .local/lib64 .local/libexec .local/include .local/pipx bin
        .pyenv .rye .conda .mamba .pixi .virtualenvs .poetry
        anaconda3 miniconda miniconda3 miniforge3 mambaforge micromamba .micromamba
        .nvm .fnm .volta .nodenv .n .npm .npm-global .npm-packages .node-gyp .node_modules
        .pnpm-store .yarn .bun .deno
        .cargo .rustup go/bin go/pkg .goenv .gvm
        .m2 .gradle .ivy2 .sbt .sdkman .jdks .jenv .konan .lein Android/Sdk
        .rbenv .rvm .rubies .gem .bundle .composer .phpenv perl5 .plenv
        .dotnet .nuget .ghcup .cabal .stack .opam .elan .julia .juliaup .mix .hex .pub-cache
        .swiftly .nimble .choosenim .luarocks .conan .conan2 .vcpkg .ccache .platformio
        .asdf .proto .linuxbrew .nix-profile .guix-profile .tfenv .terraform.d/plugin-cache
        .oh-my-zsh .oh-my-bash .bash_it .zprezto .zim .zinit .zplug .antigen .antidote .fzf
    """,
    CACHE: b"""
        pip uv pypoetry pipenv pdm hatch rattler conda virtualenv pre-commit
        node node-gyp pnpm yarn deno ms-playwright puppeteer Cypress electron prisma
        go-build sccache ccache zig bazelisk coursier composer cabal mise Homebrew
        huggingface/hub torch
    """,
    DATA: b"""
        uv pipx pypoetry pdm hatch virtualenv virtualenvs mamba
        pnpm fnm nvm gem mise rtx aquaproj-aqua coursier swiftly NuGet
        man bash-completion zinit zap omf nvim
    """,
    STATE: b"nix/profiles mise",
}

# Those of shells, git, editors and package managers. Symlinks in these directories are followed.
SETTINGS = {
    HOME: b"""
        .profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .bash_completion
        .bashrc.d .zshenv .zprofile .zshrc .zlogin .zlogout .p10k.zsh .zpreztorc .zimrc .kshrc
        .inputrc .dircolors .dir_colors .terminfo .lesskey .tmux.conf
        .gitconfig .gitignore .gitignore_global .gitattributes .gitmessage .hgrc
        .ssh/config .ssh/known_hosts .ssh/allowed_signers
        .vimrc .vim .exrc .nanorc .emacs .emacs.d .editorconfig .selected_editor
        .pip .pydistutils.cfg .condarc .mambarc .python-version .tool-versions .nvmrc .node-version
        .npmrc .yarnrc .yarnrc.yml .bunfig.toml .gemrc .ruby-version .mavenrc .bazelrc .Rprofile
        .terraformrc .tofurc
    """,
    CONFIG: b"""
        fish zsh bash shell nushell starship.toml tmux git jj/config.toml nvim vim helix nano emacs
        pip uv pypoetry pdm hatch conda pixi ruff npm pnpm yarn .bunfig.toml go/env mise
        composer NuGet ccache nix
    """,
}

# Variables whose value is a path that a tool needs, or a list of such paths.
PATH_VARIABLES = frozenset(
    b"""
    TMPDIR TMP TEMP
    SSL_CERT_FILE SSL_CERT_DIR NIX_SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE AWS_CA_BUNDLE
    NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO GIT_SSL_CAPATH PIP_CERT CARGO_HTTP_CAINFO DENO_CERT
    NPM_CONFIG_CAFILE npm_config_cafile GRPC_DEFAULT_SSL_ROOTS_FILE_PATH CODEX_CA_CERTIFICATE
    LD_LIBRARY_PATH LD_PRELOAD LIBRARY_PATH CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH PKG_CONFIG_PATH
    CMAKE_PREFIX_PATH ACLOCAL_PATH MANPATH INFOPATH TERMINFO TERMINFO_DIRS LOCALE_ARCHIVE FPATH
    CCACHE_DIR SCCACHE_DIR CUDA_HOME CUDA_PATH ROCM_PATH VCPKG_ROOT CONAN_HOME EMSDK IDF_PATH
    PYTHONPATH PYTHONHOME PYTHONUSERBASE PYTHONSTARTUP PYTHONPYCACHEPREFIX VIRTUAL_ENV WORKON_HOME
    PYENV_ROOT PIPX_HOME PIP_CACHE_DIR PIP_CONFIG_FILE PIP_FIND_LINKS PIP_CONSTRAINT POETRY_HOME
    POETRY_CACHE_DIR UV_CACHE_DIR UV_CONFIG_FILE UV_PYTHON_INSTALL_DIR UV_TOOL_DIR
    UV_PROJECT_ENVIRONMENT CONDA_PREFIX CONDA_ENVS_PATH CONDA_PKGS_DIRS CONDARC MAMBA_ROOT_PREFIX
    PIXI_HOME PRE_COMMIT_HOME HF_HUB_CACHE TORCH_HOME
    NODE_PATH NVM_DIR FNM_DIR VOLTA_HOME N_PREFIX PNPM_HOME BUN_INSTALL DENO_DIR DENO_INSTALL
    COREPACK_HOME YARN_CACHE_FOLDER PLAYWRIGHT_BROWSERS_PATH
    NPM_CONFIG_PREFIX NPM_CONFIG_CACHE NPM_CONFIG_USERCONFIG
    npm_config_prefix npm_config_cache npm_config_userconfig
    CARGO_HOME CARGO_TARGET_DIR RUSTUP_HOME GOROOT GOBIN GOCACHE GOMODCACHE GOENV
    JAVA_HOME CLASSPATH M2_HOME MAVEN_HOME GRADLE_HOME GRADLE_USER_HOME SDKMAN_DIR
    ANDROID_HOME ANDROID_SDK_ROOT ANDROID_NDK_HOME FLUTTER_ROOT PUB_CACHE
    GEM_HOME GEM_PATH RUBYLIB RBENV_ROOT BUNDLE_PATH PERL5LIB COMPOSER_HOME DOTNET_ROOT
    NUGET_PACKAGES STACK_ROOT CABAL_DIR OPAMROOT JULIA_DEPOT_PATH R_LIBS R_LIBS_USER
    ASDF_DIR ASDF_DATA_DIR MISE_DATA_DIR HOMEBREW_PREFIX
    GIT_CONFIG_GLOBAL GIT_CONFIG_SYSTEM GIT_EXEC_PATH GIT_TEMPLATE_DIR
    ZDOTDIR ZSH ZSH_CUSTOM ENV BASH_ENV INPUTRC STARSHIP_CONFIG RIPGREP_CONFIG_PATH
    """.split()
)
# Variables that name a directory of which tools need only these parts.
PARTS_OF = {b"GOPATH": (b"bin", b"pkg"), b"HF_HOME": (b"hub",)}
# Variables that name a program.
PROGRAM_VARIABLES = (b"SHELL", b"EDITOR", b"VISUAL", b"PAGER", b"CC", b"CXX", b"CONDA_EXE")

# Settings of the form `key = value` or `<key>value</key>`, and those of their keys that name a
# path. Each is at these places, or where the variable says.
PATH_KEYS = (
    (
        ((HOME, b".gitconfig"), (CONFIG, b"git/config")),
        b"GIT_CONFIG_GLOBAL",
        b"path excludesfile attributesfile hookspath template templatedir allowedsignersfile "
        b"sslcainfo sslcapath",
    ),
    (
        ((HOME, b".npmrc"), (CONFIG, b"pnpm/rc")),
        b"NPM_CONFIG_USERCONFIG",
        b"cafile prefix cache store-dir",
    ),
    (
        ((HOME, b".pip/pip.conf"), (CONFIG, b"pip/pip.conf"), (CONFIG, b"uv/uv.toml")),
        b"PIP_CONFIG_FILE",
        b"cert cache-dir find-links",
    ),
    (((CONFIG, b"go/env"),), b"GOENV", b"gomodcache gocache gobin"),
    (((HOME, b".m2/settings.xml"),), b"", b"localrepository"),
)

# The system's paths that may be symlinks to a drive, as /etc/resolv.conf is under WSL.
SYSTEM_LINKS = (b"/etc/resolv.conf", b"/tmp", b"/var/tmp", b"/opt", b"/usr/local", b"/nix")

PROGRAM_DIRECTORIES = frozenset((b"bin", b"sbin", b"shims", b"condabin", b"libexec"))
# A directory of programs that has one of these beside it is part of an installation.
INSTALLATION_MARKS = tuple(
    b"""
    pyvenv.cfg conda-meta lib lib64 libexec share pkg versions node_modules package.json packages
    """.split()
)
# A tool's dot directory holds its data too, and a checkout its owner's work. Of those, only the
# programs at the top are shown, and these.
INSTALLATION_PARTS = frozenset(
    b"""
    bin sbin shims condabin libexec lib lib32 lib64 share include man doc completions pkg packages
    versions version VERSION toolchains installs plugins runtime jre node_modules package.json
    dist build src vendor templates env
    """.split()
)
CODE_ENDINGS = (b".sh", b".py", b".js", b".mjs", b".cjs", b".rb", b".jar", b".so", b".wasm")
CHECKOUT_MARKS = (b".git", b"package.json", b"pyproject.toml", b"Gemfile", b"Cargo.toml")
# None of these is ever one program's installation, whatever it holds.
SHARED = frozenset(
    b".local .config .cache .local/share .local/state .var .var/app snap "
    b"Desktop Documents Downloads".split()
)
