"""Completion, in the real shells, and the help that it shares its source with."""

import os
import re
import shlex

import pytest

from chimera import Sandbox, cli
from chimera.cli import grammar
from chimera.cli.commands import completion
from support.scratch import need
from support.terminal import PROMPT, Terminal


def every_command(path=()):
    yield path
    for name in grammar.subcommands(path):
        yield from every_command((*path, name))


def offered(line):
    mode, candidates = completion.answer(line.split(" "))
    return [mode, *candidates]


@pytest.mark.parametrize("path", list(every_command()), ids=" ".join)
def test_help_has_examples_and_the_options_that_are_completed(path, capsys, monkeypatch):
    monkeypatch.setattr("gc.disable", lambda: None)
    assert cli.execute([*path, "--help"]) == 0
    shown, _, examples = capsys.readouterr().out.partition("\nexamples:\n")
    command = " ".join(("chimera", *path))
    assert command in examples
    if grammar.subcommands(path):
        assert all(name in shown for name in grammar.subcommands(path))
        return
    flags = set(offered(" ".join((*path, "--")))[1:])
    assert flags == {"--help", *re.findall(r"^  (?:-\w, )?(--[\w-]+)", shown, re.MULTILINE)}
    for example in examples.splitlines():
        used = re.findall(r" (--[\w-]+)", example.partition(command)[2].partition("  ")[0])
        assert flags.issuperset(used[:1]), example


def test_what_is_offered_where(entered):
    with Sandbox(name="old") as old:
        old.checkpoint()
    (entered.state / "workspaces/0000dead").mkdir()
    with Sandbox(name="up") as up:
        assert offered("exec ") == ["words", up.id, "up"]
        assert set(offered("workspace rm up ")) == {"words", old.id, "old", up.id, "0000dead"}
    for line, expected in {
        "workspace ro": "words rollback",
        "workspace rollback old ": "words 1",
        "workspace rollback none ": "words",
        "workspace diff --stat old ": "files",
        "workspace diff old -- --": "files",
        "run --rm -w o": "words old",
        "run --from=o": "words old",
        "run --on-deny k": "words kill",
        "run --profile ce": "words cell",
        "run --profile ./": "files",
        "run --deny-syscall ptra": "words ptrace",
        "run --env HOM": "words HOME",
        "run --rootfs ": "folders",
        "run --timeout ": "words",
        "run --name ls ls --": "command 3",
        "run -- ": "command 2",
        "exec -C src old --timeout 1 gi": "command 6",
        "trace -e read,%fi": "words read,%file",
        "events old --kind exit,den": "words exit,denied",
        "policy d": "words deny",
        "policy deny o": "words old",
        "completion z": "words zsh",
        "nonsense --": "words",
    }.items():
        reply = entered.chimera("__complete", *line.split(" ")) if "none" in line else None
        found = reply.stdout.split() if reply else " ".join(offered(line)).split()
        assert found == expected.split(), line


TYPED = {
    "chimera workspace di": "workspace diff",
    "chimera workspace diff --stat ni": "workspace diff --stat nightly",
    "chimera workspace diff nightly so": "workspace diff nightly some file",
    "chimera run --deny-sys": "run --deny-syscall",
    "chimera run --env A=b:c --engine=ker": "run --env A=b:c --engine=kernel",
    "chimera run --hide=so": "run --hide=some file",
    "chimera run --rootfs fo": "run --rootfs folder",
    "chimera events nightly --kind exit,den": "events nightly --kind exit,denied",
    "chimera run --net=none sha512s": "run --net=none sha512sum",
    "chimera run cat so": "run cat some file",
}
BASH_COMPLETION = "/usr/share/bash-completion/bash_completion"


@pytest.fixture
def lived_in(scratch):
    """A description holds what the workspace ran, which must stay text."""
    scratch.write({"some file": "", "folder/a": "", "fox": ""})
    scratch.id = scratch.run(": '$(touch ran) `touch ran` a:b\t\n'", "--name", "nightly").id
    yield scratch
    assert sorted(os.listdir(scratch.project)) == ["folder", "fox", "some file"]


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["bash", "bash-completion", "zsh", "zsh-fpath"])
def test_tab_in_bash_and_zsh(lived_in, shell):
    name = shell.partition("-")[0]
    terminal = Terminal(lived_in, [need(name), "--norc" if name == "bash" else "-f", "-i"])
    set_up = f'eval "$(chimera completion {name})"'
    if shell == "bash-completion":
        if not os.path.exists(BASH_COMPLETION):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("bash-completion is missing")
        set_up = f". {BASH_COMPLETION}; {set_up}"
    elif shell == "zsh-fpath":
        set_up = "chimera completion zsh > ~/_chimera; fpath=(~ $fpath)"
        set_up += "; autoload compinit; compinit -u"
    terminal.see(PROMPT)
    terminal.type(f'{set_up}; bindkey -e; show() {{ shift; echo "<<$*>>"; }}')
    by_id = {f"chimera run -w {lived_in.id[:7]}": f"run -w {lived_in.id}"}
    for typed, expected in (by_id if shell == "zsh-fpath" else TYPED | by_id).items():
        terminal.see(PROMPT)
        terminal.type(f"{typed}\t\x01show ")
        terminal.child.expect(r"<<([^$]*?)/?>>")
        assert terminal.child.match[1] == expected


@pytest.mark.slow
def test_fish(lived_in):
    lines = [*TYPED, f"chimera run -w {lived_in.id[:7]}"]
    script = "chimera completion fish | source\n"
    script += "".join(f"complete -C {shlex.quote(line)}; echo ==\n" for line in lines)
    done = lived_in.call([need("fish"), "--no-config", "-c", script])
    found = [
        {each.partition("\t")[0].rstrip("/") for each in part.splitlines()}
        for part in done.stdout.split("==\n")[:-1]
    ]
    wanted = [full[line.rindex(" ") - len("chimera") :] for line, full in TYPED.items()]
    assert (found, done.stderr) == ([{word} for word in (*wanted, lived_in.id)], "")
