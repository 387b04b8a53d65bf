"""Reads a gzip file as far as it is sound, and no further than any session would need."""

import gzip
import io
import zlib
from typing import IO, Any

from replay.errors import Unreadable, cause

#: Sessions shrink 5 to 20 times. Small files may do better, and get the floor.
MAX_RATIO = 200
FLOOR_BYTES = 512 << 20


class Inflating(io.RawIOBase):
    """A gzip reader that ends early at a fault, after which `check` raises.

    Plain gzip would lose what it had read.
    """

    def __init__(self, file: IO[bytes], packed_size: int) -> None:
        self._file = gzip.GzipFile(fileobj=file)
        self._limit = max(FLOOR_BYTES, MAX_RATIO * packed_size)
        self._fault: str | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._fault and self._file.tell() > self._limit:
            self._fault = f"it inflates to over {self._limit >> 20:,} MiB"
        try:
            return 0 if self._fault else self._file.readinto1(buffer)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self._fault = cause(error)
            return 0

    def check(self) -> None:
        if self._fault:
            raise Unreadable(self._fault)
