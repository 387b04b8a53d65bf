"""Writes what an upload would send into one file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

from replay.deliver.backends.base import project_resource
from replay.deliver.live import live_stays
from replay.deliver.plan import with_live_extension
from replay.deliver.select import outgoing
from replay.formats import bundle
from replay.formats.bundle_columns import COLUMNS
from replay.job import Job
from replay.model import spans as table
from replay.otlp.attributes import without_untold_text
from replay.otlp.encoder import Encoder, first_request
from replay.output import open_output
from replay.runtime import leftovers
from replay.sources.discovery import is_url
from replay.store.store import Intake
from replay.trace.prompt_traces import NOTHING_SENT, shaped

LINE_BYTES = 1_000_000


class Export(NamedTuple):
    intake: Intake
    sessions: int
    spans: int
    held_back: int
    excluded_sessions: int
    content: bool


def export(job: Job, target: str, as_otlp_json: bool, traces: str | None, settle: float) -> Export:
    """A bundle holds the one table, from which an upload makes traces of either shape."""
    with leftovers.scratch_folder(job.store.folder) as scratch:
        sorter, held_back, excluded, unsent_roots = _Sorter(scratch), 0, 0, 0
        stays = live_stays(job.config, job.store.working_directories())
        for batch in outgoing(job, job.families(), settle, "Exporting"):
            final = with_live_extension(batch.spans, stays)
            if as_otlp_json:
                final = shaped(final, NOTHING_SENT, traces == "prompt").filter("final")
                final = final.select(*COLUMNS, *table.VIEW_SCHEMA)
                unsent_roots += final.select((~table.is_sendable).sum()).item()
            else:
                final = final.filter("final").select(*COLUMNS)
            for spans in table.in_order(final):
                sorter.add(without_untold_text(spans))
            held_back += batch.spans.height - final.height
            excluded += sum(batch.excluded.values())
        local = scratch / "export" if is_url(target) else Path(target)
        (scratch / leftovers.OUTPUT_NOTE).write_bytes(bytes(local.resolve().parent))
        with open_output(local) as file:
            if as_otlp_json:
                manifest = bundle.new_manifest()
                file.writelines(_json_lines(job, bundle.describe(sorter.parts(), manifest)))
            else:
                manifest = bundle.write_bundle(file, sorter.parts())
        if is_url(target):
            from replay.runtime import remote

            remote.put(local, target)
    counts = manifest.sessions, manifest.spans - unsent_roots, held_back, excluded
    return Export(job.intake, *counts, manifest.content)


def _json_lines(job: Job, parts: Iterable[pl.DataFrame]) -> Iterator[bytes]:
    encoder = Encoder(True, project_resource(job.config), {})
    for rest in encoder.encoded((part.filter(table.is_sendable) for part in parts), job.workers):
        while rest.height:
            yield encoder.body(line := first_request(rest, LINE_BYTES)) + b"\n"
            rest = rest[line.height :]


class _Sorter:
    """Puts all sessions in one order, on disk, so that the file does not depend on the batches."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._starts: dict[str, int] = {}
        #: For each session, or piece of a large one: its start, trace id, file, first row, rows.
        self._sessions: list[tuple[int, str, Path, int, int]] = []

    def add(self, spans: pl.DataFrame) -> None:
        """The slices of `in_order`, one after another."""
        file = self._folder / f"{len(self._sessions):012}.parquet"
        spans.write_parquet(file, compression="lz4", statistics=False)
        sessions = spans.select("trace_id", "start").with_row_index().group_by("trace_id")
        for trace, start, row, rows in sessions.agg(pl.min("start", "index"), pl.len()).iter_rows():
            self._sessions.append((self._starts.setdefault(trace, start), trace, file, row, rows))

    def parts(self) -> Iterator[pl.DataFrame]:
        runs: list[tuple[Path, int, int]] = []
        room = bundle.PART_SPANS
        for _, _, file, first, rows in sorted(self._sessions):
            while rows:
                taken = min(rows, room)
                runs.append((file, first, taken))
                first, rows, room = first + taken, rows - taken, room - taken
                if not room:
                    yield _gathered(runs)
                    runs, room = [], bundle.PART_SPANS
        if runs:
            yield _gathered(runs)


def _gathered(runs: list[tuple[Path, int, int]]) -> pl.DataFrame:
    """Reads each file once, and only from the first row wanted to the last."""
    ranges: dict[Path, tuple[int, int]] = {}
    joined: list[tuple[Path, int, int]] = []
    for file, first, rows in runs:
        low, high = ranges.get(file, (first, first))
        ranges[file] = min(low, first), max(high, first + rows)
        if joined and joined[-1][0] == file and sum(joined[-1][1:]) == first:
            _, first, before = joined.pop()
            rows += before
        joined.append((file, first, rows))
    loaded = {
        file: pl.scan_parquet(file, glob=False).slice(low, high - low).collect()
        for file, (low, high) in ranges.items()
    }
    return pl.concat(loaded[file].slice(first - ranges[file][0], n) for file, first, n in joined)
