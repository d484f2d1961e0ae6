"""One directory of object storage, through obstore: retried, parallel, and with readable errors."""

from __future__ import annotations

import os
import re
import stat
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from chimera import extras, text
from chimera.errors import SetupError, WorkspaceError
from chimera.remote import google
from chimera.remote.address import Address

if TYPE_CHECKING:
    from obstore.store import ObjectStore

PARALLEL = 6
_RETRIES = {
    "max_retries": 10,
    "backoff": {"init_backoff": timedelta(seconds=0.3), "max_backoff": timedelta(seconds=8)},
}
# obstore's own 30 s would cut off a pack on a slow line.
_TIMEOUTS = {"timeout": timedelta(minutes=5), "connect_timeout": timedelta(seconds=10)}
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_ENDPOINT = re.compile(
    r"https?://(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(\d{1,5}))?(?:/[\w./~-]*)?", re.ASCII
)
# obstore panics if one of these cannot go into a header.
_IN_HEADERS = ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")
# obstore reads these from the environment only if it is given no client options at all.
_CLIENT_OPTIONS = """
    allow_http allow_invalid_certificates connect_timeout read_timeout timeout proxy_url
    proxy_ca_certificate proxy_excludes http1_only http2_only pool_idle_timeout
    pool_max_idle_per_host user_agent
""".split()
_PREFIXES = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}
_AWS_LOGINS = """
    AWS_ACCESS_KEY_ID AWS_WEB_IDENTITY_TOKEN_FILE AWS_SKIP_SIGNATURE
    AWS_CONTAINER_CREDENTIALS_RELATIVE_URI AWS_CONTAINER_CREDENTIALS_FULL_URI
""".split()
_HINTS = {
    "s3": "check the bucket, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and "
    "AWS_ENDPOINT_URL",
    "gs": "check the bucket and GOOGLE_APPLICATION_CREDENTIALS",
    "az": "check the container, AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
    "file": "check that the directory above the workspace's name is yours to use",
}

_users: list[int] = []
"""The process that has obstore's threads. In a fork of it, a request would wait for ever."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class StorageError(WorkspaceError):
    """The storage refused a request, or could not be reached."""


class ObjectMissingError(StorageError):
    """No object has that key."""


class ObjectExistsError(StorageError):
    """A write that was only to create found an object there."""


class ListedObject(NamedTuple):
    """An object as a listing shows it."""

    name: str
    size: int
    modified: float


class Bucket:
    """Reads, writes and lists objects, by keys that are relative to the address's directory."""

    def __init__(self, address: Address, *, writing: bool = False) -> None:
        extras.require("s3")
        self.address = address._replace(name="", revision=0)
        self._local = "/" + "/".join(address.directory) if address.scheme == "file" else None
        if self._local and not writing and not os.path.isdir(self._local):
            raise ObjectMissingError(
                f"there is no directory {text.show(self._local)}; check the URL"
            )
        self._store = self._attempt("open", "", lambda: _connect(address, self._local))
        self._pool = ThreadPoolExecutor(PARALLEL, "chimera-transfer")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._pool.shutdown(wait=failure is None, cancel_futures=True)

    def url(self, key: str) -> str:
        return f"{self.address}{key}"

    def each(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """In order. Only a few items are taken ahead, which is what bounds the memory."""
        pending: deque[Future[_Result]] = deque()
        for item in items:
            pending.append(self._pool.submit(work, item))
            while pending and (len(pending) > PARALLEL or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def listing(self, directory: str) -> tuple[list[ListedObject], list[str]]:
        """The objects and the directories that are directly in `directory`."""
        if self._local:
            local = os.path.join(self._local, directory)
            return self._attempt("list", directory, lambda: _list_local(local))
        found = self._request("list", directory, lambda: self._store.list_with_delimiter(directory))
        objects = [
            ListedObject(
                each["path"].rpartition("/")[2], each["size"], each["last_modified"].timestamp()
            )
            for each in found["objects"]
        ]
        return objects, [path.rpartition("/")[2] for path in found["common_prefixes"]]

    def read(self, key: str, start: int, length: int) -> memoryview:
        """Shorter than `length` if the object ends before that."""
        if self._local and not os.path.isfile(f"{self._local}/{key}"):  # A FIFO would never open.
            self._attempt("read", key, lambda: os.stat(f"{self._local}/{key}"))
            raise ObjectMissingError(f"{self.url(key)} is no file")
        get_range = partial(self._store.get_range, key, start=start, length=length)
        return memoryview(self._request("read", key, get_range))

    def size(self, key: str) -> int:
        return self._request("read", key, lambda: self._store.head(key))["size"]

    def write(self, key: str, content: bytes, *, only_new: bool = False) -> None:
        """Readers see all of it or nothing. With `only_new`, it may raise ObjectExistsError."""

        def put() -> None:
            self._store.put(
                key, content, mode="create" if only_new else "overwrite", use_multipart=False
            )
            if self._local:
                _sync(self._local, key)

        self._request("write", key, put)

    def _request(self, verb: str, key: str, call: Callable[[], _Result]) -> _Result:
        if threading.current_thread() is threading.main_thread():  # obstore is deaf to Ctrl-C.
            return self._pool.submit(self._attempt, verb, key, call).result()
        return self._attempt(verb, key, call)

    def _attempt(self, verb: str, key: str, call: Callable[[], _Result]) -> _Result:
        from obstore import exceptions

        try:
            return call()
        except BaseException as error:
            known = (exceptions.BaseError, OSError, ValueError, NotImplementedError)
            # A Rust panic is no Exception, and its class cannot be imported.
            if not isinstance(error, known) and type(error).__name__ != "PanicException":
                raise
            kind = StorageError
            if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
                kind = ObjectExistsError
            elif isinstance(error, FileNotFoundError):
                kind = ObjectMissingError
            hint = _HINTS[self.address.scheme]
            raise kind(f"cannot {verb} {self.url(key)}: {_cause(error)}; {hint}") from None


def _connect(address: Address, local: str | None) -> ObjectStore:
    from obstore import store

    if not _users:
        _users.append(os.getpid())
    if _users != [os.getpid()]:
        raise SetupError(
            "object storage cannot be reached from a fork of a process that has used it; "
            "use threads, or multiprocessing's spawn method"
        )
    if local:
        return store.LocalStore(local, mkdir=True)
    client: dict[str, Any] = dict(_TIMEOUTS)
    for option in _CLIENT_OPTIONS:
        if value := os.environ.get(f"{_PREFIXES[address.scheme]}_{option.upper()}"):
            client[option] = value
    settings: dict[str, Any] = {"client_options": client, "retry_config": _RETRIES}
    settings["prefix"] = "/".join(address.directory) or None
    given = map(os.environ.get, _ENDPOINTS.get(address.scheme, ()))
    if endpoint := next(filter(None, given), None):
        found = _ENDPOINT.fullmatch(endpoint)
        if not found or int(found[1] or 0) > 65535:
            raise SetupError(
                f"{_ENDPOINTS[address.scheme][0]} or one of its like is no URL such as "
                "https://host:9000; correct it"
            )
        settings["endpoint"] = endpoint
        client["allow_http"] = endpoint.startswith("http://")
    if address.scheme == "s3":
        _check_aws_login()
    elif address.scheme == "gs" and (provider := google.credential_provider()):
        settings["credential_provider"] = provider
    kinds: dict[str, Callable[..., ObjectStore]] = {
        "s3": store.S3Store,
        "gs": store.GCSStore,
        "az": store.AzureStore,
    }
    return kinds[address.scheme](address.bucket, **settings)


def _check_aws_login() -> None:
    for name in _IN_HEADERS:
        if not os.environ.get(name, "").isprintable():
            raise SetupError(f"{name} holds a line end or another control character; set it anew")
    # With no keys obstore takes the machine's own role, whatever these two variables ask for.
    unasked = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if (unasked or os.environ.get("AWS_PROFILE")) and not any(map(os.environ.get, _AWS_LOGINS)):
        raise SetupError(
            "there are no keys for S3; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or for a "
            'profile run `eval "$(aws configure export-credentials --format env)"`'
        )


def _list_local(directory: str) -> tuple[list[ListedObject], list[str]]:
    """obstore gives up on a directory for one name that it cannot decode, or one link in a loop."""
    try:
        names = sorted(os.listdir(directory))
    except (FileNotFoundError, NotADirectoryError):
        return [], []
    objects, inner = [], []
    for name in names:
        try:
            status = os.stat(os.path.join(directory, name))
        except OSError as error:
            leads_nowhere = os.path.islink(os.path.join(directory, name))
            if leads_nowhere or isinstance(error, FileNotFoundError):
                continue
            raise
        if stat.S_ISDIR(status.st_mode):
            inner.append(name)
        else:
            objects.append(ListedObject(name, status.st_size, status.st_mtime))
    return objects, inner


def _sync(directory: str, key: str) -> None:
    """The object and the names that lead to it, so that no revision outlasts its packs."""
    while True:
        fd = os.open(os.path.join(directory, key), os.O_RDONLY | os.O_NONBLOCK)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
        if not key:
            return
        key = os.path.dirname(key)


def _cause(error: BaseException) -> str:
    """obstore's message, without its debugging part, and without queries, which can hold a key."""
    whole = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    message = whole.partition("\n\nDebug source:")[0]
    if answer := re.search(r"<Code>([^<]*)</Code>\s*<Message>([^<]*)<", message):
        message = f"the server says {answer[1]} ({answer[2]})"
    elif system := re.search(r'kind: \w+,\s+message: "([^"]*)"', whole):
        message = system[1]
    message = re.sub(r"\?\S+", "", " ".join(message.split()))
    return text.escape(message if len(message) <= 400 else f"{message[:200]} ... {message[-200:]}")
