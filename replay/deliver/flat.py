"""The flat table of `export -o FILE.parquet`. The manual's page on reports lists its columns."""

import json
from collections.abc import Collection, Iterable
from typing import IO

import polars as pl
import pyarrow.parquet as pq

from replay.formats.bundle_columns import COLUMNS
from replay.keys import PERIODS
from replay.model import spans as table
from replay.model.columns import looked_up
from replay.model.tokens import COSTS, TOKENS
from replay.otlp.attributes import span_name
from replay.rollup.facts import purpose
from replay.rollup.fields import QUARTER_MS, periods_of
from replay.selection import Selection

col = pl.col
_AS_THEY_ARE = (
    *("agent", "user", "repo", "branch", "provider", "model", "response_model", "tool"),
    *("subagent", "prompt_index", "turn_seq", "failed", "aborted", "incomplete", "error_kind"),
    *("stop_reason", "input_bytes", "output_bytes", *TOKENS, "reasoning_tokens", *COSTS),
    *("input", "output", "error"),
)


def write_flat(
    file: IO[bytes], parts: Iterable[pl.DataFrame], labels: Collection[str], selection: Selection
) -> None:
    """Writes the spans as one Parquet table, with a column for each label.

    `labels` are the distinct values of the `labels` column, in all parts.
    """
    names = sorted({name for text in labels for name in json.loads(text)})
    schema = _flat(pl.DataFrame(schema=COLUMNS), names, selection).to_arrow().schema
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for part in parts:
            writer.write_table(_flat(part, names, selection).to_arrow())


def _flat(spans: pl.DataFrame, labels: list[str], selection: Selection) -> pl.DataFrame:
    spans = spans.with_columns(quarter=col("start") // QUARTER_MS)
    days = [
        {"quarter": quarter, **periods_of(selection.moment(quarter * QUARTER_MS).date())}
        for quarter in spans["quarter"].unique()
    ]
    calendar = pl.DataFrame(days, {"quarter": pl.Int64, **dict.fromkeys(PERIODS, pl.String)})
    flat = looked_up(spans, calendar, "quarter").select(
        *("trace_id", "span_id", "parent_span_id", "kind", span_name.alias("name")),
        col("start", "end").cast(pl.Datetime("ms", "UTC")),
        (col("end") - col("start")).alias("duration_ms"),
        *PERIODS,
        col("session_id").alias("session"),
        col("parent_session_id").alias("parent_session"),
        purpose,
        *_AS_THEY_ARE,
        total_tokens=pl.when(table.is_chat).then(table.total_tokens),
    )
    values = (
        spans["labels"].str.json_decode(pl.Struct(dict.fromkeys(labels, pl.String)))
        if labels
        else None
    )
    return flat.with_columns(
        values.struct.field(name).alias(f"label_{name}" if name in flat.columns else name)
        for name in labels
        if values is not None
    )
