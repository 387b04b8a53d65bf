"""Takes content and forgotten sessions out of a store, so that no file of it has them."""

from collections.abc import Callable

import polars as pl

from replay.model import events, spans
from replay.model.columns import TEXT, filled_out
from replay.model.versions import EVENTS_WITH_CHECKED_TOOLS
from replay.privacy.exclusion import ERASED
from replay.privacy.forgotten import Forgotten, Header
from replay.privacy.names import safe_tool
from replay.store.catalog import Catalog
from replay.store.packing import copies_in, pack, rows_of
from replay.store.parts import Parts
from replay.store.records import Copy, Part, id_of

col = pl.col
Rows = tuple[pl.DataFrame, list[Copy]]


def headers_in(rows: pl.DataFrame) -> list[Header]:
    return rows.filter(kind="Session").to_dicts() if "stamp" in rows.columns else []


def without_forgotten(forgotten: Forgotten, rows: pl.DataFrame, copies: list[Copy]) -> Rows:
    """Drops the copies of forgotten sessions.

    Their forks lose what they inherited, and all that names their parent.
    """
    gone = {copy.id for copy in copies if copy.trace_id in forgotten.sessions}
    gone.update(header["copy"] for header in headers_in(rows) if forgotten.covers(header))
    if "linked_trace_id" in rows.columns:
        gone.update(rows.filter(col("linked_trace_id").is_in(list(forgotten.sessions)))["copy"])
    rows = rows.filter(~col("copy").is_in(list(gone)))
    copies = [copy for copy in copies if copy.id not in gone]
    if not (headers := headers_in(rows)):
        return rows, copies
    inherited = _is_inherited(forgotten, rows, headers)
    cut = set(rows.filter(inherited)["copy"])
    orphans = [header for header in headers if forgotten.is_parent_of(header)]
    rows = _without_names(forgotten, rows.filter(~inherited), cut, orphans)
    return _renewed(rows, copies, cut | {header["copy"] for header in orphans}, "cut")


def _is_inherited(forgotten: Forgotten, rows: pl.DataFrame, headers: list[Header]) -> pl.Expr:
    def of_copy(times: dict[int, int | None]) -> pl.Expr:
        return col("copy").replace_strict(times, default=None, return_dtype=pl.Int64)

    is_copied = col("written") <= of_copy({h["copy"]: h["stamp"] for h in headers})
    stamps = set(rows.filter(is_copied, kind="Step")["stamp"])
    shown = (
        (col("stamp") == stretch.first_reply).any().over("copy")
        & col("stamp").is_between(stretch.start, stretch.end)
        for stretch in forgotten.stretches
        if stretch.first_reply in stamps
    )
    named = col("written") <= of_copy({h["copy"]: forgotten.inherited_until(h) for h in headers})
    return ((col("kind") != "Session") & is_copied & pl.any_horizontal(named, *shown)).fill_null(
        False
    )


def _without_names(
    forgotten: Forgotten, rows: pl.DataFrame, cut: set[int], orphans: list[Header]
) -> pl.DataFrame:
    """Clears an orphan's references to its forgotten parent, and a `cut` fork's session name.

    A fork inherits the name too. An orphan of an excluded parent is marked, so that it stays
    excluded.
    """
    if not (cut or orphans):
        return rows
    names = ("parent_place", "parent_session_id", "other_folders")
    is_header = col("kind") == "Session"
    is_orphan = col("copy").is_in([header["copy"] for header in orphans])
    held_back = [header["copy"] for header in orphans if forgotten.has_excluded_parent(header)]
    return (
        filled_out(rows, dict.fromkeys(("text", *names), TEXT))
        .with_columns(pl.when(~is_orphan).then(name) for name in names)
        .with_columns(
            text=pl.when(~(is_header & col("copy").is_in(list(cut)))).then("text"),
            other_folders=pl.when(is_header, col("copy").is_in(held_back))
            .then(pl.lit(ERASED))
            .otherwise("other_folders"),
        )
    )


def without_content(which: Callable[[Copy], bool], rows: pl.DataFrame, copies: list[Copy]) -> Rows:
    with_text = (c for c in copies if c.has_content or c.rules < EVENTS_WITH_CHECKED_TOOLS)
    chosen = {copy.id for copy in with_text if which(copy)}
    content = {*events.CONTENT_COLUMNS, *spans.CONTENT_COLUMNS}.intersection(rows.columns)
    rows = rows.with_columns(pl.when(~col("copy").is_in(list(chosen))).then(n) for n in content)
    rows = rows.with_columns(safe_tool) if "tool" in rows.columns else rows
    copies = [copy._replace(has_content=False) if copy.id in chosen else copy for copy in copies]
    return _renewed(rows, copies, chosen, "without content")


def _renewed(rows: pl.DataFrame, copies: list[Copy], changed: set[int], how: str) -> Rows:
    """Gives the `changed` copies new ids, since an id must differ whenever the events do."""
    ids = {number: id_of(number, how) for number in changed}
    rows = rows.with_columns(col("copy").replace(ids)) if ids else rows
    return rows, [copy._replace(id=ids.get(copy.id, copy.id)) for copy in copies]


def rewrite(
    catalog: Catalog,
    parts: Parts,
    names: list[str],
    change: Callable[[pl.DataFrame, list[Copy]], Rows] = lambda *same: same,
) -> None:
    """Applies `change` to the named parts.

    A part is written anew only if it changes, or holds anything that is no longer in use.
    """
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
