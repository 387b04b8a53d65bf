"""Holds the ledger against the backend. Where that can be read, it is the authority."""

import time
from collections import Counter
from collections.abc import Iterator

import polars as pl

from replay.deliver import plan
from replay.deliver.backends.base import Wanted
from replay.deliver.destination import Destination
from replay.deliver.ledger import COLUMNS, Request, State
from replay.deliver.live import Stay
from replay.deliver.plan import among, in_state
from replay.deliver.readback import Reader
from replay.runtime.watcher import Watcher

col = pl.col
REQUESTS_AT_A_TIME = 250
MAX_ATTEMPTS = 2
_STORED = {"trace_id": pl.String, "span_id": pl.String, "start": pl.Int64, "tokens": pl.Int64}
_WANTED = ("trace_id", "span_id", "start", "end")
_is_grown_root = col("again") & col("covers").is_not_null()


def reconcile(
    destination: Destination, requests: list[Request], watcher: Watcher, deadline: float
) -> Counter[State]:
    """Clears up what the requests left open. Returns how many of their spans are in each state."""
    if destination.reads_back:
        outcomes = list(_read_back(destination, requests, watcher, deadline))
    else:
        outcomes = [_after_failing(request, State.SET_ASIDE) for request in requests]
        destination.ledger.move(outcomes)
    found: Counter[State] = Counter()
    for request in outcomes:
        found[request.state] += request.spans
    return found


def _after_failing(request: Request, at_last: State) -> Request:
    return request._replace(state=State.DUE if request.attempts < MAX_ATTEMPTS else at_last)


def _read_back(
    destination: Destination, requests: list[Request], watcher: Watcher, deadline: float
) -> Iterator[Request]:
    """A listed span is stored. One that is not listed is missing once it can no longer arrive."""
    storing, now = destination.backend.storing_seconds, time.time()
    waiting = [request._replace(at=min(request.at, now)) for request in requests]
    has_waited, gaps = False, 0
    while True:
        looking, waiting = waiting, []
        with watcher.stage("Reading back", len(looking)) as advance:
            for first in range(0, len(looking), REQUESTS_AT_A_TIME):
                some, began = looking[first : first + REQUESTS_AT_A_TIME], time.time()
                stored, absent, unread = _sorted_by_reading(destination, some)
                waiting += [r for r in absent if began < r.at + r.on_its_way + storing]
                missing = [r for r in absent if began >= r.at + r.on_its_way + storing]
                gaps += sum(request.spans for request in missing)
                missing = [_as_missing(request) for request in missing]
                destination.ledger.move(missing, "accepted, and then not found")
                yield from (*stored, *missing, *unread)
                advance(len(some))
        if not waiting or destination.reader.failure or time.time() + storing / 6 > deadline:
            break
        if not has_waited:
            seconds = max(r.at + r.on_its_way for r in waiting) + storing - time.time()
            why = destination.ledger.last_note(State.DOUBT) or "accepted just now"
            watcher.note(f"Waiting up to {max(seconds, 1):.0f} s for spans to be stored ({why})")
        has_waited = True
        time.sleep(storing / 6)
    if gaps:
        watcher.note(f"The backend lacks {gaps:,} spans of earlier requests. They are due again")
    yield from waiting


def _as_missing(request: Request) -> Request:
    """A doubt that turns out never to have arrived was no attempt."""
    if request.state == State.ACCEPTED:
        return _after_failing(request, State.REJECTED)
    return request._replace(state=State.DUE, attempts=min(max(request.attempts - 1, 0), 1))


def _sorted_by_reading(
    destination: Destination, requests: list[Request]
) -> tuple[list[Request], list[Request], list[Request]]:
    """Those that are stored, and now entered so; those that are absent; those that are unread."""
    ledger = destination.ledger
    spans = pl.concat(
        ledger.spans_of(request.id).with_columns(
            request=pl.lit(request.id), is_sure=request.state == State.ACCEPTED
        )
        for request in requests
    )
    listed, unread_traces = read(destination.reader, spans.with_columns(end="start"))
    # A root that is listed may be the one sent before it, unless it came with something new.
    is_listed = among("span_id", listed)
    has_arrived = col("is_sure") | (is_listed & ~_is_grown_root).any().over("request")
    spans = spans.with_columns(
        found=is_listed & has_arrived, unread=col("trace_id").is_in(unread_traces)
    )
    lacking = spans.filter((~col("found")).any().over("request"))
    incomplete = lacking.partition_by("request", as_dict=True)
    stored, absent, unread = [], [], []
    for request in requests:
        if (own := incomplete.get((request.id,))) is None:
            stored.append(request._replace(state=State.STORED))
        elif own["unread"].any():
            unread.append(request)
        elif (found := own.filter("found")).height:
            absent.append(ledger.split(request, found, own.filter(~col("found"))))
            stored.append(request._replace(state=State.STORED, spans=found.height))
        else:
            absent.append(request)
    ledger.move(stored)
    return stored, absent, unread


def read(reader: Reader, spans: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """What the backend has of these spans' traces, and the traces that could not be read."""
    traces = spans.group_by("trace_id").agg(pl.min("start"), pl.max("end"), col("span_id").unique())
    stored, unread = reader.read([*map(Wanted._make, traces.sort("start", "trace_id").iter_rows())])
    return pl.DataFrame(stored, _STORED, orient="row").unique("span_id"), sorted(unread)


class Planner:
    """Gives each span its `state`, and marks the families that wait for a read as `unread`.

    It serves one pass, whose batches share no span, so its own requests need not be looked up.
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

    def for_upload(self, spans: pl.DataFrame, resend: bool) -> pl.DataFrame:
        """Only what is due is read. A resend forgets what earlier runs sent."""
        spans, history = self._with_history(spans)
        if resend:
            history = plan.forgetting(history, col("request") <= self._earlier)
        planned = self._with_states(spans, history)
        if not self._reader:
            return self._with_live(planned, [], [])
        wanted = planned.filter(in_state(State.DUE), ~_is_grown_root)
        stored, unread = read(self._reader, wanted)
        planned = self._with_findings(spans, planned, history, stored, adopt=not resend)
        return self._with_live(planned, wanted["trace_id"].unique().to_list(), unread)

    def for_verify(self, spans: pl.DataFrame, repair: bool) -> pl.DataFrame:
        """Everything is read, and the ledger is not believed about a span that is not `listed`.

        A repair enters that in the ledger, so that the next upload finishes one that fails.
        """
        assert self._reader
        spans, history = self._with_history(spans)
        claimed = plan.bearing_on(spans, plan.standing(history))
        ours = self._with_states(spans, history).filter("final").select(_WANTED)
        wanted = pl.concat([ours, claimed.with_columns(end="start").select(_WANTED)])
        stored, unread = read(self._reader, wanted)
        is_missing = among("span_id", wanted) & ~among("span_id", stored)
        is_missing &= ~col("trace_id").is_in(unread)
        if repair and (lost := claimed.filter(is_missing)).height:
            self._ledger.enter((State.DUE, part) for part in lost.partition_by("trace_id"))
            self._ledger.mark_none_complete()
        history = plan.forgetting(history, is_missing)
        planned = self._with_findings(spans, self._with_states(spans, history), history, stored)
        planned = self._with_live(planned, ours["trace_id"].unique().to_list(), unread)
        return planned.with_columns(listed=among("span_id", stored))

    def _with_history(self, spans: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        spans = plan.with_ledger_columns(spans)
        return spans, self._ledger.history(spans, self._up_to)

    def _with_states(self, spans: pl.DataFrame, history: pl.DataFrame) -> pl.DataFrame:
        return plan.with_states(spans, history, self._include_live, self._earlier)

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

    def _with_live(self, spans: pl.DataFrame, asked: list[str], unread: list[str]) -> pl.DataFrame:
        """A call may be stored in any trace of its family, so the whole family waits."""
        waiting = spans.filter(col("trace_id").is_in(unread)) if unread else None
        spans = spans.with_columns(unread=False if waiting is None else among("family", waiting))
        return spans if self._stays is None else plan.with_presumed_live(spans, self._stays, asked)
