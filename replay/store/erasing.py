"""Takes content and forgotten sessions out of a store, so that no file of it has them."""

from collections.abc import Callable
from typing import Any

import polars as pl

from replay.model import events, spans
from replay.privacy.forgotten import Forgotten
from replay.privacy.names import safe_tool
from replay.store.catalog import Catalog
from replay.store.packing import copies_in, pack, rows_of
from replay.store.parts import Parts
from replay.store.records import Copy, Part, id_of

col = pl.col
Rows = tuple[pl.DataFrame, list[Copy]]


def headers_in(rows: pl.DataFrame) -> list[dict[str, Any]]:
    return rows.filter(kind="Session").to_dicts() if "stamp" in rows.columns else []


def without_forgotten(forgotten: Forgotten, rows: pl.DataFrame, copies: list[Copy]) -> Rows:
    """Their forks lose what they inherited, and the name of their parent."""
    gone = {copy.id for copy in copies if copy.trace_id in forgotten.sessions}
    if "linked_trace_id" in rows.columns:
        gone.update(rows.filter(col("linked_trace_id").is_in(list(forgotten.sessions)))["copy"])
    headers = headers_in(rows)
    gone.update(header["copy"] for header in headers if forgotten.covers(header))
    rows = rows.filter(~col("copy").is_in(list(gone)))
    cuts = {h["copy"]: time for h in headers if (time := forgotten.inherited_until(h))}
    changed: set[int] = set()
    if cuts:
        until = col("copy").replace_strict(cuts, default=-1, return_dtype=pl.Int64)
        inherited = (col("kind") != "Session") & (col("written") <= until).fill_null(False)
        orphans = [header["copy"] for header in headers if forgotten.is_parent_of(header)]
        changed = {*rows.filter(inherited)["copy"], *orphans}
        names = [name for name in ("parent_place", "parent_session_id") if name in rows.columns]
        rows = rows.filter(~inherited)
        rows = rows.with_columns(pl.when(~col("copy").is_in(orphans)).then(name) for name in names)
    return _renewed(rows, [copy for copy in copies if copy.id not in gone], changed, "cut")


def without_content(which: Callable[[Copy], bool], rows: pl.DataFrame, copies: list[Copy]) -> Rows:
    chosen = {copy.id for copy in copies if which(copy) and (copy.has_content or copy.rules < 3)}
    content = {*events.CONTENT_COLUMNS, *spans.CONTENT_COLUMNS}.intersection(rows.columns)
    rows = rows.with_columns(pl.when(~col("copy").is_in(list(chosen))).then(n) for n in content)
    rows = rows.with_columns(safe_tool) if "tool" in rows.columns else rows
    copies = [copy._replace(has_content=False) if copy.id in chosen else copy for copy in copies]
    return _renewed(rows, copies, chosen, "without content")


def _renewed(rows: pl.DataFrame, copies: list[Copy], changed: set[int], how: str) -> Rows:
    """A copy's id differs whenever its events do."""
    ids = {number: id_of(number, how) for number in changed}
    rows = rows.with_columns(col("copy").replace(ids)) if ids else rows
    return rows, [copy._replace(id=ids.get(copy.id, copy.id)) for copy in copies]


def rewrite(
    catalog: Catalog,
    parts: Parts,
    names: list[str],
    change: Callable[[pl.DataFrame, list[Copy]], Rows] = lambda *same: same,
) -> None:
    """Each part is written anew if it changes, or holds anything that is no longer in use."""
    for name in names:
        part = Part(parts.read(name), catalog.copies_in(name))
        rows, copies = change(rows_of([part]), part.copies)
        if copies != part.copies or len(copies_in(part.data)) != len(copies):
            with catalog.transaction():
                catalog.drop_copies(part.copies)
                if copies:
                    parts.add(pack(rows, copies), catalog)
        with catalog.transaction():
            catalog.mark_clean(name)
