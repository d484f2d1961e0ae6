"""Changes that will run later outside the sandbox, or steer the next agent run."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from chimera import paths, text
from chimera.hiding import resolve
from chimera.linux import host
from chimera.linux.folders import Folders
from chimera.policy.spelling import expand_user
from chimera.workspace import state
from chimera.workspace.changes import ADDED, REMOVED, Changes, Delta
from chimera.workspace.review import gitconfig, groups
from chimera.workspace.state import FILE, FOLDER

_SHELL = "shell start-up file"
_LOGIN = "starts at login or on a timer"
_AGENT = "steers an agent"
_EDITOR = "editor settings, which can run programs"
_TOOL = "settings that make a tool run programs"
_SSH = "grants or steers ssh access"
_HOOK = "git hook"
_GIT = "git settings"
_REDIRECT = "points git at other hooks and settings"
_ON_PATH = "in a folder on PATH"

# A leading ~ is the home folder, and ~c the one for settings.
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

# These count wherever they lie, since tools look for them in the folder they start in.
_NAMES = {
    name.encode(): reason
    for reason, names in {
        _AGENT: "CLAUDE.md CLAUDE.local.md AGENTS.md AGENTS.override.md GEMINI.md .claude .codex "
        ".gemini .agents .cursor .cursorrules .windsurf .windsurfrules .clinerules .continue "
        ".mcp.json .aider.conf.yml .aider.model.settings.yml .aider.model.metadata.json "
        "copilot-instructions.md opencode.json",
        _EDITOR: ".vscode .idea .zed .devcontainer .nvim.lua .nvimrc .exrc .dir-locals.el",
        _SHELL: ".envrc .mise.toml mise.toml",
        _HOOK: ".husky .githooks .pre-commit-config.yaml lefthook.yml",
        _SSH: "authorized_keys",
    }.items()
    for name in names.split()
}

_POINTER = re.compile(rb"gitdir: .*/\.git/(worktrees|modules)/.+")
_REFERENCES = re.compile(rb"/\.git/(logs/)?refs/remotes/[^/]+/HEAD\Z")
_EXEC = re.compile(rb"^\s*(exec|x)\s", re.MULTILINE)
_MOST_READ = 1 << 20


def _read(side: Folders, path: bytes) -> bytes:
    try:
        found = state.of(side.stat(path))
        return (
            state.read_file(side, path, min(found.size, _MOST_READ)) if found.kind == FILE else b""
        )
    except OSError:
        return b""


def _agents_places(homes: Collection[bytes], env: tuple[bytes, ...]) -> Iterator[bytes]:
    """Their folders, wherever a variable has put them, and the symlinks at the top of those."""
    for agent in ("claude", "codex", "gemini"):
        for folder in resolve.agent_folders(agent, env, homes):
            yield folder
            with suppress(OSError), os.scandir(folder) as entries:
                yield from (entry.path for entry in entries if entry.is_symlink())


def _known_places(homes: Collection[bytes], env: tuple[bytes, ...]) -> dict[bytes, str]:
    """By their names and by what those resolve to: dotfiles are often symlinks into a project."""
    environ = os.environb
    spelled = [(path, _ON_PATH) for path in environ.get(b"PATH", b"").split(b":")]
    spelled += [
        (environ.get(name, b""), _SHELL) for name in (b"BASH_ENV", b"ENV", b"PYTHONSTARTUP")
    ]
    spelled += [(path, _AGENT) for path in _agents_places(homes, env)]
    for home in homes:
        settings = {paths.join(home, b".config"), environ.get(b"XDG_CONFIG_HOME") or b"-"}
        for reason, places in _PLACES.items():
            for place in places.encode().split():
                start, _, rest = place.partition(b"/")
                tops = {b"~": [home], b"~c": settings, b"": [paths.ROOT]}[start]
                spelled += [(paths.join(top, rest), reason) for top in tops]
    known = {}
    for path, reason in spelled:
        if path.startswith(b"/"):
            known[paths.normal(path)] = known[os.path.realpath(path)] = reason
    return known


class Risks:
    def __init__(self, changes: Changes, places: groups.Places) -> None:
        self._changes, self._places = changes, places
        homes = {places.home, host.home()}
        self._known = _known_places(homes, places.env)
        self._on_path = {path for path, reason in self._known.items() if reason == _ON_PATH}
        self._above: dict[bytes, str] = {}
        for path, reason in self._known.items():
            self._above.update(dict.fromkeys(paths.ancestors(path), reason))
        for path in self._on_path:
            del self._known[path]
        self._by_folder: dict[bytes, str | None] = {}
        added = {d.path for d in changes.deltas if d.kind == ADDED and d.new.kind == FOLDER}
        fresh = added - {d.path for d in changes.deltas if d.kind == REMOVED}
        self._clones = {
            paths.parent(d.path)
            for d in changes.deltas
            if d.path.endswith(b"/.git") and paths.parent(d.path) in fresh
        }
        for path, reason in list(self._known.items()):
            if reason == _GIT:
                self._follow_settings(path)
        self._follow_settings(paths.join(places.project, b".git/config"))
        self._follow_hooks(paths.join(places.project, b".git/hooks"))

    def _follow_hooks(self, folder: bytes) -> None:
        """A hook, or the folder of them, is often a symlink to a script in the project."""
        try:
            names = os.listdir(folder)
        except OSError:
            return
        for path in filter(os.path.islink, (folder, *(paths.join(folder, n) for n in names))):
            self._known[os.path.realpath(path)] = _HOOK

    def _follow_settings(self, path: bytes) -> None:
        """Git's settings can put hooks, and more settings, anywhere."""
        try:
            settings = gitconfig.parse(_read(self._changes.host, path))
        except ValueError:
            return
        for key, value in settings:
            if key == "core.hookspath":
                start, reason = self._places.project, _HOOK
            elif key.startswith("include") and key.endswith(".path"):
                start, reason = paths.parent(path), _GIT
            else:
                continue
            if value and b"\0" not in value:
                self._known[os.path.realpath(os.path.join(start, expand_user(value)))] = reason

    def of(self, deltas: Iterable[Delta]) -> dict[bytes, str]:
        return {delta.path: reason for delta in deltas if (reason := self._judge(delta))}

    def _judge(self, delta: Delta) -> str | None:
        path = delta.path
        if delta.new.kind == FOLDER:
            return None  # What it holds is judged for itself.
        folder, name = paths.split(path)
        known = self._known.get(path)
        if known == _GIT:
            return self._settings(delta)
        if known:
            return known
        if path in self._above and (delta.kind != REMOVED or self._held_known(path)):
            return f"replaces a folder that holds: {self._above[path]}"
        if name in (b"config", b"config.worktree") and self._is_git_folder(folder):
            return self._settings(delta)
        if name == b"hooks" and self._is_git_folder(folder):
            return _HOOK
        if folder.endswith(b"/hooks") and self._is_git_folder(paths.parent(folder)):
            return None if name.endswith(b".sample") else _HOOK
        if name == b".git" or (name == b"commondir" and self._is_git_folder(folder)):
            return None if delta.kind == REMOVED or self._is_usual_pointer(delta) else _REDIRECT
        if groups.repository(folder):
            if name == b"git-rebase-todo" and _EXEC.search(_read(self._changes.tree, path)):
                return "makes git run a program: exec in an unfinished rebase"
            # git follows a symlink here, to hooks and settings that would pass as plain files.
            return _REDIRECT if delta.new.kind == state.LINK else None
        if folder in self._on_path or path in self._on_path:
            return _ON_PATH if delta.kind != REMOVED else None
        if folder not in self._by_folder:
            self._by_folder[folder] = self._judge_folder(folder)
        named = _NAMES.get(name)
        return self._by_folder[folder] or (
            named if named and not self._is_foreign(folder) else None
        )

    def _held_known(self, folder: bytes) -> bool:
        return any(path in self._known for path, _ in self._changes.bases.below(folder))

    def _judge_folder(self, folder: bytes) -> str | None:
        known = paths.enclosing(folder, self._known)
        if known:
            return self._known[known]
        named = self._named_in(folder)
        return named if named and not self._is_foreign(folder) else None

    def _is_foreign(self, folder: bytes) -> bool:
        """In a dependency or a fresh clone, such files are their authors' and as expected."""
        top = self._places.bulky_root(folder) or paths.enclosing(folder, self._clones)
        return top is not None and not self._named_in(top)

    def _named_in(self, folder: bytes) -> str | None:
        start = paths.enclosing(folder, {self._places.project, self._places.home}) or paths.ROOT
        inner = paths.relative(folder, start).split(b"/")
        return next((_NAMES[name] for name in inner if name in _NAMES), None)

    def _is_git_folder(self, folder: bytes) -> bool:
        """A `.git`, a submodule's or work tree's folder in one, or a bare repository."""
        if folder.endswith(b"/.git"):
            return True
        head = paths.join(folder, b"HEAD")
        has_head = self._changes.tree.stat(head) or self._changes.on_host(head).kind == FILE
        return bool(has_head) and not _REFERENCES.search(head)

    def _is_usual_pointer(self, delta: Delta) -> bool:
        """Whether it is what `git worktree add` and `git submodule add` write."""
        pointer = _read(self._changes.tree, delta.path).strip()
        if delta.path.endswith(b"/commondir"):
            return pointer == b"../.." and paths.parts(delta.path)[-3:-2] == [b"worktrees"]
        inner = pointer.partition(b".git/")[2]
        return delta.kind == ADDED and bool(_POINTER.fullmatch(pointer)) and b".." not in inner

    def _settings(self, delta: Delta) -> str | None:
        if delta.kind == REMOVED:
            return None
        try:
            if delta.new.kind != FILE or delta.new.size > _MOST_READ:
                raise ValueError
            hidden = self._changes.on_host(delta.path).kind != FILE
            old = b"" if hidden else _read(self._changes.host, delta.path)
            keys = gitconfig.new_programs(old, _read(self._changes.tree, delta.path))
        except ValueError:
            return "git settings that could not be checked"
        return f"makes git run a program: {text.escape(text.some(keys))}" if keys else None
