"""Changes that need a yes: they will run later outside the sandbox, or steer the next run."""

import os
import re
from collections.abc import Collection, Iterable, Iterator

from chimera import paths, text
from chimera.linux import host
from chimera.linux.dirfd import DirCache
from chimera.policy.values import expand_user
from chimera.policy.visibility import hidden_paths
from chimera.workspace import groups, state
from chimera.workspace.changes import ADDED, REMOVED, Changes, Delta
from chimera.workspace.git import gitconfig, worktrees
from chimera.workspace.review.outside import OutsideRisks
from chimera.workspace.state import DIRECTORY, FILE

_SHELL = "shell start-up file"
_AGENT = "steers an agent"
_EDITOR = "editor settings, which can run programs"
_TOOL = "settings that make a tool run programs"
_SSH = "grants or steers ssh access"
_HOOK = "git hook"
_CI = "runs in CI, with its secrets"
_FETCH = "decides where git fetches from"
_PYTHON = "runs whenever Python starts"
_LOGIN = "starts at login or on a timer"
_GIT = "git settings"
_REDIRECT = "points git at other hooks and settings"
_UNCHECKED = "git settings that could not be checked"
_REMOTE = "changes a git remote, which later runs may reach"
_RUN_BY_GIT = "a program that git's settings name"
_ENVIRONMENT = "runs when this Python environment is used"
_ON_PATH = "in a directory on PATH"

# Files that tools look for in the directory that they start in, and then run or obey.
# Each counts at any depth, with all that lies below it. A `*` stands for part of one name.
_PATTERNS = {
    _AGENT: """
        CLAUDE.md CLAUDE.local.md AGENTS.md AGENTS.override.md AGENT.md GEMINI.md QWEN.md CRUSH.md
        WARP.md .claude .claude-plugin .codex .gemini .agents .agent .cursor .cursorrules .windsurf
        .windsurfrules .clinerules .continue .mcp.json .aider.conf.yml .aider.model.settings.yml
        .aider.model.metadata.json copilot-instructions.md opencode.json opencode.jsonc .opencode
        .kiro .roo .roomodes .roorules* .kilocode .qwen .amazonq .amp .augment .junie .trae .factory
        .goose .goosehints .crush.json crush.json .openhands .github/hooks .github/agents
        .github/instructions .github/prompts .github/chatmodes .github/skills .github/copilot
    """,
    _EDITOR: """
        .vscode *.code-workspace .devcontainer .devcontainer.json .idea *.run.xml .zed .helix
        .nvim.lua .nvimrc .lazy.lua .neoconf.json .exrc .vimrc .lvimrc .vim .dir-locals.el
        .dir-locals-2.el *.sublime-project .gitpod.yml
    """,
    _SHELL: """
        .envrc .envrc.local .autoenv* mise.toml .mise.toml mise.*.toml .mise.*.toml .mise
        .config/mise .config/mise.toml mise/config.toml mise/config.*.toml mise/conf.d mise/tasks
        mise-tasks .mise-tasks .rtx.toml .rvmrc
    """,
    _HOOK: """
        .husky .huskyrc* .githooks .git-hooks .pre-commit-config.yaml .pre-commit-config.yml
        prek.toml lefthook.* lefthook-local.* .lefthook .lefthook.* .lefthook-local
        .lefthook-local.* .overcommit.yml .simple-git-hooks.* .lintstagedrc* lint-staged.config.*
    """,
    _TOOL: """
        .npmrc .yarnrc .yarnrc.yml .yarn/plugins .yarn/releases .pnpmfile.* bunfig.toml
        .cargo/config .cargo/config.toml .mvn/extensions.xml .mvn/jvm.config .mvn/maven.config
        .mvn/wrapper gradle/wrapper .bundle/config uv.toml .pdm-plugins .bazelrc .bazeliskrc
        nuget.config NuGet.Config NuGet.config .gdbinit .lldbinit .pdbrc .Rprofile .irbrc .pryrc
        .ghci
    """,
    _CI: """
        .github/workflows .github/actions .gitlab-ci.yml .gitlab/ci .forgejo/workflows
        .gitea/workflows .circleci .buildkite .woodpecker .woodpecker.* .drone.yml .travis.yml
        Jenkinsfile azure-pipelines.yml bitbucket-pipelines.yml
    """,
    _FETCH: ".gitmodules .lfsconfig",
    _PYTHON: "sitecustomize.py usercustomize.py",
    _SSH: "authorized_keys",
}

_REASONS = list(_PATTERNS)
_ALTERNATIVES = "|".join(
    "(" + "|".join(re.escape(word).replace(r"\*", "[^/]*") for word in words.split()) + ")"
    for words in _PATTERNS.values()
)
_ANYWHERE = re.compile(f"/(?:{_ALTERNATIVES})(?:/|\\Z)".encode())

_PARENT_DIRECTORIES = {
    word.partition("/")[0].encode(): reason
    for reason, words in _PATTERNS.items()
    for word in words.split()
    if "/" in word
}
"""Those that hold such files. A symlink in the place of one could lead to any."""

# A leading ~ is the home directory, and ~c the one for settings.
_PLACES = {
    _SHELL: "~/.profile ~/.bashrc ~/.bash_profile ~/.bash_login ~/.bash_logout ~/.bash_aliases "
    "~/.bashrc.d ~/.bash_completion ~/.inputrc ~/.zshenv ~/.zprofile ~/.zshrc ~/.zlogin "
    "~/.zlogout ~/.oh-my-zsh ~/.kshrc ~/.cshrc ~/.tcshrc ~/.login ~/.pam_environment ~c/fish "
    "~c/zsh ~c/nushell ~c/direnv ~/.cargo/env ~/.nvm/nvm.sh ~/.local/share/bash-completion "
    "/etc/profile /etc/profile.d /etc/bash.bashrc /etc/bashrc /etc/zsh /etc/environment "
    "/etc/ld.so.preload /etc/ld.so.conf /etc/ld.so.conf.d",
    _LOGIN: "~c/autostart ~c/systemd ~c/environment.d ~/.local/share/systemd ~/.xinitrc "
    "~/.xprofile ~/.xsession ~/.xsessionrc ~/.local/share/applications ~/.local/share/dbus-1 "
    "~c/i3 ~c/sway ~c/hypr /etc/systemd /usr/lib/systemd /etc/xdg/autostart /etc/init.d "
    "/etc/rc.local /etc/crontab /etc/cron.d /etc/cron.hourly /etc/cron.daily /etc/cron.weekly "
    "/etc/cron.monthly /var/spool/cron /etc/udev/rules.d",
    _SSH: "~/.ssh/authorized_keys ~/.ssh/authorized_keys2 ~/.ssh/config ~/.ssh/config.d "
    "~/.ssh/rc ~/.ssh/environment /etc/ssh",
    "decides who may log in or become root": "/etc/passwd /etc/shadow /etc/group /etc/sudoers "
    "/etc/sudoers.d /etc/pam.d",
    _AGENT: "~/.claude.json ~/.aider.conf.yml ~c/opencode ~c/goose ~c/github-copilot "
    "/etc/claude-code /etc/codex /etc/gemini-cli",
    _EDITOR: "~/.vimrc ~/.vim ~c/nvim ~/.local/share/nvim/site ~/.emacs ~/.emacs.d ~c/emacs "
    "~c/Code/User ~c/Cursor/User ~c/VSCodium/User ~/.vscode-server ~c/zed ~c/helix ~c/JetBrains",
    _TOOL: "~/.npmrc ~/.cargo/config.toml ~/.cargo/config ~c/pip ~/.pip ~/.gdbinit ~/.tmux.conf "
    "~c/tmux ~/.gnupg/gpg.conf ~/.gnupg/gpg-agent.conf ~/.gradle/init.d",
    _GIT: "~/.gitconfig ~c/git/config /etc/gitconfig",
    "Chimera's own profiles": "~c/chimera",
    _ON_PATH: "~/bin ~/.local/bin",
}

_POINTER = re.compile(rb"gitdir: .*/\.git/(worktrees|modules)/.+")
_REFERENCES = re.compile(rb"/\.git/(logs/)?refs/remotes/[^/]+/HEAD\Z")
_EXEC = re.compile(rb"^\s*(exec|x)\s", re.MULTILINE)
_IN_ENVIRONMENT = re.compile(
    rb"/(pyvenv\.cfg|bin/(activate(_this)?(\.\w+)?|(python|pypy)[\d.t]*))\Z"
)
_SITE = (b"/site-packages", b"/dist-packages")
_CUSTOMIZE_PACKAGES = (b"/sitecustomize", b"/usercustomize")
# What virtualenv, uv, setuptools and coverage put into a new environment.
_USUAL_PTH = re.compile(
    rb"(_virtualenv|distutils-precedence|a1_coverage|pytest-cov|__editable__.*|.*-nspkg)\.pth"
)
_MAX_READ = 1 << 20
_MAX_INCLUDE_DEPTH = 10


def _reason_by_name(relative: bytes) -> str | None:
    found = _ANYWHERE.search(b"/" + relative)
    return _REASONS[found.lastindex - 1] if found and found.lastindex else None


def _read(side: DirCache, path: bytes) -> bytes:
    try:
        found = state.of(side.stat(path))
        size = min(found.size, _MAX_READ)
        return state.read_file(side, path, size) if found.kind == FILE else b""
    except OSError:
        return b""


def _agents_places(homes: Collection[bytes], env: tuple[bytes, ...]) -> Iterator[bytes]:
    """Their directories, wherever a variable has put them, and the symlinks at the top of those."""
    for agent in ("claude", "codex", "gemini"):
        for directory in hidden_paths.agent_directories(agent, env, homes):
            yield directory
            yield from _links_in(directory)


def _known_places(homes: Collection[bytes], env: tuple[bytes, ...]) -> dict[bytes, str]:
    """By their names and by what those resolve to: dotfiles are often symlinks into a project."""
    environ = os.environb
    named = [(path, _ON_PATH) for path in environ.get(b"PATH", b"").split(b":")]
    named += [(environ.get(name, b""), _SHELL) for name in (b"BASH_ENV", b"ENV", b"PYTHONSTARTUP")]
    named += [(path, _AGENT) for path in _agents_places(homes, env)]
    for home in homes:
        settings = {paths.join(home, b".config"), environ.get(b"XDG_CONFIG_HOME") or b"-"}
        for reason, places in _PLACES.items():
            for place in places.encode().split():
                start, _, rest = place.partition(b"/")
                tops = {b"~": [home], b"~c": settings, b"": [paths.ROOT]}[start]
                named += [(paths.join(top, rest), reason) for top in tops]
    known = {}
    for path, reason in named:
        if path.startswith(b"/"):
            known[paths.normal(path)] = known[os.path.realpath(path)] = reason
    return known


def _links_in(directory: bytes) -> list[bytes]:
    try:
        with os.scandir(directory) as entries:
            return [entry.path for entry in entries if entry.is_symlink()]
    except OSError:
        return []


class Risks:
    """Judges changes, by the host's settings and symlinks as well as by their paths."""

    def __init__(self, changes: Changes, places: groups.ProjectPlaces) -> None:
        self._changes, self._places = changes, places
        homes = {places.home, host.home()}
        self._known = _known_places(homes, places.env)
        self._on_path = {path for path, reason in self._known.items() if reason == _ON_PATH}
        self._above: dict[bytes, str] = {}
        for path, reason in self._known.items():
            self._above.update(dict.fromkeys(paths.ancestors(path), reason))
        for path in self._on_path:
            del self._known[path]
        self._outside = OutsideRisks(places, self._on_path)
        self._by_directory: dict[bytes, str | None] = {}
        self._foreign: dict[bytes, bool] = {}
        added = {d.path for d in changes.deltas if d.kind == ADDED and d.new.kind == DIRECTORY}
        self._fresh = added - {d.path for d in changes.deltas if d.kind == REMOVED}
        self._clones = {
            paths.parent(d.path)
            for d in changes.deltas
            if d.path.endswith(b"/.git") and paths.parent(d.path) in self._fresh
        } - {places.project}
        shared = [path for path, reason in self._known.items() if reason == _GIT]
        touched = paths.above(delta.path for delta in changes.deltas) - self._fresh
        for directory in touched | {places.project}:
            if directory == places.project or os.path.lexists(paths.join(directory, b".git")):
                self._follow_work_tree(directory, shared)

    def _follow_work_tree(self, top: bytes, shared: list[bytes]) -> None:
        """Finds the files that count for what the host's settings and symlinks make of them."""
        own, common = worktrees.git_directories(top)
        files = [*shared, paths.join(common, b"config"), paths.join(own, b"config.worktree")]
        seen: set[bytes] = set()
        for _ in range(_MAX_INCLUDE_DEPTH):
            seen.update(files)
            files = [more for file in files for more in self._follow_settings(file, top)]
            files = list(set(files) - seen)
        self._follow_hooks(paths.join(common, b"hooks"))
        for link in _links_in(top):
            if reason := _reason_by_name(paths.split(link)[1]):
                self._follow(link, reason)

    def _follow(self, path: bytes, reason: str) -> bytes:
        real = os.path.realpath(path)
        self._known.setdefault(real, reason)
        return real

    def _follow_hooks(self, directory: bytes) -> None:
        """A hook, or the directory of them, is often a symlink to a script in the project."""
        for path in filter(os.path.islink, (directory, *_links_in(directory))):
            self._follow(path, _HOOK)

    def _follow_settings(self, file: bytes, top: bytes) -> Iterator[bytes]:
        """Git's settings can put hooks and programs anywhere. Yields the files they include."""
        for key, value in worktrees.settings(file):
            if not value or b"\0" in value:
                continue
            if key == "core.hookspath":
                self._follow_hooks(self._follow(os.path.join(top, expand_user(value)), _HOOK))
            elif key.startswith("include") and key.endswith(".path"):
                yield self._follow(os.path.join(paths.parent(file), expand_user(value)), _GIT)
            elif gitconfig.names_program(key, value):
                for word in value.lstrip(b"!").replace(b"'", b" ").split():
                    program = os.path.join(top, expand_user(word))
                    if b"/" in word and os.path.isfile(program):
                        self._follow(program, _RUN_BY_GIT)

    def of(self, deltas: Iterable[Delta]) -> dict[bytes, str]:
        return {
            delta.path: reason
            for delta in deltas
            if (reason := self._judge(delta) or self._outside.judge(delta))
        }

    def _holds_repository(self, directory: bytes) -> bool:
        """Not one that a package manager cloned."""
        if self._places.group(directory) == groups.DEPENDENCIES:
            return False
        below = self._changes.bases.below(directory)
        return any(base.kind == DIRECTORY and p.endswith(b"/.git/objects") for p, base in below)

    def _judge(self, delta: Delta) -> str | None:
        path = delta.path
        if delta.new.kind == DIRECTORY:
            return None  # What it holds is judged for itself.
        if delta.kind == REMOVED and delta.base.kind == DIRECTORY and self._holds_repository(path):
            return "deletes a git repository, with its commits"
        directory, name = paths.split(path)
        known = self._known.get(path)
        if known == _GIT:
            return self._settings(delta)
        if known:
            return known
        if path in self._above and (delta.kind != REMOVED or self._held_known(path)):
            return f"replaces a directory that holds: {self._above[path]}"
        if name in (b"config", b"config.worktree"):
            if self._is_git_directory(directory):
                return self._settings(delta)
            # A later apply may bring the HEAD that makes this a submodule's git directory.
            found = self._settings(delta) if self._places.repository(directory) else None
            if found and found != _UNCHECKED:
                return found
        if name == b"hooks" and self._is_git_directory(directory):
            return _HOOK
        if directory.endswith(b"/hooks") and self._is_git_directory(paths.parent(directory)):
            return None if name.endswith(b".sample") else _HOOK
        if name == b".git" or (name == b"commondir" and self._is_git_directory(directory)):
            return None if delta.kind == REMOVED or self._is_usual_pointer(delta) else _REDIRECT
        if self._places.repository(directory):
            if directory.endswith((b"/remotes", b"/branches")) and delta.kind != REMOVED:
                if self._is_git_directory(paths.parent(directory)):
                    return _REMOTE  # the older syntax for one
            if name == b"git-rebase-todo" and _EXEC.search(_read(self._changes.tree, path)):
                return "makes git run a program: exec in an unfinished rebase"
            # git follows a symlink here, to hooks and settings that would pass as plain files.
            return _REDIRECT if delta.new.kind == state.LINK else None
        if directory in self._on_path or path in self._on_path:
            return _ON_PATH if delta.kind != REMOVED else None
        if directory not in self._by_directory:
            around = paths.enclosing(directory, self._known)
            self._by_directory[directory] = self._known[around] if around else None
        return self._by_directory[directory] or self._in_python(delta) or self._by_name(delta)

    def _held_known(self, directory: bytes) -> bool:
        return any(path in self._known for path, _ in self._changes.bases.below(directory))

    def _by_name(self, delta: Delta) -> str | None:
        directory, name = paths.split(delta.path)
        if directory not in self._foreign:
            self._foreign[directory] = self._is_foreign(directory)
        if self._foreign[directory]:
            return None
        if delta.new.kind == state.LINK and name in _PARENT_DIRECTORIES:
            return f"replaces a directory that holds: {_PARENT_DIRECTORIES[name]}"
        return self._named(delta.path)

    def _is_foreign(self, directory: bytes) -> bool:
        """In a dependency or a fresh clone, such files are their authors' and as expected."""
        top = self._places.bulky_root(directory) or paths.enclosing(directory, self._clones)
        return top is not None and not self._named(top)

    def _named(self, path: bytes) -> str | None:
        start = paths.enclosing(path, {self._places.project, self._places.home}) or paths.ROOT
        return _reason_by_name(paths.relative(path, start))

    def _in_python(self, delta: Delta) -> str | None:
        """What runs in an environment without being imported. A new one has its usual files."""
        if delta.kind == REMOVED:
            return None
        directory, name = paths.split(delta.path)
        if found := _IN_ENVIRONMENT.search(delta.path):
            top = delta.path[: found.start()]
            is_one = top.endswith((b"/.venv", b"/venv")) or os.path.isfile(top + b"/pyvenv.cfg")
            return _ENVIRONMENT if is_one and top not in self._fresh else None
        if not directory.endswith(_SITE):
            return _PYTHON if directory.endswith(_CUSTOMIZE_PACKAGES) else None
        if name.startswith((b"sitecustomize", b"usercustomize")):
            return _PYTHON
        if not name.endswith(b".pth"):
            return None
        if self._places.in_project(directory):
            is_usual = directory in self._fresh and _USUAL_PTH.fullmatch(name)
            if is_usual or self._only_adds_project(delta):
                return None
        return _PYTHON

    def _only_adds_project(self, delta: Delta) -> bool:
        """As the `.pth` file of an editable install does."""
        if delta.new.kind != FILE or not 0 < delta.new.size <= _MAX_READ:
            return False
        # Python splits lines at more characters than bytes do.
        content = text.decode(_read(self._changes.tree, delta.path))
        lines = list(map(text.encode, content.splitlines()))
        return bool(lines) and all(
            line.startswith(b"/") and self._places.in_project(paths.normal(line)) for line in lines
        )

    def _is_git_directory(self, directory: bytes) -> bool:
        """A `.git`, a submodule's or work tree's directory in one, or a bare repository."""
        if directory.endswith(b"/.git"):
            return True
        head = paths.join(directory, b"HEAD")
        has_head = self._changes.tree.stat(head) or self._changes.on_host(head).kind == FILE
        return bool(has_head) and not _REFERENCES.search(head)

    def _is_usual_pointer(self, delta: Delta) -> bool:
        """Whether it is what `git worktree add` and `git submodule add` write."""
        pointer = _read(self._changes.tree, delta.path).strip()
        if delta.kind == ADDED and delta.new.kind == FILE and not delta.new.size:
            return True  # It leads nowhere. uv makes one, so that git looks no further up.
        if delta.path.endswith(b"/commondir"):
            return pointer == b"../.." and paths.parts(delta.path)[-3:-2] == [b"worktrees"]
        inner = pointer.partition(b".git/")[2]
        return delta.kind == ADDED and bool(_POINTER.fullmatch(pointer)) and b".." not in inner

    def _settings(self, delta: Delta) -> str | None:
        if delta.kind == REMOVED:
            return None
        try:
            if delta.new.kind != FILE or delta.new.size > _MAX_READ:
                raise ValueError
            hidden = self._changes.on_host(delta.path).kind != FILE
            old = b"" if hidden else _read(self._changes.host, delta.path)
            new = _read(self._changes.tree, delta.path)
            keys, remotes = gitconfig.new_programs(old, new), gitconfig.changed_remotes(old, new)
        except ValueError:
            return _UNCHECKED
        directory = paths.parent(delta.path)
        is_new_and_bare = directory in self._fresh and not self._places.repository(directory)
        if is_new_and_bare or paths.enclosing(directory, self._clones):
            remotes = [
                (key, value)
                for key, value in remotes
                if not (key.endswith(".url") and gitconfig.is_usual_origin(value))
            ]
        found = {
            "makes git run a program": keys,
            _REMOTE: [key for key in dict(remotes) if key not in keys],
        }
        reasons = [
            f"{what}: {text.escape(text.some(some))}" for what, some in found.items() if some
        ]
        return "; ".join(reasons) or None
