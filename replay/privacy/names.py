"""Checks outgoing names and ids, and replaces those that do not look like one.

Gateways and extensions put all kinds of text in these fields.
"""

import re
from collections.abc import Callable

import polars as pl

from replay.model import spans as table
from replay.model.identity import OPAQUE_ID
from replay.privacy.gate import Gate
from replay.privacy.shapes import ID, INVALID_MODEL, INVALID_NAME, INVALID_TOOL, MAX_ID, MODEL, NAME

col = pl.col
_PATH = re.compile(r"^(?:/|~/|\.\.?/|arn:|projects/)|\\|:/|\.(?:gguf|safetensors|bin|onnx|pt)$")
#: A repo or branch. Its owner has chosen to share it, and a folder's name may have spaces.
_PLACE = r"[^\x00-\x1f\x7f]{1,256}"
_MODELS = ("model", "response_model")
_IDS = ("call_id", "parent_call_id", "response_id")
#: Columns of session ids, each with the column of the trace id that replaces an unfit one.
_SESSION_IDS = {"session_id": "trace_id", "parent_session_id": "linked_trace_id"}
#: Text that is not checked as a name: our own, the user's own word, and content. Any other text
#: column is, also one that is added later.
_NO_NAMES = (
    *("trace_id", "span_id", "parent_span_id", "linked_trace_id", "linked_span_id"),
    *("kind", "agent", "user", "labels", *table.CONTENT_COLUMNS),
)

#: A gateway may return a whole command line as the tool's name. The store keeps none either.
safe_tool = (
    pl.when(col("tool").str.contains(NAME).not_()).then(pl.lit(INVALID_TOOL)).otherwise("tool")
).alias("tool")


def gated(spans: pl.DataFrame, gate: Gate, with_content: bool) -> pl.DataFrame:
    """Checks the spans' names and ids, and drops their content unless it is asked for.

    All that leaves the machine goes through here. The store gives only content that today's rules
    have redacted, but the user's keys may have changed since.
    """
    texts = [name for name, dtype in table.SCHEMA.items() if dtype == pl.String]
    present = [name for name in texts if name not in _NO_NAMES and spans[name].count()]
    spans = spans.with_columns(_gated(spans, name, gate) for name in present)
    if not with_content:
        return table.with_content_through(spans, None)
    content = (spans[name] for name in table.CONTENT_COLUMNS if spans[name].count())
    return spans.with_columns(_without_keys(column, gate) for column in content)


def _without_keys(content: pl.Series, gate: Gate) -> pl.Series:
    has_prefix = (col(content.name).cast(pl.Binary).bin.contains(p) for p in gate.key_prefixes)
    rows = content.to_frame().select(pl.arg_where(pl.any_horizontal(False, *has_prefix)))
    if rows.is_empty():
        return content
    return content.scatter(rows.to_series(), [gate(text) for text in content[rows.to_series()]])


def _gated(spans: pl.DataFrame, name: str, gate: Gate) -> pl.Series | pl.Expr:
    column = spans[name]
    if name in _IDS:
        return _gated_ids(column, gate)
    if name in _SESSION_IDS:
        chosen = column.unique().drop_nulls()
        chosen = chosen.filter(~chosen.str.contains(OPAQUE_ID))
        unfit = [text for text in chosen if _fit(text, NAME, gate) != text]
        return pl.when(col(name).is_in(unfit)).then(_SESSION_IDS[name]).otherwise(name).alias(name)
    if name in _MODELS:
        return _each(column, lambda text: _fit(last_part(text), MODEL, gate) or INVALID_MODEL)
    invalid = INVALID_TOOL if name == "tool" else INVALID_NAME
    shape = _PLACE if name in ("repo", "branch") else NAME
    return _each(column, lambda text: _fit(text, shape, gate) or invalid)


def _fit(text: str, shape: str, gate: Gate) -> str | None:
    return gate.name(text) if re.fullmatch(shape, text) else None


def last_part(model: str) -> str:
    """Shortens a model name that is a path, a URL or an ARN to its last part.

    The other parts name a person or an account.
    """
    if not _PATH.search(model):
        return model
    last = re.split(r"[/\\]", model.rstrip("/\\"))[-1]
    return last.rpartition(":")[2] if last.startswith("arn:") else last


def _each(column: pl.Series, change: Callable[[str], str]) -> pl.Series:
    distinct = (text for text in column.unique() if text)
    changed = {text: new for text in distinct if (new := change(text)) != text}
    return column.replace(changed) if changed else column


def _gated_ids(ids: pl.Series, gate: Gate) -> pl.Series:
    """Blanks malformed ids, and redacts the rest.

    They are many and all differ, so they are redacted one by one only if any needs it.
    """
    is_fit = col(ids.name).str.contains(ID) & (col(ids.name).str.len_bytes() <= MAX_ID)
    ids = ids.to_frame().select(pl.when(is_fit).then(ids.name)).to_series()
    together = ids.str.join("\n").item()
    return ids if not gate.patterns and gate.name(together) == together else _each(ids, gate.name)
