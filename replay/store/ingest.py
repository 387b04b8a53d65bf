"""A worker's task: some files in, Parquet parts out."""

from array import array
from collections.abc import Iterator
from typing import IO, Any

import polars as pl

from replay.model import ids, spans
from replay.model.columns import filled_out, looked_up
from replay.model.events import COLUMNS
from replay.model.identity import trace_id
from replay.model.tokens import TOKENS
from replay.model.versions import EVENT_RULES
from replay.normalize import normalize
from replay.sources.content import ContentPolicy
from replay.sources.files import SourceFile
from replay.sources.puller import Puller
from replay.store.packing import pack
from replay.store.records import Copy, FileResult, Part, id_of

col = pl.col
_OF_A_CALL = ("stop_reason", "tie", "is_summary", "purpose")
_MAY_BE_MISSING = (*TOKENS, *_OF_A_CALL, "answer_written")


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
    named_files = _named_files(events)
    copies = []
    for number, (header, (source, copy_id)) in enumerate(zip(headers, origins, strict=True)):
        extent = extents.get(number, {})
        places = map(header.get, ("key", "place", "file", "parent_place", "parent_session_id"))
        names = {*filter(None, places), *named_files.get(number, ())}
        copies.append(
            Copy(
                *(copy_id, source.name, source.form, bool(source.keep), header["trace_id"]),
                ties=" ".join(sorted(map(trace_id, names))),
                cwd=header["cwd"],
                first=header["stamp"] or extent.get("first", 0),
                last=extent.get("last", 0),
                rows=extent.get("rows", 0),
                calls=_packed(extent.get("calls"), extent.get("runs")),
                rules=EVENT_RULES,
                sought=_packed(extent.get("sought")),
            )
        )
    copy_ids = pl.Series("copy", [copy.id for copy in copies])
    return pack(events.with_columns(copy_ids.gather(events["copy"])), copies)


def _extents(events: pl.DataFrame) -> pl.DataFrame:
    """Each copy's times, size and ties."""
    rows = filled_out(events, {name: COLUMNS[name] for name in _MAY_BE_MISSING})
    rows = rows.with_columns(tokens=spans.total_tokens)
    times = (
        rows.select("copy", "written", last=pl.max_horizontal("written", "answer_written"))
        .filter(events["kind"] != "Session")
        .group_by("copy")
        .agg(pl.max("last"), first=pl.min("written"), rows=pl.len())
    )
    calls = rows["copy", "kind", "stamp", "tokens", *_OF_A_CALL].filter(col("tokens") > 0)
    return looked_up(times, _ties(calls), "copy")


def _ties(calls: pl.DataFrame) -> pl.DataFrame:
    """A usage entry may repeat one call, the replies up to the end of a run, or all calls."""
    stamp, tokens = col("stamp"), col("tokens")
    is_first = (col("copy") != col("copy").shift()).fill_null(True)
    so_far = pl.when(kind="Step").then(tokens).cum_sum()
    in_copy = so_far - pl.when(is_first).then(so_far - tokens).forward_fill()
    may_end_run = (col("stop_reason") != "toolUse") | is_first.shift(-1, fill_value=True)
    ties = calls.select(
        "copy",
        calls=pl.coalesce("tie", ids.call_tie(stamp, tokens)),
        runs=pl.when(may_end_run).then(ids.call_tie(stamp, in_copy)),
        sought=pl.when("is_summary", purpose="subagent").then(ids.call_tie(stamp, tokens)),
    )
    ties = ties.with_columns(pl.when(col("runs") != col("calls")).then("runs"))
    whole = calls.group_by("copy").agg(runs=ids.call_tie(stamp.max(), tokens.sum()))
    return pl.concat([ties, whole], how="diagonal").group_by("copy").agg(pl.all().drop_nulls())


def _named_files(events: pl.DataFrame) -> dict[int, list[str]]:
    if "child_files" not in events.columns:
        return {}
    named = events.select("copy", "child_files").drop_nulls().explode("child_files")
    return dict(named.group_by("copy").agg(col("child_files").struct["file"]).iter_rows())


def _packed(*ties: list[int] | None) -> bytes:
    return b"".join(array("q", some or ()).tobytes() for some in ties)


def _bundle_parts(source: SourceFile, file: IO[bytes], policy: ContentPolicy) -> Iterator[Part]:
    from replay.formats.bundle import Bundle

    for number, rows in enumerate(Bundle(file).parts()):
        sessions = rows.group_by("trace_id", maintain_order=True).agg(
            kin=col("linked_trace_id")
            .append(col("pool"))
            .append(col("stands_for").explode())
            .drop_nulls()
            .unique(),
            first=pl.min("start"),
            last=pl.max("end"),
            rows=pl.len(),
            calls=col("tie").drop_nulls(),
        )
        reading = _reading(source, policy), number
        copies = [
            Copy(
                *(id_of(reading, trace), source.name, source.form, bool(source.keep), trace),
                ties=" ".join([trace, *kin]),
                cwd=None,
                first=first,
                last=last,
                rows=count,
                calls=_packed(calls),
                rules=EVENT_RULES,
            )
            for trace, kin, first, last, count, calls in sessions.iter_rows()
        ]
        copy_ids = {copy.trace_id: copy.id for copy in copies}
        rows = rows.with_columns(copy=col("trace_id").replace_strict(copy_ids))
        # Packed tighter, as all parts stay in memory until the bundle has proved sound.
        yield pack(spans.gated(rows, source.keep), copies, "zstd")
