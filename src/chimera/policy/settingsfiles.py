"""The files in which tools keep settings and secrets side by side, by their syntax.

A name that ends in a slash stands for the files in that folder.
"""

from __future__ import annotations

IN_HOME = {
    "shell": b"""
        .profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .bashrc.d/ .kshrc
        .zshenv .zprofile .zshrc .zlogin .zlogout .oh-my-zsh/custom/ .mavenrc .env .xprofile
        .xsessionrc .pam_environment .Renviron .tmux.conf
    """,
    "fish": b".cshrc .tcshrc",
    "git": b".gitconfig",
    "ini": b".npmrc .pip/pip.conf .pydistutils.cfg .hgrc .curlrc .wgetrc .m2/maven.config",
    "properties": b".yarnrc .gradle/gradle.properties .cabal/config",
    "toml": b"""
        .bunfig.toml .cargo/config .cargo/config.toml .pixi/config.toml .rye/config.toml
        .terraformrc .tofurc .codex/
    """,
    "yaml": b"""
        .yarnrc.yml .condarc .conda/.condarc .conda/condarc .mambarc .bundle/config .gemrc
        .stack/config.yaml .aider.conf.yml .aider.model.settings.yml .continue/config.yaml
    """,
    "json": b"""
        .composer/config.json .claude.json .claude.json.backup .claude/.claude.json
        .claude/settings.json .claude/settings.local.json .gemini/settings.json .cursor/mcp.json
        .qwen/settings.json .copilot/mcp-config.json .continue/config.json
    """,
    "xml": b".m2/ .ivy2/ivysettings.xml .nuget/NuGet/",
    "code": b"""
        .vimrc .vim/vimrc .emacs .emacs.d/init.el .emacs.d/custom.el .Rprofile .lein/profiles.clj
        .gradle/init.gradle .gradle/init.gradle.kts .gradle/init.d/ .julia/config/startup.jl
    """,
    "text": b".bazelrc .sbt/repositories",
}

IN_CONFIG = {
    "shell": b"""
        zsh/ bash/ shell/ environment.d/
        tmux/tmux.conf
    """,
    "fish": b"fish/config.fish fish/fish_variables fish/conf.d/ fish/functions/",
    "git": b"git/config",
    "ini": b"pip/pip.conf npm/npmrc pnpm/rc pnpm/auth.ini go/env nix/nix.conf",
    "toml": b"""
        uv/uv.toml pypoetry/config.toml pdm/config.toml hatch/config.toml pixi/config.toml
        .bunfig.toml mise/config.toml jj/config.toml helix/languages.toml
    """,
    "yaml": b"conda/.condarc conda/condarc pnpm/config.yaml gem/gemrc goose/config.yaml",
    "json": b"""
        composer/config.json Code/User/settings.json Code/User/mcp.json Cursor/User/settings.json
        zed/settings.json opencode/opencode.json amp/settings.json
    """,
    "xml": b"NuGet/",
    "code": b"""
        nvim/init.lua nvim/init.vim nvim/lua/ nvim/lua/config/ nvim/lua/plugins/ vim/vimrc
        emacs/init.el nushell/env.nu nushell/config.nu
    """,
    "text": b"git/",
}

IN_SYSTEM = {
    "shell": b"/etc/environment",
    "git": b"/etc/gitconfig",
    "ini": b"/etc/pip.conf /etc/xdg/pip/pip.conf /etc/npmrc /usr/etc/npmrc /usr/local/etc/npmrc",
    "toml": b"/etc/uv/uv.toml",
    "yaml": b"/etc/conda/.condarc /etc/conda/condarc",
}

SYSTEM_START_UP = b"/etc/profile /etc/profile.d/ /etc/bash.bashrc /etc/bashrc /etc/zsh/zshenv"

# Variables that move such files, each with the files below its value.
MOVED_BY = {
    b"BASH_ENV": ("shell", (b"",)),
    b"ENV": ("shell", (b"",)),
    b"ZDOTDIR": ("shell", (b"/.zshenv", b"/.zprofile", b"/.zshrc", b"/.zlogin", b"/.zlogout")),
    b"ZSH_CUSTOM": ("shell", (b"/",)),
    b"GIT_CONFIG_GLOBAL": ("git", (b"",)),
    b"GIT_CONFIG_SYSTEM": ("git", (b"",)),
    b"GOENV": ("ini", (b"",)),
    b"NPM_CONFIG_GLOBALCONFIG": ("ini", (b"",)),
    b"NPM_CONFIG_PREFIX": ("ini", (b"/etc/npmrc",)),
    b"NPM_CONFIG_USERCONFIG": ("ini", (b"",)),
    b"npm_config_globalconfig": ("ini", (b"",)),
    b"npm_config_prefix": ("ini", (b"/etc/npmrc",)),
    b"npm_config_userconfig": ("ini", (b"",)),
    b"NVM_BIN": ("ini", (b"/../etc/npmrc",)),
    b"PIP_CONFIG_FILE": ("ini", (b"",)),
    b"GRADLE_USER_HOME": ("properties", (b"/gradle.properties",)),
    b"CARGO_HOME": ("toml", (b"/config", b"/config.toml")),
    b"CODEX_HOME": ("toml", (b"/",)),
    b"POETRY_CONFIG_DIR": ("toml", (b"/config.toml",)),
    b"TF_CLI_CONFIG_FILE": ("toml", (b"",)),
    b"UV_CONFIG_FILE": ("toml", (b"",)),
    b"BUNDLE_USER_CONFIG": ("yaml", (b"",)),
    b"BUNDLE_USER_HOME": ("yaml", (b"/config",)),
    b"CONDARC": ("yaml", (b"",)),
    b"CONDA_EXE": ("yaml", (b"/../../.condarc",)),
    b"CONDA_PREFIX": ("yaml", (b"/.condarc",)),
    b"MAMBARC": ("yaml", (b"",)),
    b"MAMBA_ROOT_PREFIX": ("yaml", (b"/.condarc", b"/.mambarc")),
    b"CLAUDE_CONFIG_DIR": ("json", (b"/settings.json", b"/.claude.json", b"/.claude.json.backup")),
    b"COMPOSER_HOME": ("json", (b"/config.json",)),
    b"GEMINI_CLI_HOME": ("json", (b"/.gemini/settings.json",)),
    b"M2_HOME": ("xml", (b"/conf/settings.xml",)),
    b"MAVEN_HOME": ("xml", (b"/conf/settings.xml",)),
}

# In a folder, only the files with such an ending have that syntax.
ENDINGS = {
    "fish": (b".fish",),
    "toml": (b".toml",),
    "xml": (b".config", b".Config", b".xml", b".bak", b".old", b".orig", b"~"),
    "code": (b".lua", b".vim", b".gradle", b".kts"),
}

# The keys that are an agent's own login, which it is shown under its profile. None stands for all.
AGENT_KEYS = {
    "claude": (
        (b".claude.json", b".claude.json.backup", b"settings.json", b"settings.local.json"),
        b"""primaryApiKey ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN ANTHROPIC_CUSTOM_HEADERS
        CLAUDE_CODE_OAUTH_TOKEN AWS_BEARER_TOKEN_BEDROCK ANTHROPIC_FOUNDRY_API_KEY""",
    ),
    "codex": ((b"config.toml",), b"experimental_bearer_token"),
    "aider": ((b".aider.conf.yml", b".aider.model.settings.yml"), None),
}
