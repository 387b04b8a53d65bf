"""Span ids and fingerprints. Both are stored data: nothing here may change its result."""

from hashlib import sha256
from zlib import crc32

import polars as pl
import polars_hash

from replay.model import spans
from replay.model.identity import trace_id
from replay.model.tokens import TOKENS

TIE_BASE = 2**20


def span_id(key: str | pl.Expr, *facts: str | pl.Expr) -> pl.Expr:
    """The start of the SHA-256 of the session's key and the facts. Strings name columns."""
    return polars_hash.concat_str(key, *facts, separator=":").chash.sha2_256().str.head(16)


def _number(text: pl.Expr) -> pl.Expr:
    """A hash of a column with few distinct values."""

    def numbers(texts: pl.Series) -> pl.Series:
        known = {t: int.from_bytes(sha256(t.encode()).digest()[:7]) for t in texts.unique()}
        return texts.replace_strict(known, return_dtype=pl.Int64)

    return text.fill_null("").map_batches(numbers, pl.Int64, is_elementwise=True)


def _mix(*numbers: pl.Expr) -> pl.Expr:
    """Wrapping arithmetic, because `Expr.hash` changes from one Polars version to the next."""
    odd = pl.lit(0x9E3779B97F4A7C15, pl.UInt64)
    mixed = pl.lit(0, pl.UInt64)
    for number in numbers:
        spread = (number.fill_null(0).cast(pl.Int64).reinterpret(signed=False) + 1) * odd
        mixed = (mixed + spread.xor(spread // 2**29)) * odd
    return mixed


def fingerprint(stamp: pl.Expr) -> pl.Expr:
    """A hash that identifies a call, whichever session holds it. Null if it has no tokens."""
    names = _number(pl.col("provider")), _number(pl.col("model"))
    return pl.when(spans.total_tokens > 0).then(_mix(stamp, *names, *map(pl.col, TOKENS)))


def run_fingerprint(run: pl.Expr) -> pl.Expr:
    """A hash that identifies the total usage of a subagent's run, whenever it is reported."""
    return _mix(_number(run), *map(pl.col, TOKENS))


def pool_named(text: pl.Expr) -> pl.Expr:
    """The id of the pool of subagents' calls with this name.

    For a file that has a session's UUID in its name, this is that session's trace id.
    """
    return text.map_elements(trace_id, pl.String)


def numbered(fingerprint: pl.Expr, number: pl.Expr) -> pl.Expr:
    """Mixes `number` into a fingerprint, to tell apart distinct calls that share one.

    The first call, number 0, keeps the fingerprint as it is.
    """
    mixed = _mix(fingerprint.reinterpret(signed=True), number)
    return pl.when(number > 0, fingerprint.is_not_null()).then(mixed).otherwise(fingerprint)


def response(response_id: pl.Expr) -> pl.Expr:
    """A checksum of a response's id, enough to tell apart calls with the same fingerprint."""

    def checksums(texts: pl.Series) -> pl.Series:
        return pl.Series([crc32(t) if t else None for t in texts.cast(pl.Binary)], dtype=pl.Int64)

    return response_id.map_batches(checksums, pl.Int64, is_elementwise=True)


#: A hash that changes when a span already sent would now be sent differently, content aside.
digest = _mix(
    *map(pl.col, ("start", "end", "failed", "incomplete", "turn_count", "output_bytes")),
    spans.total_tokens,
    pl.col("parent_span_id").str.slice(1).str.to_integer(base=16),
)


def call_tie(stamp: pl.Expr, tokens: pl.Expr) -> pl.Expr:
    """A number that is equal for all copies of a call, and seldom for other calls.

    Sessions that share one are in the same family.
    """
    return pl.when(tokens > 0).then(stamp * TIE_BASE + tokens % TIE_BASE)


def with_call_ids(calls: pl.DataFrame) -> pl.DataFrame:
    """Fills in `fingerprint` and `tie` where they were not fixed before a correction."""
    stamp = pl.col("stamp")
    return calls.with_columns(
        fingerprint=pl.coalesce("fingerprint", fingerprint(stamp)),
        tie=pl.coalesce("tie", call_tie(stamp, spans.total_tokens)),
    )
