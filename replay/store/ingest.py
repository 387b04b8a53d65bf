"""A worker's task: some files in, Parquet parts out."""

from array import array
from collections.abc import Container, Iterator
from functools import partial
from typing import IO, Any

import polars as pl

from replay.config import Config
from replay.model import ids, spans
from replay.model.columns import filled_out, looked_up
from replay.model.events import COLUMNS
from replay.model.identity import trace_id
from replay.model.tokens import TOKENS
from replay.model.versions import EVENT_RULES
from replay.normalize import normalize
from replay.privacy.names import safe_tool
from replay.sources.content import ContentPolicy
from replay.sources.discovery import modified_at
from replay.sources.files import SourceFile
from replay.sources.puller import Puller
from replay.store.batches import COPIES, Batch, Extract
from replay.store.catalog import Kin
from replay.store.erasing import Rows, without_forgotten
from replay.store.families import moved_copies
from replay.store.packing import pack
from replay.store.records import Chunk, Copy, FileResult, Part, id_of, unnamed
from replay.store.refresh import Early

col = pl.col
_OF_A_CALL = ("stop_reason", "tie", "is_summary", "purpose")
_MAY_BE_MISSING = (*TOKENS, *_OF_A_CALL, "answer_written")


def ingest(
    policy: ContentPolicy, files: list[tuple[str, str]], early: Early | None = None
) -> Chunk:
    """Reads and normalizes files, and returns a result for each and the parts to store.

    Args:
        files: Paths with their stamps.
        early: Is given the events while they are in memory, and the copies in the columns of
            `COPIES`. Their families are what they would be if there were no other files.
    """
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
        headers = puller.headers[len(origins) :]
        origins += [
            (source, id_of(reading, bool(source.keep(header["trace_id"])), n))
            for n, header in enumerate(headers)
        ]
        results.append(_result(source, policy, len(parts) + len(origins) > before, headers))
    worked = None
    if origins:
        events = normalize(puller.entries())
        events, copies = _fit_to_store(*_copies_of(events, puller.headers, origins), policy)
        parts.append(pack(events, copies, "lz4"))
        if early and copies:
            worked = early(filled_out(events, COLUMNS), _in_families(copies))
    return Chunk(results, [part for part in parts if part.copies], worked)


def _in_families(copies: list[Copy]) -> pl.DataFrame:
    kin = sorted(Kin(copy.id, None, copy.ties, copy.calls, copy.sought) for copy in copies)
    rows = [(copy, family, EVENT_RULES, False) for family, copy in moved_copies(kin)]
    return pl.DataFrame(rows, COPIES, orient="row")


def read_unstored(config: Config, files: list[tuple[str, str]], traces: Container[str]) -> Batch:
    """These sessions with their redacted content, read from the files into memory alone."""
    policy = ContentPolicy.for_showing(config)
    parts = ingest(policy, files).parts
    wanted = [(part, [c for c in part.copies if c.trace_id in traces]) for part in parts]
    events, bundled = (
        [
            Extract(partial(bytes, part.data), [c.id for c in own])
            for part, own in wanted
            if own and (own[0].form == "bundle") == is_bundle
        ]
        for is_bundle in (False, True)
    )
    copies = [(copy.id, 0, copy.rules, True) for _, own in wanted for copy in own]
    return Batch(
        families=[0],
        event_parts=events,
        bundle_parts=bundled,
        copies=pl.DataFrame(copies, COPIES, orient="row"),
        signature=policy.signature,
    )


def _fit_to_store(rows: pl.DataFrame, copies: list[Copy], policy: ContentPolicy) -> Rows:
    if policy.forgotten.sessions:
        rows, copies = without_forgotten(policy.forgotten, rows, copies)
    if "tool" in rows.columns:
        rows = rows.with_columns(safe_tool)
    if any(copy.has_content for copy in copies):
        rows = rows.with_columns(redacted_by=pl.lit(policy.signature))
    return rows, copies


def _reading(source: SourceFile, policy: ContentPolicy) -> tuple[object, ...]:
    signature = policy.allows(source.form) and policy.signature
    return EVENT_RULES, source.name, source.stamp, signature, source.torn


def _result(
    source: SourceFile, policy: ContentPolicy, found: bool, headers: list[dict[str, Any]]
) -> FileResult:
    if headers and all(map(policy.forgotten.covers, headers)):
        return FileResult(
            unnamed(source.name), source.stamp, "forgotten", gate=None, torn=[], problem=None
        )
    form, torn = (source.form, source.torn) if found else (None, [])
    is_judged = policy.excluded is None or all(h["trace_id"] in policy.excluded for h in headers)
    gate = policy.signature if found and policy.allows(form) and is_judged else None
    return FileResult(source.name, source.stamp, form, gate, torn, source.problem)


def _copies_of(
    events: pl.DataFrame, headers: list[dict[str, Any]], origins: list[tuple[SourceFile, int]]
) -> Rows:
    extents = {row["copy"]: row for row in _extents(events).iter_rows(named=True)}
    named_files = _named_files(events)
    copies = []
    for number, (header, (source, copy_id)) in enumerate(zip(headers, origins, strict=True)):
        trace = header["trace_id"]
        extent = extents.get(number, {})
        places = map(header.get, ("key", "place", "file", "parent_place", "parent_session_id"))
        names = {*filter(None, places), *named_files.get(number, ())}
        copies.append(
            Copy(
                id=copy_id,
                path=source.name,
                form=source.form,
                has_content=bool(source.keep(trace)),
                trace_id=trace,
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
    return events.with_columns(copy_ids.gather(events["copy"])), copies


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
    """Each copy's ties: of its `calls`, of its `runs`' totals, and those `sought` by summaries.

    A usage entry may repeat one call, the replies up to the end of a run, or all calls.
    """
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

    bundle = Bundle(file)
    export = bundle.manifest.export if bundle.manifest else None
    # Within a day, the file's own time has to tell.
    exported = (export.day.toordinal() << 41) + modified_at(source.stamp) % 2**41 if export else 0
    for number, rows in enumerate(bundle.parts()):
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
        gate = policy.gate if policy.allows(source.form) else None
        copies = [
            Copy(
                id=id_of(reading, trace),
                path=source.name,
                form=source.form,
                has_content=bool(gate),
                trace_id=trace,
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
        rows = rows.with_columns(
            copy=col("trace_id").replace_strict(copy_ids), exported=pl.lit(exported, pl.Int64)
        )
        # Packed tighter, as all parts stay in memory until the bundle has proved sound.
        yield pack(*_fit_to_store(spans.with_content_through(rows, gate), copies, policy), "zstd")
