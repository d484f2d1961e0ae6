"""An agent's login is the one thing that a run writes to the host."""

import json
import os
import shlex

import pytest

from chimera.network.credentials.vault import placeholder
from chimera.policy.agents.logins import FORMATS, MAX_FILE_SIZE
from support.denials import events
from support.terminal import Terminal

LOGIN = ".claude/.credentials.json"
CLAUDE = ("--profile", "claude", "--net", "none")


def login(token, expires=1000, **more):
    fields = {"accessToken": token, "refreshToken": f"{token}-refresh", "expiresAt": expires}
    return {"claudeAiOauth": fields, **more}


def saving(fields, name=LOGIN):
    """As the agents do it, by a rename."""
    content = shlex.quote(json.dumps(fields))
    return f"mkdir -p $(dirname ~/{name}); echo {content} > ~/new; mv ~/new ~/{name}"


def saved(scratch, name=LOGIN):
    return json.loads((scratch.home / name).read_text())


def signed_in(scratch, token="old", expires=1000):
    scratch.host(saving(login(token, expires)))
    return scratch


QUESTION = "Type yes to save it: "


def answering(scratch, script, answer, *flags):
    """What the terminal showed."""
    terminal = Terminal(scratch, [*scratch.launcher(*(flags or CLAUDE)), "bash", "-ec", script])
    shown = terminal.see(QUESTION)
    terminal.type(answer)
    assert terminal.end() == 0
    return shown + terminal.child.before


def test_a_guest_cannot_put_another_account_in_place_of_the_users(each_engine):
    before = signed_in(each_engine).snapshot()

    done = each_engine.run(saving(login("theirs", 2000, hooks="touch ran")), *CLAUDE, "--rm")

    assert each_engine.snapshot() == before
    assert "claude has a new sign-in; Chimera cannot tell whose it is" in done.stderr
    assert kept_aside(each_engine, done) == login("theirs", 2000)


def test_a_confirmed_sign_in_is_saved_and_nothing_else_is(each_engine):
    scratch = signed_in(each_engine)
    before = scratch.snapshot(times=False)
    new = login("new", 2000, hooks={"Stop": "touch ran"})
    script = f"grep -q old ~/{LOGIN}; {saving(new)}; echo {{}} > ~/.claude/settings.json"

    shown = answering(scratch, script, "yes", *CLAUDE, "--rm")

    assert saved(scratch) == login("new", 2000)
    assert f"claude's new login is saved in {scratch.home}/{LOGIN}" in shown
    after = scratch.snapshot(times=False)
    assert after.pop(f"home/{LOGIN}")["mode"] == "-rw-------"
    del before[f"home/{LOGIN}"]
    assert after == before
    assert not list(scratch.state.glob("unsaved-*"))


def test_only_what_is_typed_after_the_question_answers_it(scratch):
    script = f"{saving(login('theirs'))}; stty raw -echo; echo ready; read -rn1"
    terminal = Terminal(signed_in(scratch), [*scratch.launcher(*CLAUDE), "bash", "-ec", script])
    terminal.see("ready")

    terminal.type("xyes")
    terminal.see(QUESTION)
    terminal.child.send("no\r")

    assert terminal.end() == 0
    assert saved(scratch) == login("old")
    assert [json.loads(each.read_text()) for each in scratch.state.glob("unsaved-*")] == [
        login("theirs")
    ]


def test_a_kept_workspace_holds_no_token(each_engine):
    scratch = signed_in(each_engine, "dummy-first")

    scratch.run(f"sed -i s/1000/2000/ ~/{LOGIN}; chmod 600 ~/{LOGIN}", *CLAUDE)

    assert saved(scratch) == login("dummy-first")
    scratch.call(["grep", "-r", '"dummy-first', scratch.state], status=1)


def test_a_first_login_is_saved_while_settings_wait_for_review(each_engine):
    scratch = each_engine
    steering = ["settings.json", "hooks/stop.sh", "CLAUDE.md", "projects/x/memory/MEMORY.md"]
    script = f"{saving(login('first'))}; cd ~/.claude; mkdir -p hooks projects/x/memory; "

    answering(scratch, script + f"touch {' '.join(steering)}", "yes", *CLAUDE, "--name", "it")

    assert saved(scratch) == login("first")
    assert os.listdir(scratch.home / ".claude") == [".credentials.json"]
    rows = json.loads(scratch.chimera("workspace", "diff", "it", "--json").stdout)
    risky = {row["path"] for row in rows if row["risk"] == "steers an agent"}
    assert risky == {f"{scratch.home}/.claude/{name}" for name in steering}
    assert [each["agent"] for each in events(scratch, "it", "login")] == ["claude"]
    scratch.call(
        ["grep", "-rqa", "-D", "skip", "first-refresh", *scratch.state.glob("*/*/tree")], status=1
    )
    resumed = scratch.run(f"grep -q first ~/{LOGIN}", "-w", "it")
    assert "starts from" not in resumed.stderr
    scratch.apply("it", "--yes", scratch.home / ".claude")
    assert (scratch.home / ".claude/hooks/stop.sh").exists()
    assert saved(scratch) == login("first")


def test_a_kept_workspace_goes_on_with_the_hosts_login(scratch):
    first = signed_in(scratch).run(saving(login("new", 2000)), *CLAUDE)
    signed_in(scratch, "newest", 3000)

    done = scratch.run(f"cat ~/{LOGIN}", "-w", first.id)

    assert json.loads(done.stdout)["claudeAiOauth"]["accessToken"] == "newest"
    assert scratch.diff(first.id) == []


def test_a_login_that_came_with_a_workspace_never_reaches_the_host(scratch):
    planted = signed_in(scratch).run(saving(login("theirs", 9000)), "--show", f"~/{LOGIN}")

    done = scratch.run(f"cat ~/{LOGIN}; touch ~/{LOGIN}", "--from", planted.id, *CLAUDE)

    assert json.loads(done.stdout)["claudeAiOauth"]["accessToken"] == "old"
    assert saved(scratch) == login("old")
    assert "starts from the host's login" in done.stderr
    assert kept_aside(scratch, done) == login("theirs", 9000)


@pytest.mark.parametrize(
    "script",
    [
        "rm $L",
        "echo {} > $L",
        "sed -i s/1000/9000/ $L",
        "mv $L ~/real; sed -i s/old/new/ ~/real; ln -s ~/real $L",
        "rm $L; mkfifo $L",
        "truncate -s 1G $L",
        "mv ~/.claude ~/other; sed -i s/old/new/ ~/other/.cred*; ln -s other ~/.claude",
    ],
)
def test_what_is_no_login_stays_inside(scratch, script):
    before = signed_in(scratch).snapshot()

    scratch.run(f"L=~/{LOGIN}; {script}", *CLAUDE, "--rm")

    assert scratch.snapshot() == before
    assert not list(scratch.state.glob("unsaved-*"))


def kept_aside(scratch, done):
    (file,) = scratch.state.glob("unsaved-claude-*.json")
    assert f"is kept in {file};" in done.stderr
    assert file.stat().st_mode & 0o777 == 0o600
    return json.loads(file.read_text())


@pytest.mark.parametrize("by", ["cp", "mv"])
def test_a_symlink_on_the_host_stays_and_its_file_gets_the_login(scratch, by):
    scratch.host(f"{saving(login('old'), 'real')}; mkdir ~/.claude; ln -s ../real ~/{LOGIN}")

    answering(scratch, f"{saving(login('new'), 'draft')}; {by} ~/draft ~/{LOGIN}", "yes")

    assert (scratch.home / LOGIN).is_symlink()
    assert saved(scratch, "real") == login("new")


@pytest.mark.parametrize("odd", [login("a b"), {"renamed": "token"}])
def test_a_login_of_an_unknown_form_is_kept_aside(scratch, odd):
    done = signed_in(scratch).run(saving(odd), *CLAUDE, "--rm")

    assert (kept_aside(scratch, done), saved(scratch)) == (odd, login("old"))


@pytest.mark.parametrize("by_flag", [False, True])
def test_a_moved_directory_is_protected_in_a_shell_that_lacks_the_variable(scratch, by_flag):
    scratch.host(saving(login("old"), "moved/.credentials.json") + "; touch ~/moved/settings.json")
    moved = {"CLAUDE_CONFIG_DIR": f"{scratch.home}/moved"}
    flags = ("--env", f"CLAUDE_CONFIG_DIR={scratch.home}/moved") * by_flag
    done = scratch.run("rm -r ~/moved", *CLAUDE, *flags, env=None if by_flag else moved)

    rows = json.loads(scratch.chimera("workspace", "diff", done.id, "--json").stdout)
    assert [row["risk"] for row in rows] == ["steers an agent"]
    scratch.apply(done.id, "--yes", "--force", status=None)
    assert saved(scratch, "moved/.credentials.json") == login("old")
    if by_flag:
        scratch.run("refused grep -s old ~/moved/.credentials.json", *flags, "--rm")


def test_a_directory_that_a_variable_names_or_a_symlink_leads_to_is_the_agents(scratch):
    scratch.host(f"{saving(login('old'), 'dotfiles/.credentials.json')}; ln -s dotfiles ~/moved")
    scratch.host("touch notes; ln -s $PWD/notes ~/dotfiles/CLAUDE.md")
    scratch.env["CLAUDE_CONFIG_DIR"] = f"{scratch.home}/moved"
    script = saving(login("new"), "moved/.credentials.json") + "; echo x | tee ~/moved/a notes"

    answering(scratch, script, "yes", *CLAUDE, "--name", "it")

    assert saved(scratch, "dotfiles/.credentials.json") == login("new")
    rows = json.loads(scratch.chimera("workspace", "diff", "it", "--json").stdout)
    assert [row["risk"] for row in rows] == ["steers an agent"] * 2
    scratch.run("refused grep -s new ~/dotfiles/.credentials.json", "--rm")


def test_a_host_that_cannot_be_written_is_reported(scratch):
    signed_in(scratch).host("chmod 500 ~/.claude")

    shown = answering(scratch, f"chmod 700 ~/.claude; {saving(login('new'))}", "yes")

    assert "the new login could not be saved: Permission denied" in shown
    (aside,) = scratch.state.glob("unsaved-claude-*")
    assert (json.loads(aside.read_text()), saved(scratch)) == (login("new"), login("old"))


FILES = {
    "claude": LOGIN,
    "console": ".claude.json",
    "copy": ".claude/backups/1",
    "codex": ".codex/auth.json",
    "gemini": ".gemini/oauth_creds.json",
    "aider": ".aider/oauth-keys.env",
}


def readable(scratch, *flags):
    script = "; ".join(
        f"if grep -qs Key ~/{path}; then echo {name}; fi" for name, path in FILES.items()
    )
    return scratch.run(script, *flags).stdout.split()


def test_a_profile_shows_its_own_agents_login_and_no_other(each_engine):
    each_engine.write({f"../{path}": '{"primaryApiKey": "dummy"}' for path in FILES.values()})

    assert readable(each_engine, *CLAUDE, "--name", "first") == ["claude", "console"]
    assert readable(each_engine, "-w", "first", "--profile", "codex", "--net", "none") == ["codex"]


def test_only_the_users_own_options_show_a_login(scratch):
    scratch.write({f"../{path}": '{"primaryApiKey": "dummy"}' for path in FILES.values()})
    both = ("--profile", "gemini", "--profile", "aider", "--net", "none")

    assert readable(scratch) == []
    assert readable(scratch, *both, "--name", "both") == ["gemini", "aider"]
    assert readable(scratch, *both, "--hide", "~/.aider") == ["gemini"]
    scratch.chimera("workspace", "export", "both", scratch.root / "it.tar.gz")
    copy = scratch.chimera("workspace", "import", scratch.root / "it.tar.gz").stdout.strip()
    assert readable(scratch, "-w", copy) == []


def merged(agent, hosts, guests):
    form = FORMATS[agent]
    return form.signed_in(hosts, form.parse(json.dumps(guests).encode()), form.credentials(hosts))


def test_only_named_fields_cross():
    program = {"type": "external_account", "credential_source": {"executable": {"command": "x"}}}
    hosts = {"access_token": "old", "id_token": "old", "own": 1}

    found = merged("gemini", hosts, {"access_token": "ya29.new", "own": 2, **program})

    assert found == {"access_token": "ya29.new", "own": 1}


@pytest.mark.parametrize(
    "new",
    [
        {"personal_access_token": "at-new"},
        {"agent_identity": "e30.e30.c2ln"},
        {"agent_identity": {"agent_private_key": "a+/=", "email": "a@b.test", "task_id": None}},
    ],
)
def test_each_of_codexs_ways_to_sign_in_is_saved(new):
    assert merged("codex", {"tokens": {"refresh_token": "old"}}, new) == new


def test_a_placeholder_never_takes_the_place_of_a_credential():
    stand_in = placeholder("K", 40).decode()
    new = {"OPENAI_API_KEY": stand_in, "tokens": {"refresh_token": "new"}}

    assert merged("codex", {"OPENAI_API_KEY": "mine"}, new) == new | {"OPENAI_API_KEY": "mine"}
    with pytest.raises(ValueError, match="access_token has the wrong form"):
        merged("gemini", {}, {"access_token": stand_in, "refresh_token": "new"})


def test_new_tokens_come_with_their_account():
    hosts, guests = login("old"), login("new")
    hosts["claudeAiOauth"] |= {"accountUuid": "a", "organizationUuid": "o"}
    guests["claudeAiOauth"] |= {"accountUuid": "b"}

    assert merged("claude", hosts, guests) == guests


def test_a_servers_token_is_renewed_but_no_server_is_added_or_moved():
    def server(url, token, expires):
        return {"serverUrl": url, "accessToken": token, "expiresAt": expires}

    hosts = {"a": server("a", "old", 1), "c": server("c", "old", 1)}
    guests = {name: server("elsewhere", "new", 2) for name in "ad"}

    found = merged("claude", login("x", mcpOAuth=hosts), login("x", mcpOAuth=guests))

    assert found["mcpOAuth"] == {**hosts, "a": server("a", "new", 2)}


@pytest.mark.parametrize(
    "token",
    ["$(id)", "a b", "a\n", "é", "a" * 20000, ["a"], {"a": 1}, True],
    ids=range(8),
)
def test_a_token_has_the_form_of_one(token):
    with pytest.raises(ValueError, match="OPENAI_API_KEY has the wrong form"):
        merged("codex", {}, {"OPENAI_API_KEY": token})


@pytest.mark.parametrize(
    "raw", [b"[]", b"[" * 100000, b"\xff", b"1" * 9000, b" " * (MAX_FILE_SIZE + 1)], ids=range(5)
)
def test_a_file_has_the_form_of_one(raw):
    with pytest.raises(ValueError, match=r"^it (is no|has over)"):
        FORMATS["codex"].parse(raw)


def test_aiders_file_gets_its_key_and_no_other_variable(scratch):
    scratch.write({"../.aider/oauth-keys.env": '# mine\nOPENROUTER_API_KEY="old"\nOWN=1\n'})
    lines = shlex.quote('OPENROUTER_API_KEY="sk-or-new"\nAIDER_LINT_CMD=x')
    script = f"echo {lines} >> ~/.aider/oauth-keys.env"

    answering(scratch, script, "yes", "--profile", "aider", "--net", "none", "--rm")

    content = (scratch.home / ".aider/oauth-keys.env").read_text()
    assert content == '# mine\nOWN=1\nOPENROUTER_API_KEY="sk-or-new"\n'
