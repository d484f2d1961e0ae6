"""What a URL names: a directory in some storage, a workspace in it, and perhaps one revision."""

from typing import NamedTuple
from urllib.parse import quote, unquote

from chimera import text
from chimera.errors import UsageError
from chimera.policy import options

SCHEMES = ("s3", "gs", "az", "file")
_EXAMPLE = "give one such as s3://bucket/folder/name, gs://..., az://... or file:///folder/name"
_MAX_LENGTH = 4096


class Address(NamedTuple):
    """A parsed URL."""

    scheme: str
    bucket: str
    """Empty for `file`."""
    directory: tuple[str, ...]
    """The workspaces of one directory share their contents."""
    name: str = ""
    """Empty if the URL names only the directory."""
    revision: int = 0
    """0 for the newest."""

    def __str__(self) -> str:
        path = quote("/".join((*self.directory, self.name)), safe="/=+,:")
        revision = f"@{self.revision}" if self.revision else ""
        return f"{self.scheme}://{self.bucket}/{path}{revision}"

    def as_directory(self) -> "Address":
        return Address(self.scheme, self.bucket, (*self.directory, *filter(None, [self.name])))


def is_url(reference: object) -> bool:
    return isinstance(reference, str) and "://" in reference


def parse(url: str, *, any_name: bool = False) -> Address:
    """With `any_name`, a last part that can be no workspace's name is taken as a directory."""
    if not is_url(url) or len(url) > _MAX_LENGTH:
        raise UsageError(f"{text.quote(str(url)[:200])} is no URL; {_EXAMPLE}")
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme not in SCHEMES:
        raise UsageError(f"workspaces cannot be kept at {text.quote(scheme)}:// URLs; {_EXAMPLE}")
    bucket, _, path = rest.partition("/")
    if scheme == "file":
        if bucket not in ("", "localhost") or not rest:
            raise UsageError("a file URL has an absolute path, as in file:///folder/name")
        bucket = ""
    elif "@" in bucket or "?" in rest:
        # The URL is not repeated, since it may hold a key.
        raise UsageError("the URL has a login or a query; credentials go in environment variables")
    elif not (bucket.isascii() and "".join(filter(str.isalnum, bucket))) or any(
        not char.isalnum() and char not in "._-" for char in bucket
    ):
        raise UsageError(f"{text.quote(bucket)} is no name of a bucket; {_EXAMPLE}")
    *above, last = (unquote(part, errors="surrogateescape") for part in path.split("/"))
    for part in (*above, last):
        if part in (".", "..") or "/" in part or not part.isprintable():
            raise UsageError(f"{text.quote(part)} cannot be part of a URL; {_EXAMPLE}")
    found = Address(scheme, bucket, tuple(filter(None, above)))
    name, at, number = last.partition("@")
    is_number = number.isascii() and number.isdigit() and 0 < int(number[:13]) < 10**12
    if options.is_name(name) and (is_number or not at):
        return found._replace(name=name, revision=int(number or 0))
    if last and not any_name:
        raise UsageError(
            f"{text.quote(last)} cannot be a workspace's name: end the URL with up to 64 letters, "
            "digits, '.', '_' and '-', starting with a letter or digit"
        )
    return found._replace(name=last).as_directory()
