"""One trace a prompt: a view of the spans table, in which no span changes its id.

A span moves with its unit, which is a prompt with all that is in it, or a side call. A unit stands
under its host, or else is the root of a trace. Columns of row numbers stand for the links.
"""

import polars as pl

from replay.model import spans as table
from replay.model.columns import filled_out, looked_up, of_row, tops

col = pl.col
#: What a prompt tells of its session, whose own span is not sent.
_SESSION_FACTS = (
    *("version", "mode", "start_reason", "forked", "parent_session_id", "session_name", "workdir"),
    *("agent_id", "agent_name", "agent_parent", "agent_depth"),
)
NOTHING_SENT = pl.DataFrame(schema={"span_id": pl.String, "sent_in": pl.String})
#: Of the trace that a span would be the root of. It is stored data, as span ids are.
trace_rooted_here = col("span_id") + col("trace_id").str.head(16)


def shaped(spans: pl.DataFrame, sent: pl.DataFrame, by_prompt: bool) -> pl.DataFrame:
    """Adds the columns of `VIEW_SCHEMA`. `by_prompt` is for the sessions of which nothing is sent.

    `sent` has the `span_id` and `sent_in` of what the destination has already. The rest of a
    session follows that, in shape and in place.
    """
    in_prompt_traces = sent.filter(~col("sent_in").is_in(spans["trace_id"].unique().implode()))
    if not (by_prompt or in_prompt_traces["span_id"].is_in(spans["span_id"].implode()).any()):
        return filled_out(spans.with_columns(by_prompt=False), table.VIEW_SCHEMA)
    rows = spans.select("trace_id", "span_id", "parent_span_id", "kind", "start", "final").rechunk()
    earlier = in_prompt_traces.unique("span_id", keep="first")
    rows = looked_up(rows.with_row_index("row"), earlier, "span_id")
    sessions = _sessions(spans, rows, sent, by_prompt)
    rows = looked_up(rows, sessions.select("trace_id", session=pl.row_index()), "trace_id")
    rows = _placed(_with_hosts(_with_units(rows), sessions))
    moves, is_prompt = of_row(sessions, "by_prompt", "session"), col("kind") == "prompt"
    view = rows.select(
        pl.when(moves & ~table.is_root).then(
            col("prompt_trace_id", "prompt_parent_id", "own_trace_id")
        ),
        pl.when(moves).then(of_row(sessions, "top_session_id", "session")),
        pl.when(moves).then("final_in_trace").otherwise("final").alias("final"),
        moves,
    )
    inherits = pl.lit(rows.select(moves & is_prompt).to_series())
    session = pl.lit(rows["session"])
    facts = (
        pl.when(inherits).then(of_row(sessions, name, session)).otherwise(name)
        for name in _SESSION_FACTS
    )
    return spans.with_columns(*view, *facts)


def _sessions(
    spans: pl.DataFrame, rows: pl.DataFrame, sent: pl.DataFrame, by_prompt: bool
) -> pl.DataFrame:
    """A row for each session, with its parent, its top session and whether it goes `by_prompt`.

    A session that has sent nothing takes the shape of its top session, or of any other below that.
    """
    links = "trace_id", "session_id", "start", "linked_trace_id", "linked_span_id"
    sessions = spans.select(*links, *_SESSION_FACTS, is_root=table.is_root)
    sessions = sessions.filter(col("is_root") | ~col("is_root").any().over("trace_id"))
    sessions = sessions.unique("trace_id", keep="first", maintain_order=True)
    parents = sessions.select(linked_trace_id="trace_id", parent=pl.row_index())
    sessions = looked_up(sessions, parents, "linked_trace_id")
    sessions = sessions.with_columns(top=tops(sessions["parent"]))
    shape = pl.coalesce(
        pl.when(col("trace_id").is_in(rows.drop_nulls("sent_in")["trace_id"].implode())).then(True),
        pl.when(col("trace_id").is_in(sent["sent_in"].unique().implode())).then(False),
    )
    return sessions.with_columns(
        by_prompt=pl.coalesce(shape, shape.gather("top"), shape.max().over("top"), by_prompt),
        top_session_id=pl.coalesce("parent_session_id", "session_id").gather("top"),
    )


def _row_of(rows: pl.DataFrame, span_ids: pl.Series) -> pl.Series:
    known = rows.filter(~table.is_root).select("span_id", "row").unique("span_id")
    return looked_up(span_ids.to_frame("span_id"), known, "span_id")["row"]


def _with_units(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(unit=tops(_row_of(rows, rows["parent_span_id"])))


def _prompt_at(rows: pl.DataFrame, moments: pl.DataFrame) -> pl.DataFrame:
    """For each `session` and `start`: the latest prompt `before` it, and the session's `first`."""
    prompts = rows.filter(kind="prompt").sort("start", "span_id")
    first = prompts.group_by("session").agg(first=pl.first("row"))
    found = (
        moments.with_row_index()
        .sort("start")
        .join_asof(
            prompts.select("session", "start", before="row"),
            on="start",
            by="session",
            check_sortedness=False,
        )
    )
    return looked_up(found.sort("index"), first, "session").select("before", "first")


def _with_hosts(rows: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Adds each unit's `host`, the row that it stands under, and its `own_trace_id`.

    A spawning call that is named but not at hand gives no host: it may be in a prompt still to
    come.
    """
    parents = sessions.select("start", session="parent")
    spawners = _prompt_at(rows, parents).select(
        spawner=pl.when(of_row(sessions, "by_prompt", pl.lit(sessions["parent"]))).then(
            pl.when(sessions["linked_span_id"].is_null())
            .then(pl.coalesce("before", "first"))
            .otherwise(_row_of(rows, sessions["linked_span_id"]))
        )
    )
    units = rows.filter(col("unit") == col("row"), ~table.is_root)
    is_prompt = col("kind") == "prompt"
    units = units.hstack(_prompt_at(rows, units.select("session", "start"))).select(
        "row",
        host=pl.coalesce(
            pl.when(~is_prompt).then(pl.coalesce("before", "first")),
            of_row(spawners, "spawner", "session"),
        ),
        own_trace_id=pl.when(is_prompt | col("before").is_null()).then(trace_rooted_here),
    )
    return looked_up(rows, units, "row")


def _placed(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds the trace and the parent that each span has when it is sent by prompt.

    A unit of which a part is sent stays in that trace, whatever has turned up since.
    """
    rows = rows.with_columns(pl.min("sent_in").over("unit"))
    host = pl.when(col("sent_in").is_null()).then("host")
    above = pl.when(col("unit") == col("row")).then(host).otherwise("unit")
    trace = col("prompt_trace_id")
    parent = (
        pl.when(col("unit") != col("row"))
        .then("parent_span_id")
        .when(trace == col("own_trace_id"))
        .then(None)
        .when(trace.gather("host") == trace)
        .then(col("span_id").gather("host"))
        .otherwise(trace.str.head(16))
    )
    return (
        rows.with_columns(top=tops(rows.select(above).to_series()))
        .with_columns(
            prompt_trace_id=pl.coalesce("sent_in", "own_trace_id").gather("top"),
            final_in_trace=col("final") & col("final").gather("top"),
        )
        .with_columns(col("own_trace_id").gather("unit"), prompt_parent_id=parent)
    )
