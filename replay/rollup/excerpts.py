"""Text for a list of sessions, read from their files as it is asked for."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

from replay.errors import UsageError
from replay.job import Job
from replay.privacy.gate import Gate
from replay.rollup.fields import Row
from replay.sources import said
from replay.sources.discovery import Source, size_of

CHUNK_BYTES = 32 << 20
MAX_NEEDLE, MAX_TITLE = 500, 200
Reading = Callable[[Source], dict[str, str]]


def matching(job: Job, rows: list[Row], needle: str, without_text: set[str]) -> list[Row]:
    """The rows of the sessions that have the needle, or whose subagents do, with the `match`."""
    if not 0 < len(needle) <= MAX_NEEDLE:
        raise UsageError(f"--grep takes 1 to {MAX_NEEDLE} characters")
    traces = {trace for row in rows for trace in row["traces"]}
    found = _read(job, traces, partial(said.matches, Gate.of(job.config), needle), without_text)
    lines = ((row, next(filter(None, map(found.get, row["traces"])), None)) for row in rows)
    return [row | {"match": line} for row, line in lines if line]


def add_titles(job: Job, rows: list[Row], without_text: set[str]) -> None:
    found = titles(job, {row["trace_id"] for row in rows}, without_text)
    for row in rows:
        row["title"] = found.get(row["trace_id"])


def titles(job: Job, traces: set[str], without_text: set[str]) -> dict[str, str]:
    found = _read(job, traces, partial(said.titles, Gate.of(job.config)), without_text)
    return {trace: " ".join(title.split())[:MAX_TITLE] for trace, title in found.items()}


def sources_of(job: Job, traces: Collection[str]) -> list[Source]:
    """The files that are still there, and hold one of these sessions."""
    return [file for file in job.store.sources() if any(trace in traces for trace in file.traces)]


def _read(job: Job, traces: set[str], reading: Reading, without_text: set[str]) -> dict[str, str]:
    """Applies `reading` to these sessions' files, and notes which have none.

    A recording is slow to read, and only needed for a session that has no file.
    """
    sources = sources_of(job, traces)
    in_files = {trace for source in sources if source.form == "session" for trace in source.traces}
    sources = [s for s in sources if s.form != "recording" or s.traces[0] not in in_files]
    without_text |= traces - {trace for source in sources for trace in source.traces}
    found: dict[str, str] = {}
    for some in job.workers.parse(partial(_read_all, reading), [*_chunks(sources)]):
        found = some | found
    return found


def _chunks(sources: list[Source]) -> Iterator[list[Source]]:
    chunk, size = [], 0
    for source in sources:
        chunk.append(source)
        if (size := size + size_of(source.stamp)) >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _read_all(reading: Reading, sources: list[Source]) -> dict[str, str]:
    return {trace: text for source in sources for trace, text in reading(source).items()}
