"""A worker's task: some files in, Parquet parts out."""

from array import array
from collections.abc import Iterator
from typing import IO, Any

import polars as pl

from replay.model import ids, spans
from replay.model.columns import filled_out
from replay.model.events import COLUMNS
from replay.model.identity import trace_id
from replay.model.tokens import TOKENS
from replay.model.versions import EVENT_RULES
from replay.normalize import normalize
from replay.sources.columns import Puller
from replay.sources.content import ContentPolicy
from replay.sources.files import SourceFile
from replay.store.packing import pack
from replay.store.records import Copy, FileResult, Part, id_of

col = pl.col


def ingest(
    policy: ContentPolicy, files: list[tuple[str, str]]
) -> tuple[list[FileResult], list[Part]]:
    """`files` are paths with their stamps."""
    results, puller = [], Puller()
    parts: list[Part] = []
    #: For each of the puller's copies, its file and its id.
    origins: list[tuple[SourceFile, int]] = []

    def read_bundle(source: SourceFile, file: IO[bytes]) -> None:
        parts.extend(list(_bundle_parts(source, file, policy)))  # all of them, or none

    for path, stamp in files:
        source, before = SourceFile(path, stamp, policy, puller), len(parts) + len(origins)
        first_line = puller.next_line
        source.read(read_bundle)
        # A reading that broke off has the stamp of a whole one, but not as many lines.
        reading = _reading(source, policy), puller.next_line - first_line
        origins += [(source, id_of(reading, n)) for n in range(len(puller.headers) - len(origins))]
        results.append(_result(source, policy, found=len(parts) + len(origins) > before))
    if origins:
        parts.append(_event_part(normalize(puller.entries()), puller.headers, origins))
    return results, parts


def _reading(source: SourceFile, policy: ContentPolicy) -> tuple[object, ...]:
    return EVENT_RULES, source.name, source.stamp, source.keep and policy.signature, source.torn


def _result(source: SourceFile, policy: ContentPolicy, found: bool) -> FileResult:
    form, torn = (source.form, source.torn) if found else (None, [])
    gate = policy.signature if found and source.keep else None
    return FileResult(source.name, source.stamp, form, gate, torn, source.problem)


def _event_part(
    events: pl.DataFrame, headers: list[dict[str, Any]], origins: list[tuple[SourceFile, int]]
) -> Part:
    extents = {row["copy"]: row for row in _extents(events).iter_rows(named=True)}
    copies = []
    for number, (header, (source, copy_id)) in enumerate(zip(headers, origins, strict=True)):
        extent = extents.get(number, {})
        places = map(header.get, ("key", "place", "parent_place", "parent_session_id"))
        copies.append(
            Copy(
                *(copy_id, source.name, source.form, bool(source.keep), header["trace_id"]),
                ties=" ".join(sorted({trace_id(place) for place in places if place})),
                cwd=header["cwd"],
                first=header["stamp"] or extent.get("first", 0),
                last=extent.get("last", 0),
                rows=extent.get("rows", 0),
                calls=_packed(extent.get("calls")),
                rules=EVENT_RULES,
            )
        )
    copy_ids = pl.Series("copy", [copy.id for copy in copies])
    return pack(events.with_columns(copy_ids.gather(events["copy"])), copies)


def _extents(events: pl.DataFrame) -> pl.DataFrame:
    needed = {name: COLUMNS[name] for name in ("answer_written", *TOKENS)}
    return (
        filled_out(events, needed)
        .select(
            *("copy", "kind", "written"),
            last=pl.max_horizontal("written", "answer_written"),
            calls=ids.call_tie(col("stamp"), spans.total_tokens),
        )
        .filter(col("kind") != "Session")
        .group_by("copy")
        .agg(pl.max("last"), col("calls").drop_nulls(), first=pl.min("written"), rows=pl.len())
    )


def _packed(ties: list[int] | None) -> bytes:
    return array("q", ties or ()).tobytes()


def _bundle_parts(source: SourceFile, file: IO[bytes], policy: ContentPolicy) -> Iterator[Part]:
    from replay.formats.bundle import Bundle

    for number, rows in enumerate(Bundle(file).parts()):
        sessions = rows.group_by("trace_id", maintain_order=True).agg(
            parent=col("linked_trace_id").max(),
            first=pl.min("start"),
            last=pl.max("end"),
            rows=pl.len(),
            calls=ids.call_tie(spans.call_stamp, spans.total_tokens).drop_nulls(),
        )
        reading = _reading(source, policy), number
        copies = [
            Copy(
                *(id_of(reading, trace), source.name, source.form, bool(source.keep), trace),
                ties=f"{trace} {parent or ''}",
                cwd=None,
                first=first,
                last=last,
                rows=count,
                calls=_packed(calls),
                rules=EVENT_RULES,
            )
            for trace, parent, first, last, count, calls in sessions.iter_rows()
        ]
        copy_ids = {copy.trace_id: copy.id for copy in copies}
        rows = rows.with_columns(copy=col("trace_id").replace_strict(copy_ids))
        # Packed tighter, as all parts stay in memory until the bundle has proved sound.
        yield pack(spans.gated(rows, source.keep), copies, "zstd")
