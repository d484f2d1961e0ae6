"""Push and pull against a real SeaweedFS."""

import json
import os
import runpy
import signal
import sys
import textwrap
import threading
from pathlib import Path

import pytest

from integration.remote.shared import (
    CHANGES,
    WORK,
    check_that_everything_survives,
    moved,
    pull,
    push,
    refused,
    workspace,
)
from support.scratch import CHIMERA, eventually, need

pytestmark = [pytest.mark.isolated, pytest.mark.long, pytest.mark.xdist_group("s3")]

TOOLS = Path(__file__).parents[3] / "tools"
LARGE = "head -c 20M /dev/urandom > large; sha256sum large > sum"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    weed = runpy.run_path(TOOLS / "seaweedfs.py")["find"]() or need("weed")
    with runpy.run_path(TOOLS / "s3server.py")["serving"](
        weed, tmp_path_factory.mktemp("s3")
    ) as tap:
        yield tap


@pytest.fixture
def tap(server, here, there):
    server.seen.clear()
    server.before = server.after = lambda _: None
    here.env |= server.variables
    there.env |= server.variables
    return server


@pytest.fixture
def directory(tap):
    return f"s3://bucket/{os.urandom(4).hex()}"


def is_commit(request):
    return request.method == "PUT" and request.path.endswith(".revision")


def sent(tap):
    return sum(request.size for request in tap.seen)


def listed(scratch, directory):
    rows = json.loads(workspace(scratch, "list", directory, "--json").stdout)
    return [(row["name"], row["revision"]) for row in rows]


def test_a_round_trip_keeps_everything_that_apply_keeps(here, there, directory):
    def carry(original):
        assert push(here, original, f"{directory}/all").stdout == f"{directory}/all\n"
        return pull(there, f"{directory}/all", *moved(here, there))

    check_that_everything_survives(here, there, carry)


def test_a_url_can_be_listed_compared_and_run_from(here, there, directory):
    url = push(here, here.run(WORK, "--name", "fix").id, f"{directory}/").stdout.strip()

    assert url == f"{directory}/fix"
    assert listed(there, directory) == listed(there, url) == [("fix", 1)]
    assert there.diff(url, *moved(here, there)) == CHANGES
    assert there.workspaces() == []
    done = here.run("cat dir/new; echo ${AWS_SECRET_ACCESS_KEY-withheld}", "--from", url)
    assert done.stdout == "new\nwithheld\n"
    assert "pushed revision 2" in push(here, done.id, url).stderr


def test_small_files_are_packed_and_only_what_is_new_is_sent(here, tap, directory):
    original = here.run("head -c 3M /dev/urandom | split -b 8K -a 4").id
    push(here, original, f"{directory}/first")
    first = sent(tap)
    assert first > 3 << 20
    assert len(tap.seen) < 8
    assert is_commit(tap.seen[-1])

    for flag, name in (("-w", "first"), ("--from", "branch")):
        changed = here.run(f"echo {name} >> xaacd", flag, original).id
        tap.seen.clear()
        push(here, changed, f"{directory}/{name}")
        assert 0 < sent(tap) < first / 100

    tap.seen.clear()
    assert "up to date" in push(here, original, f"{directory}/first").stderr
    assert {request.method for request in tap.seen} == {"GET"}


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_push_is_invisible_and_the_next_goes_on_from_it(here, there, tap, directory, blow):
    url, original = f"{directory}/work", here.run(WORK).id
    push(here, original, url)
    here.run(LARGE, "-w", original)
    held, killed, stored = threading.Event(), threading.Event(), []

    def hold_the_last_pack(request):
        if request.method == "PUT" and request.size < 8 << 20:
            held.set()
            killed.wait()
            return 500
        return None

    tap.before, tap.after = hold_the_last_pack, lambda r: stored.append(r.method)
    pushing = here.spawn([CHIMERA, "workspace", "push", original, url])
    try:
        eventually(lambda: held.is_set() and stored.count("PUT") == 2, "two of three packs")
        pushing.send_signal(blow)
        assert pushing.wait() in (-signal.SIGKILL, 130)
    finally:
        killed.set()
    tap.before = lambda _: None

    assert listed(there, directory) == [("work", 1)]
    assert there.diff(url, *moved(here, there)) == CHANGES
    tap.seen.clear()
    push(here, original, url)
    assert 4 << 20 < sent(tap) < 5 << 20
    there.run("sha256sum -c sum", "-w", pull(there, url, *moved(here, there)))


def test_of_two_racing_pushes_one_is_told_that_it_lost(here, there, tap, directory):
    url = f"{directory}/work"
    both, turn = threading.Barrier(2, timeout=100), threading.Lock()

    def meet(request):
        # SeaweedFS makes the second of two puts at the very same moment wait for 15 s.
        if is_commit(request):
            both.wait()
            turn.acquire()

    tap.before, tap.after = meet, lambda request: turn.release() if is_commit(request) else None
    racers = {}
    for name, scratch in (("one", here), ("two", there)):
        racers[name] = scratch.spawn(
            [CHIMERA, "workspace", "push", scratch.run(f"> {name}").id, url]
        )
    said = {name: racer.communicate()[1] for name, racer in racers.items()}
    winner, loser = sorted(racers, key=lambda name: racers[name].returncode)

    assert [racers[winner].returncode, racers[loser].returncode] == [0, 1]
    assert "came first, so this one lost" in said[loser]
    assert listed(here, directory) == [("work", 1)]
    assert [line.rpartition("/")[2].split()[-1] for line in here.diff(url)] == [winner]


def test_a_damaged_object_is_named_and_can_be_mended(here, there, tap, directory):
    from obstore.store import S3Store

    url, original = (
        f"{directory}/work",
        here.run("head -c 1M /dev/urandom > f; sha256sum f > sum").id,
    )
    push(here, original, url)
    settings = {"endpoint": tap.variables["AWS_ENDPOINT_URL"], "region": "us-east-1"}
    settings |= {"access_key_id": "dummy-key", "secret_access_key": "dummy-secret"}
    store = S3Store.from_url(directory, client_options={"allow_http": True}, **settings)
    (pack,) = (each["path"] for each in store.list("_chimera").collect())
    content = bytearray(store.get(pack).bytes())
    content[len(content) // 2] ^= 1
    store.put(pack, bytes(content))

    assert f"{directory}/{pack} does not match its hash" in refused(there, "pull", url)
    assert here.run("touch ran", "--from", url, status=125).id is None
    store.delete(pack)
    assert f"{directory}/{pack} is missing" in refused(there, "pull", url)
    push(here, original, url)
    there.run("sha256sum -c sum", "-w", pull(there, url, *moved(here, there)))


def test_failures_are_retried_and_a_lost_answer_is_no_lost_race(here, there, tap, directory):
    failed = set()

    def fail_once(request):
        is_first = request not in failed
        failed.add(request)
        return 503 if is_first else None

    tap.before = lambda request: None if is_commit(request) else fail_once(request)
    tap.after = lambda request: fail_once(request) if is_commit(request) else None

    assert "pushed revision 1" in push(here, here.run(WORK).id, f"{directory}/work").stderr
    assert sum(map(is_commit, tap.seen)) == 2
    assert there.diff(f"{directory}/work", *moved(here, there)) == CHANGES


def test_wrong_keys_and_a_missing_workspace_get_one_line_each(here, directory):
    original = here.run(WORK).id
    wrong = {"AWS_SECRET_ACCESS_KEY": "wrong-dummy"}

    said = refused(here, "push", original, f"{directory}/work", env=wrong)
    assert "SignatureDoesNotMatch" in said
    assert said.count("\n") == 1
    assert "wrong-dummy" not in said
    assert "no workspace at" in refused(here, "pull", f"{directory}/work")
    assert "no keys for S3" in refused(here, "list", directory, env={"AWS_ACCESS_KEY_ID": ""})
    assert "no URL such as" in refused(
        here, "list", directory, env={"AWS_ENDPOINT_URL": "127.0.0.1"}
    )


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("AWS_ACCESS_KEY_ID", "dummy\r", "AWS_ACCESS_KEY_ID holds a line end"),
        ("AWS_SESSION_TOKEN", "dummy\n", "AWS_SESSION_TOKEN holds a line end"),
        ("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:99999", "is no URL"),
        ("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:a", "is no URL"),
        ("AWS_TOKEN", "dummy\n", "InvalidHeaderValue"),
        ("AWS_CONDITIONAL_PUT", "disabled", "conditional put is disabled"),
    ],
)
def test_a_setting_that_obstore_cannot_use_is_named(here, directory, name, value, words):
    said = push(here, here.run(WORK).id, f"{directory}/x", env={name: value}, status=1).stderr

    assert words in said.splitlines()[-1]


def test_a_fork_is_refused_and_does_not_hang(here, directory):
    code = """
        import os, sys
        from chimera import ChimeraError, Workspace
        Workspace.pull(sys.argv[1])
        if os.fork() == 0:
            try:
                Workspace.pull(sys.argv[1])
            except ChimeraError as error:
                print(error)
        else:
            os.wait()
    """
    url = push(here, here.run(WORK).id, f"{directory}/x").stdout.strip()

    done = here.call([sys.executable, "-c", textwrap.dedent(code), url])

    assert "multiprocessing's spawn" in done.stdout
