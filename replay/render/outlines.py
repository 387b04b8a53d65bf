"""Packs sessions' trees for the page: by column, and deflated, so that a click opens just one."""

import base64
import json
import zlib
from collections.abc import Mapping
from datetime import date
from functools import partial

import polars as pl

from replay.privacy.names import last_part
from replay.render.story import tool_summary
from replay.rollup.cube import UNITS_A_DOLLAR
from replay.rollup.fields import Row
from replay.rollup.outline import AMOUNTS, Rules, outline
from replay.rollup.query import Query
from replay.selection import Selection, midnight

col = pl.col
_STATED = (
    "kind",
    "name",
    "number",
    "state",
    "context",
    "cache_miss",
    "error_kind",
    "took",
    "clock",
)
#: What the page's filters go by. `day` is null for a row that the report leaves out.
_KEYS = ("day", "session", "model", "branch")
#: What a tree costs in the page beside its own bytes.
_OVERHEAD = 12


class Packer:
    """Packs sessions' outlines as JSON, with days and sessions as their numbers in the page."""

    def __init__(self, query: Query, days: list[date], traces: list[str]) -> None:
        self._query, selection = query, query.job.selection
        edges = [midnight(day, selection.zone) for day in days]
        numbers = {trace: number for number, trace in enumerate(traces)}
        self._in_page = partial(_in_page, selection, edges, numbers)
        self._numbers = numbers

    def with_text(self, rows: pl.DataFrame) -> Row:
        rows = self._in_page(rows)
        is_tool = rows["kind"] == "tool"
        summaries = [
            text and tool_summary(text) if tool else None
            for text, tool in zip(rows["input"], is_tool, strict=True)
        ]
        rows = rows.with_columns(summary=pl.Series(summaries, dtype=pl.String))
        return dict(json.loads(*_by_column(rows, "input", "output", "error", "summary").values()))

    def as_many_as_fit(self, dearest_first: list[str], room: int) -> dict[int, str]:
        """Packs the sessions into `room` bytes.

        Each has its prompts. Their calls and tools go in for as long as there is room.
        """
        job = self._query.job
        rules = Rules(
            self._query.caching_models(),
            self._query.prices,
            (),
            self._query.filters,
            job.selection[:2],
        )
        packed: dict[int, tuple[str, str]] = {}
        for _, some in job.over_spans(partial(_packed, rules, self._in_page)):
            packed |= some
        wanted = [number for trace in dearest_first if (number := self._numbers[trace]) in packed]
        room -= sum(len(packed[number][0]) + _OVERHEAD for number in wanted)
        trees = {}
        for number in wanted:
            short, whole = packed[number]
            fits = len(whole) - len(short) <= room
            room -= (len(whole) - len(short)) * fits
            trees[number] = whole if fits else short
        return trees


def _in_page(
    selection: Selection, edges: list[int], numbers: Mapping[str, int], rows: pl.DataFrame
) -> pl.DataFrame:
    """Converts outline rows to the page's terms.

    A prompt of which the report counts nothing is left out.
    """
    prompts = rows.filter(kind="prompt")["start"].unique()
    clocks = {start: f"{selection.moment(start):%F %R}" for start in prompts}
    models = {model: last_part(model) for model in rows["model"].drop_nulls().unique()}
    day = (
        pl.lit(pl.Series(edges, dtype=pl.Int64)).search_sorted(col("start"), "right").cast(pl.Int64)
        - 1
    )
    rows = rows.with_columns(
        pl.when("is_counted").then(col(AMOUNTS)).otherwise(0),
        col("model").replace(models),
        day=pl.when("is_counted", ~col("kind").is_in(["session", "subagent"])).then(day),
        session=col("trace_id").replace_strict(numbers, default=None, return_dtype=pl.Int64),
        took=col("end") - col("start"),
        clock=pl.when(kind="prompt").then(
            col("start").replace_strict(clocks, default=None, return_dtype=pl.String)
        ),
    ).with_columns(
        (col("cost") * UNITS_A_DOLLAR).round().cast(pl.Int64),
        tree=col("session").filter(col("above").is_null()).first().over("top"),
    )
    return rows.filter(
        col("tree").is_not_null(),
        col("above").is_null() | col("day").is_not_null().any().over("under"),
    )


def _packed(
    rules: Rules, in_page: "partial[pl.DataFrame]", spans: pl.LazyFrame
) -> dict[int, tuple[str, str]]:
    """Two JSON texts for each session: its prompts alone, and all of it."""
    rows = in_page(outline(rules, spans))
    is_kept = col("row") == col("under")
    rest = (
        rows.filter(~is_kept, col("day").is_not_null())
        .group_by("tree", "under", *_KEYS)
        .agg(pl.sum(*AMOUNTS), pl.min("row"))
        .with_columns(above="under", kind=pl.lit("left out"))
    )
    short = _by_column(pl.concat([rows.filter(is_kept), rest], how="diagonal_relaxed").sort("row"))
    return {
        tree: (_deflated(short[tree]), _deflated(text)) for tree, text in _by_column(rows).items()
    }


def _by_column(rows: pl.DataFrame, *more: str) -> dict[int, str]:
    """JSON for each tree, in which `above` is how many rows back that one stands."""
    rows = rows.with_columns(at=pl.int_range(pl.len()).over("tree"))
    above = rows.select(above="row", there="at")
    rows = rows.join(above, on="above", how="left", maintain_order="left")
    columns = [*_STATED, *_KEYS, *AMOUNTS, *more]
    trees = rows.group_by("tree").agg(*columns, above=col("at") - col("there"))
    return dict(trees.select("tree", pl.struct(*columns, "above").struct.json_encode()).iter_rows())


def _deflated(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode(), 5)).decode()
