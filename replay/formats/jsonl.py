"""JSON Lines as they are found on disk: torn, fused, or with odd fields."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any, Generic, TypeVar

import msgspec

from replay.errors import Unreadable

T = TypeVar("T")
BLOCK_BYTES = 1 << 20
MAX_LINE_BYTES = 256 << 20
MAX_FALSE_STARTS = 100
MAX_ODD_FIELDS = 1000

_ENTRY_START = re.compile(r'\{\s*"type"\s*:')
_PADDING = re.compile(r"[\s\0\ufeff\x1a]*")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_ODD_FIELD = re.compile(r" - at `\$(\S+)`$")


class Parser(Generic[T]):
    def __init__(self, shape: type[T]) -> None:
        self._decoder = msgspec.json.Decoder(shape, strict=False)

    def blocks(self, file: IO[bytes], torn: list[int]) -> Iterator[list[T]]:
        """The file's entries, a block at a time. Numbers of torn lines are added to `torn`."""
        line, previous = 1, b""
        while block := file.read(BLOCK_BYTES):
            line += len(io.BytesIO(previous).readlines())  # several times as fast as `count`
            if len(block) == BLOCK_BYTES:
                block += file.readline(MAX_LINE_BYTES)
                if len(block) == BLOCK_BYTES + MAX_LINE_BYTES:
                    number = line + block.count(b"\n")
                    raise Unreadable(f"line {number} is longer than {MAX_LINE_BYTES >> 20} MiB")
            try:
                entries = self._decoder.decode_lines(block)
            except (ValueError, RecursionError):
                entries = list(self._line_by_line(block, line, torn))
            yield entries
            previous = block

    def one(self, data: bytes | str | msgspec.Raw) -> T | None:
        try:
            return self._decoder.decode(data)
        except (ValueError, RecursionError):
            text = data if isinstance(data, str) else bytes(data).decode(errors="replace")
            return next(filter(None, map(self.from_value, _whole_objects(text))), None)

    def _line_by_line(self, block: bytes, first: int, torn: list[int]) -> Iterator[T]:
        for number, line in enumerate(block.split(b"\n"), first):
            try:
                yield self._decoder.decode(line)
            except (ValueError, RecursionError):
                found = [self.from_value(o) for o in _whole_objects(line.decode(errors="replace"))]
                yield from filter(None, found)
                if None in found:
                    torn.append(number)

    def from_value(self, entry: Any) -> T | None:
        """Decodes a parsed JSON value, dropping each field that fails validation, or gives None."""
        for _ in range(MAX_ODD_FIELDS if entry is not None else 0):
            try:
                text = json.dumps(entry, ensure_ascii=False, separators=(",", ":"))
                return self._decoder.decode(_LONE_SURROGATE.sub("\ufffd", text))
            except msgspec.ValidationError as objection:
                if not (path := _ODD_FIELD.search(str(objection))):
                    break
                _remove(entry, re.findall(r"\w+", path[1]))
            except (ValueError, RecursionError):
                break
        return None


def _remove(value: Any, path: list[str]) -> None:
    step = int(path[0]) if isinstance(value, list) else path[0]
    if len(path) == 1:
        del value[step]
    else:
        _remove(value[step], path[1:])


def _whole_objects(line: str) -> Iterator[Any]:
    """Each whole entry on a line, and None for each stretch that is not one."""
    decoder = json.JSONDecoder(parse_constant=lambda _: None)
    at, false_starts, after_tear = _skip_padding(line, 0), 0, False
    while at < len(line) and false_starts < MAX_FALSE_STARTS:
        try:
            value, end = decoder.raw_decode(line, at)
            end = _skip_padding(line, end)
            # An object inside a torn entry is followed by a comma or a bracket.
            whole = isinstance(value, dict) and not (after_tear and line[end : end + 1].strip("{"))
        except (ValueError, RecursionError):
            value, end, whole = None, at + 1, False
            false_starts += 1
        yield value if whole else None
        after_tear = not whole
        if after_tear:
            start = _ENTRY_START.search(line, end)
            end = start.start() if start else len(line)
        at = end


def _skip_padding(line: str, at: int) -> int:
    padding = _PADDING.match(line, at)
    return padding.end() if padding else at
