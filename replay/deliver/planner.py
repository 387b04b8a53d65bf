"""Plans a batch: asks the ledger and the backend what is there, and applies `plan`'s rules."""

from typing import NamedTuple

import polars as pl

from replay.deliver import plan
from replay.deliver.backends.base import Wanted
from replay.deliver.destination import Destination
from replay.deliver.ledger import COLUMNS, State
from replay.deliver.live import Stay
from replay.deliver.plan import among, in_state, is_grown_root
from replay.deliver.readback import Reader
from replay.deliver.reconcile import NOTHING_STORED, read
from replay.model import spans as table
from replay.trace.prompt_traces import shaped, trace_rooted_here

col = pl.col
_PLACE = ["sent_in", "span_id"]


class _Reading(NamedTuple):
    #: Each place that was asked for: `sent_in` and `span_id`, with the span's session and times.
    asked: pl.DataFrame
    stored: pl.DataFrame
    #: The traces that could not be read.
    unread: list[str]

    def extended(self, reader: Reader, places: pl.DataFrame) -> "_Reading":
        stored, unread = read(reader, places)
        stored = pl.concat([self.stored, stored]).unique("span_id", keep="first")
        return _Reading(pl.concat([self.asked, places]), stored, self.unread + unread)


class Planner:
    """Gives each span its trace and its `state`.

    It marks the families that wait for a read as `unread`, and names the `holder` of those that are
    in another project. It serves one pass, whose batches share no span, so its own requests need
    not be looked up.
    """

    def __init__(
        self,
        destination: Destination,
        reader: Reader | None,
        stays: list[Stay] | None,
        earlier: int,
    ) -> None:
        self._ledger, self._include_live = destination.ledger, destination.options.include_live
        self._reader, self._stays, self._earlier = reader, stays, earlier
        self._up_to = self._ledger.last_request()
        traces = destination.options.traces or destination.backend.default_traces
        self._by_prompt = traces == "prompt"

    def for_upload(self, spans: pl.DataFrame, resend: bool) -> pl.DataFrame:
        """Plans a batch for an upload, reading back only the spans that are due.

        A resend forgets what earlier runs sent, but not which traces it went to.
        """
        spans, history = self._with_history(spans)
        sent = plan.standing(history)
        if resend:
            history = plan.made_due(history, col("request") <= self._earlier)
        due = in_state(State.DUE) & ~is_grown_root
        spans, planned, reading = self._read(spans, history, sent, due)
        planned = self._with_findings(spans, planned, history, reading.stored, adopt=not resend)
        return self._concluded(planned, reading)

    def for_verify(self, spans: pl.DataFrame, repair: bool) -> pl.DataFrame:
        """Plans a batch for `verify`, reading back every final span, and adds `listed`.

        The ledger is not believed about a span that is not listed. A repair enters such spans in
        the ledger as due, so that the next upload finishes a repair that fails.
        """
        assert self._reader
        spans, history = self._with_history(spans)
        sent = plan.standing(history)
        spans, _, reading = self._read(spans, history, sent, col("final"))
        claimed = plan.bearing_on(spans, sent)
        others = _places(
            claimed.with_columns(end="start", family=None, session_id=None), table.sent_in
        )
        reading = reading.extended(self._reader, others.join(reading.asked, _PLACE, "anti"))
        is_missing = among("span_id", reading.asked) & ~among("span_id", reading.stored)
        is_missing &= ~table.sent_in.is_in(reading.unread)
        is_missing &= ~(is_too_old := col("start") < self._reader.lists_since)
        if repair and (lost := claimed.filter(is_missing)).height:
            self._ledger.enter((State.DUE, part) for part in lost.partition_by("trace_id"))
            self._ledger.mark_none_complete()
        history = plan.made_due(history, is_missing)
        planned = self._with_states(spans, history)
        planned = self._with_findings(spans, planned, history, reading.stored)
        listed = among("span_id", reading.stored)
        unread = col("unread") | (is_too_old & ~listed)
        return self._concluded(planned, reading).with_columns(listed=listed, unread=unread)

    def _with_history(self, spans: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        spans = plan.with_ledger_columns(spans)
        return spans, self._ledger.history(spans, self._up_to)

    def _with_states(self, spans: pl.DataFrame, history: pl.DataFrame) -> pl.DataFrame:
        return plan.with_states(spans, history, self._include_live, self._earlier)

    def _read(
        self,
        spans: pl.DataFrame,
        history: pl.DataFrame,
        sent: pl.DataFrame,
        which: pl.Expr,
    ) -> tuple[pl.DataFrame, pl.DataFrame, _Reading]:
        """Returns the spans in their traces, the same with states, and a reading of `which`.

        What is found can move other spans to a trace not yet read, so it reads in rounds.
        """
        known = sent.select("span_id", table.sent_in)
        in_traces = shaped(spans, known, self._by_prompt)
        planned, is_new = self._with_states(in_traces, history), ~among("trace_id", sent)
        reading = _Reading(_places(planned.clear(), table.sent_in), NOTHING_STORED, [])
        searched, orphans = set[str](), _orphans(spans)
        while self._reader:
            wanted, found = planned.filter(which), reading.stored.height
            places = _likely_places(wanted, is_new).join(reading.asked, _PLACE, "anti")
            if places.height:
                reading = reading.extended(self._reader, places)
            if reading.stored.height == found:
                reading = self._with_strays(wanted, orphans, is_new, reading, searched)
            if reading.stored.height == found:
                break
            listed = reading.stored.select("span_id", sent_in="trace_id")
            in_traces = shaped(spans, pl.concat([known, listed]), self._by_prompt)
            planned = self._with_states(in_traces, history)
        return in_traces, planned, reading

    def _with_strays(
        self,
        wanted: pl.DataFrame,
        orphans: pl.DataFrame,
        is_new: pl.Expr,
        reading: _Reading,
        searched: set[str],
    ) -> _Reading:
        """Extends the reading with a search by session, for spans sent in unexpected traces.

        Another machine may have had other files than this one: a subagent's parent, a recording
        that divides the prompts differently, or a fork alone, whose inherited calls it then gave to
        another session.
        """
        assert self._reader
        is_absent = ~among("span_id", reading.stored) & ~table.is_root
        is_orphan = among("trace_id", orphans) & (is_new | col("by_prompt"))
        is_redrawn = (~is_absent & ~table.is_root).any().over("trace_id") & is_absent
        has_forks = (col("forked").any() & is_absent.any()).over("family")
        strays = wanted.with_columns(family_start=pl.min("start").over("family")).filter(
            (is_orphan & is_absent) | (is_new & col("by_prompt") & (is_redrawn | has_forks)),
            ~col("trace_id").is_in(searched),
        )
        parents = dict(orphans.iter_rows())
        for (trace,), own in strays.group_by("trace_id"):
            searched.add(trace)
            calls = own.sort(~table.is_chat).unique(["prompt_index", "purpose"], keep="first")
            first, last = own.select(pl.min("family_start"), pl.max("end")).row(0)
            session = own["top_session_id"][0] or parents[trace]
            traces = self._reader.find_traces(
                Wanted(trace, first, last, [*calls["span_id"]], session)
            )
            if traces is None:
                return reading._replace(unread=[*reading.unread, *strays["trace_id"].unique()])
            if traces := traces - set(reading.asked["sent_in"]):
                own = own.with_columns(start="family_start")
                places = pl.concat(_places(own, pl.lit(found)) for found in traces)
                reading = reading.extended(self._reader, places)
        return reading

    def _with_findings(
        self,
        spans: pl.DataFrame,
        planned: pl.DataFrame,
        history: pl.DataFrame,
        stored: pl.DataFrame,
        adopt: bool = True,
    ) -> pl.DataFrame:
        """Enters what the backend has although this ledger never sent it, and plans again."""
        if stored.is_empty():
            return planned
        live = plan.seen_live(planned, stored, history)
        findings = {} if self._include_live else {State.LIVE: live}
        if adopt:
            others = planned.join(live, on="span_id", how="anti")
            findings[State.STORED] = plan.adopted(others, stored)
        found = [(state, entries.select(COLUMNS)) for state, entries in findings.items()]
        self._ledger.enter(
            (state, part) for state, entries in found for part in entries.partition_by("trace_id")
        )
        entered = [entries.with_columns(state=pl.lit(state.value)) for state, entries in found]
        return self._with_states(spans, pl.concat([history, *entered], how="diagonal"))

    def _concluded(self, spans: pl.DataFrame, reading: _Reading) -> pl.DataFrame:
        """Finishes the plan: adds `unread` and `holder`, and marks what is presumed live.

        A call may be stored in any trace of its family, so one unread trace makes the whole family
        wait.
        """
        asked, trace = reading.asked, col("sent_in")
        elsewhere = self._reader.elsewhere if self._reader else {}
        held = asked.filter(trace.is_in(list(elsewhere))).select("trace_id", "sent_in")
        holders = {session: elsewhere[found] for session, found in held.unique().iter_rows()}
        holder = col("trace_id").replace_strict(holders, default=None, return_dtype=pl.String)
        tree = pl.coalesce("top_session_id", "trace_id")
        spans = spans.with_columns(
            unread=among("family", asked.filter(trace.is_in(reading.unread))),
            holder=holder.min().over(tree) if holders else pl.lit(None, pl.String),
        )
        if self._stays is not None:
            spans = plan.with_presumed_live(spans, self._stays, asked["sent_in"].unique().to_list())
        return spans.filter(table.is_sendable) if spans["by_prompt"].any() else spans


def _places(spans: pl.DataFrame, trace: pl.Expr) -> pl.DataFrame:
    return spans.select(
        trace.alias("sent_in"),
        *("span_id", "start", "end", "trace_id"),
        col("family").cast(pl.Int64),
        col("session_id").cast(pl.String),
    )


def _orphans(spans: pl.DataFrame) -> pl.DataFrame:
    """The `trace_id` and `parent_session_id` of each subagent whose call is not at hand."""
    roots = spans.select("trace_id", "parent_session_id", "linked_trace_id", "linked_span_id")
    roots = roots.drop_nulls("parent_session_id")
    has_parent = col("linked_trace_id").is_in(spans["trace_id"].implode())
    has_call = col("linked_span_id").is_in(spans["span_id"].implode()).fill_null(True)
    return roots.filter(~(has_parent & has_call)).select("trace_id", "parent_session_id")


def _likely_places(spans: pl.DataFrame, is_new: pl.Expr) -> pl.DataFrame:
    """The traces to look for these spans in: their own, and those of the other `--traces` shape.

    For a session that is new to the ledger, only its first and last prompts are tried, or else its
    side calls.
    """
    is_prompt = col("kind") == "prompt"
    units = spans.filter(is_prompt | col("purpose").is_not_null(), ~col("by_prompt"), is_new)
    start = pl.when(is_prompt | ~is_prompt.any()).then("start")
    tried = units.filter(((start == start.min()) | (start == start.max())).over("trace_id"))
    places = [_places(spans, col("trace_id")), _places(tried, trace_rooted_here)]
    if spans["by_prompt"].any():
        places += [_places(spans, col(name)) for name in ("prompt_trace_id", "own_trace_id")]
    return pl.concat(places).drop_nulls("sent_in")
