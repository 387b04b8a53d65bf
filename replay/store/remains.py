"""Keeps what was once read from a file, when the file has since been cut short or rewritten."""

import polars as pl

from replay.model import events
from replay.model.columns import filled_out
from replay.model.spans import total_tokens
from replay.store.packing import pack, rows_of
from replay.store.records import Copy, Part, id_of

col = pl.col
_SAME_EVENT = [
    *("subject", "kind", "stamp", "occurrence"),
    *("is_reply", "purpose", "share", "suffix", "place_in_reply"),
]


def remains(earlier: Part, now: list[Part]) -> Part | None:
    """The events of earlier readings that the latest lacks, as copies of their own.

    Their content goes: it may be what the file was rewritten to be rid of.
    """
    rows = rows_of([earlier])
    before, after = _keys(rows, earlier.copies), _keys(rows_of(now), _copies(now))
    after = after.group_by(_SAME_EVENT).agg(still_filled=col("filled").any())
    found = before.join(after, _SAME_EVENT, "left", nulls_equal=True, maintain_order="left")
    is_lost = col("still_filled").is_null() | (col("filled") & ~col("still_filled"))
    is_header = rows["kind"] == "Session"
    lost = found.select(is_lost).to_series() & ~is_header
    if not lost.any():
        return None
    counts = dict(rows["copy"].filter(lost).value_counts().iter_rows())
    latest = [copy.id for copy in _copies(now)]
    kept = {
        copy.id: copy._replace(
            id=id_of(copy.id, latest), form="remains", has_content=False, rows=counts[copy.id]
        )
        for copy in earlier.copies
        if copy.id in counts
    }
    rows = rows.filter(lost | is_header, col("copy").is_in(list(kept)))
    new_ids = col("copy").replace_strict({old: copy.id for old, copy in kept.items()})
    rows = rows.with_columns(new_ids).drop(events.CONTENT_COLUMNS, strict=False)
    return pack(rows, list(kept.values()))


def _copies(parts: list[Part]) -> list[Copy]:
    return [copy for part in parts for copy in part.copies]


def _keys(rows: pl.DataFrame, copies: list[Copy]) -> pl.DataFrame:
    """An event is `filled` if it has its result, or its usage."""
    subjects = {copy.id: repr(copy.subject) for copy in copies}
    return filled_out(rows, events.COLUMNS).select(
        *("kind", "stamp", "occurrence", "is_reply", "purpose", "share", "suffix"),
        subject=col("copy").replace_strict(subjects),
        place_in_reply=pl.when(kind="Tool").then("position"),
        filled=col("failed").is_not_null() | (total_tokens > 0),
    )
