"""Counts once a call that two sessions hold."""

import polars as pl

from replay.model import ids
from replay.model.columns import earlier_alike, is_row_among

col = pl.col


def _with_fingerprints(calls: pl.DataFrame) -> pl.DataFrame:
    """Adds `told_apart_by`, and fingerprints the calls that share a stamp.

    No others can share a fingerprint. Look-alikes in one session stood at different places in one
    copy, so they are distinct and are numbered.
    """
    # Where `at` has replaced an implausible stamp, the entry's time tells calls apart.
    by_time = pl.when(col("at") != col("stamp"), col("quoted").is_null()).then(
        col("at").cast(pl.String)
    )
    calls = calls.with_columns(told_apart_by=pl.coalesce("response_id", by_time))
    rows = calls["stamp"].is_duplicated().arg_true()
    if rows.is_empty():
        return calls
    alike = ids.with_call_ids(calls[rows])
    nth = earlier_alike(alike, "session", "quoted", "fingerprint", "told_apart_by")
    numbered = alike.select(ids.numbered(col("fingerprint"), pl.lit(nth))).to_series()
    return calls.with_columns(calls["fingerprint"].clone().scatter(rows, numbered))


def repeats(calls: pl.DataFrame, response: str, *precedence: str) -> pl.DataFrame:
    """Finds duplicate calls: each `row`, with the row `first` that wins by `precedence`.

    Calls with different responses are never the same. A call that names none may match any.
    """
    narrow = calls.select("family", "fingerprint", response, *precedence).with_row_index("row")
    alike = narrow.drop_nulls("fingerprint").filter(col("fingerprint").is_duplicated())
    alike = alike.sort(*precedence, "row")
    call = ["family", "fingerprint"]
    return (
        alike.with_columns(col(response).fill_null(col(response).min().over(call)))
        .select("row", first=col("row").first().over(*call, response))
        .filter(col("row") != col("first"))
    )


def without(rows: pl.DataFrame, numbers: pl.Series) -> pl.DataFrame:
    return rows.filter(~is_row_among(numbers))


def counted_once(calls: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The distinct calls, and each child `session` with the `parent` that quoted its replies."""
    calls = _with_fingerprints(calls).with_columns(col("quoted").fill_null(False))
    repeated = repeats(calls, "told_apart_by", "quoted", "session")
    quotes = repeated.filter(calls["quoted"][repeated["row"]])
    makers, quoters = (calls.select("session", "purpose")[quotes[row]] for row in ("first", "row"))
    children = makers.with_columns(parent=quoters["session"]).filter(col("purpose").is_null())
    return without(calls, repeated["row"]), children.drop("purpose")
