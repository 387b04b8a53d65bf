"""Object storage, through pyarrow's file systems and their standard settings."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import fs

from replay.errors import ReplayError, TryLater, UsageError

_URL = re.compile(r"(?P<root>[^:]+://[^/?]*)(?P<key>[^?]*)(?P<query>.*)", re.DOTALL)
_PASSING = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|curlCode|timed? ?out",
    re.IGNORECASE,
)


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
    base, mark, query = url.partition("?")
    for item in found:
        if item.is_file:
            below = item.path.removeprefix(path).replace("?", "\0")  # `?` would start the query
            yield f"{base.rstrip('/')}{below}{mark}{query}", f"{item.size}:{item.mtime_ns}"


@contextmanager
def open_object(url: str) -> Iterator[IO[bytes]]:
    with _reaching(url):
        system, path = _locate(url)
        with system.open_input_file(path) as file:
            yield file


def put(source: Path, url: str) -> None:
    """An object appears only when its upload is complete."""
    with _reaching(url), source.open("rb") as file:
        system, path = _locate(url)
        with system.open_output_stream(path, compression=None) as target:
            shutil.copyfileobj(file, target)


def _locate(url: str) -> tuple[Any, str]:
    parts = _URL.fullmatch(url)
    if not parts:
        raise UsageError(f"{url}: not a URL")
    system, bucket = _file_system(parts["root"] + "/" + parts["query"])
    return system, bucket.rstrip("/") + parts["key"].rstrip("/").replace("\0", "?")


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
