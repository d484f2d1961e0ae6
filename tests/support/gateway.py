"""A real `chimera gateway` in a scratch host, and a client for it."""

import contextlib
import json
import subprocess

import httpx

from chimera.linux import dirfd
from support.scratch import CHIMERA, ScratchHost

TOKEN = "dummy-token-for-the-tests"


@contextlib.contextmanager
def shared_host(tmp_path_factory):
    """For a fixture that several tests share."""
    directory = tmp_path_factory.mktemp("w")
    made = ScratchHost(directory / "fs")
    with made.cleanup:
        yield made
    with dirfd.DirCache(bytes(directory)) as top:
        dirfd.remove_tree(*top.locate(b"/fs"))


class Gateway:
    """With `token=None` it makes its own. `log` is what it says, in a file."""

    def __init__(self, scratch, *flags, token=TOKEN, prefix=(), env=None, **options):
        self.scratch, self.token = scratch, token
        env = {**scratch.env, **({"CHIMERA_TOKEN": token} if token else {}), **(env or {})}
        self.log = scratch.root / f"log{len(list(scratch.root.glob('log*')))}"
        with self.log.open("w") as log:
            words = [*prefix, CHIMERA, "gateway", *map(str, flags)]
            self.process = scratch.spawn(words, env=env, **{"stderr": log, **options})
        scratch.cleanup.callback(self.stop)
        self.address = self.process.stdout.readline().strip()
        assert self.address, self.log.read_text()
        self.http = scratch.cleanup.enter_context(self.client(token))

    def client(self, token):
        is_unix = self.address.startswith("/")
        return httpx.Client(
            base_url="http://localhost" if is_unix else self.address,
            transport=httpx.HTTPTransport(uds=self.address if is_unix else None, verify=False),
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=120,
        )

    def stop(self):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        assert "Traceback" not in self.log.read_text(), self.log.read_text()
        return self.process.returncode

    def call(self, method, path, body=None, *, status=200, **options):
        if body is not None:
            options["content"] = json.dumps(body)
        reply = self.http.request(method, path, **options)
        assert reply.status_code == status, reply.text
        is_json = reply.headers.get("content-type") == "application/json"
        return reply.json() if is_json else reply.content

    def create(self, **options):
        return Box(self, self.call("POST", "/api/sandboxes", options, status=201)["id"])

    def refusal(self, status, **options):
        return self.call("POST", "/api/sandboxes", options, status=status)["error"]

    def running(self):
        return [each["id"] for each in self.call("GET", "/api/sandboxes")]

    def clear(self):
        for each in self.call("GET", "/api/workspaces"):
            self.call("DELETE", f"/api/workspaces/{each['id']}", status=204)


class Box:
    def __init__(self, gateway, id):
        self.gateway, self.id, self.path = gateway, id, f"/api/sandboxes/{id}"

    def call(self, method, route="", body=None, **options):
        return self.gateway.call(method, self.path + route, body, **options)

    def exec(self, command, **options):
        return self.call("POST", "/exec", {"command": command, **options})

    def run(self, command, **options):
        """What a command that must succeed prints."""
        done = self.exec(command, **options)
        assert done["status"] == 0, done
        return done["stdout"]

    @contextlib.contextmanager
    def lines(self, method, route, body=None):
        with self.gateway.http.stream(method, self.path + route, json=body) as reply:
            assert reply.status_code == 200, reply.read()
            yield map(json.loads, reply.iter_lines())

    def stream(self, command, **options):
        return self.lines("POST", "/exec", {"command": command, "stream": True, **options})

    def diff(self):
        project = f"{self.gateway.scratch.project}/"
        changes = self.call("GET", "/diff")
        return [f"{each['kind']} {each['path'].removeprefix(project)}" for each in changes]
