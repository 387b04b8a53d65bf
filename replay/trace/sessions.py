"""Merges the headers of a session's copies, and finds each session's parent."""

from collections import defaultdict

import polars as pl

from replay.agents import PI
from replay.model.columns import declared, looked_up
from replay.model.events import EVENT, SESSION, of_kind
from replay.model.identity import OPAQUE_ID, trace_id
from replay.trace.tables import COPIES, SESSIONS

_OF_A_COPY = (*EVENT, "key", "recorded", "text", "workdir", "other_folders")
#: For a copy that format 1 read, whose file is gone.
_file_by_place = pl.coalesce(
    pl.col("place").str.extract(r"/[^/]*Z_([^/]+)$"),
    pl.col("place").str.extract(r"^[^\n]*?(([^/\n]+/){1,2}[^/\n]+)$"),
)


#: What copies are ranked by, first things first, and whether more of it is better.
_PREFERENCE = {
    "recorded": True,
    "rules": True,
    "events": True,
    "stamp": False,
    "place": False,
    "latest": True,
}


def headers_of(events: pl.DataFrame) -> pl.DataFrame:
    """Each copy's header, with its count of `events` and the `earliest` and `latest` of them."""
    written = pl.col("written")
    sizes = events.group_by("copy").agg(
        events=pl.len(), earliest=written.filter(written > 0).min(), latest=written.max()
    )
    return looked_up(of_kind(events, "Session"), sizes, "copy")


def ranked_copies(headers: pl.DataFrame) -> pl.DataFrame:
    """Numbers the copies in `rank`, best first: a recording, the newest rules, the longest.

    Neither the path nor the reading order affects it.
    """
    ranked = (
        headers.with_columns(
            pl.col("stamp").replace(0, None), file=pl.coalesce("file", _file_by_place)
        )
        .sort(list(_PREFERENCE), descending=list(_PREFERENCE.values()), nulls_last=True)
        .with_row_index("rank")
    )
    return declared(ranked, COPIES)


def merged_sessions(copies: pl.DataFrame) -> pl.DataFrame:
    """A row for each session, numbered by age in `session`. Missing parents get a row too."""
    facts = pl.col([name for name in (*SESSION, "family") if name not in _OF_A_COPY])
    known = copies.group_by("key").agg(
        facts.first(ignore_nulls=True),
        session_name=pl.col("text").first(ignore_nulls=True),
        workdir=pl.col("workdir").first(ignore_nulls=True),
        folders=pl.concat_str(
            pl.col("cwd").unique().str.join("\0"),
            pl.col("other_folders").unique().str.join("\0").replace("", None),
            separator="\0",
            ignore_nulls=True,
        ),
        # An export has a new header, so the earliest is the true one.
        header=pl.col("stamp").min(),
        copies=pl.len(),
        earliest=pl.col("earliest").min(),
        latest=pl.col("latest").max(),
    )
    known = _with_parent_key(known.with_columns(pl.col("agent").fill_null(PI.name)), copies)
    sessions = pl.concat([known, _missing_parents(known)], how="diagonal")
    sessions = sessions.sort("header", "key", nulls_last=True).with_row_index("session")
    parents = sessions.select(parent_key="key", parent="session")
    sessions = looked_up(sessions, parents, "parent_key").with_columns(
        pl.col("subagent").fill_null(False),
        pl.col("cwd", "folders").fill_null(""),
        began=pl.min_horizontal("earliest", "header"),
        inherits=(pl.col("earliest") < pl.col("header")).fill_null(False),
        # In its parent's own folder. A line break sets a working directory off.
        lies_below=pl.col("place").str.contains("^[^\n]*/"),
        adopted=False,
    )
    return declared(sessions, SESSIONS)


def files_of(copies: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Each `session` with every `file` key that it goes by.

    Its id is one of them, in case the file was renamed.
    """
    keys = pl.concat(copies.select("key", file=name) for name in ("file", "session_id"))
    return (
        keys.join(sessions.select("key", "session"), on="key").drop("key").unique().sort(pl.all())
    )


def _with_parent_key(sessions: pl.DataFrame, copies: pl.DataFrame) -> pl.DataFrame:
    """Adds `parent_key`, the key of each session's parent.

    A parent is named by its file, and old Pi put another id in the name than in the header.
    """
    files = copies.group_by(parent_place="place").agg(key_there=pl.col("key").min())
    named = pl.col("parent_place")
    by_id = pl.when(named.is_in(pl.col("key").implode())).then(named)
    parent = pl.coalesce(by_id, "key_there", named)
    return sessions.join(files, on="parent_place", how="left").with_columns(
        parent_key=pl.when(parent != pl.col("key")).then(parent)
    )


def _missing_parents(sessions: pl.DataFrame) -> pl.DataFrame:
    """Stand-in rows for the parents that are named but not at hand.

    Each has the agent and working directory of its oldest child. Their ids come from files' names,
    which may say anything, so only opaque ones are kept.
    """
    return (
        sessions.filter(~pl.col("parent_key").is_in(pl.col("key").implode()))
        .sort("header", "key")
        .unique("parent_key", keep="first")
        .select("agent", "cwd", "family", key="parent_key", session_id="parent_session_id")
        .with_columns(trace_id=pl.col("key").map_elements(trace_id, pl.String))
        .with_columns(session_id=unless_chosen("session_id", "trace_id"))
    )


def unless_chosen(session_id: str, instead: str) -> pl.Expr:
    """The column `session_id`, or `instead` where a person may have chosen that id."""
    is_chosen = ~pl.col(session_id).str.contains(OPAQUE_ID)
    return pl.when(is_chosen).then(instead).otherwise(session_id)


def with_ancestors_folders(sessions: pl.DataFrame) -> pl.DataFrame:
    """Adds the working directories of each session's ancestors to its `folders`.

    A parent counts whether a header or a tool's result names the link. A folder that is not known
    is not handed down.
    """
    below = defaultdict(list)
    for link in ("parent", "named_by"):
        for child, parent in sessions.select("session", link).drop_nulls().iter_rows():
            below[parent].append(child)
    if not below:
        return sessions
    folders = [set(text.split("\0")) for text in sessions["folders"]]
    changed = list(below)
    while changed:
        known = folders[parent := changed.pop()] - {""}
        for child in below.get(parent, ()):
            if not known <= folders[child]:
                folders[child] |= known
                changed.append(child)
    return sessions.with_columns(folders=pl.Series(["\0".join(sorted(own)) for own in folders]))
