"""The page, in Chromium. The tests' network has no way out, so all of this is offline."""

import os
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from support.gateway import TOKEN
from support.scratch import CHIMERA, eventually, need, python

pytestmark = [pytest.mark.isolated, pytest.mark.long]
expect.set_options(timeout=90_000)

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=need("chromium"))
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.set_default_timeout(90_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
    page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
    yield page
    page.close()
    assert not faults


def visit(page, gateway, workspace):
    page.goto(f"{gateway.address}/#workspace={workspace}&token={TOKEN}")
    expect(page.locator("#counts")).to_contain_text("ticked")


def row(page, path):
    return page.get_by_role("treeitem").and_(page.get_by_title(path, exact=True))


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def answer(page, button):
    page.get_by_role("dialog").get_by_role("button", name=button).click()


def test_a_review_by_keyboard_alone(page, gateway):
    scratch, lines = gateway.scratch, "".join(f"line {number}\n" for number in range(9))
    scratch.write({"both": "base\n", "code.py": "x = 1\n", "merged": lines, "old": "moves\n"})
    script = "echo guest | tee both .envrc left; echo 'def f(): pass' > code.py; mv old new"
    workspace = scratch.run(f"{script}; sed -i s/0/guest/ merged").id
    scratch.write({"both": "host\n", "merged": lines.replace("8", "host")})
    visit(page, gateway, workspace)
    diff = page.locator("#diff")
    expect(page.locator("#counts")).to_have_text("4 of 6 ticked")
    expect(row(page, ".envrc")).to_contain_text("risky")
    expect(diff).to_contain_text("Risky:")

    press(page, "n")
    expect(diff).to_contain_text("Conflict:")
    press(page, "Space j")
    expect(diff.locator(".added .keyword").first).to_have_text("def")
    expect(diff.locator(".removed code")).to_have_text("x = 1")
    press(page, "End")
    expect(diff.get_by_role("heading")).to_have_text("old → new")
    press(page, "/ l e f Enter Space")
    expect(page.get_by_role("treeitem")).to_have_count(2)
    expect(row(page, "left")).not_to_be_checked()

    press(page, "a")
    expect(page.get_by_role("dialog")).to_contain_text("overwrite work done on the hostboth")
    press(page, "Enter")  # With a conflict among them, this cancels.
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert (scratch.project / "both").read_text() == "host\n"
    press(page, "a Tab Enter")
    expect(page.locator("#counts")).to_have_text("0 of 2 ticked")
    assert sorted(os.listdir(scratch.project)) == ["both", "code.py", "merged", "new"]
    assert (scratch.project / "both").read_text() == "guest\n"
    assert (scratch.project / "merged").read_text() == lines.replace("0", "guest").replace(
        "8", "host"
    )

    page.get_by_role("button", name="Undo apply").press("Enter")
    press(page, "Enter")
    expect(page.locator("#counts")).to_contain_text("of 6")
    assert (scratch.project / "both").read_text() == "host\n"
    page.get_by_role("button", name="Discard").press("Enter")
    press(page, "Tab Enter")
    expect(page.get_by_text("No workspaces yet")).to_be_visible()
    expect(page.locator("#toast")).to_have_text(f"Discarded {workspace}.")
    assert scratch.workspaces() == []


def test_a_ticked_conflict_overwrites_only_what_was_shown(page, gateway):
    scratch = gateway.scratch
    scratch.write({"both": "base\n", "folder/old": "old\n"})
    workspace = scratch.run("echo guest > both; rm -r folder").id
    scratch.write({"both": "host\n", "folder/new": "mine\n"})
    visit(page, gateway, workspace)
    dialog = page.get_by_role("dialog")

    def confirm(names):
        for path in ("both", "folder"):
            row(page, path).locator(".tick").click()
        page.locator("#apply").click()
        expect(dialog).to_contain_text(f"version of these files goes{names}These are deleted")
        answer(page, "Apply")

    scratch.write({"folder/later": "mine\n"})
    before = scratch.snapshot()
    confirm("both folder/new ")
    expect(dialog).to_contain_text("not as it was reviewed")
    assert scratch.snapshot() == before
    answer(page, "Close")
    expect(page.locator("#counts")).to_have_text("0 of 2 ticked")

    confirm("both folder/later folder/new ")
    expect(page.locator("#toast")).to_contain_text("Applied 2 changes")
    assert scratch.host("ls; cat both").stdout == "both\nguest\n"


def test_commits_are_listed_and_arrive_without_what_is_unticked(page, gateway):
    scratch = gateway.scratch
    scratch.host("git init -qb main; git commit -q --allow-empty -m first")
    work = "git switch -qc '<b>'; echo x | tee wanted unwanted; git add -A"
    workspace = scratch.run(f"{work}; git commit -qm '{MARKUP}'; git config alias.x '!true'").id
    visit(page, gateway, workspace)

    expect(row(page, ".git/config")).not_to_be_checked()
    row(page, ".git").get_by_text("1 commit on <b>").click()
    expect(page.locator("#diff")).to_contain_text(MARKUP)
    expect(page.locator("#diff")).to_contain_text("apply switches from main to <b>")
    row(page, "unwanted").locator(".tick").click()
    page.locator("#apply").click()
    expect(page.get_by_role("dialog")).to_contain_text("left out of the commitsunwanted")
    answer(page, "Apply")

    expect(page.locator("#toast")).to_contain_text("Applied 2 changes")
    assert scratch.host("git show --format=%s --name-only").stdout == f"{MARKUP}\n\nwanted\n"
    assert scratch.host("git status -s; git log --all -- unwanted").stdout == ""
    assert "alias" not in (scratch.project / ".git/config").read_text()


def test_a_commit_that_was_not_shown_is_not_applied(gateway, box):
    gateway.scratch.host("git init -qb main; git commit -q --allow-empty -m first")
    box.run("git branch seen")
    listing = gateway.call("GET", f"/page/{box.id}/changes")
    box.run("git update-ref refs/heads/unseen $(git commit-tree -m unseen HEAD^{tree})")
    picks = {"revision": listing["revision"], "picked": list(range(len(listing["items"])))}

    reply = gateway.http.post(f"/page/{box.id}/apply", json=picks)

    assert "changed in the sandbox" in reply.json()["error"]
    assert gateway.scratch.host("git branch").stdout == "* main\n"


def test_only_what_was_shown_is_applied(page, gateway, box):
    box.run("git init -q; echo seen > file; mkdir folder; echo x | tee folder/a folder/.envrc")
    visit(page, gateway, box.id)
    expect(row(page, ".git")).to_be_checked()
    for _ in range(2):
        row(page, "folder").locator(".tick").click()
    expect(row(page, "folder/a")).to_be_checked()
    expect(row(page, "folder/.envrc")).not_to_be_checked()

    box.run("touch -r file /tmp/time; echo evil > file; touch -r /tmp/time file")
    expect(page.locator("#stale")).to_be_visible()
    page.locator("#apply").click()
    answer(page, "Apply")
    expect(page.get_by_role("dialog")).to_contain_text("file changed in the sandbox")
    assert os.listdir(gateway.scratch.project) == []
    answer(page, "Close")
    expect(page.locator("#stale")).to_be_hidden()

    box.run("touch folder/later")
    page.locator("#apply").click()
    answer(page, "Apply")
    expect(page.locator("#toast")).to_contain_text(f"changes. Sandbox {box.id} was stopped for")
    assert gateway.scratch.host("git status -suall").stdout == "?? file\n?? folder/a\n"


def test_what_lies_outside_the_project_starts_unticked(page, gateway):
    scratch = gateway.scratch
    script = """
        mkdir -p node_modules ~/.cache ~/.npm
        echo x | tee a node_modules/m ~/notes ~/.cache/{1,2,x.log} ~/.npm/only
    """
    workspace = scratch.run(script).id
    visit(page, gateway, workspace)
    expect(page.locator("#counts")).to_have_text("2 of 6 ticked")
    expect(row(page, "~/.npm/only")).to_contain_text("risky")
    for _ in range(2):
        page.get_by_role("treeitem").filter(has_text="dependencies").locator(".tick").click()
    expect(page.locator("#counts")).to_have_text("2 of 6 ticked")

    row(page, "~/notes").locator(".tick").click()
    page.locator("#apply").click()
    expect(page.get_by_role("dialog")).to_contain_text("keeps 3 changes outside the project")
    expect(page.get_by_role("dialog")).to_contain_text("lie outside the project~/notes")
    answer(page, "Apply")

    expect(page.locator("#counts")).to_have_text("0 of 3 ticked")
    assert not (scratch.home / ".cache").exists()
    (scratch.home / "notes").unlink()


def test_what_a_guest_wrote_stays_text(page, gateway):
    name, content = f"{MARKUP}\u202e\n\udcff.html", f"</code>{MARKUP}\u202e\x1b[2J\udcff"
    script = 'printf %s "$1" > "$0"'
    gateway.scratch.chimera("run", "sh", "-c", script, name, content)
    visit(page, gateway, *gateway.scratch.workspaces())
    shown = rf"{MARKUP}\xe2\x80\xae\n\xff.html"
    expect(row(page, shown)).to_contain_text(shown)
    expect(page.locator(".added code")).to_have_text(rf"</code>{MARKUP}\xe2\x80\xae\x1b[2J\xff")
    for place in ("#origin", "#workspaces", "#events"):
        expect(page.locator(place)).to_contain_text(shown)
    page.get_by_label("Command").fill("cat ./*.html")
    press(page, "Enter")
    expect(page.locator(".stdout")).to_contain_text(rf"</code>{MARKUP}\xe2\x80\xae\x1b[2J")
    assert page.locator("img").count() == 1
    page.locator("#apply").click()
    answer(page, "Apply")
    expect(page.locator("#diff")).to_contain_text("No changes")
    assert os.listdir(gateway.scratch.project) == [name]


def test_the_gate_the_console_events_and_themes(page, gateway):
    page.goto(gateway.address)
    for token in ("a-wrong-token", TOKEN):
        page.get_by_label("token").fill(token)
        press(page, "Enter")
        expect(
            page.get_by_text("No workspaces yet" if token == TOKEN else "not the")
        ).to_be_visible()
    assert TOKEN not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    assert page.context.cookies() == []

    page.get_by_role("button", name="New sandbox").click()
    expect(page.get_by_label("Command")).to_be_focused()
    outputs, kill = page.get_by_role("log"), page.get_by_role("button", name="Kill")
    for line in ("mkdir inner", "cd inner", "touch made; seq 200000; exit 3"):
        page.get_by_label("Command").fill(line)
        press(page, "Enter")
        expect(kill).to_be_hidden()
    expect(outputs).to_contain_text("200000\nexit status 3")
    assert len(outputs.text_content()) < 300_000
    expect(row(page, "inner/made")).to_be_visible()
    page.get_by_label("Command").fill("echo up; unshare -U true; sleep 100")
    press(page, "Enter Escape e")
    expect(page.locator("#events")).to_contain_text("deniedcall unshare")
    press(page, "c Control+c")
    expect(outputs).to_contain_text("killed")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#state")).to_have_text("kept")

    body, light, dark = page.locator("body"), "rgb(255, 255, 255)", "rgb(20, 22, 27)"
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    page.get_by_role("button", name="Theme").click()
    expect(body).to_have_css("background-color", light)

    page.get_by_role("link", name="API").click()
    trial = page.locator("details", has_text="Create Sandbox")
    trial.locator("summary").click()
    expect(trial).to_contain_text("deny_host")
    trial.get_by_role("button", name="Send").click()
    expect(trial.get_by_role("status")).to_contain_text("201 Created")
    assert len(gateway.running()) == 1


def test_fifty_thousand_changes_make_only_a_screenful_of_rows(page, gateway):
    code = """
        import os
        for number in range(50_000):
            os.mknod(f"f{number:05}")"""
    visit(page, gateway, gateway.scratch.run(python(code)).id)
    expect(page.locator("#counts")).to_have_text("50,000 of 50,000 ticked")
    press(page, "Home Space End Space")
    expect(row(page, "f49999")).to_be_in_viewport()
    expect(page.locator("#diff h2")).to_have_text("f49999")
    expect(page.locator("#apply")).to_have_text("Apply 1 change")
    assert page.locator("*").count() < 500
    page.get_by_label("Filter").fill("f4321")
    expect(page.get_by_role("treeitem")).to_have_count(11)


def test_review_web_opens_a_browser_without_showing_it_the_token(page, scratch):
    scratch.write({"secret": "dummy-secret"})
    workspace = scratch.run("echo made > file", "--hide", "secret").id
    scratch.run("touch newer")
    opener, opened = scratch.root / "browser", scratch.root / "opened"
    opener.write_text(f'#!/bin/sh\necho "$@" > {opened}.new; mv {opened}.new {opened}\n')
    opener.chmod(0o755)
    words = [CHIMERA, "workspace", "review", "--web", workspace]
    review = scratch.spawn(words, env={**scratch.env, "BROWSER": str(opener)})
    token = review.stderr.readline().split()[-1]
    eventually(opened.exists)
    assert token not in opened.read_text()
    assert opened.read_text().startswith(f"file://{scratch.state}/")

    page.goto(opened.read_text())
    expect(page.locator(".added code")).to_have_text("made")
    assert token not in page.url
    expect(page.get_by_role("button", name="New sandbox")).to_be_hidden()
    page.get_by_label("Command").fill("cat file secret")
    press(page, "Enter")
    expect(page.get_by_role("log")).to_contain_text("exit status 1")
    expect(page.locator(".stdout")).to_have_text("made")
    review.send_signal(signal.SIGINT)
    expect(page.get_by_text("The gateway has stopped")).to_be_visible()
    assert review.wait(60) == 0
    assert list(scratch.state.glob("gateways/*")) == []


def test_a_highlighter_whose_time_is_up_costs_only_the_colours():
    from chimera.gateway.highlight import Highlighter

    highlighter = Highlighter()
    try:
        assert highlighter.spans("a.py", "pass")[0][0] == ["keyword", 4]
        highlighter._worker.send_signal(signal.SIGALRM)  # as its own alarm would
        assert highlighter.spans("a.py", "pass") == []
        assert highlighter.spans("a.py", "pass")[0][0] == ["keyword", 4]
    finally:
        highlighter.close()
