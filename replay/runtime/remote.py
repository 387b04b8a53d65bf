"""Object storage, through pyarrow's file systems and their standard settings."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import fs

from replay.errors import ReplayError, TryLater, UsageError

_URL = re.compile(r"(?P<root>[^:]+://[^/?]*)(?P<key>[^?]*)(?P<query>.*)", re.DOTALL)
#: pyarrow raises a bare `OSError`, so only the text tells a failure that may pass.
_PASSING = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|curlCode"  # S3
    r"|Status\(UNAVAILABLE"  # GCS
    r"|Fail to get a new connection|ServerBusy"  # Azure
    r"|timed? ?out",
    re.IGNORECASE,
)
#: GCS's client would retry for 15 minutes, in silence.
_GCS_RETRY = "retry_limit_seconds=60"


def walk(url: str) -> Iterator[tuple[str, str]]:
    """The URL and stamp of every object at or below `url`."""
    with _reaching(url):
        system, path = _locate(url)
        top = system.get_file_info(path)
        if top.type == fs.FileType.NotFound:
            raise UsageError(f"{url}: no such object or prefix")
        found = (
            [top] if top.is_file else system.get_file_info(fs.FileSelector(path, recursive=True))
        )
    for item in found:
        if item.is_file:
            name = item.path.removeprefix(path).replace("?", "\0")  # `?` would start the query
            yield (
                below(url, name.removeprefix("/")) if name else url,
                f"{item.size}:{item.mtime_ns}",
            )


@contextmanager
def open_object(url: str) -> Iterator[IO[bytes]]:
    with _reaching(url):
        system, path = _locate(url)
        with system.open_input_file(path) as file:
            yield file


def is_folder(url: str) -> bool:
    """Whether the URL names a prefix: by its last slash, or by what is there."""
    if url.partition("?")[0].endswith("/"):
        return True
    with suppress(OSError):  # it may be a bucket that we can only write to
        system, path = _locate(url)
        return bool(system.get_file_info(path).type == fs.FileType.Directory)
    return False


def below(url: str, name: str) -> str:
    base, mark, query = url.partition("?")
    return f"{base.rstrip('/')}/{name}{mark}{query}"


def put(source: Path, url: str) -> None:
    """Copies a file to `url`, where it appears whole or not at all.

    Closing a stream publishes what it has had so far, so the copy is one call that no signal
    breaks into. Other stores than S3 and GCS show a file while it is written.
    """
    with _reaching(url):
        system, path = _locate(url)
        draft = path if system.type_name in ("s3", "gcs") else f"{path}.{os.urandom(4).hex()}.tmp"
        fs.copy_files(str(source), draft, fs.LocalFileSystem(), system, use_threads=False)
        if draft != path:
            system.move(draft, path)


def _locate(url: str) -> tuple[Any, str]:
    """The URL's file system, and its path there."""
    parts = _URL.fullmatch(url)
    if not parts:
        raise UsageError(f"{url}: not a URL")
    query = parts["query"]
    if url.startswith(("gs:", "gcs:")) and "retry_limit_seconds=" not in query:
        query += ("&" if query else "?") + _GCS_RETRY
    system, bucket = _file_system(parts["root"] + "/" + query)
    # An Azure account has no bucket: its container is the key's first part, with no slash before.
    key = parts["key"] if bucket else parts["key"].removeprefix("/")
    return system, bucket.rstrip("/") + key.rstrip("/").replace("\0", "?")


@cache
def _file_system(bucket_url: str) -> tuple[Any, str]:
    try:
        system, bucket = fs.FileSystem.from_uri(bucket_url)
    except (pa.ArrowInvalid, ImportError) as error:
        raise UsageError(f"{bucket_url}: {error}") from None
    return system, bucket


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise (TryLater if _PASSING.search(str(error)) else ReplayError)(
            f"{url}: {error}"
        ) from None
