"""Writes what an upload would send into one file."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

from replay import __version__
from replay.deliver.backends.base import project_resource
from replay.deliver.flat import write_flat
from replay.deliver.live import live_stays
from replay.deliver.options import EXPORT_ENDINGS
from replay.deliver.plan import with_live_extension
from replay.deliver.select import outgoing
from replay.formats import bundle
from replay.formats.bundle_columns import COLUMNS
from replay.job import Job
from replay.model import spans as table
from replay.otlp.attributes import without_untold_text
from replay.otlp.encoder import Encoder, first_request
from replay.output import publish
from replay.runtime import leftovers
from replay.store.store import Intake
from replay.trace.prompt_traces import NOTHING_SENT, shaped

LINE_BYTES = 1_000_000


class Export(NamedTuple):
    intake: Intake
    #: The path or URL that was written.
    file: str
    format: str
    sessions: int
    spans: int
    held_back: int
    excluded_sessions: int
    content: bool
    #: No user is set, and the export is empty or has a session without a user.
    is_anonymous: bool


def export(job: Job, target: str, *, form: str, traces: str | None, settle: float) -> Export:
    """Writes the sessions' final spans to `target`, as a bundle, OTLP JSON or flat Parquet.

    `traces` applies to OTLP JSON only: a bundle holds the spans table, from which an upload makes
    traces of either shape.
    """
    with leftovers.scratch_folder(job.store.folder) as scratch:
        sorter, counts, labels = _Sorter(scratch), Counter[str](), set[str]()
        stays = live_stays(job.config, job.store.working_directories())
        for batch in outgoing(job, job.families(), settle, "Exporting"):
            spans, columns = with_live_extension(batch.spans, stays), [*COLUMNS]
            if form == "otlp-json":
                spans = shaped(spans, NOTHING_SENT, by_prompt=traces == "prompt")
                counts["roots"] += spans.select((~table.is_sendable).sum()).item()
                columns += table.VIEW_SCHEMA
            final = spans.filter("final").select(columns)
            for some in table.in_order(final):
                sorter.add(without_untold_text(some))
            counts.update(held=spans.height - final.height, excluded=sum(batch.excluded.values()))
            counts["anonymous"] += final["user"].null_count()
            labels.update(final["labels"].drop_nulls().unique())
        today = job.selection.today()
        with (draft := scratch / "export").open("wb") as file:
            parts = bundle.describe(sorter.parts(), manifest := bundle.new_manifest())
            if form == "otlp-json":
                file.writelines(_json_lines(job, parts))
            elif form == "parquet":
                write_flat(file, parts, labels, job.selection)
            else:
                facts = bundle.Export(job.user, today, *job.selection.days(), __version__)
                manifest = bundle.write_bundle(file, sorter.parts(), facts)
        name = f"{job.user or 'no-user'}-{today}", EXPORT_ENDINGS[form]
        written = publish(draft, target, *name)
    return Export(
        job.intake,
        file=written,
        format=form,
        sessions=manifest.sessions,
        spans=manifest.spans - counts["roots"],
        held_back=counts["held"],
        excluded_sessions=counts["excluded"],
        content=manifest.content,
        is_anonymous=not job.user and bool(counts["anonymous"] or not manifest.spans),
    )


def _json_lines(job: Job, parts: Iterable[pl.DataFrame]) -> Iterator[bytes]:
    encoder = Encoder(project_resource(job.config), of_calls={}, as_json=True)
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
        """Writes one slice of `in_order` to disk. Slices must be added in their order."""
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
    """Loads runs of rows, each (file, first row, count), into one frame.

    It reads each file once, and only from the first row wanted to the last.
    """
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
