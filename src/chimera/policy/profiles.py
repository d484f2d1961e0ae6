"""Finds and reads profiles, follows `extends`, and gives each mistake its file and line."""

from __future__ import annotations

import json
import os
import re
import tomllib
from typing import Any

from chimera import text
from chimera.errors import UsageError
from chimera.policy import layers, options, values
from chimera.policy.layers import OptionLayer

MAX_DEPTH, MAX_FILES = 16, 64
_BUILT_IN = os.path.join(os.fsencode(os.path.dirname(__file__)), b"builtin")
_SUFFIX = b".toml"
_KEYS = {"extends", "agent", *(o.flag[2:] for o in options.OPTIONS if o.in_profiles)}
_OF_ONE_RUN = {o.flag[2:] for o in options.OPTIONS if not o.in_profiles} - {"profile"}
MAX_BYTES = 64 << 10
# tomllib takes quadratic time and memory over the parts of a dotted key.
_MAX_DOTS = 500
_MAX_CANDIDATES = 20
_WORD_PROCESSED = re.compile("[\u2018\u2019\u201c\u201d\u00a0]")
_BARE_VALUE = re.compile(r"\s*([\w-]+)\s*=\s*([^\s\"'\[{#][^\"'#]*)")


def load(given: Any, cwd: bytes, home: bytes) -> list[OptionLayer]:
    """The profiles that --profile names, each after those that it extends."""
    loader = _Loader(cwd, home)
    for reference in values.several("profile", given):
        loader.add(loader.read(loader.find(reference, cwd)), ())
    return loader.layers


def names(home: bytes) -> list[str]:
    """The user's own profiles and the built-in ones."""
    return sorted({name for directory in _directories(home) for name in _names_in(directory)})


def _directories(home: bytes) -> tuple[bytes, bytes]:
    # A relative value would lead into the project, and the XDG specification voids one.
    config = os.environb.get(b"XDG_CONFIG_HOME", b"")
    config = config if config.startswith(b"/") else os.path.join(home, b".config")
    return os.path.join(config, b"chimera"), _BUILT_IN


class _Loader:
    """Reads the profiles of one run into layers, each base before what extends it."""

    def __init__(self, cwd: bytes, home: bytes) -> None:
        self._cwd, self._home = cwd, home
        self.layers: list[OptionLayer] = []
        self._added: set[bytes] = set()
        self._count = 0
        self._directories = _directories(home)

    def find(self, reference: Any, start: bytes, asker: bytes = b"") -> bytes:
        """A name never means `asker`, so that a user's cell.toml can extend the built-in one."""
        word = values.as_bytes("profile", reference)
        if not word:
            raise UsageError("a profile's name is empty; give one, such as cell")
        is_file = isinstance(reference, os.PathLike) or b"/" in word or word.endswith(_SUFFIX)
        if is_file:
            return values.path("profile", word, start, self._home)
        found = [os.path.join(directory, word + _SUFFIX) for directory in self._directories]
        found = list(filter(_is_there, found))
        if found:
            return found[-1] if os.path.realpath(found[0]) == asker else found[0]
        known = names(self._home)
        beside = [n for n in (word + _SUFFIX, word) if os.path.isfile(os.path.join(start, n))]
        if beside:
            hint = f"for the file, write {text.quote(b'./' + beside[0])}"
        elif near := values.nearest(text.decode(word), known):
            hint = f"did you mean {text.quote(near)}?"
        else:
            hint = f"there are: {text.some(list(map(text.quote, known)), 20)}"
        raise UsageError(
            f"no profile {values.quote(word)} is built in or in "
            f"{text.show(self._directories[0])}; {hint}"
        )

    def read(self, path: bytes) -> tuple[bytes, bytes]:
        self._count += 1
        if self._count > MAX_FILES:
            raise UsageError(f"a run takes at most {MAX_FILES} profiles; merge some")
        try:
            with open(path, "rb") as file:
                return path, file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(
                f"cannot read the profile {text.show(path)}: {error.strerror}; "
                "give a TOML file, or a profile's name"
            ) from None

    def add(self, file: tuple[bytes, bytes], chain: tuple[bytes, ...]) -> None:
        document = ProfileFile(*file)
        real = os.path.realpath(document.path)
        chain = (*chain, real)
        given = self._checked(document)
        for reference in given.pop("extends", ()):
            try:
                path = self.find(reference, os.path.dirname(real), real)
                _check_chain(chain, os.path.realpath(path))
                # Adding a common base again would undo what was laid over the first.
                base = None if os.path.realpath(path) in self._added else self.read(path)
            except UsageError as error:
                raise document.error(str(error), document.line_of("extends")) from None
            if base:
                self.add(base, chain)
        self._added.add(real)
        try:
            self.layers.append(layers.parse(given, self._cwd, self._home))
        except UsageError as error:
            raise document.error(str(error)) from None

    def _checked(self, document: ProfileFile) -> dict[str, Any]:
        """The values by option name. Each is tried alone first, so that an error has its line."""
        given: dict[str, Any] = {}
        for key, value in document.table.items():
            name = key.replace("-", "_")
            try:
                _check_key(key, value)
                if name in given:
                    raise UsageError(f"{key} is given twice, with dashes and with underscores")
                if name == "extends":
                    value = value if isinstance(value, list) else [value]
                    if not all(isinstance(item, str) for item in value):
                        raise UsageError("extends takes a profile's name or file, or a list")
                else:
                    _check_no_variable(name, value)
                    layers.parse({name: value}, self._cwd, self._home)
            except UsageError as error:
                message = str(error).replace(values.flag(name), key, 1)
                raise document.error(message, document.line_of(key)) from None
            given[name] = value
        return given


class ProfileFile:
    """A TOML file as editors save it, with the lines that its keys are on."""

    def __init__(self, path: bytes, raw: bytes) -> None:
        self.path = path
        if len(raw) > MAX_BYTES:
            raise self.error(f"a profile has at most {MAX_BYTES >> 10} KB; split it with extends")
        self._lines = re.split("\r\n|\r|\n", self._decode(raw).lstrip("\ufeff"))
        if not "".join(self._lines).strip():  # as a failed save or a failed `<(...)` leaves it
            raise self.error("it is empty; if that is meant, put a comment in it")
        for number, line in enumerate(self._lines, 1):
            if line.count(".") > _MAX_DOTS:
                raise self.error(f"a line has at most {_MAX_DOTS} dots; break it up", number)
        try:
            self.table: dict[str, Any] = tomllib.loads("\n".join(self._lines))
        except RecursionError:
            raise self.error("it is nested too deeply; a value is at most a list") from None
        except ValueError as error:
            raise self._malformed(str(error)) from None
        for key, value in self.table.items():
            if _has_stray_byte(value):
                raise self.error("this is not UTF-8; save the file as UTF-8", self.line_of(key))

    def _decode(self, raw: bytes) -> str:
        """A stray byte does no harm in a comment, so UTF-8 is checked in the values."""
        try:
            return raw.decode(json.detect_encoding(raw), "surrogateescape")
        except UnicodeError:
            raise self.error("it is not text; save it as UTF-8") from None

    def _malformed(self, message: str) -> UsageError:
        found = re.fullmatch(r"(.*) \(at line (\d+), column \d+\)", message, re.DOTALL)
        cause, number = (found[1], int(found[2])) if found else (message, len(self._lines))
        line, hint = self._lines[number - 1], 'write each option as name = "value"'
        if _WORD_PROCESSED.search(line):
            hint = "use plain quotes and spaces"
        elif "overwrite" in cause:
            hint = "give each option once, and several values as a list"
        elif "\\" in line:
            hint = "put a value that has a backslash in 'single quotes'"
        elif bare := _BARE_VALUE.match(line):
            word = bare[2].strip()[:80]
            meant = word.lower() if word.lower() in ("true", "false") else f'"{word}"'
            hint = f"write {bare[1][:80]} = {meant}"
        return self.error(text.escape(f"this is not TOML ({cause[:200]}); {hint}"), number)

    def line_of(self, key: str) -> int | None:
        start = re.compile(rf"\s*\[*\s*[\"']?{re.escape(key)}[\"']?\s*[=.\]]")
        candidates = [index for index, line in enumerate(self._lines) if start.match(line)]
        for index in candidates[:_MAX_CANDIDATES]:
            try:
                tomllib.loads("\n".join(self._lines[:index]))
            except ValueError:
                continue  # It lies inside a string or a list.
            return index + 1
        return None

    def error(self, message: str, line: int | None = None) -> UsageError:
        return UsageError(f"{text.show(self.path)}{f', line {line}' if line else ''}: {message}")


def _has_stray_byte(value: Any) -> bool:
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return any(
        isinstance(item, str) and re.search("[\udc80-\udcff]", item)
        for item in (items if isinstance(items, list) else [items])
    )


def _is_there(path: bytes) -> bool:
    """One that cannot be looked at counts, so that a built-in one never silently stands in."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError) and os.path.isdir(os.path.dirname(path))
    return True


def _names_in(directory: bytes) -> list[str]:
    try:
        files = os.listdir(directory)
    except OSError:
        return []
    return [text.decode(name.removesuffix(_SUFFIX)) for name in files if name.endswith(_SUFFIX)]


def _check_chain(chain: tuple[bytes, ...], base: bytes) -> None:
    if base in chain:
        circle = (*chain[chain.index(base) :], base)
        steps = " -> ".join(text.show(os.path.basename(path)) for path in circle)
        raise UsageError(f"extends goes in a circle ({steps}); take one step out")
    if len(chain) >= MAX_DEPTH:
        raise UsageError(f"extends goes at most {MAX_DEPTH} profiles deep; merge some")


def _check_key(key: str, value: Any) -> None:
    dashed = key.replace("_", "-")
    if dashed in _KEYS:
        return
    if dashed in _OF_ONE_RUN:
        raise UsageError(f"{key} belongs to one run; give --{key} on the command line")
    near = "extends" if key == "profile" else values.nearest(dashed.lstrip("-"), sorted(_KEYS))
    if isinstance(value, dict) and near != "env":
        hint = "a profile has no sections but [env], so remove this heading"
    elif near:
        hint = f"did you mean {near.replace('-', '_') if '_' in key else near}?"
    else:
        hint = "`chimera run --help` lists them"
    raise UsageError(f"there is no option {values.quote(key)}; {hint}")


def _check_no_variable(name: str, value: Any) -> None:
    """Both mistakes would otherwise pass, and leave something open that was meant to be shut."""
    if name == "env" and isinstance(value, dict):
        for key in value:
            if key.replace("_", "-") in _KEYS:
                raise UsageError(
                    f"{key} stands below [env], so it would be a variable; move [env] to the end"
                )
    elif name in options.BY_NAME and options.BY_NAME[name].kind.family in ("path", "paths"):
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and (item.startswith("$") or "${" in item or "$USER" in item):
                raise UsageError(
                    f"{values.quote(item)}: a profile's paths take no variables; "
                    "write ~ for your home, and . for the working directory"
                )
