"""Reads what was said in a file, to title or search its sessions. None of it is stored."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

import re2

from replay.errors import ReplayError
from replay.formats import recording
from replay.formats.jsonl import MAX_LINE_BYTES, Parser
from replay.formats.session import Entry, milliseconds
from replay.model.identity import session_key, trace_id
from replay.privacy.gate import Gate
from replay.sources.discovery import JOURNAL_SUFFIX, Source, size_of
from replay.sources.files import open_source
from replay.sources.inflating import Inflating
from replay.sources.puller import text_of
from replay.sources.recording import as_entry

BLOCK_BYTES = 1 << 20
#: Redaction sees this much before a match, so that it knows a secret by what leads up to it.
LEAD_IN = 3000
LINE = 300
_ENTRIES = Parser(Entry)
_NAMES = re2.compile(rb'"type"\s*:\s*"(?:session_info|title|title_change)"')
_HEADER = rb'"type"\s*:\s*"session"'


def titles(gate: Gate, source: Source) -> dict[str, str]:
    """Each session's latest name, or else its own first prompt."""
    names, prompts, began = dict[str, str](), dict[str, str](), dict[str, int]()

    def still_wanted() -> Any:
        return _NAMES if len(source.traces) == 1 == len(prompts) else None

    with suppress(OSError, ReplayError):
        if source.form == "bundle":
            return {trace: gate(text) for trace, text in _bundled_titles(source)}
        for trace, entry in _entries(source, still_wanted):
            time, message = milliseconds(entry.timestamp) or 0, entry.message
            began.setdefault(trace, time if entry.type == "session" else 0)
            if name := _name_in(entry):
                names[trace] = name
            is_own = not time or time >= began[trace]
            if message and message.role == "user" and is_own and (text := text_of(message)):
                prompts.setdefault(trace, text)
    return {trace: gate(text) for trace, text in (prompts | names).items()}


def _name_in(entry: Entry) -> str | None:
    return entry.title or (entry.name if entry.type == "session_info" else None)


def matches(gate: Gate, needle: str, source: Source) -> dict[str, str]:
    """For each session that has it in any letter case, the first such line, redacted."""
    found: dict[str, str] = {}
    pattern = re.compile(re.escape(needle), re.IGNORECASE)
    with suppress(OSError, ReplayError):
        for trace, text in (
            _bundled_texts(source, needle) if source.form == "bundle" else _texts(source, needle)
        ):
            if trace not in found and (line := _matching_line(gate, pattern, text)):
                found[trace] = line
                if len(found) == len(source.traces):
                    break
    return found


def _matching_line(gate: Gate, pattern: re.Pattern[str], text: str) -> str | None:
    """The first line of the text that matches after redaction.

    What redaction hides is not found, or a search could spell a secret out.
    """
    at = 0
    while hit := pattern.search(text, at):
        seen = gate(text[max(hit.start() - LEAD_IN, 0) : hit.start() + 3 * LEAD_IN])
        # The start may have been cut out of a secret.
        if shown := pattern.search(seen, LINE if hit.start() > LEAD_IN else 0):
            first = max(seen.rfind("\n", 0, shown.start()) + 1, shown.start() - LINE // 4)
            end = (seen + "\n").find("\n", shown.end())
            return seen[first : min(end, max(first + LINE, shown.end()))].strip()
        at = hit.start() + LINE
    return None


def _texts(source: Source, needle: str) -> Iterator[tuple[str, str]]:
    as_written = b"(?i)" + "".join(map(_spellings, needle)).encode(errors="replace")
    sieve = re2.compile(as_written + (b"|" + _HEADER) * (len(source.traces) > 1))
    for trace, entry in _entries(source, lambda: sieve):
        if name := _name_in(entry):
            yield trace, name
        if not (message := entry.message):
            continue
        texts = [text_of(message), message.error_message, message.command, message.output]
        for block in message.content if isinstance(message.content, tuple) else ():
            if block.type == "toolCall":
                with suppress(ValueError, RecursionError):
                    texts += _strings_in(json.loads(block.text or bytes(block.arguments)))
        yield from ((trace, text) for text in texts if isinstance(text, str) and text)


def _spellings(character: str) -> str:
    """A pattern for one character, in either case and in each way that JSON may write it."""
    if character.isascii() and (character.isalnum() or character in " _-."):
        return str(re2.escape(character))
    cases = {c for c in (character, character.lower(), character.upper()) if len(c) == 1}
    forms = {
        character,
        f"\\u{ord(character):04x}",
        f"\\{character}",
        *(json.dumps(c)[1:-1] for c in cases),
    }
    return f"(?:{'|'.join(map(re2.escape, sorted(forms)))})"


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)
    elif isinstance(value, str):
        yield value


def _entries(source: Source, sieve: Callable[[], Any]) -> Iterator[tuple[str, Entry]]:
    """A file's entries, each with its session's trace id.

    Of a session file, only the lines that the sieve matches are decoded, if there is one.
    """
    trace = source.traces[0]
    with open_source(source.path) as file:
        if source.form == "recording":
            is_open = source.path.endswith(JOURNAL_SUFFIX)
            events = (
                recording.journal_events(file, []) if is_open else recording.sealed_events(file)
            )
            for event in events:
                yield (
                    trace,
                    as_entry(event, recording.PAYLOAD.one(event.data) or recording.Payload()),
                )
            return
        for line in _lines(_inflated(file, source), sieve):
            for entry in _entries_in(line):
                if entry.type == "session" and entry.id and len(source.traces) > 1:
                    trace = trace_id(session_key(entry.id, entry.cwd))
                yield trace, entry


def _entries_in(line: bytes) -> Iterator[Entry]:
    return (entry for entries in _ENTRIES.blocks(io.BytesIO(line), []) for entry in entries)


def _inflated(file: Any, source: Source) -> IO[bytes]:
    is_gzip = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    raw = Inflating(file, size_of(source.stamp)) if is_gzip else file
    return raw if isinstance(raw, io.BufferedReader) else io.BufferedReader(raw)


def _lines(file: IO[bytes], sieve: Callable[[], Any]) -> Iterator[bytes]:
    while block := file.read(BLOCK_BYTES) + file.readline(MAX_LINE_BYTES):
        at = 0
        while at < len(block):
            if pattern := sieve():
                if not (hit := pattern.search(block, at)):
                    break
                at = max(block.rfind(b"\n", 0, hit.start()) + 1, at)
            end = block.find(b"\n", at) + 1 or len(block)
            yield block[at:end]
            at = end


def _bundled_titles(source: Source) -> Iterator[tuple[str, str]]:
    import polars as pl

    for part in _parts(source):
        roots = part.filter(kind="session").select("trace_id", pl.coalesce("session_name", "input"))
        yield from roots.drop_nulls().iter_rows()


def _bundled_texts(source: Source, needle: str) -> Iterator[tuple[str, str]]:
    for part in _parts(source):
        said = ["session_name", "input", "output", "error"]
        texts = part.unpivot(said, index=["trace_id", "kind"]).drop_nulls()
        sieved = texts.filter(texts["value"].str.contains("(?i)" + _loosely(needle)))
        for trace, kind, column, text in sieved.iter_rows():
            strings = [text]
            with suppress(ValueError, RecursionError):
                strings = (
                    [*_strings_in(json.loads(text))]
                    if (kind, column) == ("tool", "input")
                    else strings
                )
            yield from ((trace, string) for string in strings)


def _loosely(needle: str) -> str:
    """The needle's longest word, which JSON writes as it is."""
    return max(re.findall(r"[A-Za-z0-9]+", needle), key=len, default="")


def _parts(source: Source) -> Iterator[Any]:
    from replay.formats.bundle import Bundle

    with open_source(source.path) as file:
        if (bundle := Bundle(file)).manifest and bundle.manifest.content:
            yield from bundle.parts()
