"""Files that tools look for in the directory that they start in, and then run or obey."""

from __future__ import annotations

import re

SHELL = "shell start-up file"
AGENT = "steers an agent"
EDITOR = "editor settings, which can run programs"
TOOL = "settings that make a tool run programs"
SSH = "grants or steers ssh access"
HOOK = "git hook"
CI = "runs in CI, with its secrets"
FETCH = "decides where git fetches from"
PYTHON = "runs whenever Python starts"

# Each counts at any depth, with all that lies below it. A `*` stands for part of one name.
_PATTERNS = {
    AGENT: """
        CLAUDE.md CLAUDE.local.md AGENTS.md AGENTS.override.md AGENT.md GEMINI.md QWEN.md CRUSH.md
        WARP.md .claude .claude-plugin .codex .gemini .agents .agent .cursor .cursorrules .windsurf
        .windsurfrules .clinerules .continue .mcp.json .aider.conf.yml .aider.model.settings.yml
        .aider.model.metadata.json copilot-instructions.md opencode.json opencode.jsonc .opencode
        .kiro .roo .roomodes .roorules* .kilocode .qwen .amazonq .amp .augment .junie .trae .factory
        .goose .goosehints .crush.json crush.json .openhands .github/hooks .github/agents
        .github/instructions .github/prompts .github/chatmodes .github/skills .github/copilot
    """,
    EDITOR: """
        .vscode *.code-workspace .devcontainer .devcontainer.json .idea *.run.xml .zed .helix
        .nvim.lua .nvimrc .lazy.lua .neoconf.json .exrc .vimrc .lvimrc .vim .dir-locals.el
        .dir-locals-2.el *.sublime-project .gitpod.yml
    """,
    SHELL: """
        .envrc .envrc.local .autoenv* mise.toml .mise.toml mise.*.toml .mise.*.toml .mise
        .config/mise .config/mise.toml mise/config.toml mise/config.*.toml mise/conf.d mise/tasks
        mise-tasks .mise-tasks .rtx.toml .rvmrc
    """,
    HOOK: """
        .husky .huskyrc* .githooks .git-hooks .pre-commit-config.yaml .pre-commit-config.yml
        prek.toml lefthook.* lefthook-local.* .lefthook .lefthook.* .lefthook-local
        .lefthook-local.* .overcommit.yml .simple-git-hooks.* .lintstagedrc* lint-staged.config.*
    """,
    TOOL: """
        .npmrc .yarnrc .yarnrc.yml .yarn/plugins .yarn/releases .pnpmfile.* bunfig.toml
        .cargo/config .cargo/config.toml .mvn/extensions.xml .mvn/jvm.config .mvn/maven.config
        .mvn/wrapper gradle/wrapper .bundle/config uv.toml .pdm-plugins .bazelrc .bazeliskrc
        nuget.config NuGet.Config NuGet.config .gdbinit .lldbinit .pdbrc .Rprofile .irbrc .pryrc
        .ghci
    """,
    CI: """
        .github/workflows .github/actions .gitlab-ci.yml .gitlab/ci .forgejo/workflows
        .gitea/workflows .circleci .buildkite .woodpecker .woodpecker.* .drone.yml .travis.yml
        Jenkinsfile azure-pipelines.yml bitbucket-pipelines.yml
    """,
    FETCH: ".gitmodules .lfsconfig",
    PYTHON: "sitecustomize.py usercustomize.py",
    SSH: "authorized_keys",
}

_REASONS = list(_PATTERNS)
_ALTERNATIVES = "|".join(
    "(" + "|".join(re.escape(word).replace(r"\*", "[^/]*") for word in words.split()) + ")"
    for words in _PATTERNS.values()
)
_ANYWHERE = re.compile(f"/(?:{_ALTERNATIVES})(?:/|\\Z)".encode())

DIRECTORIES = {
    word.partition("/")[0].encode(): reason
    for reason, words in _PATTERNS.items()
    for word in words.split()
    if "/" in word
}
"""Those that hold such files. A symlink in the place of one could lead to any."""


def reason_for(relative: bytes) -> str | None:
    found = _ANYWHERE.search(b"/" + relative)
    return _REASONS[found.lastindex - 1] if found and found.lastindex else None
